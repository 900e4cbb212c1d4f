"""The commands that show what a run has achieved, and what is wrong with a dataset."""

import json
import re
from pathlib import Path
from typing import Any

import click

from pipeline.cli.options import (
    Output,
    float32_option,
    model_option,
    open_run,
    repairing,
    run_option,
)
from pipeline.cli.printing import aligned, comparison_lines, evaluation_lines, model_lines

TABLE_FORMATS = click.Choice(["text", "markdown", "csv", "latex"])
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.command()
@model_option
@click.option("--dataset", metavar="D", help="Labelled images to score --model on.")
@click.option("--split", type=click.IntRange(1), default=1, help="A benchmark's split, from 1.")
@click.option("--root", type=click.Path(path_type=Path), help="A local copy of the benchmark.")
@float32_option
@json_option
@run_option
@repairing
def evaluate(as_json: bool, run_name: str | None, **exported: Any) -> None:
    """Show the accuracy of the heads fitted so far, beside the paper's.

    With --model and --dataset, score an exported model on the dataset's test part, or on all of it
    if it has none. Classes are matched by name.
    """
    if exported["model"] and exported["dataset"] and not run_name:
        from pipeline.tagging.evaluate import evaluate_model

        summary, lines = evaluate_model(**exported), model_lines
    elif exported.pop("split") != 1 or any(exported.values()):
        raise click.UsageError("Give --model and --dataset together, and without --run.")
    else:
        run = open_run(run_name)
        from pipeline.experiments.steps import evaluate as step

        summary, lines = step.evaluate(run), evaluation_lines
    click.echo(json.dumps(summary) if as_json else "\n".join(lines(summary)))


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="A B...")
@click.option("--format", "form", type=TABLE_FORMATS, help="Print a table, also for two.")
@json_option
@run_option
@repairing
def compare(names: tuple[str, ...], form: str | None, as_json: bool, run_name: str | None) -> None:
    """Test whether the others are better than A, on the same test images.

    Each is a head of the current run, a run (for its default head), or RUN:HEAD, and may have
    wildcards, as in 'scene15-*:model-f'. More than two give one table, in which runs that differ
    only in seed and split share a row.
    """
    if form and as_json:
        raise click.UsageError("Give either --json or --format.")
    from pipeline.experiments.evaluation import compare as step
    from pipeline.experiments.evaluation.printout import FORMATS

    if len(names) == 2 and not form and not any(map(step.is_pattern, names)):
        result = step.compare(names[0], names[1], run_name)
        lines = comparison_lines(result)
    else:
        result = step.compare_many(names, run_name)
        lines = FORMATS[form or "text"](step.comparison_table(result))
    click.echo(json.dumps(result) if as_json else "\n".join(lines))


@click.command()
@click.option("--out", type=Output(), help="FILE.html, if not in the run.")
@run_option
@repairing
def report(out: Path | None, run_name: str | None) -> None:
    """Write a run's results as one HTML file that works offline."""
    run = open_run(run_name)
    from pipeline.experiments.steps import report as step

    click.echo(click.format_filename(step.report(run, out)))


def _numbers(_: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    numbers: set[int] = set()
    least = int(option.name == "splits")
    for part in text.split(",") if text is not None else ():
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not found or not least <= int(found[1]) <= int(found[2] or found[1]):
            raise click.BadParameter(f"give numbers from {least} to 9999, as in 1-3 or 1,4.")
        numbers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(numbers)


@click.command()
@click.argument("table", required=False)
@click.option("--dataset", metavar="D", help="One of the table's datasets, or any other.")
@click.option("--root", metavar="DIR", help="A local folder or archive of the benchmark.")
@click.option("--recipe", metavar="R", help="A recipe in place of the paper's protocol.")
@click.option("--weights", metavar="FILE", help="Starting weights of the fine-tuned net.")
@click.option("--set", "sets", multiple=True, metavar="KEY=VALUE", help="Change a setting.")
@click.option(
    "--splits", metavar="1-3", callback=_numbers, help="By default, all of a benchmark's."
)
@click.option("--seeds", metavar="0-2", callback=_numbers, help="By default, 0.")
@click.option("--dry-run", is_flag=True, help="Check the weights, estimate the work, and stop.")
@click.option("--no-run", is_flag=True, help="Print what is finished, and run nothing.")
@click.option("--force", is_flag=True, help="Replace runs whose recipe or dataset has changed.")
@click.option("--format", "form", type=TABLE_FORMATS, default="text")
@repairing
def reproduce(
    table: str | None, dry_run: bool, no_run: bool, force: bool, form: str, **overrides: Any
) -> None:
    """Run what a paper's table needs, and print it beside theirs.

    With no TABLE, list the tables.
    """
    from pipeline.experiments.evaluation.papers import TABLES

    if table is None:
        click.echo("\n".join(aligned([(name, found.title) for name, found in TABLES.items()])))
        return
    from pipeline.experiments.evaluation.printout import FORMATS
    from pipeline.experiments.reproduce.runs import Reproduction
    from pipeline.experiments.reproduce.table import Overrides, lay_out, paper_table
    from pipeline.training.distributed import process_group

    with process_group() as dist:
        runs = dist.run_on_main(lambda: Reproduction(lay_out(table, Overrides(**overrides))))
        if dry_run or not no_run:
            dist.run_on_main(lambda: click.echo("\n".join(runs.plan()), err=not dry_run))
        if not (dry_run or no_run):
            runs.run(force, dist)
        if dist.is_main and not dry_run:
            click.echo("\n".join(FORMATS[form](paper_table(table, runs.blocks, runs.finished))))


@click.command()
@run_option
def status(run_name: str | None) -> None:
    """List the runs with their progress or accuracy, and the next command."""
    from pipeline.experiments.status import status_lines

    for line in status_lines(run_name):
        click.echo(line)


@click.command()
@click.option(
    "--dataset",
    metavar="D",
    required=True,
    help="A folder, a CSV, hf:OWNER/NAME or a benchmark, as for `run`.",
)
@click.option(
    "--recipe", metavar="R", default="frozen-siglip", show_default=True, help="A frozen recipe."
)
@click.option("--split", type=click.IntRange(1), default=1, help="A benchmark's split, from 1.")
@click.option("--root", type=click.Path(path_type=Path), help="A local copy of the benchmark.")
@click.option("--out", type=Output(".csv"), help="FILE.csv, and not stdout.")
def audit(dataset: str, recipe: str, split: int, root: Path | None, out: Path | None) -> None:
    """List a dataset's likely wrong labels and its copies, worst first.

    The columns are path, problem, label, suggestion and score. The problem is conflict (copies
    with different labels), wrong-label, wrong-tag or near-duplicate. Of a folder with no labels,
    the copies are listed. The dataset is not changed.
    """
    from pipeline.tagging import audit as step

    step.audit(dataset, recipe, root, split, out)


COMMANDS = [evaluate, compare, report, reproduce, status, audit]
