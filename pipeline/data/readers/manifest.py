"""A user's table with the columns path, label and perhaps split."""

from pathlib import Path

from pipeline.data.readers.listing import PART_NAMES, UNDIVIDED, Entry, Listing
from pipeline.data.readers.lists import PathFinder, class_name
from pipeline.data.readers.tables import read_table
from pipeline.runtime.errors import UserError

REQUIRED = ("path", "label")


def list_manifest(file: Path) -> Listing:
    finder = PathFinder(file.parent)
    parts: dict[str, list[Entry]] = {}
    spellings: dict[str, str] = {}
    for number, row in read_table(file, REQUIRED).rows:
        where = f"{file}, line {number}"
        for column in REQUIRED:
            if not row[column]:
                raise UserError(f"{where}: no {column}. Fill it in, or remove the row.")
        label = class_name(row["label"].replace("\\", "/"))
        first = spellings.setdefault(label.casefold(), label)
        if first != label:
            raise UserError(f"{where}: the label {label!r} is {first!r} above. Use one spelling.")
        parts.setdefault(_part(row, where), []).append((finder.find(row["path"]), label))
    return Listing(file.parent, parts, f"as given by the split column of {file.name}")


def has_split_column(file: Path) -> bool:
    return "split" in read_table(file, REQUIRED).columns


def _part(row: dict[str, str], where: str) -> str:
    if "split" not in row:
        return UNDIVIDED
    if row["split"].lower() not in PART_NAMES:
        raise UserError(f"{where}: the split is {row['split']!r}. Write train, val or test.")
    return PART_NAMES[row["split"].lower()]
