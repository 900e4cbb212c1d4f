"""What a review leaves besides its labels: every image's class and tags, and the model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.datasets.split import UNDECIDED, short_names, wordings
from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.heads.classifier import Classifier
from pipeline.runtime.errors import UserError
from pipeline.tagging.output import NotOurs, Outcomes, OutputPaths, claim
from pipeline.tagging.review.groups import Model, Snapshot
from pipeline.tagging.review.labelling import Review
from pipeline.tagging.review.labels import NONE
from pipeline.tagging.xmp.sidecars import write_sidecars

COLUMNS = ("path", "label", "confidence", "error", "calibrated", "source")
SOURCES = ("person", "burst", "model", "")
PERSON, BURST, MODEL, NOBODY = range(len(SOURCES))


def output_paths(review: Review) -> dict[str, Path]:
    """Where the "tags" and the "model" go: beside the labels file, and under its name."""
    path, ends = review.file.path, {"tags": "csv", "model": "safetensors"}
    return {what: path.with_name(f"{path.stem}-{what}.{end}") for what, end in ends.items()}


class Finish:
    """The answers of `review` for every image, once its model is up to date."""

    def __init__(self, review: Review) -> None:
        review.save()
        review.library.recover(review.library.ready)
        review.refit()
        self._now, self._library, self._paths = review.now, review.library, output_paths(review)
        record, model = self._now.record, self._now.model
        if model is None or (model.classes, model.tags) != (record.classes, record.tags):
            raise UserError("Try again." if record.all_names else "Add a class or a tag first.")
        self._model, self._tags = model, short_names(record.tags)

    def write_tags(self) -> Counter[str]:
        """Write a row for each image. Returns the number of rows by source, with "" for none."""
        library, model, path = self._library, self._model, self._paths["tags"]
        paths, counts = OutputPaths(path), Counter[str]()

        def lines() -> Iterator[str]:
            more = ["tags", *(f"score:{tag}" for tag in self._tags)] if self._tags else []
            yield csv_line((*COLUMNS, *more))
            for n, label, tags, sources in self._answers():
                # With tags alone, a row is the person's only if all of its tags are.
                counts[source := SOURCES[sources[0] if model.classes else max(sources[1:])]] += 1
                error = None if source else library.errors.get(n, "no features yet")
                is_scored = sources[0] == MODEL and label != NONE
                confidence = round(float(model.best_scores[n]), 6) if is_scored else None
                marked = model.classifier.is_calibrated if is_scored else None
                cells = [path_cell(paths.written(library.files[n])), label, confidence, error]
                cells += [marked, source, *(["|".join(tags)] if more else [])]
                for t, (tag, by) in enumerate(zip(self._tags, sources[1:], strict=True)):
                    score = round(float(model.tag_scores[n, t]), 4)
                    cells.append({MODEL: score, NOBODY: None}.get(by, int(tag in tags)))
                yield csv_line(cells)

        try:
            with claim(path, "review") as output:
                output.write(line.encode(errors="replace") for line in lines())
        except NotOurs:
            raise UserError(f"{path} was edited, or is another file: move it away first.") from None
        return counts

    def write_keywords(self) -> Outcomes:
        """Write each image's class and tags into its XMP sidecar, in place of any earlier ones."""
        library, record, outcomes = self._library, self._now.record, Outcomes()
        keywords = (
            (library.files[n], [label, *tags] if label and label != NONE else tags)
            for n, label, tags, sources in self._answers()
            if NOBODY not in sources[not record.classes :] and n not in library.errors
        )
        names = *record.all_names, *record.renamed
        write_sidecars(keywords, {*names, *(wordings(name)[0] for name in names)}, outcomes)
        return outcomes

    def export_model(self) -> Classifier:
        """Write the model for `predict --model`. It also knows the latest spot checks."""
        if not self._library.ready.any():
            raise UserError("There is no model before some images are ready.")
        now = self._now
        model = Model(Snapshot(now.library, now.labels, now.record), now.model)
        self._library.siglip.predictor(model.classifier, model.classes).save(self._paths["model"])
        return model.classifier

    def _answers(self) -> Iterator[tuple[int, str | None, list[str], tuple[int, ...]]]:
        """Each image to tag, its class, its tags, and the source of each group's answer."""
        self._refuse_lost_labels()
        library, order, answers, sources = self._library, self._library.job_order, [], []
        copies = np.unique(library.hashes, return_inverse=True)[1]
        for group in self._now.groups.values():
            # An identical file has the label too, whatever else is in its burst.
            of_copy, known = np.full(len(library), UNDECIDED), group.latest[::-1]
            known = known[library.hashes[known] != b""]
            of_copy[copies[known]] = group.given[known]
            guesses = np.where(group.is_open, group.guesses, UNDECIDED)
            cases = [group.given, of_copy[copies], guesses]
            applies, kind = [case >= 0 for case in cases], np.where(group.by_burst, BURST, MODEL)
            answers.append(np.select(applies, cases, UNDECIDED)[order].tolist())
            sources.append(np.select(applies, [PERSON, BURST, kind], NOBODY)[order].tolist())
        names = (*short_names(self._model.classes), NONE if self._model.classes else None, None)
        rows = zip(order, zip(*answers, strict=True), zip(*sources, strict=True), strict=True)
        for n, (label, *tags), by in rows:
            yield n, names[label], [t for t, no in zip(self._tags, tags, strict=True) if not no], by

    def _refuse_lost_labels(self) -> None:
        """A label whose image has no stored hash cannot follow it, so guesses would replace it."""
        library, files = self._library, self._library.files
        labelled = library.mask(key for key, _ in self._now.labels)
        lost = labelled & library.unreadable & ~library.mask(self._now.record.hashes)
        by_name = {Path(files[n]).name: files[n] for n in np.flatnonzero(lost)}
        for n in np.flatnonzero(library.in_job & ~labelled) if by_name else ():
            if old := by_name.get(Path(files[n]).name):
                raise UserError(
                    f"The labelled image {old} is missing, and may now be {files[n]}. Correct or "
                    "remove such rows in the labels file, and start the review again."
                )
