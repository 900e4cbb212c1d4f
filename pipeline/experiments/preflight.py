"""Checks before the first training step of what would otherwise fail after the last."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.config.schema import Recipe
from pipeline.datasets.duplicates import count_trained_on
from pipeline.datasets.sources import fetch_dataset, planned_downloads
from pipeline.datasets.split import Split
from pipeline.downloads.base import Download, check_downloads
from pipeline.encoding.engine import try_views
from pipeline.experiments.run import Run
from pipeline.nets.base import Net
from pipeline.nets.checkpoints import own_info
from pipeline.nets.factory import load_pretrained
from pipeline.nets.weights import find_weights, is_published, weights_downloads, weights_source
from pipeline.runtime.console import log
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.space import Space, require_space, shortage

# A snapshot holds the weights and their momentum, and the old one stays until the new is whole.
COPIES_WHILE_TRAINING = 4
FEATURE_BYTES = 4
# Benchmarks hold a few identical files in both parts, which is no reason to refuse weights.
TOLERATED_SHARE = 0.03
Data = tuple[str, Path | None, int]  # a dataset, its root and its split


@dataclass(frozen=True)
class NetSize:
    """A net's `weights` in bytes, its stored outputs' `widths`, and the `flops` of one pass."""

    weights: int
    widths: dict[str, int]
    flops: int = 0


def downloads_of(recipes: Iterable[Recipe], datasets: Iterable[Data]) -> list[Download]:
    """What the cache lacks of `datasets` and `recipes`. Missing local weights are refused."""
    nets = [each for recipe in recipes for each in recipe.nets.items()]
    for name, spec in nets:
        if not is_published(weights_source(spec)):
            find_weights(spec, name)
    downloads = [each for data in datasets for each in planned_downloads(*data)]
    return downloads + [each for name, spec in nets for each in weights_downloads(spec, name)]


def fetch_sources(recipes: Collection[Recipe], datasets: Collection[Data]) -> None:
    """Check every download that `recipes` and `datasets` need, then make them."""
    check_downloads(downloads_of(recipes, datasets))
    for recipe in recipes:  # weights are small, and their failure should not wait for the images
        for name, spec in recipe.nets.items():
            find_weights(spec, name)
    for data in datasets:
        if planned_downloads(*data):
            fetch_dataset(*data)


def starting_net(
    recipe: Recipe, name: str, classes: Sequence[str], seed: int = 0, downloads: bool = True
) -> Net:
    """The net `name` of `recipe` for `classes`, with its new layers drawn from `seed`.

    Without `downloads`, random weights stand in for those that are not cached yet.
    """
    spec = recipe.nets[name]
    weights = find_weights(spec, name) if downloads or not weights_downloads(spec, name) else None
    with seeded(seed):
        return load_pretrained(spec, weights, recipe.views.crop, classes)


def try_net(recipe: Recipe, name: str, net: Net, count_flops: bool = False) -> NetSize:
    """Check `net`, which `recipe` calls `name`, against the views and heads."""
    with seeded(0):
        outputs = try_views(net.eval(), recipe.views)
    widths = {output: value.shape[1] for output, value in outputs.items() if value.ndim == 2}
    for wanted in (each for head in recipe.heads.values() for each in head.inputs):
        owner, _, output = wanted.partition(".")
        if owner == name and output not in widths:
            raise UserError(f"Net {name} has no output {output}; it has {', '.join(widths)}.")
    flops = 0
    if count_flops:
        from torch.utils.flop_counter import FlopCounterMode  # it imports triton

        with FlopCounterMode(display=False) as counter:
            try_views(net.requires_grad_(False), recipe.views)
        flops = counter.get_total_flops()
    return NetSize(sum(tensor.nbytes for tensor in net.state_dict().values()), widths, flops)


class WorkspaceNeeds:
    """The disk space that the nets and features of some runs will take in the folder `workspace`.

    What their folders hold already counts as done, so the estimate errs on the low side.
    """

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._nets: Counter[Path] = Counter()  # bytes by folder
        self._features: Counter[Path] = Counter()
        self._snapshots = 0  # nets are trained one after another
        self._frozen_images: dict[str, np.ndarray] = {}

    def add(self, run: Run, recipe: Recipe, name: str, size: NetSize, split: Split) -> None:
        """Add the bytes of the net `name` of `recipe`, and of its features of all of `split`."""
        images, is_new = np.unique(split.all_rows.hashes), True
        if recipe.is_tuned(name):
            folder = run.folder
            self._snapshots = max(self._snapshots, (COPIES_WHILE_TRAINING - 1) * size.weights)
        else:  # runs share a frozen net, and the features of the images that they have in common
            folder, key = self._workspace / "frozen", f"{recipe.nets[name]!r} {recipe.views!r}"
            counted = self._frozen_images.get(key, images[:0])
            self._frozen_images[key] = np.union1d(counted, images)
            images, is_new = np.setdiff1d(images, counted), not len(counted)
        self._nets[folder] += size.weights if is_new else 0
        values = len(images) * recipe.views.count * sum(size.widths.values())
        self._features[folder] += values * FEATURE_BYTES

    def check(self, extracts: bool) -> None:
        """Refuse a disk that is too small. Features only get a warning, unless `extracts`."""
        everything = self._remaining(self._nets + self._features)
        if extracts:
            require_space("the nets and their features", everything)
            return
        require_space("the nets and their snapshots", self._remaining(self._nets))
        if message := shortage("the nets and their features", everything):
            log(f"The nets fit, but `extract-features` would not. {message}")

    def _remaining(self, sizes: Counter[Path]) -> list[Space]:
        total = sum(max(0, size - _bytes_in(folder)) for folder, size in sizes.items())
        return [Space(self._workspace, total + self._snapshots, "PIPELINE_WORKSPACE")]


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another run's scratch file
            total += file.stat().st_size if file.is_file() else 0
    return total


def check_leakage(weights: Path, split: Split, by_folds: bool) -> None:
    """Refuse `weights` that were trained on images which `split` holds out.

    With `by_folds`, cross-validation holds out each training image in turn, so those count too.
    """
    info = own_info(weights) or {}
    tolerated = TOLERATED_SHARE * len(info.get("witnesses", []))
    held_out = [
        (split.test, "test images", "take weights from the same split, or from other data"),
        (split.val, "validation images", "add --set validation=0, or take other weights"),
    ]
    if by_folds and not split.val:
        held_out.append((split.train, "cross-validation folds", "take weights from other data"))
    for rows, role, way_out in held_out:
        if tolerated and count_trained_on(info, np.unique(rows.hashes)) > tolerated:
            raise UserError(f"{weights} was trained on this run's {role}: {way_out}.")
