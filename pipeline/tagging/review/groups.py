"""A review at one moment: labels over guesses, the orders of images, and the spot checks.

A group is the classes, or one tag. Each has a column in the labels file.

The model does not learn from spot checks until something else changes. So pages in a row measure
one model, and it is the one whose guesses are written.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import compress

import numpy as np
import scipy
import torch
from torch import Tensor

from pipeline.datasets.duplicates import train_hashes
from pipeline.datasets.split import NO_CLASS, UNDECIDED, Samples, names_only
from pipeline.heads.classifier import Classifier
from pipeline.heads.label_errors import LabelCheck, check_scores, limited_rows
from pipeline.heads.tagger import Tagger, fit_tagger
from pipeline.store.artefacts import Info, digest
from pipeline.store.features import FeatureStore
from pipeline.tagging.review.labels import CLASSES, NONE, Draw, Labels, Record
from pipeline.tagging.review.library import Library
from pipeline.tagging.search import NET

CANDIDATES = 2000  # the most doubtful images, from which a page is picked
# Between these cosines to an image on the page, a candidate's weight falls from 1 to almost 0.
UNLIKE, ALIKE = 0.85, 0.97
COUNTLESS = 10**7  # stands for the number of guesses that an earlier model made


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


class Snapshot:
    """The `labels` and `record` of a `library`, and a `model` that may not know the latest."""

    def __init__(
        self, library: Library, labels: Labels, record: Record, model: Model | None = None
    ) -> None:
        self.library, self.labels, self.record, self.model = library, labels, record, model
        self.by_column: dict[str, dict[str, str]] = defaultdict(dict)
        for (key, column), label in labels.items():
            self.by_column[column][key] = label
        # The draws since the last other change, the labels without theirs, and those labels' id.
        self.checking, self.learnt = record.last_draws, record.without_last_draws(labels)
        self.basis = record.basis(self.learnt)
        if not all(
            (draw.basis, draw.job) == (self.basis, library.job_id)
            and (library.mask(draw.tags) & library.in_job).sum() == len(draw.tags)
            for draw in self.checking
        ):
            self.checking, self.learnt, self.basis = [], labels, record.basis(labels)

    @cached_property
    def groups(self) -> dict[str, "Group"]:
        """By column: the classes, of which there may be none, and then each tag."""
        return {column: Group(self, column) for column in (CLASSES, *self.record.tags)}

    @cached_property
    def complete(self) -> list[Draw]:
        """The draws whose images are all decided, or unreadable.

        No other counts: someone who corrects the wrong guesses and leaves the rest would measure 0.
        """

        def is_decided(draw: Draw, key: str) -> bool:
            label = self.labels.get((key, draw.column))
            is_open = label is None or (label == NONE and draw.tags[key] in self.record.newer(key))
            return not is_open or self.library.number_of.get(key) in self.library.errors

        return [d for d in self.record.draws if all(is_decided(d, key) for key in d.tags)]

    def drawn(self, column: str) -> np.ndarray:
        """bool [images]: those in the complete draws of `column`, or that these passed over."""
        draws = (draw for draw in self.complete if draw.column == column)
        return self.library.mask(key for draw in draws for key in (*draw.tags, *draw.passed))

    def picked(self) -> np.ndarray:
        """bool [images]: those with a label from the page that is not part of a random sample."""
        library, picked = self.library, np.zeros(len(self.library), bool)
        is_whole = library.in_job.sum() >= self.record.n_pictures
        for column, labels in self.by_column.items():
            has = library.mask(labels)
            is_done = is_whole and (has | library.unreadable)[library.in_job].all()
            picked |= has & ~(library.in_job if is_done else self.drawn(column))
        return picked & library.mask(self.record.at_random)


class Group:
    """A person's labels over the model's guesses, for one `column`. Arrays are [images].

    Attributes:
        names: the classes and NONE, or YES and NO. Arrays hold positions in it, or UNDECIDED.
        model: that of the snapshot, if it knows these names.
        latest: the labelled images' numbers, the latest decision first.
        asked: for a NONE, how many of the first classes it is a no for.
        given: the person's labels, but for each NONE that the model gives a newer class.
        guesses: for an undecided image its burst's label, if that has exactly one, or the model's.
        by_burst: bool, true where the guess is the burst's label.
        confidence: the probability of each guess.
        is_open: bool, true for the images that have a guess and wait for a decision.
    """

    def __init__(self, now: Snapshot, column: str) -> None:
        library, record, model = now.library, now.record, now.model
        self._now, self.library, self.column = now, library, column
        self.labels, self.names = now.by_column.get(column, {}), record.names(column)
        is_known = model and (
            model.classes == record.classes if column == CLASSES else column in model.tags
        )
        self.model = model = model if is_known else None
        guesses, confidence = model.answers(column) if model else (UNDECIDED, 0)
        position, none = {name: n for n, name in enumerate(self.names)}, len(self.names) - 1
        latest = library.numbers(reversed(self.labels))
        self.given = given = np.full(len(library), UNDECIDED, np.int16)
        given[latest] = [position[self.labels[library.keys[n]]] for n in latest]
        self.asked = np.full_like(given, none)
        if column == CLASSES:
            nones = np.flatnonzero(given == none)
            self.asked[nones] = [record.asked.get(library.keys[n], none) for n in nones]
            given[(self.asked <= guesses) & (guesses < none)] = UNDECIDED
        self.latest = latest = latest[given[latest] != UNDECIDED]

        self.bursts = bursts = library.bursts
        least, most = np.full_like(given, len(self.names)), np.full_like(given, UNDECIDED)
        np.minimum.at(least, bursts[latest], given[latest])
        np.maximum.at(most, bursts[latest], given[latest])
        self.by_burst = (least == most)[bursts] & (given == UNDECIDED) & (self.asked == none)
        self.guesses = np.where(self.by_burst, most[bursts], guesses).astype(np.int16)
        self.confidence = np.where(self.by_burst, 1, confidence)
        self.is_open = (given == UNDECIDED) & (self.guesses != UNDECIDED)
        self.is_open &= library.in_job & ~library.unreadable
        self._is_checked = self.is_open & (self.guesses < none)

    @cached_property
    def precision(self) -> Info | None:
        """The latest spot check: `right` of `total`, the `interval`, and whether it is current."""
        draws = [d for d in self._now.complete if d.column == self.column and d.tags]
        pooled = [pair for d in draws if d.basis == draws[-1].basis for pair in d.tags.items()]
        if not (found := [self.labels[key] == tag for key, tag in pooled if key in self.labels]):
            return None
        left = int(self._is_checked.sum()) if draws[-1] in self._now.checking else 0
        right, total = sum(found), len(found)
        interval = interval_for_the_rest(right, total, left or COUNTLESS)
        return {"right": right, "total": total, "interval": interval, "is_current": left > 0}

    @cached_property
    def likely_wrong(self) -> np.ndarray:
        """The images whose class the other labels speak against, the worst first."""
        if self.model is None or self.column != CLASSES:
            return np.arange(0)
        kept = (key for key, _ in self._now.record.kept.items() & self.labels.items())
        is_shown = ~self.library.unreadable & ~self.library.mask(kept)
        return self.model.check.likely_wrong(
            self.given, is_shown & (self.model.given == self.given)
        )

    def doubtful(self, candidates: np.ndarray, count: int) -> np.ndarray:
        """`count` of the images `candidates`: the most doubtful that are unlike each other."""
        ordered = candidates[np.argsort(self.confidence[candidates], kind="stable")]
        pool = self._one_of_each_burst(ordered)[:CANDIDATES]
        x, doubt = self.library.take(pool), 1 - self.confidence[pool] + 1e-6
        picked: list[int] = []
        value = doubt.copy()
        for _ in range(min(count, len(pool))):
            picked.append(best := int(value.argmax()))
            novelty = ((ALIKE - (x @ x[best]).numpy()) / (ALIKE - UNLIKE)).clip(1e-3, 1)
            value = np.minimum(value, doubt * novelty)
            value[best] = -1
        # A page is quicker to check with equal guesses side by side.
        chosen = pool[sorted(picked)].tolist()
        guesses = self.guesses[chosen].tolist()
        return np.array(sorted(chosen, key=lambda n: guesses.index(self.guesses[n])), int)

    def surest(self, candidates: np.ndarray, count: int) -> np.ndarray:
        """The `count` of the images `candidates` whose guesses are the most probable."""
        ordered = candidates[np.argsort(-self.confidence[candidates], kind="stable")]
        return self._one_of_each_burst(ordered)[:count]

    def _one_of_each_burst(self, ordered: np.ndarray) -> np.ndarray:
        """Bursts that have a label wait until they are all that is left."""
        fresh = ordered[~self.by_burst[ordered]]
        firsts = np.sort(np.unique(self.bursts[fresh], return_index=True)[1])
        return fresh[firsts] if len(fresh) else ordered

    def draw(self, count: int) -> Draw:
        """`count` random images of those that the model gives a class, or this tag.

        Each check has an order of its own. In the last one's, the first undecided images would be
        those whose guesses have changed since.
        """
        library, now = self.library, self._now
        # The library's order is random too, up to the first image that waits for its guess.
        waiting = (self.guesses == UNDECIDED) & (self.given == UNDECIDED) & ~library.unreadable
        reached = np.flatnonzero(~np.logical_or.accumulate(waiting & library.in_job))
        seed = int(digest(now.basis, self.column), 16)
        order = np.random.default_rng(seed).permutation(reached[library.in_job[reached]])
        places = np.flatnonzero(self._is_checked[order])[:count]
        # Without the labelled images that would have been drawn, the hard ones would be missing.
        before = order[: places.max(initial=0)]
        passed = before[((self.given != UNDECIDED) & ~now.drawn(self.column))[before]]
        tags = {library.keys[n]: self.names[self.guesses[n]] for n in order[places]}
        fields = {"passed": tuple(library.keys[n] for n in passed), "job": library.job_id}
        return Draw(basis=now.basis).but(tags=tags, column=self.column, **fields)


@lru_cache
def interval_for_the_rest(right: int, total: int, left: int) -> tuple[float, float]:
    """The exact 95% interval, in per cent, of the share that is right among `left` guesses.

    `right` were right of `total` others, which were drawn from them at random.
    """

    def fewest(found: int) -> int:
        def is_plausible(rest: int) -> bool:
            return scipy.stats.hypergeom.sf(found - 1, total + left, found + rest, total) > 0.025

        return bisect_left(range(left + 1), True, key=is_plausible)

    return 100 * fewest(right) / left, 100 - 100 * fewest(total - right) / left
