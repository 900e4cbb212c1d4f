"""The tagger of a review's labels, and its guess for every image that is ready."""

from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pipeline.datasets.duplicates import train_hashes
from pipeline.datasets.split import NO_CLASS, UNDECIDED, Samples, names_only
from pipeline.heads.classifier import Classifier
from pipeline.heads.label_errors import LabelCheck, check_scores, limited_rows
from pipeline.heads.tagger import Tagger, fit_tagger
from pipeline.store.features import FeatureStore
from pipeline.tagging.search import NET

if TYPE_CHECKING:
    from pipeline.tagging.review.groups import Snapshot


class Model:
    """The model that `run` would fit on all labels of `now`. It reuses an `earlier` one's work.

    Arrays are [images]. In those of classes, the number of classes stands for none of them.

    Attributes:
        classifier: the model, ready for `DualEncoder.predictor`.
        guesses: int; UNDECIDED where an image was not ready, or there are no classes.
        confidence: the probability of that guess.
        best_scores: the best class's score, which is the `confidence` of `predict`.
        tag_scores: float32 [images, tags]; NaN where an image was not ready.
        check: how likely each image's class is to be wrong.
    """

    @torch.no_grad()
    def __init__(self, now: "Snapshot", earlier: "Model | None" = None) -> None:
        library, classes, tags = now.library, now.record.classes, now.record.tags
        self.library, self.classes, self.tags = library, classes, tags
        (group, *others), ready, picked = now.groups.values(), library.ready.copy(), now.picked()
        answers = [np.where(each.given < 0, UNDECIDED, each.given == 0) for each in others]
        given_tags = np.array(answers, np.int8).reshape(-1, len(library)).T
        latest = library.numbers(dict.fromkeys(key for key, _ in reversed(list(now.labels))))
        latest, old = latest[ready[latest]], np.flatnonzero(group.asked < len(classes))
        self.given = np.where(group.asked < len(classes), len(classes), group.given).astype(int)
        self._unasked = {library.keys[n]: classes[group.asked[n] :] for n in old}
        tagger, numbers = self._fit(latest, picked, given_tags)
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
            if self.classifier.tags:
                self.tag_scores[part] = self.classifier.tags.log_odds(x).sigmoid().numpy()
            if classes:
                of_any, by_class = self._probabilities(part, x)
                best, guesses = by_class.max(1)
                self.best_scores[part] = (best if len(classes) > 1 else of_any).numpy()
                self.guesses[part] = guesses.where(of_any >= 0.5, len(classes)).numpy()
                self.confidence[part] = (of_any * best).where(of_any >= 0.5, 1 - of_any).numpy()

    def answers(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """The guesses and their confidence for the tag `column`, with 0 for yes, or the classes."""
        if column not in self.tags:
            return self.guesses, self.confidence
        scores = self.tag_scores[:, self.tags.index(column)]
        guesses = np.where(np.isnan(scores), UNDECIDED, scores < 0.5)
        return guesses, np.nan_to_num(np.maximum(scores, 1 - scores))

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

    def _fit(
        self, latest: np.ndarray, picked: np.ndarray, tags: np.ndarray
    ) -> tuple[Tagger, np.ndarray]:
        """Set `classifier`. Also returns the images that it learnt from."""
        parts = [limited_rows(latest[each[latest] >= 0], each) for each in (self.given, *tags.T)]
        library, numbers, store = self.library, np.unique(np.concatenate(parts)), FeatureStore()
        given, hashes = self.given[numbers], library.hashes[numbers]
        if len(numbers):
            store.add_for_now(hashes, {"feature": library.take(numbers)[:, None].numpy()})
        keys, groups = [library.keys[n] for n in numbers], library.hashes[library.bursts[numbers]]
        labels = np.where(given == len(self.classes), NO_CLASS, given)
        rows = Samples(keys, labels, hashes, groups, tags[numbers] if self.tags else None)
        split = names_only(self.classes, self.tags, rows)
        split = replace(split, picked=list(compress(keys, picked[numbers])), unasked=self._unasked)
        tagger = fit_tagger(library.siglip.text, split, {NET: store})
        self.classifier: Classifier = tagger.classifier
        self.classifier.info["witnesses"] = train_hashes(rows)
        return tagger, numbers

    def _check_labels(self, tagger: Tagger, numbers: np.ndarray, unused: np.ndarray) -> LabelCheck:
        """`numbers` were fitted on, and `unused` are the labelled images that were too many."""
        if not len(tagger.held_out):
            return LabelCheck.unchecked(len(self.library))
        unused = unused[np.isin(self.given[unused], range(len(self.classes)))]
        checked = np.concatenate([numbers[tagger.held_out], unused])
        scores = [self._class_scores(x) for _, x in self.library.chunks(unused)]
        check = check_scores(torch.cat([tagger.class_scores, *scores]), self.given[checked])
        return check.placed(checked, len(self.library))
