"""The probability that each answer is right, in one particular job.

Calibration holds for images like the held-out ones. A real job also has images of none of the
classes, and more of the classes that are hard to tell apart. Either way a class is given to more
images than it should be, and those excess answers are wrong and score lower than its usual ones.

So the job's answers of each class are modelled as a mixture: usual answers, whose scores are
distributed as the held-out ones, and excess answers, whose scores are shifted down. EM finds the
shares from the job itself, with no labels. An answer is right if it is a usual one, and right as
usual ones of its scores are. Wrong answers that score like right ones cannot be seen this way.

The score adds up three things: the confidence, the cosine to the class's mean, and whether the
image's nearest neighbours are held-out images or others of the job. The last finds a foreign
class that lies close to a known one, as its images have neighbours in the job alone.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # its modules load on first use, which takes 0.4 s that tagging does not need
import torch

BINS = 20  # of equal shares of the held-out scores
# How far usual and excess answers lie below the held-out ones, in standard deviations once those
# are made normal. With a smaller second shift, many right answers are taken for excess ones.
SHIFTS = np.array([0, 1.5, 2.5, 4])
WRONG_SHIFT, PRIOR_WRONG = 1.0, 10  # SHIFTS hold in full if wrong held-out answers lie this low
# The number of answers at which a class's own value counts as much as that of all classes.
PRIOR_MEAN, PRIOR_NEIGHBOURS, PRIOR_SHARES = 15, 2, 3
PRIOR_USUAL = 10  # answers
NEIGHBOURS, MOST_JOB_NEIGHBOURS = 8, 2000
COPY = 0.995  # the cosine from which a neighbour is the image itself, or a copy
# The neighbour score's weight beside the other two, and the rows a class at which it has half.
NEIGHBOUR_WEIGHT, HALF_WEIGHT_ROWS = 3.0, 20
SIGNIFICANCE = 0.02
EM_STEPS = 200
FEW = 30  # images; a smaller job says too little about its own mix
UNFAMILIAR_SCORE = -1e9


@dataclass(frozen=True)
class Guesses:
    """A classifier's best class for some images. Arrays are [images] unless stated."""

    classes: np.ndarray
    confidence: np.ndarray  # calibrated, or 0 where the image looks unfamiliar
    ood_score: np.ndarray  # higher is more like the class
    embedding: np.ndarray  # float32 [images, dim] at unit length; dim may be 0

    def __len__(self) -> int:
        return len(self.classes)

    def take(self, rows: np.ndarray) -> Self:
        """The answers of these `rows` alone."""
        return type(self)(*(column[rows] for column in vars(self).values()))

    @property
    def familiar(self) -> np.ndarray:
        """bool [images]."""
        return self.confidence > 0

    @property
    def scores(self) -> np.ndarray:
        """[images, 2]: the confidence's log odds, and the out-of-distribution score."""
        log_odds = scipy.special.logit(self.confidence.astype(float).clip(1e-6, 1 - 1e-6))
        return np.stack([log_odds, self.ood_score], axis=1)


class JobModel:
    """The mixture of usual and excess answers, fitted to a job.

    Args:
        held_out: the answers for labelled images that the head was not fitted on.
        correct: bool [held-out images].
        job: the answers for the job, or for a random sample of it.
        n_classes: the number of classes.

    Attributes:
        differs: whether the job's scores are significantly lower than the held-out ones. If not,
            or if it is small, it is taken to have no excess answers.
    """

    def __init__(
        self, held_out: Guesses, correct: np.ndarray, job: Guesses, n_classes: int
    ) -> None:
        self.n_classes = n_classes
        familiar = held_out.take(held_out.familiar)
        self._mean, self._spread = familiar.scores.mean(0), familiar.scores.std(0).clip(1e-6)
        self._fit_correctness(familiar, correct[held_out.familiar])
        own = self._standardised(held_out).sum(1)
        self._class_means, usual = self._centred(own, held_out, PRIOR_MEAN)
        usual[~held_out.familiar] = UNFAMILIAR_SCORE
        self._neighbour_weight, self._edges = 0.0, np.zeros(0)
        self._usual_share = np.ones((n_classes, 1))

        found = self._relative_scores(job)
        self.differs = bool(
            len(job) >= FEW
            and scipy.stats.mannwhitneyu(found, usual, alternative="less").pvalue < SIGNIFICANCE
        )
        if self.differs:
            if held_out.embedding.shape[1]:
                usual += held_out.familiar * self._fit_neighbours(held_out, job, usual)
            self._fit_mixture(usual, correct, job)

    def chance_usual(self, answers: Guesses) -> np.ndarray:
        """[images]: the probability that each answer is not an excess one."""
        bins = self._edges.searchsorted(self._relative_scores(answers))
        return self._usual_share[answers.classes, bins]

    def chance_right(self, answers: Guesses) -> np.ndarray:
        """[images]: the probability that each answer is right, in this job."""
        as_usual = scipy.special.expit(self._design(answers) @ self._weights + self._bias)
        return self.chance_usual(answers) * as_usual

    def _standardised(self, answers: Guesses) -> np.ndarray:
        return (answers.scores - self._mean) / self._spread

    def _design(self, answers: Guesses) -> "scipy.sparse.csr_matrix":
        one_hot = scipy.sparse.identity(self.n_classes, format="csr")[answers.classes]
        return scipy.sparse.hstack(
            [scipy.sparse.csr_matrix(self._standardised(answers)), one_hot], "csr"
        )

    def _fit_correctness(self, answers: Guesses, correct: np.ndarray) -> None:
        """Regress correctness on the scores and the class: some classes are less reliable."""
        from sklearn.linear_model import LogisticRegression

        # Each row also counts a little as its opposite, so that there are always both outcomes.
        design, smoothing = self._design(answers), 1 / (len(correct) + 2)
        fitted = LogisticRegression(max_iter=1000).fit(
            scipy.sparse.vstack([design, design]),
            np.concatenate([correct, ~correct]),
            np.repeat([1 - smoothing, smoothing], len(correct)),
        )
        self._weights, self._bias = fitted.coef_[0], fitted.intercept_[0]

    def _fit_mixture(self, usual: np.ndarray, correct: np.ndarray, job: Guesses) -> None:
        """Find each class's share of usual answers by bin, given the held-out scores `usual`."""
        self._edges = np.unique(np.quantile(usual, np.arange(1, BINS) / BINS, method="lower"))
        counts = np.zeros((self.n_classes, len(self._edges) + 1))
        np.add.at(counts, (job.classes, self._edges.searchsorted(self._relative_scores(job))), 1)
        below = np.array([0, *((usual <= edge).mean() for edge in self._edges), 1])
        # A model that hardly tells its wrong answers from the rest will hardly tell excess ones.
        normal = scipy.special.ndtri((usual.argsort().argsort() + 0.5) / len(usual))
        wrong = (PRIOR_WRONG * WRONG_SHIFT - normal[~correct].sum()) / (PRIOR_WRONG + sum(~correct))
        shifts = SHIFTS * np.clip(wrong / WRONG_SHIFT, 0.5, 1)
        self._usual_share = _usual_share(
            counts, np.diff(scipy.special.ndtr(scipy.special.ndtri(below) + shifts[:, None]))
        )

    def _fit_neighbours(self, held_out: Guesses, job: Guesses, usual: np.ndarray) -> np.ndarray:
        """Add the neighbour score to `_relative_scores`. Return it for the held-out rows."""
        typical = np.median(usual[held_out.familiar])
        clear = job.take(self._relative_scores(job) >= typical)
        in_order = job.embedding[:, 0].argsort()  # so that the job's own order does not matter
        chosen = in_order[:: math.ceil(len(job) / MOST_JOB_NEIGHBOURS)]
        self._neighbours = held_out.embedding, job.embedding[chosen]
        means, scores = self._centred(self._closeness(held_out), held_out, PRIOR_NEIGHBOURS)

        # A job from another source is closer to itself throughout, and no more often wrong for
        # that. So the answers that are clear by the other scores must score as the held-out ones.
        offset = 0.0
        if len(clear):
            offset = np.median(scores[held_out.familiar & (usual >= typical)]) - np.median(
                self._closeness(clear) - means[clear.classes]
            )
        rows = len(held_out) / self.n_classes  # with few, their neighbours are of other classes
        weight = NEIGHBOUR_WEIGHT / (1 + (HALF_WEIGHT_ROWS / rows) ** 2) / max(scores.std(), 1e-6)
        self._neighbour_weight = weight
        self._class_means = self._class_means + weight * (means - offset)
        return weight * scores

    def _closeness(self, answers: Guesses) -> np.ndarray:
        """The mean cosine to the nearest held-out images, less that to the job's nearest."""
        held_out, job = self._neighbours
        as_many = max(1, round(NEIGHBOURS * len(job) / len(held_out)))  # the same share of each
        return _mean_cosine(answers.embedding, held_out, NEIGHBOURS) - _mean_cosine(
            answers.embedding, job, as_many
        )

    def _centred(
        self, scores: np.ndarray, held_out: Guesses, prior: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each class's mean of `scores` [held-out images], and the scores less their mean."""
        classes, familiar = held_out.classes, held_out.familiar
        sums = np.bincount(classes, scores * familiar, self.n_classes)
        sums += prior * scores[familiar].mean()
        counts = np.bincount(classes, familiar, self.n_classes) + prior
        # A row is left out of its own mean, as the job's rows are.
        return sums / counts, scores - (sums[classes] - scores) / (counts[classes] - 1)

    def _relative_scores(self, answers: Guesses) -> np.ndarray:
        """One score an image, less its class's mean, so that a hard class is not suspect."""
        scores = self._standardised(answers).sum(1) - self._class_means[answers.classes]
        if self._neighbour_weight:
            scores += self._neighbour_weight * self._closeness(answers)
        return np.where(answers.familiar, scores, UNFAMILIAR_SCORE)


def _mean_cosine(queries: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """For unit vectors [queries, dim]: the mean cosine to the `count` nearest of `others`."""
    means = []
    for chunk in torch.from_numpy(queries).split(1024):
        cosines = chunk @ torch.from_numpy(others).T
        nearest = cosines.masked_fill_(cosines > COPY, 0).topk(min(count, len(others)))
        means.append(nearest.values.mean(1))
    return torch.cat(means).numpy()


def _usual_share(counts: np.ndarray, components: np.ndarray) -> np.ndarray:
    """The posterior of the first component, [classes, bins], under mixing weights found by EM.

    Args:
        counts: [classes, bins], the job's answers.
        components: [components, bins], each a distribution over the bins.
    """
    weights = np.full((len(counts), len(components)), 1 / len(components))
    for _ in range(EM_STEPS):
        expected = weights * ((counts / (weights @ components + 1e-12)) @ components.T)
        # A class with few answers borrows the shares of the whole job, and a small job leans
        # towards having no excess.
        overall = expected.sum(0) + PRIOR_USUAL * (SHIFTS == 0)
        weights = expected + PRIOR_SHARES * overall / overall.sum()
        weights /= weights.sum(1, keepdims=True)
    return weights[:, :1] * components[0] / (weights @ components + 1e-12)


def lowest_chance(chances: np.ndarray, precision: float) -> float:
    """The lowest cut at which those `chances` [answers] that reach it have a mean of `precision`.

    It is 0 if all may stay, and `precision` itself if none may.
    """
    if len(chances) and chances.mean() >= precision:
        return 0.0
    values, counts = (each[::-1] for each in np.unique(chances, return_counts=True))
    kept = np.count_nonzero((values * counts).cumsum() / counts.cumsum() >= precision)
    # Halfway to the next value, so that rounding in another batch moves no answer across it.
    return min(precision, float(values[kept - 1 : kept + 1].mean())) if kept else precision


def describe(precision: float, job: Guesses, kept: np.ndarray, model: JobModel) -> str:
    """A message on the share of `job` that is `kept` (bool [images]), and its precision."""
    sentences = [f"Precision {precision:g}:"]
    if kept.any():
        share, right = max(0.01, kept.mean()), min(0.99, model.chance_right(job)[kept].mean())
        estimate = f", and an estimated {right:.0%} of those are right" if len(job) >= FEW else ""
        sentences.append(f"about {share:.0%} of this job keeps a label{estimate}.")
    else:
        sentences.append("hardly any answer, or none, is sure enough.")
    if len(job) < FEW:
        sentences.append(
            f"{len(job)} image(s) are too few for an estimate: the precision holds only if they "
            "are like the labelled ones."
        )
    elif model.differs:
        sentences.append(
            "The job scores lower than the labelled images, as do images of no class, of hard "
            "classes or from another source; label some of its own to keep more. Images that "
            "closely resemble a wrong class can make the estimate too high: check a sample."
        )
    else:
        sentences.append("Its scores show no drop from those of the labelled images.")
    return " ".join(sentences)
