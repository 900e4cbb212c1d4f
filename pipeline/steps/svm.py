"""`pipeline svm`: linear SVMs on a run's features, or on arrays from a file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.store.run import Run

ARRAYS = ("x_train", "y_train", "x_test", "y_test")


def fit_svms(run: Run, **options: Any) -> dict[str, Info]:
    """Fit the SVM heads of `run`, with `options` (cost, bias, solver) in place of the recipe's."""
    from pipeline.steps.head_fitting import fit_step

    return fit_step(run, run.heads_of("svm"), **options)


def score_arrays(path: Path, cost: float = 1, bias: float = 1, solver: Any = "liblinear") -> float:
    """Top-1 per cent of an SVM on the arrays as they are, with no scaling.

    Args:
        path: an .npz of x_train and x_test [rows, dim], and y_train and y_test [rows].
        cost: LIBLINEAR's C.
        bias: LIBLINEAR's -B; below 0 for none.
        solver: "liblinear" or "gram".
    """
    from pipeline.svm import fit_one_vs_rest

    x_train, y_train, x_test, y_test = _read_arrays(path)
    classes, labels = np.unique(y_train, return_inverse=True)
    if unknown := set(y_test.tolist()) - set(classes.tolist()):
        raise UserError(f"{path}: y_test has the label {unknown.pop()!r}, which y_train lacks.")
    planes = fit_one_vs_rest(x_train, labels, len(classes), cost=cost, bias=bias, solver=solver)
    answers = classes[(x_test @ planes.weight.T + planes.intercept).argmax(1)]
    return 100 * float(np.mean(answers == y_test))


def _read_arrays(path: Path) -> list[np.ndarray]:
    try:
        with np.load(path) as file:
            arrays = [file[n].astype("f", copy=False) if n[0] == "x" else file[n] for n in ARRAYS]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{path} must be an .npz of plain arrays {', '.join(ARRAYS)}.") from None
    for part, x, y in zip(("train", "test"), arrays[::2], arrays[1::2], strict=True):
        if (
            x.ndim != 2
            or y.shape != x.shape[:1]
            or x.shape[1:] != arrays[0].shape[1:]
            or not x.size
        ):
            raise UserError(
                f"{path}: x_{part} is {x.shape} and y_{part} is {y.shape}; "
                "they must be [rows, dim] and [rows], with one dim for both parts."
            )
        if not np.isfinite(x).all():
            raise UserError(f"{path}: x_{part} holds values that are not finite.")
    return arrays
