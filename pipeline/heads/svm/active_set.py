"""Exact solutions on the Gram matrix K = X X', for classes with few rows inside the margin.

At the optimum w = sum_i b_i x_i, where b_i = 2 C_i (y_i - w . x_i) for the set A of rows inside
the margin and 0 elsewhere. So (K[A, A] + diag(1 / 2C)) b = y[A], and the work is to find A: solve,
drop the rows whose b has the wrong sign, add the worst rows left inside the margin, and repeat.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from pipeline.heads.svm.problem import (
    Design,
    Mixture,
    Problem,
    available_memory,
    solve_positive,
    sum_rows,
)

MAX_ROUNDS, FIRST_ROWS, MAX_ACTIVE = 50, 128, 1500
CLASSES_TOGETHER = 64  # Each holds its K[A, A] meanwhile.
MAX_GRAM_BYTES = 2 * 10**9
ENTRIES_A_CLASS = 3e5  # of K: computing these takes as long as one class loses without K


class Gram:
    """K of `design`: stored if that pays for `n_classes` classes in all fits, or else computed.

    A class reads few entries of K, and without a stored K many classes share one pass over X.

    Attributes:
        max_active: the largest A to solve for. Beyond it, the primal method is faster.
    """

    def __init__(self, design: Design, n_classes: int) -> None:
        room = min(MAX_GRAM_BYTES, (available_memory() - design.x.nbytes) / 2)
        stores = design.rows**2 <= min(
            room / design.dtype.itemsize, ENTRIES_A_CLASS * max(32, n_classes)
        )
        self.design, self.stored = design, design.gram_matrix() if stores else None
        self.max_active = MAX_ACTIVE if stores else min(MAX_ACTIVE, design.dim)

    def new_rows(self, active: np.ndarray, old: int) -> np.ndarray:
        """K[active[old:], active]"""
        if self.stored is not None:
            return self.stored.take(active[old:, None] * len(self.stored) + active)
        rows = self.design.x.take(active, axis=0).astype(self.design.dtype, copy=False)
        known, new = np.split(rows, [old])
        # In two parts, as NumPy computes only half of a matrix times its own transpose.
        return np.vstack([known @ new.T, new @ new.T]).T + self.design.bias**2

    def sums(self, mixtures: Sequence[Mixture]) -> list[np.ndarray]:
        """factors @ K[rows], one value a row, for each of `mixtures`."""
        design, stored = self.design, self.stored
        if stored is not None:
            return list(design.pool.map(lambda mixture: sum_rows(stored, *mixture), mixtures))
        return list(design.scores(np.array(list(design.pool.map(design.weights, mixtures)))))


class Solution(NamedTuple):
    """One class's result: A with its b, and the `scores` K[:, A] @ b [rows]."""

    mixture: Mixture
    scores: np.ndarray


# Yields a weighted sum of rows, is sent its product with K, and returns any solution it finds.
Search = Generator[Mixture, np.ndarray, Solution | None]


def solve(
    gram: Gram, problem: Problem, starts: Mapping[int, np.ndarray], tolerance: float
) -> Iterator[tuple[int, Solution]]:
    """Yield the label and solution of each class whose A stays small and converges.

    Classes go round by round together, so that they share their products with K. One that ends
    makes room for the next, as a product for a few classes costs nearly as much as one for many.

    Args:
        gram: K.
        problem: the labels and costs.
        starts: for each class to solve, the rows of a guess at A; empty if there is none.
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
        outcomes = gram.design.pool.map(advance, replies, replies.values())
        for label, (has_ended, value) in zip(replies, outcomes, strict=True):
            if not has_ended:
                asked[label] = value
            elif value:
                yield label, value
        sums = gram.sums(list(asked.values())) if asked else []
        replies = dict(zip(asked, sums, strict=True))


def _search(
    gram: Gram, problem: Problem, label: int, start: np.ndarray, tolerance: float
) -> Search:
    signs, costs = problem.signs(label), problem.row_costs(label)
    active, priority = start[problem.train[start]], np.zeros(len(signs))
    if len(active) == 0:  # Some positives, and the negatives that lie furthest towards them.
        positives = np.flatnonzero((signs > 0) & (costs > 0))[:FIRST_ROWS]
        priority = _standardised((yield _centred_mean(positives, len(signs))))
        negatives = np.flatnonzero((signs < 0) & (costs > 0))
        active = np.union1d(positives, _largest(negatives, priority, FIRST_ROWS))
    b, system, last = np.zeros(len(signs)), np.empty((0, 0)), None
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
