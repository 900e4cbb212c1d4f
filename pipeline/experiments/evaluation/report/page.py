"""The report as one self-contained HTML file, and what its templates read."""

import base64
import io
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from pipeline.datasets.split import Split
from pipeline.experiments.evaluation.report import charts
from pipeline.experiments.evaluation.report.charts import HeadScores
from pipeline.images.decode import UnreadableImage, open_image
from pipeline.images.identity import image_hashes
from pipeline.store.artefacts import Info
from pipeline.store.hashes import as_image_hashes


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


MARK = "scene-pipeline report"  # near the top of every report, so that --out can recognise one


def render(summary: Info, answers: HeadScores | None, histories: Info, **sections: Any) -> bytes:
    """The page, as UTF-8.

    Args:
        summary: what `evaluate --json` prints.
        answers: the default head's scores, or None if there are no test images.
        histories: the training log of each fine-tuned net, by title.
        sections: the other values that page.html lists at its top.
    """
    environment = Environment(
        loader=PackageLoader("pipeline.experiments.evaluation.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(data_url=_data_url, shareable=shareable)
    if answers:
        heads = summary["heads"].values()
        figures = [end for head in heads for end in (*head["top1_interval"], head["paper_top1"])]
        sections |= {
            "accuracy_axis": charts.Axis.around([x for x in figures if x is not None]),
            "confusion": charts.Confusion(answers),
            "confidence": [charts.reliability(answers), charts.precision_by_coverage(answers)],
        }
    curves = {name: list(charts.learning_curves(history)) for name, history in histories.items()}
    template = environment.get_template("page.html")
    page = template.render(sections, summary=summary, answers=answers, curves=curves, mark=MARK)
    return page.encode(errors="replace")  # a file's name need not be UTF-8


def _data_url(thumbnail: Image.Image) -> str:
    bare = thumbnail.copy()
    bare.info.clear()  # a photo's metadata may name its owner or place
    bare.save(encoded := io.BytesIO(), "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
