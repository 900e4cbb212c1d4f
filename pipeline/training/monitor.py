"""What a training shows while it runs: its curves, and its step for `status`."""

import csv
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from pipeline.store.artefacts import Info, save_json

SECONDS_BETWEEN_REPORTS = 2.0


@contextmanager
def watching(
    folder: Path, progress: Path, name: str, history: Sequence[Info], steps: range, validates: bool
) -> Iterator[Callable[[int], None]]:
    """Yield the function to call after each step, with the number of steps done.

    The curves are written anew from `history`. A resumed training repeats the steps since its
    snapshot, so appending would give them twice.

    Args:
        folder: receives `NAME.csv` and TensorBoard's `NAME/`. The caller holds the run's lock.
        progress: the run's `progress.json`.
        name: what is trained.
        history: the learning curve, which the training appends to.
        steps: the steps that are left.
        validates: whether some points will have `val_` metrics.
    """
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        stack.callback(progress.unlink, missing_ok=True)
        writers = [stack.enter_context(_csv(folder / f"{name}.csv", validates))]
        if find_spec("tensorboard"):
            writers.append(stack.enter_context(_tensorboard(folder / name)))
        written, began = 0, time.monotonic()
        reported = began - SECONDS_BETWEEN_REPORTS

        def update(done: int) -> None:
            nonlocal written, reported
            for point in history[written:]:
                for write in writers:
                    write(point)
            written, now = len(history), time.monotonic()
            if now - reported >= SECONDS_BETWEEN_REPORTS:
                reported, timed = now, done - steps.start
                left = (now - began) / timed * (steps.stop - done) if timed else None
                state = {"name": name, "step": done, "steps": steps.stop, "seconds_left": left}
                save_json(progress, "progress", state)

        update(steps.start)
        yield update


@contextmanager
def _csv(path: Path, validates: bool) -> Iterator[Callable[[Info], None]]:
    columns: list[str] = []
    with path.open("w", encoding="utf-8", newline="", buffering=1) as file:
        rows = csv.writer(file, lineterminator="\n")

        def write(point: Info) -> None:
            if not columns:
                metrics = [key for key in point if key not in ("step", "rate")]
                held_out = [f"val_{key}" for key in metrics if not key.startswith("val_")]
                columns.extend(dict.fromkeys([*point, *(held_out if validates else ())]))
                rows.writerow(columns)
            rows.writerow([point.get(column) for column in columns])

        yield write


@contextmanager
def _tensorboard(folder: Path) -> Iterator[Callable[[Info], None]]:
    from torch.utils.tensorboard import SummaryWriter

    for earlier in folder.glob("events.out.tfevents.*"):
        earlier.write_bytes(b"")  # if it were deleted, an open TensorBoard would stop reading
    # The purge tells a TensorBoard that is open to forget what it read from those files.
    with SummaryWriter(str(folder), purge_step=0) as events:

        def write(point: Info) -> None:
            for key in point.keys() - {"step"}:
                events.add_scalar(key, point[key], point["step"])
            events.flush()

        yield write
