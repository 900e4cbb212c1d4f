"""The geometry of the report's charts. Templates draw it as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.experiments.evaluation.report.content import Answers
from pipeline.heads.metrics import confidence_bins, wilson_interval

CURVE_POINTS = 200
_MEASURES = {
    "cross_entropy": ("Cross-entropy", 1),
    "accuracy": ("Accuracy, %", 100),
    "scl": ("Scene coherence loss", 1),
}


@dataclass(frozen=True)
class Axis:
    """A chart's axis, which runs from the first of its `ticks` to the last."""

    ticks: list[float]

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        """Round ticks that enclose `values`."""
        low, high = min(values), max(values)
        if high - low < 1e-9:
            low, high = (0, high) if high > 0 else (low, 1)
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * size for size in (1, 2, 5, 10) if 5.001 * power * size >= high - low)
        first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
        return cls([tick * step for tick in range(first, max(last, first + 1) + 1)])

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


@dataclass(frozen=True)
class Chart:
    """Some `series` on common axes. The `title` names the y axis, and `x_label` the other."""

    title: str
    x_label: str
    series: list[Series]

    @cached_property
    def x(self) -> Axis:
        """The horizontal axis, which includes 0."""
        return Axis.around([0, *(x for series in self.series for x, _ in series.points)])

    @cached_property
    def y(self) -> Axis:
        """The vertical axis."""
        return Axis.around([y for series in self.series for _, y in series.points])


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


def reliability(answers: Answers) -> Chart:
    """The accuracy of `answers` in each bin of confidence, with its 95% interval."""
    bins = confidence_bins(answers.confidence)
    groups = [bins == number for number in np.unique(bins)]
    points = [(100 * answers.confidence[g].mean(), 100 * answers.correct[g].mean()) for g in groups]
    whiskers = [wilson_interval(int(answers.correct[g].sum()), int(g.sum())) for g in groups]
    ideal = Series("ideal", [(0, 0), (100, 100)], "guide")
    observed = Series("observed, with 95% interval", points, "dots", whiskers)
    return Chart("Accuracy, %", "confidence, %", [ideal, observed])


def precision_by_coverage(answers: Answers) -> Chart:
    """The precision of the most confident `answers`, against their share of all."""
    order = np.argsort(-answers.confidence, kind="stable")
    right = answers.correct[order].cumsum()
    # No threshold can separate rows of equal confidence.
    kept = 1 + np.flatnonzero(np.diff(answers.confidence[order], append=-1) < 0)
    kept = kept[np.unique(np.linspace(0, len(kept) - 1, CURVE_POINTS).round().astype(int))]
    points = [(100 * count / len(order), 100 * right[count - 1] / count) for count in kept]
    curve = Series("the most confident answers", points)
    return Chart("Precision, %", "coverage: images answered, %", [curve])
