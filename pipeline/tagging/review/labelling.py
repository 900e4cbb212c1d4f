"""A review's decisions, with no server: labels, classes, undo and refitting.

Each change is on disk before its method returns. One that raises has changed nothing. Any thread
may call any method.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from pipeline.runtime.errors import UserError
from pipeline.tagging.review import spot_check
from pipeline.tagging.review.labels import NONE, Labels, LabelsFile, Record, checked_names
from pipeline.tagging.review.library import Library
from pipeline.tagging.review.model import Model
from pipeline.tagging.review.tags import Tags


@dataclass(frozen=True)
class Decision:
    """A person's `label` for the picture `id`, or None to remove it.

    `was` is the label that the person saw. If the picture has another by now, it keeps that.
    """

    id: int
    label: str | None
    was: str | None = None


@dataclass(frozen=True)
class _Change:
    labels: Mapping[str, tuple[str | None, str | None]]  # before and after, by key
    before: Record
    after: Record


class Review:
    """The labels of a library, and the model that learns from them.

    Args:
        library: the pictures.
        file: where the labels are kept. Nothing is written before the first change.
        labels: those to start from.
        record: with every class of `labels`.

    Attributes:
        revision: counts the changes to the labels and the classes.
        model: the latest, or None before the first `refit`.
        model_revision: the revision that it learnt from.
        is_due: set while the model lags behind the labels or the library.
    """

    def __init__(self, library: Library, file: LabelsFile, labels: Labels, record: Record) -> None:
        self.library, self.file = library, file
        self.revision, self.model_revision = 0, -1
        self.model: Model | None = None
        self.is_due = threading.Event()
        self.is_due.set()
        self._labels, self._record = labels, record
        self._changes: list[_Change] = []
        self._tags: Tags | None = None
        self._lock, self._fitting = threading.RLock(), threading.Lock()

    @property
    def tags(self) -> Tags:
        """The present labels and guesses. The result never changes."""
        with self._lock:
            if self._tags is None:
                self._tags = Tags(self.library, self._labels, self._record, self.model)
            return self._tags

    def library_changed(self) -> None:
        """Note that more pictures are ready, or unreadable, or grouped."""
        with self._lock:
            self._tags = None
        self.is_due.set()

    def refit(self) -> None:
        """Learn from the present labels, and guess again. Decisions go on meanwhile."""
        with self._fitting:
            with self._lock:
                self.is_due.clear()
                tags, revision = self.tags, self.revision
            model = None
            if tags.record.classes:
                random = spot_check.random_sample(tags.labels, tags.record, self.library)
                # As for `run`, a label that the page did not pick counts as random.
                own = [self.library.keys[n] not in tags.record.at_random for n in tags.latest]
                random = random | np.isin(np.arange(len(random)), tags.latest[own])
                model = Model(
                    self.library, tags.record.classes, tags.given, tags.latest, random, self.model
                )
            with self._lock:
                self.model, self.model_revision, self._tags = model, revision, None

    def read_edits(self) -> None:
        """Take over what another program has written to the labels file."""
        with self._lock:
            if self.file.has_changed:
                self._adopt(*self.file.read())

    def decide(self, decisions: Sequence[Decision], keep: bool = False) -> tuple[int, list[int]]:
        """Save `decisions`. With `keep`, those labels are no longer listed as likely wrong.

        Returns:
            The change's number for `undo`, and the pictures that were left as another tab or
            program has labelled them.
        """
        with self._changing() as labels:
            conflicts, kept = [], dict(self._record.kept)
            for each in decisions:
                key = self.library.keys[self.checked_number(each.id)]
                if each.label is not None:
                    self._require_class(each.label, or_none=True)
                if labels.get(key) not in (each.was, each.label):
                    conflicts.append(each.id)
                    continue
                labels.pop(key, None)
                if each.label is not None:
                    labels[key] = each.label
                    kept |= {key: each.label} if keep else {}
            new = dict.fromkeys((key for key in labels if key not in self._labels), False)
            record = self._record.but(kept=kept, at_random=self._record.at_random | new)
            return self._commit(labels, record), conflicts

    def add_class(self, name: str) -> int:
        """Add the class `name`. This and the next three return the change's number for `undo`."""
        with self._changing() as labels:
            classes = (*self._record.classes, *checked_names([name], self._record.classes))
            return self._commit(labels, self._record.but(classes=classes))

    def rename_class(self, name: str, to: str) -> int:
        """Give the class `name` the new name `to`."""
        with self._changing() as labels:
            self._require_class(name)
            [to] = checked_names([to], [other for other in self._record.classes if other != name])
            return self._replace(labels, name, to)

    def merge_class(self, name: str, into: str) -> int:
        """Delete the class `name`, and give its pictures the label `into`."""
        with self._changing() as labels:
            self._require_class(name)
            self._require_class(into, or_none=True)
            if into == name:
                raise UserError("Choose another class to merge it into.")
            return self._replace(labels, name, into)

    def delete_class(self, name: str) -> int:
        """Delete the class `name`. Its pictures are undecided again."""
        with self._changing() as labels:
            self._require_class(name)
            return self._replace(labels, name, None)

    def _replace(self, labels: Labels, old: str, new: str | None) -> int:
        record = self._record
        if new is None or new in (NONE, *record.classes):
            classes = tuple(name for name in record.classes if name != old or name == new)
        else:
            classes = tuple(new if name == old else name for name in record.classes)

        def replaced(named: Labels, by: str | None) -> dict[str, str]:
            pairs = ((key, by if name == old else name) for key, name in named.items())
            return {key: name for key, name in pairs if name is not None}

        draws = tuple(
            d.model_copy(update={"tags": replaced(d.tags, new or old)}) for d in record.draws
        )
        record = record.but(classes=classes, draws=draws, kept=replaced(record.kept, new))
        return self._commit(replaced(labels, new), record)

    def undo(self, number: int) -> None:
        """Take back the change `number`, but for the pictures that were decided again since."""
        with self._changing() as labels:
            if not 0 <= number < len(self._changes):
                raise UserError("There is nothing to undo.")
            change, record = self._changes[number], self._record
            before, after = change.before, change.after
            if before.classes != after.classes:
                if record.classes != after.classes:
                    raise UserError("The classes have changed since.")
                draws = (*before.draws, *record.draws[len(before.draws) :])
                record = record.but(classes=before.classes, draws=draws)
            undone = after.kept.items() - before.kept.items()
            kept = (record.kept.items() - undone) | (before.kept.items() - after.kept.items())
            for key, (old, new) in change.labels.items():
                if labels.get(key) == new:
                    labels.pop(key, None)
                    labels |= {} if old is None else {key: old}
            if lost := set(labels.values()) - {NONE, *record.classes}:
                raise UserError(f"The class {min(lost)!r} has changed since.")
            self._save(labels, record.but(kept=dict(kept)))

    def spot_check(self, count: int) -> dict[int, str] | None:
        """The pictures of the open draw, or else of a new one of `count`, each with its tag.

        None if the model has yet to learn the latest labels.
        """
        with self._changing() as labels:
            record, library = self._record, self.library
            last = record.draws[-1] if record.draws else None
            if last and not spot_check.is_complete(last, labels, library):
                is_begun = any(key in labels for key in last.tags)
                is_current = last.basis == spot_check.basis(labels, record, library)
                is_showable = all(
                    key in library.number_of and tag in (NONE, *record.classes)
                    for key, tag in last.tags.items()
                )
                if is_showable and (is_begun or is_current):
                    return self._numbered(last.tags)
                record = record.but(draws=record.draws[:-1])
            if self.model_revision != self.revision:
                return None
            draw = Tags(library, labels, record, self.model).draw(count)
            if draw.tags:
                self._save(labels, record.but(draws=(*record.draws, draw)), is_news=False)
            return self._numbered(draw.tags)

    def _numbered(self, tags: Labels) -> dict[int, str]:
        return {self.library.number_of[key]: tag for key, tag in tags.items()}

    def save(self) -> None:
        """Write the labels file, also if nothing has changed."""
        with self._changing() as labels:
            self._save(labels, self._record, is_news=False)

    def checked_number(self, number: int) -> int:
        """`number`, if it is that of a picture."""
        if not 0 <= number < len(self.library):
            raise UserError(f"There is no picture {number}.")
        return number

    def _require_class(self, name: str, or_none: bool = False) -> None:
        if name not in self._record.classes and not (or_none and name == NONE):
            raise UserError(f"There is no class {name!r}. It may have been renamed or deleted.")

    @contextmanager
    def _changing(self) -> Iterator[dict[str, str]]:
        """A copy of the labels, with any edits to the file, while no other thread changes them."""
        with self._lock:
            self.read_edits()
            yield dict(self._labels)

    def _commit(self, labels: Labels, record: Record) -> int:
        old, before = self._labels, self._record
        keys = [key for key in {**old, **labels} if old.get(key) != labels.get(key)]
        self._save(labels, record)
        self._changes.append(
            _Change({k: (old.get(k), labels.get(k)) for k in keys}, before, record)
        )
        return len(self._changes) - 1

    def _save(self, labels: Labels, record: Record, is_news: bool = True) -> None:
        library, number_of = self.library, self.library.number_of
        for key in labels.keys() - self.file.files.keys():
            self.file.files[key] = library.files[number_of[key]]
        record = record.but(n_pictures=max(record.n_pictures, len(library.job_order)))
        sample = spot_check.random_sample(labels, record, library)
        at_random = {k: k in number_of and bool(sample[number_of[k]]) for k in record.at_random}
        record = record.but(at_random=at_random)
        self.file.write(labels, record)
        self._adopt(labels, record, is_news)

    def _adopt(self, labels: Labels, record: Record, is_news: bool = True) -> None:
        self._labels, self._record, self._tags = labels, record, None
        if is_news:
            self.revision += 1
            self.is_due.set()
