"""Yes-or-no scores that start from names: free-standing tags, and "of any of the classes".

A detector's log odds for the unit vector x are

    f(x) = slope s(x) + weight . x + bias

where s compares the names' logits with a reference. Labels correct it by logistic regression,

    f'(x) = (1 + SLOPE a) f(x) + BIAS b + WEIGHT w . (x - mean)

with the least summed log loss + (a^2 + b^2 + |w|^2) / 2. Unlike a discriminant, that is not biased
by labels that were picked for their scores. The constants were chosen on the training halves of the
sets of `benchmarks/tagger.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import scipy  # its modules load on first use, which takes 0.4 s that tagging does not need
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.datasets.split import UNDECIDED
from pipeline.heads.base import Features, Head, unit_vectors
from pipeline.heads.names import Vocabulary, name_vectors
from pipeline.nets.siglip_text import TextEncoder

SLOPE, BIAS, WEIGHT = 0.4, 1.0, 5.5  # the standard deviations of the prior
# The rejector: the best class may fall MARGIN logits short of the mean of the best entries.
BEST_ENTRIES, MARGIN = 3, 3.5
# A class is lifted until its n examples have mean log odds of LEVEL - SLACK / sqrt(n).
LEVEL, SLACK = 7.0, 12.0
NEAR_WEIGHT = 60.0  # the weight that the cosine to their mean then gets
# Tags: the share of the best tag's logit that is taken off, the softness of that maximum, the least
# that it counts as, and the logit that is then left for even odds.
RIVALRY, TAG_THRESHOLD = (0.5, 2.0, 10.0), 0.9
# With yeses alone: the number of them at which they have half their effect, and the logits by which
# every entry is made to trail the name on them.
HALF_YESES, LEAD = 1.0, 5.0
# The slope, the weight of the cosine to their mean, and the bias, if the name fits them or not.
NAMED, UNNAMED = (0.7, 9.0, 1.2), (0.0, 30.0, 1.2)
TYPICAL_COSINE = 0.73  # between two images of one class


class Detector(Head):
    """The log odds f(x) of the SigLIP feature `name`. `state` holds its buffers."""

    texts: Tensor  # [names, dim], the zero-shot classifier
    entries: Tensor  # [entries, dim], that of a general vocabulary
    slope: Tensor  # [] or [tags], as is the bias
    weight: Tensor  # [dim] or [dim, tags]
    bias: Tensor

    def __init__(self, name: str, state: Mapping[str, Tensor]) -> None:
        super().__init__([name])
        for key, value in state.items():
            self.register_buffer(key, value)

    def reference(self, x: Tensor) -> Tensor:
        """What the names' logits of unit vectors `x` are compared with: [batch, 1 or tags]."""
        raise NotImplementedError

    def margins(self, x: Tensor, reference: Tensor) -> Tensor:
        """s(x)."""
        return x @ self.texts.T - reference

    def log_odds(self, x: Tensor, reference: Tensor | None = None) -> Tensor:
        """f(x) of unit vectors `x` [batch, dim]."""
        margins = self.margins(x, self.reference(x) if reference is None else reference)
        return self.slope * margins + x @ self.weight + self.bias

    def forward(self, features: Features) -> Tensor:
        """f(x) of `features`."""
        return self.log_odds(unit_vectors(features, self.inputs))

    def but(self, **buffers: Tensor) -> Self:
        """A copy with other values for these `buffers`."""
        return type(self)(self.inputs[0], self.state_dict() | buffers)

    def regressed(self, x: Tensor, answers: Tensor) -> Self:
        """f' from `x` [rows, dim] and `answers` [rows, outputs]: 1, 0, or -1 for undecided."""
        is_yes, is_no = (answers == 1).float(), (answers == 0).float()
        if not is_no.any():
            return self
        counts = is_no + is_yes * _weight_of_a_yes(answers)
        start, centre = self.log_odds(x).reshape(answers.shape), x.mean(0)
        design = F.pad(WEIGHT * (x - centre), (0, 1), value=BIAS)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            steps = torch.from_numpy(flat).float().reshape(-1, answers.shape[1])  # w, b and a
            logits = (1 + SLOPE * steps[-1]) * start + design @ steps[:-1]
            errors = counts * (logits.sigmoid() - is_yes)
            slopes = torch.cat([design.T @ errors, SLOPE * (errors * start).sum(0, keepdim=True)])
            loss = (counts * (F.softplus(logits) - is_yes * logits)).sum(dtype=torch.float64)
            return loss.item() + flat @ flat / 2, slopes.flatten().numpy() + flat

        size = (x.shape[1] + 2) * answers.shape[1]
        found = scipy.optimize.minimize(
            objective, np.zeros(size), jac=True, method="L-BFGS-B", tol=1e-6
        )
        steps = torch.from_numpy(found.x).float().reshape(-1, *self.bias.shape)
        factor, weight = 1 + SLOPE * steps[-1], WEIGHT * steps[:-2]
        bias = factor * self.bias + BIAS * steps[-2] - centre @ weight
        return self.but(slope=factor * self.slope, weight=factor * self.weight + weight, bias=bias)


def _weight_of_a_yes(answers: Tensor) -> Tensor:
    """[outputs]. A folder of yeses does not make a yes common: they count as (noes)^2 at most."""
    return ((answers == 0).sum(0) ** 2 / (answers == 1).sum(0).clamp(min=1)).clamp(max=1)


def _means(x: Tensor, is_yes: Tensor) -> tuple[Tensor, Tensor]:
    """The mean [dim, names] of each name's rows of `x`, and the mean cosine between them."""
    count = is_yes.sum(0)
    means = x.T @ is_yes / count.clamp(min=1)
    cosine = (count * means.square().sum(0) - 1) / (count - 1)
    return means, cosine.where(count > 1, TYPICAL_COSINE)


class Rejector(Detector):
    """The log odds [batch] that an image is of one of the classes, and not of none.

    s is the margin by which the best class beats the best entries of a general vocabulary.
    """

    lifts: Tensor  # [classes], added to their logits
    penalties: Tensor  # [entries], taken off their logits
    shares: Tensor  # [k], the weights of the k best entries, best first

    @classmethod
    def named(cls, name: str, text: TextEncoder, classes: Sequence[str]) -> Self:
        """The rejector of the feature `name` that the names `classes` alone give."""
        vocabulary = Vocabulary(text, classes)
        entries, penalties = vocabulary.entries, vocabulary.penalties
        state = {"texts": text.logit_scale * name_vectors(text, classes), "penalties": penalties}
        state |= {"entries": text.logit_scale * entries, "lifts": torch.zeros(len(classes))}
        state |= {"slope": torch.tensor(1.0), "weight": torch.zeros(entries.shape[1])}
        state["shares"] = torch.full((BEST_ENTRIES,), 1 / BEST_ENTRIES)
        return cls(name, state | {"bias": torch.tensor(MARGIN)})

    def reference(self, x: Tensor) -> Tensor:
        """The mean logit of the best entries. No label changes it, so it may be kept."""
        best = (x @ self.entries.T - self.penalties).topk(len(self.shares)).values
        return best @ self.shares[:, None]

    def margins(self, x: Tensor, reference: Tensor) -> Tensor:
        """s(x) of the best class: [batch]."""
        return (super().margins(x, reference) + self.lifts).amax(1)

    def learnt(self, x: Tensor, labels: Tensor, unnamed: Tensor) -> Self:
        """Fitted on `x` [rows, dim], whose `labels` are classes, NO_CLASS or UNDECIDED.

        A class whose name misses its own examples is lifted first, near their mean. Those that are
        `unnamed` (bool [classes]) are known to, so they get no slack.
        """
        x, labels = x[labels != UNDECIDED], labels[labels != UNDECIDED]
        if not len(labels):
            return self
        is_own = (labels[:, None] == torch.arange(len(self.texts))).float()
        count, (means, cosine) = is_own.sum(0), _means(x, is_own)
        odds = ((x @ self.texts.T - self.reference(x) + self.bias) * is_own).sum(0) / count
        lifts = (LEVEL - ~unnamed * SLACK / count.sqrt() - odds).nan_to_num().relu()
        weight = NEAR_WEIGHT * lifts.clamp(max=1) * (count > 1)
        lifted = self.but(texts=self.texts + (weight * means).T, lifts=lifts - weight * cosine)
        return lifted.regressed(x, (labels >= 0)[:, None].int())


class TagHead(Detector):
    """The log odds [batch, tags] of each tag. All logits are taken from the vocabulary's mean.

    The reference is a share of the best tag's logit: an image that plainly shows a sunset scores
    high on sea too. A tag with yeses alone must instead beat the entries that they do not show.
    """

    rivalry: Tensor  # [3], as RIVALRY
    yes_only: Tensor  # [tags], from 0 to 1: how far a tag lacks noes
    penalties: Tensor  # [entries, tags], taken off the entries' logits

    @classmethod
    def named(cls, name: str, text: TextEncoder, tags: Sequence[str]) -> Self:
        """The head of the feature `name` that the names `tags` alone give."""
        texts, entries = name_vectors(text, tags, also_bare=True), Vocabulary(text, tags).entries
        texts, entries = (text.logit_scale * (each - entries.mean(0)) for each in (texts, entries))
        state = {"texts": texts, "entries": entries, "rivalry": torch.tensor(RIVALRY)}
        state["yes_only"] = torch.zeros(len(tags))
        state["penalties"] = torch.zeros(len(entries), len(tags))
        state |= {"slope": torch.ones(len(tags)), "weight": torch.zeros(texts.T.shape)}
        return cls(name, state | {"bias": torch.full((len(tags),), -TAG_THRESHOLD)})

    def reference(self, x: Tensor) -> Tensor:
        """A mean of two soft maxima, weighted by `yes_only`: of the tags, and of the entries."""
        share, softness, least = self.rivalry
        logits = torch.cat([x @ self.texts.T, least.expand(x.shape[0], 1)], 1)
        best_tag = share * softness * (logits / softness).logsumexp(1, keepdim=True)
        best_entry = ((x @ self.entries.T).exp() @ (-self.penalties).exp()).log()
        return best_tag + self.yes_only * (best_entry - best_tag)

    def learnt(self, x: Tensor, answers: Tensor) -> Self:
        """Fitted on `x` [rows, dim] and `answers` [rows, tags]: 1, 0, or -1 for undecided.

        Regression needs noes. As far as a tag lacks them, it starts from its yeses: they show which
        entries are no rivals, and whether the name or the cosine to their mean is to be trusted.
        """
        if not (answers >= 0).any():
            return self
        is_yes = (answers == 1).float()
        count = is_yes.sum(0).clamp(min=1)
        share = (1 - _weight_of_a_yes(answers)) * is_yes.amax(0) * count / (count + HALF_YESES)
        (means, cosine), fit = _means(x, is_yes), (self.log_odds(x) * is_yes).sum(0) / count
        penalties = (self.entries @ means - (self.texts.T * means).sum(0) + LEAD).relu()
        by_fit = torch.tensor(UNNAMED).lerp(torch.tensor(NAMED), (fit + 2).sigmoid()[:, None])
        slope, weight, bias = share * by_fit.T
        first = self.but(
            yes_only=share,
            penalties=penalties,
            slope=1 - share + slope,
            weight=weight * means,
            bias=(1 - share) * self.bias + bias - weight * cosine,
        )
        return first.regressed(x, answers)
