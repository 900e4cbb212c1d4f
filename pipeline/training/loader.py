"""Batches of augmented crops for the training loop."""

import os
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from pipeline.config.schema import NetSpec, Solver, Views
from pipeline.datasets.split import Samples, Split
from pipeline.images.transforms import corners, random_view, read_resized
from pipeline.nets.base import to_rgb
from pipeline.runtime.batches import batched, load_batches
from pipeline.runtime.device import to_device, training_layout
from pipeline.training.schedule import Sampler

CURVE_ROWS = 1000  # the validation curve must stay cheap beside the training
IMAGE_CACHE_BYTES = 4 << 30  # for all of a machine's processes together


class ResizedImages:
    """The resized images of some rows, by index. A set that fits the cache is decoded only once.

    Under torchrun, each of a machine's processes has an equal part of the cache, and decodes the
    rows beyond it every time.

    Args:
        split: gives the folder that the paths start from.
        rows: one part of it.
        views: how to resize. Each image is uint8 [resize, resize, 3].
    """

    def __init__(self, split: Split, rows: Samples, views: Views) -> None:
        self._root, self._paths, self._views = split.root, rows.paths, views
        self.labels = rows.labels
        capacity = IMAGE_CACHE_BYTES // (3 * views.resize**2)
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._cached_rows = capacity // processes if len(rows.paths) <= capacity else 0
        self._kept: dict[int, np.ndarray] = {}

    def __getitem__(self, row: int) -> np.ndarray:
        resized = self._kept.get(row)
        if resized is None:
            resized = read_resized(self._root / self._paths[row], self._views, strict=False)
            if row < self._cached_rows:
                self._kept[row] = resized
        return resized


class TrainLoader:
    """Batches of RGB [n, 3, crop, crop] and labels [n]. It never reads a test row.

    Args:
        split: its training and validation rows are read.
        views: the sizes of the resized image and of the crop.
        net: gives the kind of augmentation.
        solver: gives the batch size, and whether classes are sampled equally.
        seed: decides the order of rows and the augmentation.
        device: where the batches go.
        mean_offsets: float32 [resize, resize, 3], subtracted from each resized image before it is
            cropped, as Caffe subtracts its mean image.
    """

    def __init__(
        self,
        split: Split,
        views: Views,
        net: NetSpec,
        solver: Solver,
        seed: int,
        device: torch.device,
        mean_offsets: np.ndarray | None = None,
    ) -> None:
        self.views, self._net, self._seed, self._device = views, net, seed, device
        self._batch_size, self._mean_offsets = solver.batch_size, mean_offsets
        self._sampler = Sampler(split.train.labels, seed, solver.balanced)
        val = split.val.take(np.arange(0, len(split.val), 1 + len(split.val) // CURVE_ROWS))
        self._train = ResizedImages(split, split.train, views)
        self._val = ResizedImages(split, val, views)

    def training(self, batches: Iterable[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
        """An augmented batch for each of `batches`: lists of positions in the sampler's order."""

        def load(place: tuple[int, int]) -> tuple[np.ndarray, int]:
            position, row = place
            rng = np.random.default_rng([self._seed, 1, position])
            view = random_view(self._image(self._train, row), self.views, self._net, rng)
            return np.ascontiguousarray(view), self._train.labels[row]

        places = ([(at, self._sampler.row(at)) for at in positions] for positions in batches)
        return map(self._collate, load_batches(load, places, self._device))

    def validation(self, whole: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of centre crops, or of `whole` images, of up to 1,000 validation rows."""
        rows = batched(range(len(self._val.labels)), self._batch_size)
        return self._centres(self._val, rows, whole)

    def first_positions(self, count: int) -> Iterator[list[int]]:
        """Full batches of about `count` positions from the start of the first epoch."""
        size = max(2, self._batch_size)
        return batched(range(max(1, min(count, len(self._train.labels)) // size) * size), size)

    def unaugmented(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Centre crops of about `count` training rows, in the training's own order and batches."""
        rows = (list(map(self._sampler.row, each)) for each in self.first_positions(count))
        return self._centres(self._train, rows)

    def each_once(self, count: int, whole: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Centre crops or `whole` images of every training row, or of the first `count` sampled."""
        total = len(self._train.labels)
        rows = range(total) if total <= count else map(self._sampler.row, range(count))
        return self._centres(self._train, batched(rows, self._batch_size), whole)

    def _centres(
        self, images: ResizedImages, rows: Iterable[list[int]], whole: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        def load(row: int) -> tuple[np.ndarray, int]:
            image = self._image(images, row)
            (top, left), crop = corners(self.views)[-1], self.views.crop
            view = image if whole else image[top : top + crop, left : left + crop]
            return view, images.labels[row]

        return map(self._collate, load_batches(load, rows, self._device))

    def _image(self, images: ResizedImages, row: int) -> np.ndarray:
        return images[row] if self._mean_offsets is None else images[row] - self._mean_offsets

    def _collate(self, samples: list[tuple[np.ndarray, int]]) -> tuple[Tensor, Tensor]:
        crops, labels = (torch.from_numpy(np.stack(part)) for part in zip(*samples, strict=True))
        # Convolutions follow their input's layout, whatever that of their weights.
        rgb = to_rgb(to_device(crops, self._device))
        rgb = rgb.contiguous(memory_format=training_layout(self._device))
        return rgb, to_device(labels, self._device)
