"""Accuracy and calibration of class scores, with confidence intervals and a paired test."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import binomtest
from sklearn.metrics import recall_score, top_k_accuracy_score

CALIBRATION_BINS = 15
Z_95 = float(ndtri(0.975))


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of an accuracy of `right` in `total`, in per cent.

    Unlike the normal approximation, Wilson's interval keeps its coverage near 0 and 100.
    """
    low, high = binomtest(right, total).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """The 95% interval of the difference in accuracy (gained - lost) / total, in points.

    This is Bonett and Price's form: one more row of each kind keeps the coverage where few rows
    differ.
    """
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    half_width = Z_95 * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return 100 * max(-1, up - down - half_width), 100 * min(1, up - down + half_width)


def mcnemar(gained: int, lost: int) -> float:
    """McNemar's exact two-sided p, from the counts of rows that only one model gets right."""
    return float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """The bin of each `confidence` [rows]. Bins have equal width and include their upper edge."""
    return np.clip(np.ceil(confidence * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The expected calibration error: |accuracy - confidence| in each bin, weighted by its rows.

    Args:
        confidence: [rows], the probability of each row's best class.
        correct: bool [rows], whether that class is right.
    """
    bins = confidence_bins(confidence)
    return float(np.abs(np.bincount(bins, correct - confidence)).sum() / len(correct))


def top5_accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    """The share of `labels` [rows] that are among the five best of `scores` [rows, classes]."""
    n_classes = scores.shape[1]
    if n_classes <= 5:
        return 1.0
    # Of equal scores scikit-learn prefers the last class, and argmax the first, so the classes
    # are reversed. It also refuses the -inf of a class that a head rules out.
    reversed_scores, reversed_labels = np.nan_to_num(scores[:, ::-1]), n_classes - 1 - labels
    return float(
        top_k_accuracy_score(reversed_labels, reversed_scores, k=5, labels=np.arange(n_classes))
    )


def measure(log_probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """The figures of `evaluate`, from `log_probabilities` [rows, classes] and `labels` [rows].

    Accuracies are in per cent. `mean_class` is the mean recall of the classes that have rows.
    """
    guesses = log_probabilities.argmax(1)
    correct = guesses == labels
    mean_recall = recall_score(labels, guesses, labels=np.unique(labels), average="macro")
    return {
        "top1": 100 * float(correct.mean()),
        "top1_interval": wilson_interval(int(correct.sum()), len(labels)),
        "top5": 100 * top5_accuracy(log_probabilities, labels),
        "mean_class": 100 * float(mean_recall),
        # scikit-learn's log_loss clips probabilities, which would hide very confident mistakes.
        "log_loss": -float(log_probabilities[np.arange(len(labels)), labels].mean()),
        "calibration_error": calibration_error(np.exp(log_probabilities.max(1)), correct),
    }
