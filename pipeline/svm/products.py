"""Linear algebra. The large products go in blocks, short enough to let Ctrl-C through."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.linalg import cho_solve
from torch.nn.functional import conv_transpose2d

from pipeline.runtime import matmul
from pipeline.svm.problem import Problem

BLOCK_ROWS = 2048


def blocks(length: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    """Slices of `size` that cover `length`."""
    return (slice(start, start + size) for start in range(0, length, size))


def _row_blocks(problem: Problem) -> Iterator[slice]:
    """Narrow features get taller blocks: on a busy machine, each call waits for its threads."""
    return blocks(problem.rows, BLOCK_ROWS if problem.dim > 1024 else 4 * BLOCK_ROWS)


def _product(a: torch.Tensor, b: torch.Tensor, *, transpose_b: bool) -> np.ndarray:
    """a @ b or a @ b.T. oneDNN has no float64, and is slower on thin matrices."""
    if a.dtype == torch.float64 or min(len(a), len(b)) < 32 or not matmul.PAYS:
        return (a @ (b.T if transpose_b else b)).numpy()
    if transpose_b:
        return matmul.linear(a, b).numpy()
    channels_last = a.contiguous()[None, None].permute(0, 3, 1, 2)
    return conv_transpose2d(channels_last, b[:, :, None, None])[0, :, 0].T.numpy()


def _tensor(array: np.ndarray, dtype: np.dtype) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, dtype))


def gram_matrix(problem: Problem, dtype: np.dtype) -> np.ndarray:
    """K [rows, rows] of `problem` in `dtype`, bias included. Only lower blocks are computed."""
    gram = np.empty((problem.rows, problem.rows), dtype)
    for span in blocks(problem.rows):
        torch.from_numpy(gram[span]).zero_()  # On all cores: first touches are slow in a VM.
    for columns in blocks(problem.rows, 512):
        right = _tensor(problem.x[columns], dtype)
        for start in range(columns.start, problem.rows, BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            block = _product(_tensor(problem.x[rows], dtype), right, transpose_b=True)
            block += problem.bias_column**2
            gram[rows, columns] = block
            for strip in blocks(len(block), 16):  # A strip's transpose stays in the cache.
                gram[columns, rows][:, strip] = block[strip].T
    return gram


def scores(problem: Problem, w: np.ndarray) -> np.ndarray:
    """w [classes, dim + 1] to w @ [x, bias].T [classes, rows], in w's dtype."""
    weight = _tensor(w[:, :-1], w.dtype)
    result = np.empty((len(w), problem.rows), w.dtype)
    for span in _row_blocks(problem):
        result[:, span] = _product(_tensor(problem.x[span], w.dtype), weight, transpose_b=True).T
    result += w[:, -1:] * problem.bias_column
    return result


def combine_rows(problem: Problem, b: np.ndarray) -> np.ndarray:
    """b [classes, rows] to b @ [x, bias], float64 [classes, dim + 1]."""
    result = np.zeros((len(b), problem.dim + 1))
    for span in _row_blocks(problem):
        factors, rows = _tensor(b[:, span], b.dtype), _tensor(problem.x[span], b.dtype)
        result[:, :-1] += _product(factors, rows, transpose_b=False)
    result[:, -1] = b.sum(axis=1, dtype=np.float64) * problem.bias_column
    return result


def solve_positive(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve `matrix` [n, n] @ x = `target` [n] by Cholesky, for a positive definite matrix.

    NumPy's factorisation releases the GIL, which SciPy's does not.
    """
    return cho_solve((np.linalg.cholesky(matrix.T).T, False), target, check_finite=False)
