"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.runtime.addresses import is_address
from pipeline.runtime.console import log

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
labels_option = click.option(
    "--labels", metavar="A,B,C|FILE", help="Tag by these labels, with SigLIP 2 and no training."
)
tags_option = click.option(
    "--tags", metavar="A,B|FILE", help="Free-standing tags, of which an image may have any number."
)
top_k_option = click.option(
    "--top-k", type=click.IntRange(1), default=1, help="List this many classes."
)
precision_option = click.option(
    "--precision",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help='Answer "unknown" where needed for this share of the other answers to be right.',
)
closed_set_option = click.option("--closed-set", is_flag=True, help='Never answer "unknown".')


class Output(click.Path):
    """A place to write to: no address, and with one of the `suffixes` if there are any."""

    def __init__(self, *suffixes: str, **options: Any) -> None:
        super().__init__(path_type=Path, **options)
        self.suffixes = suffixes

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        """`value` as a Path. That of an address would name a local folder, such as `s3:`."""
        if is_address(value):
            self.fail("it takes a local file or folder: write one, and upload it.", param, ctx)
        if self.suffixes and Path(value).suffix.lower() not in self.suffixes:
            self.fail(f"{value} must end in {' or '.join(self.suffixes)}.", param, ctx)
        return super().convert(value, param, ctx)


def together(*options: Callable) -> Callable:
    """One decorator for all of `options`, in this order."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


# The ways to name a model, for `choose_predictor`.
features_options = together(model_option, siglip_option, head_option, float32_option, run_option)
tagger_options = together(labels_option, tags_option, closed_set_option, features_options)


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
    return together(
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
    )


def open_run(name: str | None) -> "Run":
    """The run `name`, or else the current one. Its name goes to stderr."""
    from pipeline.experiments.workspace import Workspace

    run = Workspace().open(name)
    log(f"Run: {run.name}")
    return run
