"""From a classifier's scores to a label for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.heads.base import Features
from pipeline.heads.classifier import Classifier

UNKNOWN = "unknown"
JOB_SAMPLE = 10_000  # the most images that the thresholds for a job are chosen on
Accepts = Callable[[Features], Tensor]


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    Attributes:
        label: a class, "unknown", or None if the image could not be read.
        confidence: the best class's score, also where the label is "unknown".
        top: the best classes with their scores.
        familiar: whether the image resembles the classes; None if the model cannot tell.
        error: why there is no label.

    Example:
        >>> (prediction,) = Predictor.from_run().predict("photo.jpg")
        >>> prediction.error or (prediction.label, prediction.confidence)
    """

    label: str | None = None
    confidence: float | None = None
    top: tuple[tuple[str, float], ...] = ()
    familiar: bool | None = None
    error: str | None = None


@dataclass(frozen=True)
class PredictionArrays:
    """Many images' predictions as arrays, which take far less memory than `Prediction`s.

    Attributes:
        best: int32 [images, k], the best classes in order.
        scores: float32 [images, k], their probabilities.
        accepted: bool [images], false for "unknown".
        familiar: int8 [images], 1 or 0, or -1 if the model cannot tell.
    """

    best: np.ndarray
    scores: np.ndarray
    accepted: np.ndarray
    familiar: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["PredictionArrays"]) -> "PredictionArrays":
        """All of `parts`, in order."""
        columns = ([getattr(part, name) for part in parts] for name in cls.__dataclass_fields__)
        return cls(*(np.concatenate(column or [[]]) for column in columns))

    def row(self, row: int, classes: Sequence[str]) -> Prediction:
        """The prediction in `row`, with the names `classes`."""
        scores = self.scores[row].tolist()
        if not 0 <= scores[0] <= 1:
            return Prediction(error="the model's scores are not finite")
        top = tuple(zip((classes[n] for n in self.best[row].tolist()), scores, strict=True))
        familiar = None if self.familiar[row] < 0 else bool(self.familiar[row])
        return Prediction(top[0][0] if self.accepted[row] else UNKNOWN, scores[0], top, familiar)


@torch.no_grad()
def score(
    classifier: Classifier, features: Features, top_k: int, accepts: Accepts | None
) -> PredictionArrays:
    """The `top_k` classes for a batch of `features`. `accepts` says which answers are given."""
    probabilities, familiar = classifier(features)
    scores, best = probabilities.sort(dim=1, descending=True, stable=True)  # NaN comes first
    accepted = accepts(features) if accepts else torch.ones_like(familiar)
    if classifier.rejects_unfamiliar:
        accepted = accepted & familiar
    judged = familiar.numpy() if classifier.judges_familiarity else np.full(len(familiar), -1)
    return PredictionArrays(
        best[:, :top_k].numpy().astype(np.int32),
        scores[:, :top_k].numpy().copy(),
        accepted.numpy(),
        judged.astype(np.int8),
    )
