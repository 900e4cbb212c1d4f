"""Finding wrong labels and copies among labelled images, from their stored features.

Each image is scored by a head that was fitted without it and its near-duplicates. A label is then
judged by Bayes' rule, under the model that a few labels were replaced by another class at random.
The score and its threshold were chosen on MiniPlaces' training images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from pipeline.config.schema import HeadSettings, Recipe
from pipeline.datasets.split import Samples
from pipeline.datasets.splitting import fold_numbers
from pipeline.heads.base import Head, resolve_head
from pipeline.heads.calibration import embedding_inputs
from pipeline.heads.discriminant import DiscriminantHead
from pipeline.heads.table import FeatureTable, FitData

FOLDS = 5
ERROR_RATE = 0.05  # the prior probability that a label is wrong
LISTED_FROM = 0.1  # twice the prior, so features that tell nothing list nothing
# A fold's head learns from about this many rows, which bounds its cost on a large dataset.
FIT_ROWS, FIT_ROWS_A_CLASS = 10_000, 25
CALIBRATION_ROWS = 4000
LOG_TEMPERATURES = np.linspace(-5, 4, 91)
CHUNK_ROWS = 4096

AuditHead = tuple[type[Head], Any]  # a class that learns in `fit`, and its settings


def audit_head(recipe: Recipe, use_names: bool = True) -> AuditHead | None:
    """The head that checks labels on the frozen nets of `recipe`, or None if it has none.

    It is the recipe's anchored head if it has one and `use_names`, or else a discriminant.
    A fine-tuned net is of no use: it has memorised its training labels, the wrong ones too.
    """
    for spec in recipe.heads.values():
        if use_names and spec.kind == "anchored" and not any(map(recipe.is_tuned, spec.nets)):
            return resolve_head(spec)
    read = embedding_inputs([name for spec in recipe.heads.values() for name in spec.inputs])
    frozen = tuple(name for name in read if not recipe.is_tuned(name.partition(".")[0]))
    return (DiscriminantHead, HeadSettings(kind="discriminant", inputs=frozen)) if frozen else None


@dataclass(frozen=True)
class LabelCheck:
    """How likely the label of each of some rows is to be wrong.

    Attributes:
        log_odds: float [rows] of a wrong label; NaN for a row that was not checked.
        suggestions: int [rows], the best-scoring class; -1 for a row that was not checked.
    """

    log_odds: np.ndarray
    suggestions: np.ndarray

    @classmethod
    def unchecked(cls, n_rows: int) -> "LabelCheck":
        """A check of `n_rows` rows in which none was checked."""
        return cls(np.full(n_rows, np.nan), np.full(n_rows, -1))

    @property
    def n_checked(self) -> int:
        """How many rows were checked."""
        return int((self.suggestions >= 0).sum())

    def probability(self, row: int) -> float:
        """The probability that the label of `row` is wrong."""
        return float(expit(self.log_odds[row]))

    def likely_wrong(self, labels: np.ndarray, among: np.ndarray) -> np.ndarray:
        """The rows `among` (bool [rows]) whose `labels` are likely wrong, the likeliest first."""
        is_listed = (expit(self.log_odds) >= LISTED_FROM) & (self.suggestions != labels)
        listed = np.flatnonzero(is_listed & among)
        return listed[np.argsort(-self.log_odds[listed], kind="stable")]

    def placed(self, positions: np.ndarray, n_rows: int) -> "LabelCheck":
        """Spread this check over `n_rows` rows: it covers `positions`, and no others."""
        whole = self.unchecked(n_rows)
        whole.log_odds[positions], whole.suggestions[positions] = self.log_odds, self.suggestions
        return whole


def check_scores(scores: Tensor, labels: np.ndarray) -> LabelCheck:
    """Judge `labels` [rows] by `scores` [rows, classes] from a head that did not learn them."""
    targets, n_classes = torch.from_numpy(labels), scores.shape[1]
    log_right, log_wrong = np.log(1 - ERROR_RATE), np.log(ERROR_RATE / (n_classes - 1))

    def joint(rows: slice, temperature: float) -> tuple[Tensor, Tensor]:
        """The log probability that a row has its label rightly, and wrongly."""
        logs, own = (scores[rows] / temperature).log_softmax(1), targets[rows, None]
        others = logs.scatter(1, own, -torch.inf).logsumexp(1)
        return log_right + logs.gather(1, own)[:, 0], log_wrong + others

    # The likelihood allows for wrong labels, which would otherwise flatten every probability.
    # It can have several maxima, hence the grid.
    sample = slice(None, None, 1 + len(labels) // CALIBRATION_ROWS)
    temperature = max(
        np.exp(LOG_TEMPERATURES), key=lambda t: torch.logaddexp(*joint(sample, t)).sum().item()
    )
    chunks = (slice(start, start + CHUNK_ROWS) for start in range(0, len(labels), CHUNK_ROWS))
    log_odds = [wrong - right for right, wrong in (joint(rows, temperature) for rows in chunks)]
    return LabelCheck(torch.cat(log_odds).double().numpy(), scores.argmax(1).numpy())


def check_out_of_fold(
    head: AuditHead, table: FeatureTable, rows: Samples, classes: Sequence[str], recipe: Recipe
) -> LabelCheck:
    """Judge every label by a head that saw neither its image nor a copy of it.

    A class of one image has nothing to be compared with. It is neither checked nor suggested.

    Args:
        head: from `audit_head`.
        table: the features of `rows`, in their order.
        rows: the labels, and the groups that share a fold.
        classes: the names that the labels stand for.
        recipe: the recipe that `head` came from.
    """
    folds = fold_numbers(rows, FOLDS)
    n_folds = np.bincount(np.unique(np.stack([rows.labels, folds]), axis=1)[0])
    kept, positions = np.flatnonzero(n_folds > 1), np.flatnonzero(n_folds[rows.labels] > 1)
    if len(kept) < 2:
        return LabelCheck.unchecked(len(rows))
    table, folds = table.take(positions), folds[positions]
    table.labels = np.searchsorted(kept, rows.labels[positions])
    names = tuple(classes[label] for label in kept.tolist())
    data = FitData(table, table.take(np.arange(0)), folds, names, 0, recipe)

    cls, settings = head
    by_content = np.lexsort((table.labels, rows.hashes[positions]))  # a repeatable shuffle
    scores = torch.empty(len(table), len(kept))
    for fold in np.unique(folds):
        inside = limited_rows(by_content[folds[by_content] != fold], table.labels)
        fitted = cls.fitted(settings, replace(data, train=table.take(inside), folds=folds[inside]))
        outside = np.flatnonzero(folds == fold)
        scores[outside] = table.take(outside).apply(fitted, fitted.inputs)
    check = check_scores(scores, table.labels)
    return replace(check, suggestions=kept[check.suggestions]).placed(positions, len(rows))


def limited_rows(candidates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Keep about FIT_ROWS of `candidates`: the first few of each class in `labels`."""
    if len(candidates) > FIT_ROWS:
        candidates = candidates[np.argsort(labels[candidates], kind="stable")]
        ordered = labels[candidates]
        place_in_class = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
        most = max(FIT_ROWS_A_CLASS, FIT_ROWS // len(np.unique(ordered)))
        candidates = candidates[place_in_class < most]
    return np.sort(candidates)


@dataclass(frozen=True)
class Findings:
    """What an audit found, as positions in the rows that it was given.

    Attributes:
        conflicts: each group of copies that has several labels.
        wrong_labels: the rows whose label is likely wrong, the likeliest first. Rows in
            `conflicts` are not repeated here.
        copies: each group of copies that has one label, the largest first.
    """

    conflicts: list[list[int]]
    wrong_labels: list[int]
    copies: list[list[int]]


def find_problems(rows: Samples, check: LabelCheck) -> Findings:
    """The problems of `rows`, given the `check` of their labels."""
    _, group_of, sizes = np.unique(rows.groups, return_inverse=True, return_counts=True)
    members: dict[int, list[int]] = {}
    for row in np.flatnonzero(sizes[group_of] > 1).tolist():
        members.setdefault(group_of[row], []).append(row)
    groups = sorted(members.values(), key=len, reverse=True)
    conflicts = [group for group in groups if len(set(rows.labels[group])) > 1]
    copies = [group for group in groups if len(set(rows.labels[group])) == 1]
    agrees = ~np.isin(np.arange(len(rows)), [row for group in conflicts for row in group])
    return Findings(conflicts, check.likely_wrong(rows.labels, agrees).tolist(), copies)
