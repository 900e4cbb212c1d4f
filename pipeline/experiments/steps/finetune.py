"""`pipeline finetune`: fix the split, and make every net of the recipe ready."""

import copy
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from operator import itemgetter

from torch import nn

from pipeline.config.schema import NetSpec, Solver
from pipeline.datasets.duplicates import train_hashes
from pipeline.datasets.split import Split
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.planning import plan_run
from pipeline.experiments.preflight import starting_net
from pipeline.experiments.record import Request
from pipeline.experiments.run import Run
from pipeline.experiments.steps.extract import extract_missing
from pipeline.experiments.steps.fit import starting_head
from pipeline.experiments.workspace import net_lock, recipe_of, run_lock
from pipeline.heads.trained import TrainedHead
from pipeline.methods.fosnet import JointObjective
from pipeline.nets.base import Net
from pipeline.nets.factory import load_net, save_net, weights_id
from pipeline.runtime.console import log
from pipeline.runtime.device import best_device, channels_last, seeded, using_device
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_info, save_tensors
from pipeline.store.atomic import write_bytes
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.distributed import SINGLE_PROCESS, DistContext
from pipeline.training.linear_probe import PROBE_ROWS, LinearProbes
from pipeline.training.loader import TrainLoader
from pipeline.training.loop import Training, train, update_bn, validate
from pipeline.training.losses import NetObjective
from pipeline.training.monitor import watching
from pipeline.training.optimizers import Group, parameter_groups
from pipeline.training.schedule import Schedule


def finetune(
    run: Run,
    request: Request,
    force: bool = False,
    dist: DistContext = SINGLE_PROCESS,
    extracts: bool = False,
) -> None:
    """Fine-tune the nets that have a solver, and store the frozen ones.

    Args:
        run: where the results go.
        request: the dataset, recipe and other options of the command.
        force: replace a finished fine-tune.
        dist: the processes that share the work.
        extracts: whether the command goes on to the features, which must then fit the disk too.
    """
    earlier = run if run.record_path.exists() and not force else None
    recipe = dist.run_on_main(lambda: recipe_of(request, earlier))
    with run_lock(run, dist), run.undone_if_refused() if dist.is_main else nullcontext():
        loaded: dict[str, Net] = {}  # only the main process has them
        dist.run_on_main(lambda: loaded.update(plan_run(run, request, recipe, force, extracts)))
        run.reload()
        split = stored_split(run)
        jointly = recipe.joint_nets
        for name in recipe.nets:
            if name not in jointly:
                with net_lock(run, name, dist):
                    _make_ready(run, name, split, force, dist, loaded.pop(name, None))
        if jointly and not dist.run_on_main(lambda: _are_finished(run, jointly, force)):
            finetune_jointly(run, split, dist)
        dist.run_on_main(lambda: _finish(run))
        run.reload()


def restore_frozen_net(run: Run, name: str) -> None:
    """Write the file of the frozen net `name` again, from the weights that `run` began with."""
    with net_lock(run, name, SINGLE_PROCESS):
        net, _ = finetune_net(run, name, stored_split(run), SINGLE_PROCESS)
        if run.record.nets[name].id not in ("", weights_id(net)):
            raise UserError(
                f"{run.net_path(name)} is damaged, and its weights have changed since: remove it, "
                f"and run: {run.command('finetune')}"
            )
        save_net(run.net_path(name), net, {"key": run.record.nets[name].key})


def _make_ready(
    run: Run, name: str, split: Split, force: bool, dist: DistContext, loaded: Net | None
) -> None:
    finished = dist.run_on_main(lambda: _are_finished(run, [name], force))
    if not finished and (dist.is_main or run.recipe.is_tuned(name)):
        net, info = finetune_net(run, name, split, dist) if loaded is None else (loaded, {})
        if dist.is_main:
            save_net(run.net_path(name), net, info | {"key": run.record.nets[name].key})


def _are_finished(run: Run, nets: list[str], force: bool) -> bool:
    """Return True if `nets` are up to date, after copying them from another run if possible."""
    tuned, names = run.recipe.is_tuned(nets[0]), " and ".join(nets)
    if all(run.net_state(net) == "done" for net in nets):
        if tuned:
            log(f"Net {names} is already fine-tuned.")
        return True
    if force or not tuned or not (cached := run.find_cached_run(nets)):
        return False
    log(f"Net {names}: taking the same fine-tune from run {cached.name}.")
    head = [run.joint_head_path] if nets == run.recipe.joint_nets else []
    for path in (*head, *map(run.net_path, nets)):
        write_bytes(path, (cached / path.relative_to(run.folder)).read_bytes())
    return True


def _finish(run: Run) -> None:
    nets = {
        name: record.model_copy(
            update={"id": read_info(run.net_path(name), "net", verified=True)["id"]}
        )
        for name, record in run.record.nets.items()
    }
    run.update(nets=nets, ready=True)
    shutil.rmtree(run.unfinished_folder, ignore_errors=True)


# Training: each net alone, or both with a head, end to end


def finetune_net(run: Run, name: str, split: Split, dist: DistContext) -> tuple[Net, Info]:
    """The net after its own solver, if it has one, and what to store beside it."""
    seed = run.record.request.seed if run.recipe.is_tuned(name) else 0
    spec, net = run.recipe.nets[name], starting_net(run.recipe, name, split.classes, seed)
    if spec.solver is None:
        return net.eval(), {}
    objective = NetObjective(net, spec, spec.solver.label_smoothing)
    groups = parameter_groups(net, spec.param, net.is_new, net.multipliers())
    history = _train_on_images(run, name, objective, groups, spec.solver, split, dist)
    return net, _training_info(run, split) | {"history": history}


def _training_info(run: Run, split: Split) -> Info:
    seen = train_hashes(split.train)
    return {"classes": split.classes, "precision": run.record.precision, "witnesses": seen}


def _train_on_images(
    run: Run,
    net: str,
    objective: nn.Module,
    groups: list[Group],
    solver: Solver,
    split: Split,
    dist: DistContext,
) -> list[Info]:
    """Train with the augmentation of `net`, from the run's snapshot if there is one."""
    jointly = isinstance(objective, JointObjective)
    name, spec = "end-to-end" if jointly else net, run.recipe.nets[net]
    seed, dtype = run.record.request.seed, run.record.precision
    schedule, device = Schedule(solver, len(split.train)), best_device()
    log(f"Training {name}: {schedule.steps} steps of {schedule.batch} on {device}, {dtype}.")
    views, offsets = run.recipe.views, None
    if not jointly and isinstance(objective.net, Net):
        offsets = objective.net.mean_offsets(views.resize)
    mean_offsets = None if offsets is None else offsets.numpy()
    loader = TrainLoader(split, views, spec, solver, seed, device, mean_offsets)
    job = Training(
        name,
        channels_last(objective, device),
        groups,
        schedule,
        loader.training,
        seed,
        device=device,
        dtype=dtype,
        dist=dist,
        checkpoints=Checkpoints(run.unfinished_folder, name, run.record.nets[net].key),
        monitor=partial(watching, run.curves_folder, run.progress_path, name),
        validation=loader.validation if len(split.val) else None,
        has_idle_parameters=jointly,
    )
    with using_device(device):
        history = _train_jointly(job) if jointly else _finetune(job, spec, loader)
    objective.cpu()
    return history


def _finetune(job: Training, spec: NetSpec, loader: TrainLoader) -> list[Info]:
    """Train one net, with linear probes if `spec` asks for them. Returns the learning curve."""
    net = job.objective.net
    assert isinstance(net, Net)
    gamma = spec.loss_terms(0)["scl"].weight if spec.kind == "places" else 0
    probes = LinearProbes(net, loader, gamma, job.dtype)
    with ExitStack() as checks:
        if has_probes := spec.linear_probe and bool(probes.layers):
            log(f"Fitting the new classifiers of {job.name} on its frozen layers.")
            if job.validation:  # also when resuming, as the end is compared with it
                probes.fit_for_inference()
                checks.enter_context(_undone_if_worse(job, probes.validate))
            with seeded(job.seed, job.device):
                probes.fit_for_training()
        history = train(job)
        if spec.settle_rows:
            update_bn(net, loader.unaugmented(spec.settle_rows), job.dtype)
        if has_probes and job.dist.is_main and job.schedule.n_rows <= PROBE_ROWS:
            probes.fit_for_inference()
    return history


def _train_jointly(job: Training) -> list[Info]:
    scores = itemgetter("val_accuracy", "val_loss")
    with _undone_if_worse(job, lambda: scores(validate(job))):
        return train(job)


@contextmanager
def _undone_if_worse(job: Training, score: Callable[[], tuple[float, float]]) -> Iterator[None]:
    """Restore the weights if the block worsens both `score`'s validation accuracy and its loss."""
    if not (job.validation and job.dist.is_main):
        yield
        return
    (accuracy, loss), start = score(), copy.deepcopy(job.objective.state_dict())
    yield
    tuned_accuracy, tuned_loss = score()
    log(f"Validation top-1: {accuracy:.1%} frozen, {tuned_accuracy:.1%} fine-tuned.")
    if tuned_accuracy < accuracy and tuned_loss > loss:
        log(f"So {job.name} keeps its starting weights. A lower base_lr may do better.")
        job.objective.load_state_dict(start)


def finetune_jointly(run: Run, split: Split, dist: DistContext) -> None:
    """Train the scene net, then the default head on frozen features, then all of it together."""
    recipe = run.recipe
    spec, solver = recipe.heads[recipe.candidates[0]], recipe.joint_solver
    assert solver is not None
    folders = {name: run.unfinished_folder / run.record.nets[name].key for name in spec.nets}
    nets, infos = {}, {}
    for name, folder in folders.items():
        path = folder / "net.safetensors"
        if not dist.run_on_main(path.exists):
            net, info = finetune_net(run, name, split, dist)
            if dist.is_main:
                save_net(path, net, info)
            dist.wait()
        nets[name], infos[name] = load_net(path), read_info(path, "net")
        extract_missing(run, name, path, folder, split, split.train, dist)

    head = starting_head(run, spec, folders, split, dist)
    assert isinstance(head, TrainedHead)
    objective = JointObjective(nets, head, recipe.nets, solver.label_smoothing)
    groups = parameter_groups(head)
    for name, net in nets.items():
        groups += parameter_groups(net, recipe.nets[name].param, own=net.multipliers())
    history = _train_on_images(run, spec.nets[-1], objective, groups, solver, split, dist)

    if dist.is_main:
        save_tensors(run.joint_head_path, "head", head.state_dict(), {"history": history})
        for name, net in nets.items():
            info = infos[name] | _training_info(run, split) | {"key": run.record.nets[name].key}
            save_net(run.net_path(name), net, info)
    dist.wait()
