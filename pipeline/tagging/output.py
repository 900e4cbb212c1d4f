"""The file that `predict --out` writes, and the hidden record of what it holds.

The record tells an edited file from one that may be replaced, and lets a later command keep the
pictures of earlier ones.
"""

# Paths are strings here: pathlib takes seconds longer over 200,000 of them.
# ruff: noqa: PTH100, PTH117, PTH118

import glob
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn

from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_json, save_json
from pipeline.store.atomic import replacing, sweep
from pipeline.store.locks import try_lock
from pipeline.store.migrations import output_from_journal


class NotOurs(UserError):
    """The file `path` holds something that must not be replaced."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was not written by this command, or was edited since: choose another --out."
        )


class Entry(NamedTuple):
    """A row of an output: its `path` as written, the file's content `hash`, and its answer."""

    path: str
    hash: str = ""
    label: str | None = None
    confidence: float | None = None


class OutputPaths:
    """Turns paths from the working directory into paths from the folder of `out`, and back."""

    def __init__(self, out: Path) -> None:
        self._folder, self._real = os.path.dirname(out), cache(os.path.realpath)  # noqa: PTH120
        self._seen_from_out = cache(self._relative)

    def written(self, file: str) -> str:
        """How the output names `file`. An absolute path stays as it is."""
        if os.path.isabs(file) or not self._folder:
            return file
        folder, name = os.path.split(file)
        return os.path.join(self._seen_from_out(folder), name)

    def file(self, written: str) -> str:
        """The path from the working directory to the file that the output names as `written`."""
        return os.path.join(self._folder, written)

    def identity(self, file: str) -> tuple[str, str]:
        """Equal for two paths to one `file`. A link beside its target is a file of its own."""
        folder, name = os.path.split(file)
        return self._real(folder), name

    def _relative(self, folder: str) -> str:
        way = os.path.relpath(os.path.abspath(folder), os.path.abspath(self._folder))
        if self._real(os.path.join(self._folder, way)) != self._real(folder):  # .. left a link
            way = os.path.relpath(self._real(folder), self._real(self._folder))
        return "" if way == os.curdir else way


class Output:
    """The CSV or JSON Lines file `path`, which `claim` found free to be written.

    Attributes:
        entries: its rows now.
        presence: the `Presence.record` of their folders.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record_path = path.with_name(f".{path.name}.json")
        self._journal_path = path.with_name(f".{path.name}.journal")
        self._folder = os.path.realpath(path.parent)
        self._digest = _digest(path)
        record = self._read_record() if self._digest else {}
        self.presence = record.get("presence", {})
        self.entries = [Entry(*row) for row in record.get("rows", [])]
        if (before := record.get("folder", self._folder)) != self._folder:
            self.entries = [self._moved_along(entry, before) for entry in self.entries]

    def _read_record(self) -> Info:
        if self._record_path.exists():
            record = read_json(self._record_path, "output")
        else:
            record = output_from_journal(self._journal_path, self.path)
        return record if self._digest in record["digests"] else self.refuse()

    def refuse(self) -> NoReturn:
        """Stop, as the file holds something that must not be replaced."""
        raise NotOurs(self.path)

    def _moved_along(self, entry: Entry, before: str) -> Entry:
        """A library may have moved together with its tags."""
        inside = entry.path.removeprefix(os.path.join(before, ""))
        if inside == entry.path or os.path.lexists(entry.path):
            return entry
        return entry._replace(path=os.path.join(self._folder, inside))

    def write(self, lines: Iterable[bytes], entries: Sequence[Entry], presence: Info) -> None:
        """Replace the file by `lines`. Once those are read, `entries` must describe its rows."""
        with replacing(self.path.resolve()) as scratch:
            with scratch.open("wb") as file:
                file.writelines(lines)
            if _digest(self.path) not in (self._digest, None):  # a job can take hours
                self.refuse()
            if self.path.exists():
                scratch.chmod(self.path.stat().st_mode)
            # The record goes first and allows both contents, so a kill between the two is harmless.
            record: Info = {"digests": [self._digest, _digest(scratch)], "folder": self._folder}
            record |= {"presence": presence, "rows": entries}
            save_json(self._record_path, "output", record, indent=None)
        self._journal_path.unlink(missing_ok=True)


@contextmanager
def claim(path: Path) -> Iterator[Output]:
    """The output `path`, once it is certain that this process may write there."""
    ours = (path.with_name(f".{path.name}.{end}").exists() for end in ("json", "journal"))
    if _digest(path) and not any(ours):  # before the lock file is made
        raise NotOurs(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with try_lock(path.with_name(f".{path.name}.lock"), f"writing {path}"):
        for name in (path.name, f".{path.name}.json"):
            sweep(path.parent, f".{glob.escape(name)}.*.tmp")
        yield Output(path)


@contextmanager
def claim_for_listing(path: Path | None) -> Iterator[Callable[[Iterable[bytes]], None]]:
    """A function that writes lines to `path`, or else to stdout. A file of tags is refused."""
    if path is None:
        yield sys.stdout.buffer.writelines
        return
    with claim(path) as output:
        if output.entries:
            output.refuse()
        yield lambda lines: output.write(lines, [], {})


def _digest(path: Path) -> str | None:
    """None for a file that is missing or empty, which holds nothing to lose."""
    if path.exists() and not path.is_file():
        raise NotOurs(path)
    if not path.exists() or path.stat().st_size == 0:
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
