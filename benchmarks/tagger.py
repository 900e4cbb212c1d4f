"""The tagger's figures on labelled images, as means of three draws. Features are stored if need be.

python -m benchmarks.tagger tags miml.csv flickr.csv
python -m benchmarks.tagger classes scene15.csv sun22.csv miniplaces.csv
python -m benchmarks.tagger rare miniplaces.csv
python -m benchmarks.tagger doubtful miniplaces.csv
"""

from dataclasses import replace

import click
import numpy as np
import torch

from pipeline.datasets.sources import load_split
from pipeline.datasets.split import NO_CLASS, NO_SAMPLES, UNDECIDED, names_only
from pipeline.heads.metrics import calibration_error, measure_tagging
from pipeline.heads.table import FeatureTable
from pipeline.heads.tagger import fit_tagger
from pipeline.store.shared import SharedStore
from pipeline.tagging.photo_features import store_images
from pipeline.tagging.zero_shot import DualEncoder

DRAWS, FEATURE = 3, "siglip.feature"


class Bench:
    """A dataset's `train` and `test` rows. To `tune`, both are parts of its training rows."""

    def __init__(self, dataset, tune):
        self.model = DualEncoder()
        split, encoder = (
            load_split(dataset, known=NO_SAMPLES, for_tagger=True),
            self.model.image_encoder(),
        )
        store_images({"siglip": encoder}, list(map(str, split.files(split.all_rows))))
        self.stores = {"siglip": SharedStore(encoder.key)}
        self.name, self.classes, self.tags = split.dataset, np.array(split.classes), split.tags
        self.train, self.test = split.train, split.test
        if tune:
            order = np.lexsort((split.train.hashes, split.train.labels))
            self.train, self.test = (split.train.take(order[start::2]) for start in (0, 1))

    def fit(self, classes, tags, rows=NO_SAMPLES):
        return fit_tagger(self.model.text, names_only(classes, tags, rows), self.stores).classifier

    def outputs(self, classifier, rows):
        return FeatureTable(self.stores, rows).arrays(classifier.outputs, [FEATURE])

    def of_classes(self, rows, known):
        """`rows` with the classes `known` numbered anew, and NO_CLASS for the others."""
        numbers = np.full(len(self.classes), NO_CLASS)
        numbers[known] = np.arange(len(known))
        return replace(rows, labels=numbers[rows.labels])


def draw(rows, count, rng):
    """`count` random `rows` of each class, or all that it has."""
    labels = np.unique(rows.labels[rows.labels >= 0])
    return rows.take(
        np.concatenate([rng.permutation(np.flatnonzero(rows.labels == n))[:count] for n in labels])
    )


def class_weights(labels):
    """Weights with which each class counts equally, however many images it has."""
    return 1 / np.bincount(labels)[labels]


def show(title, header, rows):
    print(f"\n| {title} | {' | '.join(header)} |\n{'| --- ' * (len(header) + 1)}|")
    for name, draws in rows.items():
        print(
            f"| {name} | {' | '.join(f'{value:.1f}' for value in np.nanmean(draws, 0))} |",
            flush=True,
        )


def tag_table(bench):
    """From the names alone, 50 labelled images, and all."""
    rows = {}
    for count in (0, 50, len(bench.train)):
        for seed in range(DRAWS if 0 < count < len(bench.train) else 1):
            order = np.random.default_rng(seed).permutation(len(bench.train))
            classifier = bench.fit((), bench.tags, bench.train.take(order[:count]))
            outputs, answers = bench.outputs(classifier, bench.test), bench.test.tags
            found, scores = (
                measure_tagging(outputs, bench.test, bench.tags)["tags"],
                outputs["tag_scores"],
            )
            kept = scores >= classifier.tag_thresholds(0.9 if count else None)[0]
            each = (kept * answers).sum(0)[kept.any(0)] / kept.sum(0)[kept.any(0)]
            shares = [
                calibration_error(scores.ravel(), answers.ravel()),
                each.mean(),
                each.min(),
                kept[answers == 1].mean(),
            ]
            rows.setdefault(f"{count} labelled", []).append(
                [found["macro_f1"], found["map"], *100 * np.array(shares)]
            )
    header = ["Macro F1", "mAP", "Calibration error", "Precision at 0.9", "Its least", "Recall"]
    show(bench.name, header, rows)


def class_table(bench, counts=(0, 1, 3, 10, 30)):
    """Two thirds of the classes are known, and the others are a third of the job."""
    rows = {}
    for seed in range(DRAWS):
        rng = np.random.default_rng(seed)
        known = np.sort(rng.permutation(len(bench.classes))[: round(len(bench.classes) * 2 / 3)])
        train, test = (bench.of_classes(each, known) for each in (bench.train, bench.test))
        weights, is_known = class_weights(bench.test.labels), test.labels >= 0
        drawn = {f"{count} a class": draw(train, count, rng) for count in counts}
        drawn["10 a class, with unknown rows"] = bench.of_classes(draw(bench.train, 10, rng), known)
        for name, labelled in drawn.items():
            classifier = bench.fit(bench.classes[known].tolist(), (), labelled)
            outputs = bench.outputs(classifier, test)
            is_best, fits = outputs["probabilities"].argmax(1) == test.labels, outputs["familiar"]
            shares = [np.average(np.where(fits, is_best, ~is_known), weights=weights)]
            shares += [np.average(each, weights=weights * is_known) for each in (~fits, is_best)]
            rows.setdefault(name, []).append(100 * np.array(shares))
    for count in counts:
        for seed in range(DRAWS if count else 1):
            classifier = bench.fit(
                bench.classes.tolist(), (), draw(bench.train, count, np.random.default_rng(seed))
            )
            outputs, weights = (
                bench.outputs(classifier, bench.test),
                class_weights(bench.test.labels),
            )
            is_best, fits = (
                outputs["probabilities"].argmax(1) == bench.test.labels,
                outputs["familiar"],
            )
            shares = [
                np.average(each, weights=weights) for each in (fits & is_best, ~fits, is_best)
            ]
            rows.setdefault(f"{count} a class, all classes known", []).append(
                100 * np.array(shares)
            )
    show(bench.name, ["Right", "Unknown, of images of a class", "Closed-set top-1"], rows)


def rare_table(bench, shares=(0.01, 0.025)):
    """Each of the 25 largest classes in turn as a tag, from 15 yeses and no noes."""
    rows, weights = {}, class_weights(bench.test.labels)
    for label in np.argsort(-np.bincount(bench.train.labels), kind="stable")[:25]:
        is_yes, tags = bench.test.labels == label, [str(bench.classes[label])]
        for count, seed in [(0, 0), *((15, seed) for seed in range(DRAWS))]:
            yeses = draw(bench.of_classes(bench.train, [label]), count, np.random.default_rng(seed))
            yeses = replace(
                yeses, labels=np.full(len(yeses), UNDECIDED), tags=np.ones((len(yeses), 1), np.int8)
            )
            given = bench.outputs(bench.fit((), tags, yeses), bench.test)["tag_scores"][:, 0] >= 0.5
            recall, false = given[is_yes].mean(), np.average(given, weights=weights * ~is_yes)
            for share in shares:
                hits, all_given = share * recall, share * recall + (1 - share) * false
                figures = [
                    2 * hits / (all_given + share),
                    hits / all_given if all_given else np.nan,
                    recall,
                ]
                rows.setdefault(f"{count} yeses, {share:.1%} of the job", []).append(
                    100 * np.array(figures)
                )
    show(bench.name, ["F1", "Precision", "Recall"], rows)


def doubtful_table(bench, count=24):
    """Sets of four classes with similar names, among the 25 largest."""
    largest = np.argsort(-np.bincount(bench.train.labels), kind="stable")[:25]
    texts = bench.fit(bench.classes[largest].tolist(), ()).head.linear.weight.detach()
    rows = {}
    for known in {
        tuple(sorted(largest[near])) for near in torch.cdist(texts, texts).argsort()[:, :4].numpy()
    }:
        names, known = bench.classes[list(known)].tolist(), list(known)
        train, test = (bench.of_classes(each, known) for each in (bench.train, bench.test))
        train, test = (each.take(np.flatnonzero(each.labels >= 0)) for each in (train, test))
        confidence = bench.outputs(bench.fit(names, ()), train)["probabilities"].max(1)
        labelled = {
            "The names alone": [],
            f"The {count} most doubtful": confidence.argsort()[:count],
            f"{count} at random": np.random.default_rng(0).permutation(len(train))[:count],
            f"{count} of two classes": np.random.default_rng(0).permutation(
                np.flatnonzero(train.labels < 2)
            )[:count],
        }
        for name, positions in labelled.items():
            outputs = bench.outputs(
                bench.fit(names, (), train.take(np.array(positions, int))), test
            )
            is_best = outputs["probabilities"].argmax(1) == test.labels
            rows.setdefault(name, []).append(
                [100 * is_best.mean(), 100 * (is_best & outputs["familiar"]).mean()]
            )
    show(f"{bench.name}, {len(rows[name])} sets", ["Closed-set top-1", "Right"], rows)


TABLES = {"tags": tag_table, "classes": class_table, "rare": rare_table, "doubtful": doubtful_table}


@click.command(help=__doc__)
@click.argument("table", type=click.Choice(list(TABLES)))
@click.argument("datasets", nargs=-1, required=True)
@click.option("--tune", is_flag=True, help="Use the training rows alone, to choose constants.")
def main(table, datasets, tune):
    for dataset in datasets:
        TABLES[table](Bench(dataset, tune))


if __name__ == "__main__":
    main()
