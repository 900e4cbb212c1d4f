"""The commands `predict`, `search` and `cam`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import pipeline
from pipeline.cli.options import (
    Output,
    float32_option,
    head_option,
    labels_option,
    model_option,
    open_run,
    precision_option,
    repairing,
    run_option,
    siglip_option,
    tagger_options,
    top_k_option,
)
from pipeline.runtime.addresses import is_address
from pipeline.runtime.console import log

if TYPE_CHECKING:
    from pipeline.tagging.predictor import Predictor

Paths = tuple[Any, ...]  # each a Path, or an address as text
ONE_MODEL = "Give only one of --model, --labels, --tags or --siglip, and a run's --run or --head."
no_store_option = click.option(
    "--no-store", is_flag=True, help="Use the stored features, and add nothing to the store."
)


def as_paths(_context: object, _parameter: object, given: tuple[str, ...]) -> Paths:
    """The arguments `given` as Paths, but for addresses, which a Path would change.

    It stops if none exists. A missing file among others only gets an error row.
    """
    paths = tuple(each if is_address(each) else Path(each) for each in given)
    if paths and "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise click.UsageError(
            "Under torchrun each process would take every image: run the command once, which "
            "uses every core, or give --cluster for several machines."
        )
    if paths and not any(is_address(path) or os.path.lexists(path) for path in paths):
        raise click.UsageError(f"There is no file or folder {paths[0]}.")
    return paths


paths_argument = click.argument(
    "paths", nargs=-1, required=True, type=click.Path(), callback=as_paths
)


def label_names(text: str, option: str = "--labels") -> list[str]:
    """The labels that `--labels` gives as `text`: between commas, or in a file."""
    from pipeline.datasets.readers.listing import class_name
    from pipeline.datasets.readers.lists import read_labels

    if os.path.isfile(text):  # noqa: PTH113 (Path raises on a text too long for a file name)
        return read_labels(Path(text))
    if "," not in text:
        raise click.UsageError(f"{option} {text} is neither a file nor labels between commas.")
    return [class_name(label) for label in text.split(",") if label.strip()]


def tag_names(text: str | None) -> list[str]:
    """The tags that `--tags` gives as `text`. One needs no comma, unless it looks like a file."""
    is_word = text is not None and not os.path.splitext(text)[1] and not os.path.isfile(text)  # noqa: PTH113, PTH122
    return [] if text is None else label_names(f"{text}," if is_word else text, "--tags")


def _trained(
    model: Path | None,
    run_name: str | None,
    head: str | None,
    siglip: str | None,
    float32: bool,
    onnx: bool = False,
) -> "Predictor | None":
    """The exported model or the run that the options name, or else the current run, if any."""
    from pipeline.experiments.dataset import looks_changed
    from pipeline.experiments.workspace import Workspace

    if sum(map(bool, (model, run_name or head, siglip))) > 1:
        raise click.UsageError(ONE_MODEL)
    if model and onnx and model.suffix.lower() == ".onnx":
        from pipeline.tagging.onnx_predictor import OnnxPredictor

        return OnnxPredictor(model)
    if model:
        return pipeline.Predictor.load(model, float32, lazy=True)
    if siglip or not (run_name or head or Workspace().current()[0]):
        return None
    run = open_run(run_name)
    if run.is_ready and looks_changed(run):
        log(
            "The dataset's files were touched after this model was trained. The model is used as "
            f"it is. To bring it up to date: {run.record.request.command('run')}"
        )
    log(f"Head: {run.require_head(head)}")
    return pipeline.Predictor.from_run(run, head, float32, lazy=True)


def choose_predictor(
    labels: str | None,
    float32: bool = False,
    closed_set: bool = False,
    tags: str | None = None,
    **source: Any,
) -> tuple["Predictor", dict[str, str]]:
    """The model that the options name and, for the Places categories, indoor or outdoor."""
    is_named = labels is not None or tags is not None
    if is_named and (source["model"] or source["run_name"] or source["head"]):
        raise click.UsageError(ONE_MODEL)
    if not is_named and (trained := _trained(float32=float32, **source)):
        trained.classifier.rejects_unfamiliar &= not closed_set
        return trained, {}

    from pipeline.datasets.benchmarks.catalogue import places_categories
    from pipeline.tagging.zero_shot import zero_shot_predictor

    if not is_named:
        log("No run, --model or --labels: tagging with the 365 Places categories.")
    settings = {} if is_named else places_categories()
    names = list(settings) if labels is None else label_names(labels)
    predictor = zero_shot_predictor(names, float32, closed_set, source["siglip"], tag_names(tags))
    return predictor, settings


def extract_photos(paths: Paths, out: Path | None, float32: bool, **source: Any) -> None:
    """Store the features that `predict` would need for `paths`, given the same `source`."""
    trained = _trained(float32=float32, onnx=not out, **source)
    from pipeline.heads.calibration import embedding_inputs
    from pipeline.tagging import photo_features, zero_shot
    from pipeline.tagging.search import FEATURE

    siglip = zero_shot.DualEncoder(source["siglip"], float32)
    encoders = trained.encoders if trained else {"siglip": siglip.image_encoder()}
    names = embedding_inputs(trained.classifier.head.inputs) if trained and out else [FEATURE]
    summary = photo_features.extract_photos(encoders, paths, names, out, _cluster())
    click.echo(summary, err=out is not None)


def _cluster() -> str | None:
    return click.get_current_context().obj


def refuse_cluster() -> None:
    """Stop if --cluster was typed for a command that would ignore it. Its variable may stay set."""
    source = click.get_current_context().find_root().get_parameter_source("cluster")
    if source is click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("--cluster is for predict, search and extract-features PATH.")


@click.command()
@paths_argument
@tagger_options
@click.option(
    "--out",
    type=Output(".csv", ".jsonl", ".parquet"),
    help="FILE.csv, .jsonl or .parquet, and not stdout.",
)
@top_k_option
@precision_option
@click.option("--xmp", is_flag=True, help="Write each tag to a sidecar, such as photo.jpg.xmp.")
@click.option(
    "--sort-into",
    metavar="DIR",
    type=Output(),
    help="Make a folder of links for each class and tag.",
)
@click.option(
    "--replace-keywords", is_flag=True, help="Also withdraw keywords and links of other classes."
)
@no_store_option
@repairing
def predict(paths: Paths, no_store: bool, **options: Any) -> None:
    """Label image files, folder trees, addresses, and lists of them (.txt, .csv, .parquet).

    Each image goes through the nets once. Its features are stored, so that tagging it again,
    also with other labels or a new head on the same nets, takes almost no time.
    """
    keys = ("out", "top_k", "precision", "xmp", "sort_into", "replace_keywords")
    outputs = {key: options.pop(key) for key in keys}
    if options["closed_set"] and outputs["precision"]:
        raise click.UsageError('--precision needs the answer "unknown": leave --closed-set out.')
    if outputs["replace_keywords"] and not (outputs["xmp"] or outputs["sort_into"]):
        raise click.UsageError("--replace-keywords needs --xmp or --sort-into.")
    from pipeline.store.cache import read_only_cache

    with read_only_cache(no_store):
        predictor, settings = choose_predictor(**options, onnx=True)
        from pipeline.tagging import predict as step

        step.predict(
            predictor, paths, step.Options(**outputs, settings=settings, cluster=_cluster())
        )


@click.command()
@paths_argument
@click.option("--text", metavar="PHRASE", help='What to look for, such as "red barn".')
@click.option("--like", multiple=True, metavar="PATH", help="An example, or a folder. Repeatable.")
@click.option("--top", type=click.IntRange(1), default=20, show_default=True, help="Rows to list.")
@click.option("--out", type=Output(".csv"), help="FILE.csv, and not stdout.")
@siglip_option
@no_store_option
@float32_option
def search(paths: Paths, no_store: bool, **options: Any) -> None:
    """List the images that are most like a phrase or some examples."""
    text, like = (options["text"] or "").strip(), options["like"]
    if bool(text) == bool(like):
        raise click.UsageError("Give either --text PHRASE or --like IMAGE.")
    from pipeline.store.cache import read_only_cache
    from pipeline.tagging import inputs, search, zero_shot

    with read_only_cache(no_store):
        model = zero_shot.DualEncoder(options["siglip"], options["float32"])
        query = text or inputs.gather(like).files
        search.search(model, paths, query, options["top"], options["out"], _cluster())


@click.command()
@paths_argument
@click.option("--out", type=Output(file_okay=False), default="cam", help="A folder.")
@click.option("--class", "label", metavar="NAME", help="A class other than the predicted one.")
@model_option
@labels_option
@siglip_option
@head_option
@run_option
@repairing
def cam(paths: tuple[Path, ...], out: Path, label: str | None, **source: Any) -> None:
    """Draw class activation maps over images."""
    predictor, _ = choose_predictor(**source)
    from pipeline.tagging.activation_maps import draw_maps

    failures = 0
    for file, outcome, target in draw_maps(predictor, paths, out, label):
        line = f"{click.format_filename(file)}: {outcome}"
        click.echo(f"{line}: {click.format_filename(target)}" if target else line, err=not target)
        failures += target is None
    if failures:
        raise click.ClickException(f"{failures} image(s) could not be read.")


COMMANDS = [predict, search, cam]
