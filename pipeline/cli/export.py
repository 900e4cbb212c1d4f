"""The commands that write a model or its SVM's vectors for use elsewhere, and that serve it."""

import os
from pathlib import Path
from typing import Any

import click

from pipeline.cli.options import (
    Output,
    float32_option,
    open_run,
    precision_option,
    repairing,
    tagger_options,
    top_k_option,
)
from pipeline.cli.predict import choose_predictor
from pipeline.runtime.console import log
from pipeline.runtime.threads import share_one_heap


@click.command()
@click.argument("file", type=Output())
@click.option(
    "--format",
    "form",
    type=click.Choice(["libsvm"]),
    help="Write an SVM's vectors, and not the model. FILE is then a folder.",
)
@tagger_options
@repairing
def export(file: Path, form: str | None, **source: Any) -> None:
    """Write the model as one FILE.safetensors or FILE.onnx.

    That is the run's, a zero-shot one for --labels and --tags, or the .safetensors of --model.

    With --format libsvm, write train.libsvm, test.libsvm and classes.txt, as the SVM sees them.
    """
    has_other = any(source[key] is not None for key in ("model", "labels", "tags", "siglip"))
    if form and has_other:
        raise click.UsageError("--format libsvm writes a run's vectors: give only --run or --head.")
    if form:
        _export_vectors(file, source["head"], source["run_name"])
        return
    if file.suffix.lower() not in (".safetensors", ".onnx"):
        raise click.UsageError(f"{file} must end in .safetensors or .onnx.")
    from pipeline.experiments.workspace import Workspace

    if not has_other:
        Workspace().open(source["run_name"])  # with no run, `predict` would take Places' categories
    predictor = choose_predictor(**source)[0]
    if file.suffix.lower() == ".onnx":
        from pipeline.tagging.onnx_export import export_onnx

        export_onnx(predictor, file)
    else:
        predictor.save(file)
    click.echo(f"{file}: {file.stat().st_size / 1e6:.1f} MB")


@click.command()
@click.option("--model", type=click.Path(path_type=Path), required=True, help="Either export.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Where to listen.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="8000; 0 for a free one.")
@click.option("--threads", type=click.IntRange(1), help="Images at a time; by default one a core.")
@top_k_option
@precision_option
@float32_option
def serve(model: Path, host: str, port: int, threads: int | None, **options: Any) -> None:
    """Answer POST /predict, whose body is an image file, with predict's columns as JSON.

    The address goes to stdout once the model is ready. There is also GET /health.
    """
    share_one_heap()
    from pipeline.tagging import serving

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    app = serving.application(serving.load_answerer(model, **options), threads or cores or 1)
    with serving.listen(host, port) as listener:
        click.echo(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        serving.web_server(app).run([listener])


def _export_vectors(folder: Path, head: str | None, run_name: str | None) -> None:
    run = open_run(run_name)
    from pipeline.experiments.libsvm import FILES, export_libsvm, svm_head

    log(f"Head: {(head := svm_head(run, head))}")
    command = export_libsvm(run, head, folder)
    for name in FILES:
        click.echo(click.format_filename(folder / name))
    log(f"LIBLINEAR fits the same SVM with: {command}")
