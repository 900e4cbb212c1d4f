"""The papers' tables, from papers.toml, and the recipes by which their figures were made."""

import json
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Recipe, Settings

# These turn the scene net of `fosnet` into that of `placesnet`, so that tables share its training.
_FROM_SCRATCH = (
    "nets.scene.weights=scratch",
    "solver.base_lr=0.15",
    "solver.step_epochs=30",
    "solver.epochs=130",
    "solver.balanced=true",
)


class Variant(NamedTuple):
    """The settings of the scene net that FOSNet's tables vary."""

    scl_gamma: int | float  # as written, since it becomes part of a run's name
    partial_conv: bool


class Entry(Settings):
    """One result in a paper's table, the head that stands for it, and how it was made."""

    dataset: str
    label: str
    head: str
    top1: float
    top5: float | None = None
    recipe: str
    sets: tuple[str, ...] = ()  # as --set takes them
    from_scratch: bool = False  # the scene net is trained as in `placesnet`
    variant: Variant | None = None
    backbone: str = ""  # only where the table is about a backbone
    group: str = ""  # sets apart the columns of one backbone

    @property
    def protocol(self) -> tuple[str, tuple[str, ...]]:
        """The recipe's name and its --set values, apart from the variant."""
        return self.recipe, (*_FROM_SCRATCH, *self.sets) if self.from_scratch else self.sets

    def variant_sets(self, recipe: Recipe) -> tuple[str, ...]:
        """The --set values that give `recipe` this entry's variant.

        Values that the recipe has already are left out, as they would give a run another name.
        """
        return tuple(
            f"nets.scene.{key}={json.dumps(value)}"
            for key, value in (self.variant._asdict() if self.variant else {}).items()
            if value != getattr(recipe.nets["scene"], key)
        )

    def paper_recipe(self) -> Recipe:
        """The recipe by which the paper got this result."""
        name, sets = self.protocol
        variant = self.variant_sets(load_recipe(name, self.dataset, sets))
        return load_recipe(name, self.dataset, (*sets, *variant))


class PaperTable:
    """One table of papers.toml. `paper` is the name by which a recipe cites its paper."""

    def __init__(self, paper: str, title: str, blocks: list[Any], note: str = "") -> None:
        self.paper, self.title, self.note = paper, title, note
        self.entries = [Entry(**block | own) for block in blocks for own in block.pop("entries")]
        self.datasets = list(dict.fromkeys(entry.dataset for entry in self.entries))


_STATED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
TABLES = {name: PaperTable(**table) for name, table in _STATED.items()}


def paper_figures(paper: str | None, dataset: str) -> dict[str, float]:
    """Top-1 on `dataset` by head for the `paper`'s full method, leaving out its ablations."""
    return {
        entry.head: entry.top1
        for table in TABLES.values()
        for entry in table.entries
        if (table.paper, entry.dataset, entry.recipe) == (paper, dataset, paper)
        and not entry.backbone
    }


def headline_recipe(paper: str, dataset: str) -> Recipe:
    """The `paper`'s full method on `dataset`: fine-tuned, but from scratch on Places365."""
    from_scratch = paper == "fosnet" and dataset in ("places365", "places365-challenge")
    return load_recipe(paper, dataset, _FROM_SCRATCH if from_scratch else ())
