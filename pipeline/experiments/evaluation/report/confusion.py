"""Which classes are taken for which, arranged so that hundreds stay readable."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from pipeline.experiments.evaluation.report.content import Answers
from pipeline.heads.metrics import wilson_interval

NAMED_CLASSES = 24  # a matrix of this many still has room for names and counts
SHOWN_PAIRS = 12


@dataclass(frozen=True)
class Confusion:
    """The confusion matrix of `answers`, and the views of it that the report shows."""

    answers: Answers

    @cached_property
    def counts(self) -> np.ndarray:
        """int [true class, answer]: the confusion matrix."""
        every_class = np.arange(len(self.answers.classes))
        return confusion_matrix(self.answers.labels, self.answers.guesses, labels=every_class)

    @cached_property
    def errors(self) -> np.ndarray:
        """`counts` with a diagonal of zeros."""
        return self.counts - np.diag(self.counts.diagonal())

    @cached_property
    def shades(self) -> np.ndarray:
        """Each cell's colour strength, 0 to 1. Mistakes get their own scale, to stay visible."""
        shares = self.counts / self.counts.sum(1, keepdims=True).clip(min=1)
        wrong = shares * (self.errors > 0)
        return np.where(self.errors > 0, np.sqrt(wrong / max(wrong.max(), 1e-9)), shares)

    @cached_property
    def order(self) -> list[int]:
        """The classes in display order: those that are taken for each other are neighbours."""
        if len(self.counts) <= NAMED_CLASSES:
            return list(range(len(self.counts)))
        distances = squareform(1 / (1 + self.errors + self.errors.T), checks=False)
        return leaves_list(linkage(distances, "average")).tolist()

    @cached_property
    def _worst_pairs(self) -> list[tuple[int, int]]:
        both_ways = np.triu(self.errors + self.errors.T)
        first, second = both_ways.nonzero()
        order = np.argsort(-both_ways[first, second], kind="stable")
        return list(zip(first[order].tolist(), second[order].tolist(), strict=True))

    @cached_property
    def named(self) -> list[int]:
        """Every class if they are few, or else those of the most confused pairs."""
        if len(self.counts) <= NAMED_CLASSES:
            return self.order
        ranked = dict.fromkeys(label for pair in self._worst_pairs for label in pair)
        chosen = set(list(ranked)[:NAMED_CLASSES])
        return [label for label in self.order if label in chosen]

    def cells(self) -> list[tuple[int, int, int, int]]:
        """Row, column, true class and answer of each cell that is not empty."""
        places = np.argwhere(self.counts[np.ix_(self.order, self.order)]).tolist()
        return [(y, x, self.order[y], self.order[x]) for y, x in places]

    def pairs(self) -> list[tuple[int, int]]:
        """The most confused (true class, answer) pairs, each in its commoner direction."""
        worst = self._worst_pairs[:SHOWN_PAIRS]
        return [(a, b) if self.errors[a, b] >= self.errors[b, a] else (b, a) for a, b in worst]

    def class_rows(self) -> list[dict[str, Any]]:
        """Each class's figures: the lowest recall first, and classes without test rows last."""
        precisions, recalls, _, sizes = precision_recall_fscore_support(
            self.answers.labels,
            self.answers.guesses,
            labels=np.arange(len(self.counts)),
            zero_division=np.nan,
        )
        rows = list(map(self._class_row, range(len(sizes)), precisions.tolist(), recalls.tolist()))
        return sorted(rows, key=lambda row: (row["recall"] is None, row["recall"] or 0))

    def _class_row(self, label: int, precision: float, recall: float) -> dict[str, Any]:
        right, size = int(self.counts[label, label]), int(self.counts[label].sum())
        rival = int(self.errors[label].argmax())
        return {
            "name": self.answers.classes[label],
            "size": size,
            "recall": 100 * recall if size else None,
            "interval": wilson_interval(right, size) if size else None,
            "precision": None if np.isnan(precision) else 100 * precision,
            "rival": self.answers.classes[rival],
            "to_rival": int(self.errors[label, rival]),
        }
