"""One-vs-rest linear SVMs with LIBLINEAR's default objective. For each class,

minimise |w|^2 / 2 + sum_i C_i max(0, 1 - y_i w . [x_i, bias])^2.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.heads.svm import liblinear_pool
from pipeline.heads.svm.checks import Solver, check_problem, require_memory
from pipeline.heads.svm.gram_solver import GramSolver
from pipeline.heads.svm.problem import Problem
from pipeline.heads.svm.products import blas_threads
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError

__all__ = ["Hyperplanes", "fit_one_vs_rest", "out_of_fold_margins", "require_memory"]

# The score of a class without rows. Fitted classes put their negatives near -1 and below, so -1
# itself would often win; a huge value would dominate a calibration.
ABSENT_SCORE = -10.0


@dataclass(frozen=True)
class Hyperplanes:
    """A linear score for each class: x @ weight.T + intercept."""

    weight: np.ndarray  # float32 [classes, dim]
    intercept: np.ndarray  # float32 [classes]


def fit_one_vs_rest(
    x: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    *,
    cost: float,
    bias: float,
    solver: Solver,
    balanced: bool = False,
    seed: int = 0,
    threads: int | None = None,
) -> Hyperplanes:
    """One hyperplane a class. A class without rows gets a constant low score.

    Args:
        x: features [rows, dim].
        labels: [rows], from 0 to `n_classes` - 1.
        n_classes: the number of classes.
        cost: C.
        bias: the value of the constant feature; negative for no intercept.
        solver: "liblinear" or "gram".
        balanced: in each class's own SVM, weigh its rows by the mean class size over its size.
        seed: decides LIBLINEAR's order of rows. The gram solver needs none.
        threads: the number of cores to use; by default as many as NumPy's BLAS has.
    """
    x, labels = check_problem(x, labels, n_classes, [cost], bias)
    require_memory(len(x), x.shape[1], solver)
    problem = Problem(x, labels, np.ones(len(x), bool), cost, bias, balanced)
    threads = threads or blas_threads()
    with progress("Fitting SVMs", len(problem.classes), "class") as bar:
        if solver == "liblinear":
            w = liblinear_pool.solve(problem, seed, threads, bar)
        else:
            w = GramSolver(problem, fits=1, threads=threads).solve(problem, bar)
    return _hyperplanes(problem, w, n_classes)


def out_of_fold_margins(
    x: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    folds: np.ndarray,
    *,
    costs: Sequence[float],
    bias: float,
    balanced: bool = False,
    threads: int | None = None,
) -> np.ndarray:
    """float32 [costs, rows, classes]: each row's scores from SVMs fitted on the other folds.

    Args:
        x, labels, n_classes, bias, balanced, threads: as for `fit_one_vs_rest`.
        folds: [rows], the fold of each row.
        costs: the values of C to try.
    """
    x, labels = check_problem(x, labels, n_classes, costs, bias)
    held_out = [np.asarray(folds) == fold for fold in np.unique(folds)]
    if np.shape(folds) != labels.shape or len(held_out) < 2:
        raise UserError("Cross-validation needs a fold for each row, and two folds or more.")
    require_memory(len(x), x.shape[1], "gram")
    # Each fit starts from the one before, so neighbours in this list are alike.
    fits = [
        (index, Problem(x, labels, ~rows, costs[index], bias, balanced))
        for index in np.argsort(costs)[::-1]
        for rows in held_out
    ]
    solver = GramSolver(fits[0][1], len(fits), threads or blas_threads(), margin_tolerance=1e-3)
    margins = np.empty((len(costs), len(x), n_classes), np.float32)
    total = sum(len(problem.classes) for _, problem in fits)
    with progress("Cross-validating SVMs", total, "fit") as bar:
        for index, problem in fits:
            planes = _hyperplanes(problem, solver.solve(problem, bar), n_classes)
            margins[index, ~problem.train] = x[~problem.train] @ planes.weight.T + planes.intercept
    return margins


def _hyperplanes(problem: Problem, w: np.ndarray, n_classes: int) -> Hyperplanes:
    """`w` is [classes present, dim + 1]; its last column multiplies the bias."""
    weight = np.zeros((n_classes, problem.dim), np.float32)
    intercept = np.full(n_classes, ABSENT_SCORE, np.float32)
    weight[problem.classes] = w[:, :-1]
    intercept[problem.classes] = w[:, -1] * problem.bias_column
    return Hyperplanes(weight, intercept)
