"""Recognising the runs that a table can use as they stand."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.config.schema import NetSpec, Recipe
from pipeline.datasets.sources import is_local
from pipeline.datasets.split import NO_SAMPLES, Split
from pipeline.experiments.dataset import prepare_split, unchanged_split
from pipeline.experiments.record import Request
from pipeline.experiments.run import Run
from pipeline.experiments.steps.fit import is_fitted_as
from pipeline.experiments.workspace import Workspace, recipe_of
from pipeline.heads.base import resolve_head
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.store.hashes import content_hash


@dataclass
class RunLookup:
    """Finds runs in `workspace` by content, whatever their names or the spelling of paths."""

    workspace: Workspace
    _splits: dict[tuple, Split] = field(default_factory=dict)

    def finished(self, request: Request, heads: list[str]) -> Run | None:
        """A run made as the request says, with these heads fitted."""
        recipe, own = recipe_of(request), self.workspace.run_of(request)
        for run in sorted(self.workspace.runs(), key=lambda run: run.name != own.name):
            try:
                if self.matches(run, request, recipe) and _has_fitted(run, heads):
                    return run
            except UserError:
                if run.name == own.name:  # another run's damage is no reason to stop
                    raise
        return None

    def matches(self, run: Run, request: Request, recipe: Recipe) -> bool:
        """Whether `run` has the data, weights and settings of `request` and its `recipe`."""
        made = run.record.request
        if run.recipe.views.colour_profiles != recipe.views.colour_profiles:
            recipe = recipe_of(request, earlier=run)
        return (
            (made.split, made.seed) == (request.split, request.seed)
            and _settings(run.recipe) == _settings(recipe)
            and all(_same_weights(run, name, net) for name, net in recipe.nets.items())
            and self._same_data(run, request, recipe)
        )

    def is_outdated(self, request: Request) -> bool:
        """Whether the run that `request` names exists, and was made in another way."""
        run = self.workspace.run_of(request)
        return run.record_path.exists() and not self.matches(run, request, recipe_of(request))

    def split(self, request: Request, recipe: Recipe) -> Split:
        """The split of `request` for checks and estimates: near-duplicates are ignored."""
        key = (request.dataset, request.root, request.split, recipe.validation)
        if key not in self._splits:
            self._splits[key] = prepare_split(*data_of(request), recipe, NO_SAMPLES)
        return self._splits[key]

    def _same_data(self, run: Run, request: Request, recipe: Recipe) -> bool:
        if not is_local(request.dataset):
            if run.record.source != request.dataset:
                return False
            if not request.root:  # a download does not change, and need not be fetched to check
                return True
        return unchanged_split(run, *data_of(request), recipe) is not None


def data_of(request: Request) -> tuple[str, Path | None, int]:
    """The dataset, root and split of `request`, as `load_split` takes them."""
    return request.dataset, Path(request.root) if request.root else None, request.split


def _settings(recipe: Recipe) -> Info:
    stated = recipe.model_dump(exclude={"description": True, "nets": {"__all__": {"weights"}}})
    return stated | {"heads": {name: resolve_head(spec) for name, spec in recipe.heads.items()}}


def _same_weights(run: Run, name: str, net: NetSpec) -> bool:
    if net.weights and (file := Path(net.weights).expanduser()).is_file():
        return content_hash(file) == run.record.nets[name].weights_hash
    return net.weights == run.recipe.nets[name].weights


def _has_fitted(run: Run, heads: list[str]) -> bool:
    """`svm --cost` leaves a head that is fresh, but is not the recipe's."""
    extracted = run.is_ready and run.features_state == "done"
    return extracted and all(is_fitted_as(run, head, run.recipe.heads[head]) for head in heads)
