"""One table, from the plan to the printed lines."""

from collections.abc import Iterator

from pipeline.reproduce.aggregate import FilledTable, fill
from pipeline.reproduce.forecast import forecast
from pipeline.reproduce.layout import Overrides, lay_out, runs_needed
from pipeline.reproduce.lookup import RunLookup
from pipeline.runtime.console import log
from pipeline.steps.finetune import finetune
from pipeline.steps.requests import run_of
from pipeline.steps.run import run_remaining_steps
from pipeline.store.record import Request
from pipeline.store.run import Run
from pipeline.store.workspace import Workspace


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
        for request in self.waiting:
            self.finished[request] = make_run(request, self.needed[request], self.lookup, force)

    def filled(self) -> FilledTable:
        """The table, with the results of the runs finished so far."""
        return fill(self.table, self.blocks, self.finished)


def make_run(request: Request, heads: list[str], lookup: RunLookup, force: bool) -> Run:
    """Carry out `request` and fit its `heads`, leaving the workspace's current run as it is.

    `force` replaces the run only if `lookup` finds it outdated.
    """
    run = run_of(request, lookup.workspace)
    log(f"Run: {run.name}")
    finetune(run, request, force and lookup.is_outdated(request))
    run_remaining_steps(run, heads)
    run.end_forcing()
    return run
