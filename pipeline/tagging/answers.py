"""From a model's outputs to a label and tags for each image. It needs NumPy alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from pipeline.datasets.split import ABSTAINED
from pipeline.datasets.split import UNKNOWN as UNKNOWN


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    Attributes:
        label: a class, "unknown", "" from a model of tags alone, or None after an error.
        confidence: the best class's score, also where the label is "unknown".
        top: the best classes with their scores.
        familiar: whether the image resembles the classes; None if the model cannot tell.
        error: why there is no label.
        tags: the free-standing tags that the image has.
        tag_scores: every tag's score, from 0 to 1.
        source: "model"; "abstained" if a precision withheld an answer; or "person".

    Example:
        >>> (prediction,) = Predictor.from_run().predict("photo.jpg")
        >>> prediction.error or (prediction.label, prediction.confidence)
    """

    label: str | None = None
    confidence: float | None = None
    top: tuple[tuple[str, float], ...] = ()
    familiar: bool | None = None
    error: str | None = None
    tags: tuple[str, ...] = ()
    tag_scores: Mapping[str, float] = field(default_factory=dict, hash=False)
    source: str | None = None


class PredictionArrays:
    """A batch's predictions by row, kept as arrays, which take far less memory than `Prediction`s.

    Args:
        outputs: "probabilities", "familiar" and "tag_scores", or those that the model has.
        classes, tags: the model's names.
        top_k: how many of the best classes to list.
        rejects: whether an unfamiliar image is "unknown".
        is_sure: bool [images], false where the class is withheld for a precision.
        tag_thresholds: the least score of each tag.
    """

    def __init__(
        self,
        outputs: Mapping[str, np.ndarray],
        classes: Sequence[str],
        tags: Sequence[str],
        top_k: int,
        rejects: bool,
        is_sure: np.ndarray | None,
        tag_thresholds: np.ndarray,
    ) -> None:
        none = np.empty((len(next(iter(outputs.values()))), 0), np.float32)
        probabilities = outputs.get("probabilities", none)
        if top_k == 1 and probabilities.size:
            best = probabilities.argmax(1)[:, None]
        else:
            best = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
        self._classes, self._best = classes, best.astype(np.int32)
        self._scores = np.take_along_axis(probabilities, best, 1)
        self._tags, self._tag_scores = tags, outputs.get("tag_scores", none)
        self._has_tags = self._tag_scores >= tag_thresholds
        # It is -1 if the model cannot tell.
        self._familiar = outputs.get("familiar", np.full(len(none), -1)).astype(np.int8)
        fits = (self._familiar != 0) | (not rejects)
        self._accepted = fits if is_sure is None else fits & is_sure
        withholds_tag = ((self._tag_scores >= 0.5) & ~self._has_tags).any(1)
        self._abstained = (fits & ~self._accepted) | withholds_tag

    def __getitem__(self, row: int) -> Prediction:
        scores, tag_scores = self._scores[row].tolist(), self._tag_scores[row].tolist()
        if not 0 <= (scores or tag_scores)[0] <= 1:
            return Prediction(error="the model's scores are not finite")
        top = tuple(zip((self._classes[n] for n in self._best[row].tolist()), scores, strict=True))
        label, confidence = top[0] if top else ("", None)
        return Prediction(
            label if self._accepted[row] else UNKNOWN,
            confidence,
            top,
            None if self._familiar[row] < 0 else bool(self._familiar[row]),
            tags=tuple(compress(self._tags, self._has_tags[row].tolist())),
            tag_scores=dict(zip(self._tags, tag_scores, strict=True)),
            source=ABSTAINED if self._abstained[row] else "model",
        )
