"""CSV whose text stays text in a spreadsheet."""

import csv
import io
from collections.abc import Iterable


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_as_cell, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _as_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # it would run as a formula
    return value
