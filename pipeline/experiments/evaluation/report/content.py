"""What the report's templates read: the heads' scores, and the images."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from pipeline.datasets.split import Split
from pipeline.images.decode import UnreadableImage, open_image
from pipeline.images.identity import image_hashes
from pipeline.store.hashes import as_image_hashes


@dataclass(frozen=True)
class HeadScores:
    """One head's scores on the test images.

    Attributes:
        head: its name.
        classes: the class names.
        labels: int [rows].
        probabilities: [rows, classes].
    """

    head: str
    classes: tuple[str, ...]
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
        """bool [rows]: whether that class is the label."""
        return self.guesses == self.labels

    @cached_property
    def mistakes(self) -> np.ndarray:
        """The rows that are wrong, the most confident first."""
        rows = np.flatnonzero(~self.correct)
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def describe(self, row: int) -> dict[str, Any]:
        """What the templates show of `row`."""
        return {
            "head": self.head,
            "label": self.classes[self.labels[row]],
            "guess": self.classes[self.guesses[row]],
            "confidence": float(self.confidence[row]),
            "label_score": float(self.probabilities[row, self.labels[row]]),
            "correct": bool(self.correct[row]),
        }


@dataclass(frozen=True)
class Fusion:
    """A fused head beside the heads of its single stages or streams.

    Attributes:
        fused: the fused head's scores.
        parts: those of each single stage or stream.
    """

    fused: HeadScores
    parts: list[HeadScores]

    @property
    def best_part(self) -> HeadScores:
        """The most accurate of `parts`; of equals, the last."""
        return max(reversed(self.parts), key=lambda part: part.correct.sum())

    @property
    def put_right(self) -> np.ndarray:
        """The rows that fusion gets right and the best part wrong, the hardest first."""
        rows = np.flatnonzero(self.fused.correct & ~self.best_part.correct)
        parts_right = np.sum([part.correct[rows] for part in self.parts], axis=0)
        return rows[np.lexsort((-self.fused.confidence[rows], parts_right))]

    @property
    def n_spoilt(self) -> int:
        """How many rows the best part gets right and the fused head wrong."""
        return int((~self.fused.correct & self.best_part.correct).sum())


class Images:
    """The images of `split`, by their position in its `all_rows`. Test images come last."""

    def __init__(self, split: Split) -> None:
        self.split, self.rows = split, split.all_rows
        self.parts = np.repeat(list(split.parts), [len(each) for each in split.parts.values()])
        self.first_test = len(self.rows) - len(split.test)

    def describe(self, row: int) -> dict[str, str]:
        """The `path`, `part` and `label` of `row`."""
        path, label = self.rows.paths[row], self.split.classes[self.rows.labels[row]]
        return {"path": shareable(path), "part": str(self.parts[row]), "label": label}

    def labels_first(self, group: list[int]) -> list[int]:
        """Put one row of each label first, so that the few that are shown include a conflict."""
        firsts = np.sort(np.unique(self.rows.labels[group], return_index=True)[1])
        return list(dict.fromkeys([*(group[place] for place in firsts), *group]))

    def thumbnail(self, row: int, side: int) -> Image.Image | None:
        """The image of `row` within `side` pixels, or None if its file is gone or has changed."""
        path = self.rows.paths[row]
        if image_hashes([path], self.split.root) != [
            *as_image_hashes(self.rows.hashes[[row]]).astype(str)
        ]:
            return None
        try:
            image = open_image(self.split.root / path, at_least=side)
        except UnreadableImage:
            return None
        image.thumbnail((side, side), Image.Resampling.LANCZOS)
        return image


def shareable(path: str) -> str:
    """Shorten a path that leaves the dataset's folder to its last part, as it may name the user."""
    pure = PurePosixPath(path)
    return pure.name if pure.is_absolute() or ".." in pure.parts else path
