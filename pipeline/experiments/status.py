"""`pipeline status`: what each run has done and what comes next, from metadata alone."""

from collections.abc import Iterator
from contextlib import suppress

from pipeline.config.registry import HEADS
from pipeline.experiments.dataset import looks_changed
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import Workspace
from pipeline.runtime.console import duration
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import read_json


def status_lines(run_name: str | None = None) -> Iterator[str]:
    """Describe every run, and name the next command for `run_name` or else the current run."""
    workspace = Workspace()
    marked, command = (workspace.open(run_name).name, None) if run_name else workspace.current()
    is_live = bool(marked and command and workspace.run(marked).is_in_use)
    if command and not is_live:
        yield f"The last finetune, of run {marked}, did not finish."
        marked = None
    for run in workspace.runs():
        try:
            lines, next_step = _describe(run, check_images=run.name == marked)
        except UserError as error:
            if run.name == marked:
                raise
            lines = [str(error)]
        yield f"{'*' if run.name == marked else ' '} {run.name}"
        yield from (f"    {line}" for line in lines)
        if run.name == marked:
            command, is_live = next_step and run.command(next_step), is_live or not next_step
    if is_live:
        yield f"Run {marked} is under way: wait for it."
        return
    if command is None:
        yield f"There is no current run in {workspace.folder}."
    yield f"Next: {command or 'pipeline run --dataset sample'}"


def _describe(run: Run, check_images: bool) -> tuple[list[str], str | None]:
    """Lines on `run`, and its next step: None while a process works on it."""
    steps = {"finetune": "done" if run.is_ready else "unfinished"}
    if check_images and run.is_ready and looks_changed(run):
        steps["finetune"] = "stale (the dataset's files were touched)"
    steps["extract-features"] = run.features_state if run.is_ready else "missing"
    for step in ("extract-features", "svm", "fuse"):
        states = [_head_state(run, head) for head in run.heads_of(step)]
        if states and steps.get(step, "done") == "done":
            steps[step] = max(states, key=("done", "missing", "stale").index)
            if steps[step] == "missing" and "done" in states:  # as `reproduce` may leave it
                steps[step] = f"has fitted {states.count('done')} of {len(states)} heads"
    waiting = next((step for step, state in steps.items() if state != "done"), "evaluate")
    is_live = waiting in steps and run.is_in_use
    if is_live and waiting not in ("svm", "fuse"):  # those two can be run in either order
        steps[waiting] = "running"
    lines = [", ".join(f"{step} {state}" for step, state in steps.items())]
    if is_live:
        lines.append(_progress(run))
    with suppress(UserError):  # the next command that needs a damaged head fits it again
        head = run.default_head()
        if _head_state(run, head) == "done" and (top1 := run.noted_top1(head)) is not None:
            lines.append(f"top-1 of {head}: {top1:.2f}")
    return lines, None if is_live else waiting


def _head_state(run: Run, head: str) -> str:
    state, kind = run.head_state(head) if run.is_ready else "missing", run.recipe.heads[head].kind
    # A plug-in's code is compared only if it is loaded: a look-up by name would import torch.
    if state == "done" and kind in HEADS.entries:
        return "done" if run.head_info(head).get("plugin", "") == HEADS.code_id(kind) else "stale"
    return state


def _progress(run: Run) -> str:
    try:
        now = read_json(run.progress_path, "progress")
    except FileNotFoundError:  # no net is being trained just now
        return "a process is working on it"
    left = "" if now["seconds_left"] is None else f", {duration(now['seconds_left'])} left"
    return f"training {now['name']}: step {now['step']:,} of {now['steps']:,}{left}"
