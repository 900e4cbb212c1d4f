"""What a report is made from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

# How many of the audit's findings get thumbnails: wrong labels, groups of each kind, and the
# images of a group.
SHOWN_LABELS, SHOWN_GROUPS, SHOWN_MEMBERS = 16, 8, 3


@dataclass(frozen=True)
class HeadScores:
    """One head's answers on the test rows.

    Attributes:
        head: its name.
        classes: the class names.
        paths: each row's file, as the report may show it.
        labels: int [rows].
        probabilities: [rows, classes].
    """

    head: str
    classes: tuple[str, ...]
    paths: list[str]
    labels: np.ndarray
    probabilities: np.ndarray

    @cached_property
    def guesses(self) -> np.ndarray:
        """int [rows]: the most probable class."""
        return self.probabilities.argmax(1)

    @cached_property
    def confidence(self) -> np.ndarray:
        """[rows]: the probability of that class."""
        return self.probabilities.max(1)

    @cached_property
    def correct(self) -> np.ndarray:
        """bool [rows]."""
        return self.guesses == self.labels

    @cached_property
    def mistakes(self) -> np.ndarray:
        """Rows, the most confident first."""
        rows = np.flatnonzero(~self.correct)
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def describe(self, row: int) -> dict[str, Any]:
        """What the templates show of `row`."""
        return {
            "head": self.head,
            "path": self.paths[row],
            "label": self.classes[self.labels[row]],
            "guess": self.classes[self.guesses[row]],
            "confidence": float(self.confidence[row]),
            "label_score": float(self.probabilities[row, self.labels[row]]),
            "correct": bool(self.correct[row]),
        }


@dataclass(frozen=True)
class Example:
    """A test image to show.

    Attributes:
        row: its position among the test rows.
        thumbnail: its thumbnail, or None if the file is gone or has changed.
        activation: the thumbnail under its class activation map.
    """

    row: int
    thumbnail: Image.Image | None
    activation: Image.Image | None = None


@dataclass(frozen=True)
class Fusion:
    """A fused head beside the heads of its single stages or streams.

    Attributes:
        fused: the fused head's answers.
        parts: those of each single stage or stream.
        examples: the first few rows of `put_right`.
    """

    fused: HeadScores
    parts: list[HeadScores]
    examples: list[Example] = field(default_factory=list)

    @property
    def best_part(self) -> HeadScores:
        """The most accurate of `parts`; of equals, the last."""
        return max(reversed(self.parts), key=lambda part: part.correct.sum())

    @property
    def put_right(self) -> np.ndarray:
        """Rows that the best part gets wrong, those that most parts get wrong first."""
        rows = np.flatnonzero(self.fused.correct & ~self.best_part.correct)
        parts_right = np.sum([part.correct[rows] for part in self.parts], axis=0)
        return rows[np.lexsort((-self.fused.confidence[rows], parts_right))]

    @property
    def n_spoilt(self) -> int:
        """How many rows the best part gets right and the fused head wrong."""
        return int((~self.fused.correct & self.best_part.correct).sum())


@dataclass(frozen=True)
class ListedImage:
    """An image that the audit found.

    Attributes:
        path: its file, as the report may show it.
        part: "train", "val" or "test".
        label: its class in the dataset.
        thumbnail: its thumbnail, or None if it is not shown or the file is gone.
        suggestion: for a likely wrong label, the best-scoring class.
        score: for a likely wrong label, the probability that it is wrong.
    """

    path: str
    part: str
    label: str
    thumbnail: Image.Image | None = None
    suggestion: str = ""
    score: float = 0


@dataclass(frozen=True)
class Audit:
    """What is wrong with the dataset.

    Attributes:
        method: sentences on which labels were checked, and how.
        wrong_labels: the likeliest first.
        conflicts: the groups of copies that have several labels.
        copies: the groups of copies that have one.
        n_identical_to_train: the test images whose very bytes are also a training image's.
    """

    method: str = ""
    wrong_labels: list[ListedImage] = field(default_factory=list)
    conflicts: list[list[ListedImage]] = field(default_factory=list)
    copies: list[list[ListedImage]] = field(default_factory=list)
    n_identical_to_train: int = 0


@dataclass(frozen=True)
class Content:
    """Everything on the page.

    Attributes:
        summary: what `evaluate --json` prints.
        answers: the default head's, or None if there are no test rows.
        mistakes: its most confident ones.
        fusion: None unless a fused head is fitted along with its parts.
        histories: the training log of each fine-tuned net, by title.
        audit: wrong labels and copies.
        unreadable: the path and reason of each file that was left out.
        provenance: what produced the run, by title.
        recipe: the settings, by the keys that --set takes.
        warnings: sentences for the top of the page.
    """

    summary: dict[str, Any]
    answers: HeadScores | None = None
    mistakes: list[Example] = field(default_factory=list)
    fusion: Fusion | None = None
    histories: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    audit: Audit = field(default_factory=Audit)
    unreadable: list[tuple[str, str]] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    recipe: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
