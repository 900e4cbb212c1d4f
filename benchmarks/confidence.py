"""What --precision delivers on frozen runs' test images, and how often strangers become unknown."""

import statistics

import click
import numpy as np

from pipeline.data.splitting import fold_numbers
from pipeline.heads.classifier import fit_classifier, load_classifier
from pipeline.heads.table import FitData
from pipeline.runtime.errors import UserError
from pipeline.steps.dataset import stored_split
from pipeline.steps.results import Results
from pipeline.store.workspace import Workspace

GROUPS = 5  # each fifth of the classes is left out in turn


def answers(classifier, table, precision):
    """Each row's class, and whether it is kept."""
    probabilities, familiar = classifier(table.read(classifier.inputs, np.arange(len(table))))
    confidence, classes = probabilities.max(1)
    kept = familiar & (confidence >= classifier.threshold_for(precision).confidence)
    return classes.numpy(), kept.numpy()


def delivered(results, precision):
    table = results.table("test")
    classifier = load_classifier(results.run.head_path(results.run.require_head(None)))
    classes, kept = answers(classifier, table, precision)
    return {"precision": (classes == table.labels)[kept].mean(), "kept": kept.mean()}


def with_strangers(results, precision):
    run, split, test = results.run, results.split, results.table("test")
    rejected, kept = [], []
    for group in range(GROUPS):
        known = np.flatnonzero(np.arange(len(split.classes)) % GROUPS != group)
        rows = np.flatnonzero(np.isin(split.train.labels, known))
        train = results.table("train").take(rows)
        train.labels = np.searchsorted(known, train.labels)
        folds = fold_numbers(split.train.take(rows), run.recipe.folds)
        names = tuple(split.classes[label] for label in known)
        data = FitData(train, results.table("val"), folds, names, 0, run.recipe)
        classifier = fit_classifier(run.recipe.heads[run.default_head()], data)
        answered, is_known = answers(classifier, test, precision)[1], np.isin(test.labels, known)
        rejected += list(~answered[~is_known])
        kept += list(answered[is_known])
    return {"strangers unknown": np.mean(rejected), "known kept": np.mean(kept)}


@click.command(help=__doc__)
@click.argument("runs", nargs=-1, required=True)
@click.option("--precision", default=0.95)
@click.option("--strangers", is_flag=True, help="Refit with classes left out of training.")
def main(runs, precision, strangers):
    rows = []
    for run in map(Workspace().open, runs):
        try:
            measure = with_strangers if strangers else delivered
            rows.append(measure(Results(run, stored_split(run)), precision))
        except UserError as error:
            print(f"{run.name}: {error}")
    for key in rows[0] if rows else ():
        values = [100 * float(row[key]) for row in rows]
        print(f"{key}: {statistics.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
