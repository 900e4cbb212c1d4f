"""The runs of a workspace: the current one, the one that a request names, and their locks."""

import errno
import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config.schema import NetSpec, Recipe, is_prototxt
from pipeline.experiments.record import Request
from pipeline.experiments.run import Run
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import header, read_json, save_json
from pipeline.store.atomic import sweep

if TYPE_CHECKING:
    from pipeline.training.distributed import DistContext

PRETRAINING_RECIPES = ("placesnet", "placesnet-short")


class Workspace:
    """The runs in `folder`: by default ./features, or PIPELINE_WORKSPACE."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or locations.workspace()
        self._pointer = self.folder / "current.json"

    def run(self, name: str) -> Run:
        """The run `name`, which need not exist."""
        return Run(self.folder, name)

    def run_of(self, request: Request) -> Run:
        """The run that `request` names, which need not exist."""
        from pipeline.datasets.sources import dataset_name  # `status` saves the import

        return self.run(request.run_name(dataset_name(request.dataset)))

    def runs(self) -> list[Run]:
        """Every run, by name."""
        return [self.run(path.parent.name) for path in sorted(self.folder.glob("runs/*/run.json"))]

    @contextmanager
    def claiming(self, run: Run) -> Iterator[None]:
        """Lock `run` for the block. If that raises a UserError, remove the empty folders made."""
        new = [path for path in (run.folder, run.folder.parent, self.folder) if not path.exists()]
        with run.locked():
            try:
                yield
            except UserError:
                with suppress(OSError):  # each goes only if it is empty
                    if new and not run.record_path.exists():
                        run.lock_path.unlink(missing_ok=True)
                    for folder in filter(Path.exists, new):
                        folder.rmdir()
                raise

    @contextmanager
    def making(self, run: Run, command: str) -> Iterator[None]:
        """Make `run` the current one, marked as unfinished until the block ends.

        Otherwise later steps would use the run before it after a crash. If a UserError leaves `run`
        unchanged, that run is current again. `command` resumes `run`, whose lock the caller holds.
        """
        before, record = self.current(), _content(run.record_path)
        self._point_to(run.name, command)
        try:
            yield
        except UserError:
            if self.current() == (run.name, command) and _content(run.record_path) == record:
                self._point_to(*before)
            raise
        if self.current()[0] == run.name:  # a run that was begun meanwhile stays the current one
            self._point_to(run.name, None)

    def _point_to(self, name: str | None, unfinished: str | None) -> None:
        if name is None:
            self._pointer.unlink()
            return
        pointer = {"run": name, "unfinished": unfinished}
        try:
            save_json(self._pointer, "current", pointer)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and self._pointer.exists():
                self._pointer.write_text(json.dumps(header("current") | pointer))  # needs no room
            raise

    def current(self) -> tuple[str | None, str | None]:
        """The current run's name, and the command to repeat if its `finetune` did not finish."""
        if not self._pointer.exists():
            return None, None
        pointer = read_json(self._pointer, "current")
        return pointer["run"], pointer["unfinished"]

    def open(self, name: str | None = None) -> Run:
        """The named run, or else the current one."""
        if name is None:
            name, unfinished = self.current()
            if name and unfinished and self.run(name).is_in_use:
                raise UserError(
                    f"Run {name} is still being fine-tuned: wait for it, or name another with "
                    "--run. See: pipeline status"
                )
            if unfinished:
                raise UserError(
                    f"The last finetune, of run {name}, did not finish. To use what a run holds, "
                    f"name it with --run; or repeat: {unfinished}"
                )
        if name is None:
            raise UserError(f"There is no run in {self.folder}. Run: pipeline run --dataset sample")
        run = self.run(name)
        if not run.record_path.exists():
            raise UserError(f"There is no run {name} in {self.folder}. See: pipeline status")
        return run


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def run_lock(run: Run, dist: "DistContext") -> AbstractContextManager:
    """The lock on `run`, which the main process of `dist` holds for all."""
    return run.locked() if dist.is_main else nullcontext()


@contextmanager
def net_lock(run: Run, net: str, dist: "DistContext") -> Iterator[None]:
    """Lock a frozen net's folder, which runs share."""
    from pipeline.store.locks import wait_lock

    if not dist.is_main or run.recipe.is_tuned(net):
        yield
        return
    folder = run.net_folder(net)
    folder.mkdir(parents=True, exist_ok=True)
    with wait_lock(folder / ".lock", f"using {folder.name}"):
        sweep(folder)
        yield


def default_recipe(dataset: str) -> str:
    """The recipe for `dataset` when none is named: the paper's for a benchmark."""
    from pipeline.datasets.benchmarks.catalogue import BENCHMARKS

    return "gms2f" if dataset in BENCHMARKS else "frozen-siglip"


def recipe_of(request: Request, earlier: Run | None = None) -> Recipe:
    """Load the recipe of `request`, with `weights = "required"` filled in if the workspace can.

    An `earlier` run of that name keeps those weights, and the way it decoded images.
    """
    from pipeline.config.loading import load_recipe

    before = earlier.recipe if earlier else None
    recipe = load_recipe(request.recipe, request.dataset, request.sets, request.weights, before)
    nets = dict(recipe.nets)
    for name, net in recipe.nets.items():
        if net.weights == "required" and (file := _pretrained(name, net, earlier)):
            nets[name] = net.model_copy(update={"weights": str(file)})
    return recipe.model_copy(update={"nets": nets})


def _pretrained(net: str, spec: NetSpec, earlier: Run | None) -> Path | None:
    """The weights file of the workspace's finished `pretrain` for `spec`, if any."""
    found = {}
    for run in Workspace().runs():
        with suppress(UserError):  # another run's damage is no reason to stop this one
            is_finished = run.record.request.recipe in PRETRAINING_RECIPES and run.is_ready
            if is_finished and family(run.recipe.nets["scene"]) == family(spec):
                found[run.name] = run.net_path("scene")
    begun_with = earlier.recipe.nets.get(net) if earlier else None
    if begun_with and (name := run_holding(begun_with.weights)) in found:
        return found[name]
    if len(found) > 1:
        files = " or ".join(map(str, found.values()))
        raise UserError(f"Several runs have pretrained this net: give WEIGHTS= (--weights) {files}")
    return next(iter(found.values()), None)


def family(net: NetSpec) -> str:
    """The architecture of `net`: a prototxt's name, or timm's name without the tag."""
    return net.arch_name if is_prototxt(net.arch) else net.arch.partition(".")[0]


def run_holding(weights: str | None) -> str:
    """The name of the run whose fine-tuned net the file `weights` is, or ""."""
    found = re.search(r"(?:^|/)runs/([^/]+)/nets/[^/]+/net\.safetensors$", weights or "")
    return found[1] if found else ""
