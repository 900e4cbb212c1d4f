"""Making again the damaged files that can be recomputed."""

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pipeline.experiments.run import MissingFeatures
from pipeline.experiments.workspace import Workspace
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import DamagedFile

Result = TypeVar("Result")


def with_repairs(work: Callable[[], Result]) -> Result:
    """Call `work`. Whenever it meets a damaged file, remake that file and call it again."""
    tried: set[str] = set()

    def attempt(step: Callable[[], Result]) -> Result:
        while True:
            try:
                return step()
            except (DamagedFile, MissingFeatures) as fault:
                # Under torchrun, the processes cannot begin again in step.
                is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
                if str(fault) in tried or not is_alone or not (repair := _repair_for(fault)):
                    raise
                tried.add(str(fault))
                attempt(repair)

    return attempt(work)


def _repair_for(fault: DamagedFile | MissingFeatures) -> Callable | None:
    from pipeline.experiments.dataset import restore_split
    from pipeline.experiments.steps.extract import extract_features
    from pipeline.experiments.steps.finetune import restore_frozen_net
    from pipeline.experiments.steps.fit import fit_step

    if isinstance(fault, MissingFeatures):
        log(f"Run {fault.run.name} has lost some features: extracting them again.")
        return partial(extract_features, fault.run)
    path = fault.path
    for run in Workspace().runs():
        try:
            recipe = run.recipe
        except UserError:  # another run's damage is no reason to stop this one
            continue
        for name in recipe.heads:
            if path == run.head_path(name):
                log(f"{path} is damaged: fitting it again, with the recipe's settings.")
                path.unlink()
                return partial(fit_step, run, [name])
        for name in recipe.nets:
            if path == run.net_path(name) and not recipe.is_tuned(name):
                log(f"{path} is damaged: making it again from its starting weights.")
                return partial(restore_frozen_net, run, name)
        if path == run.split_path:
            log(f"{path} is damaged: making it again from the dataset.")
            return partial(restore_split, run)
        if path.is_relative_to(run.unfinished_folder):
            log(f"{path} is damaged: that part of the training starts again.")
            return path.unlink
    return None
