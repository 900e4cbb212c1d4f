"""Locks on what runs share, and on a run that several processes work on as one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from pipeline.experiments.run import Run
from pipeline.store.atomic import sweep
from pipeline.store.locks import wait_lock
from pipeline.training.distributed import DistContext


def run_lock(run: Run, dist: DistContext) -> AbstractContextManager:
    """The lock on `run`, which the main process of `dist` holds for all."""
    return run.locked() if dist.is_main else nullcontext()


@contextmanager
def net_lock(run: Run, net: str, dist: DistContext) -> Iterator[None]:
    """A frozen net's folder serves every run. One that waits finds the work done for it."""
    if not dist.is_main or run.recipe.is_tuned(net):
        yield
        return
    folder = run.net_folder(net)
    folder.mkdir(parents=True, exist_ok=True)
    with wait_lock(folder / ".lock", f"using {folder.name}"):
        sweep(folder)
        yield
