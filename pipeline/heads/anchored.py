"""A linear classifier that starts from the class names, and moves as far as the labels warrant.

Its score for class c is a weighted sum of linear terms:

    s_c(x) = u_c (w_0 (t_c . x - level) - w_1 t_c . m) + w_2 (1 - u_c)
             + sum_j (v_c a_j + (1 - v_c) b_j) d_jc(x)

t_c is the zero-shot classifier, centred over the classes, and m the mean image: w_1 corrects a
name that draws too many images or too few. u_c is 1 if the name describes the class's examples,
or else 0, and v_c = u_c mean(u)^2. d_j is the discriminant of input j. The weights w, a and b
maximise a Gaussian prior times the softmax likelihood of out-of-fold scores (stacking).

The constants were chosen on training images of MiniPlaces and SUN397.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import scipy  # its modules load on first use, which takes 0.4 s that tagging does not need
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config.registry import register_head
from pipeline.config.schema import Recipe
from pipeline.heads.discriminant import DiscriminantHead, class_means, discriminant
from pipeline.heads.names import Vocabulary, name_vectors
from pipeline.heads.table import FitData
from pipeline.nets.backbone import backbone_name
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.errors import UserError

FOLDS = 5
STACKING_SCORES = 2_000_000  # rows times classes: plenty for a dozen weights, in little memory
# The prior of each term's weight, as (mean, standard deviation). The means are what one example
# a class gets, as nothing can then be held out. The last two are for a discriminant.
NAMES_PRIOR = (0.9, 0.3)
CENTRING_PRIOR = (0.2, 0.3)
OFFSET_PRIOR = (0.0, 2.0)
NAMED_PRIOR = (2.0, 3.0)
UNNAMED_PRIOR = (13.0, 5.0)
# Of the examples of a well-named class, the share that the name is taken to miss altogether.
MISSED_SHARE = 0.02
# The prior of the share of usable names: mostly all are, or else none.
SHARE_PRIOR = {0.995: 0.7, 0.9: 0.05, 0.7: 0.04, 0.5: 0.03, 0.3: 0.02, 0.1: 0.01, 0.005: 0.15}
# On its own images a scene's name scores about 5 logits above this text, and "17" or "misc" 0.
GENERIC_PROMPT, GENERIC_MARGIN = "a photo", 1.0


@register_head("anchored")
class AnchoredHead(DiscriminantHead):
    """The scores s_c as one linear layer. Its first input is a SigLIP 2 net's `feature`."""

    def fit(self, data: FitData) -> None:
        """Learn from `data.train` and the names `data.classes`."""
        text = TextEncoder(data.recipe.nets[self.inputs[0].partition(".")[0]])
        self.learn(data, text)

    def learn(self, data: FitData, text: TextEncoder) -> Tensor:
        """Learn from `data.train` and the names `data.classes`, which `text` reads.

        Returns:
            Out-of-fold scores [rows, classes]; NaN for a class with nothing else to learn from.
        """
        x, labels = data.train.apply(self.vectors, self.inputs), torch.from_numpy(data.train.labels)
        # The run's folds keep near-duplicates together. Without them, sort by one feature, as a
        # repeatable shuffle that keeps copies together.
        folds = even_folds(x[:, 0] if data.folds is None else torch.from_numpy(data.folds), labels)
        texts = name_classifier(text, data.classes)
        is_plain = Vocabulary(text, data.classes).is_plain
        terms = Terms(x, labels, texts, is_plain, self.widths)
        without = {
            fold: Terms(x[folds != fold], labels[folds != fold], texts, is_plain, self.widths)
            for fold in folds[folds >= 0].unique().tolist()
        }
        weights = stacking_weights(x, labels, folds, without, len(self.widths))
        matrix, bias = terms.summed(weights)
        self.linear.load_state_dict({"weight": matrix, "bias": bias})
        reported = zip(["names", *self.inputs], terms.mean_weights(weights), strict=True)
        self.chosen["weights"] = {name: round(value, 2) for name, value in reported}
        self.chosen["ignored_names"] = list(compress(data.classes, ~terms.named))
        scores = torch.full((len(x), len(texts)), torch.nan)
        for fold, others in without.items():
            scores[folds == fold] = F.linear(x[folds == fold], *others.summed(weights))
        return scores

    @classmethod
    def shared_settings(cls, recipe: Recipe) -> dict[str, Any] | None:
        """Whether the text tower is the user's own. A first input that has none is refused."""
        nets = [recipe.nets[h.nets[0]] for h in recipe.heads.values() if h.kind == "anchored"]
        for net in nets:
            if backbone_name(net.arch) != "siglip":
                raise UserError(
                    f"an anchored head reads class names with its first input's net, and "
                    f"{net.arch} cannot: put a SigLIP 2 net's feature first, or use an svm head"
                )
        return {"text_tower": "own"} if any(net.weights for net in nets) else None


def name_classifier(text: TextEncoder, classes: Sequence[str]) -> Tensor:
    """[classes, dim]: the zero-shot logits of `classes`, less that of a generic prompt."""
    return text.logit_scale * (name_vectors(text, classes) - text([GENERIC_PROMPT]))


class Terms:
    """The terms of s_c in the order w_0, w_1, w_2, a_1, b_1, ..., fitted on some rows.

    Args:
        x: [rows, sum of widths].
        labels: int64 [rows].
        texts: the zero-shot classifier [classes, widths[0]].
        is_plain: bool [classes], true for the names in plain words.
        widths: the length of each input.

    Attributes:
        named: bool [classes], from `usable_names`.
    """

    def __init__(
        self, x: Tensor, labels: Tensor, texts: Tensor, is_plain: Tensor, widths: Sequence[int]
    ) -> None:
        self._widths = list(widths)
        blocks = x.split(self._widths, dim=1)
        self.named = usable_names(blocks[0] @ texts.T, labels, is_plain)
        named = self.named.float()
        texts = named[:, None] * (texts - named @ texts / named.sum().clamp(min=1))
        # Less this level the logits are log likelihood ratios, as the discriminants' scores are.
        logits = (blocks[0] @ texts.T)[self.named[labels]]
        level = (logits.logsumexp(1) - np.log(len(texts))).mean().nan_to_num()
        centre = class_means(blocks[0], labels, len(texts))[1]
        nothing = torch.zeros_like(texts)
        self._terms = [
            (0, texts, -level * named),
            (0, nothing, -texts @ centre),
            (0, nothing, 1 - named),
        ]
        # Only examples can tell a named class from an unnamed one. So the fewer classes are named,
        # the more their discriminants take the weight of the unnamed.
        self._by_name = by_name = named * named.mean() ** 2
        for index, block in enumerate(blocks):
            weight, bias = discriminant(block, labels, len(texts))
            self._terms += [
                (index, on[:, None] * weight, on * bias) for on in (by_name, 1 - by_name)
            ]

    def scores(self, x: Tensor) -> Tensor:
        """Each term's scores [rows, classes, terms] of `x` [rows, sum of widths]."""
        blocks = x.split(self._widths, dim=1)
        return torch.stack([F.linear(blocks[index], *term) for index, *term in self._terms], 2)

    def summed(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix [classes, sum of widths] and bias [classes] of the sum under `weights`."""
        matrix = torch.zeros(len(self.named), sum(self._widths))
        blocks, total_bias = matrix.split(self._widths, dim=1), torch.zeros(len(self.named))
        for factor, (index, weight, bias) in zip(weights, self._terms, strict=True):
            blocks[index].add_(factor * weight)
            total_bias += factor * bias
        return matrix, total_bias

    def mean_weights(self, weights: Tensor) -> list[float]:
        """The weight of the names and then of each input, as means over the classes."""
        by_name = self._by_name.mean()
        streams = by_name * weights[3::2] + (1 - by_name) * weights[4::2]
        return [(weights[0] * self.named.float().mean()).item(), *streams.tolist()]


def usable_names(logits: Tensor, labels: Tensor, is_plain: Tensor) -> Tensor:
    """Whether each class's name describes its examples: bool [classes].

    The text vectors never saw the rows, so this needs no folds. The classes share their
    evidence: among names that fit, one bad example does not condemn a name, and among names
    that do not, one lucky example does not save it. A class with no examples keeps its name.

    Args:
        logits: the zero-shot logits [rows, classes].
        labels: int64 [rows].
        is_plain: bool [classes], true for the names in plain words.
    """
    n_classes = logits.shape[1]
    counts = labels.bincount(minlength=n_classes)
    own = torch.arange(len(labels)), labels
    # A row supports its name if the name beats the other names, however popular each is, and
    # also says more than the generic prompt. Each factor is about 1 when the row tells nothing.
    centred = logits - class_means(logits, labels, n_classes)[1]
    ratios = n_classes * centred.softmax(1)[own] * 2 * (logits[own] - GENERIC_MARGIN).sigmoid()
    by_row = (MISSED_SHARE + (1 - MISSED_SHARE) * ratios).log()
    # A person labels the doubtful images first, and every name does badly on those. So a row
    # speaks against a name in plain words only as far as the names are sure of it.
    first, second = logits.softmax(1).topk(2).values.T
    by_row = by_row.where(~is_plain[labels] | (by_row > 0), (first - second) * by_row)
    evidence = torch.zeros(n_classes).index_add_(0, labels, by_row)
    # The share of usable names is summed out.
    shares, prior = torch.tensor(list(SHARE_PRIOR.items())).T
    log_odds = evidence + shares.logit()[:, None]
    log_likelihood = (F.softplus(log_odds) + (1 - shares[:, None]).log()).sum(1)
    posterior = (log_likelihood + prior.log()).softmax(0) @ log_odds.sigmoid()
    return (posterior > 0.5) | (counts == 0)


def stacking_weights(
    x: Tensor, labels: Tensor, folds: Tensor, without_fold: Mapping[int, Terms], n_inputs: int
) -> Tensor:
    """The most probable weight of each term, given the scores of the terms `without_fold`."""
    # With few labels SigLIP's features are the better ones, so the others start lower.
    starts = [1.0] + [0.5 / max(1, n_inputs - 1)] * (n_inputs - 1)
    streams = [(s * mean, sd) for s in starts for mean, sd in (NAMED_PRIOR, UNNAMED_PRIOR)]
    mean, deviation = torch.tensor([NAMES_PRIOR, CENTRING_PRIOR, OFFSET_PRIOR, *streams]).T
    if not without_fold:
        return mean
    scores, targets = [], []
    for fold, terms in without_fold.items():
        step = 1 + len(labels) * len(terms.named) // STACKING_SCORES
        outside = (folds == fold).nonzero()[::step, 0]
        scores.append(terms.scores(x[outside]))
        targets.append(labels[outside])
    design, target = torch.cat(scores), torch.cat(targets)
    # With the class sizes accounted for here, the weights need not favour the large classes.
    log_sizes = labels.bincount(minlength=design.shape[1]).clamp(min=1).log()

    def objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
        weights = mean + deviation * torch.from_numpy(steps).float()
        logs = (design @ weights + log_sizes).log_softmax(1)
        errors = logs.exp()
        errors[torch.arange(len(target)), target] -= 1
        slope = deviation * (errors.flatten() @ design.flatten(0, 1))
        loss = F.nll_loss(logs, target, reduction="none").sum(dtype=torch.float64).item()
        return loss + steps @ steps / 2, slope.numpy() + steps

    bounds: list[tuple[float | None, None]] = [(low, None) for low in (-mean / deviation).tolist()]
    bounds[2] = (None, None)  # only the offset may be negative
    found = scipy.optimize.minimize(
        objective, np.zeros(len(mean)), jac=True, bounds=bounds, tol=1e-5
    )
    return mean + deviation * torch.from_numpy(found.x).float()


def even_folds(groups: Tensor, labels: Tensor) -> Tensor:
    """A fold for each row, or -1 if its class has nothing else to learn from.

    Unlike the run's folds, each takes an equal share of every class: with two examples a class,
    a class that gave one up would otherwise compete with classes that kept both.

    Args:
        groups: [rows]. Rows of one class with equal values share a fold.
        labels: int64 [rows].
    """
    folds = torch.full_like(labels, -1)
    for label in labels.unique():
        rows = labels == label
        distinct, ranks = groups[rows].unique(return_inverse=True)
        if len(distinct) > 1:
            folds[rows] = ranks * FOLDS // len(distinct)
    return folds
