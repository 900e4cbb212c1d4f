"""Stored features of labelled rows, as heads read them. Test rows never reach a head's `fit`."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.config.schema import Recipe
from pipeline.datasets.split import Samples, Split
from pipeline.datasets.splitting import fold_numbers
from pipeline.heads.base import Features, Head, unit_vectors
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore

IN_MEMORY_BYTES = 2 << 30
CHUNK_ROWS = 512


class FeatureTable:
    """The features of some images, streamed from HDF5 unless `hold` keeps them in memory.

    Args:
        stores: each net's feature store, by the net's name.
        rows: the images, in the table's order.

    Attributes:
        labels: int64 [rows].
    """

    def __init__(self, stores: Mapping[str, FeatureStore], rows: Samples) -> None:
        self.labels = rows.labels
        self._stores = stores
        self._places = {net: store.locate(rows.hashes) for net, store in stores.items()}
        self._held: dict[str, Tensor] = {}
        self._offsets: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, name: str) -> Tensor:
        """All rows of "net.output": float32 [rows, views, dim]."""
        return self._read(name, np.arange(len(self)))

    @property
    def is_complete(self) -> bool:
        """Whether every row has its features."""
        return all((places >= 0).all() for places in self._places.values())

    def shape(self, name: str) -> tuple[int, ...]:
        """(views, dim) of "net.output"."""
        net, _, output = name.partition(".")
        shapes = self._stores[net].shapes
        if output not in shapes:
            raise UserError(f"Net {net} has no output {output}; it has {', '.join(shapes)}.")
        return shapes[output]

    def take(self, rows: np.ndarray) -> "FeatureTable":
        """The table of these `rows` alone."""
        part = copy.copy(self)
        part.labels, part._held = self.labels[rows], {}
        part._places = {net: places[rows] for net, places in self._places.items()}
        return part

    def minus(self, name: str, offset: Tensor) -> "FeatureTable":
        """The same rows, with `offset` [dim] subtracted from every vector of "net.output"."""
        shifted = self.take(np.arange(len(self)))
        shifted._offsets = self._offsets | {name: self._offsets.get(name, 0) + offset}
        return shifted

    def hold(self, names: Sequence[str]) -> None:
        """Keep the features `names` in memory, if they fit."""
        self._held = {}
        if 4 * len(self) * sum(np.prod(self.shape(name)) for name in names) <= IN_MEMORY_BYTES:
            self._held = {name: self[name] for name in names}

    def read(self, names: Sequence[str], rows: np.ndarray) -> dict[str, Tensor]:
        """float32 [len(rows), views, dim] for each of `names`."""
        return {name: self._read(name, rows) for name in names}

    def read_views(self, name: str, rows: np.ndarray, views: np.ndarray) -> Tensor:
        """float32 [len(rows), dim] of "net.output": view `views[i]` of `rows[i]`, and no other."""
        if name in self._held:
            return torch.from_numpy(self._held[name].numpy()[rows, views])
        net, _, output = name.partition(".")
        places = self._places[net][rows]
        return self._shifted(name, self._stores[net].read_views(output, places, views))

    def _read(self, name: str, rows: np.ndarray) -> Tensor:
        if name in self._held:
            return self._held[name][rows]
        net, _, output = name.partition(".")
        return self._shifted(name, self._stores[net].read(output, self._places[net][rows]))

    def _shifted(self, name: str, stored: np.ndarray) -> Tensor:
        values = torch.from_numpy(stored)
        return values - self._offsets[name] if name in self._offsets else values

    def mean(self, name: str) -> Tensor:
        """The mean of "net.output" over all rows and views: float32 [dim]."""
        sums = (self._read(name, rows).mean(1).sum(0).double() for rows in self.chunks())
        return (sum(sums, torch.zeros(())) / len(self)).float()

    def chunks(self) -> Iterator[np.ndarray]:
        """All row numbers, a few hundred at a time."""
        for start in range(0, len(self), CHUNK_ROWS):
            yield np.arange(start, min(start + CHUNK_ROWS, len(self)))

    @torch.no_grad()
    def apply(self, function: Callable[[Features], Tensor], names: Sequence[str]) -> Tensor:
        """`function` of the features `names` of every row, as [rows, ...], chunk by chunk."""
        result = torch.empty(0)
        for rows in self.chunks():
            values = function(self.read(names, rows))
            if rows[0] == 0:
                result = values.new_empty((len(self), *values.shape[1:]))
            result[rows] = values
        return result

    def unit_vectors(self, name: str) -> Tensor:
        """The views' mean of "net.output" at unit length: [rows, dim]."""
        return self.apply(lambda features: unit_vectors(features, [name]), [name])

    @torch.no_grad()
    def arrays(
        self, function: Callable[[Features], Features], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """As `apply`, for a `function` with several results by name."""
        parts = [function(self.read(names, rows)) for rows in self.chunks()]
        return {key: np.concatenate([part[key] for part in parts]) for key in (parts or [{}])[0]}


@dataclass(frozen=True)
class FitData:
    """What a head learns from.

    Attributes:
        train: the training rows.
        val: the held-out rows. If there are none, rows are held out by `folds`.
        folds: a fold number for each training row, or None.
        classes: the class names; labels are positions in it.
        seed: the run's seed.
        recipe: the run's recipe.
        picked: bool [held-out rows], true for those that a review showed by their scores.

    Example:
        >>> def mean_of_class(data: FitData, label):
        ...     return data.train["scene.feature"][data.train.labels == label].mean((0, 1))
    """

    train: FeatureTable
    val: FeatureTable
    folds: np.ndarray | None
    classes: tuple[str, ...]
    seed: int
    recipe: Recipe
    picked: np.ndarray | None = None

    @classmethod
    def of(
        cls, split: Split, stores: Mapping[str, FeatureStore], recipe: Recipe, seed: int = 0
    ) -> "FitData":
        """The training and held-out rows of `split`, each of which has a class."""
        folds = fold_numbers(split.train, recipe.folds) if recipe.folds else None
        if folds is not None:
            trained_on = [np.unique(split.train.labels[folds != fold]) for fold in np.unique(folds)]
            if min(map(len, trained_on)) < 2:  # about one image a class: nothing can be held out
                folds = None
        tables = FeatureTable(stores, split.train), FeatureTable(stores, split.val)
        data = cls(*tables, folds, split.classes, seed, recipe, split.is_picked(split.val))
        picked = split.is_picked(split.train)
        return replace(data, picked=picked[data.testable]) if data.uses_folds else data

    def widths(self, names: Sequence[str]) -> list[int]:
        """The length of each of the features `names`."""
        return [self.train.shape(name)[1] for name in names]

    @property
    def uses_folds(self) -> bool:
        """Whether the held-out rows are out-of-fold training rows."""
        return self.folds is not None and not len(self.val)

    @cached_property
    def testable(self) -> np.ndarray:
        """bool [rows]: the training rows whose class is also in another fold."""
        pairs = np.unique(np.stack([self.train.labels, np.asarray(self.folds)]), axis=1)
        return np.bincount(pairs[0])[self.train.labels] > 1

    @property
    def held_out_labels(self) -> Tensor:
        """int64 [held-out rows]."""
        labels = self.train.labels[self.testable] if self.uses_folds else self.val.labels
        return torch.from_numpy(labels)

    def held_out_scores(self, fitted: Head, refit: Callable[["FitData"], Head]) -> Tensor:
        """[held-out rows, classes], each row scored by a head that was not fitted on it.

        Args:
            fitted: the head that was fitted on all training rows.
            refit: fits the same head on the training rows of the `FitData` that it is given.
        """
        if not self.uses_folds:
            return self.val.apply(fitted, fitted.inputs)
        scores = torch.empty(len(self.train), len(self.classes))
        for fold in np.unique(np.asarray(self.folds)):
            inside, outside = np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold)
            head = refit(replace(self, train=self.train.take(inside), folds=None))
            scores[outside] = self.train.take(outside).apply(head, head.inputs)
        return scores[self.testable]
