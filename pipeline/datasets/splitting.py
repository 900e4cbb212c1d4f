"""Random choices of rows that depend on the images' hashes alone.

Rows are ranked by a hash of a seed and their content. No random generator, file name or row order
takes part, so a split is the same everywhere, and a new image leaves the others' ranks alone.
The rows of one group (identical files and near-duplicates) are never separated.
"""

import hashlib
from collections import Counter
from dataclasses import replace

import numpy as np

from pipeline.datasets.split import Samples, Split

TEST_SHARE = 0.2


def draw_test(rows: Samples, number: int) -> tuple[Samples, Samples]:
    """The training and test `rows` of random split `number`, for data with none of its own."""
    return _divide(rows, TEST_SHARE, keep=1, seed=f"test {number}")


def hold_out(split: Split, share: float) -> Split:
    """Move about `share` of each class's training rows to validation, unless it has rows."""
    if share == 0 or len(split.val):
        return split
    train, val = _divide(split.train, share, keep=2, seed="validation")
    return replace(split, train=train, val=val)


def fold_numbers(rows: Samples, folds: int) -> np.ndarray:
    """int64 [rows]: one of `folds` for each row, even within each class and overall."""
    labels = rows.labels.tolist()
    numbers = np.zeros(len(rows), dtype=np.int64)
    sizes = [0] * folds
    class_sizes = {label: [0] * folds for label in labels}
    groups = _shuffled_groups(rows, "folds")
    # Large groups go first, so that single rows can even out what they leave.
    for group in sorted(groups, key=lambda g: (-len(g), min(labels[row] for row in g))):
        in_class = class_sizes[min(labels[row] for row in group)]
        _, _, fold = min(zip(in_class, sizes, range(folds), strict=True))
        for row in group:
            numbers[row] = fold
            sizes[fold] += 1
            class_sizes[labels[row]][fold] += 1
    return numbers


def draw_per_class(rows: Samples, count: int, number: int) -> tuple[Samples, Samples]:
    """`count` of the `rows` of each class, and the rest, for split `number`.

    This is Scene15's protocol, which may separate the rows of a group.
    """
    copies: Counter[tuple[int, bytes]] = Counter()
    ranked = []
    for row, (label, content) in enumerate(zip(rows.labels.tolist(), rows.hashes, strict=True)):
        copies[label, content] += 1
        ranked.append((label, _rank(f"{number} {label} {copies[label, content]}", content), row))
    order = np.array([row for _, _, row in sorted(ranked)])
    labels = rows.labels[order]
    place_in_class = np.arange(len(order)) - np.searchsorted(labels, labels)
    return rows.take(order[place_in_class < count]), rows.take(order[place_in_class >= count])


def _divide(rows: Samples, share: float, keep: int, seed: str) -> tuple[Samples, Samples]:
    """The rows that stay and those set aside. At least `keep` of each class stay."""
    labels = rows.labels.tolist()
    left = Counter(labels)
    wanted = {label: max(1, round(share * size)) for label, size in left.items()}
    aside = np.zeros(len(rows), dtype=bool)
    for group in _shuffled_groups(rows, seed):
        members = Counter(labels[row] for row in group)
        # Many copies of one image would overshoot the share, so they stay.
        if all(n <= 2 * wanted[c] and left[c] - n >= keep for c, n in members.items()):
            aside[group] = True
            for label, count in members.items():
                wanted[label] -= count
                left[label] -= count
    return rows.take(np.flatnonzero(~aside)), rows.take(np.flatnonzero(aside))


def _shuffled_groups(rows: Samples, seed: str) -> list[list[int]]:
    """The positions of each group's rows, with the groups in an order that `seed` decides."""
    groups: dict[bytes, list[int]] = {}
    for row, content in enumerate(rows.groups.tolist()):
        groups.setdefault(content, []).append(row)
    return [groups[content] for content in sorted(groups, key=lambda c: _rank(seed, c))]


def _rank(seed: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{seed} ".encode() + content).digest()
