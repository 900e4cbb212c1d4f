"""A review at one moment: labels over guesses, the orders of images, and the spot checks.

A group is the classes, or one tag. Each has a column in the labels file.

The model does not learn from spot checks until something else changes. So pages in a row measure
one model, and it is the one whose guesses are written.
"""

from bisect import bisect_left
from collections import defaultdict
from functools import cached_property, lru_cache

import numpy as np
import scipy

from pipeline.datasets.split import UNDECIDED
from pipeline.heads.label_errors import LISTED_FROM
from pipeline.store.artefacts import Info, digest
from pipeline.tagging.review.labels import CLASSES, NONE, Draw, Labels, Record
from pipeline.tagging.review.library import Library
from pipeline.tagging.review.model import Model

CANDIDATES = 2000  # the most doubtful images, from which a page is picked
# Between these cosines to an image on the page, a candidate's weight falls from 1 to almost 0.
UNLIKE, ALIKE = 0.85, 0.97
COUNTLESS = 10**7  # stands for the number of guesses that an earlier model made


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
        check, library = self.model.check, self.library
        listed = scipy.special.expit(check.log_odds) >= LISTED_FROM
        listed &= (check.suggestions != self.given) & (self.model.given == self.given)
        kept = (key for key, _ in self._now.record.kept.items() & self.labels.items())
        found = np.flatnonzero(listed & ~library.unreadable & ~library.mask(kept))
        return found[np.argsort(-check.log_odds[found], kind="stable")]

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
