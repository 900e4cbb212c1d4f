"""What each step of a solver gets: its images, which depend on the seed alone, and its rate."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pipeline.config.schema import Solver


@dataclass(frozen=True)
class Schedule:
    """The steps and learning rates of `solver` on a training set of `n_rows`."""

    solver: Solver
    n_rows: int

    @property
    def batch(self) -> int:
        """Rows behind one update, over all micro-batches and processes."""
        stated = self.solver.batch_size * self.solver.iter_size
        if self.solver.batches_per_epoch is None:
            return stated
        return min(stated, max(16, self.n_rows // self.solver.batches_per_epoch))

    @property
    def steps(self) -> int:
        """The number of updates."""
        if self.solver.max_iter is not None:
            return self.solver.max_iter
        fewest, most = self.solver.iter_range or (1, math.inf)
        return int(min(max(self._steps_of(self.solver.epochs or 0), fewest), most))

    def _steps_of(self, epochs: float) -> int:
        return max(1, math.ceil(epochs * self.n_rows / self.batch))

    def rate(self, step: int) -> float:
        """The learning rate at `step`. The first update is step 0, as in Caffe."""
        solver = self.solver
        linear_scaling = self.batch / (solver.reference_batch or self.batch)
        warmup = min(1, (step + 1) / max(1, solver.warmup * self.steps))
        return solver.base_lr * linear_scaling * warmup * self._decay(step)

    def _decay(self, step: int) -> float:
        solver = self.solver
        match solver.lr_policy:
            case "fixed":
                return 1
            case "poly":
                return (1 - step / self.steps) ** solver.power
            case "step":
                stepsize = solver.stepsize or self._steps_of(solver.step_epochs or 0)
                return solver.gamma ** (step // stepsize)
            case "multistep":
                return solver.gamma ** sum(step >= value for value in solver.stepvalue)
            case "exp":
                return solver.gamma**step
            case "inv":
                return (1 + solver.gamma * step) ** -solver.power
            case "cosine":
                return (1 + math.cos(math.pi * step / self.steps)) / 2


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
