"""What the commands write: rows in three formats, the `--out` file, and counts of other files.

A hidden record beside the `--out` file tells an edited file from one that may be replaced, and
lets a later command keep the rows of earlier ones.
"""

import errno
import glob
import hashlib
import io
import json
import os
import re
import sys
from collections import Counter, UserString
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.runtime.addresses import is_address, without_credentials
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_json, save_json
from pipeline.store.atomic import replacing, sweep
from pipeline.store.locks import try_lock
from pipeline.store.migrations import output_from_journal
from pipeline.tagging.answers import Prediction

PROBLEMS_SHOWN = 5
ROW_GROUP = 8192
NUMBER = re.compile(r"[+-][\d.]+([eE][+-]?\d+)?")  # it begins as a formula does, and is harmless


class RowFormat(NamedTuple):
    """The columns of `predict`'s output."""

    calibrated: bool  # whether the model's scores are probabilities
    ranks: int  # how many of the best classes get columns of their own
    settings: Mapping[str, str]  # "indoor" or "outdoor" by class, for the Places categories
    tags: Sequence[str] = ()  # the model's free-standing tags

    @classmethod
    def of(cls, model: Any, classifier: Any, top_k: int, precision: float | None) -> "RowFormat":
        """The columns for the names of `model` and the calibration of its `classifier`."""
        # Where the label may be "unknown", the best class gets a column of its own.
        is_ranked = top_k > 1 or precision or classifier.rejects_unfamiliar
        ranks = min(top_k, len(model.classes)) if is_ranked else 0
        return cls(classifier.is_calibrated, ranks, {}, model.tags)

    def record(self, path: str | None, prediction: Prediction) -> dict[str, Any]:
        """The columns for the file `path` and its `prediction`."""
        scores = prediction.tag_scores
        own = {f"score:{tag}": round(scores[tag], 4) if scores else None for tag in self.tags}
        return self._cells(path, prediction) | own

    def lines(
        self, suffix: str, rows: Iterable[tuple[str, Prediction, Mapping]], columns: Info
    ) -> Iterator[bytes]:
        """The content of a file with this `suffix`. Each of `rows` has cells of these `columns`."""
        names = self.record("", Prediction())
        if suffix == ".parquet":
            types = dict.fromkeys(names, "string")
            types |= {name: "float64" for name in names if name.startswith(("confid", "score:"))}
            types |= dict.fromkeys(names.keys() & {"calibrated", "familiar"}, "bool")
            records = (self.record(path_cell(path), answer) | {**own} for path, answer, own in rows)
            yield from parquet_parts(records, types | columns)
            return
        yield b"" if suffix == ".jsonl" else csv_line([*names, *columns]).encode()
        for path, prediction, own in rows:
            if suffix == ".jsonl":
                cells = self.record(path, prediction) | {name: own.get(name) for name in columns}
                text = json.dumps(cells, ensure_ascii=False, default=str) + "\n"
            else:  # one format for all scores is five times as fast as a cell each
                scores = tuple(prediction.tag_scores.values())
                text = csv_line(self._cells(path_cell(path), prediction).values())[:-1]
                text += (",%.4f" if scores else ",") * len(self.tags) % scores
                text += csv_tail(own, columns)
            yield text.encode(errors="backslashreplace")  # a file's name need not be UTF-8

    def _cells(self, path: str | None, prediction: Prediction) -> dict[str, object]:
        cells: dict[str, object] = {
            "path": path,
            "label": prediction.label or None,
            "confidence": prediction.confidence and round(prediction.confidence, 6),
            "error": prediction.error,
            "calibrated": None if prediction.error else self.calibrated,
        }
        if self.calibrated:
            cells["familiar"] = prediction.familiar
        if self.settings:
            cells["setting"] = self.settings.get(prediction.label or "")
        for n in range(self.ranks):
            label, score = prediction.top[n] if prediction.top else (None, None)
            cells |= {f"label_{n + 1}": label, f"confidence_{n + 1}": score and round(score, 6)}
        if self.tags:
            cells["tags"] = "|".join(prediction.tags)
        return cells | {"source": prediction.source}


def csv_tail(cells: Mapping[str, Any], columns: Iterable[str]) -> str:
    """The end of a CSV line: an input table's `cells` of these `columns`."""
    # Only a str gets the guard against formulas, which would spoil a negative number.
    own = [UserString(c) if NUMBER.fullmatch(str(c)) else c for c in map(cells.get, columns)]
    return csv_line(["", *own]) if own else "\n"


def parquet_parts(records: Iterator[dict[str, Any]], types: Info) -> Iterator[bytes]:
    """A Parquet file of `records` in pieces, given each column's Arrow type."""
    from pyarrow import Table, parquet, schema

    with parquet.ParquetWriter(sink := io.BytesIO(), schema(types)) as writer:
        while group := list(islice(records, ROW_GROUP)):
            writer.write_table(Table.from_pylist(group, writer.schema))
            yield sink.getvalue()
            sink.truncate(sink.seek(0))  # the writer counts its own position
    yield sink.getvalue()


class NotOurs(UserError):
    """The file `path` holds something that must not be replaced."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was not written by this command, or was edited since: choose another --out."
        )


class Entry(NamedTuple):
    """A row of an output: its `path` as written, the image's `hash`, and its answer."""

    path: str
    hash: str = ""
    label: str | None = None
    confidence: float | None = None
    tags: Sequence[str] = ()


class OutputPaths:
    """Turns paths from the working directory into paths from the folder of `out`, and back."""

    def __init__(self, out: Path) -> None:
        self._folder, self._real = os.path.dirname(out), cache(os.path.realpath)
        self._seen_from_out = cache(self._relative)

    def written(self, file: str) -> str:
        """How the output names `file`. An absolute path stays as it is."""
        if is_address(file):
            return without_credentials(file)
        if os.path.isabs(file) or not (self._folder and file):
            return file
        folder, name = os.path.split(file)
        return os.path.join(self._seen_from_out(folder), name)

    def file(self, written: str) -> str:
        """The path from the working directory to the file that the output names as `written`."""
        return os.path.join(self._folder, written)

    def identity(self, file: str) -> tuple[str, str]:
        """The real folder and the name of `file`, which are the same for any path to it."""
        folder, name = os.path.split(file)
        return self._real(folder), name

    def _relative(self, folder: str) -> str:
        way = os.path.relpath(os.path.abspath(folder), os.path.abspath(self._folder))
        if self._real(os.path.join(self._folder, way)) != self._real(folder):  # .. left a link
            way = os.path.relpath(self._real(folder), self._real(self._folder))
        return "" if way == os.curdir else way


class Output:
    """The file `path` that `command` writes, or else stdout.

    Raises NotOurs unless the file's record matches its content, and is of the same command.

    Attributes:
        paths: how it names files.
        entries: its rows now.
        presence: the `Presence.record` of their folders.
    """

    def __init__(self, path: Path | None, command: str) -> None:
        self.path, self.paths, self._command = path, OutputPaths(path or Path()), command
        self._digest = _digest(path) if path else None
        record: Info = {"rows": []}
        if path and self._digest:
            if _hidden(path, "json").exists():
                record = read_json(_hidden(path, "json"), "output")
            else:
                record = output_from_journal(_hidden(path, "journal"), path)
            # Earlier releases name no command, and only their `predict` recorded rows.
            writer = record.get("command", "predict" if record["rows"] else command)
            if self._digest not in record["digests"] or writer != command:
                raise NotOurs(path)
        self.presence = record.get("presence", {})
        self.entries = [Entry(*row) for row in record["rows"]]

    def write(
        self, lines: Iterable[bytes], entries: Sequence[Entry] = (), presence: Info | None = None
    ) -> None:
        """Replace the file by `lines`, and its record by `entries`, which `lines` may fill in."""
        if (path := self.path) is None:
            sys.stdout.buffer.writelines(lines)
            sys.stdout.buffer.flush()
            return
        with replacing(path.resolve()) as scratch:
            with scratch.open("wb") as file:
                file.writelines(lines)
            if _digest(path) not in (self._digest, None):  # a job can take hours
                raise NotOurs(path)
            if path.exists():
                scratch.chmod(path.stat().st_mode)
            # The record goes first and allows both contents, so a kill between the two is harmless.
            record = {"command": self._command, "digests": [self._digest, _digest(scratch)]}
            about = {"presence": presence or {}, "rows": entries}
            save_json(_hidden(path, "json"), "output", record | about, indent=None)
        _hidden(path, "journal").unlink(missing_ok=True)


@contextmanager
def claim(path: Path | None, command: str) -> Iterator[Output]:
    """Lock and open the `Output` of `command` at `path`."""
    # Checked first, so that no lock file is left beside a file of the user's.
    if path and _digest(path) and not any(_hidden(path, e).exists() for e in ("json", "journal")):
        raise NotOurs(path)
    with sole_writer(path, "writing") if path else nullcontext():
        yield Output(path, command)


@contextmanager
def sole_writer(path: Path, work: str) -> Iterator[None]:
    """Lock `path` for `work`, and remove what killed writers left of it and its hidden files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with try_lock(_hidden(path, "lock"), f"{work} {path}"):
        for dots in (".", ".."):
            sweep(path.parent, f"{dots}{glob.escape(path.name)}.*.tmp")
        yield


class Outcomes:
    """What became of each sidecar or link, in `counts`. One bad file does not stop the rest."""

    OTHERS = "of other classes kept (--replace-keywords removes them)"

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []

    @contextmanager
    def attempt(self, failure: str, path: str) -> Iterator[None]:
        """Count an OSError of the block as `failure`, and a ValueError as "left alone"."""
        try:
            yield
            return
        except ValueError as error:
            failure, reason = "left alone", str(error)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # every other file would fail too
                raise OSError(error.errno, error.strerror, path) from None
            reason = (error.strerror or str(error)).lower()
        self.counts[failure] += 1
        self.problems.append(f"{path}: {reason}.")
        if len(self.problems) <= PROBLEMS_SHOWN:
            log(f"{failure.capitalize()}: {self.problems[-1]}")

    def require(self, message: str, *successes: str) -> Counter[str]:
        """Return the counts. If there were problems and no `successes`, fail with `message`."""
        if self.problems and not any(self.counts[outcome] for outcome in successes):
            raise UserError(f"{message}: {self.problems[0]}")
        return +self.counts


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _digest(path: Path) -> str | None:
    """The file's SHA-256, or None if it is missing or empty, and so holds nothing to lose."""
    if path.exists() and not path.is_file():
        raise NotOurs(path)
    if not path.exists() or path.stat().st_size == 0:
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
