"""Accuracy and calibration of class scores.

NumPy suffices here, and importing scikit-learn and scipy.stats would add a second to each command.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from pipeline.datasets.split import UNDECIDED, Samples

CALIBRATION_BINS = 15
Z_95 = NormalDist().inv_cdf(0.975)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of an accuracy of `right` in `total`, in per cent.

    Unlike the normal approximation, Wilson's interval keeps its coverage near 0 and 100.
    """
    centre = right + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4)
    low, high = (100 * (centre + side * half_width) / (total + Z_95**2) for side in (-1, 1))
    return (low if right else 0.0), (high if right < total else 100.0)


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
    own = np.take_along_axis(scores, labels[:, None], 1)
    wins_ties = np.arange(scores.shape[1]) < labels[:, None]  # the first class does, as in argmax
    return float(np.mean(((scores > own) | (scores == own) & wins_ties).sum(1) < 5))


def measure(log_probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """The figures of `evaluate`, from `log_probabilities` [rows, classes] and `labels` [rows].

    Accuracies are in per cent. `mean_class` is the mean recall of the classes that have rows.
    """
    correct = log_probabilities.argmax(1) == labels
    sizes = np.bincount(labels)
    mean_recall = np.mean(np.bincount(labels, correct)[sizes > 0] / sizes[sizes > 0])
    return {
        "top1": 100 * float(correct.mean()),
        "top1_interval": wilson_interval(int(correct.sum()), len(labels)),
        "top5": 100 * top5_accuracy(log_probabilities, labels),
        "mean_class": 100 * float(mean_recall),
        "log_loss": -float(log_probabilities[np.arange(len(labels)), labels].mean()),
        "calibration_error": calibration_error(np.exp(log_probabilities.max(1)), correct),
    }


def measure_tagging(
    outputs: Mapping[str, np.ndarray], rows: Samples, tags: Sequence[str]
) -> dict[str, Any]:
    """The figures of a classifier's `outputs` for `rows` that `measure` leaves out, in per cent.

    "unknown" counts that answer as one more class. "tags" has the means over the `tags` that have
    both a yes and a no among the rows.
    """
    figures: dict[str, Any] = {}
    if "familiar" in outputs and (decided := rows.labels != UNDECIDED).any():
        labels, is_unknown = rows.labels[decided], ~outputs["familiar"][decided]
        is_best = outputs["probabilities"][decided].argmax(1) == labels
        is_right = np.where(is_unknown, labels < 0, is_best)
        figures["unknown"] = {
            "right": _per_cent(is_right),
            "n_of_no_class": int((labels < 0).sum()),
            "of_no_class": _per_cent(is_unknown[labels < 0]),
            "of_a_class": _per_cent(is_unknown[labels >= 0]),
        }
    if tags and len(rows):
        columns = zip(tags, outputs["tag_scores"].T, rows.tag_answers.T, strict=True)
        each = {
            tag: _tag_figures(score[answer >= 0], answer[answer >= 0] == 1)
            for tag, score, answer in columns
        }
        scored = [[tag["ap"], tag["f1"]] for tag in each.values() if tag["f1"] is not None]
        mean_ap, mean_f1 = np.mean(scored, 0).tolist() if scored else (None, None)
        figures["tags"] = {"map": mean_ap, "macro_f1": mean_f1, "each": each}
    return figures


def _tag_figures(scores: np.ndarray, is_yes: np.ndarray) -> dict[str, Any]:
    given, n_yes = scores >= 0.5, int(is_yes.sum())
    figures = {"yes": n_yes, "no": len(is_yes) - n_yes, "recall": _per_cent(given[is_yes])}
    if n_yes in (0, len(is_yes)):
        return figures | {"precision": None, "f1": None, "ap": None}
    # The precision at each yes's own score, with the rows that tie with it.
    yeses = scores[is_yes]
    right, kept = (len(each) - np.sort(each).searchsorted(yeses) for each in (yeses, scores))
    f1 = 200 * float((given & is_yes).sum() / (given.sum() + n_yes))
    precision, ap = _per_cent(is_yes[given]), _per_cent(right / kept)
    return figures | {"precision": precision, "f1": f1, "ap": ap}


def _per_cent(values: np.ndarray) -> float | None:
    return 100 * float(values.mean()) if len(values) else None
