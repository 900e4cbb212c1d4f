"""Every step after `finetune`, in order."""

from collections.abc import Collection

from pipeline.experiments.head_fitting import fit_step
from pipeline.experiments.run import Run
from pipeline.experiments.steps import STEPS
from pipeline.experiments.steps.extract import extract_features
from pipeline.training.distributed import SINGLE_PROCESS, DistContext


def run_remaining_steps(
    run: Run, heads: Collection[str] = (), dist: DistContext = SINGLE_PROCESS
) -> None:
    """Extract the features of `run`, then fit `heads`, or all its heads, on the main process."""
    extract_features(run, dist)
    if dist.is_main:
        dist.use_all_cores()
        for step in STEPS[2:]:
            if names := [name for name in run.heads_of(step) if not heads or name in heads]:
                fit_step(run, names)
