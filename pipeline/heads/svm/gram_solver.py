"""The `gram` solver: chooses between the active-set and the primal method, class by class."""

from concurrent.futures import Executor
from functools import partial

import numpy as np
from tqdm import tqdm

from pipeline.heads.svm import active_set, primal
from pipeline.heads.svm.gram_matrix import StoredGram, choose_gram
from pipeline.heads.svm.newton_step import NewtonSteps
from pipeline.heads.svm.problem import Problem
from pipeline.heads.svm.products import Mixture, blocks, scores, single_threaded_workers, weights
from pipeline.runtime.console import log

BATCH_BYTES = 2**25  # Of one [classes, rows] array; the primal method holds about ten.
FLOAT32_STIFFNESS = 2e4  # Beyond this, float32's rounding rivals the regulariser.


class GramSolver:
    """Fits problems on the same features, sharing the Gram matrix and starting from the last fit.

    Args:
        hardest: the problem with the highest cost.
        fits: the number of problems.
        threads: the number of cores to use.
        margin_tolerance: the error allowed in a row's margin.
    """

    def __init__(
        self, hardest: Problem, fits: int, threads: int, margin_tolerance: float = 1e-5
    ) -> None:
        self._dtype = np.dtype(np.float32 if hardest.stiffness <= FLOAT32_STIFFNESS else np.float64)
        self._margin_tolerance = margin_tolerance
        self._gap_tolerance = margin_tolerance / 100  # As a share of the objective.
        self._steps = NewtonSteps(hardest, self._dtype)
        self._threads = threads
        with single_threaded_workers(threads) as pool:
            self._gram = choose_gram(hardest, fits, self._dtype, pool)
        self._last_active: dict[int, np.ndarray] = {}
        self._last_w = np.zeros((hardest.labels.max() + 1, hardest.dim + 1))

    def solve(self, problem: Problem, bar: tqdm) -> np.ndarray:
        """The weights [classes present, dim + 1] of `problem`. `bar` counts the classes."""
        batch = max(1, BATCH_BYTES // (problem.rows * self._dtype.itemsize))
        unconverged = 0
        with single_threaded_workers(self._threads) as pool:
            for span in blocks(len(problem.classes), batch):
                classes = problem.classes[span]
                rest = self._solve_on_gram(problem, classes, pool, bar)
                if len(rest):
                    w = self._last_w[rest]
                    unconverged += primal.solve(
                        problem, rest, w, self._steps, pool, self._gap_tolerance
                    )
                    self._last_w[rest] = w
                    bar.update(len(rest))
        if unconverged:
            log(
                f"The SVM did not converge for {unconverged} of {len(problem.classes)} classes at"
                f" cost {problem.cost:g}. Lower the cost, or normalise the features."
            )
        return self._last_w[problem.classes]

    def _solve_on_gram(
        self, problem: Problem, classes: np.ndarray, pool: Executor, bar: tqdm
    ) -> np.ndarray:
        """Returns the classes that are left for the primal method."""
        if self._gram is None:
            return classes
        found: dict[int, active_set.Solution] = {}
        # Classes are much alike: if the method fails on the first few, skip it for the others.
        for group in np.split(classes, [4]):
            starts = {label: self._last_active.get(label, np.empty(0, int)) for label in group}
            solved = active_set.solve(self._gram, problem, starts, pool, self._margin_tolerance)
            for label, solution in solved:
                found[label] = solution
                bar.update()
            if not found:
                return classes
        labels = np.array(list(found))
        mixtures, score = zip(*found.values(), strict=True)
        self._last_w[labels] = list(pool.map(partial(weights, problem, self._dtype), mixtures))
        w = self._last_w[labels]
        if isinstance(self._gram, StoredGram):  # Otherwise the scores already come from X.
            score = tuple(scores(problem, w.astype(self._dtype), pool))
        gaps = list(map(partial(_duality_gap, problem), labels, mixtures, w, score))
        for label, margins in zip(labels, score, strict=True):
            self._last_active[label] = np.flatnonzero(problem.signs(label) * margins < 1)
        converged = labels[np.array(gaps) <= self._gap_tolerance]
        bar.update(len(converged) - len(labels))
        return np.setdiff1d(classes, converged)


def _duality_gap(
    problem: Problem, label: int, mixture: Mixture, w: np.ndarray, score: np.ndarray
) -> float:
    """A bound on how far w = X'b is from the minimum, as a share of its objective.

    It is taken from X itself, so the rounding in K cannot hide in it. With a = |b| and slack s,
    primal - dual = sum C max(0, s)^2 + a^2 / 4C - a s.
    """
    costs, slack = problem.row_costs(label), 1 - problem.signs(label) * score
    loss = costs @ np.maximum(slack, 0) ** 2
    active, a = mixture[0], np.abs(mixture[1])
    gap = loss + a @ (a / (4 * costs[active]) - slack[active])
    return gap / (w @ w / 2 + loss)
