"""Writing CSV cells that no spreadsheet runs as formulas, and reading them back."""

import csv
import io
import os
import re
from collections.abc import Iterable
from urllib.parse import quote_from_bytes, unquote_to_bytes

# Text that would run as a formula. Quotes before it count too, or the guard could not be undone.
FORMULA = re.compile(r"'*\s*[=+\-@]")
FILE_URI = re.compile(r"file:(//(localhost)?(?=/))?(/(?=[a-z]:/))?", re.IGNORECASE)
INVISIBLE = "\ufeff\u200b\u202a\u202c"  # marks that come along with pasted text
# What a spreadsheet or a reader would run, trim or take for a URI.
ODD_START = re.compile(rf"""[=+\-@'"\s{INVISIBLE}]|file:""", re.IGNORECASE)
# What no text file keeps: bytes that are not UTF-8, control characters, spaces that end a line.
UNWRITABLE = re.compile(rf"[\ud800-\udfff\0-\x08\x0b-\x1f]|\s\n|[\s{INVISIBLE}]\Z")


def csv_line(cells: Iterable[object]) -> str:
    """`cells` as one row that ends in a line feed. Text like a formula gets a leading '."""
    line = io.StringIO()
    csv.writer(line).writerow(map(_as_cell, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def cell_text(cell: str) -> str:
    """The text that `csv_line` wrote as `cell`."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def path_cell(path: str) -> str:
    """`path` as UTF-8 text that is no formula and that stands for no other file.

    Nearly every path stays as it is. One such as `=1.jpg` gets a leading `./`. One that text cannot
    hold becomes a percent-encoded URI, such as `file:caf%E9.jpg`.
    """
    if UNWRITABLE.search(path):
        return "file:" + quote_from_bytes(re.sub(rb"^/+", b"/", os.fsencode(path)))
    return f"./{path}" if ODD_START.match(path) else path


def cell_path(cell: str) -> str:
    """The path that `path_cell` wrote as `cell`. Other programs' file URIs are read too."""
    uri = FILE_URI.match(cell)
    return os.fsdecode(unquote_to_bytes(cell[uri.end() :])) if uri else cell


def _as_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and FORMULA.match(value):
        return f"'{value}"
    return value
