"""Lists of paths and of labels."""

import os
from functools import cache
from pathlib import Path

from pipeline.datasets.readers.labels import class_name
from pipeline.datasets.readers.paths import PathFinder, locate
from pipeline.datasets.readers.tables import TABLE_SUFFIXES, read_lines, read_table
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError


def read_paths(file: Path) -> list[str]:
    """Paths from the table or the lines in `file`, whether the files exist or not."""
    if file.suffix.lower() in TABLE_SUFFIXES:
        table = read_table(file, ["path"])
        paths, notes = locate(file, table, [row["path"] for _, row in table.rows if row["path"]])
        for note in notes:
            log(note)
    else:
        finder = PathFinder(file.parent)
        paths = [finder.find(line) for _, line in read_lines(file)]

    @cache
    def prefix(inside: str) -> str:
        """out/../photos is just photos, unless out is a link."""
        folder = file.parent / inside
        short = os.path.normpath(folder)
        shown = short if os.path.realpath(short) == os.path.realpath(folder) else str(folder)
        return "" if shown == os.curdir else shown.rstrip(os.sep) + os.sep

    return [prefix(inside) + name for inside, name in map(os.path.split, paths)]


def read_labels(file: Path) -> list[str]:
    """The labels in `file`, one a line, in order. None may be there twice."""
    labels: dict[str, int] = {}
    for number, line in read_lines(file):
        label = class_name(line)
        if label in labels:
            raise UserError(
                f"{file} has {label!r} on lines {labels[label]} and {number}. Remove or rename one."
            )
        labels[label] = number
    if not labels:
        raise UserError(f"{file} is empty. Write one label a line.")
    return list(labels)
