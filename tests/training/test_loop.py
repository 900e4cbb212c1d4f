"""Schedules, the update rule, and the order of rows."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Multipliers, Solver
from pipeline.runtime.errors import UserError
from pipeline.training.loop import Training, train
from pipeline.training.optimizers import parameter_groups
from pipeline.training.schedule import Sampler, Schedule, micro_batches

seeded = settings(derandomize=True, max_examples=30, deadline=None, database=None)


@pytest.mark.parametrize(
    ("policy", "rates"),
    [
        ({"lr_policy": "fixed"}, [1, 1, 1, 1]),
        ({"lr_policy": "poly", "power": 2}, [1, 9 / 16, 1 / 4, 1 / 16]),
        ({"lr_policy": "step", "gamma": 0.1, "stepsize": 2}, [1, 1, 0.1, 0.1]),
        ({"lr_policy": "multistep", "gamma": 0.1, "stepvalue": [1, 3]}, [1, 0.1, 0.1, 0.01]),
        ({"lr_policy": "exp", "gamma": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"lr_policy": "inv", "gamma": 1, "power": 1}, [1, 1 / 2, 1 / 3, 1 / 4]),
        ({"warmup": 0.5}, [0.5, 1, 1, 1]),
        # cos² of 0°, 22.5°, 45° and 67.5°
        ({"lr_policy": "cosine"}, [1, 0.8535534, 0.5, 0.1464466]),
        ({"lr_policy": "cosine", "warmup": 0.75}, [1 / 3, 2 / 3 * 0.8535534, 0.5, 0.1464466]),
    ],
)
def test_rates(policy, rates):
    schedule = Schedule(Solver(base_lr=1, max_iter=4, batch_size=2, **policy), 10)
    assert [schedule.rate(step) for step in range(4)] == pytest.approx(rates)


def test_the_cosine_schedule_is_torchs_over_the_steps_that_the_epochs_make():
    schedule = Schedule(Solver(base_lr=0.3, lr_policy="cosine", epochs=5, batch_size=4), 40)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=50)
    for step in range(50):
        assert schedule.rate(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_pretraining_follows_the_paper():
    schedule = Schedule(load_recipe("placesnet").nets["scene"].solver, 256_000)
    assert (schedule.batch, schedule.steps) == (256, 130_000)
    assert [schedule.rate(s) for s in (29_999, 30_000, 120_000)] == pytest.approx(
        [0.15, 0.015, 1.5e-5]
    )
    doubled = load_recipe("placesnet", sets=["solver.iter_size=16"]).nets["scene"].solver
    assert Schedule(doubled, 256_000).rate(0) == pytest.approx(0.3)


class Quadratic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1).double()

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


@seeded
@given(st.integers(0, 99), st.floats(0, 0.95), st.integers(1, 3), st.sampled_from([None, 0.5]))
def test_sgd_follows_caffes_arithmetic(seed, momentum, iter_size, clip):
    solver = Solver(
        base_lr=0.05,
        lr_policy="poly",
        power=0.5,
        max_iter=5,
        batch_size=2,
        iter_size=iter_size,
        momentum=momentum,
        weight_decay=0.1,
        clip_gradients=clip,
    )
    torch.manual_seed(seed)
    net, rows = Quadratic(), torch.randn(30, 2).double()
    w, velocity = np.array([*net.layer.weight[0].tolist(), net.layer.bias.item()]), 0
    x = np.c_[rows.numpy(), np.ones(30)].reshape(-1, 2, 3)
    for t in range(5):
        summed = sum(b.T @ (b @ w) for b in x[t * iter_size : (t + 1) * iter_size])
        summed *= min(1, (clip or np.inf) / np.linalg.norm(summed))
        gradient = summed / iter_size + 0.1 * np.array([1, 1, 0]) * w
        velocity = momentum * velocity + 0.05 * (1 - t / 5) ** 0.5 * np.array([1, 1, 2]) * gradient
        w = w - velocity
    groups = parameter_groups(net, {"bias": Multipliers(lr_mult=2, decay_mult=0)})
    train(
        Training("net", net, groups, Schedule(solver, 30), lambda ps: ((rows[p],) for p in ps), 0)
    )
    assert [*net.layer.weight[0].tolist(), net.layer.bias.item()] == pytest.approx(w, abs=1e-5)


class Noisy(Quadratic):
    """Notes a random number in each micro-batch, as dropout would draw its mask."""

    def __init__(self):
        super().__init__()
        self.numbers = []

    def forward(self, x):
        self.numbers.append(torch.rand(()).item())
        return super().forward(x)


def test_random_numbers_follow_the_seed_and_the_position_and_not_the_callers_generator():
    def numbers(seed, callers_seed):
        net, rows = Noisy(), torch.ones(8, 2).double()
        schedule = Schedule(Solver(base_lr=0.01, max_iter=2, batch_size=2, iter_size=2), 8)
        before = torch.manual_seed(callers_seed).get_state()
        load = lambda batches: ((rows[positions],) for positions in batches)  # noqa: E731
        train(Training("net", net, parameter_groups(net), schedule, load, seed))
        assert torch.get_rng_state().equal(before)
        return net.numbers

    assert numbers(0, callers_seed=1) == numbers(0, callers_seed=2)
    assert len({*numbers(0, 1), *numbers(1, 1)}) == 8


def test_a_multiplier_for_no_layer_is_an_error():
    with pytest.raises(UserError, match=r"param\.layer9"):
        parameter_groups(Quadratic(), {"layer9": Multipliers()})


@seeded
@given(st.integers(1, 8), st.integers(16, 70), st.integers(1, 20))
def test_processes_share_a_batch_with_nothing_doubled_or_lost(world, batch, max_size):
    parts = [
        part for rank in range(world) for part in micro_batches(3, batch, max_size, rank, world)
    ]
    assert [position for part in parts for position in part] == list(range(3 * batch, 4 * batch))
    assert max(map(len, parts)) <= max_size


def test_an_epoch_holds_each_row_once_and_a_balanced_one_each_class_equally():
    labels = np.repeat([0, 1, 2], [48, 9, 3])
    rows = [Sampler(labels, 0).row(position) for position in range(120)]
    assert sorted(rows[:60]) == sorted(rows[60:]) == list(range(60)) and rows[:60] != rows[60:]
    balanced = [Sampler(labels, 0, balanced=True).row(position) for position in range(60)]
    assert np.bincount(labels[balanced]).tolist() == [20, 20, 20]
    assert len(set(balanced)) == 20 + 9 + 3
