"""Finding copies of test images in a split, and among the images that a model was trained on."""

import numpy as np

from pipeline.datasets.split import Samples, Split
from pipeline.store.artefacts import Info
from pipeline.store.hashes import aliases, as_image_hashes

SAMPLED_HASHES, DIGITS = 1000, 12  # of the training images that a model remembers


def duplicate_groups(
    split: Split, identical_only: bool = False
) -> list[list[tuple[str, str, str]]]:
    """Each group of two or more rows of `split`, as (part, path, class name).

    With `identical_only`, near-duplicates do not count.
    """
    keys = {p: rows.hashes if identical_only else rows.groups for p, rows in split.parts.items()}
    distinct, counts = np.unique(np.concatenate(list(keys.values())), return_counts=True)
    groups: dict[bytes, list[tuple[str, str, str]]] = {}
    for part, rows in split.parts.items():
        for row in np.flatnonzero(np.isin(keys[part], distinct[counts > 1])).tolist():
            member = (part, rows.paths[row], split.classes[rows.labels[row]])
            groups.setdefault(keys[part][row], []).append(member)
    return list(groups.values())


def shared_with_test(split: Split, identical_only: bool = False) -> list[tuple[str, str]]:
    """(training or validation path, test path) for each test row that has a copy among those.

    An identical copy is preferred. With `identical_only`, no other counts.
    """
    copy_of = {
        path: group[0][1]
        for identical in ([True] if identical_only else [False, True])
        for group in duplicate_groups(split, identical)
        for part, path, _ in group
        if part == "test" != group[0][0]
    }
    return [(copy_of[path], path) for path in split.test.paths if path in copy_of]


def train_hashes(rows: Samples) -> list[str]:
    """A random sample of the hashes of a net's training `rows`, small enough to save with it."""
    sample = as_image_hashes(np.unique(rows.hashes)[:SAMPLED_HASHES])
    return [key[:DIGITS].decode() for key in sample]


def count_trained_on(info: Info, hashes: np.ndarray) -> int:
    """How many of the images `hashes` are in the sample of training images that `info` holds."""
    seen = np.array(info.get("witnesses", []), f"S{DIGITS}")
    positions, others = aliases(hashes)
    is_seen = np.isin(hashes.astype(seen.dtype), seen)
    is_seen[positions[np.isin(others.astype(seen.dtype), seen)]] = True
    return int(is_seen.sum())
