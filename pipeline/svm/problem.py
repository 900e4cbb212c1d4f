"""The binary problems of one fit: a class against the rest, for each class present."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Problem:
    x: np.ndarray  # float32 [rows, dim]
    labels: np.ndarray  # [rows]
    train: np.ndarray  # bool [rows]; the other rows cost nothing, so folds share one matrix
    cost: float
    bias: float
    balanced: bool

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    @property
    def dim(self) -> int:
        return self.x.shape[1]

    @property
    def bias_column(self) -> float:
        """No bias is the same as a column of zeros, so weights always have dim + 1 entries."""
        return max(float(self.bias), 0.0)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.labels[self.train])

    @cached_property
    def classes(self) -> np.ndarray:
        return np.flatnonzero(self.class_sizes)

    @cached_property
    def stiffness(self) -> float:
        """2C |x|^2: how far one row's curvature outweighs the regulariser's."""
        squared_norm = np.vecdot(self.x, self.x).mean(dtype=np.float64) + self.bias_column**2
        return float(2 * self.cost * squared_norm)

    def positive_weight(self, label: int) -> float:
        if not self.balanced:
            return 1.0
        return float(self.class_sizes[self.classes].mean() / self.class_sizes[label])

    def signs(self, label: int) -> np.ndarray:
        """y [rows]"""
        return np.where(self.labels == label, 1.0, -1.0)

    def row_costs(self, label: int) -> np.ndarray:
        """C [rows]"""
        weights = np.where(self.labels == label, self.positive_weight(label), 1.0)
        return self.cost * weights * self.train

    def biased_rows(self, indices: np.ndarray) -> np.ndarray:
        """float64 [indices, dim + 1]"""
        rows = np.full((len(indices), self.dim + 1), self.bias_column)
        rows[:, :-1] = self.x[indices]
        return rows
