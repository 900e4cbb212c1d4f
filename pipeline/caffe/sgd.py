"""Caffe's SGD solver."""

from typing import Any

import torch


class CaffeSGD(torch.optim.Optimizer):
    """v = momentum * v + lr * (gradient + decay * w), then w -= v.

    torch's SGD keeps the rate outside v, so the two differ as soon as the rate changes.

    Args:
        groups: parameter groups, each with its `weight_decay`. The caller sets each one's `lr`.
        momentum: the factor on the previous update.
    """

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient. `closure` is unused."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if weight not in self.state:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                gradient = weight.grad.add_(weight, alpha=group["weight_decay"])
                velocity = self.state[weight]["velocity"].mul_(group["momentum"])
                weight.sub_(velocity.add_(gradient, alpha=group["lr"]))
