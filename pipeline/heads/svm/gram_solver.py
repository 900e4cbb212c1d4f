"""The `gram` solver: chooses between the active-set and the primal method, class by class."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from pipeline.heads.svm import active_set, primal
from pipeline.heads.svm.problem import Design, Mixture, Problem, blocks
from pipeline.runtime.console import log

BATCH_BYTES = 2**25  # Of one [classes, rows] array; the primal method holds about ten.


def solve(
    x: np.ndarray,
    bias: float,
    problems: Sequence[Problem],
    threads: int,
    bar: tqdm,
    tolerance: float = 1e-5,
) -> Iterator[np.ndarray]:
    """Yield the weights [classes present, dim + 1] of each problem, starting from the last one's.

    The first of `problems` has the highest cost. `bar` counts the classes, and `tolerance` is the
    error allowed in a row's margin.
    """
    import scipy.linalg  # noqa: F401 (its BLAS must be loaded for the limits below to reach it)

    with ThreadPoolExecutor(threads) as pool:
        design, first = Design(x, bias, problems[0].cost, pool), problems[0]
        with threadpool_limits(1, "blas"):  # Small factorisations lose by BLAS's own threads.
            gram = active_set.Gram(design, len(problems) * len(first.classes))
        # In large classes, many rows are bound to lie inside the margin.
        uses_gram = gram.stored is not None or len(x) / len(first.classes) < gram.max_active / 2
        w = np.zeros((first.labels.max() + 1, design.dim + 1))
        starts = [np.empty(0, int)] * len(w)
        batch = max(1, BATCH_BYTES // (len(x) * design.dtype.itemsize))
        for problem in problems:
            unconverged = 0
            with threadpool_limits(1, "blas"):
                for span in blocks(len(problem.classes), batch):
                    rest = problem.classes[span]
                    if uses_gram:
                        rest = _solve_on_gram(gram, problem, rest, w, starts, bar, tolerance)
                    if len(part := w[rest]):
                        unconverged += primal.solve(design, problem, rest, part, tolerance / 100)
                        w[rest] = part
                        bar.update(len(rest))
            if unconverged:
                log(
                    f"The SVM did not converge for {unconverged} of {len(problem.classes)} classes"
                    f" at cost {problem.cost:g}. Lower the cost, or normalise the features."
                )
            yield w[problem.classes]


def _solve_on_gram(
    gram: active_set.Gram,
    problem: Problem,
    classes: np.ndarray,
    w: np.ndarray,
    starts: list[np.ndarray],
    bar: tqdm,
    tolerance: float,
) -> np.ndarray:
    """Update `w` and the active rows `starts`, by label. Return the classes that are unsolved."""
    design, found = gram.design, {}
    # Classes are much alike: if the method fails on the first few, skip it for the others.
    for group in np.split(classes, [4]):
        for label, solution in active_set.solve(
            gram, problem, {c: starts[c] for c in group}, tolerance
        ):
            found[label] = solution
            bar.update()
        if not found:
            return classes
    labels = np.array(list(found))
    mixtures, score = zip(*found.values(), strict=True)
    w[labels] = list(design.pool.map(design.weights, mixtures))
    if gram.stored is not None:  # Otherwise the scores already come from X.
        score = tuple(design.scores(w[labels]))
    gaps = list(map(partial(_duality_gap, problem), labels, mixtures, w[labels], score))
    for label, margins in zip(labels, score, strict=True):
        starts[label] = np.flatnonzero(problem.signs(label) * margins < 1)
    converged = labels[np.array(gaps) <= tolerance / 100]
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
