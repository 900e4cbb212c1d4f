"""What a report is made from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Answers:
    """One head's view of the test rows."""

    head: str
    classes: tuple[str, ...]
    paths: list[str]
    labels: np.ndarray
    probabilities: np.ndarray  # [rows, classes]

    @cached_property
    def guesses(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    @cached_property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(1)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.guesses == self.labels

    @cached_property
    def mistakes(self) -> np.ndarray:
        """Rows, the most confident first."""
        rows = np.flatnonzero(~self.correct)
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def describe(self, row: int) -> dict[str, Any]:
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
    row: int
    picture: Image.Image | None  # None if the file is gone or has changed
    activation: Image.Image | None = None


@dataclass(frozen=True)
class Fusion:
    """A fused head beside the heads of its single stages or streams."""

    fused: Answers
    parts: list[Answers]
    examples: list[Example] = field(default_factory=list)

    @property
    def best_part(self) -> Answers:
        return max(reversed(self.parts), key=lambda part: part.correct.sum())

    @property
    def put_right(self) -> np.ndarray:
        """Rows that the best part gets wrong, those that fool most parts first."""
        rows = np.flatnonzero(self.fused.correct & ~self.best_part.correct)
        parts_right = np.sum([part.correct[rows] for part in self.parts], axis=0)
        return rows[np.lexsort((-self.fused.confidence[rows], parts_right))]

    @property
    def n_spoilt(self) -> int:
        return int((~self.fused.correct & self.best_part.correct).sum())


@dataclass(frozen=True)
class Content:
    summary: dict[str, Any]  # as `evaluate --json` prints it
    answers: Answers | None = None  # None if there are no test rows
    mistakes: list[Example] = field(default_factory=list)
    fusion: Fusion | None = None
    histories: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    duplicates: list[list[tuple[str, str, str]]] = field(default_factory=list)  # part, path, class
    unreadable: list[tuple[str, str]] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    recipe: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
