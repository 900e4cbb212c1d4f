"""A review's decisions, with no server: labels, names, undo and refitting.

Each change is on disk before its method returns. One that raises has changed nothing. Any thread
may call any method.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.runtime.errors import UserError
from pipeline.tagging.review.groups import Group, Model, Snapshot
from pipeline.tagging.review.labels import CLASSES, NONE, Cell, Draw, Labels, LabelsFile, Record
from pipeline.tagging.review.library import Library

Edits = Mapping[Any, tuple[Any, Any]]  # the value before and after by key, with None for no value


@dataclass(frozen=True)
class Decision:
    """A person's `label` in `column` for the image `id`, or None to remove it.

    `was` is the label that the person saw. If the image has another by now, it keeps that.
    `image` is its hash, which finds it if the numbers have changed with a restart.
    """

    id: int
    label: str | None
    was: str | None = None
    column: str = CLASSES
    image: str = ""


class _Change(NamedTuple):
    labels: Edits
    before: Record
    after: Record


class Review:
    """The `labels` and `record` of a `library`, kept in `file`, and the model that learns them.

    Nothing is written before the first change. Changes return their number, for `undo`.

    Attributes:
        now: the present labels and guesses. A snapshot never changes.
        revision: counts the changes.
        is_due: set while the model lags behind the labels or the library.
    """

    def __init__(self, library: Library, file: LabelsFile, labels: Labels, record: Record) -> None:
        self.library, self.file, self.revision = library, file, 0
        self.now, self._learnt = Snapshot(library, labels, record.with_nones(labels)), ""
        self.is_due = threading.Event()
        self.is_due.set()
        self._changes: list[_Change] = []
        self._lock, self._fitting = threading.RLock(), threading.Lock()

    @property
    def is_learning(self) -> bool:
        """Whether the model has yet to learn the latest labels."""
        return self._learnt != self.now.basis

    def group(self, column: str = CLASSES) -> Group:
        """The present labels and guesses of the classes, or of the tag `column`."""
        if (found := self.now.groups.get(column)) is None:
            raise UserError(f"There is no tag {column!r}. It may have been renamed or deleted.")
        return found

    def library_changed(self) -> None:
        """Note that more images are ready, or unreadable, or grouped."""
        with self._lock:
            self._adopt(self.now.labels, self.now.record, self.now.model)
        self.is_due.set()

    def refit(self) -> None:
        """Learn from the present labels, and guess again. Decisions go on meanwhile."""
        with self._fitting:
            with self._lock:
                self.is_due.clear()
                now, model = self.now, None
            if now.record.all_names:
                model = Model(Snapshot(self.library, now.learnt, now.record), now.model)
            with self._lock:
                self._adopt(self.now.labels, self.now.record, model, now.basis)

    def read_edits(self) -> None:
        """Take over what another program has written to the labels file."""
        with self._lock:
            if self.file.has_changed:
                self._adopt(*self.file.read(), self.now.model)
                self.revision += 1

    def decide(self, decisions: Sequence[Decision], keep: bool = False) -> tuple[int, list[int]]:
        """Save `decisions`. With `keep`, those labels are no longer listed as likely wrong.

        Also returns the images that were left as they are: those with a label that the person has
        not seen, or whose class, tag or file has gone. Old names stand for the present ones.
        """
        with self._changing() as (labels, record):
            conflicts, kept, asked = [], dict(record.kept), dict(record.asked)
            for each in decisions:
                key = self.library.find(each.id, each.image)
                column, label = record.renewed(each.column, each.label)
                found, was = labels.get((key, column)), record.renewed(each.column, each.was)[1]
                is_offered = found == NONE and was is None and record.newer(key)
                is_named = each.label is None or label in record.names(column)
                if not (key and is_named and (found in (was, label) or is_offered)):
                    conflicts.append(each.id)
                    continue
                labels.pop((key, column), None)
                labels |= {(key, column): label} if label else {}
                if column == CLASSES:
                    asked.pop(key, None)
                    kept |= {key: label} if keep and label else {}
            new = dict.fromkeys((key for key, _ in labels.keys() - self.now.labels.keys()), False)
            record = record.but(kept=kept, asked=asked, at_random=record.at_random | new)
            return self._commit(labels, record), conflicts

    def add(self, name: str, is_tag: bool = False) -> int:
        """Add the class or tag `name`."""
        with self._changing() as (labels, record):
            return self._commit(labels, self.file.with_names(record, [name], is_tag))

    def rename(self, name: str, to: str) -> int:
        """Give the class or tag `name` the new name `to`."""
        with self._changing() as (labels, record):
            is_tag = name in record.tags
            others = self.file.with_names(record.replaced(name, None), [to], is_tag)
            return self._replace(
                labels, record, name, (others.tags if is_tag else others.classes)[-1]
            )

    def merge(self, name: str, into: str | None) -> int:
        """Delete the class or tag `name`. A class's images get the label `into`, if any."""
        with self._changing() as (labels, record):
            if into and (into == name or into not in record.names(CLASSES)):
                raise UserError("Choose another class to merge it into.")
            return self._replace(labels, record, name, None if name in record.tags else into)

    def _replace(self, labels: Labels, record: Record, old: str, new: str | None) -> int:
        record = record.replaced(old, new)
        cells = ((key, *record.renewed(column, label)) for (key, column), label in labels.items())
        return self._commit({(k, c): label for k, c, label in cells if c and label}, record)

    def undo(self, change: int) -> None:
        """Take back the `change`, but for the images that were decided again since."""
        with self._changing() as (labels, record):
            if not 0 <= change < len(self._changes):
                raise UserError("There is nothing to undo.")
            edits, before, after = self._changes[change]
            if before.all_names == after.all_names:
                renewed = {}
                for (key, column), pair in edits.items():
                    (_, old), (column, new) = (record.renewed(column, label) for label in pair)
                    renewed[key, column] = old, new
                edits = {cell: pair for cell, pair in renewed.items() if cell[1]}
            elif (record.classes, record.tags) == (after.classes, after.tags):
                back = {after.current(name): name for name in before.all_names}
                gone = {name: back.get(name) for name in after.all_names}
                draws = (*before.draws, *record.draws[len(before.draws) :])
                record = record.but(classes=before.classes, tags=before.tags, draws=draws)
                record = record.but(renamed=record.renamed | gone)
            else:
                raise UserError("The classes or tags have changed since.")
            labels = _undone(labels, edits)
            if any(label not in record.names(column) for (_, column), label in labels.items()):
                raise UserError("The class or tag has been used since.")
            kept = _undone(record.kept, _edits(before.kept, after.kept))
            asked = _undone(record.asked, _edits(before.asked, after.asked))
            self._save(labels, record.but(kept=kept, asked=asked))

    def spot_check(self, column: str, count: int) -> dict[int, str] | None:
        """The guesses of the first open draw of `column`, or else of a new one of `count`.

        None if the model has yet to learn the latest labels.
        """
        with self._changing() as (labels, record):
            now, group = self.now, self.group(column)
            if self.is_learning:
                return None
            begun = [d for d in now.checking if d.column == column and d not in now.complete]
            draw = begun[0] if begun else group.draw(count)
            if draw.tags and not begun:
                draws = [d for d in record.draws if d in now.complete or d in now.checking]
                self._save(labels, record.but(draws=(*draws, draw)))
            return {self.library.number_of[key]: tag for key, tag in draw.tags.items()}

    def learn(self) -> None:
        """End the spot checks, so that the model learns from them."""
        with self._changing() as (labels, record):
            end = Draw(basis=record.basis(labels), job=self.library.job_id)
            self._save(labels, record.but(draws=(*record.draws, end)))

    def save(self) -> None:
        """Write the labels file, also if nothing has changed."""
        with self._changing() as (labels, record):
            self._save(labels, record)

    @contextmanager
    def _changing(self) -> Iterator[tuple[dict[Cell, str], Record]]:
        """A copy of the labels, with any edits to the file, while no other thread changes them."""
        with self._lock:
            self.read_edits()
            yield dict(self.now.labels), self.now.record

    def _commit(self, labels: Labels, record: Record) -> int:
        before = self.now
        self._save(labels, record)
        self._changes.append(_Change(_edits(before.labels, labels), before.record, self.now.record))
        self.revision += 1
        return len(self._changes) - 1

    def _save(self, labels: Labels, record: Record) -> None:
        library, record = self.library, record.with_nones(labels)
        keys = {key for key, _ in labels} | {key for draw in record.draws for key in draw.tags}
        for n in map(int, library.numbers(keys - self.file.files.keys())):
            self.file.files[library.keys[n]] = library.files[n]
        hashes = {key: record.hashes[key] for key in keys & record.hashes.keys()}
        for n in map(int, library.numbers(keys - hashes.keys())):
            hashes |= {library.keys[n]: library.hashes[n].decode()} if library.hashes[n] else {}
        record = record.but(
            hashes=hashes, n_pictures=max(record.n_pictures, len(library.job_order))
        )
        fair = library.mask(keys) & ~Snapshot(library, labels, record).picked()
        at_random = {library.keys[n] for n in np.flatnonzero(fair)}
        record = record.but(at_random={key: key in at_random for key in record.at_random})
        self.file.write(labels, record)
        self._adopt(labels, record, self.now.model)

    def _adopt(self, labels: Labels, record: Record, model: Model | None, learnt: str = "") -> None:
        """`learnt` is the basis of a new `model`."""
        self.now = Snapshot(self.library, labels, record, model)
        self._learnt = learnt or self._learnt
        if self.is_learning:
            self.is_due.set()


def _edits(before: Mapping, after: Mapping) -> Edits:
    pairs = ((key, (before.get(key), after.get(key))) for key in {**before, **after})
    return {key: pair for key, pair in pairs if pair[0] != pair[1]}


def _undone(present: Mapping, edits: Edits) -> dict:
    """`present` without the `edits` that still stand in it."""
    undone = {key: old for key, (old, new) in edits.items() if present.get(key) == new}
    return {key: value for key, value in {**present, **undone}.items() if value is not None}
