"""The command that writes a model, or its SVM's vectors, for use elsewhere."""

from pathlib import Path

import click

from pipeline.cli.options import (
    float32_option,
    head_option,
    open_model_run,
    open_run,
    repairing,
    run_option,
)
from pipeline.runtime.console import log


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(["libsvm"]),
    help="Write an SVM's vectors, and not the model. FILE is then a folder.",
)
@head_option
@float32_option
@run_option
@repairing
def export(
    file: Path, form: str | None, head: str | None, float32: bool, run_name: str | None
) -> None:
    """Write the model as one FILE.safetensors or FILE.onnx.

    With --format libsvm, write train.libsvm, test.libsvm and classes.txt, as the SVM sees them.
    """
    if form:
        _export_vectors(file, head, run_name)
        return
    if file.suffix.lower() not in (".safetensors", ".onnx"):
        raise click.UsageError(f"{file} must end in .safetensors or .onnx.")
    run = open_model_run(run_name)
    head = run.require_head(head)
    from pipeline.tagging.onnx_export import export_onnx
    from pipeline.tagging.predictor import Predictor

    write = export_onnx if file.suffix.lower() == ".onnx" else Predictor.save
    write(Predictor.from_run(run, head, float32), file)
    click.echo(f"{file}: head {head}, {file.stat().st_size / 1e6:.1f} MB")


def _export_vectors(folder: Path, head: str | None, run_name: str | None) -> None:
    run = open_run(run_name)
    from pipeline.experiments.libsvm import FILES, export_libsvm, svm_head

    log(f"Head: {(head := svm_head(run, head))}")
    command = export_libsvm(run, head, folder)
    for name in FILES:
        click.echo(click.format_filename(folder / name))
    log(f"LIBLINEAR fits the same SVM with: {command}")
