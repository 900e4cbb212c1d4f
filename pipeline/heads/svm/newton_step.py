"""Solve (I + X' diag(curvature) X) step = -gradient for each class of a batch.

A class with few active rows, or few dimensions, takes a Cholesky factorisation. The others share
their passes over X in conjugate gradients.
"""

from concurrent.futures import Executor
from functools import cached_property, partial

import numpy as np

from pipeline.heads.svm.problem import Problem
from pipeline.heads.svm.products import blocks, combine_rows, scores, solve_positive

MAX_CG_STEPS = 100
CG_TOLERANCE = 0.1
MAX_DIRECT_FLOPS = 5e10  # About a second: a running factorisation cannot be interrupted.
SPECTRUM_RANK = 256
SPECTRUM_ROWS = 4096


class NewtonSteps:
    """Newton steps in `dtype`, for every problem that has the features of `problem`."""

    def __init__(self, problem: Problem, dtype: np.dtype) -> None:
        self._problem, self.dtype = problem, dtype

    def solve(
        self, problem: Problem, curvature: np.ndarray, gradient: np.ndarray, pool: Executor
    ) -> np.ndarray:
        """The steps [classes, dim + 1], from `curvature` [classes, rows] and their `gradient`."""
        direct = self._is_direct_cheaper(np.count_nonzero(curvature, axis=1))
        step = np.empty_like(gradient)
        if direct.any():
            solve = partial(_factorise, problem)
            step[direct] = list(pool.map(solve, curvature[direct], gradient[direct]))
        if not direct.all():
            step[~direct] = self._conjugate_gradients(curvature[~direct], gradient[~direct], pool)
        return step

    def _is_direct_cheaper(self, active: np.ndarray) -> np.ndarray:
        rows, dim = self._problem.x.shape
        side = np.minimum(active, dim).astype(float)
        flops = side**2 * (np.maximum(active, dim) + side / 3)
        # Double precision marks an ill-conditioned problem, on which CG takes many steps.
        cg_steps = MAX_CG_STEPS if self.dtype == np.float64 else 4
        # A pass over X takes as long for one class as for 16.
        cg_flops = cg_steps * 4 * rows * dim * max(1, 16 / len(active))
        return flops <= min(cg_flops, MAX_DIRECT_FLOPS)

    def _conjugate_gradients(
        self, curvature: np.ndarray, gradient: np.ndarray, pool: Executor
    ) -> np.ndarray:
        problem, mass = self._problem, curvature.sum(axis=1, keepdims=True)
        step, residual = np.zeros_like(gradient), -gradient
        direction = self._precondition(residual, mass)
        size = np.vecdot(residual, direction)
        goal, live = CG_TOLERANCE**2 * size, np.arange(len(step))
        for _ in range(MAX_CG_STEPS):
            along = scores(problem, direction.astype(self.dtype), pool)
            along *= curvature
            product = direction + combine_rows(problem, along, pool)
            length = (size / np.vecdot(direction, product))[:, None]
            step[live] += length * direction
            residual = residual - length * product
            scaled = self._precondition(residual, mass[live])
            size, previous = np.vecdot(residual, scaled), size
            direction = scaled + (size / previous)[:, None] * direction
            unfinished = size > goal[live]
            if not unfinished.any():
                break
            if not unfinished.all():
                live, curvature, residual, direction, size = (
                    array[unfinished] for array in (live, curvature, residual, direction, size)
                )
        return step

    def _precondition(self, residual: np.ndarray, mass: np.ndarray) -> np.ndarray:
        """Inverts I + mass E[x x'], the Hessian if the active rows were typical rows."""
        axes, variances = self._spectrum
        rest = 1 / (1 + mass * variances[-1])
        return rest * residual + ((residual @ axes) * (1 / (1 + mass * variances) - rest)) @ axes.T

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The leading axes [dim + 1, rank] and eigenvalues of E[x x'], by a randomised SVD."""
        problem, random = self._problem, np.random.default_rng(0)
        sample = problem.biased_rows(random.permutation(problem.rows)[:SPECTRUM_ROWS])
        axes = sample.T @ random.standard_normal((len(sample), min(SPECTRUM_RANK, *sample.shape)))
        axes = np.linalg.qr(axes).Q
        axes = np.linalg.qr(sample.T @ (sample @ axes)).Q
        projected = sample @ axes
        variances, rotation = np.linalg.eigh(projected.T @ projected / len(sample))
        return axes @ rotation[:, ::-1], np.maximum(variances[::-1], 0)


def _factorise(problem: Problem, curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """With Z = sqrt(curvature) X_A, the Hessian is I + Z'Z. Work in the smaller of Z's sides."""
    active = np.flatnonzero(curvature)
    if len(active) == 0:
        return -gradient

    def scaled(indices: np.ndarray) -> np.ndarray:
        rows = problem.biased_rows(indices)
        rows *= np.sqrt(curvature[indices, None], dtype=np.float64)
        return rows

    if len(active) <= problem.dim:
        z = scaled(active)  # Woodbury: (I + Z'Z)^-1 = I - Z'(I + ZZ')^-1 Z
        return _solve_plus_identity(z @ z.T, z @ gradient) @ z - gradient
    moments = np.zeros((problem.dim + 1, problem.dim + 1))
    for span in blocks(len(active)):
        z = scaled(active[span])
        moments += z.T @ z
    return -_solve_plus_identity(moments, gradient)


def _solve_plus_identity(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    # The second term keeps the matrix positive where its rounding errors exceed 1.
    matrix[np.diag_indices_from(matrix)] += 1 + 1e-14 * matrix.diagonal()
    return solve_positive(matrix, target)
