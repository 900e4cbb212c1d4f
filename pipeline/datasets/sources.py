"""Every form of --dataset, as a Split."""

import os
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.assembly import benchmark_split, user_split
from pipeline.datasets.benchmarks.catalogue import BENCHMARKS, benchmark
from pipeline.datasets.benchmarks.fetching import BenchmarkSource
from pipeline.datasets.duplicates import with_groups
from pipeline.datasets.readers import hub
from pipeline.datasets.readers.folders import list_folder, unwrap
from pipeline.datasets.readers.listing import UNDIVIDED, Listing
from pipeline.datasets.readers.lists import list_caffe_folder
from pipeline.datasets.readers.manifest import list_manifest
from pipeline.datasets.readers.tables import TABLE_SUFFIXES
from pipeline.datasets.split import NO_SAMPLES, Samples, Split
from pipeline.downloads.archives import SUFFIXES, extract, is_archive, unpack
from pipeline.downloads.base import Download, check_downloads
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once

SAMPLE, HUB = "sample", "hf:"
BUILT_IN = (*BENCHMARKS, SAMPLE)
RANDOM_SPLITS = 10  # the splits on offer for a user's data that has none of its own


def load_split(
    dataset: str,
    root: Path | None = None,
    number: int = 1,
    known: Samples | None = None,
    for_tagger: bool = False,
) -> Split:
    """A dataset's split, with its near-duplicates grouped.

    It downloads what the cache lacks; after that it works offline and reads changed files only.

    Args:
        dataset: any form of --dataset.
        root: a local copy of a benchmark.
        number: which of its splits, from 1.
        known: the rows of an earlier split. Their images are not checked again, and their groups
            replace the search for near-duplicates; NO_SAMPLES only skips that search.
        for_tagger: keep the tags and the rows of no class, and accept a single class.
    """
    check_downloads(planned_downloads(dataset, root, number))
    if dataset in BENCHMARKS:
        return with_groups(_benchmark_source(dataset, root, number).load(known), known)
    if dataset == SAMPLE:
        return with_groups(benchmark_split(_list_sample(), SAMPLE, number, known), known)
    listing = _list_own(dataset).labelled(for_tagger)
    _check_number(dataset, number, RANDOM_SPLITS if UNDIVIDED in listing.parts else 1)
    return user_split(listing, dataset_name(dataset), number, known, 1 if for_tagger else 2)


def list_test_images(dataset: str, root: Path | None = None, number: int = 1) -> Listing:
    """A listing whose only part is "test": that of `dataset`, or all of it if it has none.

    Nothing is trained, so one class is enough. `root` and `number` are as for `load_split`.
    """
    if dataset in BUILT_IN:
        split = load_split(dataset, root, number, NO_SAMPLES)
        names = [split.classes[label] for label in split.test.labels]
        entries = list(zip(split.test.paths, names, strict=True))
        return Listing(split.root, {"test": entries}, f"the test part, {split.protocol}")
    if number != 1:
        raise UserError(f"--split is for a benchmark. Leave it out for {dataset}.")
    check_downloads(planned_downloads(dataset, root))
    listing = _list_own(dataset)
    if held_out := listing.parts.get("test") or listing.parts.get("val"):
        return replace(listing, parts={"test": held_out}, protocol="its test part")
    return replace(listing, parts={"test": listing.entries}, protocol="every labelled image")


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
    return dataset not in BUILT_IN and not dataset.startswith(HUB)


def split_count(dataset: str) -> int:
    """How many splits `dataset` has."""
    if dataset in BENCHMARKS:
        return benchmark(dataset).splits
    return RANDOM_SPLITS if is_local(dataset) and UNDIVIDED in _list_own(dataset).parts else 1


def planned_downloads(dataset: str, root: Path | None, number: int = 1) -> list[Download]:
    """What `load_split(dataset, root, number)` would download, found without the network."""
    if root is not None and dataset not in BENCHMARKS:
        raise UserError(f"--root is for a local copy of a benchmark. Leave it out for {dataset}.")
    if is_local(dataset):
        _existing(dataset)
        return []
    _check_number(dataset, number, split_count(dataset))
    if dataset in BENCHMARKS:
        return _benchmark_source(dataset, root, number).downloads()
    return hub.hub_downloads(dataset.removeprefix(HUB)) if dataset.startswith(HUB) else []


def fetch_dataset(dataset: str, root: Path | None, number: int) -> None:
    """Make the `planned_downloads` of `dataset`, `root` and `number`, which the caller checked."""
    if dataset in BENCHMARKS:
        _benchmark_source(dataset, root, number).fetch()
    elif dataset.startswith(HUB):
        hub.list_hub(dataset.removeprefix(HUB))


def training_size(dataset: str) -> int | None:
    """The number of training images of `dataset`, if it is a benchmark."""
    return benchmark(dataset).train_size if dataset in BENCHMARKS else None


def _benchmark_source(dataset: str, root: Path | None, number: int) -> BenchmarkSource:
    return BenchmarkSource(benchmark(dataset), _absolute(root) if root else None, number)


def _check_number(dataset: str, number: int, count: int) -> None:
    if not 1 <= number <= count:
        choice = "It has one: use --split 1" if count == 1 else f"Choose from 1 to {count}"
        raise UserError(f"{dataset} has no split {number}. {choice}.")


def _absolute(path: str | Path) -> Path:
    """`path` made absolute. Links are not followed, as the user knows them by their own names."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _existing(dataset: str) -> Path:
    if not dataset or not os.path.exists(path := _absolute(dataset)):  # noqa: PTH110
        raise UserError(
            f"There is no dataset {dataset!r}. Give a folder, a CSV file, an archive, "
            f"hf:OWNER/NAME or one of: {', '.join(BUILT_IN)}."
        )
    return path


def _list_sample() -> Listing:
    """The built-in sample, which is unpacked on first use. Stored runs name its folder."""
    archive = Path(__file__).with_name("sample.tar.xz")
    root = build_once(locations.cache() / "sample-1", lambda scratch: extract(archive, scratch))
    classes = "beach", "city", "desert", "forest", "mountain", "room"
    parts = {
        part: [(f"{part}/{name}/{name}_{n:02}.jpg", name) for name in classes for n in range(count)]
        for part, count in (("train", 24), ("test", 12))
    }
    return Listing(root, parts, "drawn scenes, 24 a class for training and 12 for testing")


def _list_own(dataset: str) -> Listing:
    if dataset.startswith(HUB):
        return hub.list_hub(dataset.removeprefix(HUB))
    if is_archive(path := _existing(dataset)):
        path = unwrap(unpack(path))
    if path.is_dir():
        return list_caffe_folder(path) or list_folder(path)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(
            f"{path} is not a folder, a .csv file or an archive. "
            "Save a table as CSV; for Caffe's lists, give their folder."
        )
    return list_manifest(path)
