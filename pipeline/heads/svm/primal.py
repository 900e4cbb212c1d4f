"""Newton's method on the weights, for a batch of classes. It needs no Gram matrix.

With slack s = 1 - y (X w) and A the rows where s > 0, the gradient is w - X_A' (2 C y s) and the
Hessian is I + X_A' diag(2C) X_A. Each step is followed by an exact line search.
"""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from pipeline.heads.svm.newton_step import NewtonSteps
from pipeline.heads.svm.problem import Problem
from pipeline.heads.svm.products import combine_rows, scores

MAX_STEPS = 500
MILD_STIFFNESS = 500


def solve(
    problem: Problem,
    classes: np.ndarray,
    w: np.ndarray,
    steps: NewtonSteps,
    pool: Executor,
    tolerance: float,
) -> int:
    """Improve the weights in place, and return how many classes did not converge.

    Args:
        problem: the features, labels and costs.
        classes: [classes], the labels to solve for.
        w: their starting weights [classes, dim + 1].
        steps: computes the Newton steps.
        pool: workers that take a class or a block of rows each.
        tolerance: the distance from the minimum to stop at, as a share of the objective.
    """
    cold = ~w.any(axis=1)
    if cold.any() and problem.stiffness > MILD_STIFFNESS:
        # Near a hard margin, a cold start gains few active rows a step. Start from a lower cost.
        start = w[cold]
        solve(replace(problem, cost=problem.cost / 10), classes[cold], start, steps, pool, 1e-3)
        w[cold] = start
    return _descend(problem, classes, w, steps, pool, tolerance)


def _descend(
    problem: Problem,
    classes: np.ndarray,
    w: np.ndarray,
    steps: NewtonSteps,
    pool: Executor,
    tolerance: float,
) -> int:
    dtype = steps.dtype
    signs = np.array([problem.signs(label) for label in classes], dtype)
    costs = np.array([problem.row_costs(label) for label in classes], dtype)
    slack = 1 - signs * scores(problem, w.astype(dtype), pool)
    live, decrement = np.arange(len(classes)), np.full(len(classes), np.inf)
    for _ in range(MAX_STEPS):
        curvature = 2 * costs * (slack > 0)
        pull = curvature * slack
        objective = (np.vecdot(w[live], w[live]) + np.vecdot(pull, slack)) / 2
        # Near the minimum, the gradient is the small remainder of a long sum.
        is_near = (decrement <= tolerance * objective).all()
        factors = (pull * signs).astype(np.float64 if is_near else dtype, copy=False)
        gradient = w[live] - combine_rows(problem, factors, pool)
        # The Hessian is at least I, so the objective is within |g|^2 / 2 of its minimum.
        # Rounding can keep g from getting that small, but not the gain that a step promises. That
        # gain understates the gap where rows are about to leave A, by about the stiffness.
        gap = np.minimum(np.vecdot(gradient, gradient) / 2, decrement * (1 + problem.stiffness))
        unfinished = ~(gap <= tolerance * objective)
        if not unfinished.any():
            return 0
        if not unfinished.all():
            live, signs, costs, slack, curvature, gradient = (
                array[unfinished] for array in (live, signs, costs, slack, curvature, gradient)
            )
        step = steps.solve(problem, curvature, gradient, pool)
        decrement = np.abs(np.vecdot(gradient, step))
        rates = signs * scores(problem, step.astype(dtype), pool)
        lengths = np.array(list(pool.map(_line_search, w[live], step, slack, rates, costs)))
        w[live] += lengths[:, None] * step
        slack -= lengths[:, None].astype(dtype) * rates
    return len(live)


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
