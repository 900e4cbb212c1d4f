"""The built-in sample: a small set of scenes that the code draws, so that nothing is downloaded."""

from pathlib import Path

from pipeline.datasets.readers.listing import Listing
from pipeline.datasets.sample.scenes import SCENES, draw_scene
from pipeline.runtime import locations
from pipeline.store.cache import build_once

VERSION = 1  # raise it when the drawing changes, so that cached copies are not used
PER_CLASS = {"train": 24, "test": 12}
ENTRIES = {
    part: [(f"{part}/{name}/{name}_{n:02}.jpg", name) for name in SCENES for n in range(count)]
    for part, count in PER_CLASS.items()
}


def list_sample() -> Listing:
    """The sample's images, which are drawn into the cache on first use."""
    root = build_once(locations.cache() / f"sample-{VERSION}", _draw_all)
    protocol = "drawn scenes, {train} a class for training and {test} for testing"
    return Listing(root, ENTRIES, protocol.format(**PER_CLASS))


def _draw_all(root: Path) -> None:
    for entries in ENTRIES.values():
        for path, name in entries:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            draw_scene(name, seed=path).save(root / path, quality=90)
