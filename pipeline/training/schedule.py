"""A solver's durations as steps, and its learning rate at each."""

import math
from dataclasses import dataclass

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
