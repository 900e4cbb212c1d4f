"""The feature store that every command shares: a folder of shards for each net, in the cache.

A run keeps its features in its own folder, so that a workspace can be moved. The shared store
links to those shards, and a run copies from it the rows that it needs.
"""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.runtime import locations
from pipeline.runtime.console import log
from pipeline.store.artefacts import Info
from pipeline.store.atomic import sweep
from pipeline.store.cache import Table, may_write, private_folder
from pipeline.store.features import SHARDS, Arrays, FeatureStore, write_shard
from pipeline.store.hashes import aliases
from pipeline.store.locks import wait_lock

# What else the cache knows of images: their paths and hashes, and their thumbnails.
PHOTO_TABLES = ("hashes", "images", "objects", "signatures")
# Each shard costs every command some time, so small ones are merged once there are this many.
SMALL_SHARD_BYTES, SMALL_SHARDS = 4 << 20, 16


def store_folder() -> Path:
    """The folder of the shared store."""
    return locations.cache() / "features"


def store_size() -> str:
    """The store's place and size, as a phrase."""
    tables = [table.file for table in map(Table, PHOTO_TABLES) if table.file.exists()]
    size = sum(map(_size, _net_folders())) + sum(file.stat().st_size for file in tables)
    return f"{store_folder()} ({size / 1e6:,.0f} MB)"


class SharedStore(FeatureStore):
    """One net's features in the shared store. Rows once located outlast `prune` and `clear`.

    Args:
        key: the `features_key` of the net, its views and its dtype.
        others: more folders to read, which hold features of the same key.
        root: a folder to use in place of the cache's.

    Attributes:
        is_kept: whether what is added outlasts the process.
    """

    holds_files = True

    def __init__(self, key: str, *others: Path, root: Path | None = None) -> None:
        self.folder = (root or store_folder()) / key
        self.is_kept = may_write()
        super().__init__(self.folder, *others)

    def add(self, info: Info, hashes: np.ndarray, outputs: Arrays) -> None:
        """Add the `outputs` of the images `hashes`: for good if the store can be written."""
        if self.is_kept:
            try:
                with _changing(self.folder):
                    _merge_small_shards(self.folder)
                    self.add_shard(write_shard(self.folder, info, hashes, outputs))
                    self.locate(hashes)  # opens it before another process can delete it
                return None
            except OSError as error:
                log(
                    f"Cannot write {self.folder}: {error.strerror}. Going on without storing; "
                    "to keep features, set PIPELINE_CACHE to another folder."
                )
                self.is_kept = False
        return self.add_for_now(hashes, outputs)


@contextmanager
def _changing(folder: Path) -> Iterator[None]:
    """Lock the store, and make a net's `folder` ready for writing."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # features tell what images show
    with wait_lock(folder.parent / ".lock", "changing the feature store"):
        folder.mkdir(exist_ok=True)
        sweep(folder)
        yield


def _merge_small_shards(folder: Path) -> None:
    small = {p for p in folder.glob(SHARDS) if _is_own(p) and p.stat().st_size < SMALL_SHARD_BYTES}
    if len(small) >= SMALL_SHARDS:
        store = FeatureStore()
        for path in sorted(small):
            store.add_shard(path)
        merged = {
            write_shard(folder, store.infos[0], *rows) for rows in store.rows_of(store.hashes)
        }
        for path in small - merged:
            path.unlink(missing_ok=True)


def _is_own(shard: Path) -> bool:
    """Whether only the store has `shard`, and no run, so that deleting it frees its space."""
    return not shard.is_symlink() and shard.stat().st_nlink == 1


def share(run_folder: Path, key: str, lasting: bool) -> None:
    """Link the shards in `run_folder` into the store of `key`, if that can be written.

    `lasting` ones get hard links where possible, and so outlive their workspace. The others free
    their space when their run is deleted.
    """
    folder = store_folder() / key
    with suppress(OSError), _changing(folder):
        for shard in run_folder.glob(SHARDS):
            link = folder / shard.name
            if link.exists():
                continue
            link.unlink(missing_ok=True)  # it led to a run that has moved
            if lasting:
                with suppress(OSError):
                    link.hardlink_to(shard)
            if not link.exists():
                link.symlink_to(shard.absolute())


@dataclass(frozen=True)
class StoreEntry:
    """What the store holds for one net: its `key`, architecture, dtype, images and bytes."""

    key: str
    arch: str
    dtype: str
    images: int
    size: int


def store_entries() -> list[StoreEntry]:
    """One entry for each net that has features in the store."""
    entries = []
    for folder in _net_folders():
        if (store := FeatureStore(folder)).infos:
            arch = max(info.get("arch", "") for info in store.infos)
            dtype = store.infos[0]["precision"]
            entries.append(StoreEntry(folder.name, arch, dtype, len(store.hashes), _size(folder)))
    return entries


def prune(keys: Sequence[str], keep: Sequence[str]) -> None:
    """Keep only the rows of the image hashes `keep`, in the nets `keys` or else in all."""
    hashes = np.array(keep, "S32")
    wanted = {*hashes.tolist(), *aliases(hashes)[1].tolist()}
    for folder in _net_folders():
        if not keys or folder.name in keys:
            with _changing(folder):
                _prune_folder(folder, set(wanted))
    if not keys and not keep:
        for name in PHOTO_TABLES:
            Table(name).file.unlink(missing_ok=True)
        private_folder("unpacked")  # version 0.2 left it open


def _prune_folder(folder: Path, wanted: set[bytes]) -> None:
    """Keep only the rows `wanted` in `folder`. Whole shards go first, as the disk may be full."""
    for path in folder.glob(".*.damaged"):
        path.unlink()
    mixed = []
    for path in sorted(folder.glob(SHARDS)):
        (store := FeatureStore()).add_shard(path)
        rows = np.array(sorted(wanted.intersection(store.hashes.tolist())), "S32")
        if not len(rows) or (store.locate(rows) < 0).any():  # the latter if it is damaged
            path.unlink(missing_ok=True)
            continue
        wanted -= set(rows.tolist())
        if len(rows) < len(store.hashes):
            mixed.append((path, store, rows))
    for path, store, rows in sorted(mixed, key=lambda each: (not _is_own(each[0]), len(each[2]))):
        for hashes, outputs in list(store.rows_of(rows)):
            try:
                write_shard(folder, store.infos[0], hashes, outputs)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not _is_own(path):
                    raise
                path.unlink()  # only now can a kill lose rows, which are then computed again
                write_shard(folder, store.infos[0], hashes, outputs)
        path.unlink(missing_ok=True)
    if not any(folder.glob(SHARDS)):
        shutil.rmtree(folder)


def _net_folders() -> list[Path]:
    return sorted(store_folder().glob("[!.]*/"))


def _size(folder: Path) -> int:
    size = 0
    with suppress(OSError):  # another process may be changing it
        for entry in os.scandir(folder):
            size += entry.stat(follow_symlinks=False).st_size
    return size
