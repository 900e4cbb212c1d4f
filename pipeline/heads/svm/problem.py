"""What the solvers work on: the labels and costs of one fit, and products with the features."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import scipy  # its modules load on first use, which takes 0.4 s that tagging does not need

BLOCK_ROWS = 1024
FLOAT32_STIFFNESS = 2e4  # Beyond this, float32's rounding rivals the regulariser.
SPECTRUM_RANK, SPECTRUM_ROWS = 256, 4096
OVERHEAD_BYTES = 10**9
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

Mixture = tuple[np.ndarray, np.ndarray]  # some rows, and a factor for each


@dataclass(frozen=True)
class Problem:
    """The binary problems of one fit: each class that has training rows, against the rest.

    Args:
        labels: int64 [rows].
        train: bool [rows]. The other rows have no cost, so that folds can share one matrix.
        cost: C.
        balanced: whether `positive_weight` evens out the class sizes.
    """

    labels: np.ndarray
    train: np.ndarray
    cost: float
    balanced: bool

    @cached_property
    def class_sizes(self) -> np.ndarray:
        """The number of training rows of each label."""
        return np.bincount(self.labels[self.train])

    @cached_property
    def classes(self) -> np.ndarray:
        """The labels that have training rows."""
        return np.flatnonzero(self.class_sizes)

    def positive_weight(self, label: int) -> float:
        """The factor on the cost of the rows of `label`, in that class's own SVM."""
        if not self.balanced:
            return 1.0
        return float(self.class_sizes[self.classes].mean() / self.class_sizes[label])

    def signs(self, label: int) -> np.ndarray:
        """y [rows]: 1 for the rows of `label`, and -1 for the others."""
        return np.where(self.labels == label, 1.0, -1.0)

    def row_costs(self, label: int) -> np.ndarray:
        """C [rows] in the SVM of `label`."""
        weights = np.where(self.labels == label, self.positive_weight(label), 1.0)
        return self.cost * weights * self.train


class Design:
    """The design matrix X = [x, bias], and products with it.

    Large products go in blocks, each on one core. Blocks are short enough to let Ctrl-C through,
    and the result does not depend on the number of cores.

    Args:
        x: float32 [rows, dim].
        bias: the value of the constant feature. A negative one is a column of zeros.
        highest_cost: decides `dtype`, which is float64 only where float32 would not converge.
        pool: workers that take a block or a class each.
    """

    def __init__(self, x: np.ndarray, bias: float, highest_cost: float, pool: Executor) -> None:
        self.x, self.bias, self.pool = x, max(float(bias), 0.0), pool
        self.rows, self.dim = x.shape
        self._squared_norm = float(np.vecdot(x, x).mean(dtype=np.float64)) + self.bias**2
        self.dtype = np.dtype("f" if self.stiffness(highest_cost) <= FLOAT32_STIFFNESS else "d")
        # Narrow features get taller blocks, so that each is worth handing to a worker.
        self._spans = list(blocks(self.rows, max(BLOCK_ROWS, BLOCK_ROWS**2 // self.dim)))

    def stiffness(self, cost: float) -> float:
        """2C |x|^2: how far one row's curvature outweighs the regulariser's."""
        return 2 * cost * self._squared_norm

    def take(self, rows: np.ndarray) -> np.ndarray:
        """X[rows]: float64 [len(rows), dim + 1]."""
        taken = np.full((len(rows), self.dim + 1), self.bias)
        taken[:, :-1] = self.x[rows]
        return taken

    def gram_matrix(self) -> np.ndarray:
        """K = X X': [rows, rows]."""
        gram = np.empty((self.rows, self.rows), self.dtype)

        def fill(spans: tuple[slice, slice]) -> None:
            rows, columns = spans
            left, right = (self.x[span].astype(self.dtype, copy=False) for span in spans)
            block = left @ right.T
            block += self.bias**2
            gram[rows, columns] = block
            for strip in blocks(len(block), 16):  # A strip's transpose stays in the cache.
                gram[columns, rows][:, strip] = block[strip].T

        list(self.pool.map(fill, combinations_with_replacement(blocks(self.rows), 2)))
        return gram

    def scores(self, w: np.ndarray) -> np.ndarray:
        """w X': [classes, rows] from `w` [classes, dim + 1]."""
        w, result = w.astype(self.dtype, copy=False), np.empty((len(w), self.rows), self.dtype)
        weight, intercept = w[:, :-1], w[:, -1:] * self.bias

        def fill(span: slice) -> None:
            rows = self.x[span].astype(self.dtype, copy=False)
            np.add((rows @ weight.T).T, intercept, out=result[:, span])

        list(self.pool.map(fill, self._spans))
        return result

    def combine_rows(self, b: np.ndarray) -> np.ndarray:
        """b X: float64 [classes, dim + 1] from `b` [classes, rows], multiplied in b's dtype."""

        def share(span: slice) -> np.ndarray:
            return b[:, span] @ self.x[span].astype(b.dtype, copy=False)

        result = np.zeros((len(b), self.dim + 1))
        for part in self.pool.map(share, self._spans):
            result[:, :-1] += part
        result[:, -1] = b.sum(axis=1, dtype=np.float64) * self.bias
        return result

    def weights(self, mixture: Mixture) -> np.ndarray:
        """factors @ X[rows]: [dim + 1]."""
        x, rows, factors = self.x, mixture[0], mixture[1].astype(self.dtype)
        mixed = sum_rows(x, rows, factors) if x.dtype == self.dtype else factors @ x[rows]
        return np.append(mixed, factors.sum() * self.bias)

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The leading axes [dim + 1, rank] and eigenvalues of E[x x'], by a randomised SVD."""
        random = np.random.default_rng(0)
        sample = self.take(random.permutation(self.rows)[:SPECTRUM_ROWS])
        axes = sample.T @ random.standard_normal((len(sample), min(SPECTRUM_RANK, *sample.shape)))
        axes = np.linalg.qr(axes).Q
        axes = np.linalg.qr(sample.T @ (sample @ axes)).Q
        projected = sample @ axes
        variances, rotation = np.linalg.eigh(projected.T @ projected / len(sample))
        return axes @ rotation[:, ::-1], np.maximum(variances[::-1], 0)


def blocks(length: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    """Slices of `size` that cover `length`."""
    return (slice(start, start + size) for start in range(0, length, size))


def sum_rows(matrix: np.ndarray, rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """`factors` @ `matrix`[`rows`] in the matrix's dtype, without the copy that indexing makes."""
    sparse = scipy.sparse.csr_array((factors, rows, [0, len(rows)]), (1, len(matrix)), matrix.dtype)
    return (sparse @ matrix)[0]


def solve_positive(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve `matrix` [n, n] @ x = `target` [n] by Cholesky, for a positive definite matrix.

    NumPy's factorisation releases the GIL, which SciPy's does not.
    """
    factor = np.linalg.cholesky(matrix.T).T
    return scipy.linalg.cho_solve((factor, False), target, check_finite=False)


def available_memory() -> int:
    """Bytes of RAM, or of the container's share of it, less what the process needs anyway."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return (physical if limit == "max" else min(physical, int(limit))) - OVERHEAD_BYTES
