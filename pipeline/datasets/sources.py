"""Every form of --dataset, as a Split."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.assembly import benchmark_split, user_split
from pipeline.datasets.benchmarks.catalogue import BENCHMARKS, benchmark
from pipeline.datasets.benchmarks.fetching import (
    benchmark_downloads,
    fetch_benchmark,
    load_benchmark,
)
from pipeline.datasets.grouping import with_groups
from pipeline.datasets.readers import hub
from pipeline.datasets.readers.caffe_lists import list_caffe_folder, list_files
from pipeline.datasets.readers.folders import list_folder, part_folders, unwrap
from pipeline.datasets.readers.listing import Listing
from pipeline.datasets.readers.manifest import has_split_column, list_manifest
from pipeline.datasets.readers.tables import TABLE_SUFFIXES
from pipeline.datasets.sample import list_sample
from pipeline.datasets.split import NO_SAMPLES, Samples, Split
from pipeline.downloads.archives import SUFFIXES, is_archive, unpack
from pipeline.downloads.preflight import Download, check_downloads
from pipeline.runtime.errors import UserError

SAMPLE = "sample"
HUB = "hf:"
RANDOM_SPLITS = 10  # the splits on offer for a user's data that has none of its own


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UserError(
            f"Cannot read {error.filename}: permission denied. Ask its owner for access."
        ) from error


@_explaining_refusals()
def load_split(
    dataset: str, root: Path | None = None, number: int = 1, known: Samples | None = None
) -> Split:
    """A dataset's split, with its near-duplicates grouped.

    It downloads what the cache lacks; after that it works offline and reads changed files only.

    Args:
        dataset: any form of --dataset.
        root: a local copy of a benchmark.
        number: which of its splits, from 1.
        known: the rows of an earlier split. Their images are not checked again, and their groups
            replace the search for near-duplicates; NO_SAMPLES only skips that search.
    """
    check_downloads(planned_downloads(dataset, root, number))
    _check_number(dataset, number)
    if dataset in BENCHMARKS:
        split = load_benchmark(benchmark(dataset), _absolute(root) if root else None, number, known)
        return with_groups(split, known)
    if dataset == SAMPLE:
        return with_groups(benchmark_split(list_sample(), SAMPLE, number, known), known)
    return user_split(_list_own(dataset), dataset_name(dataset), number, known)


@_explaining_refusals()
def list_test_images(dataset: str, root: Path | None = None, number: int = 1) -> Listing:
    """A listing whose only part is "test": that of `dataset`, or all of it if it has none.

    Nothing is trained, so one class is enough. `root` and `number` are as for `load_split`.
    """
    if root is not None or number != 1 or dataset in (*BENCHMARKS, SAMPLE):
        if dataset not in BENCHMARKS and number != 1:
            raise UserError(f"--split is for a benchmark. Leave it out for {dataset}.")
        split = load_split(dataset, root, number, NO_SAMPLES)
        names = [split.classes[label] for label in split.test.labels]
        entries = list(zip(split.test.paths, names, strict=True))
        return Listing(split.root, {"test": entries}, f"the test part, {split.protocol}")
    check_downloads(planned_downloads(dataset, None))
    listing = _list_own(dataset)
    if held_out := listing.parts.get("test") or listing.parts.get("val"):
        return replace(listing, parts={"test": held_out}, protocol="its test part")
    everything = [entry for entries in listing.parts.values() for entry in entries]
    return replace(listing, parts={"test": everything}, protocol="every labelled picture")


def dataset_name(dataset: str) -> str:
    """A short name for `dataset`, fit for a run's name."""
    if not is_local(dataset):
        return dataset.removeprefix(HUB).replace("/", "-")
    path = _absolute(dataset)
    suffixes = () if path.is_dir() else (*SUFFIXES, *TABLE_SUFFIXES)
    suffix = next((suffix for suffix in suffixes if path.name.lower().endswith(suffix)), "")
    return path.name[: len(path.name) - len(suffix)] or "dataset"


def is_local(dataset: str) -> bool:
    """Whether `dataset` stands for a path. A built-in name wins; `./sample` is the folder."""
    return dataset not in (*BENCHMARKS, SAMPLE) and not dataset.startswith(HUB)


@_explaining_refusals()
def split_count(dataset: str) -> int:
    """How many splits `dataset` has."""
    if dataset in BENCHMARKS:
        return benchmark(dataset).splits
    if not is_local(dataset):
        return 1
    source = _local_source(dataset)
    if source.is_file():
        return 1 if has_split_column(source) else RANDOM_SPLITS
    return 1 if list_files(source) or part_folders(source) else RANDOM_SPLITS


@_explaining_refusals()
def planned_downloads(dataset: str, root: Path | None, number: int = 1) -> list[Download]:
    """What `load_split(dataset, root, number)` would download, found without the network."""
    if root is not None and dataset not in BENCHMARKS:
        raise UserError(f"--root is for a local copy of a benchmark. Leave it out for {dataset}.")
    if is_local(dataset):
        _existing(dataset)
        return []
    _check_number(dataset, number)
    if dataset in BENCHMARKS:
        return benchmark_downloads(benchmark(dataset), _absolute(root) if root else None, number)
    return hub.hub_downloads(dataset.removeprefix(HUB)) if dataset.startswith(HUB) else []


@_explaining_refusals()
def fetch_dataset(dataset: str, root: Path | None, number: int) -> None:
    """Make the `planned_downloads` of `dataset`, `root` and `number`, which the caller checked."""
    if dataset in BENCHMARKS:
        fetch_benchmark(benchmark(dataset), _absolute(root) if root else None, number)
    elif dataset.startswith(HUB):
        hub.fetch_hub(dataset.removeprefix(HUB))


def training_size(dataset: str) -> int | None:
    """The number of training images of `dataset`, if it is a benchmark."""
    return benchmark(dataset).train_size if dataset in BENCHMARKS else None


def _check_number(dataset: str, number: int) -> None:
    count = split_count(dataset)
    if not 1 <= number <= count:
        choice = "It has one: use --split 1" if count == 1 else f"Choose from 1 to {count}"
        raise UserError(f"{dataset} has no split {number}. {choice}.")


def _absolute(path: str | Path) -> Path:
    """Without following links, whose names are the ones that the user knows."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _existing(dataset: str) -> Path:
    path = _absolute(dataset)
    if not dataset or not os.path.exists(path):  # noqa: PTH110
        raise UserError(
            f"There is no dataset {dataset!r}. Give a folder, a CSV file, an archive, "
            f"hf:OWNER/NAME or one of: {', '.join((*BENCHMARKS, SAMPLE))}."
        )
    return path


def _local_source(dataset: str) -> Path:
    """A folder or a table."""
    path = _existing(dataset)
    if is_archive(path):
        return unwrap(unpack(path))
    if not path.is_dir() and path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(
            f"{path} is not a folder, a .csv file or an archive. "
            "Save a table as CSV; for Caffe's lists, give their folder."
        )
    return path


def _list_own(dataset: str) -> Listing:
    if dataset.startswith(HUB):
        return hub.list_hub(dataset.removeprefix(HUB))
    source = _local_source(dataset)
    if source.is_file():
        return list_manifest(source)
    return list_caffe_folder(source) if list_files(source) else list_folder(source)
