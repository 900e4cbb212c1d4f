"""Newton's method on the weights, for a batch of classes. It needs no Gram matrix.

With slack s = 1 - y (X w) and A the rows where s > 0, the gradient is w - X_A' (2 C y s) and the
Hessian is I + X_A' diag(2C) X_A. A class with few active rows, or few dimensions, solves for its
step by Cholesky. The others share their passes over X in conjugate gradients. Each step is
followed by an exact line search.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.heads.svm.problem import Design, Problem, blocks, solve_positive

MAX_STEPS, MAX_CG_STEPS, CG_TOLERANCE = 500, 100, 0.1
MILD_STIFFNESS = 500
MAX_DIRECT_FLOPS = 5e10  # About a second: a running factorisation cannot be interrupted.


def solve(
    design: Design, problem: Problem, classes: np.ndarray, w: np.ndarray, tolerance: float
) -> int:
    """Improve the weights `w` [classes, dim + 1] in place. Return how many did not converge.

    `tolerance` is the distance from the minimum to stop at, as a share of the objective.
    """
    dtype, stiffness = design.dtype, design.stiffness(problem.cost)
    if (cold := ~w.any(axis=1)).any() and stiffness > MILD_STIFFNESS:
        # Near a hard margin, a cold start gains few active rows a step. Start from a lower cost.
        start = w[cold]
        solve(design, replace(problem, cost=problem.cost / 10), classes[cold], start, 1e-3)
        w[cold] = start
    signs = np.array([problem.signs(label) for label in classes], dtype)
    costs = np.array([problem.row_costs(label) for label in classes], dtype)
    slack = 1 - signs * design.scores(w)
    live, decrement = np.arange(len(classes)), np.full(len(classes), np.inf)
    for _ in range(MAX_STEPS):
        curvature = 2 * costs * (slack > 0)
        pull = curvature * slack
        objective = (np.vecdot(w[live], w[live]) + np.vecdot(pull, slack)) / 2
        # Near the minimum, the gradient is the small remainder of a long sum.
        is_near = (decrement <= tolerance * objective).all()
        factors = (pull * signs).astype(np.float64 if is_near else dtype, copy=False)
        gradient = w[live] - design.combine_rows(factors)
        # The Hessian is at least I, so the objective is within |g|^2 / 2 of its minimum.
        # Rounding can keep g from getting that small, but not the gain that a step promises. That
        # gain understates the gap where rows are about to leave A, by about the stiffness.
        gap = np.minimum(np.vecdot(gradient, gradient) / 2, decrement * (1 + stiffness))
        unfinished = ~(gap <= tolerance * objective)
        if not unfinished.any():
            return 0
        if not unfinished.all():
            live, signs, costs, slack, curvature, gradient = (
                array[unfinished] for array in (live, signs, costs, slack, curvature, gradient)
            )
        step = _newton_steps(design, curvature, gradient)
        decrement = np.abs(np.vecdot(gradient, step))
        rates = signs * design.scores(step)
        lengths = np.array(list(design.pool.map(_line_search, w[live], step, slack, rates, costs)))
        w[live] += lengths[:, None] * step
        slack -= lengths[:, None].astype(dtype) * rates
    return len(live)


def _newton_steps(design: Design, curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Solve (I + X' diag(curvature) X) step = -gradient for each class, by the cheaper method."""
    active = np.count_nonzero(curvature, axis=1)
    side = np.minimum(active, design.dim).astype(float)
    # Double precision marks an ill-conditioned problem, on which CG takes many steps.
    cg_steps = MAX_CG_STEPS if design.dtype == np.float64 else 4
    # A pass over X takes as long for one class as for 16.
    cg_flops = cg_steps * 4 * design.x.size * max(1, 16 / len(active))
    direct_flops = side**2 * (np.maximum(active, design.dim) + side / 3)
    direct, step = direct_flops <= min(cg_flops, MAX_DIRECT_FLOPS), np.empty_like(gradient)
    if direct.any():
        factorise = partial(_factorise, design)
        step[direct] = list(design.pool.map(factorise, curvature[direct], gradient[direct]))
    if not direct.all():
        step[~direct] = _conjugate_gradients(design, curvature[~direct], gradient[~direct])
    return step


def _conjugate_gradients(design: Design, curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    mass = curvature.sum(axis=1, keepdims=True)
    step, residual = np.zeros_like(gradient), -gradient
    direction = _precondition(design, residual, mass)
    size = np.vecdot(residual, direction)
    goal, live = CG_TOLERANCE**2 * size, np.arange(len(step))
    for _ in range(MAX_CG_STEPS):
        along = design.scores(direction)
        along *= curvature
        product = direction + design.combine_rows(along)
        length = (size / np.vecdot(direction, product))[:, None]
        step[live] += length * direction
        residual = residual - length * product
        scaled = _precondition(design, residual, mass[live])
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


def _precondition(design: Design, residual: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Divide by I + mass E[x x'], which is the Hessian if the active rows are typical rows."""
    axes, variances = design.spectrum
    rest = 1 / (1 + mass * variances[-1])
    return rest * residual + ((residual @ axes) * (1 / (1 + mass * variances) - rest)) @ axes.T


def _factorise(design: Design, curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """With Z = sqrt(curvature) X_A, the Hessian is I + Z'Z. Work in the smaller of Z's sides."""
    active = np.flatnonzero(curvature)
    if len(active) == 0:
        return -gradient

    def scaled(indices: np.ndarray) -> np.ndarray:
        rows = design.take(indices)
        rows *= np.sqrt(curvature[indices, None], dtype=np.float64)
        return rows

    if len(active) <= design.dim:
        z = scaled(active)  # Woodbury: (I + Z'Z)^-1 = I - Z'(I + ZZ')^-1 Z
        return _solve_plus_identity(z @ z.T, z @ gradient) @ z - gradient
    moments = np.zeros((design.dim + 1, design.dim + 1))
    for span in blocks(len(active)):
        z = scaled(active[span])
        moments += z.T @ z
    return -_solve_plus_identity(moments, gradient)


def _solve_plus_identity(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    # The second term keeps the matrix positive where its rounding errors exceed 1.
    matrix[np.diag_indices_from(matrix)] += 1 + 1e-14 * matrix.diagonal()
    return solve_positive(matrix, target)


def _line_search(
    w: np.ndarray, step: np.ndarray, slack: np.ndarray, rate: np.ndarray, costs: np.ndarray
) -> float:
    """The t that minimises |w + t step|^2 / 2 + sum C max(0, slack - t rate)^2.

    The derivative is piecewise linear and rising: Newton's method inside a bracket finds its root.
    """
    if not step.any():
        return 0.0
    low, high, t = 0.0, 4.0, 1.0
    near = np.flatnonzero((slack > 0) | (slack > high * rate))
    slack, rate = slack[near].astype(np.float64), rate[near].astype(np.float64)
    pull = 2 * costs[near] * rate
    for _ in range(50):
        left = slack - t * rate
        inside = pull * (left > 0)
        slope = (w + t * step) @ step - inside @ left
        root = t - slope / (step @ step + inside @ rate)
        if abs(root - t) <= 1e-4 * t:
            return root
        low, high = (low, t) if slope > 0 else (t, high)
        if high - low <= 1e-4 * high:
            break
        t = root if low < root < high else (low + high) / 2
    return t
