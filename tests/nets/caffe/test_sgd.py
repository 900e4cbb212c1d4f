"""Caffe's update rules, and the number of operations that they issue."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.config.schema import Solver
from pipeline.training.optimizers import make_optimizer


def optimizer_of(kind, weights):
    solver = Solver(type=kind, base_lr=1, max_iter=1, batch_size=1, momentum=0.5, weight_decay=0.25)
    return make_optimizer(solver, [{"params": weights, "decay_mult": 2}])


# By hand, from w = 4 with decay 0.5. SGD's v is 1.5, then 0.75 + 0.25 * (2 + 1.25) = 1.5625.
# Nesterov moves by 1.5 * 1.5, then by 1.5 v - 0.75 for v = 0.75 + 0.25 * (2 + 0.875).
@pytest.mark.parametrize(
    ("kind", "expected"), [("SGD", [2.5, 0.9375]), ("Nesterov", [1.75, 0.296875])]
)
def test_two_steps_with_a_falling_rate(kind, expected):
    weight, idle = torch.tensor([4.0]), torch.tensor([4.0])
    optimizer, found = optimizer_of(kind, [weight, idle]), []
    for rate, gradient in ((0.5, 1.0), (0.25, 2.0)):
        optimizer.param_groups[0]["lr"], weight.grad = rate, torch.tensor([gradient])
        optimizer.step()
        found.append(weight.item())
    assert found == expected and idle.item() == 4


def test_nesterov_at_a_fixed_rate_is_torchs():
    ours, theirs = torch.ones(5, dtype=torch.float64), torch.ones(5, dtype=torch.float64)
    optimizer = optimizer_of("Nesterov", [ours])
    optimizer.param_groups[0]["lr"] = 0.1
    peer = torch.optim.SGD([theirs], 0.1, momentum=0.5, weight_decay=0.5, nesterov=True)
    for gradient in np.random.default_rng(0).normal(size=(6, 5)):
        ours.grad, theirs.grad = torch.tensor(gradient), torch.tensor(gradient)
        optimizer.step()
        peer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.namespace == "aten"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("kind", "operations"), [("SGD", 4), ("Nesterov", 6)])
def test_a_group_takes_a_few_operations_however_many_tensors_it_has(kind, operations):
    weights = [torch.ones(2) for _ in range(30)]
    optimizer = optimizer_of(kind, weights)
    optimizer.step()  # no gradients yet
    for weight in weights:
        weight.grad = torch.ones(2)
    optimizer.step()  # makes the velocities
    with Counting() as counting:
        optimizer.step()
    assert counting.count == operations
