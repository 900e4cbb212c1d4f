"""Files that list paths or class names, and Caffe's lists of a path and a class number a line."""

import os
import re
from collections.abc import Sequence
from functools import cache
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from pipeline.datasets.readers.listing import (
    PART_NAMES,
    Listing,
    class_name,
    is_unlabelled,
    without_initial,
)
from pipeline.datasets.readers.manifest import check_labels, label_in_cell
from pipeline.datasets.readers.paths import PathFinder, locate
from pipeline.datasets.readers.tables import (
    OTHER_NAMES,
    TABLE_SUFFIXES,
    ImageTable,
    read_lines,
    read_table,
)
from pipeline.images.walk import is_image_name, subfolders
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

NUMBERED_NAMES = (
    re.compile(r"(?P<name>.*?\S)[\s,;:]+(?P<number>[0-9]+)"),
    re.compile(r"(?P<number>[0-9]+)[\s,;:]+(?P<name>.+)"),
)
LINE = re.compile(r"(.*\S)\s+([0-9]+)")  # the path may hold spaces
NAME_FILES = ("labels.txt", "classes.txt", "synset_words.txt")
Numbered = list[tuple[str, int]]


def find_paths(file: Path, cells: Sequence[str], table: ImageTable | None = None) -> list[str]:
    """The files that the `cells` of the list or `table` in `file` name. They need not exist."""
    if table:
        paths, notes = locate(file, table, cells)
        for note in notes:
            log(note)
    else:
        paths = list(map(PathFinder(file.parent).find, cells))

    @cache
    def prefix(inside: str) -> str:
        """The path from the working folder to `inside`, shortened unless a link prevents it."""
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
            for label in filterfalse(is_unlabelled, label_in_cell(row["label"]).split("|")):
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


def list_caffe_folder(folder: Path) -> Listing | None:
    """The images that the lists in `folder` name, or None if it has no list for training."""
    texts = {file.name.lower(): file for file in sorted(folder.glob("*.[tT][xX][tT]"))}
    files = {PART_NAMES[name[:-4]]: file for name, file in texts.items() if name[:-4] in PART_NAMES}
    if "train" not in files:
        return None
    # Some sets of class folders add lists of bare paths.
    has_folders = any(PART_NAMES.get(inner.name.lower()) == "train" for inner in subfolders(folder))
    if has_folders and not any(LINE.fullmatch(line) for _, line in read_lines(files["train"])):
        return None
    numbered = {part: _located(file) for part, file in files.items()}
    numbers = sorted({number for entries in numbered.values() for _, number in entries})
    names = _names_from_folders(numbered["train"])
    if name_file := next((texts[name] for name in NAME_FILES if name in texts), None):
        names = _names_from_file(name_file, numbers, names)
    names = {number: names.get(number, str(number)) for number in numbers}
    parts = {part: [(path, names[n]) for path, n in rows] for part, rows in numbered.items()}
    protocol = "as given by " + ", ".join(file.name for file in files.values())
    return Listing(folder, parts, protocol, class_order=list(names.values())).labelled()


def read_numbered(file: Path) -> Numbered:
    """The path and the class number on each line of `file`."""
    entries = []
    for number, line in read_lines(file):
        if not (match := LINE.fullmatch(line)):
            raise UserError(
                f"{file}, line {number}: cannot read {line[:80]!r}. "
                "Write a path, a space and a class number, such as: kitchen/1.jpg 0"
            )
        entries.append((match[1], int(match[2])))
    return entries


def _located(file: Path) -> Numbered:
    """Read the list `file`, and find which folder its paths start from, as it does not say."""
    entries = read_numbered(file)
    finders = [PathFinder(file.parent / base) for base in ("", file.stem, "images")]
    finder = max(finders, key=lambda finder: finder.count_found([path for path, _ in entries]))
    base = finder.root.relative_to(file.parent)
    return [((base / finder.find(path)).as_posix(), number) for path, number in entries]


def _names_from_file(file: Path, numbers: list[int], folders: dict[int, str]) -> dict[int, str]:
    lines = read_names(file)
    if (stated := numbered_names(lines)).keys() >= set(numbers):
        return stated
    names = dict(enumerate(lines))
    if unnamed := [number for number in numbers if number not in names]:
        raise UserError(
            f"{file} has no name for class {unnamed[0]}. Give one name a line, from class 0 on."
        )
    one_spare = names.keys() - set(numbers) in ({0}, {len(names) - 1})
    if one_spare and not (folders and folders.items() <= names.items()):
        raise UserError(
            f"{file} has {len(names)} names for {len(numbers)} classes, so they may be shifted by "
            f"one. Remove a title or an unused name, or number each line: {lines[1]} {numbers[0]}"
        )
    return names


def _names_from_folders(entries: Numbered) -> dict[int, str]:
    """The folders' names by class number, if each class has one folder to itself."""
    pairs = {(number, PurePosixPath(path).parent.parts) for path, number in entries}
    folders = dict(pairs)
    if not len(pairs) == len(folders) == len(set(folders.values())) or not all(folders.values()):
        return {}
    while all(len(f) > 1 for f in folders.values()) and len({f[0] for f in folders.values()}) == 1:
        folders = {number: parts[1:] for number, parts in folders.items()}
    names = {n: class_name(without_initial("/".join(parts))) for n, parts in folders.items()}
    return names if len(set(names.values())) == len(names) else {}
