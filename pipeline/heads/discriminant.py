"""Linear discriminant analysis that works from one example a class upwards."""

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
    """The sum of a linear discriminant of each input. It has a closed form, so folds are cheap.

    Args:
        settings: names the inputs.
        widths: the length of each input.
        n_classes: the number of classes.
    """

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
    """Gaussian classes with one covariance, as log likelihood ratios against the average class.

    The scores are scaled so that a class with many examples gets about 1/2 on its own rows and
    -1/2 on the others. With fewer examples they lie nearer to 0, and with none they are 0.

    Args:
        x: [rows, dim].
        labels: int64 [rows].
        n_classes: the number of classes.

    Returns:
        The weights [classes, dim] and the biases [classes].
    """
    counts = labels.bincount(minlength=n_classes)
    means, centre = class_means(x, labels, n_classes)
    means -= centre
    # The share of a mean's squared length that is signal. The rest counts as scatter, so that
    # there is a covariance to estimate even from one example a class.
    reliability = counts / (counts + VARIANCE_RATIO)
    residuals = x - centre - (reliability[:, None] * means)[labels]
    ridge = SHRINKAGE * residuals.square().sum(1).mean().item()
    directions = _solve_scatter(residuals, max(ridge, 1e-12), means)
    # Each mean is shrunk by its reliability. These are squared Mahalanobis lengths.
    observed = (directions * means).sum(1).clamp(min=1e-12)
    spread = (reliability * observed)[counts > 0].mean()
    # The length of a mean of few examples is mostly noise, so it is drawn to the expected one.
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
