"""Opening a review: its pictures, and the classes and labels that it starts from."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from pipeline.datasets.readers.folders import DATED, list_folder
from pipeline.datasets.readers.listing import class_name, is_unlabelled
from pipeline.datasets.readers.manifest import label_in_cell
from pipeline.datasets.readers.tables import OTHER_NAMES, TABLE_SUFFIXES, read_table
from pipeline.datasets.sources import is_local, load_split
from pipeline.datasets.split import NO_SAMPLES, UNDECIDED, Split
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.workspace import Workspace
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples
from pipeline.store.atomic import sweep
from pipeline.store.locks import try_lock
from pipeline.tagging.inputs import expand
from pipeline.tagging.review.labelling import Review
from pipeline.tagging.review.labels import NONE, LabelsFile, checked_names
from pipeline.tagging.review.library import Library
from pipeline.tagging.zero_shot import DualEncoder


@dataclass(frozen=True)
class Sources:
    """What a command line offers to start from, besides its paths.

    Attributes:
        names: class names.
        dataset: any form of --dataset.
        run: the name of a run, whose dataset is taken.
    """

    names: Sequence[str] = ()
    dataset: str | None = None
    run: str | None = None


@contextmanager
def open_review(
    paths: Sequence[Path], out: Path, sources: Sources, siglip: DualEncoder | None = None
) -> Iterator[Review]:
    """The review of the pictures under `paths`, which goes on from the labels file `out`.

    No other process can open `out` meanwhile. The library's vectors are yet to be loaded.
    """
    files = expand(paths)
    out.parent.mkdir(parents=True, exist_ok=True)
    with try_lock(out.with_name(f".{out.name}.lock"), f"using {out}"):
        for dots in (".", ".."):  # the table's scratch files, and those of the hidden ones
            sweep(out.parent, f"{dots}{glob.escape(out.name)}.*.tmp")
        start = _Start(LabelsFile(out))
        start.take(paths, sources)
        file = start.file
        labelled = {key: file.files[key] for key in start.labels}
        library = Library({file.key(each): each for each in files}, labelled, siglip)
        yield Review(library, file, start.labels, start.record)


class _Start:
    """The labels file, and what is added to it. Its own labels always win."""

    def __init__(self, file: LabelsFile) -> None:
        self.file = file
        self.labels, self.record = file.read()
        if self.labels:
            log(f"Going on from the {len(self.labels):,} label(s) in {file.path}.")

    def take(self, paths: Sequence[Path], sources: Sources) -> None:
        self._classes([name for name in sources.names if self._is_new(f"class {name}")])
        for path in paths:
            is_table = path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
            if is_table and path.resolve() != self.file.path.resolve():
                self._take_table(path)
        if dataset := sources.dataset:
            source = self.file.key(os.path.normpath(dataset)) if is_local(dataset) else dataset
            if self._is_new(f"dataset {source}"):
                self._take_split(dataset, load_split(dataset, known=NO_SAMPLES, for_tagger=True))
        if sources.run:
            self._take_run(sources.run)
        if not (self.record.classes or self.record.taken):
            for path in filter(Path.is_dir, paths):
                self._take_class_folders(path)
        if not (self.record.classes or self.record.taken) and Workspace().current()[0]:
            self._take_run(None)

    def _is_new(self, source: str) -> bool:
        if source in self.record.taken:
            return False
        self.record = self.record.but(taken=(*self.record.taken, source))
        return True

    def _classes(self, written: Sequence[str]) -> dict[str, str]:
        """The class that each of the names `written` means. New ones are added."""
        classes = self.record.classes
        known = {name.casefold(): name for name in (NONE, *classes)}
        folded = {name: class_name(name).casefold() for name in written}
        new = {key: name for name, key in folded.items() if key not in known}
        added = checked_names(list(new.values()), classes)
        self.record = self.record.but(classes=(*classes, *added))
        known |= zip(new, added, strict=True)
        return {name: known[key] for name, key in folded.items()}

    def _add(
        self, source: object, pairs: Sequence[tuple[str, str]], picked: Sequence[str] = ()
    ) -> None:
        """`pairs` are files and their labels. Another review showed `picked` by their scores."""
        at_random = dict.fromkeys(map(self.file.key, picked), False) | self.record.at_random
        self.record = self.record.but(at_random=at_random)
        classes = self._classes(sorted({name for _, name in pairs}))
        before = len(self.labels)
        for file, name in pairs:
            self.file.files.setdefault(key := self.file.key(file), file)
            self.labels.setdefault(key, classes[name])
        log(f"Took {len(self.labels) - before:,} label(s) from {source}, which is not changed.")

    def _take_table(self, path: Path) -> None:
        """A table of predictions gives only its classes, as no person chose its labels."""
        table = read_table(path, ["path"])
        has_labels = {"label", *OTHER_NAMES["label"]} & set(table.columns)
        if not has_labels or not self._is_new(f"table {self.file.key(str(path))}"):
            return
        if table.is_predictions:
            names = sorted(map(label_in_cell, {row["label"] for _, row in table.rows}))
            self._classes([name for name in names if not is_unlabelled(name)])
            return
        other = LabelsFile(path)
        labels, record = other.read()
        self.record = self.record.but(n_pictures=max(record.n_pictures, self.record.n_pictures))
        picked = [other.files[key] for key in labels if not record.at_random.get(key, True)]
        self._add(path, [(other.files[key], name) for key, name in labels.items()], picked)

    def _take_run(self, name: str | None) -> None:
        run = Workspace().open(name)
        if self._is_new(f"run {run.name}"):
            self._take_split(f"run {run.name}", stored_split(run))

    def _take_split(self, source: str, split: Split) -> None:
        rows, here = split.all_rows, f"{Path.cwd()}{os.sep}"
        rows = rows.take((rows.labels != UNDECIDED).nonzero()[0])
        files = [str(file).removeprefix(here) for file in split.files(rows)]
        pairs = list(zip(files, (split.label_names[n] for n in rows.labels), strict=True))
        self._add(source, pairs, list(compress(files, split.is_picked(rows))))

    def _take_class_folders(self, folder: Path) -> None:
        """Only if `run` would take it for a dataset, with no picture left over and no date."""
        try:
            listing = list_folder(folder).labelled()
        except UserError:
            return
        entries = [entry for part in listing.parts.values() for entry in part]
        names = sorted({name for _, name in entries})
        is_dated = any(DATED.fullmatch(step) for name in names for step in name.split("/"))
        has_others = any((folder / path).is_file() for path in listing.left_out)
        if len(names) > 1 and not is_dated and not has_others:
            log(f"The folders {examples(names)} are taken for classes. If not so, give --labels.")
            self._add(folder, [(str(folder / path), name) for path, name in entries])
