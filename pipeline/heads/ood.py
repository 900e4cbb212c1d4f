"""Out-of-distribution scores: whether an image is of any of the classes."""

from collections.abc import Mapping, Sequence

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


class Rejector(Head):
    """The log odds [batch] that an image is of one of the classes, and not of none.

    It is linear in the image's unit vector, and in the margin by which the best class name beats
    a general vocabulary. It reads the SigLIP feature `name`, and `state` holds its buffers.
    """

    texts: Tensor  # [classes, dim], the zero-shot classifier of the class names
    entries: Tensor  # [entries, dim], that of the vocabulary
    penalties: Tensor  # [entries], taken off their logits; infinity leaves an entry out
    shares: Tensor  # [k], the weights of the k best entries, best first
    slope: Tensor  # [], the weight of the margin
    weight: Tensor  # [dim]
    bias: Tensor  # []

    def __init__(self, name: str, state: Mapping[str, Tensor]) -> None:
        super().__init__([name])
        for key, value in state.items():
            self.register_buffer(key, value)

    def margins(self, x: Tensor) -> Tensor:
        """[batch], in logits, from unit vectors `x` [batch, dim]."""
        best = (x @ self.entries.T - self.penalties).topk(len(self.shares)).values
        return (x @ self.texts.T).amax(1) - best @ self.shares

    def log_odds(self, x: Tensor, margins: Tensor) -> Tensor:
        """[batch], from unit vectors `x` [batch, dim] and their `margins`."""
        return self.slope * margins + x @ self.weight + self.bias

    def forward(self, features: Features) -> Tensor:
        """The log odds [batch] for `features`."""
        x = unit_vectors(features, self.inputs)
        return self.log_odds(x, self.margins(x))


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
