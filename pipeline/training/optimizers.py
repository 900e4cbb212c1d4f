"""Caffe's SGD and Nesterov, and AdamW, over groups of parameters with their own multipliers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from pipeline.config.schema import GENERAL_RULES, Multipliers, Solver
from pipeline.runtime.errors import UserError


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


Group = dict[str, Any]


def make_optimizer(solver: Solver, groups: Iterable[Group]) -> torch.optim.Optimizer:
    """The optimizer that `solver` names, over `groups` from `parameter_groups`."""
    decayed = [g | {"weight_decay": solver.weight_decay * g["decay_mult"]} for g in groups]
    if solver.type == "AdamW":
        return torch.optim.AdamW(decayed, betas=(solver.momentum, solver.momentum2), fused=True)
    return CaffeSGD(decayed, solver.momentum, nesterov=solver.type == "Nesterov")


def parameter_groups(
    module: nn.Module,
    rules: dict[str, Multipliers] | None = None,
    is_new: Callable[[str], bool] = lambda _: False,
    own: Mapping[str, Multipliers] | None = None,
) -> list[Group]:
    """Parameters grouped by their `lr_mult` and `decay_mult`. Those with lr_mult 0 are frozen.

    Args:
        module: what is trained.
        rules: multipliers for "weight", "bias", "new", or top-level layers by name or by a
            pattern such as "fire2/*". All that match a parameter are multiplied.
        is_new: whether the starting weights had nothing for the parameter of this name.
        own: the multipliers that the net itself states, by parameter name. `rules` multiply them.
    """
    rules, known = rules or {}, set(GENERAL_RULES)
    groups = defaultdict(list)
    for name, parameter in module.named_parameters():
        layer = name.removeprefix("trunk.").split(".")[0]
        tags = {"weight" if parameter.ndim > 1 else "bias", layer}
        tags |= {rule for rule in rules if fnmatchcase(layer, rule)}
        tags |= {"new"} if is_new(name) else set()
        known |= tags
        stated = (own or {}).get(name, Multipliers())
        lr_mult, decay_mult = stated.lr_mult, stated.decay_mult
        for tag in sorted(tags & rules.keys()):
            lr_mult, decay_mult = lr_mult * rules[tag].lr_mult, decay_mult * rules[tag].decay_mult
        if parameter.requires_grad_(lr_mult > 0).requires_grad:
            groups[lr_mult, decay_mult].append(parameter)
    if unknown := rules.keys() - known:
        raise UserError(
            f"The recipe sets param.{min(unknown)}, but this net has no such layer. "
            f"Its layers and groups are: {', '.join(sorted(known))}."
        )
    if not groups:
        raise UserError("Every lr_mult is 0, so there is nothing to train.")
    return [{"params": p, "lr_mult": lr, "decay_mult": decay} for (lr, decay), p in groups.items()]
