"""Linear algebra by NumPy's BLAS. The large products go in blocks, each on one core.

Blocks are short enough to let Ctrl-C through, and the result does not depend on the core count.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import cho_solve
from scipy.sparse import csr_array
from threadpoolctl import threadpool_info, threadpool_limits

from pipeline.heads.svm.problem import Problem

BLOCK_ROWS = 1024

Mixture = tuple[np.ndarray, np.ndarray]  # some rows, and a factor for each


def blas_threads() -> int:
    """The number of threads that NumPy's BLAS may use, which OMP_NUM_THREADS limits."""
    counts = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    return min(counts, default=os.cpu_count() or 1)


@contextmanager
def single_threaded_workers(count: int) -> Iterator[Executor]:
    """A pool of `count` workers. BLAS runs on one thread: small factorisations lose by more."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(count) as pool:
        yield pool


def blocks(length: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    """Slices of `size` that cover `length`."""
    return (slice(start, start + size) for start in range(0, length, size))


def _row_blocks(problem: Problem) -> Iterator[slice]:
    """Narrow features get taller blocks, so that each is worth handing to a worker."""
    return blocks(problem.rows, max(BLOCK_ROWS, BLOCK_ROWS**2 // problem.dim))


def gram_matrix(problem: Problem, dtype: np.dtype, pool: Executor) -> np.ndarray:
    """K [rows, rows] of `problem` in `dtype`, bias included. `pool` computes the upper blocks."""
    gram = np.empty((problem.rows, problem.rows), dtype)

    def fill(spans: tuple[slice, slice]) -> None:
        rows, columns = spans
        left, right = (problem.x[span].astype(dtype, copy=False) for span in spans)
        block = left @ right.T
        block += problem.bias_column**2
        gram[rows, columns] = block
        for strip in blocks(len(block), 16):  # A strip's transpose stays in the cache.
            gram[columns, rows][:, strip] = block[strip].T

    list(pool.map(fill, combinations_with_replacement(blocks(problem.rows), 2)))
    return gram


def scores(problem: Problem, w: np.ndarray, pool: Executor) -> np.ndarray:
    """w [classes, dim + 1] to w @ [x, bias].T [classes, rows] in w's dtype, computed in `pool`."""
    result = np.empty((len(w), problem.rows), w.dtype)
    weight, intercept = w[:, :-1], w[:, -1:] * problem.bias_column

    def fill(span: slice) -> None:
        rows = problem.x[span].astype(w.dtype, copy=False)
        np.add((rows @ weight.T).T, intercept, out=result[:, span])

    list(pool.map(fill, _row_blocks(problem)))
    return result


def combine_rows(problem: Problem, b: np.ndarray, pool: Executor) -> np.ndarray:
    """b [classes, rows] to b @ [x, bias], float64 [classes, dim + 1], computed in `pool`."""

    def share(span: slice) -> np.ndarray:
        return b[:, span] @ problem.x[span].astype(b.dtype, copy=False)

    result = np.zeros((len(b), problem.dim + 1))
    for part in pool.map(share, _row_blocks(problem)):
        result[:, :-1] += part
    result[:, -1] = b.sum(axis=1, dtype=np.float64) * problem.bias_column
    return result


def sum_rows(matrix: np.ndarray, rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """`factors` @ `matrix`[`rows`] in the matrix's dtype, without the copy that indexing makes."""
    sparse = csr_array((factors, rows, [0, len(rows)]), (1, len(matrix)), matrix.dtype)
    return (sparse @ matrix)[0]


def weights(problem: Problem, dtype: np.dtype, mixture: Mixture) -> np.ndarray:
    """factors @ [x, bias][rows] of `problem` for one `mixture`: [dim + 1] in `dtype`."""
    x, rows, factors = problem.x, mixture[0], mixture[1].astype(dtype)
    mixed = sum_rows(x, rows, factors) if x.dtype == dtype else factors @ x[rows]
    return np.append(mixed, factors.sum() * problem.bias_column)


def solve_positive(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve `matrix` [n, n] @ x = `target` [n] by Cholesky, for a positive definite matrix.

    NumPy's factorisation releases the GIL, which SciPy's does not.
    """
    return cho_solve((np.linalg.cholesky(matrix.T).T, False), target, check_finite=False)
