"""What each run has done and what comes next, from metadata alone."""

from dataclasses import dataclass

from pipeline.config.registry import HEADS
from pipeline.steps import STEPS
from pipeline.steps.dataset import looks_changed
from pipeline.store.run import Run


@dataclass(frozen=True)
class Status:
    """Each of a run's `steps` with its state, such as "done", and the command to run next."""

    steps: dict[str, str]
    next_command: str


def status(run: Run, check_images: bool = False) -> Status:
    """The state of `run`. `check_images` also looks at its image files' sizes and times."""
    steps = {"finetune": "done" if run.is_ready else "unfinished"}
    if check_images and run.is_ready and looks_changed(run):
        steps["finetune"] = "stale (the dataset's files were touched)"
    steps["extract-features"] = run.features_state if run.is_ready else "missing"
    for step in STEPS[1:]:
        states = {_head_state(run, head) for head in run.heads_of(step)}
        if states and steps.get(step, "done") == "done":
            steps[step] = max(states, key=("done", "missing", "stale").index)
    waiting = next((step for step, state in steps.items() if state != "done"), "evaluate")
    return Status(steps, run.command(waiting))


def _head_state(run: Run, head: str) -> str:
    state, kind = run.head_state(head) if run.is_ready else "missing", run.recipe.heads[head].kind
    # Only a head that is loaded already is looked at: a look-up by name would import torch.
    if state == "done" and kind in HEADS.entries:
        return "done" if run.head_info(head).get("plugin", "") == HEADS.code_id(kind) else "stale"
    return state
