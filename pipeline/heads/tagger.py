"""The one model of `predict`, `run` and `review`. With no labels yet, it is zero-shot tagging.

A label is a yes or a no about one image and one name. The classes exclude one another: the anchored
head chooses among them, and a rejector says whether the image is of any. Each tag stands alone, and
so does a single class.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.config.loading import load_recipe
from pipeline.config.schema import HeadSettings, HeadSpec, Recipe
from pipeline.datasets.split import NO_CLASS, UNDECIDED, Samples, Split, short_names
from pipeline.datasets.splitting import fold_numbers
from pipeline.heads.anchored import AnchoredHead, name_classifier
from pipeline.heads.base import Head, resolve_head
from pipeline.heads.calibration import FEWEST_RANDOM
from pipeline.heads.classifier import Classifier, calibrated, describe_head
from pipeline.heads.detectors import Rejector, TagHead
from pipeline.heads.table import FeatureTable, FitData
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore

MOST_TAGS = 1000


class Tagger(NamedTuple):
    """A fitted model, and the scores of training rows by heads that did not learn from them."""

    classifier: Classifier
    held_out: np.ndarray  # positions in the training rows
    class_scores: Tensor  # [held_out, classes], before the temperature


@torch.no_grad()
def fit_tagger(
    text: TextEncoder,
    split: Split,
    stores: Mapping[str, FeatureStore],
    spec: HeadSpec | None = None,
    recipe: Recipe | None = None,
    closed_set: bool = False,
) -> Tagger:
    """The model for the classes and tags of `split`, from its training rows, which may be none.

    Args:
        text: reads the names.
        split: its `picked` rows are learnt from, and left out of calibration.
        stores: each net's features of the rows.
        spec: an anchored head of `recipe`; by default that of frozen-siglip.
        recipe: gives the number of folds.
        closed_set: leave the rejector out, so that the vocabulary is not read for it.
    """
    if len(split.tags) > MOST_TAGS:
        raise UserError(f"There are {len(split.tags):,} tags: keep {MOST_TAGS:,} at most.")
    recipe = recipe or load_recipe("frozen-siglip")
    settings = resolve_head(spec or recipe.heads["anchored"])[1]
    classifier, held_out, scores = _fit_classes(text, split, stores, settings, recipe)
    name, table = settings.inputs[0], FeatureTable(stores, split.train)
    x, rows = table.unit_vectors(name), _decided(split, table, classifier.head)
    if len(split.classes) == 1:
        lone = TagHead.named(name, text, split.classes)
        classifier.rejector = lone.learnt(x, torch.from_numpy(rows.lone_answers))
        chances, answers = _held_out(lone, x, replace(rows, tags=rows.lone_answers), split, recipe)
        given = (chances >= 0.5) & (answers >= 0)
        classifier.held_out_confidence = chances[given]
        classifier.held_out_correct = answers[given] == 1
    elif split.classes and not closed_set:
        unnamed = torch.from_numpy(np.isin(split.classes, classifier.head.chosen["ignored_names"]))
        rejector = Rejector.named(name, text, split.classes)
        classifier.rejector = rejector.learnt(x, torch.from_numpy(rows.labels), unnamed)
    classifier.rejects_unfamiliar = classifier.rejector is not None and not closed_set
    if split.tags:
        named = TagHead.named(name, text, split.tags)
        classifier.tags = named.learnt(x, torch.from_numpy(rows.tag_answers))
        classifier.tag_scores, classifier.tag_answers = _held_out(named, x, rows, split, recipe)
    classifier.info |= {"is_tagger": True, "n_labels": len(rows), "tags": short_names(split.tags)}
    classifier.info["has_classes"] = bool(split.classes)
    classifier.info["calibrated"] = classifier.is_calibrated
    classifier.info["reopened"] = rows.hashes[rows.labels != table.labels].astype(str).tolist()
    return Tagger(classifier.eval(), held_out, scores)


def _fit_classes(
    text: TextEncoder,
    split: Split,
    stores: Mapping[str, FeatureStore],
    settings: HeadSettings,
    recipe: Recipe,
) -> Tagger:
    """With examples of fewer than two classes, the head is the zero-shot classifier."""
    positions, classed = np.flatnonzero(split.train.labels >= 0), split.with_classes_only()
    texts = name_classifier(text, split.classes or split.tags[:1])  # a head needs an output
    is_trained = len(np.unique(classed.train.labels)) > 1
    data = FitData.of(classed, stores, recipe) if is_trained else None
    inputs = settings.inputs if data else settings.inputs[:1]
    settings = settings.model_copy(update={"inputs": inputs})
    with seeded(0):
        head = AnchoredHead(settings, data.widths(inputs) if data else [texts.shape[1]], len(texts))
    if data is None:
        head.linear.load_state_dict({"weight": texts, "bias": torch.zeros(len(texts))})
        head.chosen["ignored_names"] = []
        classifier = Classifier(head)
        classifier.info = describe_head(settings, head, head.widths, len(texts))
        return Tagger(classifier, positions[:0], torch.empty(0, len(texts)))
    scores = head.learn(data, text)
    is_scored = scores[:, 0].isfinite().numpy()
    held = scores[data.testable] if data.uses_folds else data.val.apply(head, inputs)
    classifier = calibrated(settings, head.eval(), data, held)
    return Tagger(classifier, positions[is_scored], scores[is_scored])


def _decided(split: Split, table: FeatureTable, head: Head) -> Samples:
    """The training rows. "None of these" is undecided where the best class was not yet on offer."""
    rows, labels = split.train, split.train.labels.copy()
    nones = np.flatnonzero(labels == NO_CLASS).tolist()
    old = [n for n in nones if rows.paths[n] in split.unasked]
    for n, scores in zip(old, table.take(np.array(old, int)).apply(head, head.inputs), strict=True):
        if split.classes[scores.argmax()] in split.unasked[rows.paths[n]]:
            labels[n] = UNDECIDED
    return replace(rows, labels=labels)


def _held_out(
    named: TagHead, x: Tensor, rows: Samples, split: Split, recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """The out-of-fold probabilities and the answers of the `rows` that are not `picked`, if any."""
    is_random = ~split.is_picked(rows)
    answers = torch.from_numpy(rows.tag_answers[is_random])
    answers = answers.where((answers == 0).any(0), UNDECIDED)  # yeses alone show no precision
    if not recipe.folds or (answers >= 0).any(1).sum() < FEWEST_RANDOM:
        return torch.zeros(0), torch.zeros(0)
    return out_of_fold_tags(named, x, rows, recipe.folds)[is_random], answers


def out_of_fold_tags(named: TagHead, x: Tensor, rows: Samples, n_folds: int) -> Tensor:
    """Each tag's probability [rows, tags] for the vectors `x`, as learnt from the other folds."""
    folds, answers = fold_numbers(rows, n_folds), torch.from_numpy(rows.tag_answers)
    scores = torch.zeros(answers.shape)
    for inside in (folds != fold for fold in np.unique(folds)):
        scores[~inside] = named.learnt(x[inside], answers[inside]).log_odds(x[~inside]).sigmoid()
    return scores
