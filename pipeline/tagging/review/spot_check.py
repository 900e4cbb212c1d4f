"""Measuring the tags' precision on pictures that were drawn at random.

A draw counts only once all its pictures are decided. Otherwise someone who corrects the wrong tags
and leaves the right ones would measure a precision of 0.
"""

from dataclasses import dataclass

import numpy as np

from pipeline.heads.metrics import wilson_interval
from pipeline.store.artefacts import digest
from pipeline.tagging.review.labels import Draw, Labels, Record
from pipeline.tagging.review.library import Library


@dataclass(frozen=True)
class Precision:
    """The result of a spot check.

    Attributes:
        right: how many tags the person confirmed.
        total: how many were drawn.
        interval: the 95% interval of the precision, in per cent.
        is_current: false if other labels, the classes or the pictures have changed since.
    """

    right: int
    total: int
    interval: tuple[float, float]
    is_current: bool


def basis(labels: Labels, record: Record, library: Library) -> str:
    """Changes with the classes, the pictures to tag, and every label but those of spot checks."""
    drawn = {key for draw in record.draws for key in draw.tags}
    others = {key: name for key, name in labels.items() if key not in drawn}
    return digest(record.classes, library.job_id, others)


def is_complete(draw: Draw, labels: Labels, library: Library) -> bool:
    """Whether every picture of `draw` is among `labels`, or is unreadable."""
    return all(key in labels or library.number_of.get(key) in library.errors for key in draw.tags)


def measured_precision(labels: Labels, record: Record, library: Library) -> Precision | None:
    """From the latest complete draws between which nothing else was decided; None without any."""
    draws = [draw for draw in record.draws if is_complete(draw, labels, library)]
    pooled = [draw for draw in draws if draw.basis == draws[-1].basis]
    tags = {key: tag for draw in pooled for key, tag in draw.tags.items() if key in labels}
    if not tags:
        return None
    right = sum(labels[key] == tag for key, tag in tags.items())
    is_current = pooled[0].basis == basis(labels, record, library)
    return Precision(right, len(tags), wilson_interval(right, len(tags)), is_current)


def random_sample(labels: Labels, record: Record, library: Library) -> np.ndarray:
    """bool [pictures]: the labelled ones that stand for the whole library.

    These are the complete draws with the pictures that they passed over, as leaving those out
    would leave out the hard ones. Once the whole library is labelled, they are all of it.
    """

    def mask(keys: list[str]) -> np.ndarray:
        found = np.zeros(len(library), bool)
        found[[library.number_of[key] for key in keys if key in library.number_of]] = True
        return found

    is_whole = library.in_job.sum() >= record.n_pictures
    if is_whole and (mask(list(labels)) | library.unreadable)[library.in_job].all():
        return library.in_job
    draws = [draw for draw in record.draws if is_complete(draw, labels, library)]
    return mask([key for draw in draws for key in (*draw.tags, *draw.passed)])
