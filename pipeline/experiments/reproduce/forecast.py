"""What a table will download and train, said before any of it starts."""

from collections.abc import Iterator, Mapping, Sequence

from pipeline.config.schema import Recipe
from pipeline.datasets.sources import planned_downloads, training_size
from pipeline.downloads.preflight import Download, describe_downloads
from pipeline.experiments.preflight import recipe_downloads
from pipeline.experiments.record import Request
from pipeline.experiments.reproduce.lookup import RunLookup, data_of
from pipeline.experiments.workspace import recipe_of
from pipeline.nets.weights import REQUIRED
from pipeline.training.schedule import Schedule


def forecast(
    needed: Mapping[Request, list[str]], waiting: Sequence[Request], lookup: RunLookup
) -> Iterator[str]:
    """Lines that say what is still to be downloaded and trained.

    Args:
        needed: the table's runs, each with the heads that are read from it.
        waiting: those of them that are not finished.
        lookup: the workspace's runs.
    """
    yield f"The table needs {len(needed)} run(s); {len(needed) - len(waiting)} finished."
    if not waiting:
        return
    yield describe_downloads(each for request in waiting for each in downloads_of(request))
    total = 0
    for request in waiting:
        images, words = _training(request, lookup)
        total += images
        yield f"  {request.command('run')}\n      {words}"
    yield f"Training ahead: up to {total:,} images forward and back, then features and heads."
    if any(net.weights == REQUIRED for r in waiting for net in recipe_of(r).nets.values()):
        yield "The scene net has no public weights: run `make pretrain`, and give --weights FILE."


def downloads_of(request: Request) -> list[Download]:
    """The data and weights that `request` needs and the cache lacks."""
    return [*_data_downloads(request), *recipe_downloads(recipe_of(request))]


def _data_downloads(request: Request) -> list[Download]:
    return planned_downloads(*data_of(request))


def _training_rows(request: Request, recipe: Recipe, lookup: RunLookup) -> int | None:
    if size := training_size(request.dataset):
        return round(size * (1 - recipe.validation))
    return None if _data_downloads(request) else len(lookup.split(request, recipe).train)


def _training(request: Request, lookup: RunLookup) -> tuple[int, str]:
    """How many images the nets of a run will train on, and the same in words."""
    recipe, run = recipe_of(request), lookup.workspace.run_of(request)
    outdated = lookup.is_outdated(request)
    if run.record_path.exists() and run.is_ready and not outdated:
        return 0, "fine-tuned already"
    if (rows := _training_rows(request, recipe, lookup)) is None:
        return 0, "not counted: the length of training depends on the download"
    solvers = {name: net.solver for name, net in recipe.nets.items()}
    solvers["end to end"] = recipe.joint_solver if recipe.end_to_end else None
    plans = {name: Schedule(solver, rows) for name, solver in solvers.items() if solver}
    words = [f"{name}: {plan.steps:,} steps of {plan.batch}" for name, plan in plans.items()]
    if outdated:
        words.append("its recipe or dataset has changed since it ran")
    return sum(p.steps * p.batch for p in plans.values()), "; ".join(words) or "frozen nets"
