"""What a review leaves besides its labels: every picture's tag, and the model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.heads.classifier import Classifier
from pipeline.runtime.errors import UserError
from pipeline.tagging.output import NotOurs, OutputPaths, claim_for_listing
from pipeline.tagging.review.labelling import Review
from pipeline.tagging.review.labels import NONE
from pipeline.tagging.review.model import UNDECIDED, Model
from pipeline.tagging.review.tags import Tags
from pipeline.tagging.xmp.sidecars import write_sidecars

COLUMNS = ("path", "label", "confidence", "error", "calibrated", "source")


def tags_path(review: Review) -> Path:
    """Where `write_tags` writes: labels-tags.csv beside labels.csv."""
    return review.file.path.with_name(f"{review.file.path.stem}-tags.csv")


def model_path(review: Review) -> Path:
    """Where `export_model` writes: labels-model.safetensors beside labels.csv."""
    return review.file.path.with_name(f"{review.file.path.stem}-model.safetensors")


def write_tags(review: Review) -> Counter[str]:
    """Write a row for each picture to tag. Returns the number of rows by source, or "" for none."""
    (tags, model), path = _final(review), tags_path(review)
    paths, counts = OutputPaths(path), Counter[str]()

    def lines() -> Iterator[bytes]:
        yield csv_line(COLUMNS).encode()
        for n, label, source in _answers(tags):
            counts[source] += 1
            error = None if source else review.library.errors.get(n, "no features yet")
            is_scored = source == "model" and label != NONE
            confidence = round(float(model.best_scores[n]), 6) if is_scored else None
            cell = path_cell(paths.written(review.library.files[n]))
            marked = model.classifier.is_calibrated if is_scored else None
            yield csv_line((cell, label, confidence, error, marked, source)).encode(
                errors="replace"
            )

    try:
        with claim_for_listing(path) as write:
            write(lines())
    except NotOurs:
        raise UserError(f"{path} was edited, or is another file: move it away first.") from None
    return counts


def write_keywords(review: Review) -> Counter[str]:
    """Write each tag into its photo's XMP sidecar. Returns the counts of `write_sidecars`."""
    library, tags = review.library, _final(review)[0]
    names = (
        (library.files[n], [label] if label and label != NONE else [])
        for n, label, source in _answers(tags)
        if source and n not in library.errors
    )
    return write_sidecars(names, tags.names)


def export_model(review: Review) -> Classifier:
    """Write the model for `predict --model`. Returns its classifier."""
    model = _final(review)[1]
    if not review.library.ready.any():
        raise UserError("There is no model before some pictures are ready.")
    classifier = model.classifier
    review.library.siglip.predictor(classifier, model.classes).save(model_path(review))
    return classifier


def _final(review: Review) -> tuple[Tags, Model]:
    """The tags, and a model that knows every label so far."""
    review.save()
    if not review.tags.record.classes:
        raise UserError("Add a class first.")
    review.refit()
    if (tags := review.tags).model is None:
        raise UserError("The classes have just changed: try again.")
    return tags, tags.model


def _answers(tags: Tags) -> Iterator[tuple[int, str | None, str]]:
    """Each picture to tag, its tag, and where that is from."""
    for n in tags.library.job_order:
        if tags.given[n] != UNDECIDED:
            yield n, tags.names[tags.given[n]], "person"
        elif tags.is_open[n]:
            yield n, tags.names[tags.guesses[n]], "burst" if tags.by_burst[n] else "model"
        else:
            yield n, None, ""
