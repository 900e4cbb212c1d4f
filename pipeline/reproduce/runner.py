"""One table, from the plan to the printed lines."""

from collections.abc import Iterator

from pipeline.reproduce.aggregate import Filled, fill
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
    def __init__(self, table: str, overrides: Overrides) -> None:
        self.table, self.blocks, self.finder = (
            table,
            lay_out(table, overrides),
            RunLookup(Workspace()),
        )
        self.needed = runs_needed(self.blocks)
        self.finished: dict[Request, Run] = {}
        for request, heads in self.needed.items():
            if run := self.finder.finished(request, heads):
                self.finished[request] = run

    @property
    def waiting(self) -> list[Request]:
        return [request for request in self.needed if request not in self.finished]

    def plan(self) -> Iterator[str]:
        return forecast(self.needed, self.waiting, self.finder)

    def run(self, force: bool = False) -> None:
        for request in self.waiting:
            self.finished[request] = make_run(request, self.needed[request], self.finder, force)

    def filled(self) -> Filled:
        return fill(self.table, self.blocks, self.finished)


def make_run(request: Request, heads: list[str], finder: RunLookup, force: bool) -> Run:
    """The workspace's current run stays as it is. `force` spares runs that are up to date."""
    run = run_of(request, finder.workspace)
    log(f"Run: {run.name}")
    finetune(run, request, force and finder.is_outdated(request))
    run_remaining_steps(run, heads)
    run.end_forcing()
    return run
