"""Which row comes when: a pure function of the seed, whatever the processes or interruptions."""

from functools import lru_cache

import numpy as np


class Sampler:
    """An endless sequence of rows, one epoch after another."""

    def __init__(self, labels: np.ndarray, seed: int, balanced: bool = False) -> None:
        self._labels, self._seed, self._balanced = labels, seed, balanced
        self._epoch = lru_cache(maxsize=2)(self._draw_epoch)

    def row(self, position: int) -> int:
        epoch, index = divmod(position, len(self._labels))
        return int(self._epoch(epoch)[index])

    def _draw_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, epoch])
        shuffled = rng.permutation(len(self._labels))
        if not self._balanced:
            return shuffled
        # Class-aware sampling: the classes take turns, and each cycles through its own rows.
        by_class = shuffled[np.argsort(self._labels[shuffled], kind="stable")]
        members = np.split(by_class, np.flatnonzero(np.diff(self._labels[by_class])) + 1)
        rounds = -(-len(shuffled) // len(members))
        turns = np.stack([np.resize(rows, rounds) for rows in members], axis=1)
        return rng.permuted(turns, axis=1).ravel()[: len(shuffled)]


def micro_batches(step: int, batch: int, at_once: int, rank: int, world: int) -> list[list[int]]:
    """One process's share of an update's positions, in passes of at most `at_once`."""
    share = np.array_split(np.arange(step * batch, (step + 1) * batch), world)[rank]
    return [part.tolist() for part in np.array_split(share, -(-len(share) // at_once))]
