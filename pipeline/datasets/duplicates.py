"""Listing the identical files and near-duplicates within a split."""

import numpy as np

from pipeline.datasets.split import Samples, Split
from pipeline.store.artefacts import Info
from pipeline.store.hashes import aliases, as_image_hashes

SAMPLED_HASHES, DIGITS = 1000, 12  # of the training images that a model remembers


def shared_with_test(split: Split, identical_only: bool = False) -> list[tuple[str, str]]:
    """(training or validation path, test path) for each test row that has a copy among those.

    Args:
        split: the rows, with their groups.
        identical_only: leave out the test rows that have only near-duplicates.
    """
    test_keys = _keys(split.test, identical_only).tolist()
    in_test = set(test_keys)
    by_hash: dict[bytes, str] = {}
    by_key: dict[bytes, str] = {}
    for rows in (split.train, split.val):
        for row, key in enumerate(_keys(rows, identical_only).tolist()):
            if key in in_test:
                by_hash.setdefault(rows.hashes[row], rows.paths[row])
                by_key.setdefault(key, rows.paths[row])
    return [
        (by_hash.get(content, by_key[key]), path)
        for key, content, path in zip(test_keys, split.test.hashes, split.test.paths, strict=True)
        if key in by_key
    ]


def duplicate_groups(
    split: Split, identical_only: bool = False
) -> list[list[tuple[str, str, str]]]:
    """Each set of rows that show one picture, as (part, path, class name).

    Args:
        split: the rows, with their groups.
        identical_only: give the sets of files with the same bytes instead.
    """
    keys = {part: _keys(rows, identical_only) for part, rows in split.parts.items()}
    distinct, counts = np.unique(np.concatenate(list(keys.values())), return_counts=True)
    repeated = set(distinct[counts > 1].tolist())
    groups: dict[bytes, list[tuple[str, str, str]]] = {}
    for part, rows in split.parts.items():
        for row, key in enumerate(keys[part].tolist()):
            if key in repeated:
                member = (part, rows.paths[row], split.classes[rows.labels[row]])
                groups.setdefault(key, []).append(member)
    return list(groups.values())


def _keys(rows: Samples, identical_only: bool) -> np.ndarray:
    return rows.hashes if identical_only else rows.groups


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
