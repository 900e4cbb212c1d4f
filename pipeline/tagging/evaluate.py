"""`pipeline evaluate --model`: an exported model's accuracy on new labelled pictures."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.datasets.duplicates import count_trained_on
from pipeline.datasets.sources import dataset_name, list_test_images
from pipeline.heads.metrics import measure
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
    entries = listing.parts["test"]
    number_of = _match_classes({name for _, name in entries}, predictor.classes)
    known = [(str(listing.root / path), name) for path, name in entries if name in number_of]
    others = Counter(name for _, name in entries if name not in number_of)
    if not known:
        raise UserError(
            f"{dataset} has no picture of the model's classes, {examples(predictor.classes)}. "
            f"It has {examples(sorted(others)) or 'no labelled picture'}. Use the model's names."
        )
    files, classifier = [file for file, _ in known], predictor.classifier
    stored = store_images(predictor.encoders, files)
    report_unreadable(stored, files)
    readable = stored.rows >= 0
    scores = stored.table.apply(classifier.log_probabilities, classifier.head.inputs).numpy()
    labels = np.array([number_of[name] for _, name in known])
    return measure(scores[stored.rows[readable]], labels[readable]) | {
        "model": str(model),
        "dataset": dataset_name(dataset),
        "protocol": listing.protocol,
        "calibrated": classifier.is_calibrated,
        "n_classes": len(np.unique(labels[readable])),
        "n_test": int(readable.sum()),
        "n_test_also_in_train": count_trained_on(classifier.info, stored.hashes[readable]),
        "not_in_model": dict(others),
        "unreadable": {files[n]: why for n, why in stored.errors.items()} | dict(listing.left_out),
    }


def _match_classes(names: set[str], classes: Sequence[str]) -> dict[str, int]:
    """The position in `classes` of each of `names` that has one. "Living room" is living_room."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", name.casefold())

    matches = {}
    for name in names:
        alike = [n for n, each in enumerate(classes) if plain(each) == plain(name)]
        if name in classes or len(alike) == 1:
            matches[name] = classes.index(name) if name in classes else alike[0]
    return matches
