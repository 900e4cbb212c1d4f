"""The runs of one table: finding those that are finished, and planning and making the others."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from pipeline.config.schema import NetSpec, Recipe
from pipeline.datasets.benchmarks.catalogue import BENCHMARKS, benchmark
from pipeline.datasets.sources import is_local, planned_downloads
from pipeline.datasets.split import NO_SAMPLES, Split
from pipeline.downloads.base import describe_downloads
from pipeline.experiments.dataset import prepare_split, substitute_source, unchanged_split
from pipeline.experiments.preflight import (
    NetSize,
    WorkspaceNeeds,
    downloads_of,
    fetch_sources,
    starting_net,
    try_net,
)
from pipeline.experiments.record import Request
from pipeline.experiments.reproduce.table import Block, runs_needed
from pipeline.experiments.run import Run
from pipeline.experiments.steps.extract import extract_features
from pipeline.experiments.steps.finetune import finetune
from pipeline.experiments.steps.fit import fit_remaining, is_fitted_as
from pipeline.experiments.workspace import Workspace, recipe_of
from pipeline.heads.base import resolve_head
from pipeline.nets.weights import weights_downloads
from pipeline.runtime.console import duration, log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.store.hashes import content_hash
from pipeline.training.distributed import DistContext
from pipeline.training.schedule import Schedule

# Operations a second that the estimate assumes. docs/results.md gives their sources.
SPEEDS = {"one GPU": 24e12, "two CPU cores": 0.1e12}


class Reproduction:
    """The runs that the `blocks` of a table need. Making it trains and downloads nothing."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks, self._heads = blocks, runs_needed(blocks)
        self.finished = {
            request: run
            for request, heads in self._heads.items()
            if (run := find_finished(request, heads))
        }
        self._waiting = [request for request in self._heads if request not in self.finished]
        self._splits: dict[tuple, Split] = {}
        self._sizes: dict[tuple, NetSize] = {}

    def plan(self) -> Iterator[str]:
        """Say what `run` would download and compute. Missing or unfit weights are refused."""
        yield f"The table needs {len(self._heads)} run(s); {len(self.finished)} finished."
        if not self._waiting:
            return
        recipes = {request: recipe_of(request) for request in self._waiting}
        yield describe_downloads(downloads_of(recipes.values(), [r.data for r in recipes]))
        total = 0
        for request, recipe in recipes.items():
            flops, words = self._work(request, recipe)
            total += flops
            yield f"  {request.command('run')}\n      {words}"
        times = (f"{duration(total / speed)} on {where}" for where, speed in SPEEDS.items())
        yield (
            f"Training and features need {total / 1e12:,.1f} TFLOP: by calculation, at best "
            f"{', or '.join(times)}. Decoding images and fitting heads come on top."
        )

    def run(self, force: bool, dist: DistContext) -> None:
        """Make the missing runs. `force` replaces those whose recipe or dataset has changed."""
        dist.run_on_main(partial(self._check, force))
        for request in self._waiting:
            run = self.finished[request] = Workspace().run_of(request)
            log(f"Run: {run.name}")
            finetune(run, request, force and dist.run_on_main(partial(_is_outdated, request)), dist)
            extract_features(run, dist)
            dist.run_on_main(partial(_fit, run, self._heads[request], dist))

    def _work(self, request: Request, recipe: Recipe) -> tuple[int, str]:
        """The operations that the nets of a run have left to do, and their training in words."""
        flops = {name: self._flops(recipe, name) for name in recipe.nets}
        if request.dataset in BENCHMARKS:
            sizes = benchmark(request.dataset)
            n_train = round(sizes.train_size * (1 - recipe.validation))
            n_images = sizes.train_size + sizes.test_size
        elif planned_downloads(*request.data):
            return 0, "not counted: the number of images is known after the download"
        else:
            split = self._split(request, recipe)
            n_train, n_images = len(split.train), len(split.all_rows)
        total = n_images * (2 if recipe.views.dense else recipe.views.count) * sum(flops.values())
        run, is_outdated = Workspace().run_of(request), _is_outdated(request)
        if run.record_path.exists() and run.is_ready and not is_outdated:
            return total, "fine-tuned already"
        phases = {name: (net.solver, [name]) for name, net in recipe.nets.items()}
        phases["end to end"] = recipe.joint_solver, recipe.joint_nets
        words = []
        for name, (solver, nets) in phases.items():
            if solver and nets:
                plan = Schedule(solver, n_train)
                words.append(f"{name}: {plan.steps:,} steps of {plan.batch}")
                # A backward pass costs twice a forward one.
                total += 3 * plan.steps * plan.batch * sum(flops[net] for net in nets)
        if is_outdated:
            words.append("its recipe or dataset has changed since it ran")
        return total, "; ".join(words) or "frozen nets"

    def _check(self, force: bool) -> None:
        """Fetch and check what all runs need, so that the last cannot fail after days of work."""
        workspace = Workspace()
        recipes = {request: recipe_of(request) for request in self._waiting}
        for request in recipes:
            run = workspace.run_of(request)
            if not force and (mirror := substitute_source(run, request)):
                raise UserError(
                    f"Run {run.name} was made from the mirror {mirror}, which is not an "
                    "official partition. Add --force to replace it, or set PIPELINE_WORKSPACE to "
                    "another folder to keep it."
                )
        fetch_sources(recipes.values(), [request.data for request in recipes])
        needs = WorkspaceNeeds(workspace.folder)
        for request, recipe in recipes.items():
            split = self._split(request, recipe)
            for name in recipe.nets:
                size = self._size(recipe, name, split.classes)
                needs.add(workspace.run_of(request), recipe, name, size, split)
        needs.check(extracts=True)

    def _flops(self, recipe: Recipe, name: str) -> int:
        try:
            return self._size(recipe, name, ("a", "b")).flops
        except UserError:
            if weights_downloads(recipe.nets[name], name):  # SigLIP cannot be built before them
                return 0
            raise

    def _size(self, recipe: Recipe, name: str, classes: tuple[str, ...]) -> NetSize:
        if (key := (repr(recipe), name, classes)) not in self._sizes:
            net = starting_net(recipe, name, classes, downloads=False)
            self._sizes[key] = try_net(recipe, name, net, count_flops=True)
        return self._sizes[key]

    def _split(self, request: Request, recipe: Recipe) -> Split:
        """The split of `request` for checks and estimates, made without seeking near-duplicates."""
        if (key := (request.data, recipe.validation)) not in self._splits:
            self._splits[key] = prepare_split(*request.data, recipe, NO_SAMPLES)
        return self._splits[key]


def _fit(run: Run, heads: list[str], dist: DistContext) -> None:
    threads = torch.get_num_threads()
    dist.use_all_cores()
    fit_remaining(run, heads)
    torch.set_num_threads(threads)  # the other processes train the next run too
    run.end_forcing()


def find_finished(request: Request, heads: list[str]) -> Run | None:
    """A run of any name that was made as `request` says, with `heads` fitted as its recipe says."""
    own = Workspace().run_of(request)
    for run in sorted(Workspace().runs(), key=lambda run: run.name != own.name):
        try:
            is_done = run.is_ready and run.features_state == "done" and _matches(run, request)
            if is_done and all(is_fitted_as(run, head, run.recipe.heads[head]) for head in heads):
                return run
        except UserError:
            if run.name == own.name:  # another run's damage is no reason to stop
                raise
    return None


def _is_outdated(request: Request) -> bool:
    """Whether the run that `request` names exists, and was made in another way."""
    run = Workspace().run_of(request)
    return run.record_path.exists() and not _matches(run, request)


def _matches(run: Run, request: Request) -> bool:
    """Whether `run` has the data, weights and settings of `request`, wherever their files lie."""
    made = run.record.request
    if (made.split, made.seed) != (request.split, request.seed):
        return False
    recipe = recipe_of(request, earlier=run)
    is_same = (
        _settings(run.recipe) == _settings(recipe)
        and all(_same_weights(run, name, net) for name, net in recipe.nets.items())
        and (is_local(request.dataset) or run.record.source == request.dataset)
    )
    if is_same and (is_local(request.dataset) or request.root):  # a download does not change
        return unchanged_split(run, *request.data, recipe) is not None
    return is_same


def _settings(recipe: Recipe) -> Info:
    return recipe.stated("description") | {
        "nets": {name: spec.stated("weights") for name, spec in recipe.nets.items()},
        "heads": {name: resolve_head(spec) for name, spec in recipe.heads.items()},
    }


def _same_weights(run: Run, name: str, net: NetSpec) -> bool:
    if net.weights and (file := Path(net.weights).expanduser()).is_file():
        return content_hash(file) == run.record.nets[name].weights_hash
    return net.weights == run.recipe.nets[name].weights
