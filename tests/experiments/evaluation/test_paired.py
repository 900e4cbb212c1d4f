from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from pipeline.experiments.evaluation.paired import (
    Outcome,
    paired_interval,
    paired_test,
    sign_flip_test,
)


def outcome(answers, seed=0, start=0):
    images = [(b"%03d" % (start + row), "beach") for row in range(len(answers))]
    return Outcome(images, np.array([answer == "1" for answer in answers]), seed)


@pytest.mark.parametrize(
    "gains", [[3, 1, -2, 2, 0, 3, 1, 1], [1, 1, 1, -1], [2, -1, -1], [0], [5, 1]]
)
def test_the_sign_flip_test_counts_every_pattern_of_signs(gains):
    sums = np.array(list(product([1, -1], repeat=len(gains)))) @ gains
    assert sign_flip_test(np.array(gains)) == pytest.approx(np.mean(abs(sums) >= abs(sum(gains))))


def test_a_tiny_p_is_still_exact():
    assert sign_flip_test(np.repeat([1, -1], [3000, 2000])) == pytest.approx(
        binomtest(2000, 5000).pvalue, rel=1e-9, abs=0
    )


def test_seeds_that_answer_alike_add_no_evidence():
    a, b = "0000011111", "1111011111"
    once = paired_test([outcome(a)], [outcome(b)])
    thrice = paired_test([outcome(a, s) for s in range(3)], [outcome(b, s) for s in range(2)])
    assert once == thrice and once["p_value"] == 0.125 and once["difference"] == 40


def test_an_image_in_two_splits_counts_once_and_unshared_splits_are_left_out():
    first = [outcome("1000"), outcome("0001", start=1), outcome("00", start=50)]
    second = [outcome("1111"), outcome("1111", start=1)]
    result = paired_test(first, second)
    assert (result["test_sets"], result["difference"], result["p_value"]) == (2, 75, 0.25)
    assert paired_test(first[2:], second) is None


def test_runs_are_paired_by_seed():
    first = [outcome("1000", 0), outcome("1100", 1), outcome("1110", 2)]
    second = [outcome("1111", 2), outcome("1110", 0), outcome("1110", 1), outcome("0000", 3)]
    expected = ttest_1samp([2, 1, 1], 0).pvalue
    assert paired_test(first, second)["p_value_runs"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("gained", "lost", "p"),
    [(0, 0, 1), (5, 5, 1), (0, 6, 2 / 2**6), (8, 2, 2 * (1 + 10 + 45) / 2**10)],
)
def test_mcnemar_counts_coin_tosses(gained, lost, p):
    assert sign_flip_test(np.repeat([1, -1], [gained, lost])) == pytest.approx(p)


@pytest.mark.parametrize(
    ("total", "gain", "loss"), [(30, 0.1, 0), (72, 0.02, 0.01), (1340, 0.03, 0.017)]
)
def test_paired_interval_holds_the_truth_in_95_of_100(total, gain, loss):
    samples = np.random.default_rng(0).multinomial(total, [gain, loss, 1 - gain - loss], 4000)
    ends = np.array([paired_interval(np.repeat([1, -1, 0], each), total) for each in samples])
    truth = 100 * (gain - loss)
    assert np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) > 0.94
    assert np.ptp(ends, axis=1).mean() < 100 * 6 * np.sqrt((gain + loss + 2 / total) / total)
