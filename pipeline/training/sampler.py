"""Which row comes when: a pure function of the seed, whatever the processes or interruptions."""

from functools import lru_cache

import numpy as np


class Sampler:
    """An endless sequence of rows, one epoch after another.

    Args:
        labels: [rows].
        seed: decides the order.
        balanced: sample every class equally often, and not every row.
    """

    def __init__(self, labels: np.ndarray, seed: int, balanced: bool = False) -> None:
        self._labels, self._seed, self._balanced = labels, seed, balanced
        self._epoch = lru_cache(maxsize=2)(self._shuffle_epoch)

    def row(self, position: int) -> int:
        """The row at `position` in the sequence."""
        epoch, index = divmod(position, len(self._labels))
        return int(self._epoch(epoch)[index])

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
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


def micro_batches(step: int, batch: int, max_size: int, rank: int, world: int) -> list[list[int]]:
    """One process's share of an update, as lists of positions in the sampler's sequence.

    Args:
        step: the update's number, from 0.
        batch: the rows of one update, over all processes.
        max_size: the most rows in one list.
        rank, world: this process's number, and the number of processes.
    """
    share = np.array_split(np.arange(step * batch, (step + 1) * batch), world)[rank]
    return [part.tolist() for part in np.array_split(share, -(-len(share) // max_size))]
