"""What a faster setting costs: two finished runs on the same images, side by side."""

import click
import numpy as np

from pipeline import load_features
from pipeline.steps.evaluate import evaluate
from pipeline.store.workspace import Workspace


@click.command(help=__doc__)
@click.argument("exact")
@click.argument("fast")
def main(exact: str, fast: str) -> None:
    """Print the cosines between the features of the runs `exact` and `fast`, and their top-1."""
    first, second = (load_features("test", run) for run in (exact, fast))
    if first.paths != second.paths:
        raise click.ClickException("The two runs have different test images.")
    print("| Output | Mean cosine | Least cosine |\n| --- | --- | --- |")
    for name, values in first.arrays.items():
        a, b = (v / np.linalg.norm(v, axis=2, keepdims=True) for v in (values, second.arrays[name]))
        print(f"| {name} | {np.vecdot(a, b).mean():.5f} | {np.vecdot(a, b).min():.5f} |")
    before, after = (evaluate(Workspace().open(run))["heads"] for run in (exact, fast))
    print("\n| Head | Top-1, exact | Top-1, fast |\n| --- | --- | --- |")
    for name, head in before.items():
        print(f"| {name} | {head['top1']:.2f} | {after[name]['top1']:.2f} |")


if __name__ == "__main__":
    main()
