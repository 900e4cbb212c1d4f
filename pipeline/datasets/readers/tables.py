"""Text files and tables as editors and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pipeline.datasets.spreadsheets import INVISIBLE
from pipeline.runtime.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # lines: a title and notes may stand above the header
# What Kaggle, Label Studio, Roboflow and the hub call the two columns, without spaces, _ and -.
# Of several columns that may hold the path, the earliest here is taken.
OTHER_NAMES = {
    "path": (
        *("filepath", "filepaths", "imagepath", "imgpath", "paths", "sourcefile", "filename"),
        *("file", "imagename", "imgname", "imagefile", "image", "images", "img", "photo"),
        *("picture", "imageid", "imgid", "photoid", "id"),
    ),
    "label": (
        *("labels", "choice", "choices", "class", "classname", "category", "target", "tag"),
        *("tags", "scene"),
    ),
}


@dataclass(frozen=True)
class Table:
    """A table's header, and its rows to be read once.

    Args:
        columns: their names, in lower case.
        rows: the line number of each, and its cells by column.
        renamed: for a required column that the file calls something else, its name there.
    """

    columns: tuple[str, ...]
    rows: Iterator[tuple[int, dict[str, str]]]
    renamed: Mapping[str, str]

    @property
    def is_predictions(self) -> bool:
        """Whether it has the columns that `predict` writes."""
        return {"path", "label", "confidence", "error"} <= set(self.columns)


def read_text(file: Path) -> str:
    """The UTF-8 text in `file`, with line feeds for line ends."""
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
    """The lines of `file` that are not blank, trimmed, each with its number."""
    lines = enumerate(map(_trim, read_text(file).split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def read_table(file: Path, required: Sequence[str]) -> Table:
    """The rows of `file` under the first line that names all the `required` columns.

    If no line does, the names that other programs give those columns are tried.
    """
    text = read_text(file)
    if not text.strip():
        raise UserError(f"{file} is empty. Begin it with the line: {','.join(required)}")
    headers = [
        (number, delimiter, _names(line.split(delimiter)))
        for number, line in enumerate(islice(io.StringIO(text), HEADER_WITHIN), start=1)
        for delimiter in DELIMITERS
    ]
    for number, delimiter, columns in headers:
        if set(required) <= set(columns):
            return _table_below(file, text, number, delimiter, {})
    # The widest line first, so that a title such as "Images" is not taken for the header.
    headers.sort(key=lambda header: -len(list(filter(None, header[2]))))
    for number, delimiter, columns in headers:
        renamed = {name: _stand_in(name, columns) for name in required if name not in columns}
        if all(renamed.values()):
            return _table_below(file, text, number, delimiter, renamed)
    found = [name[:40] for name in headers[0][2] if name][:20]
    missing = [name for name in required if name not in found]
    raise UserError(
        f"{file} has no header that names {' and '.join(map(repr, required))}. "
        f"Its columns are: {', '.join(found) or 'none'}. Rename the one with "
        + " and the one with ".join(f"each picture's {name} to {name}" for name in missing)
        + f", or begin it with the line: {','.join(required)}"
    )


def _stand_in(name: str, columns: Sequence[str]) -> str:
    """The column that stands for `name`, or "". Two that may hold the label would be a guess."""
    plain = {re.sub(r"[\s_-]", "", column): column for column in columns}
    found = [plain[other] for other in OTHER_NAMES.get(name, ()) if other in plain]
    return found[0] if len(found) == 1 or (found and name == "path") else ""


def _table_below(
    file: Path, text: str, header_line: int, delimiter: str, renamed: Mapping[str, str]
) -> Table:
    records = _records(file, text, header_line, delimiter)
    header = _names(next(records)[1])
    for name in filter(None, header):
        if header.count(name) > 1:
            raise UserError(f"{file} has two columns named {name!r}. Remove or rename one.")
    roles = {column: role for role, column in renamed.items()}
    columns = tuple(roles.get(name, name) for name in header)
    return Table(columns, _rows(file, records, header, columns), renamed)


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
    file: Path,
    records: Iterator[tuple[int, list[str]]],
    header: tuple[str, ...],
    columns: tuple[str, ...],
) -> Iterator[tuple[int, dict[str, str]]]:
    for number, cells in records:
        repeats_header = cells and _column_name(cells[0]) == header[0] and _names(cells) == header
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
    return text.strip().strip(INVISIBLE).strip()


def _not_utf8(file: Path) -> UserError:
    return UserError(f"{file} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")
