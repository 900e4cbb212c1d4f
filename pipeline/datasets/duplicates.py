"""Finding the copies of an image: in a split, and among those that a model was trained on."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.datasets.split import Samples, Split
from pipeline.images.formats import RAW
from pipeline.images.near_duplicates import connected_groups, near_duplicate_pairs
from pipeline.images.signatures import load_signatures
from pipeline.store.artefacts import Info
from pipeline.store.hashes import aliases, as_image_hashes

# Past this many files the signatures would take hours to compute and gigabytes to keep.
MAX_SEARCHED = 500_000
SAMPLED_HASHES, DIGITS = 1000, 12  # of the training images that a model remembers


def with_groups(split: Split, known: Samples | None = None) -> Split:
    """`split` with the `near_groups` of its rows, which stay in their parts.

    A group holds identical files, near-duplicates, a RAW file and the image of the same name
    beside it, and whatever a chain of these joins.

    Args:
        split: rows that have no groups yet.
        known: rows whose groups are taken over in place of a search.
    """
    if known is None:
        rows = split.all_rows
        if len(rows) > MAX_SEARCHED:
            note = (
                f"Near-duplicates are not looked for in more than {MAX_SEARCHED:,} images; "
                "only identical files are kept together."
            )
            return replace(split, notes=(*split.notes, note))
        known = _search(split, rows)
    if known.near_groups is None:
        return split
    group_of = dict(zip(known.hashes.tolist(), known.near_groups.tolist(), strict=True))
    parts = {}
    for part, rows in split.parts.items():
        groups = [group_of.get(content, content) for content in rows.hashes.tolist()]
        parts[part] = replace(rows, near_groups=np.array(groups, rows.hashes.dtype))
    return split.with_parts(parts)


def _search(split: Split, rows: Samples) -> Samples:
    # In the order of the hashes, so that neither names nor the order of rows change the result.
    hashes, first, places = np.unique(rows.hashes, return_index=True, return_inverse=True)
    paths = {key.decode(): rows.paths[row] for key, row in zip(hashes, first, strict=True)}
    pairs = near_duplicate_pairs(load_signatures(split.root, paths))
    groups = connected_groups(len(hashes), np.concatenate([pairs, places[_raw_pairs(rows.paths)]]))
    return replace(rows, near_groups=hashes[groups[places]])


def _raw_pairs(paths: Sequence[str]) -> np.ndarray:
    """[pairs, 2]: each RAW file with the files that differ from it only in their suffix.

    They are matched by name, as the JPEG may be cropped or edited and the RAW file's preview not.
    """
    names = [os.path.splitext(path) for path in paths]  # noqa: PTH122 (a Path for each is slow)
    raw = {stem: row for row, (stem, suffix) in enumerate(names) if suffix.lower() in RAW.suffixes}
    pairs = [(raw[stem], row) for row, (stem, _) in enumerate(names) if raw.get(stem, row) != row]
    return np.array(pairs, np.int64).reshape(-1, 2)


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
            member = (part, rows.paths[row], split.label_names[rows.labels[row]])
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
