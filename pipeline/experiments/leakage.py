"""Noticing that starting weights were trained on the rows that are to evaluate them."""

from pathlib import Path

import numpy as np

from pipeline.datasets.split import Samples, Split
from pipeline.nets.checkpoints import own_info
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info

SAMPLED_HASHES, DIGITS = 1000, 12
# Benchmarks hold a few identical files in both parts, which is no reason to refuse.
TOLERATED_SHARE = 0.03


def train_hashes(rows: Samples) -> list[str]:
    """A random sample of the hashes of a net's training `rows`, small enough to save with it."""
    return [key[:DIGITS].decode() for key in np.unique(rows.hashes)[:SAMPLED_HASHES]]


def count_trained_on(info: Info, hashes: np.ndarray) -> int:
    """How many of the images `hashes` are in the sample of training images that `info` holds."""
    seen = np.array(info.get("witnesses", []), f"S{DIGITS}")
    return int(np.isin(hashes.astype(seen.dtype), seen).sum())


def check_leakage(weights: Path, split: Split, by_folds: bool) -> None:
    """Refuse `weights` trained on the held-out rows of `split`, or `by_folds` on its folds."""
    seen = np.array((own_info(weights) or {}).get("witnesses", []), f"S{DIGITS}")
    held_out = [
        (split.test, "test images", "take weights from the same split, or from other data"),
        (split.val, "validation images", "add --set validation=0, or take other weights"),
    ]
    if by_folds and not split.val:
        held_out.append((split.train, "cross-validation folds", "take weights from other data"))
    for rows, role, way_out in held_out:
        if np.isin(seen, rows.hashes.astype(seen.dtype)).sum() > TOLERATED_SHARE * len(seen):
            raise UserError(f"{weights} was trained on this run's {role}: {way_out}.")
