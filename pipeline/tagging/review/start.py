"""Opening a review: its images, and the names and labels that it starts from."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from pipeline.images.identity import image_hashes
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples
from pipeline.tagging.inputs import expand, from_working_directory
from pipeline.tagging.output import sole_writer
from pipeline.tagging.review.labelling import Review
from pipeline.tagging.review.labels import CLASSES, NO, NONE, YES, LabelsFile, rekeyed
from pipeline.tagging.review.library import Library
from pipeline.tagging.zero_shot import DualEncoder


@dataclass(frozen=True)
class Sources:
    """What a command line offers to start from, besides its paths."""

    names: Sequence[str] = ()  # of classes
    dataset: str | None = None  # any form of --dataset
    run: str | None = None  # the name of a run, whose dataset is taken
    tags: Sequence[str] = ()


@contextmanager
def open_review(
    paths: Sequence[Path], out: Path, sources: Sources, siglip: DualEncoder | None = None
) -> Iterator[Review]:
    """The review of the images under `paths`, which goes on from the labels file `out`.

    No other process can open `out` meanwhile. The library's vectors are yet to be loaded.
    """
    files = expand(paths)
    with sole_writer(out, "using"):
        start = _Start(file := LabelsFile(out))
        start.follow(job := {file.key(each): each for each in files})
        start.take(paths, sources)
        labelled = {key: file.files[key] for key, _ in start.labels}
        yield Review(Library(job, labelled, siglip), file, start.labels, start.record)


class _Start:
    """The labels file, and what is added to it. Its own labels always win."""

    def __init__(self, file: LabelsFile) -> None:
        self.file = file
        self.labels, self.record = file.read()
        if self.labels:
            log(f"Going on from the {len(self.labels):,} label(s) in {file.path}.")

    def follow(self, job: Mapping[str, str]) -> None:
        """Note the labelled images' hashes, and find those that have moved among the `job`."""
        file, record, known = self.file, self.record, self.record.hashes
        keys = known.keys() | {key for key, _ in self.labels}
        present = _hashes({k: f for k in keys if (f := job.get(k) or file.files.get(k))})
        lost, moves = defaultdict[str, list[str]](list), {}
        for key in sorted(known, reverse=True):
            lost[known[key]] += [key] if present.get(key) != known[key] else []
        if any(lost.values()):
            for key, found in sorted(_hashes(job).items()):
                if lost.get(found) and known.get(key) != found:
                    moves[lost[found].pop()] = key
        # A hash cannot tell an edit from another picture, so the labels stay, and a person is told.
        hashes = rekeyed(known, moves)
        changed = {k for k, found in present.items() if hashes.get(k, found) != found}
        if shown := sorted({file.files[key] for key, _ in self.labels if key in changed}):
            log(
                f"{len(shown):,} labelled image(s) were edited or replaced, and keep their labels: "
                f"{examples(shown)}. Check them."
            )
        kept = {k: label for k, label in record.kept.items() if k not in changed}
        self.record = record.but(hashes=hashes | present, kept=kept)
        if moves:
            self._move(moves, job)
        elif self.record != record:
            with suppress(OSError):  # a folder that is read-only is reported at the first decision
                file.write_record(self.record)

    def _move(self, moves: Mapping[str, str], job: Mapping[str, str]) -> None:
        log(f"Followed {len(moves):,} image(s) that have moved.")
        record, old = self.record, self.record.basis(self.record.without_last_draws(self.labels))
        new = {was: key for key, was in rekeyed({k: k for k, _ in self.labels}, moves).items()}
        self.labels = {(new[k], c): label for (k, c), label in self.labels.items() if k in new}
        draws = [
            d.but(tags=rekeyed(d.tags, moves), passed=tuple(moves.get(k, k) for k in d.passed))
            for d in record.draws
        ]
        fields = {f: rekeyed(getattr(record, f), moves) for f in ("at_random", "kept", "asked")}
        record = record.but(draws=draws, **fields)
        basis = record.basis(record.without_last_draws(self.labels))
        draws = [draw.but(basis=basis) if draw.basis == old else draw for draw in draws]
        self.record = record.but(draws=tuple(draws))
        self.file.move(moves, job)
        self.file.write(self.labels, self.record)

    def take(self, paths: Sequence[Path], sources: Sources) -> None:
        self._names([name for name in sources.names if self._is_new(f"class {name}")])
        self._names([name for name in sources.tags if self._is_new(f"tag {name}")], True)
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
        if not (self.record.all_names or self.record.taken):
            for path in filter(Path.is_dir, paths):
                self._take_class_folders(path)
        if not (self.record.all_names or self.record.taken) and Workspace().current()[0]:
            self._take_run(None)

    def _is_new(self, source: str) -> bool:
        if source in self.record.taken:
            return False
        self.record = self.record.but(taken=(*self.record.taken, source))
        return True

    def _names(self, written: Sequence[str], are_tags: bool = False) -> dict[str, str]:
        """The class or tag that each of the names `written` means. New ones are added."""
        folded = {name: class_name(name).casefold() for name in written}
        before = self.record.tags if are_tags else (NONE, *self.record.classes)
        known = {name.casefold(): name for name in before}
        new = {key: name for name, key in folded.items() if key not in known}
        self.record = self.file.with_names(self.record, list(new.values()), are_tags)
        after = self.record.tags if are_tags else (NONE, *self.record.classes)
        known |= zip(new, after[len(before) :], strict=True)
        return {name: known[key] for name, key in folded.items()}

    def _add(
        self, source: object, cells: Sequence[tuple[str, str, str]], picked: Sequence[str] = ()
    ) -> None:
        """`cells` are files, columns and labels. Another review showed `picked` by their scores."""
        at_random = dict.fromkeys(map(self.file.key, picked), False) | self.record.at_random
        self.record = self.record.but(at_random=at_random)
        classes = self._names(sorted({label for _, column, label in cells if column == CLASSES}))
        tags = self._names(sorted({column for _, column, _ in cells} - {CLASSES}), True)
        before = len(self.labels)
        for file, column, label in cells:
            self.file.files.setdefault(key := self.file.key(file), file)
            label = classes[label] if column == CLASSES else label
            self.labels.setdefault((key, tags.get(column, column)), label)
        log(f"Took {len(self.labels) - before:,} label(s) from {source}, which is not changed.")

    def _take_table(self, path: Path) -> None:
        """A table of predictions gives only its classes, as no person chose its labels."""
        table = read_table(path, ["path"])
        has_labels = {"label", *OTHER_NAMES["label"]} & set(table.columns) or table.binary
        if not has_labels or not self._is_new(f"table {self.file.key(str(path))}"):
            return
        if table.is_predictions:
            names = sorted(map(label_in_cell, {row["label"] for _, row in table.rows}))
            self._names([name for name in names if not is_unlabelled(name)])
            return
        other = LabelsFile(path)
        labels, record = other.read()
        self.record = self.record.but(n_pictures=max(record.n_pictures, self.record.n_pictures))
        picked = [other.files[key] for key, _ in labels if not record.at_random.get(key, True)]
        self._add(path, [(other.files[k], c, label) for (k, c), label in labels.items()], picked)

    def _take_run(self, name: str | None) -> None:
        run = Workspace().open(name)
        if self._is_new(f"run {run.name}"):
            self._take_split(f"run {run.name}", stored_split(run))

    def _take_split(self, source: str, split: Split) -> None:
        files = from_working_directory(split.files(rows := split.all_rows))
        labelled = zip(files, rows.labels, strict=True)
        cells = [(file, CLASSES, split.label_names[n]) for file, n in labelled if n != UNDECIDED]
        for n, tag in zip(*(rows.tag_answers >= 0).nonzero(), strict=True):
            cells.append((files[n], split.tags[tag], YES if rows.tag_answers[n, tag] else NO))
        self._add(source, cells, list(compress(files, split.is_picked(rows))))

    def _take_class_folders(self, folder: Path) -> None:
        """Only if `run` would take it for a dataset, with no image left over and no date."""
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
            self._add(folder, [(str(folder / path), CLASSES, name) for path, name in entries])


def _hashes(files: Mapping[str, str]) -> dict[str, str]:
    """The image hashes of those `files` that can be read, by key."""
    pairs = zip(files, image_hashes(list(files.values())), strict=True)
    return {key: found for key, found in pairs if isinstance(found, str)}
