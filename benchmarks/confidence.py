"""What --precision delivers on frozen runs' test images, and how often zero-shot says unknown."""

import statistics
from collections import defaultdict
from dataclasses import replace

import click
import numpy as np

from pipeline.experiments.dataset import stored_split
from pipeline.experiments.results import Results
from pipeline.experiments.workspace import Workspace
from pipeline.heads.classifier import fit_classifier, load_classifier
from pipeline.heads.table import FitData
from pipeline.heads.tagger import fit_tagger
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.errors import UserError
from pipeline.tagging.zero_shot import zero_shot_predictor

HALVES = 5  # random halves of the classes
LABEL_SETS, LABELS = 100, 5


def delivered(job, classifier, table, labels, precision):
    """Figures for the rows of `table`, whose `labels` are -1 for none of the classes.

    "Fixed" is the one threshold for pictures like the labelled ones, as in an ONNX export.
    """
    features = table.read(classifier.inputs, np.arange(len(table)))
    probabilities, familiar = classifier(features)
    answers = probabilities.argmax(1)
    fixed = familiar & classifier.rule_for(precision, None).accepts(features)
    chosen = classifier.rule_for(precision, features).accepts(features)
    chosen &= familiar | (not classifier.rejects_unfamiliar)
    for rule, kept in (("fixed", fixed.numpy()), ("chosen", chosen.numpy())):
        if kept.any():
            yield f"{job}, {rule}: precision", (answers.numpy() == labels)[kept].mean()
        yield f"{job}, {rule}: known kept", kept[labels >= 0].mean()


def known_jobs(classifier, table, labels, precision):
    """All of `table`, and then the two classes that the classifier gets wrong most often there."""
    yield from delivered("like the labelled", classifier, table, labels, precision)
    right = table.apply(classifier.head, classifier.inputs).argmax(1).numpy() == labels
    hardest = sorted(np.unique(labels), key=lambda label: right[labels == label].mean())[:2]
    rows = np.flatnonzero(np.isin(labels, hardest))
    yield from delivered("two hardest", classifier, table.take(rows), labels[rows], precision)


def with_half_left_out(head, results, test, precision):
    """Fit the `head` on half of the classes; half of a job is then of the other classes."""
    data, recipe = results.split, results.run.recipe
    for seed in range(HALVES):
        rng = np.random.default_rng(seed)
        known = np.sort(rng.permutation(len(data.classes))[: (len(data.classes) + 1) // 2])
        renumbered = np.full(len(data.classes), -1)
        renumbered[known] = np.arange(len(known))

        rows = np.flatnonzero(renumbered[data.train.labels] >= 0)
        train = data.train.take(rows)
        train = replace(train, labels=renumbered[train.labels])
        names = tuple(data.classes[label] for label in known)
        half = replace(data, train=train, classes=names)
        spec = recipe.heads[head]
        if head in recipe.taggers:
            text = TextEncoder(recipe.nets[spec.nets[0]])
            classifier = fit_tagger(text, half, results.stores, spec, recipe).classifier
        else:
            classifier = fit_classifier(spec, FitData.of(half, results.stores, recipe))

        labels = renumbered[test.labels]
        inside, outside = (rng.permutation(np.flatnonzero(m)) for m in (labels >= 0, labels < 0))
        yield from known_jobs(classifier, test.take(inside), labels[inside], precision)
        mixed = np.concatenate([inside[: len(outside)], outside[: len(inside)]])
        yield from delivered("half of none", classifier, test.take(mixed), labels[mixed], precision)


def zero_shot_unknowns(classes, test):
    """How often five random class names give "unknown". `test` has frozen-siglip's features."""
    features = test.read(["siglip.feature"], np.arange(len(test)))
    rng = np.random.default_rng(0)
    for _ in range(LABEL_SETS):
        labels = rng.choice(len(classes), LABELS, replace=False)
        names = [classes[label] for label in labels]
        unknown = ~zero_shot_predictor(names).classifier(features)[1].numpy()
        fits = np.isin(test.labels, labels)
        yield "unknown, of pictures that fit a label", unknown[fits].mean()
        yield "unknown, of other pictures", unknown[~fits].mean()


def print_figures(figures):
    """Each name's mean and range in per cent, from pairs of a name and a share."""
    by_name = defaultdict(list)
    for name, share in figures:
        by_name[name].append(100 * float(share))
    for name, values in by_name.items():
        print(f"{name}: {statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})")


@click.command(help=__doc__)
@click.argument("runs", nargs=-1, required=True)
@click.option("--precision", default=0.9)
@click.option("--leave-out", is_flag=True, help="Refit with half of the classes left out.")
@click.option("--zero-shot", is_flag=True, help="Tag with five class names of a frozen-siglip run.")
def main(runs, precision, leave_out, zero_shot):
    figures = []
    for run in map(Workspace().open, runs):
        results, head = Results(run, stored_split(run)), run.require_head(None)
        test = results.table("test")
        try:
            if zero_shot:
                figures += zero_shot_unknowns(results.split.classes, test)
            elif leave_out:
                figures += with_half_left_out(head, results, test, precision)
            else:
                classifier = load_classifier(run.head_path(head))
                figures += known_jobs(classifier, test, test.labels, precision)
        except UserError as error:
            print(f"{run.name}: {error}")
    print_figures(figures)


if __name__ == "__main__":
    main()
