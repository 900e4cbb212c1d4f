"""Paired tests between two methods that were each run with one or more seeds and splits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import ttest_rel

from pipeline.heads.metrics import Z_95
from pipeline.store.artefacts import Info


@dataclass(frozen=True)
class Outcome:
    """Which test images one run got right.

    Attributes:
        images: each one's content hash and class name, sorted.
        correct: bool [images], in that order.
        seed: the run's seed.
    """

    images: list[tuple[bytes, str]]
    correct: np.ndarray
    seed: int


def paired_test(first: Sequence[Outcome], second: Sequence[Outcome]) -> Info | None:
    """`second` against `first` on the test sets that both have; None if there is none.

    Returns `difference` and `difference_interval` in points, `p_value` over the images, and
    `p_value_runs` over the runs. With one run each, `p_value` is McNemar's.
    """
    a, b = _by_test_set(first), _by_test_set(second)
    if not (pairs := [(a[key], b[key]) for key in a if key in b]):
        return None
    # An image's gain is its share of right answers in `second` minus that in `first`. Times
    # `scale` it is a whole number.
    scale = math.lcm(*(len(runs) for pair in pairs for runs in pair))
    gains = np.concatenate([_right(new, scale) - _right(old, scale) for old, new in pairs])
    n_answers = len(gains)
    if len(pairs) > 1:  # an image in several test sets is still one piece of evidence
        contents = [content for old, _ in pairs for content, _ in old[0].images]
        gains = np.bincount(np.unique(contents, return_inverse=True)[1], gains).astype(int)
    return {
        "test_sets": len(pairs),
        "difference": 100 * float(gains.sum()) / scale / n_answers,
        "difference_interval": paired_interval(gains / scale, n_answers),
        "p_value": sign_flip_test(gains),
        "p_value_runs": _t_test(pairs),
    }


def sign_flip_test(gains: np.ndarray) -> float:
    """The exact two-sided p of the sum of the integers `gains` [images], if each sign is chance.

    Where all gains are 1, 0 or -1, this is McNemar's exact test.
    """
    # chance[s] is the probability that the positive gains sum to s, up to the smaller side's sum.
    chance = np.zeros(1 + min(gains[gains > 0].sum(), -gains[gains < 0].sum()))
    chance[0] = 1
    for size in np.abs(gains[gains != 0]):
        chance[size:] = chance[size:] + chance[:-size]
        chance /= 2
    return min(1.0, 2 * float(chance.sum()))


def _by_test_set(outcomes: Sequence[Outcome]) -> dict[tuple, list[Outcome]]:
    grouped: dict[tuple, list[Outcome]] = {}
    for outcome in outcomes:
        grouped.setdefault(tuple(outcome.images), []).append(outcome)
    return grouped


def _right(runs: list[Outcome], scale: int) -> np.ndarray:
    return np.sum([run.correct for run in runs], axis=0) * (scale // len(runs))


def paired_interval(gains: np.ndarray, n_answers: int) -> tuple[float, float]:
    """The 95% interval of sum(`gains`) / `n_answers`, in points.

    This is Bonett and Price's form: one more gain of 1 and one of -1 keep the coverage where few
    images differ.
    """
    total = n_answers + 2
    mean, mean_square = float(gains.sum()) / total, (float(gains @ gains) + 2) / total
    half_width = Z_95 * math.sqrt((mean_square - mean**2) / total)
    return 100 * max(-1, mean - half_width), 100 * min(1, mean + half_width)


def _t_test(pairs: list[tuple[list[Outcome], list[Outcome]]]) -> float | None:
    """The paired t-test's p over the runs with the same test set and seed, if it is defined."""
    matched = [
        (a.correct.mean(), b.correct.mean())
        for old, new in pairs
        for a in old
        for b in new
        if a.seed == b.seed
    ]
    if len({round(b - a, 12) for a, b in matched}) < 2:
        return None
    return float(ttest_rel(*zip(*matched, strict=True)).pvalue)
