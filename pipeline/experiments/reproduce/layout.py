"""A table as blocks of rows, each row with the runs that fill it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Recipe
from pipeline.datasets.sources import BENCHMARKS, dataset_name, split_count
from pipeline.experiments.evaluation.papers import TABLES, Entry, Variant
from pipeline.experiments.record import Request
from pipeline.experiments.workspace import family
from pipeline.runtime.errors import UserError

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
