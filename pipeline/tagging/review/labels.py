"""A review on disk: the `path,label` table, and a hidden record of what that cannot hold."""

import hashlib
import os
import unicodedata
from collections import UserString
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.datasets.readers.listing import class_name, is_unlabelled
from pipeline.datasets.readers.manifest import (
    REQUIRED,
    check_labels,
    first_with_several,
    label_in_cell,
    picture_keys,
    record_path,
)
from pipeline.datasets.readers.paths import locate
from pipeline.datasets.readers.tables import read_table
from pipeline.datasets.spreadsheets import INVISIBLE, csv_line, path_cell
from pipeline.nets.siglip_text import prompt
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import DamagedFile, read_json, save_json
from pipeline.store.atomic import replacing, write_bytes
from pipeline.tagging.answers import UNKNOWN
from pipeline.tagging.output import OutputPaths
from pipeline.tagging.zero_shot import MOST_LABELS

NONE = UNKNOWN  # the label "none of these"
LONGEST_NAME = 200
Labels = Mapping[str, str]  # a class or NONE by `LabelsFile.key`, the latest decision last


class Draw(BaseModel):
    """One page of a spot check.

    Attributes:
        tags: the model's tag at the time, for each picture that was drawn.
        passed: pictures that would have been drawn too, had they had no label.
        basis: identifies the pictures to tag, the classes, and the other labels at the time.
    """

    model_config = ConfigDict(frozen=True)

    tags: dict[str, str]
    passed: tuple[str, ...]
    basis: str


class Record(BaseModel):
    """What a review knows besides its labels.

    Attributes:
        classes: every class in order, with labels or without.
        draws: the spot checks.
        at_random: for each picture that got its first label on the page, whether it is part of
            the random sample. `run` calibrates on none of the others.
        kept: labels that looked wrong and were confirmed.
        taken: the names and sources that a command line gave. Each is added only once, so that
            repeating the command does not bring back what was renamed or deleted.
        n_pictures: the size of the largest library that the labels were picked from.
    """

    model_config = ConfigDict(frozen=True)

    classes: tuple[str, ...] = ()
    draws: tuple[Draw, ...] = ()
    at_random: dict[str, bool] = Field(default_factory=dict)
    kept: dict[str, str] = Field(default_factory=dict)
    taken: tuple[str, ...] = ()
    n_pictures: int = 0

    def but(self, **changes: object) -> "Record":
        """A copy with these `changes` to its fields."""
        return self.model_copy(update=changes)


class LabelsFile:
    """The table `path`, which need not exist yet. People may edit it, also while it is open.

    Attributes:
        key: from a file's path to its name here, as `picture_keys` gives it.
        files: the path from the working directory of each picture in it, by key.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, str] = {}
        self.key, self._record_path = picture_keys(path), record_path(path)
        self._paths, self._line = OutputPaths(path), cache(self._row)
        self._columns: tuple[str, ...] = REQUIRED
        self._rows: dict[str, dict[str, str]] = {}  # those read, with their other columns
        self._stamp: tuple[int, ...] | None = None
        self._stored = Record()
        self._content, self._is_rewritable = b"", True

    @property
    def has_changed(self) -> bool:
        """Whether another program has written the table since the last `read` or `write`.

        A table that has gone is no change: the next `write` puts it back.
        """
        return self._read_stamp() not in (self._stamp, None)

    def _read_stamp(self) -> tuple[int, ...] | None:
        if not self.path.exists():
            return None
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self) -> tuple[dict[str, str], Record]:
        """The labels and the record, whose classes include all those of the labels."""
        stamp = self._read_stamp()
        if stamp and not self.path.is_file():
            raise UserError(f"{self.path} is not a file: choose another --out.")
        content = self.path.read_bytes() if stamp else b""
        record = self._read_record(content) if stamp else Record()
        labels = self._read_rows(record.classes) if content.strip() else {}
        used = [name for name in dict.fromkeys(labels.values()) if name != NONE]
        folded = {name.casefold(): name for name in (*record.classes, *sorted(used))}
        self._line.cache_clear()
        self._stamp, self._content, self._stored = stamp, content, record
        self._is_rewritable = not content.strip() or content == self._text(labels)
        return labels, record.but(classes=tuple(folded.values()))

    def _read_rows(self, known: Sequence[str]) -> dict[str, str]:
        table, label_in = read_table(self.path, REQUIRED), cache(label_in_cell)
        if table.is_predictions:
            raise UserError(f"{self.path} holds a model's tags, not labels: choose another --out.")
        numbered = [(n, row) for n, row in table.rows if row["path"] or row["label"]]
        if lacking := [n for n, row in numbered if not row["path"]]:
            raise UserError(
                f"{self.path}, line {lacking[0]}: no path. Fill it in, or remove the row."
            )
        paths = locate(self.path, table, [row["path"] for _, row in numbered])[0]
        labels: dict[str, str] = {}
        first_lines: dict[str, int] = {}
        rows, files = {}, {}
        for (number, row), path in zip(numbered, paths, strict=True):
            file, label = self._paths.file(path), label_in(row["label"])
            key = self.key(file)
            if label.casefold() == NONE:
                label = NONE
            elif is_unlabelled(label):
                label = ""
            else:
                first_lines.setdefault(label, number)
            if label and labels.setdefault(key, label) != label:
                raise UserError(
                    f"{self.path}, line {number}: {path} is {label!r} here and {labels[key]!r} "
                    "above. Remove one of the rows."
                )
            files[key], rows[key] = file, row
        if first_lines.keys() - known:
            check_labels(self.path, first_lines)
        self._columns, self._rows = tuple(filter(None, table.columns)), rows
        self.files |= files
        return labels

    def _read_record(self, content: bytes) -> Record:
        if not self._record_path.exists():
            return Record()
        stored = read_json(self._record_path, "review")
        try:
            was_cut_short = _digest(content) == stored["table_before"] != stored["table"]
            return Record.model_validate(stored["before" if was_cut_short else "record"])
        except (KeyError, ValidationError):
            raise DamagedFile(self._record_path, "review") from None

    def write(self, labels: Labels, record: Record) -> None:
        """Put both on disk. The pictures of `labels` must be in `files`."""
        content, target = self._text(labels), self.path.resolve()
        if target.exists() and not os.access(target, os.W_OK):
            raise UserError(f"{self.path} is read-only: change its permissions.")
        if not self._is_rewritable:  # it may hold a title, or notes outside the columns
            name = f".{self.path.name}.{_digest(self._content)[:8]}.bak"
            write_bytes(self.path.with_name(name), self._content)
        # The record goes first and fits both tables, so a kill between the two is harmless.
        both = {"table_before": _digest(self._content), "before": self._stored.model_dump()}
        both |= {"table": _digest(content), "record": record.model_dump()}
        save_json(self._record_path, "review", both, indent=None)
        with replacing(target) as scratch:
            scratch.write_bytes(content)
            if target.exists():
                scratch.chmod(target.stat().st_mode)
        self._stamp, self._stored = self._read_stamp(), record
        self._content, self._is_rewritable = content, True

    def _text(self, labels: Labels) -> bytes:
        """Rows that were read keep their places. One without a label stays if it holds more."""
        keys = [
            key
            for key, row in self._rows.items()
            if key in labels or is_unlabelled(row["label"]) or len(self._columns) > len(REQUIRED)
        ]
        keys += [key for key in labels if key not in self._rows]
        lines = [self._line(key, labels.get(key, "")) for key in keys]
        return "".join([csv_line(self._columns), *lines]).encode()

    def _row(self, key: str, label: str) -> str:
        # As UserString, the user's own cells get no guard against formulas: -3.5 stays a number.
        cells: dict[str, object] = {c: UserString(v) for c, v in self._rows.get(key, {}).items()}
        cells |= {"path": path_cell(self._paths.written(self.files[key])), "label": label}
        cells["split"] = cells.get("split") or "train"
        return csv_line(cells.get(column, "") for column in self._columns)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def checked_names(written: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    """The new classes `written`, if a labels file can hold them beside the classes `others`."""
    names = tuple(class_name(name).strip(f"{INVISIBLE} ") for name in written)
    if len(names) + len(others) > MOST_LABELS:
        raise UserError(f"A review takes {MOST_LABELS:,} classes at most.")
    by_meaning = {prompt(other.casefold()): other for other in others}
    for name in names:
        meaning = prompt(name.casefold())
        if meaning == prompt("") or len(name) > LONGEST_NAME:
            raise UserError(f"A class needs a name, of up to {LONGEST_NAME} characters.")
        if is_unlabelled(name):
            raise UserError(f"{name!r} stands for none of the classes: choose another name.")
        if label_in_cell(name) != name or "Cc" in map(unicodedata.category, name):
            raise UserError(f"A labels file would not read {name!r} back: use plain words.")
        if meaning in by_meaning:
            raise UserError(f"There is a class {by_meaning[meaning]!r} already: rename {name!r}.")
        by_meaning[meaning] = name
    if names and (several := first_with_several([*others, *names])):
        raise UserError(f"{several!r} would look like several labels: join its words with _.")
    return names
