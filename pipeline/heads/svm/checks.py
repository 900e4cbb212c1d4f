"""Refuse what the solvers cannot fit. LIBLINEAR itself silently accepts most of it."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from pipeline.runtime.errors import UserError

Solver = Literal["liblinear", "gram"]

# LIBLINEAR: our float32 (4), the worker's sparse copy (8) and LIBLINEAR's own nodes (16).
BYTES_PER_VALUE = {"liblinear": 28, "gram": 4}
OVERHEAD_BYTES = 10**9
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_problem(
    x: np.ndarray, labels: np.ndarray, n_classes: int, costs: Sequence[float], bias: float
) -> tuple[np.ndarray, np.ndarray]:
    """The features as contiguous float32, and the labels as int64. A fault raises UserError.

    Args:
        x: features [rows, dim].
        labels: [rows], from 0 to `n_classes` - 1.
        n_classes: the number of classes.
        costs: the values of C.
        bias: the value of the constant feature.
    """
    if len(costs) == 0 or not all(0 < cost < math.inf for cost in costs):
        given = ", ".join(map(str, costs)) or "none"
        raise UserError(f"The SVM's cost must be a positive number, such as 1; got {given}.")
    if not math.isfinite(bias):
        raise UserError(f"The SVM's bias must be a number: 1, or -1 for none; got {bias}.")
    x = _checked_features(np.asarray(x))
    return x, _checked_labels(np.asarray(labels), len(x), n_classes)


def _checked_features(x: np.ndarray) -> np.ndarray:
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
    return x


def _checked_labels(labels: np.ndarray, rows: int, n_classes: int) -> np.ndarray:
    if labels.shape != (rows,):
        raise UserError(f"The SVM needs one label for each of {rows} rows; got {labels.shape}.")
    if not np.isin(labels, np.arange(n_classes)).all():
        raise UserError(f"The SVM's labels must be whole numbers from 0 to {n_classes - 1}.")
    if (labels == labels[0]).all():
        raise UserError("The SVM needs training rows of two classes or more; these have one.")
    return labels.astype(np.int64)


def machine_memory() -> int:
    """Bytes of RAM, or the container's share of them."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return physical if limit == "max" else min(physical, int(limit))


def least_memory(rows: int, dim: int, solver: Solver) -> int:
    """The bytes that `solver` needs for [rows, dim] features.

    The Gram matrix is not counted, since it is built only where there is room.
    """
    return rows * dim * BYTES_PER_VALUE[solver] + OVERHEAD_BYTES


def require_memory(rows: int, dim: int, solver: Solver) -> None:
    """Refuse an unknown `solver`, or [rows, dim] features that it cannot hold on this machine."""
    if solver not in get_args(Solver):
        raise UserError(f"There is no SVM solver {solver!r}: choose liblinear or gram.")
    needed, present = least_memory(rows, dim, solver), machine_memory()
    if needed <= present:
        return
    for_gram = least_memory(rows, dim, "gram")
    way_out = (
        f"use --solver gram, which needs {for_gram / 1e9:.1f} GB"
        if for_gram <= present
        else "train on fewer images or narrower features, or use a larger machine"
    )
    raise UserError(
        f"The {solver} solver needs {needed / 1e9:.1f} GB for {rows:,} x {dim:,} features,"
        f" and this machine has {present / 1e9:.1f} GB: {way_out}."
    )
