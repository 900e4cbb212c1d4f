"""Each expected value is worked out on paper, or comes from a textbook."""

import math

import numpy as np
import pytest

from pipeline.heads.metrics import (
    calibration_error,
    measure,
    top5_accuracy,
    wilson_interval,
)

pytestmark = pytest.mark.filterwarnings("error")
Z2 = 1.959964**2


@pytest.mark.parametrize(
    ("right", "total", "expected"),
    [
        (0, 7, (0, 100 * Z2 / (7 + Z2))),
        (18, 18, (100 * 18 / (18 + Z2), 100)),
        (9, 18, (50 - 50 * math.sqrt(Z2 / (18 + Z2)), 50 + 50 * math.sqrt(Z2 / (18 + Z2)))),
    ],
)
def test_wilson_interval_has_its_closed_forms(right, total, expected):
    assert wilson_interval(right, total) == pytest.approx(expected)


def test_top5_counts_the_fifth_best_class_and_not_the_sixth():
    ranks = np.array([3, 7, 1, 5, 2, 6, 4])  # of classes 0 to 6
    hits = [top5_accuracy(-1.0 * ranks[None], np.array([label])) for label in range(7)]
    assert hits == [1, 0, 1, 1, 1, 0, 1]
    logs = np.log(np.tile((8 - ranks) / 28, (4, 1)))
    figures = measure(logs, np.array([2, 3, 5, 6]))
    assert (figures["top1"], figures["top5"]) == (25, 75)


def test_top5_breaks_ties_as_argmax_does_and_takes_classes_that_are_ruled_out():
    scores = np.array([[0, 0, 0, 0, 0, 0, -np.inf]])
    assert [top5_accuracy(scores, np.array([label])) for label in (0, 4, 5, 6)] == [1, 1, 0, 0]


def test_calibration_error_weighs_each_bins_gap_by_its_rows():
    # Of 15 bins, (0.867, 0.933] has confidence 0.9 and accuracy 1/3; (0.8, 0.867] has 0.85 and
    # 1; (0.533, 0.6] has 0.57 and 1/2. Ten bins, or gaps that cancel, give other figures.
    confidence = np.array([0.88, 0.90, 0.92, 0.85, 0.55, 0.59])
    correct = np.array([True, False, False, True, True, False])
    expected = (3 * (0.9 - 1 / 3) + 1 * (1 - 0.85) + 2 * (0.57 - 0.5)) / 6
    assert calibration_error(confidence, correct) == pytest.approx(expected)
    assert calibration_error(np.array([1.0, 0.95]), np.array([False, True])) == pytest.approx(0.475)


def test_measure_on_four_rows():
    """Class 2 is answered once and has no row, so it has no part in the mean class accuracy."""
    probabilities = np.array([[0.7, 0.2, 0.1], [0.7, 0.1, 0.2], [0.25, 0.25, 0.5], [0, 0.9, 0.1]])
    figures = measure(np.log(probabilities + 1e-30), np.array([0, 0, 0, 1]))
    assert figures == {
        "top1": 75,
        "top1_interval": wilson_interval(3, 4),
        "top5": 100,
        "mean_class": pytest.approx(100 * (2 / 3 + 1) / 2),
        "log_loss": pytest.approx(-math.log(0.7 * 0.7 * 0.25 * 0.9) / 4),
        "calibration_error": pytest.approx((2 * 0.3 + 0.5 + 0.1) / 4),
    }


def test_one_row_a_class_raises_no_warning():
    assert measure(np.log(np.eye(30) * 0.7 + 0.01), np.arange(30))["mean_class"] == 100
