"""Training losses: cross-entropy, and the weighted sum of the losses that a recipe gives a net."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.registry import LOSSES, register_loss
from pipeline.config.schema import NetSpec
from pipeline.runtime.errors import UserError

Metrics = dict[str, Tensor]  # scalars. "loss" is minimised and the rest are only logged


def classifier_logits(outputs: Mapping[str, Tensor]) -> list[Tensor]:
    """The logits of each of a net's classifiers, the deepest last."""
    return [value for name, value in outputs.items() if name.startswith("logits")]


@register_loss("cross_entropy")
def cross_entropy(
    outputs: Mapping[str, Tensor],
    labels: Tensor,
    weights: Sequence[float] = (),
    smoothing: float = 0,
) -> Tensor:
    """The sum of every classifier's cross-entropy (FOSNet's Eq. 5).

    Args:
        outputs: a net's outputs; each whose name starts with "logits" is [n, classes].
        labels: int64 [n].
        weights: one for each classifier; 1 by default.
        smoothing: label smoothing.
    """
    terms = [
        F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
        for logits in classifier_logits(outputs)
    ]
    pairs = zip(weights or [1] * len(terms), terms, strict=True)
    return torch.stack([weight * term for weight, term in pairs]).sum()


def classification(logits: Tensor, labels: Tensor, smoothing: float) -> Metrics:
    """The cross-entropy loss and the accuracy of `logits` [n, classes] and `labels` [n]."""
    entropy = cross_entropy({"logits": logits}, labels, smoothing=smoothing)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": entropy, "cross_entropy": entropy, "accuracy": accuracy}


def net_metrics(
    outputs: Mapping[str, Tensor], labels: Tensor, spec: NetSpec, smoothing: float
) -> Metrics:
    """The weighted sum of the losses of the net `spec`, on its `outputs` and `labels` [n].

    Each loss is also logged by its name. The logged cross-entropy and accuracy are those of the
    last classifier.
    """
    terms = spec.loss_terms(smoothing)
    values = {name: LOSSES[name](outputs, labels, **term.options) for name, term in terms.items()}
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError(f"The loss {name} must return a scalar tensor: take its .mean().")
    total = torch.stack([terms[name].weight * value for name, value in values.items()]).sum()
    return (
        values | classification(classifier_logits(outputs)[-1], labels, smoothing) | {"loss": total}
    )


class NetObjective(nn.Module):
    """`net_metrics` of `net` on RGB [n, 3, crop, crop] and labels [n]."""

    def __init__(self, net: nn.Module, spec: NetSpec, smoothing: float) -> None:
        super().__init__()
        self.net, self.spec, self.smoothing = net, spec, smoothing

    def forward(self, rgb: Tensor, labels: Tensor) -> Metrics:
        """The losses and accuracy of `rgb` [n, 3, crop, crop] with `labels` [n]."""
        return net_metrics(self.net(rgb), labels, self.spec, self.smoothing)
