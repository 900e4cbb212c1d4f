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


@dataclass(frozen=True)
class PredictionArrays:
    """Many images' predictions as arrays, which take far less memory than `Prediction`s.

    Attributes:
        best: int32 [images, k], the best classes in order.
        scores: float32 [images, k], their probabilities.
        accepted: bool [images], false for "unknown".
        familiar: int8 [images], 1 or 0, or -1 if the model cannot tell.
        abstained: bool [images], true where a precision withheld the class or a tag.
        tag_scores: float32 [images, tags].
        has_tags: bool [images, tags].
    """

    best: np.ndarray
    scores: np.ndarray
    accepted: np.ndarray
    familiar: np.ndarray
    abstained: np.ndarray
    tag_scores: np.ndarray
    has_tags: np.ndarray

    @classmethod
    def of(
        cls,
        outputs: Mapping[str, np.ndarray],
        top_k: int = 1,
        rejects: bool = False,
        is_sure: np.ndarray | None = None,
        tag_thresholds: np.ndarray | float = 0.5,
    ) -> "PredictionArrays":
        """The answers for a batch.

        Args:
            outputs: "probabilities", "familiar" and "tag_scores", or those that the model has.
            top_k: how many of the best classes to list.
            rejects: whether an unfamiliar image is "unknown".
            is_sure: bool [images], false where the class is withheld for a precision.
            tag_thresholds: the least score of each tag.
        """
        none = np.empty((len(next(iter(outputs.values()))), 0), np.float32)
        probabilities, tag_scores = (
            outputs.get(key, none) for key in ("probabilities", "tag_scores")
        )
        if top_k == 1 and probabilities.size:
            best = probabilities.argmax(1)[:, None]
        else:
            best = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
        familiar = outputs.get("familiar", np.full(len(none), -1)).astype(np.int8)
        fits, has_tags = (familiar != 0) | (not rejects), tag_scores >= tag_thresholds
        accepted = fits if is_sure is None else fits & is_sure
        abstained = (fits & ~accepted) | ((tag_scores >= 0.5) & ~has_tags).any(1)
        scores = np.take_along_axis(probabilities, best, 1)
        return cls(
            best.astype(np.int32), scores, accepted, familiar, abstained, tag_scores, has_tags
        )

    @classmethod
    def joined(cls, parts: Sequence["PredictionArrays"]) -> "PredictionArrays":
        """All of `parts`, in order."""
        columns = ([getattr(part, name) for part in parts] for name in cls.__dataclass_fields__)
        return cls(*(np.concatenate(column or [[]]) for column in columns))

    def row(self, row: int, classes: Sequence[str], tags: Sequence[str] = ()) -> Prediction:
        """The prediction in `row`, with the names `classes` and `tags`."""
        scores, tag_scores = self.scores[row].tolist(), self.tag_scores[row].tolist()
        if not 0 <= (scores or tag_scores)[0] <= 1:
            return Prediction(error="the model's scores are not finite")
        top = tuple(zip((classes[n] for n in self.best[row].tolist()), scores, strict=True))
        label, confidence = top[0] if top else ("", None)
        return Prediction(
            label if self.accepted[row] else UNKNOWN,
            confidence,
            top,
            None if self.familiar[row] < 0 else bool(self.familiar[row]),
            tags=tuple(compress(tags, self.has_tags[row].tolist())),
            tag_scores=dict(zip(tags, tag_scores, strict=True)),
            source=ABSTAINED if self.abstained[row] else "model",
        )
