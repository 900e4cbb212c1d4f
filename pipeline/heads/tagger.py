"""The one model of `predict`, `run` and `review`. With no labels yet, it is zero-shot tagging.

A label is a yes or a no about one image and one name. The classes exclude one another: the anchored
head chooses among them, and a rejector says whether the image is of any. Each tag stands alone, and
so does a single class.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.config.loading import load_recipe
from pipeline.config.schema import HeadSettings, HeadSpec, Recipe
from pipeline.datasets.split import UNDECIDED, Samples, Split, short_names
from pipeline.datasets.splitting import fold_numbers
from pipeline.heads.anchored import AnchoredHead, name_classifier
from pipeline.heads.base import resolve_head, unit_vectors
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
    name, rows = settings.inputs[0], split.train
    classifier, held_out, scores = _fit_classes(text, split, stores, settings, recipe)
    x = FeatureTable(stores, rows).apply(lambda features: unit_vectors(features, [name]), [name])
    labels = torch.from_numpy(rows.labels)
    decided = labels != UNDECIDED
    if len(split.classes) > 1 and not closed_set:
        rejector = Rejector.named(name, text, split.classes)
        unnamed = torch.from_numpy(np.isin(split.classes, classifier.head.chosen["ignored_names"]))
        classifier.rejector = (
            rejector.learnt(x[decided], labels[decided], unnamed) if decided.any() else rejector
        )
    elif len(split.classes) == 1:
        lone, answers = TagHead.named(name, text, split.classes), (labels == 0)[decided, None].int()
        classifier.rejector = lone.learnt(x[decided], answers) if decided.any() else lone
    classifier.rejects_unfamiliar = classifier.rejector is not None and not closed_set
    if split.tags:
        classifier.tags = TagHead.named(name, text, split.tags)
        if (rows.tag_answers >= 0).any():
            _fit_tags(classifier, x, split, recipe.folds or 0)
    classifier.info |= {"is_tagger": True, "n_labels": len(rows), "tags": short_names(split.tags)}
    classifier.info["has_classes"] = bool(split.classes)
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


def _fit_tags(classifier: Classifier, x: Tensor, split: Split, n_folds: int) -> None:
    """Fit `classifier.tags`, and keep the out-of-fold scores of the rows that are not `picked`."""
    named, answers = classifier.tags, torch.from_numpy(split.train.tag_answers)
    assert named is not None
    classifier.tags = named.learnt(x, answers)
    is_random = torch.from_numpy(~split.is_picked(split.train))
    # Yeses alone say nothing about a precision.
    checked = answers.where((answers[is_random] == 0).any(0), -1)
    if n_folds and (checked[is_random] >= 0).any(1).sum() >= FEWEST_RANDOM:
        scores = out_of_fold_tags(named, x, split.train, n_folds)
        classifier.tag_scores, classifier.tag_answers = scores[is_random], checked[is_random]
        classifier.info["tags_held_out"] = len(classifier.tag_scores)


def out_of_fold_tags(named: TagHead, x: Tensor, rows: Samples, n_folds: int) -> Tensor:
    """Each tag's probability [rows, tags] for the vectors `x`, as learnt from the other folds."""
    folds, answers = (
        torch.from_numpy(fold_numbers(rows, n_folds)),
        torch.from_numpy(rows.tag_answers),
    )
    scores = torch.zeros(answers.shape)
    for inside in (folds != fold for fold in folds.unique()):
        scores[~inside] = named.learnt(x[inside], answers[inside]).log_odds(x[~inside]).sigmoid()
    return scores
