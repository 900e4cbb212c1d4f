"""The one training loop: for nets, for fusion heads, and for both together."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pipeline.config.schema import DType
from pipeline.runtime.console import log, progress
from pipeline.runtime.device import CPU, autocast, seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.distributed import SINGLE_PROCESS, DistContext
from pipeline.training.losses import Metrics
from pipeline.training.optimizers import Group, make_optimizer
from pipeline.training.schedule import Schedule, micro_batches

LOG_POINTS, VALIDATIONS = 100, 5
Batch = tuple[Any, ...]  # the objective's arguments


@dataclass
class Training:
    """What `train` needs.

    Args:
        name: for progress and messages.
        objective: maps a batch to its `Metrics`. It is on `device` already.
        groups: its parameters, from `parameter_groups`.
        schedule: the solver, with its number of steps and its learning rates.
        load: gives a batch for each list of positions in the sampler's sequence.
        seed: decides dropout's masks.
        device, dtype: where, and in which number format, the objective runs.
        dist: the processes that share each batch.
        checkpoints: where to save the state, and to resume from.
        monitor: `monitor.watching` with its paths and name, to write the curves as they happen.
        validation: gives the batches of the validation curve.
        has_idle_parameters: whether some parameters get no gradient.
    """

    name: str
    objective: nn.Module
    groups: list[Group]
    schedule: Schedule
    load: Callable[[Iterable[list[int]]], Iterator[Batch]]
    seed: int
    device: torch.device = CPU
    dtype: DType = "float32"
    dist: DistContext = SINGLE_PROCESS
    checkpoints: Checkpoints | None = None
    monitor: Callable[[list[Info], range, bool], AbstractContextManager] | None = None
    validation: Callable[[], Iterator[Batch]] | None = None
    has_idle_parameters: bool = False


def train(job: Training) -> list[Info]:
    """Train `job.objective` in place, and return the learning curve: up to 100 points."""
    schedule, steps = job.schedule, job.schedule.steps
    optimizer = make_optimizer(schedule.solver, job.groups)
    scaler = torch.amp.GradScaler(job.device.type, enabled=job.dtype == "float16")
    state: Info = {"step": 0, "history": [], "sums": {}, "scaler": scaler.state_dict()}
    if job.checkpoints and (restored := job.checkpoints.restore(job.objective, optimizer)):
        state = restored
        scaler.load_state_dict(state["scaler"])
        log(f"Resuming {job.name} at step {state['step']} of {steps}.")
    model, remaining = _parallel_model(job), range(state["step"], steps)
    batches = job.load(positions for step in remaining for positions in _micro_batches(job, step))
    watching: AbstractContextManager = nullcontext(lambda _: None)
    if job.monitor and job.dist.is_main:
        watching = job.monitor(state["history"], remaining, job.validation is not None)

    with (
        watching as report,
        progress(f"Training {job.name}", steps, "step", initial=state["step"]) as bar,
    ):
        for step in remaining:
            metrics = _accumulate(job, model, scaler, step, batches)
            _require_finite(job, step, metrics["loss"])
            _update(job, optimizer, scaler, step)
            _log(job, state, step, metrics)
            report(step + 1)
            bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
            bar.update()
            if job.checkpoints and job.dist.is_main and job.checkpoints.due:
                state |= {"step": step + 1, "scaler": scaler.state_dict()}
                job.checkpoints.save(job.objective, optimizer, state)
    _require_finite(job, steps - 1, sum(p.sum().item() for p in job.objective.parameters()))
    job.objective.zero_grad()
    job.objective.eval()
    return state["history"]


def _parallel_model(job: Training) -> nn.Module:
    job.objective.train()
    normalises = any(isinstance(module, nn.BatchNorm1d) for module in job.objective.modules())
    share = job.schedule.batch // job.dist.size
    if not share or (normalises and min(map(len, _micro_batches(job, 0))) < 2):
        raise UserError(
            f"A batch of {job.schedule.batch} over {job.dist.size} process(es) leaves too few "
            "images in a micro-batch: raise the solver's batch_size."
        )
    if job.dist.size == 1:
        return job.objective
    return DistributedDataParallel(job.objective, find_unused_parameters=job.has_idle_parameters)


def _micro_batches(job: Training, step: int) -> list[list[int]]:
    max_size = job.schedule.solver.batch_size
    return micro_batches(step, job.schedule.batch, max_size, job.dist.rank, job.dist.size)


def _accumulate(
    job: Training, model: Any, scaler: torch.amp.GradScaler, step: int, batches: Iterator[Batch]
) -> dict[str, float]:
    """Leave the whole batch's mean gradient in the parameters, and return its mean metrics."""
    job.objective.zero_grad()
    own_batches, sums = _micro_batches(job, step), []
    for positions in own_batches:
        # Dropout depends on the position alone, so a resumed or shared run draws the same masks.
        seed = int(np.random.SeedSequence([job.seed, positions[0]]).generate_state(1)[0])
        share = len(positions) / job.schedule.batch
        skips_sync = job.dist.size > 1 and positions is not own_batches[-1]
        with seeded(seed, job.device), model.no_sync() if skips_sync else nullcontext():
            with autocast(job.device, job.dtype):
                metrics: Metrics = model(*next(batches))
            scaler.scale(metrics["loss"] * share * job.dist.size).backward()  # DDP takes the mean
        sums.append(torch.stack(list(metrics.values())).detach() * share)
    return dict(zip(metrics, job.dist.all_reduce(torch.stack(sums).sum(0)).tolist(), strict=True))


def _update(
    job: Training, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, step: int
) -> None:
    solver = job.schedule.solver
    for group in optimizer.param_groups:
        group["lr"] = job.schedule.rate(step) * group["lr_mult"]
    if solver.clip_gradients:
        scaler.unscale_(optimizer)
        # Caffe clips the sum over iter_size batches, and the gradients here are their mean.
        nn.utils.clip_grad_norm_(
            job.objective.parameters(), solver.clip_gradients / solver.iter_size
        )
    scaler.step(optimizer)
    scaler.update()


def _require_finite(job: Training, step: int, value: float) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"Training {job.name} diverged at step {step + 1}: the loss or a weight is not finite. "
            "Lower the solver's base_lr."
        )


def _log(job: Training, state: Info, step: int, metrics: dict[str, float]) -> None:
    def ends_one_of(parts: int) -> bool:
        return (step + 1) * parts // job.schedule.steps > step * parts // job.schedule.steps

    sums, history = state["sums"], state["history"]
    sums |= {name: sums.get(name, 0) + value for name, value in metrics.items()}
    if ends_one_of(LOG_POINTS):
        count = step + 1 - (history[-1]["step"] if history else 0)
        point = {"step": step + 1, "rate": job.schedule.rate(step)}
        point |= {name: sums.pop(name) / count for name in metrics}
        if job.validation and job.dist.is_main and ends_one_of(VALIDATIONS):
            point |= validate(job)
            job.objective.train()
        history.append(point)


def validate(job: Training) -> dict[str, float]:
    """The mean metrics of `job.objective` on its validation images. It is left in eval mode."""
    assert job.validation
    job.objective.eval()
    with torch.no_grad(), autocast(job.device, job.dtype):
        results = [(len(batch[-1]), job.objective(*batch)) for batch in job.validation()]
    rows = sum(size for size, _ in results)
    return {
        f"val_{name}": sum(size * metrics[name].item() for size, metrics in results) / rows
        for name in results[0][1]
    }


@torch.no_grad()
def update_bn(net: nn.Module, batches: Iterable[Batch], dtype: DType) -> None:
    """Recompute the statistics of the batch norms that `net` trains, and leave it in eval mode.

    Args:
        net: the net.
        batches: RGB [n, 3, crop, crop], and labels.
        dtype: the number format to run it in.
    """
    learning = [module for module in net.train().modules() if module.training]
    norms = [module for module in learning if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
    net.eval()
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    for rgb, _ in batches if norms else ():
        with autocast(rgb.device, dtype):
            net(rgb)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
