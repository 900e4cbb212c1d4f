"""Files that list paths or class names."""

import os
import re
from functools import cache
from pathlib import Path

from pipeline.datasets.readers.listing import class_name, is_unlabelled, without_initial
from pipeline.datasets.readers.manifest import check_labels, label_in_cell
from pipeline.datasets.readers.paths import PathFinder, locate
from pipeline.datasets.readers.tables import OTHER_NAMES, TABLE_SUFFIXES, read_lines, read_table
from pipeline.images.walk import is_image_name
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

NUMBERED_NAMES = (
    re.compile(r"(?P<name>.*?\S)[\s,;:]+(?P<number>[0-9]+)"),
    re.compile(r"(?P<number>[0-9]+)[\s,;:]+(?P<name>.+)"),
)


def read_paths(file: Path) -> list[str]:
    """The paths in the table or on the lines of `file`, whether the files exist or not."""
    if file.suffix.lower() in TABLE_SUFFIXES:
        table = read_table(file, ["path"])
        paths, notes = locate(file, table, [row["path"] for _, row in table.rows if row["path"]])
        for note in notes:
            log(note)
    else:
        paths = list(map(PathFinder(file.parent).find, (line for _, line in read_lines(file))))

    @cache
    def prefix(inside: str) -> str:
        """The folder `inside` from the working folder. out/../a is just a, unless out is a link."""
        folder = file.parent / inside
        short = os.path.normpath(folder)
        shown = short if os.path.realpath(short) == os.path.realpath(folder) else str(folder)
        return "" if shown == os.curdir else shown.rstrip(os.sep) + os.sep

    return [prefix(inside) + name for inside, name in map(os.path.split, paths)]


def read_labels(file: Path) -> list[str]:
    """The class names that `--labels FILE` gives: a table's labels, or one name a line."""
    lines = [line for _, line in read_lines(file)]
    cells = [line.strip('"').lower() for line in lines]
    has_header = "label" in cells or not set(cells[:1]).isdisjoint(OTHER_NAMES["label"])
    has_columns = any(re.search("[,;\t{]", line) for line in lines)
    if file.suffix.lower() in TABLE_SUFFIXES and (has_header or has_columns):
        first_lines: dict[str, int] = {}
        for number, row in read_table(file, ["label"]).rows:
            if not is_unlabelled(label := label_in_cell(row["label"])):
                first_lines.setdefault(label, number)
        check_labels(file, first_lines)
        return list(first_lines)
    if listed := [line for line in lines if any(map(is_image_name, re.split(r"[\s,;]", line)))]:
        raise UserError(
            f"{file} lists images, as in {listed[0][:80]!r}. Write one label a line, or give a "
            ".csv file with a column named label."
        )
    names = read_names(file)
    if (numbered := numbered_names(names)).keys() == set(range(len(names))):
        names = [numbered[number] for number in range(len(names))]
    return [without_initial(name) if name.startswith("/") else name for name in names]


def read_names(file: Path) -> list[str]:
    """The class names in `file`, one a line, in order. None may be there twice."""
    names: dict[str, int] = {}
    for number, line in read_lines(file):
        if (first := names.setdefault(name := class_name(line), number)) != number:
            raise UserError(f"{file} has {name!r} on lines {first} and {number}. Remove one.")
    if not names:
        raise UserError(f"{file} is empty. Write one label a line.")
    return list(names)


def numbered_names(lines: list[str]) -> dict[int, str]:
    """The names by number, if each of the `lines` gives a name and a number of its own."""
    for pattern in NUMBERED_NAMES:
        names = {int(m["number"]): m["name"] for m in map(pattern.fullmatch, lines) if m}
        if len(set(names.values())) == len(lines):
            return names
    return {}
