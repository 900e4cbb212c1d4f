"""Caffe's SGD and Nesterov solvers."""

from typing import Any

import torch


class CaffeSGD(torch.optim.Optimizer):
    """v = momentum * v + lr * (gradient + decay * w), then w -= v.

    torch's SGD keeps the rate outside v, so the two differ as soon as the rate changes.

    Args:
        groups: parameter groups, each with its `weight_decay`. The caller sets each one's `lr`.
        momentum: the factor on the previous update.
        nesterov: w -= (1 + momentum) * v - momentum * (the previous v), as Caffe's NesterovSolver.
    """

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, nesterov: bool = False
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "nesterov": nesterov})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient. `closure` is unused."""
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(group, weights)

    def _update(self, group: dict[str, Any], weights: list[torch.Tensor]) -> None:
        # One operation for all of a group's tensors: a GPU's time would go into launching kernels.
        for weight in weights:
            if weight not in self.state:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        gradients: list[Any] = [weight.grad for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_add_(gradients, weights, alpha=group["weight_decay"])
        torch._foreach_mul_(velocities, group["momentum"])
        updates = torch._foreach_neg(velocities) if group["nesterov"] else velocities
        torch._foreach_add_(velocities, gradients, alpha=group["lr"])
        if group["nesterov"]:
            torch._foreach_add_(updates, velocities, alpha=1 + group["momentum"])
        torch._foreach_sub_(weights, updates)
