"""Turning scores into probabilities that hold, and choosing thresholds on them."""

import numpy as np
import scipy  # its modules load on first use, which takes 0.4 s that tagging does not need
import torch
import torch.nn.functional as F
from torch import Tensor

CONFIDENCE_LEVEL = 0.95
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


def precision_bounds(
    confidence: Tensor, correct: Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each threshold, falling: itself, the rows it keeps, and a lower bound on their precision.

    The bound is Clopper and Pearson's, one-sided. `confidence` and bool `correct` are [rows].
    """
    order = torch.argsort(confidence, descending=True, stable=True)
    thresholds, right = confidence[order].numpy(), correct[order].cumsum(0).numpy()
    kept = np.arange(1, len(order) + 1)
    bounds = scipy.special.betaincinv(right, kept - right + 1, 1 - CONFIDENCE_LEVEL)
    bounds = np.nan_to_num(bounds) * (right > 0)
    last_of_equals = np.diff(thresholds, append=-np.inf) < 0
    return thresholds[last_of_equals], kept[last_of_equals], bounds[last_of_equals]
