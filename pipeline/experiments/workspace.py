"""The runs of a workspace, and which of them is the current one."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.experiments.run import Run
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import header, read_json, save_json


class Workspace:
    """The runs in `folder`: by default ./features, or PIPELINE_WORKSPACE."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or locations.workspace()
        self._pointer = self.folder / "current.json"

    def run(self, name: str) -> Run:
        """The run `name`, which need not exist."""
        return Run(self.folder, name)

    def runs(self) -> list[Run]:
        """Every run, by name."""
        return [self.run(path.parent.name) for path in sorted(self.folder.glob("runs/*/run.json"))]

    @contextmanager
    def claiming(self, run: Run) -> Iterator[None]:
        """Hold the lock of `run`, so that it counts as live. A refusal leaves no empty folders."""
        new = [path for path in (run.folder, run.folder.parent, self.folder) if not path.exists()]
        with run.locked():
            try:
                yield
            except UserError:
                with suppress(OSError):  # each goes only if it is empty
                    if new and not run.record_path.exists():
                        run.lock_path.unlink(missing_ok=True)
                    for folder in filter(Path.exists, new):
                        folder.rmdir()
                raise

    @contextmanager
    def making(self, run: Run, command: str) -> Iterator[None]:
        """Make `run` the current one, marked as unfinished until the block ends.

        So a crash never leaves the run before it current. A refusal that leaves `run` as it was
        is undone. `command` is the line that goes on with it. The caller is `claiming` the run.
        """
        before, record = self.current(), _content(run.record_path)
        self._point_to(run.name, command)
        try:
            yield
        except UserError:
            if self.current() == (run.name, command) and _content(run.record_path) == record:
                self._point_to(*before)
            raise
        if self.current()[0] == run.name:  # a run that was begun meanwhile stays the current one
            self._point_to(run.name, None)

    def _point_to(self, name: str | None, unfinished: str | None) -> None:
        if name is None:
            self._pointer.unlink()
            return
        pointer = {"run": name, "unfinished": unfinished}
        try:
            save_json(self._pointer, "current", pointer)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and self._pointer.exists():
                self._pointer.write_text(json.dumps(header("current") | pointer))  # needs no room
            raise

    def current(self) -> tuple[str | None, str | None]:
        """The current run's name, and the command to repeat if its `finetune` did not finish."""
        if not self._pointer.exists():
            return None, None
        pointer = read_json(self._pointer, "current")
        return pointer["run"], pointer["unfinished"]

    def open(self, name: str | None = None) -> Run:
        """The named run, or else the current one."""
        if name is None:
            name, unfinished = self.current()
            if name and unfinished and self.run(name).is_in_use:
                raise UserError(
                    f"Run {name} is still being fine-tuned: wait for it, or name another with "
                    "--run. See: pipeline status"
                )
            if unfinished:
                raise UserError(
                    f"The last finetune, of run {name}, did not finish. To use what a run holds, "
                    f"name it with --run; or repeat: {unfinished}"
                )
        if name is None:
            raise UserError(f"There is no run in {self.folder}. Run: pipeline run --dataset sample")
        run = self.run(name)
        if not run.record_path.exists():
            raise UserError(f"There is no run {name} in {self.folder}. See: pipeline status")
        return run


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None
