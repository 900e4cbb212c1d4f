"""Each picture's tag at one moment, and the orders in which pictures are shown."""

from functools import cached_property

import numpy as np
from scipy.special import expit
from torch import Tensor

from pipeline.heads.label_errors import LISTED_FROM
from pipeline.tagging.review import spot_check
from pipeline.tagging.review.labels import NONE, Draw, Labels, Record
from pipeline.tagging.review.library import Library
from pipeline.tagging.review.model import UNDECIDED, Model

CANDIDATES = 2000  # the most doubtful pictures, from which a page is picked
# Between these cosines to a picture on the page, a candidate's weight falls from 1 to almost 0.
UNLIKE, ALIKE = 0.85, 0.97


class Tags:
    """A person's labels over a model's guesses. Arrays are [pictures].

    Args:
        library: the pictures.
        labels: the person's.
        record: the classes and spot checks.
        model: the latest one, which may not know the latest labels. One with other classes is
            ignored.

    Attributes:
        names: the classes, and then NONE. The arrays below hold positions in it, or UNDECIDED.
        latest: the labelled pictures' numbers, the latest decision first.
        given: the person's labels.
        guesses: for an undecided picture the label of its burst, if that has exactly one; else
            the model's guess.
        by_burst: bool, true where the guess is the burst's label.
        confidence: the probability of each guess.
        is_open: bool, true for the pictures that have a guess and wait for a decision.
    """

    def __init__(
        self, library: Library, labels: Labels, record: Record, model: Model | None
    ) -> None:
        self.library, self.labels, self.record = library, labels, record
        self.model = model if model and model.classes == record.classes else None
        self.names = (*record.classes, NONE)
        position = {name: n for n, name in enumerate(self.names)}
        keys = [key for key in reversed(list(labels)) if key in library.number_of]
        self.latest = np.array([library.number_of[key] for key in keys], int)
        self.given = np.full(len(library), UNDECIDED)
        self.given[self.latest] = [position[labels[key]] for key in keys]

        self.bursts = bursts = library.bursts
        least, most = np.full(len(library), len(self.names)), np.full(len(library), UNDECIDED)
        np.minimum.at(least, bursts[self.latest], self.given[self.latest])
        np.maximum.at(most, bursts[self.latest], self.given[self.latest])
        self.by_burst = (least == most)[bursts] & (self.given == UNDECIDED)
        guesses = self.model.guesses if self.model else UNDECIDED
        self.guesses = np.where(self.by_burst, most[bursts], guesses)
        self.confidence = np.where(self.by_burst, 1, self.model.confidence if self.model else 0)
        self.is_open = (self.given == UNDECIDED) & (self.guesses != UNDECIDED)
        self.is_open &= library.in_job & ~library.unreadable

    @cached_property
    def precision(self) -> spot_check.Precision | None:
        """The result of the latest spot check."""
        return spot_check.measured_precision(self.labels, self.record, self.library)

    @cached_property
    def likely_wrong(self) -> np.ndarray:
        """The labelled pictures that the other labels speak against, the worst first."""
        if self.model is None:
            return np.arange(0)
        check, number_of = self.model.check, self.library.number_of
        listed = (expit(check.log_odds) >= LISTED_FROM) & (check.suggestions != self.given)
        listed &= (self.model.given == self.given) & ~self.library.unreadable
        kept = [key for key, name in self.record.kept.items() if self.labels.get(key) == name]
        listed[[number_of[key] for key in kept if key in number_of]] = False
        found = np.flatnonzero(listed)
        return found[np.argsort(-check.log_odds[found], kind="stable")]

    def doubtful(self, candidates: np.ndarray, count: int) -> np.ndarray:
        """`count` of the pictures `candidates`: the most doubtful that are unlike each other.

        A burst gives one picture.
        """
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
        """The `count` of the pictures `candidates` whose guesses are the most probable."""
        ordered = candidates[np.argsort(-self.confidence[candidates], kind="stable")]
        return self._one_of_each_burst(ordered)[:count]

    def _one_of_each_burst(self, ordered: np.ndarray) -> np.ndarray:
        """Bursts that have a label wait until they are all that is left."""
        fresh = ordered[~self.by_burst[ordered]]
        firsts = np.sort(np.unique(self.bursts[fresh], return_index=True)[1])
        return fresh[firsts] if len(fresh) else ordered

    def nearest(self, candidates: np.ndarray, query: Tensor, count: int) -> np.ndarray:
        """The `count` of the pictures `candidates` of the highest cosine to `query` [dim]."""
        cosines = np.zeros(len(self.library), np.float32)
        for part, x in self.library.chunks(candidates):
            cosines[part] = (x @ query).numpy()
        return candidates[np.argsort(-cosines[candidates], kind="stable")[:count]]

    def draw(self, count: int) -> Draw:
        """The next `count` pictures in the library's random order that are tagged with a class.

        It stops at the first picture that still waits for its guess.
        """
        library = self.library
        waiting = (self.guesses == UNDECIDED) & (self.given == UNDECIDED)
        reached = ~np.logical_or.accumulate(waiting & library.in_job & ~library.unreadable)
        drawn = np.flatnonzero(reached & self.is_open & (self.guesses < len(self.record.classes)))
        drawn = drawn[:count]
        before = np.flatnonzero(
            ((self.given != UNDECIDED) & library.in_job)[: drawn.max(initial=0)]
        )
        earlier = spot_check.random_sample(self.labels, self.record, library)
        return Draw.model_construct(
            tags={library.keys[n]: self.names[self.guesses[n]] for n in drawn},
            passed=tuple(library.keys[n] for n in before[~earlier[before]]),
            basis=spot_check.basis(self.labels, self.record, library),
        )
