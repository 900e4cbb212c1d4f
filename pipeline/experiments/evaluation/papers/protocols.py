"""How each table was trained and tested, as a bundled recipe and changes to it."""

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Recipe
from pipeline.experiments.evaluation.papers.figures import PLAIN, Entry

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
    if entry.variant is None:
        return ()
    wanted, scene = entry.variant, recipe.nets["scene"]
    changes = {
        f"nets.scene.scl_gamma={wanted.scl_gamma:g}": wanted.scl_gamma != scene.scl_gamma,
        f"nets.scene.partial_conv={wanted.partial_conv}".lower(): (
            wanted.partial_conv != scene.partial_conv
        ),
    }
    return tuple(assignment for assignment, differs in changes.items() if differs)


def paper_recipe(table: str, entry: Entry) -> Recipe:
    """The recipe by which the paper got `entry` of `table`."""
    name, sets = protocol(table, entry)
    variant = variant_sets(entry, load_recipe(name, entry.dataset, sets))
    return load_recipe(name, entry.dataset, (*sets, *variant))


def headline_recipe(paper: str, dataset: str) -> Recipe:
    """The `paper`'s full method on `dataset`: fine-tuned, but from scratch on Places365."""
    from_scratch = paper == "fosnet" and dataset in ("places365", "places365-challenge")
    return load_recipe(paper, dataset, _FROM_SCRATCH if from_scratch else ())
