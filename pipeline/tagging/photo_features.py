"""The features of a user's image files, computed once and kept in the shared store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.datasets.split import HASH_DTYPE, Samples
from pipeline.encoding.extraction import Encoder, fill
from pipeline.heads.table import FeatureTable
from pipeline.images.decode import failure_reason
from pipeline.images.identity import image_hashes
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples
from pipeline.store.hashes import as_image_hashes
from pipeline.store.shared import SharedStore, store_size
from pipeline.tagging.inputs import expand


@dataclass(frozen=True)
class StoredImages:
    """Some image files' features in the shared store.

    Attributes:
        table: one row for each distinct image that has features, in the order of the store.
        rows: int [files], each file's row in `table`, or -1.
        hashes: [files], each file's content hash; empty where it is not known.
        errors: the reason for each file without a row, by position.
        absent: the positions of the files that could not be opened now, with a row or without.
        computed: how many images went through a net just now.
        is_kept: whether their features outlast the process.
    """

    table: FeatureTable
    rows: np.ndarray
    hashes: np.ndarray
    errors: dict[int, str]
    absent: set[int]
    computed: int
    is_kept: bool


def store_images(
    encoders: Mapping[str, Encoder], files: Sequence[str], earlier: Sequence[str] = ()
) -> StoredImages:
    """Add the features of those `files` that the shared store lacks, and open them all.

    `earlier` has each file's hash from before, or "". It stands in if the file cannot be read now.
    """
    stores = {name: SharedStore(each.key, *each.run_folders) for name, each in encoders.items()}
    found = image_hashes(files)
    errors = {
        n: failure_reason(error) for n, error in enumerate(found) if not isinstance(error, str)
    }
    earlier = earlier or [""] * len(files)
    hashes = np.array([earlier[n] if n in errors else h for n, h in enumerate(found)], HASH_DTYPE)
    hashes[list(errors)] = as_image_hashes(hashes[list(errors)])
    readable = [n for n in range(len(files)) if n not in errors]
    reasons: dict[bytes, str] = {}
    computed = 0
    for chunk in fill(encoders, stores, [files[n] for n in readable], hashes[readable]):
        reasons |= chunk.failures
        computed += len(chunk.hashes)

    distinct, positions = np.unique(hashes, return_inverse=True)
    places = np.stack([store.locate(distinct) for store in stores.values()])
    complete = np.flatnonzero((places >= 0).all(0))
    ordered = complete[np.argsort(places[0, complete])]  # so that each shard is read in one pass
    row_of = np.full(len(distinct), -1)
    row_of[ordered] = np.arange(len(ordered))
    rows = row_of[positions]
    failures = {n: errors.get(n) or reasons[hashes[n]] for n in np.flatnonzero(rows < 0).tolist()}
    unlabelled = Samples([""] * len(ordered), np.zeros(len(ordered), np.int64), distinct[ordered])
    table, is_kept = FeatureTable(stores, unlabelled), all(s.is_kept for s in stores.values())
    return StoredImages(table, rows, hashes, failures, set(errors), computed, is_kept)


def extract_photos(encoders: Mapping[str, Encoder], paths: Sequence[Path]) -> str:
    """Store what `encoders` make of the images under `paths`, and return a summary."""
    files = expand(paths)
    stored = store_images(encoders, files)
    if not stored.is_kept:
        raise UserError("The features could not be stored: set PIPELINE_CACHE to another folder.")
    report_unreadable(stored, files)
    return f"{len(files)} file(s), {stored.computed} newly computed, in {store_size()}"


def report_unreadable(stored: StoredImages, files: Sequence[str]) -> None:
    """Count those of `files` that have no features in `stored`. If that is all of them, fail."""
    if stored.errors:
        named = examples([f"{files[n]} ({reason})" for n, reason in stored.errors.items()])
        if len(stored.errors) == len(files):
            raise UserError(f"No file could be read: {named}.")
        log(f"{len(stored.errors)} file(s) could not be read: {named}.")
