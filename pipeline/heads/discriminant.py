"""Linear discriminant analysis that works from one example a class upwards.

Class c has n_c examples, whose mean less the mean m of all classes' means is m_c. Then

    r_c = n_c / (n_c + VARIANCE_RATIO)            the share of m_c that is signal
    e_i = x_i - m - r_c m_c                       so one example a class still leaves scatter
    S   = I + sum_i e_i e_i' / (SHRINKAGE mean|e_i|^2)
    q_c = m_c' S^-1 m_c,  q = mean_c r_c q_c      squared Mahalanobis lengths
    l_c = (r_c^2 q_c)^r_c (r_c q)^(1 - r_c)       a noisy length, drawn to the expected one
    score_c(x) = (r_c m_c' S^-1 (x - m) - l_c / 2) / q

A class with many examples scores about 1/2 on its own rows and -1/2 on the others. With fewer
examples its scores lie nearer to 0, and with none they are 0.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.config.schema import HeadSettings
from pipeline.heads.base import Features, Head, unit_vectors
from pipeline.heads.table import FitData

# An example's variance around its class's mean, over the variance among the classes' means.
VARIANCE_RATIO = 3.0
# The covariance is shrunk towards a sphere, which counts as this many rows for each dimension.
SHRINKAGE = 1.5


class DiscriminantHead(Head):
    """The sum of a linear discriminant of each input. Its closed form makes folds cheap."""

    def __init__(self, settings: HeadSettings, widths: Sequence[int], n_classes: int) -> None:
        super().__init__(settings.inputs)
        self.widths = list(widths)
        self.linear = nn.Linear(sum(widths), n_classes)

    def vectors(self, features: Features) -> Tensor:
        """The views' mean of each input at unit length, side by side: [batch, sum of widths]."""
        return unit_vectors(features, self.inputs)

    def forward(self, features: Features) -> Tensor:
        """Class scores [batch, classes] from [batch, views, dim] tensors by name."""
        return self.linear(self.vectors(features))

    def fit(self, data: FitData) -> None:
        """Learn from `data.train`."""
        blocks = data.train.apply(self.vectors, self.inputs).split(self.widths, dim=1)
        labels, n_classes = torch.from_numpy(data.train.labels), len(data.classes)
        weights, biases = zip(*(discriminant(x, labels, n_classes) for x in blocks), strict=True)
        self.linear.load_state_dict({"weight": torch.cat(weights, 1), "bias": sum(biases)})


def class_means(x: Tensor, labels: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean [classes, dim] of the rows `x`, and the mean [dim] of those means.

    A class that is not among `labels` gets the latter.
    """
    counts = labels.bincount(minlength=n_classes)
    means = x.new_zeros(n_classes, x.shape[1]).index_add_(0, labels, x) / counts[:, None]
    centre = means[counts > 0].mean(0)
    means[counts == 0] = centre
    return means, centre


def discriminant(x: Tensor, labels: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
    """The weights [classes, dim] and biases [classes] of score_c, from `x` [rows, dim]."""
    counts = labels.bincount(minlength=n_classes)
    means, centre = class_means(x, labels, n_classes)
    means -= centre
    reliability = counts / (counts + VARIANCE_RATIO)  # r
    residuals = x - centre - (reliability[:, None] * means)[labels]
    ridge = SHRINKAGE * residuals.square().sum(1).mean().item()
    directions = _solve_scatter(residuals, max(ridge, 1e-12), means)
    observed = (directions * means).sum(1).clamp(min=1e-12)  # q_c
    spread = (reliability * observed)[counts > 0].mean()  # q
    own, expected = reliability**2 * observed, reliability * spread
    lengths = own**reliability * expected ** (1 - reliability)
    weight = directions * (reliability / spread)[:, None]
    return weight, -lengths / (2 * spread) - weight @ centre


def _solve_scatter(rows: Tensor, ridge: float, targets: Tensor) -> Tensor:
    """`targets` times the inverse of (rows.T @ rows / ridge + I), by the smaller Gram matrix."""
    few_rows = len(rows) < rows.shape[1]
    gram = (rows @ rows.T if few_rows else rows.T @ rows) / ridge
    factor = torch.linalg.cholesky(gram + torch.eye(len(gram)))
    if few_rows:  # Woodbury's identity
        return targets - torch.cholesky_solve(rows @ targets.T, factor).T @ rows / ridge
    return torch.cholesky_solve(targets.T, factor).T
