"""A review on disk: the labels file, and a hidden record of what that cannot hold."""

import hashlib
import os
import re
import unicodedata
from collections import UserString
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from pipeline.datasets.readers.listing import class_name, is_unlabelled
from pipeline.datasets.readers.manifest import (
    REQUIRED,
    check_labels,
    first_with_several,
    label_in_cell,
    picture_keys,
    record_path,
    tag_answers,
)
from pipeline.datasets.readers.paths import locate
from pipeline.datasets.readers.tables import ANSWERS, NOT_TAGS, read_table
from pipeline.datasets.spreadsheets import INVISIBLE, csv_line, path_cell
from pipeline.heads.tagger import MOST_TAGS
from pipeline.nets.siglip_text import prompt
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import DamagedFile, digest, read_json, save_json
from pipeline.store.atomic import replacing, write_bytes
from pipeline.tagging.answers import UNKNOWN
from pipeline.tagging.output import OutputPaths
from pipeline.tagging.zero_shot import MOST_LABELS

CLASSES = "label"  # their column; that of a tag has its name
NONE, YES, NO = UNKNOWN, "1", "0"  # the label for none of the classes, and those of a tag
LONGEST_NAME = 200
Cell = tuple[str, str]  # an image's `LabelsFile.key`, and a column
Labels = Mapping[Cell, str]  # the latest decision last


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: object) -> Self:
        """A copy with these `changes` to its fields."""
        return self.model_copy(update=changes)


class Draw(_Frozen):
    """One page of a spot check."""

    tags: dict[str, str] = {}  # the guess for each image that was drawn
    passed: tuple[str, ...] = ()  # images that would have been drawn too, had they had no label
    basis: str  # the `Record.basis` of the model
    column: str = CLASSES
    job: str = ""  # the `Library.job_id`


class Record(_Frozen):
    """What a review knows besides its labels. Images are named by their keys."""

    classes: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    draws: tuple[Draw, ...] = ()
    # For each image with a label from the page: whether it is of a random sample, and calibrates.
    at_random: dict[str, bool] = {}
    kept: dict[str, str] = {}  # labels that looked wrong and were confirmed
    asked: dict[str, int] = {}  # for each NONE, how many of the first classes it is a no for
    hashes: dict[str, str] = {}  # what each labelled or drawn image is found by after a move
    renamed: dict[str, str | None] = {}  # the next name of each earlier class or tag, if any
    # A command line's names and sources are added once, or repeating it would undo a deletion.
    taken: tuple[str, ...] = ()
    n_pictures: int = 0  # the size of the largest library that the labels were picked from

    @property
    def all_names(self) -> tuple[str, ...]:
        """The classes and then the tags."""
        return *self.classes, *self.tags

    def names(self, column: str) -> tuple[str, ...]:
        """The labels that `column` may hold."""
        return (*self.classes, NONE) if column == CLASSES else (YES, NO) * (column in self.tags)

    def current(self, name: str | None) -> str | None:
        """What the class or tag `name` is called now, or None if it was deleted."""
        while name in self.renamed and name not in self.all_names:
            name = self.renamed[name]
        return name

    def renewed(self, column: str, label: str | None) -> tuple[str, str | None]:
        """`column` and `label` in the present names. The column of a deleted tag is ""."""
        if column == CLASSES:
            return column, self.current(label)
        return self.current(column) or "", label

    def replaced(self, old: str, new: str | None) -> Self:
        """With the class or tag `old` renamed, merged into the label `new`, or deleted."""
        if old not in self.all_names:
            raise UserError(f"There is no class or tag {old!r}. It may have been renamed.")
        is_gone = new != old and new in (None, NONE, *self.classes)
        classes, tags = (
            tuple(new if name == old else name for name in names if not (is_gone and name == old))
            for names in (self.classes, self.tags)
        )
        asked = {k: n - (is_gone and old in self.classes[:n]) for k, n in self.asked.items()}
        kept = {k: new if name == old and new else name for k, name in self.kept.items()}
        record = self.but(classes=classes, tags=tags, renamed=self.renamed | {old: new})
        draws = []
        for draw in self.draws:
            guesses = {k: record.renewed(draw.column, g)[1] or g for k, g in draw.tags.items()}
            draws.append(draw.but(tags=guesses, column=record.renewed(draw.column, None)[0]))
        return record.but(asked=asked, kept=kept, draws=tuple(draws))

    def with_nones(self, labels: Labels) -> Self:
        """With each new NONE among `labels` noted as a no for the present classes."""
        nones, count = [key for (key, _), name in labels.items() if name == NONE], len(self.classes)
        return self.but(asked={key: min(self.asked.get(key, count), count) for key in nones})

    def newer(self, key: str) -> tuple[str, ...]:
        """The classes that were added since the image `key` got the label NONE."""
        return self.classes[self.asked.get(key, len(self.classes)) :]

    @property
    def last_draws(self) -> list[Draw]:
        """The latest draws, which are of one model."""
        return [draw for draw in self.draws if draw.basis == self.draws[-1].basis]

    def without_last_draws(self, labels: Labels) -> Labels:
        """`labels` without those that answer the `last_draws`."""
        drawn = {(key, draw.column) for draw in self.last_draws for key in draw.tags}
        return {cell: label for cell, label in labels.items() if cell not in drawn}

    def basis(self, labels: Labels) -> str:
        """An id of the model of `labels`. Older NONEs are left out, as a draw may include them."""
        firm = [(*c, label) for c, label in labels.items() if label != NONE or not self.newer(c[0])]
        return digest(self.classes, self.tags, sorted(firm))


class LabelsFile:
    """The table `path`, which need not exist yet. People may edit it, also while it is open.

    Attributes:
        key: from a file's path to its name here, as `picture_keys` gives it.
        files: the path from the working directory of each image in it, by key.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, str] = {}
        self.key, self._record_path = picture_keys(path), record_path(path)
        self._paths, self._line = OutputPaths(path), cache(self._row)
        self._columns: tuple[str, ...] = REQUIRED  # but for those of tags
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

    def read(self) -> tuple[dict[Cell, str], Record]:
        """The labels and the record, whose classes and tags include all those of the labels."""
        stamp = self._read_stamp()
        if stamp and not self.path.is_file():
            raise UserError(f"{self.path} is not a file: choose another --out.")
        content = self.path.read_bytes() if stamp else b""
        record = self._read_record(content) if stamp else Record()
        labels = self._read_rows(record) if content.strip() else {}
        used = {name for (_, column), name in labels.items() if column == CLASSES} - {NONE}
        classes = {name.casefold(): name for name in (*record.classes, *sorted(used))}
        tags = {n.casefold(): n for n in (*record.tags, *(c for _, c in labels if c != CLASSES))}
        if both := classes.keys() & tags.keys():
            raise UserError(f"In {self.path}, {min(both)!r} is a class and a tag: rename one.")
        self._line.cache_clear()
        self._stamp, self._content, self._stored = stamp, content, record
        record = record.but(classes=tuple(classes.values()), tags=tuple(tags.values()))
        self._is_rewritable = not content.strip() or content == self._text(labels, record.tags)
        return labels, record.with_nones(labels)

    def _read_rows(self, known: Record) -> dict[Cell, str]:
        table, label_in = read_table(self.path, REQUIRED), cache(label_in_cell)
        if table.is_predictions:
            raise UserError(f"{self.path} holds a model's tags, not labels: choose another --out.")
        ours = {*table.binary, "tags", *map(str.casefold, known.tags)}
        columns = tuple(column for column in table.columns if column and column not in ours)
        filled = [column for column in table.columns if column in (*ours, *REQUIRED)]
        numbered = [(n, row) for n, row in table.rows if any(row[column] for column in filled)]
        for tag in set(filled) - {*table.binary, *REQUIRED, "tags"}:
            if odd := [n for n, row in numbered if row[tag] not in ("", *ANSWERS)]:
                raise UserError(f"{self.path}, line {odd[0]}: write 1, 0 or nothing for {tag!r}.")
        for slip in table.slips:
            log(f"{self.path}: {slip} That column is kept, and is no tag.")
        if lacking := [n for n, row in numbered if not row["path"]]:
            raise UserError(f"{self.path}, line {lacking[0]}: no path. Add it, or remove the row.")
        paths = locate(self.path, table, [row["path"] for _, row in numbered])[0]
        tags, has_classes = tag_answers(self.path, table, numbered)
        labels: dict[Cell, str] = {}
        first_lines: dict[str, int] = {}
        rows, files = {}, {}
        for (number, row), path in zip(numbered, paths, strict=True):
            file, label = self._paths.file(path), label_in(row["label"]) if has_classes else ""
            key = self.key(file)
            if label.casefold() == NONE:
                label = NONE
            elif is_unlabelled(label):
                label = ""
            else:
                first_lines.setdefault(label, number)
            cells = {tag: YES if yes[number] else NO for tag, yes in tags.items() if number in yes}
            for column, cell in ({CLASSES: label} | cells).items():
                if cell and (above := labels.setdefault((key, column), cell)) != cell:
                    raise UserError(
                        f"{self.path}, line {number}: {path} has the {column} {cell!r} here and "
                        f"{above!r} above. Remove one of the rows."
                    )
            files[key], rows[key] = file, row
        if first_lines.keys() - known.classes:
            check_labels(self.path, first_lines)
        self._columns, self._rows = columns, rows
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
        """Put both on disk. The images of `labels` must be in `files`."""
        content, target = self._text(labels, record.tags), self.path.resolve()
        if target.exists() and not os.access(target, os.W_OK):
            raise UserError(f"{self.path} is read-only: change its permissions.")
        if not self._is_rewritable:  # it may hold a title, or notes outside the columns
            name = f".{self.path.name}.{_digest(self._content)[:8]}.bak"
            write_bytes(self.path.with_name(name), self._content)
        self.write_record(record, content)
        with replacing(target) as scratch:
            scratch.write_bytes(content)
            if target.exists():
                scratch.chmod(target.stat().st_mode)
        self._stamp, self._stored = self._read_stamp(), record
        self._content, self._is_rewritable = content, True

    def write_record(self, record: Record, content: bytes | None = None) -> None:
        """It goes before a new table `content` and fits both, so a kill between is harmless."""
        both = {"table_before": _digest(self._content), "before": self._stored.model_dump()}
        both |= {"table": _digest(content or self._content), "record": record.model_dump()}
        save_json(self._record_path, "review", both, indent=None)

    def move(self, keys: Mapping[str, str], files: Mapping[str, str]) -> None:
        """Give rows their new `keys`, by the old ones. `files` has the new keys' paths."""
        self._rows = rekeyed(self._rows, keys)
        self.files |= {key: files[key] for key in keys.values()}
        self._line.cache_clear()

    def _text(self, labels: Labels, tags: tuple[str, ...]) -> bytes:
        """Rows that were read keep their places. One without a label stays if it holds more."""
        labelled, has_more = {key: None for key, _ in labels}, len(self._columns) > len(REQUIRED)
        keys = [
            key
            for key, row in self._rows.items()
            if key in labelled or is_unlabelled(row["label"]) or has_more
        ]
        keys += [key for key in labelled if key not in self._rows]
        columns = CLASSES, *tags
        lines = [self._line(key, *(labels.get((key, c), "") for c in columns)) for key in keys]
        return "".join([csv_line((*self._columns, *tags)), *lines]).encode()

    def _row(self, key: str, label: str, *answers: str) -> str:
        # As UserString, the user's own cells get no guard against formulas: -3.5 stays a number.
        cells: dict[str, object] = {c: UserString(v) for c, v in self._rows.get(key, {}).items()}
        cells |= {"path": path_cell(self._paths.written(self.files[key])), "label": label}
        cells["split"] = cells.get("split") or "train"
        return csv_line([*(cells.get(column, "") for column in self._columns), *answers])

    def with_names(self, record: Record, written: Sequence[str], are_tags: bool) -> Record:
        """`record` with the new classes or tags `written`, if this file can hold them."""
        names = tuple(class_name(name).strip(f"{INVISIBLE} ") for name in written)
        kind, most = ("tags", MOST_TAGS) if are_tags else ("classes", MOST_LABELS)
        if len(every := (*getattr(record, kind), *names)) > most:
            raise UserError(f"A review takes {most:,} {kind} at most.")
        by_meaning = {prompt(other.casefold()): other for other in record.all_names}
        for name in names:
            meaning = prompt(folded := name.casefold())
            if meaning == prompt("") or len(name) > LONGEST_NAME:
                raise UserError(f"It needs a name, of up to {LONGEST_NAME} characters.")
            if is_unlabelled(name):
                raise UserError(f"{name!r} stands for none of the classes: choose another name.")
            is_odd = label_in_cell(name) != name or "Cc" in map(unicodedata.category, name)
            if is_odd or (are_tags and re.search(r"^\W|\W$|\|", name)):
                raise UserError(f"A labels file would not read {name!r} back: use plain words.")
            if name == CLASSES or (
                are_tags and (NOT_TAGS.fullmatch(folded) or folded in ("tags", *self._columns))
            ):
                raise UserError(f"{name!r} is a column of the labels file: choose another name.")
            if meaning in by_meaning:
                raise UserError(f"There is {by_meaning[meaning]!r} already: rename {name!r}.")
            by_meaning[meaning] = name
        if names and not are_tags and (several := first_with_several(every)):
            raise UserError(f"{several!r} would look like several labels: join its words with _.")
        return record.but(**{kind: every})


def rekeyed(entries: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """`entries` under their new `keys`. One that has moved replaces one that has not."""
    replaced = set(keys.values()) - keys.keys()
    return {keys.get(key, key): entry for key, entry in entries.items() if key not in replaced}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
