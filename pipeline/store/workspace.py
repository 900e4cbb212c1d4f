"""The runs of a workspace, and which of them is the current one."""

import errno
import json
from contextlib import nullcontext
from pathlib import Path

from pipeline.runtime import locations
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import header, read_json, save_json
from pipeline.store.run import Run


class Workspace:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or locations.workspace()
        self._pointer = self.folder / "current.json"

    def run(self, name: str) -> Run:
        return Run(self.folder, name)

    def runs(self) -> list[Run]:
        return [self.run(path.parent.name) for path in sorted(self.folder.glob("runs/*/run.json"))]

    def begin(self, run: Run, command: str) -> None:
        """Called before a fine-tune, so that a crash never leaves the older run current."""
        with run.locked() if run.folder.exists() else nullcontext():  # one in use is left alone
            self._point_to(run, command)

    def finish(self, run: Run) -> None:
        if self.current()[0] == run.name:  # a run that was begun meanwhile stays the current one
            self._point_to(run, None)

    def _point_to(self, run: Run, unfinished: str | None) -> None:
        pointer = {"run": run.name, "unfinished": unfinished}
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
            if unfinished:
                raise UserError(
                    f"The last finetune, of run {name}, was refused or did not finish. To use what "
                    f"a run holds, name it with --run; or mend and repeat: {unfinished}"
                )
        if name is None:
            raise UserError(f"There is no run in {self.folder}. Run: pipeline run --dataset sample")
        run = self.run(name)
        if not run.record_path.exists():
            raise UserError(f"There is no run {name} in {self.folder}. See: pipeline status")
        return run
