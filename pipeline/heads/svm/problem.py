"""The binary problems of one fit: a class against the rest, for each class present."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Problem:
    """The data and settings of one fit.

    Args:
        x: float32 [rows, dim].
        labels: int64 [rows].
        train: bool [rows]. The other rows have no cost, so that folds can share one matrix.
        cost: C.
        bias: the value of the constant feature; negative for no intercept.
        balanced: whether `positive_weight` evens out the class sizes.
    """

    x: np.ndarray
    labels: np.ndarray
    train: np.ndarray
    cost: float
    bias: float
    balanced: bool

    @property
    def rows(self) -> int:
        """The number of rows, including those that are held out."""
        return self.x.shape[0]

    @property
    def dim(self) -> int:
        """The number of features, without the bias."""
        return self.x.shape[1]

    @property
    def bias_column(self) -> float:
        """No bias is the same as a column of zeros, so weights always have dim + 1 entries."""
        return max(float(self.bias), 0.0)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        """The number of training rows of each label."""
        return np.bincount(self.labels[self.train])

    @cached_property
    def classes(self) -> np.ndarray:
        """The labels that have training rows."""
        return np.flatnonzero(self.class_sizes)

    @cached_property
    def stiffness(self) -> float:
        """2C |x|^2: how far one row's curvature outweighs the regulariser's."""
        squared_norm = np.vecdot(self.x, self.x).mean(dtype=np.float64) + self.bias_column**2
        return float(2 * self.cost * squared_norm)

    def positive_weight(self, label: int) -> float:
        """The factor on the cost of the rows of `label`, in that class's own SVM."""
        if not self.balanced:
            return 1.0
        return float(self.class_sizes[self.classes].mean() / self.class_sizes[label])

    def signs(self, label: int) -> np.ndarray:
        """y [rows]: 1 for the rows of `label`, and -1 for the others."""
        return np.where(self.labels == label, 1.0, -1.0)

    def row_costs(self, label: int) -> np.ndarray:
        """C [rows] in the SVM of `label`."""
        weights = np.where(self.labels == label, self.positive_weight(label), 1.0)
        return self.cost * weights * self.train

    def biased_rows(self, indices: np.ndarray) -> np.ndarray:
        """The rows `indices` with the bias column: float64 [len(indices), dim + 1]."""
        rows = np.full((len(indices), self.dim + 1), self.bias_column)
        rows[:, :-1] = self.x[indices]
        return rows
