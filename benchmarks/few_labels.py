"""Top-1 against the number of labels a class, from the stored features of a finished run.

pipeline run --dataset D --recipe frozen-siglip --name few
python -m benchmarks.few_labels few
"""

from collections import defaultdict
from dataclasses import replace

import click
import numpy as np

from pipeline.datasets.split import names_only
from pipeline.datasets.splitting import draw_per_class, fold_numbers
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.results import Results
from pipeline.experiments.workspace import Workspace
from pipeline.heads.base import resolve_head
from pipeline.heads.table import FitData
from pipeline.heads.tagger import fit_tagger
from pipeline.nets.siglip_text import TextEncoder

SAMPLES = (1, 2, 3)


def top1(head, test):
    """Per cent of the table `test` that `head` gets right."""
    return 100 * np.mean(test.apply(head, head.inputs).argmax(1).numpy() == test.labels)


def with_few_labels(data, rows, count, sample):
    """`data`, whose training images are `rows`, with only `count` of them a class."""
    kept = draw_per_class(replace(rows, paths=range(len(rows))), count, sample)[0]
    folds = fold_numbers(kept, data.recipe.folds) if count > 1 else None
    nothing = data.val.take(np.arange(0))
    return replace(data, train=data.train.take(np.array(kept.paths)), val=nothing, folds=folds)


def namings(classes, sample):
    """Class names that fit, that mean nothing, that mislead, and a mixture."""
    order = np.random.default_rng(sample).permutation(len(classes))
    numbers = [str(place + 1) for place in np.argsort(order)]
    successor = dict(zip(order, np.roll(order, -1), strict=True))  # no class keeps its own name
    pairs = zip(classes, numbers, strict=True)
    return {
        "Anchored": classes,
        "Anchored, numbers for names": numbers,
        "Anchored, shuffled names": [classes[successor[label]] for label in range(len(classes))],
        "Anchored, numbers for half": [name if int(n) % 2 else n for name, n in pairs],
    }


def accuracies(data, rows, test, count):
    """Each method's top-1 on `test` at `count` labels a class, as the mean over `SAMPLES`."""
    recipe, found = data.recipe, defaultdict(list)
    named = fit_tagger(TextEncoder(recipe.nets["siglip"]), names_only(data.classes, ()), {})
    found["Zero-shot"].append(top1(named.classifier.head, test))
    for sample in SAMPLES:
        few = with_few_labels(data, rows, count, sample)
        cls, settings = resolve_head(recipe.heads["siglip"])
        found["SVM"].append(top1(cls.cross_fit(settings, few)[0], test))
        cls, settings = resolve_head(recipe.heads["anchored"])
        for method, names in namings(data.classes, sample).items():
            head = cls.fitted(settings, replace(few, classes=tuple(names)))
            found[method].append(top1(head, test))
    return {method: np.mean(values) for method, values in found.items()}


def print_table(data, rows, test, counts):
    """Print `accuracies` as Markdown, with a column for each of `counts`."""
    columns = [accuracies(data, rows, test, count) for count in counts]
    lines = [["Labels a class", *map(str, counts)], ["---"] * (1 + len(counts))]
    lines += [[method, *(f"{each[method]:.2f}" for each in columns)] for method in columns[0]]
    for cells in lines:
        click.echo(f"| {' | '.join(cells)} |")


@click.command(help=__doc__)
@click.argument("run_name")
@click.option("--labels", "counts", type=click.IntRange(1), multiple=True, default=(1, 2, 4, 10))
def main(run_name, counts):
    run = Workspace().open(run_name)
    if not {"anchored", "siglip"} <= run.recipe.heads.keys():
        raise click.UsageError("Give a run of frozen-siglip or frozen-best.")
    results = Results(run, stored_split(run))
    print_table(
        FitData.of(results.split, results.stores, run.recipe),
        results.split.train,
        results.table("test"),
        counts,
    )


if __name__ == "__main__":
    main()
