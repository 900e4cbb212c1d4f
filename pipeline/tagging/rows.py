"""Predictions as lines of CSV or JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.tagging.answers import Prediction


@dataclass(frozen=True)
class RowFormat:
    """The columns of one output.

    Attributes:
        as_json: JSON Lines, and not CSV.
        calibrated: whether the model's scores are probabilities.
        ranks: how many of the best classes get columns of their own.
        settings: "indoor" or "outdoor" by label, for the Places categories.
    """

    as_json: bool
    calibrated: bool
    ranks: int
    settings: Mapping[str, str]

    def header(self) -> bytes:
        """The first line, if the format has one."""
        return b"" if self.as_json else csv_line(self._cells("", Prediction())).encode()

    def line(self, path: str, prediction: Prediction) -> bytes:
        """The line for the file `path` and its `prediction`."""
        if not self.as_json:
            text = csv_line(self._cells(path_cell(path), prediction).values())
        else:
            text = json.dumps(self._cells(path, prediction), ensure_ascii=False) + "\n"
        return text.encode(errors="backslashreplace")  # a file's name need not be UTF-8

    def _cells(self, path: str, prediction: Prediction) -> dict[str, object]:
        answered = prediction.error is None
        cells: dict[str, object] = {
            "path": path,
            "label": prediction.label,
            "confidence": _rounded(prediction.confidence),
            "error": prediction.error,
            "calibrated": self.calibrated if answered else None,
        }
        if self.calibrated:
            cells["familiar"] = prediction.familiar
        if self.settings:
            cells["setting"] = self.settings.get(prediction.label or "")
        for rank in range(self.ranks):
            label, score = prediction.top[rank] if answered and prediction.top else (None, None)
            cells |= {f"label_{rank + 1}": label, f"confidence_{rank + 1}": _rounded(score)}
        return cells


def _rounded(score: float | None) -> float | None:
    return None if score is None else round(score, 6)
