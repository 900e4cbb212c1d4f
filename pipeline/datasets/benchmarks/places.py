"""Places365, Standard and Challenge, in the layout with lists and in the one with class folders."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.benchmarks.catalogue import Benchmark, benchmark
from pipeline.datasets.benchmarks.official_lists import find_list, protocol_of
from pipeline.datasets.readers.caffe_lists import read_numbered
from pipeline.datasets.readers.listing import Entry, Listing, without_initial
from pipeline.images.walk import iter_images
from pipeline.runtime.errors import UserError, examples

CATEGORIES = "categories_places365.txt"
INDOOR_OUTDOOR = "IO_places365.txt"
SETTINGS = {1: "indoor", 2: "outdoor"}


def places_categories() -> dict[str, str]:
    """Each class, such as "church/indoor", in the official order, with "indoor" or "outdoor"."""
    file = benchmark("places365").lists[INDOOR_OUTDOOR].fetch()
    return {without_initial(name): SETTINGS[mark] for name, mark in read_numbered(file)}


def list_places(spec: Benchmark, roots: Sequence[Path]) -> Listing:
    """`roots` is a local copy, or the folders of the downloaded archives.

    The labels of the real test set are not public, so the validation set is the test part.
    """
    top = class_folder_layout(spec, roots[0])
    if top is None:
        return _from_lists(spec, roots)
    names = _class_names(spec, roots[0])
    parts = {
        "train": _walk_classes(spec, top, "train", names, spec.train_size),
        "test": _walk_classes(spec, top, "val", names, spec.test_size),
    }
    return _in_order(Listing(top, parts, spec.protocol, official=True), names)


def class_folder_layout(spec: Benchmark, root: Path) -> Path | None:
    """The folder under `root` with train/ and val/, if this copy of `spec` has class folders."""
    tops = (root / name for name in spec.class_folder_layouts)
    return next((top for top in tops if (top / "train").is_dir() and (top / "val").is_dir()), None)


def _class_names(spec: Benchmark, root: Path) -> dict[int, str]:
    entries = read_numbered(find_list(spec, root, CATEGORIES))
    return {number: without_initial(name) for name, number in entries}


def _from_lists(spec: Benchmark, roots: Sequence[Path]) -> Listing:
    top = Path(os.path.commonpath(roots))
    folders = [_first_folder(spec, roots, f) for f in (spec.image_folders, spec.test_folders)]
    files = [find_list(spec, roots[0], name) for name in (spec.train_list, spec.test_list)]
    names = _class_names(spec, roots[0])
    train, test = (
        _read_entries(file, folder.relative_to(top).as_posix(), names)
        for file, folder in zip(files, folders, strict=True)
    )
    listing = Listing(top, {"train": train, "test": test}, *protocol_of(spec, files, 1))
    return _in_order(listing, names)


def _first_folder(spec: Benchmark, roots: Sequence[Path], names: Sequence[str]) -> Path:
    for folder in (root / name for name in names for root in roots):
        if folder.is_dir():
            return folder
    raise UserError(
        f"{roots[0]} is not a copy of {spec.name}: it has no {' or '.join(names)}, and no train/ "
        "with val/. Give the folder that holds them with --root."
    )


def _read_entries(file: Path, folder: str, names: dict[int, str]) -> list[Entry]:
    try:
        return [(f"{folder}/{path.lstrip('/')}", names[n]) for path, n in read_numbered(file)]
    except KeyError as error:
        raise UserError(
            f"{file} has class {error}, which {CATEGORIES} lacks. Use the official lists."
        ) from error


def _walk_classes(
    spec: Benchmark, top: Path, part: str, names: dict[int, str], expected: int
) -> list[Entry]:
    class_of = {name.replace("/", "-"): name for name in names.values()}
    entries = [
        (f"{part}/{folder}/{file.name}", name)
        for folder, name in class_of.items()
        for file in iter_images(top / part / folder)
        if file.name != folder  # a folder that is not there
    ]
    if len(entries) != expected:
        absent = [folder for folder in class_of if not (top / part / folder).is_dir()]
        raise UserError(
            f"{top / part} has {len(entries):,} images, and {spec.name} has {expected:,}"
            f"{'; missing: ' + examples(absent) if absent else ''}. "
            "Give a complete copy with --root, or pass this folder as --dataset."
        )
    return entries


def _in_order(listing: Listing, names: dict[int, str]) -> Listing:
    """By class and file name, so that both layouts give the same rows."""
    parts = {
        part: sorted(entries, key=lambda entry: (entry[1], entry[0]))
        for part, entries in listing.parts.items()
    }
    return replace(listing, parts=parts, class_order=[names[number] for number in sorted(names)])
