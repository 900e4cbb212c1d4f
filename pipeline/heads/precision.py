"""How likely each answer is to be right in one particular job.

Calibration holds for pictures like the held-out ones. A real job also has pictures of none of the
classes, and more of the classes that are hard to tell apart. Either way a class is given to more
pictures than it should be, and those excess answers are wrong and score lower than its usual ones.

So the job's answers of each class are modelled as a mixture: usual answers, whose scores are
distributed as the held-out ones, and excess answers, whose scores are shifted down. EM finds the
shares from the job itself, with no labels. An answer is right if it is a usual one, and right as
usual ones of its scores are. Wrong answers that score like right ones cannot be seen this way.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, ndtr, ndtri

BINS = 20  # of equal shares of the held-out scores
# How far usual and excess answers lie below the held-out ones, in standard deviations once those
# are made normal. With a smaller second shift, many right answers are taken for excess ones.
SHIFTS = np.array([0, 1.5, 2.5, 4])
# The number of answers at which a class's own value counts as much as that of all classes.
PRIOR_MEAN, PRIOR_SHARES = 15, 3
SIGNIFICANCE = 0.02
EM_STEPS = 200
FEW = 50  # pictures; in a smaller job even a large excess can go unnoticed
UNFAMILIAR_SCORE = -1e9


@dataclass(frozen=True)
class Answers:
    """A classifier's best class for some pictures. Every array is [pictures].

    Attributes:
        classes: the class's position.
        confidence: its calibrated probability, or 0 where the picture looks unfamiliar.
        resemblance: the out-of-distribution score; higher is more like the class.
    """

    classes: np.ndarray
    confidence: np.ndarray
    resemblance: np.ndarray

    def __len__(self) -> int:
        return len(self.classes)

    def take(self, rows: np.ndarray) -> Self:
        """The answers of these `rows` alone."""
        return type(self)(self.classes[rows], self.confidence[rows], self.resemblance[rows])

    @property
    def familiar(self) -> np.ndarray:
        """bool [pictures]."""
        return self.confidence > 0

    @property
    def scores(self) -> np.ndarray:
        """[pictures, 2]: the confidence's log odds, and the resemblance."""
        log_odds = logit(self.confidence.astype(float).clip(1e-6, 1 - 1e-6))
        return np.stack([log_odds, self.resemblance], axis=1)


class JobModel:
    """The mixture above, fitted to a job.

    Args:
        held_out: the answers for labelled pictures that the head was not fitted on.
        correct: bool [held-out pictures].
        job: the answers for the job, or for a random sample of it.
        n_classes: the number of classes.

    Attributes:
        differs: whether the job's scores are significantly lower than the held-out ones. If not,
            it is taken to have no excess answers.
    """

    def __init__(
        self, held_out: Answers, correct: np.ndarray, job: Answers, n_classes: int
    ) -> None:
        from scipy.stats import mannwhitneyu  # slow to import, and most commands do without

        self.n_classes = n_classes
        familiar = held_out.take(held_out.familiar)
        self._mean, self._spread = familiar.scores.mean(0), familiar.scores.std(0).clip(1e-6)
        self._fit_correctness(familiar, correct[held_out.familiar])
        usual = self._fit_class_means(held_out)
        self._edges = np.unique(np.quantile(usual, np.arange(1, BINS) / BINS, method="lower"))

        found = self._relative_scores(job)
        self.differs = bool(
            len(job) and mannwhitneyu(found, usual, alternative="less").pvalue < SIGNIFICANCE
        )
        self._usual_share = np.ones((n_classes, len(self._edges) + 1))
        if self.differs:
            counts = np.zeros_like(self._usual_share)
            np.add.at(counts, (job.classes, self._edges.searchsorted(found)), 1)
            below = np.array([0, *((usual <= edge).mean() for edge in self._edges), 1])
            components = np.diff(ndtr(ndtri(below) + SHIFTS[:, None]))
            self._usual_share = _usual_share(counts, components)

    def chance_usual(self, answers: Answers) -> np.ndarray:
        """[pictures]: the probability that each answer is not an excess one."""
        bins = self._edges.searchsorted(self._relative_scores(answers))
        return self._usual_share[answers.classes, bins]

    def chance_right(self, answers: Answers) -> np.ndarray:
        """[pictures]: the probability that each answer is right, in this job."""
        as_usual = expit(self._design(answers) @ self._weights + self._bias)
        return self.chance_usual(answers) * as_usual

    def _standardised(self, answers: Answers) -> np.ndarray:
        return (answers.scores - self._mean) / self._spread

    def _design(self, answers: Answers) -> sparse.csr_matrix:
        one_hot = sparse.identity(self.n_classes, format="csr")[answers.classes]
        return sparse.hstack([sparse.csr_matrix(self._standardised(answers)), one_hot], "csr")

    def _fit_correctness(self, answers: Answers, correct: np.ndarray) -> None:
        """Unlike the one temperature, this knows that some classes' answers are less reliable."""
        from sklearn.linear_model import LogisticRegression

        # Each row also counts a little as its opposite, so that there are always both outcomes.
        design, smoothing = self._design(answers), 1 / (len(correct) + 2)
        fitted = LogisticRegression(max_iter=1000).fit(
            sparse.vstack([design, design]),
            np.concatenate([correct, ~correct]),
            np.repeat([1 - smoothing, smoothing], len(correct)),
        )
        self._weights, self._bias = fitted.coef_[0], fitted.intercept_[0]

    def _fit_class_means(self, held_out: Answers) -> np.ndarray:
        """Learn each class's mean score, and return the held-out rows' relative scores."""
        classes, familiar = held_out.classes, held_out.familiar
        scores = self._standardised(held_out).sum(1) * familiar
        sums = np.bincount(classes, scores, self.n_classes)
        counts = np.bincount(classes, familiar, self.n_classes) + PRIOR_MEAN
        self._class_means = sums / counts
        # A row is left out of its own mean, as the job's rows are.
        means = (sums[classes] - scores) / (counts[classes] - 1)
        return np.where(familiar, scores - means, UNFAMILIAR_SCORE)

    def _relative_scores(self, answers: Answers) -> np.ndarray:
        """One score a picture, measured from its class's mean: a hard class is not suspect."""
        scores = self._standardised(answers).sum(1) - self._class_means[answers.classes]
        return np.where(answers.familiar, scores, UNFAMILIAR_SCORE)


def _usual_share(counts: np.ndarray, components: np.ndarray) -> np.ndarray:
    """The posterior of the first component, [classes, bins], under mixing weights found by EM.

    Args:
        counts: [classes, bins], the job's answers.
        components: [components, bins], each a distribution over the bins.
    """
    weights = np.full((len(counts), len(components)), 1 / len(components))
    for _ in range(EM_STEPS):
        expected = weights * ((counts / (weights @ components + 1e-12)) @ components.T)
        # A class with few answers borrows the shares of the whole job.
        weights = expected + PRIOR_SHARES * expected.sum(0) / expected.sum()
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


def describe(precision: float, job: Answers, kept: np.ndarray, model: JobModel) -> str:
    """What is estimated for `job`, if the answers `kept` (bool [pictures]) are given."""
    sentences = []
    if kept.any():
        right = min(0.99, model.chance_right(job)[kept].mean())
        sentences.append(
            f"Precision {precision:g}: about {max(0.01, kept.mean()):.0%} of this job keeps a label"
            + (f", and an estimated {right:.0%} of those are right." if len(job) >= FEW else ".")
        )
    else:
        sentences.append(f"Precision {precision:g}: hardly any answer, or none, is sure enough.")
    if len(job) < FEW:
        sentences.append(
            f"{len(job)} picture(s) are too few for an estimate: the precision holds only if they "
            "are like the labelled ones."
        )
    elif model.differs:
        sentences.append(
            "The job scores lower than the labelled pictures did, as when it has pictures of none "
            "of the classes or mostly hard ones. That is allowed for, but pictures that closely "
            "resemble a wrong class are not seen, so check a sample."
        )
    else:
        sentences.append("Its scores show no drop from those of the labelled pictures.")
    return " ".join(sentences)
