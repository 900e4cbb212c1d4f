"""The command that checks a dataset's labels."""

from pathlib import Path

import click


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
