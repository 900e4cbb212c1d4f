"""`pipeline svm`: linear SVMs on a run's features, or on arrays from a file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.experiments.run import KEPT, Run
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.store.atomic import write_bytes

ARRAYS = ("x_train", "y_train", "x_test", "y_test")


def fit_svms(run: Run, **options: Any) -> dict[str, Info]:
    """Fit the SVM heads of `run`, with `options` (cost, bias, solver) in place of the recipe's.

    The new fit takes the head's name. It and the one that it replaces are also kept under names
    that state their options.
    """
    from pipeline.experiments.dataset import current_split
    from pipeline.experiments.results import Results
    from pipeline.experiments.steps.fit import fit_heads, is_fitted_as
    from pipeline.heads.base import resolve_head

    with run.locked():
        run.require_features()
        results = Results(run, current_split(run))
        infos: dict[str, Info] = {}
        for head in run.heads_of("svm"):
            spec = run.recipe.heads[head].model_copy(update=options)
            name = _kept_name(run, head, resolve_head(spec)[1].model_dump(mode="json"))
            earlier = None
            if run.head_state(head) == "done":
                earlier = _kept_name(run, head, run.head_info(head)["spec"])
            if (options or earlier not in (None, name)) and not is_fitted_as(run, head, spec):
                fit_heads(results, {name: spec})  # first, so that a failure changes nothing
                if earlier and earlier != name:
                    _copy(run, head, earlier)
                    log(f"The earlier fit of {head} is kept as {earlier}.")
                _copy(run, name, head)
            infos |= fit_heads(results, {head: spec})
        return infos


def _kept_name(run: Run, head: str, spec: Info) -> str:
    """Name a fit by its cost, and by a bias or solver that differs: model-f@cost=10."""
    stated, costs = run.recipe.heads[head].model_dump(), spec.get("cost", [])
    parts = [f"cost={costs[0]:.12g}" if len(costs) == 1 else "cost=chosen"]
    if spec.get("bias") != stated.get("bias"):
        parts.append(f"bias={spec['bias']:.12g}")
    if spec.get("solver") != stated.get("solver"):
        parts.append(f"solver={spec['solver']}")
    return head + KEPT + ",".join(parts)


def _copy(run: Run, source: str, target: str) -> None:
    write_bytes(run.head_path(target), run.head_path(source).read_bytes())


def score_arrays(path: Path, cost: float = 1, bias: float = 1, solver: Any = "liblinear") -> float:
    """Top-1 per cent of an SVM on the arrays as they are, with no scaling.

    Args:
        path: an .npz of x_train and x_test [rows, dim], and y_train and y_test [rows].
        cost: LIBLINEAR's C.
        bias: LIBLINEAR's -B; below 0 for none.
        solver: "liblinear" or "gram".
    """
    from pipeline.heads.svm import fit_one_vs_rest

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
        is_matrix = x.ndim == 2 and x.size > 0
        if not is_matrix or y.shape != x.shape[:1] or x.shape[1:] != arrays[0].shape[1:]:
            raise UserError(
                f"{path}: x_{part} is {x.shape} and y_{part} is {y.shape}; "
                "they must be [rows, dim] and [rows], with one dim for both parts."
            )
        if not np.isfinite(x).all():
            raise UserError(f"{path}: x_{part} holds values that are not finite.")
    return arrays
