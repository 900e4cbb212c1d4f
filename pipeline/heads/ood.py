"""Out-of-distribution scores: whether an image is of any of the classes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.heads.base import Features, Head, unit_vectors
from pipeline.heads.table import FitData


def embedding_inputs(inputs: Sequence[str]) -> list[str]:
    """`inputs` with features in place of logits, which keep only what tells classes apart."""
    return list(dict.fromkeys(name.replace(".logits", ".feature") for name in inputs))


class OODScore(Head):
    """The cosine [batch, classes] between an image's `inputs` [width] and each class's mean."""

    centre: Tensor
    prototypes: Tensor

    def __init__(self, inputs: Sequence[str], width: int, classes: int) -> None:
        super().__init__(inputs)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("prototypes", torch.zeros(classes, width))

    def directions(self, features: Features) -> Tensor:
        """Unit vectors [batch, width] from the centre of the classes to each image."""
        return F.normalize(unit_vectors(features, self.inputs) - self.centre, dim=1)

    def forward(self, features: Features) -> Tensor:
        """The cosines [batch, classes] for `features`."""
        return self.directions(features) @ self.prototypes.T


def fit_ood_score(inputs: Sequence[str], data: FitData) -> OODScore:
    """The score for a head that reads `inputs`, from the class means of `data.train`."""
    names, table, classes = embedding_inputs(inputs), data.train, len(data.classes)
    fitted = OODScore(names, sum(data.widths(names)), classes)
    labels, sums = torch.from_numpy(table.labels), torch.zeros_like(fitted.prototypes)
    for rows in table.chunks():
        sums.index_add_(0, labels[rows], unit_vectors(table.read(names, rows), names))
    means = sums / labels.bincount(minlength=classes).clamp(min=1)[:, None]
    fitted.centre = means.mean(0)
    fitted.prototypes = F.normalize(means - fitted.centre, dim=1)
    return fitted
