"""`pipeline finetune`: fix the split, and make every net of the recipe ready."""

import shutil
from contextlib import nullcontext

from pipeline.datasets.split import Split
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.planning import plan_run
from pipeline.experiments.record import Request
from pipeline.experiments.run import Run
from pipeline.experiments.training import finetune_jointly, finetune_net
from pipeline.experiments.workspace import net_lock, recipe_of, run_lock
from pipeline.nets.factory import save_net, weights_id
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import read_info
from pipeline.store.atomic import write_bytes
from pipeline.training.distributed import SINGLE_PROCESS, DistContext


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
        dist.run_on_main(lambda: plan_run(run, request, recipe, force, extracts))
        run.reload()
        split = stored_split(run)
        jointly = recipe.joint_nets
        for name in recipe.nets:
            if name not in jointly:
                with net_lock(run, name, dist):
                    _make_ready(run, name, split, force, dist)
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


def _make_ready(run: Run, name: str, split: Split, force: bool, dist: DistContext) -> None:
    finished = dist.run_on_main(lambda: _are_finished(run, [name], force))
    if not finished and (dist.is_main or run.recipe.is_tuned(name)):
        net, info = finetune_net(run, name, split, dist)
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
