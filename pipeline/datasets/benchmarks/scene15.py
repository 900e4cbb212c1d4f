"""Scene15, which has no lists: its classes are found by their folders and its splits are drawn."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.assembly import benchmark_split
from pipeline.datasets.benchmarks.catalogue import Benchmark
from pipeline.datasets.readers.listing import Entry, Listing
from pipeline.datasets.split import Samples, Split
from pipeline.datasets.splitting import draw_per_class
from pipeline.images.walk import iter_images
from pipeline.runtime.errors import UserError, examples


def scene15_split(spec: Benchmark, root: Path, number: int, known: Samples | None) -> Split:
    """Random split `number` of the copy of `spec` under `root`.

    A copy's own train/ and test/ are merged: they are no part of the protocol. The images of the
    rows `known` are not decoded again.
    """
    entries = _find_images(spec, root)
    _check_counts(spec, root, entries)
    listing = Listing(root, {"train": entries}, spec.protocol.format(number=number), official=True)
    whole = benchmark_split(listing, spec.name, number, known)
    train, test = draw_per_class(whole.train, spec.train_size // len(spec.classes), number)
    return replace(whole, train=train, test=test)


def _find_images(spec: Benchmark, root: Path) -> list[Entry]:
    class_of = {
        _plain(folder): name
        for name, known in spec.classes.items()
        for folder in (name, *known["folders"])
    }
    found = ((file, class_of.get(_plain(file.parent.name))) for file in iter_images(root))
    return [(file.relative_to(root).as_posix(), name) for file, name in found if name]


def _plain(folder: str) -> str:
    return re.sub(r"[\W_]", "", folder).lower()


def _check_counts(spec: Benchmark, root: Path, entries: list[Entry]) -> None:
    counts = Counter(name for _, name in entries)
    wrong = [
        f"{name} has {counts[name]} images instead of {known['images']}"
        for name, known in spec.classes.items()
        if counts[name] != known["images"]
    ]
    if wrong:
        raise UserError(
            f"{root} is not a complete {spec.name}: {examples(wrong)}. "
            "Give a complete copy with --root, or pass this folder as --dataset."
        )
