"""The commands that put a model to work."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.options import head_option, open_run, run_option
from pipeline.runtime.console import log

if TYPE_CHECKING:
    from pipeline.inference.predictor import Predictor
    from pipeline.store.run import Run

model_option = click.option(
    "--model", type=click.Path(path_type=Path), help="An exported .safetensors, in place of a run."
)
labels_option = click.option(
    "--labels", metavar="A,B,C|FILE", help="Tag by these labels, with SigLIP and no training."
)
paths_argument = click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))


def _labels(text: str) -> list[str]:
    from pipeline.data.readers.lists import class_name, read_labels

    if os.path.isfile(text):  # noqa: PTH113 (Path raises on a text too long for a file name)
        return read_labels(Path(text))
    if "," not in text:
        raise click.UsageError(f"--labels {text} is neither a file nor labels between commas.")
    return [class_name(label) for label in text.split(",") if label.strip()]


def _open_model_run(name: str | None) -> "Run":
    """A model stays usable when its dataset changes: one new picture must not cost a fine-tune."""
    from pipeline.steps.dataset import looks_changed

    run = open_run(name)
    if run.is_ready and looks_changed(run):
        log(
            "The dataset's files were touched after this model was trained, and it knows nothing "
            f"of that. To bring it up to date: {run.record.request.command('run')}"
        )
    return run


def _predictor(
    model: Path | None,
    labels: str | None,
    run_name: str | None,
    head: str | None,
    float32: bool = False,
) -> tuple["Predictor", dict[str, str]]:
    """The model that the options name and, for the Places categories, indoor or outdoor."""
    from pipeline.store.workspace import Workspace

    sources = [model is not None, labels is not None, bool(run_name or head)]
    if sum(sources) > 1:
        raise click.UsageError("Give only one of --model, --labels and a run's --run or --head.")
    run = None
    if run_name or head or (not any(sources) and Workspace().current()[0]):
        run = _open_model_run(run_name)
        log(f"Head: {run.require_head(head)}")

    from pipeline.inference.predictor import Predictor

    if model:
        return Predictor.load(model, float32), {}
    if run:
        return Predictor.from_run(run, head, float32), {}

    from pipeline.data.datasets.places import places_categories
    from pipeline.inference.zero_shot import zero_shot_predictor

    if labels is not None:
        return zero_shot_predictor(_labels(labels), float32), {}
    log("No run, --model or --labels: tagging with the 365 Places categories.")
    settings = places_categories()
    return zero_shot_predictor(list(settings), float32), settings


def _require_suffix(path: Path | None, *suffixes: str) -> None:
    if path and path.suffix.lower() not in suffixes:
        raise click.UsageError(f"{path} must end in {' or '.join(suffixes)}.")


def _require_present(paths: tuple[Path, ...]) -> None:
    """Among others a missing file gets its error row. If all are missing, it is a slip."""
    if not any(map(os.path.lexists, paths)):
        raise click.UsageError(f"There is no file or folder {paths[0]}.")


@click.command()
@paths_argument
@model_option
@labels_option
@click.option("--out", type=click.Path(path_type=Path), help="FILE.csv or FILE.jsonl; resumable.")
@head_option
@click.option("--top-k", type=click.IntRange(1), default=1, help="List this many classes.")
@click.option(
    "--precision",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help='Answer "unknown" where needed for this share of the other answers to be right.',
)
@click.option("--float32", is_flag=True, help="Do without mixed precision.")
@run_option
def predict(
    paths: tuple[Path, ...], out: Path | None, top_k: int, precision: float | None, **source: Any
) -> None:
    """Label image files, folder trees, and lists of them (.txt, .csv)."""
    _require_suffix(out, ".csv", ".jsonl")
    _require_present(paths)
    predictor, settings = _predictor(**source)
    from pipeline.steps import predict as stage

    stage.predict(predictor, paths, out, top_k, precision, settings)


@click.command()
@paths_argument
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), default="cam", help="A folder."
)
@click.option("--class", "label", metavar="NAME", help="A class other than the predicted one.")
@model_option
@labels_option
@head_option
@run_option
def cam(paths: tuple[Path, ...], out: Path, label: str | None, **source: Any) -> None:
    """Draw class activation maps over pictures."""
    _require_present(paths)
    predictor, _ = _predictor(**source)
    from pipeline.steps.cam import draw_maps

    failures = 0
    for file, outcome, target in draw_maps(predictor, paths, out, label):
        line = f"{click.format_filename(file)}: {outcome}"
        click.echo(f"{line}: {click.format_filename(target)}" if target else line, err=not target)
        failures += target is None
    if failures:
        raise click.ClickException(f"{failures} picture(s) could not be read.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@head_option
@run_option
def export(file: Path, head: str | None, run_name: str | None) -> None:
    """Write the model as one FILE.safetensors or FILE.onnx."""
    _require_suffix(file, ".safetensors", ".onnx")
    run = _open_model_run(run_name)
    head = run.require_head(head)
    from pipeline.inference.predictor import Predictor
    from pipeline.steps import export as stage

    stage.export(Predictor.from_run(run, head), file)
    click.echo(f"{file}: head {head}, {file.stat().st_size / 1e6:.1f} MB")


COMMANDS = [predict, cam, export]
