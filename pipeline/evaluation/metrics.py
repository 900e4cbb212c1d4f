"""Accuracy and calibration of class scores, and how far chance can move them."""

import math
from typing import Any

import numpy as np
from scipy.special import bdtr

CALIBRATION_BINS = 15
Z_95 = 1.959963984540054


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """95%, in per cent. Unlike the normal approximation it stays honest near 0 and 100."""
    centre = right + Z_95**2 / 2
    reach = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4)
    scale = 100 / (total + Z_95**2)
    low, high = scale * (centre - reach), scale * (centre + reach)
    return low if right else 0, high if right < total else 100


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """95% for (gained - lost) / total, in points.

    Bonett and Price's form: one more row of each kind keeps the level where few rows differ.
    """
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    reach = Z_95 * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return 100 * max(-1, up - down - reach), 100 * min(1, up - down + reach)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p: if neither model is better, each row that differs is a coin toss."""
    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    return np.clip(np.ceil(confidence * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The gap between confidence and accuracy, averaged over bins of equal width by their rows."""
    bins = confidence_bins(confidence)
    return float(np.abs(np.bincount(bins, correct - confidence)).sum() / len(correct))


def measure(log_probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Accuracies are in per cent. `mean_class` is over the classes that have test rows."""
    ranked = np.argsort(-log_probabilities, axis=1, kind="stable")[:, :5]
    correct, sizes = ranked[:, 0] == labels, np.bincount(labels)
    recalls = np.bincount(labels, correct)[sizes > 0] / sizes[sizes > 0]
    return {
        "top1": 100 * float(correct.mean()),
        "top1_interval": wilson_interval(int(correct.sum()), len(labels)),
        "top5": 100 * float((ranked == labels[:, None]).any(1).mean()),
        "mean_class": 100 * float(recalls.mean()),
        "log_loss": -float(log_probabilities[np.arange(len(labels)), labels].mean()),
        "calibration_error": calibration_error(np.exp(log_probabilities.max(1)), correct),
    }
