"""How much a picture resembles the training pictures of the class that it was given."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.heads.base import Features, Head, unit_vectors
from pipeline.heads.table import FeatureTable


def embedding_inputs(inputs: Sequence[str]) -> list[str]:
    """`inputs` with features in place of logits, which keep only what tells classes apart."""
    return list(dict.fromkeys(name.replace(".logits", ".feature") for name in inputs))


class OODScore(Head):
    """The cosine between a picture and each class's mean, as [batch, classes].

    Args:
        inputs: the features that it reads.
        width: the sum of their lengths.
        classes: the number of classes.
    """

    centre: Tensor
    prototypes: Tensor

    def __init__(self, inputs: Sequence[str], width: int, classes: int) -> None:
        super().__init__(inputs)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("prototypes", torch.zeros(classes, width))

    def embed(self, features: Features) -> Tensor:
        """The views' mean of each input at unit length, side by side: [batch, width]."""
        return unit_vectors(features, self.inputs)

    def directions(self, features: Features) -> Tensor:
        """Unit vectors [batch, width] from the centre of the classes to each picture."""
        return F.normalize(self.embed(features) - self.centre, dim=1)

    def forward(self, features: Features) -> Tensor:
        """The cosines [batch, classes] for `features`."""
        return self.directions(features) @ self.prototypes.T


def fit_ood_score(inputs: Sequence[str], table: FeatureTable, classes: int) -> OODScore:
    """The score for a head that reads `inputs`, from the `classes` class means of `table`."""
    names = embedding_inputs(inputs)
    fitted = OODScore(names, sum(table.shape(name)[1] for name in names), classes)
    labels, sums = torch.from_numpy(table.labels), torch.zeros_like(fitted.prototypes)
    for rows in table.chunks():
        sums.index_add_(0, labels[rows], fitted.embed(table.read(names, rows)))
    means = sums / labels.bincount(minlength=classes).clamp(min=1)[:, None]
    fitted.centre = means.mean(0)
    fitted.prototypes = F.normalize(means - fitted.centre, dim=1)
    return fitted
