"""Our figures for each row of a table, and how its runs differ from the paper's."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.datasets.sources import dataset_name
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.evaluation.departures import (
    outcome_departures,
    recipe_departures,
    split_departures,
)
from pipeline.experiments.evaluation.papers import TABLES
from pipeline.experiments.record import Request
from pipeline.experiments.reproduce.layout import Block, Row
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import recipe_of
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info


@dataclass(frozen=True)
class Cell:
    """Our result for a `row` of a table: the `scores` of its finished runs."""

    row: Row
    scores: list[Info]  # of the finished runs

    @property
    def is_complete(self) -> bool:
        """Whether all the row's runs are finished."""
        return 0 < len(self.scores) == len(self.row.requests)

    def mean(self, key: str) -> float | None:
        """The mean over runs of the score `key`, such as "top1"; None until all are finished."""
        return statistics.fmean(score[key] for score in self.scores) if self.is_complete else None

    def spread(self, key: str) -> float | None:
        """The standard deviation of the score `key`, if there are several runs, all finished."""
        several = self.is_complete and len(self.scores) > 1
        return statistics.stdev(score[key] for score in self.scores) if several else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Top-1's 95% interval, for a single run. Several runs' test sets overlap."""
        return (
            self.scores[0]["top1_interval"] if self.is_complete and len(self.scores) == 1 else None
        )

    def gap(self, dataset: str) -> float | None:
        """Our top-1 minus the paper's on `dataset`, in points, if both exist."""
        ours, theirs = self.mean("top1"), self.row.paper.get(dataset)
        return None if ours is None or theirs is None else ours - theirs.top1


@dataclass(frozen=True)
class FilledTable:
    """A paper's table with our results, ready to print."""

    title: str
    blocks: list[tuple[Block, list[Cell]]]
    notes: list[str]
    departures: list[str]


def fill(table: str, blocks: Sequence[Block], runs: Mapping[Request, Run]) -> FilledTable:
    """The paper's `table`, laid out as `blocks`, with the scores of the finished `runs`."""
    cells = [
        [
            Cell(row, [_score(runs[r], row.head) for r in row.requests if r in runs])
            for row in block.rows.values()
        ]
        for block in blocks
    ]
    notes = [*_notes(blocks), *filter(None, [TABLES[table].note])]
    found = [line for block in blocks for line in _departures(table, block, runs)]
    # Lines on one subject stand together, in the order in which the subjects first came up.
    subjects = [line.partition(":")[0] for line in found]
    listed = sorted(dict.fromkeys(found), key=lambda line: subjects.index(line.partition(":")[0]))
    return FilledTable(TABLES[table].title, list(zip(blocks, cells, strict=True)), notes, listed)


def _score(run: Run, head: str) -> Info:
    from pipeline.experiments.results import Results
    from pipeline.heads.metrics import measure

    split = stored_split(run)
    if not split.test:
        raise UserError(f"{split.dataset} has no test images: give it a test part.")
    return measure(Results(run, split).log_probabilities(head), split.test.labels)


def _notes(blocks: Sequence[Block]) -> Iterator[str]:
    rows = [row for block in blocks for row in block.rows.values()]
    requests = [request for row in rows for request in row.requests]
    recipes = dict.fromkeys(request.recipe for request in requests)
    splits, seeds = (
        ", ".join(map(str, sorted({getattr(request, key) for request in requests})))
        for key in ("split", "seed")
    )
    yield f"Accuracy in per cent. Recipe {', '.join(recipes)}; split {splits}; seed {seeds}."
    if any(len(row.requests) > 1 for row in rows):
        yield "Ours is the mean ± the standard deviation over runs."
    if not all(row.requests for row in rows):
        yield "Rows with no count of runs need a backbone or a head that the recipe does not have."


def _departures(table: str, block: Block, runs: Mapping[Request, Run]) -> Iterator[str]:
    if not (rows := [row for row in block.rows.values() if row.requests]):
        return
    datasets = TABLES[table].datasets
    if block.dataset not in datasets:
        yield f"dataset: {dataset_name(block.dataset)}, not {' or '.join(datasets)}"
    numbers = sorted({request.split for request in rows[0].requests})
    for line in split_departures(block.dataset, numbers):
        yield f"{line} ({block.dataset})"
    for row in rows:
        yield from recipe_departures(recipe_of(row.requests[0]), row.paper_recipe, [row.head])
        for run in (runs[request] for request in row.requests if request in runs):
            yield from outcome_departures(run.record, {row.head: run.head_info(row.head)})
    splits = [stored_split(runs[request]) for request in rows[0].requests if request in runs]
    if splits and block.dataset in datasets and not splits[0].official:
        yield f"split: this copy of {block.dataset} is not divided by an official partition"
    yield from (f"split: {each.protocol}" for each in splits if each.official and each.unreadable)
