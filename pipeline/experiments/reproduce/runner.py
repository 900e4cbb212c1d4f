"""One table, from the plan to the printed lines."""

from collections.abc import Iterator, Sequence

from pipeline.datasets.sources import fetch_dataset
from pipeline.downloads.preflight import check_downloads
from pipeline.experiments.dataset import substitute_source
from pipeline.experiments.preflight import NetSize, WorkspaceNeeds, check_local_weights, try_net
from pipeline.experiments.record import Request
from pipeline.experiments.reproduce.aggregate import FilledTable, fill
from pipeline.experiments.reproduce.forecast import downloads_of, forecast
from pipeline.experiments.reproduce.layout import Overrides, lay_out, runs_needed
from pipeline.experiments.reproduce.lookup import RunLookup, data_of
from pipeline.experiments.run import Run
from pipeline.experiments.steps.extract import extract_features
from pipeline.experiments.steps.finetune import finetune
from pipeline.experiments.steps.fit import fit_remaining
from pipeline.experiments.workspace import Workspace, recipe_of
from pipeline.nets.weights import find_weights
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError


class Reproduction:
    """The runs of one table. Making it trains nothing, and finds those that are finished.

    Args:
        table: a key of `TABLES`.
        overrides: what the user puts in place of the paper's choices.
    """

    def __init__(self, table: str, overrides: Overrides) -> None:
        self.table, self.blocks = table, lay_out(table, overrides)
        self.lookup = RunLookup(Workspace())
        self.needed = runs_needed(self.blocks)
        self.finished: dict[Request, Run] = {}
        for request, heads in self.needed.items():
            if run := self.lookup.finished(request, heads):
                self.finished[request] = run

    @property
    def waiting(self) -> list[Request]:
        """The runs that are not finished."""
        return [request for request in self.needed if request not in self.finished]

    def plan(self) -> Iterator[str]:
        """Lines that say what `run` would download and train."""
        return forecast(self.needed, self.waiting, self.lookup)

    def run(self, force: bool = False) -> None:
        """Make the waiting runs. `force` replaces those whose recipe or dataset has changed."""
        check_runs(self.waiting, self.lookup, force)
        for request in self.waiting:
            self.finished[request] = make_run(request, self.needed[request], self.lookup, force)

    def filled(self) -> FilledTable:
        """The table, with the results of the runs finished so far."""
        return fill(self.table, self.blocks, self.finished)


def check_runs(requests: Sequence[Request], lookup: RunLookup, force: bool) -> None:
    """Fetch and check what all `requests` need, so that the last cannot fail after days of work.

    `lookup` and `force` are as for `make_run`.
    """
    runs = {request: lookup.workspace.run_of(request) for request in requests}
    recipes = {request: recipe_of(request) for request in requests}
    for request, run in runs.items():
        check_local_weights(recipes[request])
        if not force and (mirror := substitute_source(run, request)):
            raise UserError(
                f"Run {run.name} was made from the mirror {mirror}, which is not an "
                "official partition. Add --force to replace it, or set PIPELINE_WORKSPACE to "
                "another folder to keep it."
            )
    check_downloads(each for request in requests for each in downloads_of(request))
    for recipe in recipes.values():
        for name, spec in recipe.nets.items():
            find_weights(spec, name)
    for request in requests:
        fetch_dataset(*data_of(request))

    needs = WorkspaceNeeds(lookup.workspace.folder)
    sizes: dict[tuple, NetSize] = {}
    for request, recipe in recipes.items():
        split = lookup.split(request, recipe)
        for name in recipe.nets:
            if (key := (repr(recipe), name, split.classes)) not in sizes:
                sizes[key] = try_net(recipe, name, split.classes)
            needs.add(runs[request], recipe, name, sizes[key], split)
    needs.check(extracts=True)


def make_run(request: Request, heads: list[str], lookup: RunLookup, force: bool) -> Run:
    """Carry out `request` and fit its `heads`, leaving the workspace's current run as it is.

    `force` replaces the run only if `lookup` finds it outdated.
    """
    run = lookup.workspace.run_of(request)
    log(f"Run: {run.name}")
    finetune(run, request, force and lookup.is_outdated(request))
    extract_features(run)
    fit_remaining(run, heads)
    run.end_forcing()
    return run
