"""Caffe's image lists: train.txt and test.txt, with a path and a class number on each line."""

import re
from pathlib import Path, PurePosixPath

from pipeline.datasets.readers.labels import class_name, labelled_only
from pipeline.datasets.readers.listing import PART_NAMES, Listing, without_initial
from pipeline.datasets.readers.lists import read_labels
from pipeline.datasets.readers.paths import PathFinder
from pipeline.datasets.readers.tables import read_lines
from pipeline.images.walk import subfolders
from pipeline.runtime.errors import UserError

LINE = re.compile(r"(.*\S)\s+([0-9]+)")  # the path may hold spaces
NUMBERED_NAMES = (
    re.compile(r"(?P<name>.*?\S)[\s,;:]+(?P<number>[0-9]+)"),
    re.compile(r"(?P<number>[0-9]+)[\s,;:]+(?P<name>.+)"),
)
NAME_FILES = ("labels.txt", "classes.txt", "synset_words.txt")
Numbered = list[tuple[str, int]]


def list_files(folder: Path) -> dict[str, Path]:
    """The list of each part in `folder`; empty unless there is one for training."""
    lists = {
        PART_NAMES[file.stem.lower()]: file
        for file in sorted(folder.glob("*.[tT][xX][tT]"))
        if file.stem.lower() in PART_NAMES
    }
    if "train" not in lists:
        return {}
    # Some sets of class folders add lists of bare paths.
    if any(PART_NAMES.get(inner.name.lower()) == "train" for inner in subfolders(folder)):
        return lists if any(LINE.fullmatch(line) for _, line in read_lines(lists["train"])) else {}
    return lists


def list_caffe_folder(folder: Path) -> Listing:
    """The images that the lists in `folder` name, with classes in the order of their numbers."""
    files = list_files(folder)
    numbered = {part: _located(read_numbered(file), file) for part, file in files.items()}
    numbers = sorted({number for entries in numbered.values() for _, number in entries})
    names = _names_from_folders(numbered["train"])
    present = {file.name.lower(): file for file in folder.iterdir() if file.is_file()}
    if name_file := next((present[name] for name in NAME_FILES if name in present), None):
        names = _names_from_file(name_file, numbers, names)
    names = {number: names.get(number, str(number)) for number in numbers}
    parts = {part: [(path, names[n]) for path, n in rows] for part, rows in numbered.items()}
    protocol = "as given by " + ", ".join(file.name for file in files.values())
    parts, notes = labelled_only(parts)
    return Listing(folder, parts, protocol, class_order=list(names.values()), notes=notes)


def read_numbered(file: Path) -> Numbered:
    """The path and the class number on each line of `file`."""
    entries = []
    for number, line in read_lines(file):
        match = LINE.fullmatch(line)
        if not match:
            raise UserError(
                f"{file}, line {number}: cannot read {line[:80]!r}. "
                "Write a path, a space and a class number, such as: kitchen/1.jpg 0"
            )
        entries.append((match[1], int(match[2])))
    return entries


def _located(entries: Numbered, file: Path) -> Numbered:
    """Caffe takes the images' folder from its prototxt, so look in the usual places."""
    finders = [PathFinder(file.parent / base) for base in ("", file.stem, "images")]
    paths = [path for path, _ in entries]
    finder = max(finders, key=lambda finder: finder.count_found(paths))
    base = finder.root.relative_to(file.parent)
    return [((base / finder.find(path)).as_posix(), number) for path, number in entries]


def _names_from_file(file: Path, numbers: list[int], folders: dict[int, str]) -> dict[int, str]:
    lines = read_labels(file)
    if stated := _stated_numbers(lines, numbers):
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


def _stated_numbers(lines: list[str], numbers: list[int]) -> dict[int, str]:
    """The names, if every line gives a name of its own and its number."""
    for pattern in NUMBERED_NAMES:
        names = {int(m["number"]): m["name"] for m in map(pattern.fullmatch, lines) if m}
        if len(set(names.values())) == len(lines) and names.keys() >= set(numbers):
            return names
    return {}


def _names_from_folders(entries: Numbered) -> dict[int, str]:
    """The folders' names, if each class has one folder to itself."""
    pairs = {(number, PurePosixPath(path).parent.parts) for path, number in entries}
    folders = dict(pairs)
    if not len(pairs) == len(folders) == len(set(folders.values())) or not all(folders.values()):
        return {}
    while all(len(f) > 1 for f in folders.values()) and len({f[0] for f in folders.values()}) == 1:
        folders = {number: parts[1:] for number, parts in folders.items()}
    names = {n: class_name(without_initial("/".join(parts))) for n, parts in folders.items()}
    return names if len(set(names.values())) == len(names) else {}
