"""The Gram matrix K = [X, bias] [X, bias]', kept whole or computed where it is needed."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np

from pipeline.heads.svm.checks import least_memory, machine_memory
from pipeline.heads.svm.problem import Problem
from pipeline.heads.svm.products import Mixture, gram_matrix, scores, sum_rows, weights

MAX_GRAM_BYTES = 2 * 10**9
MAX_ACTIVE = 1500
ENTRIES_A_CLASS = 3e5  # of K: computing these takes as long as one class loses without K


class StoredGram:
    """K of `problem`, computed once in `pool` and held as [rows, rows] in `dtype`."""

    max_active = MAX_ACTIVE

    def __init__(self, problem: Problem, dtype: np.dtype, pool: Executor) -> None:
        self._matrix = gram_matrix(problem, dtype, pool)

    def new_rows(self, active: np.ndarray, old: int) -> np.ndarray:
        """K[active[old:], active]"""
        return self._matrix.take(active[old:, None] * len(self._matrix) + active)

    def sums(self, mixtures: Sequence[Mixture], pool: Executor) -> Sequence[np.ndarray]:
        """factors @ K[rows], one value a row, for each of `mixtures`, computed in `pool`."""
        return list(pool.map(lambda mixture: sum_rows(self._matrix, *mixture), mixtures))


class GramOnDemand:
    """K of `problem` in `dtype`, computed from X where it is needed.

    A class reads few entries of K, and many classes share one pass over X for their sums.
    """

    def __init__(self, problem: Problem, dtype: np.dtype) -> None:
        self._problem, self._dtype = problem, dtype
        self.max_active = min(MAX_ACTIVE, problem.dim)  # beyond that, the primal side is smaller

    def new_rows(self, active: np.ndarray, old: int) -> np.ndarray:
        """K[active[old:], active]"""
        rows = self._problem.x.take(active, axis=0).astype(self._dtype, copy=False)
        known, new = np.split(rows, [old])
        # In two parts, as NumPy computes only half of a matrix times its own transpose.
        return np.vstack([known @ new.T, new @ new.T]).T + self._problem.bias_column**2

    def sums(self, mixtures: Sequence[Mixture], pool: Executor) -> Sequence[np.ndarray]:
        """factors @ K[rows], one value a row, for each of `mixtures`, computed in `pool`."""
        w = np.array(list(pool.map(partial(weights, self._problem, self._dtype), mixtures)))
        return list(scores(self._problem, w, pool))


Gram = StoredGram | GramOnDemand


def choose_gram(problem: Problem, fits: int, dtype: np.dtype, pool: Executor) -> Gram | None:
    """The faster form of K in `dtype`, for `fits` problems of the size of `problem`.

    None where classes are so large that many rows are bound to lie inside the margin. A stored K
    is computed in `pool`.
    """
    entries, classes = problem.rows**2, len(problem.classes)
    spare = machine_memory() - least_memory(problem.rows, problem.dim, "gram")
    has_room = entries * dtype.itemsize <= min(MAX_GRAM_BYTES, spare / 2)
    if has_room and entries <= ENTRIES_A_CLASS * max(32, fits * classes):
        return StoredGram(problem, dtype, pool)
    on_demand = GramOnDemand(problem, dtype)
    return on_demand if problem.rows / classes < on_demand.max_active / 2 else None
