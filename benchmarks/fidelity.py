"""What a faster setting costs: two finished runs on the same images, side by side."""

import click
import numpy as np

from pipeline import load_features
from pipeline.datasets.split import names_only
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.results import Results
from pipeline.experiments.workspace import Workspace
from pipeline.heads.classifier import load_classifier
from pipeline.heads.tagger import fit_tagger
from pipeline.nets.siglip_text import TextEncoder


def top1(classifier, test):
    """Per cent of the table `test` that `classifier` gets right, as text."""
    labels = test.apply(classifier.head, classifier.inputs).argmax(1).numpy()
    return f"{100 * np.mean(labels == test.labels):.2f}"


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

    runs = [Workspace().open(run) for run in (exact, fast)]
    tests = [Results(run, stored_split(run)).table("test") for run in runs]
    classifiers = {
        f"{head}, fitted on {fitted_on}": load_classifier(run.head_path(head))
        for head in runs[0].fitted_heads()
        for fitted_on, run in zip(("exact", "fast"), runs, strict=True)
    }
    if siglip := runs[0].recipe.nets.get("siglip"):
        names = names_only(stored_split(runs[0]).classes, ())
        classifiers["Zero-shot"] = fit_tagger(TextEncoder(siglip), names, {}).classifier
    print("\n| Head | Top-1, exact | Top-1, fast |\n| --- | --- | --- |")
    for name, classifier in classifiers.items():
        print(f"| {name} | {' | '.join(top1(classifier, test) for test in tests)} |")


if __name__ == "__main__":
    main()
