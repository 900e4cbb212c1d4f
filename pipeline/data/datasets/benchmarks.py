"""Getting a benchmark's images, from a local copy, its archives or its mirror on the hub."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline.data.assembly import benchmark_split
from pipeline.data.datasets.catalogue import Benchmark, Remote
from pipeline.data.datasets.official_lists import (
    list_by_partition,
    list_source,
    local_list,
    partition_lists,
)
from pipeline.data.datasets.places import CATEGORIES, class_folder_layout, list_places
from pipeline.data.datasets.scene15 import scene15_split
from pipeline.data.downloads.archives import is_archive, unpack
from pipeline.data.downloads.files import DownloadError
from pipeline.data.readers import hub
from pipeline.data.split import Split
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError


def load_benchmark(spec: Benchmark, root: Path | None, number: int) -> Split:
    """Split `number` of `spec`, from the local copy `root` or else downloaded."""
    if root is not None:
        return _from_folders(spec, [_local_copy(root)], number)
    if _has_fallen_back(spec):
        return _from_mirror(spec, number)
    try:
        archives = [archive.fetch() for archive in spec.archives]
    except DownloadError as error:
        if not spec.hub_mirror:
            raise DownloadError(f"{error} Or give a local copy with --root.") from error
        return _from_mirror(spec, number)
    return _from_folders(spec, [unpack(archive) for archive in archives], number)


def benchmark_downloads(spec: Benchmark, root: Path | None, number: int) -> list[Remote]:
    """What `load_benchmark` would download, given the same arguments."""
    if root is None and _has_fallen_back(spec):
        return []
    lists = [name for name in _lists(spec, root, number) if not local_list(spec, root, name)]
    remotes = ([] if root else spec.archives) + [list_source(spec, name) for name in lists]
    return list({remote.name: remote for remote in remotes if not remote.is_cached()}.values())


def _lists(spec: Benchmark, root: Path | None, number: int) -> list[str]:
    if CATEGORIES not in spec.lists:
        return partition_lists(spec, number) if spec.train_list else []
    if root and class_folder_layout(spec, root):
        return [CATEGORIES]
    return [CATEGORIES, *partition_lists(spec, number)]


def _local_copy(root: Path) -> Path:
    if is_archive(root):
        return unpack(root)
    if not root.is_dir():
        problem = "is not a folder, tar or zip file" if root.exists() else "does not exist"
        raise UserError(f"--root {root} {problem}. Correct it, or leave it out to download.")
    return root


def _from_folders(spec: Benchmark, folders: list[Path], number: int) -> Split:
    if spec.classes:
        return scene15_split(spec, folders[0], number)
    if CATEGORIES in spec.lists:
        return benchmark_split(list_places(spec, folders), spec.name, number)
    return benchmark_split(list_by_partition(spec, folders[0], number), spec.name, number)


def _has_fallen_back(spec: Benchmark) -> bool:
    has_archives = all(archive.is_cached() for archive in spec.archives)
    return bool(spec.hub_mirror) and not has_archives and hub.is_cached(spec.hub_mirror)


def _from_mirror(spec: Benchmark, number: int) -> Split:
    mirror = f"hf:{spec.hub_mirror}"
    if number != 1:
        raise UserError(
            f"The official host of {spec.name} failed, and its mirror {mirror} has one split only. "
            f"Use --split 1, or give a local copy with --root for split {number}."
        )
    _announce_mirror(spec.name, mirror, hub.folder(spec.hub_mirror))
    protocol = f"the split of the mirror {mirror}, not an official partition"
    listing = replace(hub.list_hub(spec.hub_mirror), protocol=protocol)
    split = benchmark_split(listing, spec.name, number)
    if (len(split.train), len(split.test)) != (spec.train_size, spec.test_size):
        raise UserError(
            f"{mirror} has {len(split.train):,} training and {len(split.test):,} test images, so "
            f"it is not {spec.name}. Give a local copy with --root, or use --dataset {mirror}."
        )
    return split


@cache  # once a process, however many stages load the split
def _announce_mirror(name: str, mirror: str, folder: Path) -> None:
    log(
        f"The official host of {name} failed, so its images come from {mirror}, kept in {folder}. "
        "Results are not on an official partition; --root with a local copy gives those."
    )
