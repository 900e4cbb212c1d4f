"""The report as one self-contained HTML file, and the scores and charts that templates draw."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import scipy
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from pipeline.datasets.split import Split
from pipeline.heads.metrics import confidence_bins, wilson_interval
from pipeline.images.decode import UnreadableImage, open_image
from pipeline.images.identity import image_hashes
from pipeline.store.artefacts import Info
from pipeline.store.hashes import as_image_hashes

MARK = "scene-pipeline report"  # near the top of every report, so that --out can recognise one
CURVE_POINTS = 200
NAMED_CLASSES = 24  # a matrix of this many still has room for names and counts
SHOWN_PAIRS = 12
_MEASURES = {
    "cross_entropy": ("Cross-entropy", 1),
    "accuracy": ("Accuracy, %", 100),
    "scl": ("Scene coherence loss", 1),
}


class HeadScores:
    """One head's scores on the test images.

    Args:
        head: its name.
        classes: the class names.
        labels: int [rows].
        probabilities: [rows, classes].

    Attributes:
        guesses, confidence: [rows]: the most probable class, and its probability.
        correct: bool [rows]: whether that class is the label.
        mistakes: the rows that are wrong, the most confident first.
    """

    def __init__(
        self, head: str, classes: tuple[str, ...], labels: np.ndarray, probabilities: np.ndarray
    ) -> None:
        self.head, self.classes = head, classes
        self.labels, self.probabilities = labels, probabilities
        self.guesses, self.confidence = probabilities.argmax(1), probabilities.max(1)
        self.correct = self.guesses == labels
        wrong = np.flatnonzero(~self.correct)
        self.mistakes = wrong[np.argsort(-self.confidence[wrong], kind="stable")]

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


class Axis:
    """A chart's axis, which runs over round `ticks` that enclose `values`."""

    def __init__(self, values: Sequence[float]) -> None:
        low, high = min(values), max(values)
        if high - low < 1e-9:
            low, high = (0, high) if high > 0 else (low, 1)
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * size for size in (1, 2, 5, 10) if 5.001 * power * size >= high - low)
        first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
        self.ticks = [tick * step for tick in range(first, max(last, first + 1) + 1)]

    def share(self, value: float) -> float:
        """Where `value` lies along the axis, from 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Series:
    """One line or set of dots in a chart.

    Attributes:
        name: its entry in the legend.
        points: (x, y) pairs.
        style: a class of the style sheet.
        whiskers: the (low, high) interval of each point's y, if any.
    """

    name: str
    points: list[tuple[float, float]]
    style: str = "first"
    whiskers: Sequence[tuple[float, float]] = ()


class Chart:
    """Some `series` on common axes. The `title` names the y axis, and `x_label` the other."""

    def __init__(self, title: str, x_label: str, series: list[Series]) -> None:
        self.title, self.x_label, self.series = title, x_label, series
        xs, ys = zip(*(point for each in series for point in each.points), strict=True)
        self.x, self.y = Axis([0, *xs]), Axis(ys)


def learning_curves(history: list[dict[str, float]]) -> Iterator[Chart]:
    """A chart for each measure in `history`, a net's training log."""
    for key, (title, scale) in _MEASURES.items():
        series = [
            Series(name, points, style)
            for name, column, style in (
                ("training", key, "first"),
                ("held out", f"val_{key}", "second"),
            )
            if (points := [(at["step"], scale * at[column]) for at in history if column in at])
        ]
        if series:
            yield Chart(title, "step", series)


def reliability(answers: HeadScores) -> Chart:
    """The accuracy of `answers` in each bin of confidence, with its 95% interval."""
    bins = confidence_bins(answers.confidence)
    groups = [bins == number for number in np.unique(bins)]
    points = [(100 * answers.confidence[g].mean(), 100 * answers.correct[g].mean()) for g in groups]
    whiskers = [wilson_interval(int(answers.correct[g].sum()), int(g.sum())) for g in groups]
    ideal = Series("ideal", [(0, 0), (100, 100)], "guide")
    observed = Series("observed, with 95% interval", points, "dots", whiskers)
    return Chart("Accuracy, %", "confidence, %", [ideal, observed])


def precision_by_coverage(answers: HeadScores) -> Chart:
    """The precision of the most confident `answers`, against their share of all."""
    order = np.argsort(-answers.confidence, kind="stable")
    right = answers.correct[order].cumsum()
    # No threshold can separate rows of equal confidence.
    kept = 1 + np.flatnonzero(np.diff(answers.confidence[order], append=-1) < 0)
    kept = kept[np.unique(np.linspace(0, len(kept) - 1, CURVE_POINTS).round().astype(int))]
    points = [(100 * count / len(order), 100 * right[count - 1] / count) for count in kept]
    curve = Series("the most confident answers", points)
    return Chart("Precision, %", "coverage: images answered, %", [curve])


class Confusion:
    """The confusion matrix of `answers`, and the views of it that the report shows.

    Attributes:
        counts, errors: int [true class, answer]; the second has a diagonal of zeros.
        shades: each cell's colour strength, 0 to 1. Mistakes get their own scale, to stay visible.
        order: the classes as they are shown. Those that are taken for each other are neighbours.
        named: every class if they are few, or else those of the most confused pairs.
    """

    def __init__(self, answers: HeadScores) -> None:
        self.answers, n = answers, len(answers.classes)
        cells = n * answers.labels + answers.guesses
        self.counts = np.bincount(cells, minlength=n * n).reshape(n, n)
        self.errors = self.counts - np.diag(self.counts.diagonal())

        shares = self.counts / self.counts.sum(1, keepdims=True).clip(min=1)
        wrong = shares * (self.errors > 0)
        self.shades = np.where(self.errors > 0, np.sqrt(wrong / max(wrong.max(), 1e-9)), shares)

        both_ways = self.errors + self.errors.T
        pairs = np.argwhere(np.triu(both_ways)).tolist()
        self._worst_pairs = sorted(pairs, key=lambda pair: -both_ways[*pair])

        self.order = self.named = list(range(n))
        if n > NAMED_CLASSES:
            distances = scipy.spatial.distance.squareform(1 / (1 + both_ways), checks=False)
            hierarchy = scipy.cluster.hierarchy
            self.order = hierarchy.leaves_list(hierarchy.linkage(distances, "average")).tolist()
            ranked = dict.fromkeys(label for pair in self._worst_pairs for label in pair)
            self.named = sorted(list(ranked)[:NAMED_CLASSES], key=self.order.index)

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
        rows = map(self._class_row, range(len(self.counts)))
        return sorted(rows, key=lambda row: (row["recall"] is None, row["recall"] or 0))

    def _class_row(self, label: int) -> dict[str, Any]:
        right, size = int(self.counts[label, label]), int(self.counts[label].sum())
        answered, rival = int(self.counts[:, label].sum()), int(self.errors[label].argmax())
        return {
            "name": self.answers.classes[label],
            "size": size,
            "recall": 100 * right / size if size else None,
            "interval": wilson_interval(right, size) if size else None,
            "precision": 100 * right / answered if answered else None,
            "rival": self.answers.classes[rival],
            "to_rival": int(self.errors[label, rival]),
        }


class Fusion:
    """The scores of a `fused` head beside those of its `parts`: single stages or streams.

    Attributes:
        best_part: the most accurate of `parts`; of equals, the last.
        put_right: the rows that fusion gets right and the best part wrong, the hardest first.
        n_spoilt: how many rows the best part gets right and the fused head wrong.
    """

    def __init__(self, fused: HeadScores, parts: list[HeadScores]) -> None:
        self.fused, self.parts = fused, parts
        self.best_part = max(reversed(parts), key=lambda part: part.correct.sum())
        rows = np.flatnonzero(fused.correct & ~self.best_part.correct)
        parts_right = np.sum([part.correct[rows] for part in parts], axis=0)
        self.put_right = rows[np.lexsort((-fused.confidence[rows], parts_right))]
        self.n_spoilt = int((~fused.correct & self.best_part.correct).sum())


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
        path, stored = self.rows.paths[row], as_image_hashes(self.rows.hashes[[row]])
        if image_hashes([path], self.split.root) != stored.astype(str).tolist():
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
            "accuracy_axis": Axis([x for x in figures if x is not None]),
            "confusion": Confusion(answers),
            "confidence": [reliability(answers), precision_by_coverage(answers)],
        }
    curves = {name: list(learning_curves(history)) for name, history in histories.items()}
    template = environment.get_template("page.html")
    page = template.render(sections, summary=summary, answers=answers, curves=curves, mark=MARK)
    return page.encode(errors="replace")  # a file's name need not be UTF-8


def _data_url(thumbnail: Image.Image) -> str:
    bare = thumbnail.copy()
    bare.info.clear()  # a photo's metadata may name its owner or place
    bare.save(encoded := io.BytesIO(), "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
