"""Reading text files and tables as editors, spreadsheets and labelling programs save them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.datasets.spreadsheets import INVISIBLE
from pipeline.runtime.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
DELIMITERS = ",;\t|"
ANSWERS = {"1": True, "1.0": True, "0": False, "0.0": False}  # the cells of a binary column
NOT_TAGS = re.compile(r"(path|label|split|id|(label|confidence)_\d+|confidence|score(:.*)?)?")
HEADER_WITHIN = 20  # lines: a title and notes may stand above the header
# What Kaggle, Label Studio, Roboflow and the hub call the two columns, without spaces, _ and -.
# Of several columns that may hold the path, the earliest here is taken.
OTHER_NAMES = {
    "path": (
        *("filepath", "filepaths", "imagepath", "imgpath", "paths", "sourcefile", "filename"),
        *("file", "imagename", "imgname", "imagefile", "image", "images", "img", "photo"),
        *("picture", "imageid", "imgid", "photoid", "id", "imageurl", "photourl", "url", "uri"),
    ),
    "label": (
        *("labels", "choice", "choices", "class", "classname", "category", "target", "tag"),
        *("tags", "scene"),
    ),
}
Row = tuple[int, dict[str, str]]  # a line's number, and its cells by column
Records = Iterator[tuple[int, list[str]]]  # each line's number and cells, the header first


class NoImagesListed(UserError):
    """A table has no column that names image files."""


@dataclass(frozen=True)
class ImageTable:
    """A table with a row for each image."""

    columns: tuple[str, ...]  # in lower case
    rows: Iterator[Row]  # to be read once
    renamed: Mapping[str, str]  # what the file calls "path" and "label", if anything else
    written: Mapping[str, str]  # each column's name as the file spells it
    binary: Sequence[str]  # the other columns that hold only 0, 1 and blanks
    slips: Sequence[str]  # a sentence on each column that nearly does
    types: Mapping[str, Any] = field(default_factory=dict)  # Arrow's, of a Parquet file's columns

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
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")
    return text.removesuffix("\x1a")  # the end mark that `copy` adds on Windows


def read_lines(file: Path) -> list[tuple[int, str]]:
    """The lines of `file` that are not blank, trimmed, each with its number."""
    lines = enumerate(map(_trim, read_text(file).split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def read_table(file: Path, required: Sequence[str]) -> ImageTable:
    """The CSV or JSON Lines `file`, which must have the `required` columns, "path" or "label".

    Columns with `OTHER_NAMES` stand in for those. With no label column, a row's label is the names
    of the binary columns that hold a 1, joined by |, and "label" is not in `written`.
    """
    is_json = file.suffix.lower() == ".jsonl"
    records = _json_records(file) if is_json else _csv_records(file, required)
    if not (header := next(records, (0, []))[1]):
        raise NoImagesListed(f"{file} is empty. Begin it with the line: {','.join(required)}")
    names = _distinct_names(file, header)
    found = _find_columns(names)
    roles = {name: role for role, name in found.items()}
    columns = tuple(roles.get(name, name) for name in names)
    rows = _rows(file, records, names, columns)
    written = dict(zip(columns, header, strict=True))
    binary, slips = [column for column in columns if not NOT_TAGS.fullmatch(column)], list[str]()
    if binary:
        rows = iter(listed := list(rows))
        binary, slips = _binary_columns(listed, binary)
    if binary and "label" not in found and not slips:
        for _, row in listed:
            row["label"] = "|".join(written[c] for c in binary if ANSWERS.get(row[c]))
        # A table of several tags an image may serve as a mere list of paths.
        if "label" in required or not any("|" in row["label"] for _, row in listed):
            columns += ("label",)
    if missing := [role for role in required if role not in columns]:
        raise NoImagesListed(
            f"{file} has no header that names {' and '.join(map(repr, required))}. "
            f"Its columns are: {', '.join(name[:40] for name in names[:20] if name)}. Rename "
            + " and ".join(f"the one with each image's {role} to {role}" for role in missing)
            + f", or begin it with the line {','.join(required)!r}. {' '.join(slips[:1])}".rstrip()
        )
    renamed = {role: name for role, name in found.items() if role != name}
    return ImageTable(columns, rows, renamed, written, binary, slips)


def read_parquet(file: Path) -> ImageTable:
    """The Parquet `file`, which must have a column of paths. Its cells keep their types."""
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file).read()
        names = _distinct_names(file, table.column_names)
        rows = table.rename_columns(names).to_pylist()
    except (ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {file} as Parquet ({error}). Write it again.") from None
    if not (found := _find_columns(names).get("path")):
        raise NoImagesListed(f"{file} has no column named path. Rename that of the images.")
    for row in rows:
        row["path"] = row.pop(found)
    columns = tuple("path" if name == found else name for name in names)
    written = dict(zip(columns, table.column_names, strict=True))
    types = dict(zip(columns, table.schema.types, strict=True))
    renamed = {} if found == "path" else {"path": found}
    return ImageTable(columns, enumerate(rows, 1), renamed, written, (), (), types)


def _find_columns(names: Sequence[str]) -> dict[str, str]:
    """Which of `names` are the "path" and the "label". Two that may hold the label give none."""
    plain = {re.sub(r"[\s_-]", "", name): name for name in names}
    columns = {}
    for role, others in OTHER_NAMES.items():
        found = [role] if role in names else [plain[other] for other in others if other in plain]
        if len(found) == 1 or (found and role == "path"):
            columns[role] = found[0]
    return columns


def _binary_columns(rows: Sequence[Row], columns: Sequence[str]) -> tuple[list[str], list[str]]:
    """The `columns` that hold only 0, 1 and blanks, and a sentence on each that nearly does."""
    binary, slips = [], []
    for column in columns:
        filled = [(number, row[column]) for number, row in rows if row[column]]
        odd = [(number, cell) for number, cell in filled if cell not in ANSWERS]
        if filled and not odd:
            binary.append(column)
        elif odd and len(odd) <= len(filled) / 2:
            found = f"line {odd[0][0]} has {odd[0][1][:40]!r} in {column!r}"
            slips.append(f"Columns of 0 and 1 hold classes or tags, but {found}.")
    return binary, slips


def _csv_records(file: Path, required: Sequence[str]) -> Records:
    def likeness_to_header(place: tuple[int, str]) -> tuple[bool, int, int]:
        names = _names(top[place[0]].split(place[1]))
        if set(required) <= set(names):
            return True, 0, 0
        # The width counts too, or a title such as "Images" would be taken for the header.
        return False, len(_find_columns(names)), len(list(filter(None, names)))

    text = read_text(file).rstrip()
    top = list(islice(io.StringIO(text), HEADER_WITHIN))
    places = [(number, delimiter) for number in range(len(top)) for delimiter in DELIMITERS]
    skipped, delimiter = max(places, key=likeness_to_header, default=(0, ","))
    lines = (f"{line.rstrip()}\n" for line in islice(io.StringIO(text), skipped, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            yield number, [_trim(cell) for cell in cells]
            number = skipped + 1 + reader.line_num
    except csv.Error as error:
        raise UserError(f"{file}, line {number}: {error}. Mend its quotation marks.") from error


def _json_records(file: Path) -> Records:
    objects = {}
    for number, line in read_lines(file):
        try:
            objects[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError):
            raise UserError(f"{file}, line {number}: not a JSON object. Mend it.") from None
    header = list(dict.fromkeys(key for each in objects.values() for key in each))
    yield 0, header
    for number, each in objects.items():
        yield number, ["" if each.get(key) is None else str(each[key]) for key in header]


def _rows(
    file: Path, records: Records, header: tuple[str, ...], columns: tuple[str, ...]
) -> Iterator[Row]:
    for number, cells in records:
        repeats_header = _names(cells[:1]) == header[:1] and _names(cells) == header
        if not any(cells) or repeats_header:
            continue
        if any(cells[len(columns) :]):
            raise UserError(
                f"{file}, line {number}: more cells than the header has. "
                "Put double quotes around a value that holds the separator."
            )
        yield number, dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))


def _names(cells: list[str]) -> tuple[str, ...]:
    return tuple(re.sub(r"^\W+|\W+$", "", cell).casefold() for cell in cells)


def _distinct_names(file: Path, header: list[str]) -> tuple[str, ...]:
    names = _names(header)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{file} has two columns named {twice[0]!r}. Remove or rename one.")
    return names


def _trim(text: str) -> str:
    """Strip spaces, and the invisible marks that come along with pasted text and joined files."""
    return text.strip().strip(INVISIBLE).strip()
