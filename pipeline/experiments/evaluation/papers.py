"""The papers' tables: their figures in per cent, and the recipes by which they were made."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Recipe


class Variant(NamedTuple):
    """The settings of the scene net that FOSNet's tables vary."""

    scl_gamma: float
    partial_conv: bool


@dataclass(frozen=True)
class Entry:
    """One result in a paper's table, and the head that stands for it."""

    dataset: str
    label: str
    head: str
    top1: float
    top5: float | None = None
    variant: Variant | None = None
    backbone: str = ""  # only where the table is about a backbone
    group: str = ""  # sets apart the columns of one backbone


@dataclass(frozen=True)
class PaperTable:
    """One table of results. `paper` is the name by which a recipe cites its paper."""

    paper: str
    title: str
    entries: list[Entry]
    note: str = ""

    @property
    def datasets(self) -> list[str]:
        """The datasets of its entries, each once."""
        return list(dict.fromkeys(entry.dataset for entry in self.entries))


_STAGES = {"s1": "S1", "s2": "S2", "s3": "S3", "model-s": "Model-S", "model-f": "Model-F"}
_GMS2F = {
    "scene15": (91.9, 92.7, 92.2, 92.90, 92.7),
    "mit67": (74.9, 76.7, 77.5, 79.63, 78.3),
    "sun397": (59.7, 61.0, 61.5, 64.06, 62.7),
}

# In Tables I to III every trainable fusion has batch norm, and "SCL" includes partial convolution.
PLAIN, WITH_SCL = Variant(0, False), Variant(1, True)
_METHODS = {
    "scene": "Scene net + SCL",
    "sum": "Feature level: sum",
    "concat": "Feature level: concatenate",
    "score-ccg-bn": "Score level: CCG",
    "ccg-bn": "Feature level: CCG",
    "ccm-ccg-bn": "Feature level: mixed CCM-CCG",
}
_TABLE_1 = {
    "scene": (59.80, 88.66),
    "sum": (59.82, 88.57),
    "concat": (60.06, 88.78),
    "score-ccg-bn": (59.92, 88.69),
    "ccg-bn": (60.03, 88.72),
    "ccm-ccg-bn": (60.14, 88.86),
}
_TABLE_2 = {"scene": 76.27, "sum": 75.32, "concat": 75.57, "ccg-bn": 76.62, "ccm-ccg-bn": 77.28}
_TABLE_3 = {"scene": 89.10, "sum": 88.73, "concat": 89.25, "ccg-bn": 90.37, "ccm-ccg-bn": 90.30}

# Tables IV and V. Gamma: top-1 and top-5 without partial convolution, then with it.
_SCL: dict[str, dict[float, tuple[float, float, float, float]]] = {
    "resnet18": {
        0: (54.438, 84.912, 54.718, 84.866),
        10: (53.775, 84.151, 53.688, 84.099),
        1: (54.942, 85.074, 55.090, 85.027),
        0.1: (54.770, 84.901, 54.901, 85.038),
        0.01: (54.548, 84.715, 54.710, 84.841),
        0.001: (54.616, 84.827, 54.877, 84.929),
    },
    "resnet50": {0: (55.888, 86.123, 56.227, 86.099), 1: (56.285, 86.288, 56.337, 86.195)},
}

# Table VI: top-1 and top-5 for each of these columns. Its baselines are those of IV and V.
_COLUMNS = (("resnet18", 0), ("resnet18", 1), ("resnet50", 0), ("resnet50", 1))
_FUSIONS = {
    "sum": (53.485, 84.123, 54.570, 84.680, 56.115, 86.285, 56.630, 86.345),
    "concat": (54.701, 85.071, 55.164, 85.145, 56.230, 86.411, 56.685, 86.441),
    "ccm": (54.756, 85.107, 55.076, 85.090, 56.334, 86.375, 56.663, 86.529),
    "ccm-bn": (54.786, 85.181, 55.129, 85.230, 56.269, 86.395, 56.726, 86.573),
    "ccg": (54.575, 84.888, 54.907, 84.921, 56.060, 86.186, 56.469, 86.233),
    "ccg-bn": (54.934, 85.206, 55.153, 85.088, 56.367, 86.395, 56.729, 86.397),
    "ccm-ccg-bn": (54.504, 84.997, 54.959, 85.132, 56.060, 86.373, 56.800, 86.466),
    "score-ccm": (54.477, 84.869, 55.055, 85.107, 56.096, 86.233, 56.581, 86.315),
    "score-ccm-bn": (54.600, 84.979, 55.104, 85.126, 56.110, 86.238, 56.690, 86.343),
    "score-ccg": (54.562, 84.901, 55.071, 85.071, 56.030, 86.192, 56.600, 86.238),
    "score-ccg-bn": (54.677, 85.156, 55.211, 85.233, 56.203, 86.375, 56.685, 86.348),
}


def _stages() -> list[Entry]:
    return [
        Entry(dataset, label, head, top1)
        for dataset, row in _GMS2F.items()
        for (head, label), top1 in zip(_STAGES.items(), row, strict=True)
    ]


def _places() -> list[Entry]:
    dataset = "places365-challenge"
    return [Entry(dataset, "Scene net", "scene", 59.10, 88.44, PLAIN)] + [
        Entry(dataset, _METHODS[head], head, *pair, WITH_SCL) for head, pair in _TABLE_1.items()
    ]


def _transfer(dataset: str, row: dict[str, float]) -> list[Entry]:
    return [Entry(dataset, _METHODS[head], head, row[head], None, WITH_SCL) for head in row]


def _scl_ablation(backbone: str) -> list[Entry]:
    entries = []
    for partial, group in ((False, "only SCL"), (True, "SCL with partial convolution")):
        for gamma, row in _SCL[backbone].items():
            top1, top5 = row[2:] if partial else row[:2]
            label, variant = f"gamma {gamma:g}", Variant(gamma, partial)
            entries.append(Entry("places365", label, "scene", top1, top5, variant, backbone, group))
    return entries


def _fusion_label(head: str) -> str:
    level = "Score" if head.startswith("score-") else "Feature"
    names = {"sum": "sum", "concat": "concatenate", "ccm-ccg-bn": "mixed CCM-CCG-BN"}
    return f"{level} level: {names.get(head, head.removeprefix('score-').upper())}"


def _fusion_ablation() -> list[Entry]:
    entries = []
    for column, (backbone, gamma) in enumerate(_COLUMNS):
        where = (Variant(gamma, False), backbone, "with SCL" if gamma else "without SCL")
        top1, top5 = _SCL[backbone][gamma][:2]
        entries.append(Entry("places365", "Baseline", "scene", top1, top5, *where))
        for head, row in _FUSIONS.items():
            top1, top5 = row[2 * column : 2 * column + 2]
            entries.append(Entry("places365", _fusion_label(head), head, top1, top5, *where))
    return entries


TABLES = {
    "gms2f": PaperTable(
        "gms2f",
        "G-MS2F: the three stages and their two fusions",
        _stages(),
        "The paper states Model-S. The others are read from the bars of Fig. 4, to about 0.1.",
    ),
    "fosnet-1": PaperTable("fosnet", "FOSNet, Table I: Places365-Challenge", _places()),
    "fosnet-2": PaperTable(
        "fosnet",
        "FOSNet, Table II: SUN397",
        _transfer("sun397", _TABLE_2),
        "For mixed CCM-CCG the paper's text has 77.72; the value here is its table's.",
    ),
    "fosnet-3": PaperTable("fosnet", "FOSNet, Table III: MIT67", _transfer("mit67", _TABLE_3)),
    "fosnet-4": PaperTable(
        "fosnet", "FOSNet, Table IV: SCL on ResNet-18", _scl_ablation("resnet18")
    ),
    "fosnet-5": PaperTable(
        "fosnet", "FOSNet, Table V: SCL on ResNet-50", _scl_ablation("resnet50")
    ),
    "fosnet-6": PaperTable("fosnet", "FOSNet, Table VI: ways to fuse", _fusion_ablation()),
}


def paper_figures(paper: str | None, dataset: str) -> dict[str, float]:
    """Top-1 on `dataset` by head for the `paper`'s full method, leaving out its ablations."""
    return {
        entry.head: entry.top1
        for table in TABLES.values()
        for entry in table.entries
        if (table.paper, entry.dataset) == (paper, dataset)
        and not entry.backbone
        and entry.variant != PLAIN
    }


# These turn the scene net of `fosnet` into that of `placesnet`, so that tables share its training.
_FROM_SCRATCH = (
    "nets.scene.weights=scratch",
    "solver.base_lr=0.15",
    "solver.step_epochs=30",
    "solver.epochs=130",
    "solver.balanced=true",
)


def protocol(table: str, entry: Entry) -> tuple[str, tuple[str, ...]]:
    """The recipe's name and its --set values for `entry` of `table`, apart from its variant."""
    ablation = (f"nets.scene.arch={entry.backbone}", "views.count=1")
    match table:
        case "gms2f":
            return "gms2f", ()
        case "fosnet-1":
            return ("placesnet", ()) if entry.variant == PLAIN else ("fosnet", _FROM_SCRATCH)
        case "fosnet-4" | "fosnet-5":
            return "placesnet", ablation
        case "fosnet-6":
            objects = f"nets.object.arch={entry.backbone}.tv_in1k"
            return "fosnet", (*_FROM_SCRATCH, *ablation, objects, "end_to_end=false")
    return "fosnet", ()


def variant_sets(entry: Entry, recipe: Recipe) -> tuple[str, ...]:
    """The --set values that give `recipe` the variant of `entry`.

    Values that the recipe has already are left out, as they would give a run another name.
    """
    return tuple(
        f"nets.scene.{key}={json.dumps(value)}"
        for key, value in (entry.variant._asdict() if entry.variant else {}).items()
        if value != getattr(recipe.nets["scene"], key)
    )


def paper_recipe(table: str, entry: Entry) -> Recipe:
    """The recipe by which the paper got `entry` of `table`."""
    name, sets = protocol(table, entry)
    variant = variant_sets(entry, load_recipe(name, entry.dataset, sets))
    return load_recipe(name, entry.dataset, (*sets, *variant))


def headline_recipe(paper: str, dataset: str) -> Recipe:
    """The `paper`'s full method on `dataset`: fine-tuned, but from scratch on Places365."""
    from_scratch = paper == "fosnet" and dataset in ("places365", "places365-challenge")
    return load_recipe(paper, dataset, _FROM_SCRATCH if from_scratch else ())
