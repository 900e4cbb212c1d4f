"""Getting a benchmark's images, from a local copy, its archives or its copy on the hub."""

from dataclasses import replace
from pathlib import Path

from pipeline.datasets.assembly import benchmark_split
from pipeline.datasets.benchmarks.catalogue import Benchmark
from pipeline.datasets.benchmarks.official_lists import (
    find_list,
    list_by_partition,
    list_source,
    local_list,
    partition_lists,
)
from pipeline.datasets.benchmarks.places import CATEGORIES, class_folder_layout, list_places
from pipeline.datasets.benchmarks.rebuild import RebuiltTree
from pipeline.datasets.benchmarks.scene15 import scene15_split
from pipeline.datasets.split import Samples, Split
from pipeline.downloads.archives import is_archive, unpack
from pipeline.downloads.preflight import Download
from pipeline.downloads.retries import DownloadError
from pipeline.runtime.errors import UserError

ROOT_OPTION = "ROOT=DIR (--root)"


def load_benchmark(spec: Benchmark, root: Path | None, number: int, known: Samples | None) -> Split:
    """Split `number` of `spec`, from the local copy `root` or else downloaded.

    The images of the rows `known` are not decoded again.
    """
    folders = fetch_benchmark(spec, root, number)
    if spec.classes:
        return scene15_split(spec, folders[0], number, known)
    if CATEGORIES in spec.lists:
        return benchmark_split(list_places(spec, folders), spec.name, number, known)
    listing = list_by_partition(spec, folders[0], number)
    if tree := _rebuilt_tree(spec, root):
        listing = replace(listing, notes=[tree.note])
    return benchmark_split(listing, spec.name, number, known)


def fetch_benchmark(spec: Benchmark, root: Path | None, number: int) -> list[Path]:
    """The folders of the images that `load_benchmark` reads for `spec`, `root` and `number`.

    The lists are fetched too, and first: their failure should not wait for the images.
    """
    local = _local_copy(root) if root else None
    try:
        for name in _lists(spec, local, number):
            find_list(spec, local, name)
        if local:
            return [local]
        if tree := _rebuilt_tree(spec, root):
            return [tree.fetch(number)]
        return [unpack(archive.fetch()) for archive in spec.archives]
    except DownloadError as error:
        raise error.with_advice(f"Or pass a local copy with {_list_option(root)}.") from error


def benchmark_downloads(spec: Benchmark, root: Path | None, number: int) -> list[Download]:
    """What `load_benchmark` would download for `spec`, `root` and `number`. It makes no request."""
    if root and is_archive(root):  # which lists it holds shows only once it is unpacked
        return []
    local = _local_copy(root) if root else None
    names = _lists(spec, local, number)
    if local:
        images = []
    elif (tree := _rebuilt_tree(spec, root)) is None:
        images = [each.as_download(ROOT_OPTION) for each in spec.archives if not each.is_cached()]
    elif tree.has_split(number):
        images = []
    else:
        images, names = [tree.as_download(ROOT_OPTION)], list(spec.lists)
    lists = [list_source(spec, name) for name in names if not local_list(spec, local, name)]
    option = _list_option(root)
    return images + [each.as_download(option, True) for each in lists if not each.is_cached()]


def _list_option(root: Path | None) -> str:
    return f"{ROOT_OPTION} that holds the lists too" if root else ROOT_OPTION


def _rebuilt_tree(spec: Benchmark, root: Path | None) -> RebuiltTree | None:
    """None if the images come from `root` or from archives."""
    if root or not spec.hub_copy or all(archive.is_cached() for archive in spec.archives):
        return None
    return RebuiltTree(spec, spec.hub_copy)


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
