"""Grouping the rows of a split that are copies of one image."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.datasets.split import Samples, Split
from pipeline.images.near_duplicates import connected_groups, near_duplicate_pairs
from pipeline.images.signatures import load_signatures
from pipeline.images.walk import RAW_SUFFIXES

# Past this many files the signatures would take hours to compute and gigabytes to keep.
MAX_SEARCHED = 500_000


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
    raw = {stem: row for row, (stem, suffix) in enumerate(names) if suffix.lower() in RAW_SUFFIXES}
    pairs = [(raw[stem], row) for row, (stem, _) in enumerate(names) if raw.get(stem, row) != row]
    return np.array(pairs, np.int64).reshape(-1, 2)
