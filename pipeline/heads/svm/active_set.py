"""Exact solutions on the Gram matrix K, for classes with few rows inside the margin.

At the optimum w = sum_i b_i x_i, where b_i = 2 C_i (y_i - w . x_i) for the set A of rows inside
the margin and 0 elsewhere. So (K[A, A] + diag(1 / 2C)) b = y[A], and the work is to find A: solve,
drop the rows whose b has the wrong sign, add the worst rows left inside the margin, and repeat.
"""

from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Executor
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from pipeline.heads.svm.gram_matrix import Gram
from pipeline.heads.svm.problem import Problem
from pipeline.heads.svm.products import Mixture, solve_positive

MAX_ROUNDS = 50
FIRST_ROWS = 128
CLASSES_TOGETHER = 64  # Each holds its K[A, A] meanwhile.


class Solution(NamedTuple):
    """One class's result: A with its b, and the `scores` K[:, A] @ b [rows]."""

    mixture: Mixture
    scores: np.ndarray


# Yields a weighted sum of rows, is sent its product with K, and returns any solution it finds.
Search = Generator[Mixture, np.ndarray, Solution | None]


def solve(
    gram: Gram, problem: Problem, starts: Mapping[int, np.ndarray], pool: Executor, tolerance: float
) -> Iterator[tuple[int, Solution]]:
    """Yields the label and solution of each class whose A stays small and converges.

    Classes go round by round together, so that they share their products with K. One that ends
    makes room for the next, as a product for a few classes costs nearly as much as one for many.

    Args:
        gram: K.
        problem: the labels and costs.
        starts: for each class to solve, the rows of a guess at A; empty if there is none.
        pool: workers that take a class each.
        tolerance: how far inside the margin a row outside A may lie.
    """
    searches = {c: _search(gram, problem, c, start, tolerance) for c, start in starts.items()}
    waiting = iter(searches)

    def advance(label: int, reply: Any) -> tuple[bool, Any]:
        try:
            return False, searches[label].send(reply)
        except StopIteration as end:
            return True, end.value

    replies: dict[int, np.ndarray | None] = {}
    while replies := replies | dict.fromkeys(islice(waiting, CLASSES_TOGETHER - len(replies))):
        asked = {}
        outcomes = pool.map(advance, replies, replies.values())
        for label, (has_ended, value) in zip(replies, outcomes, strict=True):
            if not has_ended:
                asked[label] = value
            elif value:
                yield label, value
        sums = gram.sums(list(asked.values()), pool) if asked else []
        replies = dict(zip(asked, sums, strict=True))


def _search(
    gram: Gram, problem: Problem, label: int, start: np.ndarray, tolerance: float
) -> Search:
    signs, costs = problem.signs(label), problem.row_costs(label)
    active, priority = start[problem.train[start]], np.zeros(problem.rows)
    if len(active) == 0:  # Some positives, and the negatives that lie furthest towards them.
        positives = np.flatnonzero((signs > 0) & (costs > 0))[:FIRST_ROWS]
        priority = _standardised((yield _centred_mean(positives, problem.rows)))
        negatives = np.flatnonzero((signs < 0) & (costs > 0))
        active = np.union1d(positives, _largest(negatives, priority, FIRST_ROWS))
    b, system, last = np.zeros(problem.rows), np.empty((0, 0)), None
    for _ in range(MAX_ROUNDS):
        if len(active) > gram.max_active:
            return None
        known, system = len(system), _extend(system, gram, active, costs)
        try:
            b[active] = _ascend(system, signs[active], b[active])
        except np.linalg.LinAlgError:  # The rounding in K outweighs 1 / 2C.
            return None
        keep = b[active] != 0
        if not keep[known:].any():  # Only rounding had put the new rows inside the margin.
            return last
        active, system = active[keep], _subsystem(system, keep)
        scores = yield active, b[active]
        last = Solution((active, b[active]), scores.copy())  # A view would keep other classes' too.
        slack = 1 - signs * scores
        violators = np.flatnonzero((slack > tolerance) & (costs > 0) & (b == 0))
        if len(violators) == 0:
            return last
        # An early w overfits its few rows. Rows that earlier ones also ranked high tend to stay.
        priority = (priority + _standardised(slack)) / 2
        count = max(FIRST_ROWS, len(active) // 2)
        active = np.r_[active, _largest(violators, priority, count)]
    return None


def _standardised(values: np.ndarray) -> np.ndarray:
    return values / (values.std() or 1)


def _centred_mean(rows: np.ndarray, total: int) -> Mixture:
    """The mean of `rows`, minus that of a sample of all `total` rows."""
    background = np.arange(0, total, max(1, total // 64))
    factors = [np.full(len(rows), 1 / len(rows)), np.full(len(background), -1 / len(background))]
    return np.r_[rows, background], np.concatenate(factors)


def _extend(known: np.ndarray, gram: Gram, active: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """K[A, A] + diag(1 / 2C) from its top left corner, since entries of K are costly."""
    old, system = len(known), np.empty((len(active), len(active)))
    system[:old, :old] = known
    system[old:] = gram.new_rows(active, old)
    system[:old, old:] = system[old:, :old].T
    new = np.arange(old, len(active))
    system[new, new] += 0.5 / costs[active[new]]
    return system


def _subsystem(system: np.ndarray, keep: np.ndarray) -> np.ndarray:
    return system if keep.all() else system[keep].compress(keep, axis=1)


def _ascend(system: np.ndarray, y: np.ndarray, old: np.ndarray) -> np.ndarray:
    """A b with the signs of y and a higher dual objective than the old one, so no A comes twice.

    Try dropping all wrong rows at once. Where that gains nothing, use Lawson and Hanson's rule:
    walk from the old b towards the solution, and drop the first rows to reach zero.
    """
    keep = np.ones(len(y), bool)
    while (wrong := (b := _solve_on(keep, system, y)) * y < 0).any():
        keep &= ~wrong
    if y @ b > (1 + 1e-12) * (y @ old):  # At a solution, the dual objective is y . b / 2.
        return b
    keep[:] = True
    while (wrong := np.flatnonzero((b := _solve_on(keep, system, y)) * y < 0)).size:
        reach = old[wrong] / (old[wrong] - b[wrong])
        old = old + reach.min() * (b - old)
        keep[wrong[reach == reach.min()]] = False
    return b


def _solve_on(keep: np.ndarray, system: np.ndarray, y: np.ndarray) -> np.ndarray:
    b = np.zeros(len(y))
    b[keep] = solve_positive(_subsystem(system, keep), y[keep])
    return b


def _largest(indices: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    if len(indices) <= count:
        return indices
    return indices[np.argpartition(values[indices], -count)[-count:]]
