"""What a review learns: which class a picture is of, and whether it is of any.

A person labels the doubtful pictures, or one class after another. Such labels are no fair sample
of their classes, and the anchored head does worse on them than the names alone. So each class also
gets a few pseudo-labels: random pictures that clearly fit its name. They are never held out, so
only the person's labels weigh the head's terms.

The constants were chosen on MiniPlaces' training images.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from pipeline.heads.anchored import GENERIC_MARGIN, even_folds, fit_stack, name_classifier
from pipeline.heads.calibration import FEWEST_RANDOM, fit_temperature
from pipeline.heads.label_errors import LabelCheck, check_scores, limited_rows
from pipeline.heads.ood import Rejector
from pipeline.heads.zero_shot import MARGIN, zero_shot_rejector
from pipeline.nets.siglip_text import prompt
from pipeline.tagging.review.library import Library
from pipeline.tagging.search import FEATURE

UNDECIDED = -1  # in an array of class numbers, where the number of classes stands for none of them
PSEUDO_LABELS = 10  # a class
CLEAR_FIT = 3.0  # logits above the generic prompt
LEAST_SUPPORT = -2.0  # in logits, summed over a class's labels; below it the name is not trusted
# The standard deviations of the rejector's prior, whose mean is the zero-shot rule.
SLOPE_DEVIATION, WEIGHT_DEVIATION, BIAS_DEVIATION = 0.3, 3.0, 2.0


class ZeroShot:
    """What the class names alone say of each picture. It is computed once a picture.

    Args:
        classes: at least one name.
        library: the pictures.

    Attributes:
        texts: [classes, dim], from `name_classifier`.
        rejector: the rule of `predict --labels`.
        best: int [pictures], the best name.
        logits: [pictures], its logit above the generic prompt.
        margins: [pictures], from `rejector`.
    """

    def __init__(self, classes: Sequence[str], library: Library) -> None:
        self.classes, self.library = tuple(classes), library
        text = library.siglip.text
        self.texts = name_classifier(text, classes)
        vectors = text([prompt(name) for name in classes])
        self.rejector = zero_shot_rejector(text, vectors)
        self.best = np.full(len(library), UNDECIDED)
        self.logits, self.margins = torch.zeros(len(library)), torch.zeros(len(library))

    def update(self) -> np.ndarray:
        """Score the pictures that have become ready. Returns the numbers of all that are scored."""
        new = np.flatnonzero(self.library.ready & (self.best == UNDECIDED))
        for part, x in self.library.chunks(new):
            self.logits[part], best = (x @ self.texts.T).max(1)
            self.best[part], self.margins[part] = best.numpy(), self.rejector.margins(x)
        return np.flatnonzero(self.best != UNDECIDED)


@dataclass(frozen=True)
class Examples:
    """The pictures that a head was fitted on. Arrays are [examples] unless stated.

    Attributes:
        numbers: their numbers in the library.
        labels: a person's label, or a pseudo-label.
        folds: from `even_folds`; -1 for a pseudo-label.
        scores: [examples, classes] from a head that did not see the example; NaN in fold -1.
        is_random: bool, true for those that are held out and were not picked by any score.
    """

    numbers: np.ndarray
    labels: np.ndarray
    folds: np.ndarray
    scores: Tensor
    is_random: np.ndarray

    @property
    def can_calibrate(self) -> bool:
        """Whether enough of them are random."""
        return int(self.is_random.sum()) >= FEWEST_RANDOM and self.scores.shape[1] > 1


class Model:
    """A model fitted on a person's labels, with its guess for every picture that is ready.

    Args:
        names: the classes, and their zero-shot scores.
        given: int [pictures], the person's labels.
        latest: the labelled pictures, the latest decision first.
        random: bool [pictures], true for a random sample of the library. Only it calibrates.

    Attributes:
        guesses: int [pictures]; UNDECIDED where a picture was not ready.
        confidence: [pictures], the probability of that guess.
        best_scores: [pictures], the best class's probability among the classes, as in `predict`.
        check: how likely each picture's label is to be wrong.
    """

    @torch.no_grad()
    def __init__(
        self, names: ZeroShot, given: np.ndarray, latest: np.ndarray, random: np.ndarray
    ) -> None:
        self.names, self.classes, self.given = names, names.classes, given
        library, scored = names.library, names.update()
        latest = latest[names.best[latest] != UNDECIDED]
        self.rejector = _fit_rejector(names, limited_rows(latest, given), given)
        of_a_class = latest[given[latest] < len(self.classes)]
        self.weight, self.bias = names.texts, torch.zeros(len(self.classes))
        self.examples = examples = self._fit_head(limited_rows(of_a_class, given), random)
        self.temperature = 1.0
        if examples.can_calibrate:
            labels = torch.from_numpy(examples.labels[examples.is_random])
            self.temperature = fit_temperature(examples.scores[examples.is_random], labels)[0]
        self.check = self._check_labels(np.setdiff1d(of_a_class, examples.numbers))

        self.guesses = np.full(len(library), UNDECIDED)
        self.confidence, self.best_scores = np.zeros((2, len(library)), np.float32)
        for part, x in library.chunks(scored):
            of_any, by_class = self._probabilities(part, x)
            best, guesses = by_class.max(1)
            self.best_scores[part] = best.numpy()
            self.guesses[part] = guesses.where(of_any >= 0.5, len(self.classes)).numpy()
            self.confidence[part] = (of_any * best).where(of_any >= 0.5, 1 - of_any).numpy()

    def probabilities(self, number: int) -> list[float]:
        """For the picture `number`: the probability of each class, and last that of none."""
        part = np.array([number])
        of_any, by_class = self._probabilities(part, self.names.library.take(part))
        return torch.cat([of_any * by_class[0], 1 - of_any]).tolist()

    def _probabilities(self, part: np.ndarray, x: Tensor) -> tuple[Tensor, Tensor]:
        of_any = self.rejector.log_odds(x, self.names.margins[part]).sigmoid()
        return of_any, (F.linear(x, self.weight, self.bias) / self.temperature).softmax(1)

    def _fit_head(self, labelled: np.ndarray, random: np.ndarray) -> Examples:
        """With examples of fewer than two classes, the head stays the zero-shot one."""
        names, library = self.names, self.names.library
        pseudo = _pseudo_labelled(names, labelled, self.given)
        numbers = np.concatenate([labelled, pseudo])
        labels = np.concatenate([self.given[labelled], names.best[pseudo]])
        scores = torch.full((len(numbers), len(self.classes)), torch.nan)
        if len(np.unique(labels)) < 2:
            nowhere = np.full(len(numbers), -1)
            return Examples(numbers, labels, nowhere, scores, nowhere >= 0)
        x, targets = library.take(numbers), torch.from_numpy(labels)
        # A feature's value orders the bursts at random.
        folds = even_folds(library.take(library.bursts[numbers])[:, 0], targets)
        folds[len(labelled) :] = -1
        stack = fit_stack(x, targets, names.texts, [x.shape[1]], folds)
        self.weight, self.bias = stack.terms.summed(stack.weights)
        for fold, terms in stack.without_fold.items():
            scores[folds == fold] = F.linear(x[folds == fold], *terms.summed(stack.weights))
        # A spot check draws only pictures that are tagged with a class.
        is_tagged = self.rejector.log_odds(x, names.margins[numbers]) >= 0
        is_random = random[numbers] & ((folds >= 0) & is_tagged).numpy()
        return Examples(numbers, labels, folds.numpy(), scores, is_random)

    def _check_labels(self, unused: np.ndarray) -> LabelCheck:
        """`unused` are the labelled pictures that were too many to fit on."""
        library, held_out = self.names.library, np.flatnonzero(self.examples.folds >= 0)
        if not len(held_out):
            return LabelCheck.unchecked(len(library))
        numbers = np.concatenate([self.examples.numbers[held_out], unused])
        scores = [F.linear(x, self.weight, self.bias) for _, x in library.chunks(unused)]
        check = check_scores(
            torch.cat([self.examples.scores[held_out], *scores]), self.given[numbers]
        )
        return check.placed(numbers, len(library))


def _pseudo_labelled(names: ZeroShot, labelled: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Undecided pictures that clearly fit each name, unless the labels refute it.

    They come from the end of the library's random order, as spot checks draw from its start.
    """
    support = np.zeros(len(names.classes))
    for part, x in names.library.chunks(labelled):
        own = (x * names.texts[given[part]]).sum(1).numpy()
        np.add.at(support, given[part], own - GENERIC_MARGIN)
    is_clear = ((names.logits > CLEAR_FIT) & (names.margins > -MARGIN)).numpy()
    found = np.flatnonzero(is_clear & (given == UNDECIDED) & (support > LEAST_SUPPORT)[names.best])
    found = found[np.lexsort((-found, names.best[found]))]
    place_in_class = np.arange(len(found)) - np.searchsorted(names.best[found], names.best[found])
    return found[place_in_class < PSEUDO_LABELS]


def _fit_rejector(names: ZeroShot, labelled: np.ndarray, given: np.ndarray) -> Rejector:
    """Logistic regression. Unlike a discriminant, it is not biased by which pictures are picked."""
    if not len(labelled):
        return names.rejector
    x, start = names.library.take(labelled), names.margins[labelled] + MARGIN
    centre = x.mean(0)
    columns = SLOPE_DEVIATION * start[:, None], torch.full((len(x), 1), BIAS_DEVIATION)
    design = torch.cat([*columns, WEIGHT_DEVIATION * (x - centre)], 1)
    targets = torch.from_numpy(given[labelled] < len(names.classes)).float()

    def objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
        logits = start + design @ torch.from_numpy(steps).float()
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum").item()
        return loss + steps @ steps / 2, ((logits.sigmoid() - targets) @ design).numpy() + steps

    bounds = [(-1 / SLOPE_DEVIATION, None)] + [(None, None)] * (design.shape[1] - 1)
    found = minimize(objective, np.zeros(design.shape[1]), jac=True, bounds=bounds, tol=1e-5)
    steps = torch.from_numpy(found.x).float()
    slope, weight = 1 + SLOPE_DEVIATION * steps[0], WEIGHT_DEVIATION * steps[2:]
    bias = slope * MARGIN + BIAS_DEVIATION * steps[1] - weight @ centre
    learnt = {"slope": slope, "weight": weight, "bias": bias}
    return Rejector(FEATURE, names.rejector.state_dict() | learnt)
