"""What each run has done, what it is doing and what comes next, from metadata alone."""

from contextlib import suppress
from dataclasses import dataclass

from pipeline.config.registry import HEADS
from pipeline.experiments.dataset import looks_changed
from pipeline.experiments.run import Run
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_json

STEPS = ("finetune", "extract-features", "svm", "fuse")


@dataclass(frozen=True)
class Status:
    """The state of a run.

    Attributes:
        steps: each step's state, such as "done" or "running".
        next_command: the command to run next, once no process works on the run.
        is_live: whether a process works on it now.
        progress: of a live training, its `name`, `step`, `steps` and `seconds_left`.
        accuracy: the default head and its top-1 in per cent, if that is known.
    """

    steps: dict[str, str]
    next_command: str
    is_live: bool
    progress: Info | None
    accuracy: tuple[str, float] | None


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
    is_live = waiting in steps and run.is_in_use
    if is_live and waiting in STEPS[:2]:  # the steps that fit heads can be run in any order
        steps[waiting] = "running"
    progress = _progress(run) if is_live else None
    return Status(steps, run.command(waiting), is_live, progress, _accuracy(run))


def _head_state(run: Run, head: str) -> str:
    state, kind = run.head_state(head) if run.is_ready else "missing", run.recipe.heads[head].kind
    # Only a head that is loaded already is looked at: a look-up by name would import torch.
    if state == "done" and kind in HEADS.entries:
        return "done" if run.head_info(head).get("plugin", "") == HEADS.code_id(kind) else "stale"
    return state


def _progress(run: Run) -> Info | None:
    try:
        return read_json(run.progress_path, "progress")
    except FileNotFoundError:  # no net is being trained just now
        return None


def _accuracy(run: Run) -> tuple[str, float] | None:
    with suppress(UserError):  # the next command that needs a damaged head fits it again
        if run.is_ready and run.fitted_heads():
            head = run.default_head()
            if _head_state(run, head) == "done" and (top1 := run.noted_top1(head)) is not None:
                return head, top1
    return None
