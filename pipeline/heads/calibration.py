"""Temperature scaling, thresholds that reach a precision, and an out-of-distribution score."""

from collections.abc import Sequence

import numpy as np
import scipy  # its modules load on first use, which takes 0.4 s that tagging does not need
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.heads.base import Features, Head, unit_vectors
from pipeline.heads.table import FitData

CONFIDENCE_LEVEL = 0.95
FEW_HELD_OUT = 100  # rows; with fewer, missing a bound says little
FEWEST_RANDOM = 20  # rows to calibrate on, where the others were picked by their scores


def fit_temperature(scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """The divisor of `scores` [rows, classes] with the least log loss on `labels`, and the loss."""
    # Platt's smoothing: rows that all happen to be right must not promise certainty.
    smoothing, scores = 1 / (len(labels) + 2), scores.double()

    def loss(log_temperature: float) -> float:
        return F.cross_entropy(
            scores / np.exp(log_temperature), labels, label_smoothing=smoothing
        ).item()

    found = scipy.optimize.minimize_scalar(loss, bounds=(-7, 7), method="bounded")
    temperature = float(np.exp(found.x))
    return temperature, F.cross_entropy(scores / temperature, labels).item()


def precision_bounds(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Falling thresholds on `confidence` [rows], and lower bounds on the precision above each.

    The bounds are Clopper and Pearson's, made to fall too. So to take the last one that reaches a
    precision is fixed-sequence testing, which errs no more often than a single test. The sequence
    starts where the confidences predict the highest bound: `correct` must not choose the start.
    """
    order = np.argsort(-confidence, kind="stable")
    last = np.flatnonzero(np.diff(confidence[order], append=-np.inf) < 0)  # of equal confidences

    def bounds(is_right: np.ndarray) -> np.ndarray:
        right = is_right[order].cumsum(dtype=float)[last]
        found = scipy.special.betaincinv(right, last + 2 - right, 1 - CONFIDENCE_LEVEL)
        return np.nan_to_num(found) * (right > 0)

    start = bounds(confidence).argmax()
    return confidence[order][last[start:]], np.minimum.accumulate(bounds(correct)[start:])


def least_score(
    scores: np.ndarray, correct: np.ndarray, precision: float, fewest: int = 0
) -> tuple[float, bool]:
    """The threshold on held-out `scores` [rows] for `precision`, and whether a bound supports it.

    Few rows can bound nothing. The threshold is then `precision` itself, if at least the `fewest`
    rows reach that and `correct` [rows] bears them out. Otherwise it is infinite.
    """
    if scores.any():
        thresholds, bounds = precision_bounds(scores[scores > 0], correct[scores > 0])
        if bounds[0] >= precision:
            return float(thresholds[bounds >= precision][-1]), True
    sure = correct[scores >= precision]
    is_borne_out = len(sure) >= fewest and sure.sum() >= precision * len(sure)
    return precision if len(scores) < FEW_HELD_OUT and is_borne_out else np.inf, False


def embedding_inputs(inputs: Sequence[str]) -> list[str]:
    """`inputs` with features in place of logits, which keep only what tells classes apart."""
    return list(dict.fromkeys(name.replace(".logits", ".feature") for name in inputs))


class OODScore(Head):
    """The cosine [batch, classes] between an image's `inputs` [width] and each class's mean."""

    centre: Tensor
    prototypes: Tensor

    def __init__(self, inputs: Sequence[str], width: int, classes: int) -> None:
        super().__init__(inputs)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("prototypes", torch.zeros(classes, width))

    def directions(self, features: Features) -> Tensor:
        """Unit vectors [batch, width] from the centre of the classes to each image."""
        return F.normalize(unit_vectors(features, self.inputs) - self.centre, dim=1)

    def forward(self, features: Features) -> Tensor:
        """The cosines [batch, classes] for `features`."""
        return self.directions(features) @ self.prototypes.T


def fit_ood_score(inputs: Sequence[str], data: FitData) -> OODScore:
    """The score for a head that reads `inputs`, from the class means of `data.train`."""
    names, table, classes = embedding_inputs(inputs), data.train, len(data.classes)
    fitted = OODScore(names, sum(data.widths(names)), classes)
    labels, sums = torch.from_numpy(table.labels), torch.zeros_like(fitted.prototypes)
    for rows in table.chunks():
        sums.index_add_(0, labels[rows], unit_vectors(table.read(names, rows), names))
    means = sums / labels.bincount(minlength=classes).clamp(min=1)[:, None]
    fitted.centre = means.mean(0)
    fitted.prototypes = F.normalize(means - fitted.centre, dim=1)
    return fitted
