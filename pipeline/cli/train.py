"""The commands that make a model."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.options import (
    Output,
    features_options,
    open_run,
    repairing,
    request_options,
    run_option,
)
from pipeline.cli.predict import Paths, as_paths, extract_photos, refuse_cluster
from pipeline.cli.printing import evaluation_lines, fitted_line
from pipeline.runtime.console import is_main_process, log

if TYPE_CHECKING:
    from pipeline.experiments.run import Run
    from pipeline.training.distributed import DistContext


@contextmanager
def _finetuned(
    recipe: str | None, force: bool, extracts: bool = False, **options: Any
) -> Iterator[tuple["Run", "DistContext"]]:
    from pipeline.experiments.record import Request
    from pipeline.experiments.workspace import Workspace, default_recipe

    request = Request(recipe=recipe or default_recipe(options["dataset"]), **options)
    workspace = Workspace()
    run = workspace.run_of(request)
    log(f"Run: {run.name}")
    command = request.command() + (" --force" if force else "")
    with ExitStack() as processes:
        # Both are entered before the slow imports, in which a kill or a `status` may fall.
        if is_main_process():
            processes.enter_context(workspace.claiming(run))
        with workspace.making(run, command) if is_main_process() else nullcontext():
            from pipeline.experiments.steps.finetune import finetune
            from pipeline.training.distributed import process_group

            dist = processes.enter_context(process_group())
            finetune(run, request, force, dist, extracts)
        yield run, dist
    if dist.is_main:
        run.end_forcing()


def _finetune_and_name_nets(**options: Any) -> None:
    with _finetuned(**options) as (run, dist):
        for net in run.recipe.nets if dist.is_main else ():
            click.echo(f"{net}: {run.net_path(net)}")


@click.command()
@request_options()
@repairing
def finetune(**options: Any) -> None:
    """Fine-tune a recipe's nets on a dataset, as the current run."""
    _finetune_and_name_nets(**options)


@click.command()
@request_options(dataset="places365")
@repairing
def pretrain(recipe: str | None, **options: Any) -> None:
    """Train a PlacesNet on Places365. The result loads as --weights."""
    _finetune_and_name_nets(recipe=recipe or "placesnet", **options)


@click.command("extract-features")
@click.argument("paths", nargs=-1, type=click.Path(), callback=as_paths)
@click.option(
    "--out", type=Output(".parquet", ".npy"), help="Also write the vectors: FILE.parquet or .npy."
)
@features_options
@repairing
def extract_features(paths: Paths, run_name: str | None, **source: Any) -> None:
    """Write each net's features and logits to HDF5.

    With PATHS, store the features of those photos for `predict`: with the nets of --model or of
    the run, or else with SigLIP 2, which also serves --labels and `search`.
    """
    if paths:
        extract_photos(paths, run_name=run_name, **source)
        return
    if any(source.values()):
        raise click.UsageError("--out, --model, --siglip, --head and --float32 need images' PATHS.")
    refuse_cluster()
    run = open_run(run_name)
    from pipeline.experiments.steps import extract
    from pipeline.training.distributed import process_group

    with process_group() as dist:
        extract.extract_features(run, dist)
        for net in run.recipe.nets if dist.is_main else ():
            click.echo(f"{net}: {run.features_folder(net)}")


@click.command()
@click.option("--bias", type=float, help="LIBLINEAR's -B; below 0 for none.")
@click.option("--cost", type=click.FloatRange(0, min_open=True), help="LIBLINEAR's C.")
@click.option("--solver", type=click.Choice(["liblinear", "gram"]), help="Both reach one optimum.")
@click.option(
    "--features",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An .npz of x_train, y_train, x_test and y_test, in place of a run.",
)
@run_option
@repairing
def svm(features: Path | None, run_name: str | None, **options: Any) -> None:
    """Fit the linear SVMs on the stored features.

    G-MS2F's is Model-F: one SVM on the joined features of the net's three stages. Options left out
    come from the recipe. The fit before is kept, under a name such as model-f@cost=1.
    """
    from pipeline.experiments.steps.svm import fit_svms, score_arrays

    given = {key: value for key, value in options.items() if value is not None}
    if not all(math.isfinite(given.get(key, 0)) for key in ("bias", "cost")):
        raise click.UsageError("--bias and --cost must be finite.")
    if features:
        click.echo(json.dumps({"top1": score_arrays(features, **given)}))
    else:
        _print_fitted(fit_svms(open_run(run_name), **given), "SVM")


@click.command()
@click.option("--head", "heads", multiple=True, metavar="NAME", help="Only these heads.")
@run_option
@repairing
def fuse(heads: tuple[str, ...], run_name: str | None) -> None:
    """Fit the heads that are not SVMs.

    A head is a classifier on the stored features. Among these are FOSNet's fusions and G-MS2F's
    Model-S, which multiplies the probabilities of the net's three stages.
    """
    run = open_run(run_name)
    from pipeline.experiments.steps import fit as step

    _print_fitted(step.fuse(run, heads), "fusion")


def _print_fitted(heads: dict[str, dict], kind: str) -> None:
    for name, info in heads.items():
        click.echo(fitted_line(name, info))
    if not heads:
        click.echo(f"This recipe has no {kind} heads.", err=True)


@click.command("run")
@request_options()
@repairing
def run_all(**options: Any) -> None:
    """Every step in turn, from images to accuracy and a report."""
    with _finetuned(extracts=True, **options) as (run, dist):
        from pipeline.experiments.steps.evaluate import evaluate
        from pipeline.experiments.steps.extract import extract_features
        from pipeline.experiments.steps.fit import fit_remaining
        from pipeline.experiments.steps.report import report

        extract_features(run, dist)
        if dist.is_main:
            dist.use_all_cores()
            fit_remaining(run)
            click.echo("\n".join(evaluation_lines(summary := evaluate(run))))
            log(f"Report: {click.format_filename(report(run, summary=summary))}")


COMMANDS = [run_all, finetune, pretrain, extract_features, svm, fuse]
