"""The tagger of a review's labels, and its guess for every image that is ready."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.datasets.duplicates import train_hashes
from pipeline.datasets.split import NO_CLASS, Samples, names_only
from pipeline.datasets.split import UNDECIDED as UNDECIDED
from pipeline.heads.label_errors import LabelCheck, check_scores, limited_rows
from pipeline.heads.tagger import Tagger, fit_tagger
from pipeline.store.features import FeatureStore
from pipeline.tagging.review.library import Library
from pipeline.tagging.search import NET


class Model:
    """The model that `run` would fit on the same labels. Arrays are [images] unless stated.

    In arrays of class numbers, the number of classes stands for none of them.

    Args:
        library: the images.
        classes: the class names, which may be none if there are `tags`.
        given: int, the person's classes.
        latest: the images that have any label, the latest decision first.
        random: bool, true for a random sample of the library. Only it calibrates.
        earlier: the last model of this library, whose work on the names is reused.
        tags: the names of the free-standing tags.
        given_tags: int8 [images, tags]: 1, 0 or UNDECIDED.

    Attributes:
        classifier: the model, ready for `DualEncoder.predictor`.
        guesses: int; UNDECIDED where an image was not ready, or there are no classes.
        confidence: the probability of that guess.
        best_scores: the best class's score, which is the `confidence` of `predict`.
        tag_scores: float32 [images, tags]; NaN where an image was not ready.
        check: how likely each image's class is to be wrong.
    """

    @torch.no_grad()
    def __init__(
        self,
        library: Library,
        classes: Sequence[str],
        given: np.ndarray,
        latest: np.ndarray,
        random: np.ndarray,
        earlier: "Model | None" = None,
        tags: Sequence[str] = (),
        given_tags: np.ndarray | None = None,
    ) -> None:
        self.library, self.classes, self.tags, self.given = (
            library,
            tuple(classes),
            tuple(tags),
            given,
        )
        ready = library.ready.copy()
        latest = latest[ready[latest]]
        numbers = limited_rows(latest, given)
        tagger = self._fit(numbers, random, given_tags)
        self.classifier = classifier = tagger.classifier
        self.check = self._check_labels(tagger, numbers, np.setdiff1d(latest, numbers))

        # The comparison with the vocabulary is most of the work, and no label changes it.
        is_same = earlier is not None and earlier.classes == self.classes and len(classes) > 1
        self._references: Tensor = (
            earlier._references if earlier and is_same else torch.full((len(library), 1), torch.nan)
        )
        self.guesses = np.full(len(library), UNDECIDED)
        self.confidence, self.best_scores = np.zeros((2, len(library)), np.float32)
        self.tag_scores = np.full((len(library), len(tags)), np.nan, np.float32)
        for part, x in library.chunks(np.flatnonzero(ready)):
            if classifier.tags:
                self.tag_scores[part] = classifier.tags.log_odds(x).sigmoid().numpy()
            if classes:
                of_any, by_class = self._probabilities(part, x)
                best, guesses = by_class.max(1)
                self.best_scores[part] = (best if len(classes) > 1 else of_any).numpy()
                self.guesses[part] = guesses.where(of_any >= 0.5, len(classes)).numpy()
                self.confidence[part] = (of_any * best).where(of_any >= 0.5, 1 - of_any).numpy()

    @torch.no_grad()
    def probabilities(self, number: int) -> list[float]:
        """For the image `number`: the probability of each class, and last that of none."""
        part = np.array([number])
        of_any, by_class = self._probabilities(part, self.library.take(part))
        return torch.cat([of_any * by_class[0], 1 - of_any]).tolist()

    def _probabilities(self, part: np.ndarray, x: Tensor) -> tuple[Tensor, Tensor]:
        rejector = self.classifier.rejector
        assert rejector is not None
        if self._references[part].isnan().any():
            self._references[part] = rejector.reference(x)
        of_any = rejector.log_odds(x, self._references[part]).flatten().sigmoid()
        return of_any, (self._class_scores(x) / self.classifier.temperature).softmax(1)

    def _class_scores(self, x: Tensor) -> Tensor:
        return self.classifier.head.get_submodule("linear")(x)

    def _fit(self, numbers: np.ndarray, random: np.ndarray, tags: np.ndarray | None) -> Tagger:
        library, given, store = self.library, self.given[numbers], FeatureStore()
        labels, hashes = (
            np.where(given == len(self.classes), NO_CLASS, given),
            library.hashes[numbers],
        )
        if len(numbers):
            store.add_for_now(hashes, {"feature": library.take(numbers)[:, None].numpy()})
        keys, groups = [library.keys[n] for n in numbers], library.hashes[library.bursts[numbers]]
        rows = Samples(keys, labels, hashes, groups, None if tags is None else tags[numbers])
        picked = [library.keys[n] for n in numbers[~random[numbers]]]
        split = replace(names_only(self.classes, self.tags, rows), picked=picked)
        tagger = fit_tagger(library.siglip.text, split, {NET: store})
        tagger.classifier.info["witnesses"] = train_hashes(rows)
        return tagger

    def _check_labels(self, tagger: Tagger, numbers: np.ndarray, unused: np.ndarray) -> LabelCheck:
        """`numbers` were fitted on, and `unused` are the labelled images that were too many."""
        if not len(tagger.held_out):
            return LabelCheck.unchecked(len(self.library))
        unused = unused[np.isin(self.given[unused], range(len(self.classes)))]
        checked = np.concatenate([numbers[tagger.held_out], unused])
        scores = [self._class_scores(x) for _, x in self.library.chunks(unused)]
        check = check_scores(torch.cat([tagger.class_scores, *scores]), self.given[checked])
        return check.placed(checked, len(self.library))
