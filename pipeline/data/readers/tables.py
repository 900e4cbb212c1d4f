"""Text files and tables as editors and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pipeline.runtime.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # lines: a title and notes may stand above the header


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]  # in lower case
    rows: Iterator[tuple[int, dict[str, str]]]  # line number, cell by column


def read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(file) from error
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8
        raise _not_utf8(file)
    return text.removesuffix("\x1a")  # the end mark that `copy` adds on Windows


def read_lines(file: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed, each with its number."""
    lines = enumerate(map(_trim, read_text(file).split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def read_table(file: Path, required: Sequence[str]) -> Table:
    """The rows under the first line that names all the required columns."""
    text = read_text(file)
    for number, line in enumerate(islice(io.StringIO(text), HEADER_WITHIN), start=1):
        for delimiter in DELIMITERS:
            columns = tuple(map(_column_name, line.split(delimiter)))
            if set(required) <= set(columns):
                return _table_below(file, text, number, delimiter)
    raise UserError(
        f"{file} has no header that names {' and '.join(map(repr, required))}. "
        f"Begin it with the line: {','.join(required)}"
    )


def _table_below(file: Path, text: str, header_line: int, delimiter: str) -> Table:
    records = _records(file, text, header_line, delimiter)
    _, header = next(records)
    columns = tuple(map(_column_name, header))
    for name in filter(None, columns):
        if columns.count(name) > 1:
            raise UserError(f"{file} has two columns named {name!r}. Remove or rename one.")
    return Table(columns, _rows(file, records, columns))


def _records(
    file: Path, text: str, first_line: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    lines = (f"{line.rstrip()}\n" for line in islice(io.StringIO(text), first_line - 1, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = first_line
    try:
        for cells in reader:
            yield start, [_trim(cell) for cell in cells]
            start = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(f"{file}, line {start}: {error}. Mend its quotation marks.") from error


def _rows(
    file: Path, records: Iterator[tuple[int, list[str]]], columns: tuple[str, ...]
) -> Iterator[tuple[int, dict[str, str]]]:
    for number, cells in records:
        repeats_header = cells and _column_name(cells[0]) == columns[0] and _names(cells) == columns
        if not any(cells) or repeats_header:
            continue
        if any(cells[len(columns) :]):
            raise UserError(
                f"{file}, line {number}: more cells than the header has. "
                "Put double quotes around a value that holds the separator."
            )
        yield number, dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))


def _names(cells: list[str]) -> tuple[str, ...]:
    return tuple(map(_column_name, cells))


def _column_name(cell: str) -> str:
    return re.sub(r"^\W+|\W+$", "", cell).casefold()


def _trim(text: str) -> str:
    """Also removes the invisible marks that come along with pasted text and joined files."""
    return text.strip().strip("\ufeff\u200b\u202a\u202c").strip()


def _not_utf8(file: Path) -> UserError:
    return UserError(f"{file} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")
