"""The `pipeline` command: parse, call a step, print. Heavy imports happen inside commands."""

import os
import warnings
from pathlib import Path

import click

from pipeline.cli import evaluate, predict, review, store, train
from pipeline.cli.exits import Commands, stop_promptly
from pipeline.runtime.device_option import VARIABLE, requesting_device
from pipeline.runtime.threads import keep_freed_memory

# Libraries read these when they are imported.
ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    # Idle threads otherwise spin for milliseconds, which ruins speed on a machine that is shared.
    "GOMP_SPINCOUNT": "10000",
}


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="scene-pipeline")
@click.option(
    "--device",
    envvar=VARIABLE,
    show_envvar=True,
    metavar="DEVICE",
    help="Where nets and fusion heads run: cpu, cuda, cuda:N or mps. The default, auto, takes a "
    "GPU if one works.",
)
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    envvar="PIPELINE_PLUGINS",
    show_envvar=True,
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python file that registers your own heads, losses or backbones.",
)
@click.pass_context
def cli(context: click.Context, device: str | None, plugins: tuple[Path, ...]) -> None:
    """Scene recognition: fine-tune, dump features to HDF5, classify.

    A head is a classifier on a net's stored features, such as an SVM. G-MS2F has two: Model-S
    multiplies the probabilities of a net's three stages, and Model-F is an SVM on their features.

    Start with: pipeline run --dataset sample
    """
    if device is not None:
        context.with_resource(requesting_device(device))
    for path in plugins:
        from pipeline.config.registry import load_plugin

        load_plugin(path)


for command in (
    *train.COMMANDS,
    *evaluate.COMMANDS,
    *predict.COMMANDS,
    review.review,
    store.store,
):
    cli.add_command(command)


def main() -> None:
    """The console script: set the process up, then run `cli`."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # on odd metadata, naming no file
    keep_freed_memory()
    stop_promptly()
    cli(prog_name="pipeline")
