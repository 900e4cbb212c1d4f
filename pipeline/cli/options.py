"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from pipeline.experiments.run import Run

# torchrun takes --run for a short form of its own --run-path, so there the long name is needed.
run_option = click.option(
    "--run", "--run-name", "run_name", metavar="NAME", help="A run other than the current."
)
head_option = click.option("--head", metavar="NAME", help="A head other than the run's default.")
model_option = click.option(
    "--model", type=click.Path(path_type=Path), help="An exported model, in place of a run."
)
siglip_option = click.option(
    "--siglip",
    metavar="OWNER/NAME",
    help="Another SigLIP 2 model on the hub, such as google/siglip2-large-patch16-256.",
)
float32_option = click.option(
    "--float32", is_flag=True, help="Run the nets in float32, not in int8 or mixed precision."
)


def repairing(command: Callable[..., None]) -> Callable[..., None]:
    """Let `command` remake the damaged files that it meets, where they can be recomputed."""

    @wraps(command)
    def repaired(**options: Any) -> None:
        from pipeline.experiments.repair import with_repairs

        with_repairs(lambda: command(**options))

    return repaired


def request_options(dataset: str | None = None) -> Callable:
    """The options of `finetune`. `dataset` is the default, if there is one."""
    default: dict[str, Any] = {"default": dataset} if dataset else {"required": True}
    options = [
        click.option(
            "--dataset",
            metavar="D",
            help="scene15, mit67, sun397, places365, places365-challenge, sample, a folder, "
            "a CSV or hf:OWNER/NAME.",
            **default,
        ),
        click.option("--recipe", metavar="R", help="A recipe's name, or a TOML file."),
        click.option("--split", type=click.IntRange(1), default=1, help="Counts from 1."),
        click.option("--root", metavar="DIR", help="A local folder or archive of the benchmark."),
        click.option("--weights", metavar="FILE", help="Starting weights of the fine-tuned net."),
        click.option("--set", "sets", multiple=True, metavar="KEY=VALUE", help="Change a setting."),
        click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0),
        click.option("--name", metavar="RUN", help="The run's name."),
        click.option("--force", is_flag=True, help="Replace a finished fine-tune."),
    ]

    def decorate(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def open_run(name: str | None) -> "Run":
    """The run `name`, or else the current one. Its name goes to stderr."""
    from pipeline.experiments.workspace import Workspace
    from pipeline.runtime.console import log

    run = Workspace().open(name)
    log(f"Run: {run.name}")
    return run


def open_model_run(name: str | None) -> "Run":
    """Open a run to use its model. A changed dataset gets a warning, and is not refused."""
    from pipeline.experiments.dataset import looks_changed
    from pipeline.runtime.console import log

    run = open_run(name)
    if run.is_ready and looks_changed(run):
        log(
            "The dataset's files were touched after this model was trained. The model is used as "
            f"it is. To bring it up to date: {run.record.request.command('run')}"
        )
    return run
