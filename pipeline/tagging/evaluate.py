"""`pipeline evaluate --model`: an exported model's accuracy on new labelled images."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.datasets.duplicates import count_trained_on
from pipeline.datasets.sources import dataset_name, list_test_images
from pipeline.datasets.split import NO_CLASS, UNDECIDED, UNKNOWN, Samples, wordings
from pipeline.heads.metrics import measure, measure_tagging
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples
from pipeline.store.artefacts import Info
from pipeline.tagging.photo_features import report_unreadable, store_images
from pipeline.tagging.predictor import Predictor


def evaluate_model(
    model: Path, dataset: str, root: Path | None, split: int, float32: bool = False
) -> Info:
    """The figures of `model` on the test part of `dataset`, or on all of it if it has none.

    Args:
        model: an exported .safetensors file.
        dataset: any form of --dataset. Its classes are matched with the model's by name.
        root: a local copy of a benchmark.
        split: which of a benchmark's splits.
        float32: run the nets in float32, also where a smaller type is faster.
    """
    listing = list_test_images(dataset, root, split)
    for note in listing.notes:
        log(note)
    predictor = Predictor.load(model, float32, lazy=True)
    entries, classifier = listing.parts["test"], predictor.classifier
    number_of = _match_names({name for _, name in entries}, predictor.classes)
    if predictor.classes:
        number_of.setdefault(UNKNOWN, NO_CLASS)
    tags = _match_names(set(listing.tags), predictor.tags)
    tagged = {path for tag in tags for path in listing.tags[tag]}
    known = [(path, name) for path, name in entries if name in number_of or path in tagged]
    others = Counter(name for _, name in entries if name and name not in number_of)
    others |= {tag: len(answers) for tag, answers in listing.tags.items() if tag not in tags}
    if not known:
        raise UserError(
            f"{dataset} has no image of the model's classes or tags, "
            f"{examples([*predictor.classes, *predictor.tags])}. It has "
            f"{examples(sorted(others)) or 'no labelled image'}. Use the model's names."
        )
    files = [str(listing.root / path) for path, _ in known]
    stored = store_images(predictor.encoders, files)
    report_unreadable(stored, files)
    readable = np.flatnonzero(stored.rows >= 0)
    labels = np.array([number_of.get(name, UNDECIDED) for _, name in known])
    answers = [[listing.tags[tag].get(path, UNDECIDED) for tag in tags] for path, _ in known]
    rows = Samples(files, labels, stored.hashes, tags=np.array(answers, np.int8)).take(readable)
    table, figures = stored.table.take(stored.rows[readable]), {}
    if len(classed := np.flatnonzero(rows.labels >= 0)) and len(predictor.classes) > 1:
        scores = table.take(classed).apply(classifier.log_probabilities, classifier.head.inputs)
        figures = measure(scores.numpy(), rows.labels[classed])
    outputs = table.arrays(classifier.outputs, classifier.inputs)
    if tags:
        outputs["tag_scores"] = outputs["tag_scores"][:, list(tags.values())]
    if not classifier.rejects_unfamiliar:  # it answers "unknown" only for a precision
        outputs["familiar"] = np.ones(len(rows), bool)
    figures |= measure_tagging(outputs, rows, list(tags))
    return figures | {
        "model": str(model),
        "dataset": dataset_name(dataset),
        "protocol": listing.protocol,
        "calibrated": classifier.is_calibrated,
        "n_classes": len(np.unique(rows.labels[classed])),
        "n_test": len(rows),
        "n_test_also_in_train": count_trained_on(classifier.info, stored.hashes[readable]),
        "not_in_model": dict(others),
        "unreadable": {files[n]: why for n, why in stored.errors.items()} | dict(listing.left_out),
    }


def _match_names(names: set[str], classes: Sequence[str]) -> dict[str, int]:
    """The position in `classes` of each of `names` that has one. "Living room" is living_room."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", wordings(name)[0].casefold())

    matches = {}
    for name in sorted(names):
        alike = [n for n, each in enumerate(classes) if plain(each) == plain(name)]
        if name in classes or len(alike) == 1:
            matches[name] = classes.index(name) if name in classes else alike[0]
    return matches
