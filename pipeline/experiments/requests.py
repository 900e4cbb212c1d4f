"""The recipe and the run that a request stands for."""

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Recipe
from pipeline.datasets.sources import BENCHMARKS, dataset_name
from pipeline.experiments.record import Request
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import Workspace


def default_recipe(dataset: str) -> str:
    """The recipe for `dataset` when none is named: the paper's for a benchmark."""
    return "gms2f" if dataset in BENCHMARKS else "frozen-siglip"


def recipe_of(request: Request, earlier: Run | None = None) -> Recipe:
    """The recipe of `request`. An `earlier` run of that name keeps the way it decoded images."""
    profiles = earlier is None or earlier.recipe.views.colour_profiles
    return load_recipe(request.recipe, request.dataset, request.sets, request.weights, profiles)


def run_of(request: Request, workspace: Workspace) -> Run:
    """The run that `request` names in `workspace`. It need not exist yet."""
    return workspace.run(request.run_name(dataset_name(request.dataset)))
