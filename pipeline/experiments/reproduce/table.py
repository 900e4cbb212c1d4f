"""A paper's table with our figures beside the paper's, and how our runs differ from its."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from pipeline.datasets.sources import dataset_name
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.evaluation import departures
from pipeline.experiments.evaluation.papers import TABLES
from pipeline.experiments.evaluation.printout import Printout, grid_of, mean_and_sd, plus_minus
from pipeline.experiments.record import Request
from pipeline.experiments.reproduce.layout import Block, Row
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import recipe_of
from pipeline.heads.metrics import measure
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info

NOT_RUN = "not run"
FIGURES = ("top1", "top1_sd", "top1_low", "top1_high", "top5", "top5_sd", "gap")


def paper_table(table: str, blocks: Sequence[Block], runs: Mapping[Request, Run]) -> Printout:
    """The paper's `table`, laid out as `blocks`, with the figures of the finished `runs`."""
    found = [line for block in blocks for line in _departures(table, block, runs)]
    # Lines on one subject stand together, in the order in which the subjects first came up.
    subjects = [line.partition(":")[0] for line in found]
    listed = sorted(dict.fromkeys(found), key=lambda line: subjects.index(line.partition(":")[0]))
    with_top5 = all(entry.top5 for entry in TABLES[table].entries)
    results_of, grids = cache(_results), []
    records: list[Info] = []
    for block in blocks:
        cells = []
        for row in block.rows.values():
            done = [results_of(runs[request]) for request in row.requests if request in runs]
            scores = [measure(r.log_probabilities(row.head), r.split.test.labels) for r in done]
            ours = our_figures(row, scores, block.dataset)
            count = f"{len(done)} of {len(row.requests)}" if row.requests else ""
            cells.append(_cells(block, row, ours, with_top5) | {"runs": count})
            records += _records(block, row, ours, len(done), listed)
        grids.append((block.title, grid_of(cells)))
    notes = [*_notes(blocks), *filter(None, [TABLES[table].note])]
    return Printout(TABLES[table].title, grids, notes, "Differs from the paper:", listed, records)


def our_figures(row: Row, scores: Sequence[Info], dataset: str) -> Info:
    """The FIGURES of `row` that its runs' `scores` on `dataset` give; none until all are done."""
    if not 0 < len(scores) == len(row.requests):
        return {}
    figures: Info = {}
    for key in ("top1", "top5"):
        figures[key], figures[f"{key}_sd"] = mean_and_sd([score[key] for score in scores])
    if len(scores) == 1:  # several runs' test sets overlap, and have no such interval
        figures["top1_low"], figures["top1_high"] = scores[0]["top1_interval"]
    if dataset in row.paper:
        figures["gap"] = figures["top1"] - row.paper[dataset].top1
    return figures


def _results(run: Run) -> Results:
    if not (split := stored_split(run)).test:
        raise UserError(f"{split.dataset} has no test images: give it a test part.")
    return Results(run, split)


def _cells(block: Block, row: Row, ours: Info, with_top5: bool) -> dict[str, str]:
    def top(k: int) -> dict[str, str]:
        cells = {  # with the digits that the paper prints
            f"paper top-{k} ({name})": f"{getattr(entry, f'top{k}'):.{3 if entry.backbone else 2}f}"
            for name, entry in row.paper.items()
        }
        text = plus_minus(ours[f"top{k}"], ours[f"top{k}_sd"]) if ours else NOT_RUN
        return cells | {f"ours top-{k} ({dataset_name(block.dataset)})": text}

    interval = "{top1_low:.1f} to {top1_high:.1f}".format(**ours) if "top1_low" in ours else ""
    gap = f"{ours['gap']:+.2f}" if "gap" in ours else ""
    cells = {"method": row.label, **top(1), "95% interval": interval, "gap": gap}
    return cells | top(5) if with_top5 else cells


def _records(block: Block, row: Row, ours: Info, n_runs: int, listed: list[str]) -> Iterator[Info]:
    """The CSV's lines for `row`: one for each of the paper's values."""
    for name in row.paper or [""]:
        entry = row.paper.get(name)
        yield {
            "block": block.title,
            "method": row.label,
            "head": row.head,
            "paper_dataset": name,
            "paper_top1": entry and entry.top1,
            "paper_top5": entry and entry.top5,
            "dataset": dataset_name(block.dataset),
            "status": "done" if ours else NOT_RUN,
            "runs": n_runs,
            **{key: ours.get(key) and round(ours[key], 3) for key in FIGURES},
            "departures": " | ".join(listed),
        }


def _notes(blocks: Sequence[Block]) -> Iterator[str]:
    rows = [row for block in blocks for row in block.rows.values()]
    requests = [request for row in rows for request in row.requests]
    recipes, splits, seeds = (
        ", ".join(map(str, sorted({getattr(request, key) for request in requests})))
        for key in ("recipe", "split", "seed")
    )
    yield f"Accuracy in per cent. Recipe {recipes}; split {splits}; seed {seeds}."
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
    for line in departures.split_departures(block.dataset, numbers):
        yield f"{line} ({block.dataset})"
    for row in rows:
        recipe = recipe_of(row.requests[0], earlier=runs.get(row.requests[0]))
        yield from departures.recipe_departures(recipe, row.paper_recipe, [row.head])
        for run in filter(None, map(runs.get, row.requests)):
            infos = {row.head: run.head_info(row.head)}
            yield from departures.outcome_departures(run.record, infos)
    splits = [stored_split(runs[request]) for request in rows[0].requests if request in runs]
    if splits and block.dataset in datasets and not splits[0].official:
        yield f"split: this copy of {block.dataset} is not divided by an official partition"
    yield from (f"split: {each.protocol}" for each in splits if each.official and each.unreadable)
