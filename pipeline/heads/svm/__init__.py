"""One-vs-rest linear SVMs with LIBLINEAR's default objective. For each class,

minimise |w|^2 / 2 + sum_i C_i max(0, 1 - y_i w . [x_i, bias])^2.
"""

import math
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from threadpoolctl import threadpool_info

from pipeline.heads.svm import gram_solver, liblinear_pool
from pipeline.heads.svm.problem import Problem, available_memory
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError

Solver = Literal["liblinear", "gram"]

# LIBLINEAR: our float32 (4), the worker's sparse copy (8) and LIBLINEAR's own nodes (16).
# The Gram matrix is not counted, since it is stored only where there is room.
BYTES_PER_VALUE = {"liblinear": 28, "gram": 4}
# The score of a class without rows. Fitted classes put their negatives near -1 and below, so -1
# itself would often win; a huge value would dominate a calibration.
ABSENT_SCORE = -10.0


class Hyperplanes(NamedTuple):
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
    x, labels = _checked(x, labels, n_classes, [cost], bias, solver)
    problem = Problem(labels, np.ones(len(x), bool), cost, balanced)
    threads = threads or blas_threads()
    with progress("Fitting SVMs", len(problem.classes), "class") as bar:
        if solver == "liblinear":
            w = liblinear_pool.solve(x, bias, problem, seed, threads, bar)
        else:
            [w] = gram_solver.solve(x, bias, [problem], threads, bar)
    return _hyperplanes(problem, w, bias, n_classes)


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
    x, labels = _checked(x, labels, n_classes, costs, bias, "gram")
    held_out = [np.asarray(folds) == fold for fold in np.unique(folds)]
    if np.shape(folds) != labels.shape or len(held_out) < 2:
        raise UserError("Cross-validation needs a fold for each row, and two folds or more.")
    # Each fit starts from the one before, so neighbours in this list are alike.
    order = np.argsort(costs)[::-1]
    problems = [Problem(labels, ~rows, costs[n], balanced) for n in order for rows in held_out]
    margins = np.empty((len(costs), len(x), n_classes), np.float32)
    with progress("Cross-validating SVMs", sum(len(p.classes) for p in problems), "fit") as bar:
        fits = gram_solver.solve(x, bias, problems, threads or blas_threads(), bar, tolerance=1e-3)
        for n, problem, w in zip(order.repeat(len(held_out)), problems, fits, strict=True):
            weight, intercept = _hyperplanes(problem, w, bias, n_classes)
            margins[n, ~problem.train] = x[~problem.train] @ weight.T + intercept
    return margins


def _hyperplanes(problem: Problem, w: np.ndarray, bias: float, n_classes: int) -> Hyperplanes:
    """`w` is [classes present, dim + 1]; its last column multiplies the bias."""
    weight = np.zeros((n_classes, w.shape[1] - 1), np.float32)
    intercept = np.full(n_classes, ABSENT_SCORE, np.float32)
    weight[problem.classes] = w[:, :-1]
    intercept[problem.classes] = w[:, -1] * max(bias, 0)
    return Hyperplanes(weight, intercept)


def blas_threads() -> int:
    """The number of threads that NumPy's BLAS may use, which OMP_NUM_THREADS limits."""
    counts = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    return min(counts, default=os.cpu_count() or 1)


def require_memory(rows: int, dim: int, solver: Solver) -> None:
    """Refuse an unknown `solver`, or [rows, dim] features that it cannot hold on this machine."""
    if solver not in BYTES_PER_VALUE:
        raise UserError(f"There is no SVM solver {solver!r}: choose liblinear or gram.")
    needed = {name: rows * dim * size / 1e9 for name, size in BYTES_PER_VALUE.items()}
    if needed[solver] > (present := available_memory() / 1e9):
        way_out = (
            f"use --solver gram, which needs {needed['gram']:.1f} GB"
            if needed["gram"] <= present
            else "train on fewer images or narrower features, or use a larger machine"
        )
        raise UserError(
            f"The {solver} solver needs {needed[solver]:.1f} GB for {rows:,} x {dim:,} features,"
            f" and this machine has {present:.1f} GB for it: {way_out}."
        )


def _checked(
    x: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    costs: Sequence[float],
    bias: float,
    solver: Solver,
) -> tuple[np.ndarray, np.ndarray]:
    """`x` as contiguous float32 and `labels` as int64. LIBLINEAR would accept most bad input."""
    if len(costs) == 0 or not all(0 < cost < math.inf for cost in costs):
        given = ", ".join(map(str, costs)) or "none"
        raise UserError(f"The SVM's cost must be a positive number, such as 1; got {given}.")
    if not math.isfinite(bias):
        raise UserError(f"The SVM's bias must be a number: 1, or -1 for none; got {bias}.")
    x, labels = np.asarray(x), np.asarray(labels)
    if x.ndim != 2 or x.size == 0 or x.dtype.kind not in "fiub":
        raise UserError(f"The SVM needs rows of numeric features; got {x.dtype} {list(x.shape)}.")
    with np.errstate(over="ignore", invalid="ignore"):
        x = np.require(x, np.float32, ["C", "W"])
        broken = np.flatnonzero(~np.isfinite(np.einsum("ij,ij->i", x, x)))
    if len(broken):
        raise UserError(
            f"The features hold NaN, infinite or huge values in {len(broken)} of {len(x)} rows,"
            f" first in row {broken[0]}: extract them again, or remove those rows."
        )
    if labels.shape != (len(x),):
        raise UserError(f"The SVM needs one label for each of {len(x)} rows; got {labels.shape}.")
    if not np.isin(labels, np.arange(n_classes)).all():
        raise UserError(f"The SVM's labels must be whole numbers from 0 to {n_classes - 1}.")
    if (labels == labels[0]).all():
        raise UserError("The SVM needs training rows of two classes or more; these have one.")
    require_memory(len(x), x.shape[1], solver)
    return x, labels.astype(np.int64)
