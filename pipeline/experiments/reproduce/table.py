"""A paper's table: its blocks and rows, the runs that fill them, and our figures beside its."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Recipe
from pipeline.datasets.sources import BENCHMARKS, dataset_name, split_count
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.evaluation import departures
from pipeline.experiments.evaluation.papers import TABLES, Entry, Variant
from pipeline.experiments.evaluation.printout import Printout, grid_of, mean_and_sd, plus_minus
from pipeline.experiments.record import Request
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import family, recipe_of
from pipeline.heads.metrics import measure
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info

NOT_RUN = "not run"
FIGURES = ("top1", "top1_sd", "top1_low", "top1_high", "top5", "top5_sd", "gap")
_BACKBONE_NAMES = {"resnet18": "ResNet-18", "resnet50": "ResNet-50"}


@dataclass(frozen=True)
class Overrides:
    """What the user puts in place of the paper's choices."""

    dataset: str | None = None
    root: str | None = None
    recipe: str | None = None
    weights: str | None = None
    sets: tuple[str, ...] = ()
    splits: Sequence[int] = ()
    seeds: Sequence[int] = ()


@dataclass
class Row:
    """One method in a table: the `head` that stands for it, and the runs that measure it."""

    label: str
    head: str
    paper_recipe: Recipe
    requests: list[Request]  # one a split and seed; none if the recipe cannot fill the row
    paper: dict[str, Entry] = field(default_factory=dict)  # by the paper's dataset


@dataclass
class Block:
    """Rows of one dataset and backbone."""

    title: str
    dataset: str  # ours
    rows: dict[str, Row] = field(default_factory=dict)


def lay_out(table: str, overrides: Overrides) -> list[Block]:
    """The blocks of the paper's `table`, with the runs that it needs under `overrides`."""
    if table not in TABLES:
        raise UserError(f"There is no table {table}. Choose from: {', '.join(TABLES)}.")
    entries = TABLES[table].entries
    if overrides.root and not overrides.dataset and len(TABLES[table].datasets) > 1:
        raise UserError(f"Table {table} has several datasets: say with --dataset which --root is.")
    entries = [entry for entry in entries if entry.dataset == overrides.dataset] or entries
    blocks: dict[str, Block] = {}
    for entry in entries:
        _place(blocks, entry, entry.backbone, overrides).paper[entry.dataset] = entry
    if entries[0].backbone and not runs_needed(list(blocks.values())):
        # A backbone that the paper did not try gets blocks of its own, with no value of theirs.
        backbone = family(_base(entries[0], overrides)[1].nets["scene"])
        for entry in entries:
            _place(blocks, entry, backbone, overrides)
    if not runs_needed(list(blocks.values())):
        heads = ", ".join(dict.fromkeys(entry.head for entry in entries))
        raise UserError(
            f"Recipe {overrides.recipe} has none of this table's heads: add one of {heads}."
        )
    return list(blocks.values())


def runs_needed(blocks: Sequence[Block]) -> dict[Request, list[str]]:
    """Each run of `blocks` once, with the heads that the table reads from it."""
    needed: dict[Request, list[str]] = {}
    for row in (row for block in blocks for row in block.rows.values()):
        for request in row.requests:
            needed.setdefault(request, []).append(row.head)
    return needed


def _place(blocks: dict[str, Block], entry: Entry, backbone: str, overrides: Overrides) -> Row:
    dataset = overrides.dataset or entry.dataset
    net = _BACKBONE_NAMES.get(backbone, backbone)
    title = f"{net}, {entry.group}" if backbone else dataset_name(dataset)
    rows = blocks.setdefault(title, Block(title, dataset)).rows
    if entry.label not in rows:
        requests = _requests(entry, backbone, overrides)
        rows[entry.label] = Row(entry.label, entry.head, entry.paper_recipe(), requests)
    return rows[entry.label]


def _base(entry: Entry, overrides: Overrides) -> tuple[Request, Recipe]:
    """The request for `entry` before its variant, split and seed are filled in, and its recipe."""
    dataset = overrides.dataset or entry.dataset
    name, sets = (overrides.recipe, ()) if overrides.recipe else entry.protocol
    # One assignment a key, as they are part of a run's name.
    chosen = {text.partition("=")[0].strip(): text for text in (*sets, *overrides.sets)}
    recipe = load_recipe(name, dataset, list(chosen.values()), overrides.weights)
    if entry.variant and getattr(recipe.nets.get("scene"), "kind", None) != "places":
        raise UserError(
            f'FOSNet\'s tables need a net named scene of kind "places", which recipe {name} '
            "lacks: give it that kind, or use a recipe such as fosnet-cpu."
        )
    if entry.variant and (keys := chosen.keys() & {f"nets.scene.{key}" for key in Variant._fields}):
        raise UserError(f"The table itself sets {min(keys)}: leave that --set out.")
    root, weights, sets = overrides.root, overrides.weights, tuple(chosen.values())
    return Request(dataset=dataset, recipe=name, root=root, weights=weights, sets=sets), recipe


def _requests(entry: Entry, backbone: str, overrides: Overrides) -> list[Request]:
    request, recipe = _base(entry, overrides)
    if entry.head not in recipe.heads or (backbone and backbone != family(recipe.nets["scene"])):
        return []
    sets = (*request.sets, *entry.variant_sets(recipe))
    return [
        request.model_copy(update={"sets": sets, "split": split, "seed": seed})
        for split in _splits(request.dataset, overrides.splits)
        for seed in overrides.seeds or [0]
    ]


def _splits(dataset: str, asked: Sequence[int]) -> Sequence[int]:
    count = split_count(dataset)
    if asked and max(asked) > count:
        raise UserError(f"{dataset} has no split {max(asked)}: keep --splits within 1-{count}.")
    return asked or range(1, 1 + (count if dataset in BENCHMARKS else 1))


# The table with its figures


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
