"""The commands that show what a run has achieved, and what is wrong with a dataset."""

import json
import re
from pathlib import Path
from typing import Any

import click

from pipeline.cli.options import float32_option, model_option, open_run, repairing, run_option
from pipeline.cli.printing import (
    aligned,
    comparison_lines,
    evaluation_lines,
    model_lines,
    status_lines,
)
from pipeline.runtime.errors import UserError

TABLE_FORMATS = click.Choice(["text", "markdown", "csv", "latex"])
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.command()
@model_option
@click.option("--dataset", metavar="D", help="Labelled pictures to score --model on.")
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
    from pipeline.experiments.evaluation.comparison import comparison_table
    from pipeline.experiments.evaluation.printout import FORMATS

    if len(names) == 2 and not form and not any(map(step.is_pattern, names)):
        result = step.compare(names[0], names[1], run_name)
        lines = comparison_lines(result)
    else:
        result = step.compare_many(names, run_name)
        lines = FORMATS[form or "text"](comparison_table(result))
    click.echo(json.dumps(result) if as_json else "\n".join(lines))


@click.command()
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE.html",
    help="If not in the run's folder.",
)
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
@click.option("--dry-run", is_flag=True, help="Say what would be downloaded and trained, and stop.")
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
    if table is None:
        from pipeline.experiments.evaluation.papers import TABLES

        click.echo("\n".join(aligned([(name, found.title) for name, found in TABLES.items()])))
        return
    from pipeline.experiments.evaluation.printout import FORMATS
    from pipeline.experiments.reproduce.layout import Overrides
    from pipeline.experiments.reproduce.paper_table import paper_table
    from pipeline.experiments.reproduce.runner import Reproduction

    reproduction = Reproduction(table, Overrides(**overrides))
    if dry_run or not no_run:
        click.echo("\n".join(reproduction.plan()), err=not dry_run)
    if dry_run:
        return
    if not no_run:
        reproduction.run(force)
    click.echo("\n".join(FORMATS[form](paper_table(reproduction.filled()))))


@click.command()
@run_option
def status(run_name: str | None) -> None:
    """List the runs with their progress or accuracy, and the next command."""
    from pipeline.experiments import status as step
    from pipeline.experiments.workspace import Workspace

    workspace = Workspace()
    chosen, next_command = (
        (workspace.open(run_name).name, None) if run_name else workspace.current()
    )
    is_live = False
    if chosen and next_command and (is_live := workspace.run(chosen).is_in_use):
        next_command = None
    elif next_command:
        click.echo(f"The last finetune, of run {chosen}, did not finish.")
        chosen = None
    for run in workspace.runs():
        try:
            found = step.status(run, check_images=run.name == chosen)
        except UserError as error:
            if run.name == chosen:
                raise
            click.echo(f"  {run.name}\n    {error}")
            continue
        click.echo(f"{'*' if run.name == chosen else ' '} {run.name}")
        click.echo("\n".join(f"    {line}" for line in status_lines(found)))
        if run.name == chosen:
            next_command, is_live = found.next_command, is_live or found.is_live
    if is_live:
        click.echo(f"Run {chosen} is under way: wait for it.")
        return
    if next_command is None:
        click.echo(f"There is no current run in {workspace.folder}.")
    click.echo(f"Next: {next_command or 'pipeline run --dataset sample'}")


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
@click.option("--out", type=click.Path(path_type=Path), help="FILE.csv, and not stdout.")
def audit(dataset: str, recipe: str, split: int, root: Path | None, out: Path | None) -> None:
    """List a dataset's likely wrong labels and its copies, worst first.

    The columns are path, problem, label, suggestion and score. The problem is conflict (copies
    with different labels), wrong-label or near-duplicate. The dataset is not changed.
    """
    if out and out.suffix.lower() != ".csv":
        raise click.UsageError(f"--out {out} must end in .csv.")
    from pipeline.tagging import audit as step

    step.audit(dataset, recipe, root, split, out)


COMMANDS = [evaluate, compare, report, reproduce, status, audit]
