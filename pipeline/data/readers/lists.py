"""Lists of paths and of labels."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from pipeline.data.readers.tables import TABLE_SUFFIXES, read_lines, read_table
from pipeline.runtime.errors import UserError


def read_paths(file: Path) -> Iterator[Path]:
    """Paths from a table's `path` column or one a line, whether the files exist or not."""
    if file.suffix.lower() in TABLE_SUFFIXES:
        written = [row["path"] for _, row in read_table(file, ["path"]).rows if row["path"]]
    else:
        written = [line for _, line in read_lines(file)]
    finder = PathFinder(file.parent)
    return (file.parent / finder.find(path) for path in written)


def read_labels(file: Path) -> list[str]:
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


def class_name(written: str) -> str:
    """One spelling for names that look the same, and one that any file format can store."""
    storable = written.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return " ".join(unicodedata.normalize("NFC", storable).split())


class PathFinder:
    """Finds files under `root` from paths that may have been written on another system."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._spellings: dict[Path, dict[str, list[str]]] = {}

    def find(self, written: str) -> str:
        """The path as the disk spells it, with "/". One that is not found is only tidied."""
        if self.exists(written) and "\\" not in written:
            return Path(written).as_posix()
        # Explorer's "Copy as path" adds the quotes.
        path = Path(written.strip('"').replace("\\", "/"))
        # Caffe and the benchmarks' lists begin relative paths with a slash.
        for candidate in (path, Path(written), path.relative_to(path.anchor)):
            if found := self._respell(candidate):
                return found.as_posix()
        return path.as_posix()

    def exists(self, path: str | Path) -> bool:
        return os.path.lexists(self.root / path)

    def _respell(self, path: Path) -> Path | None:
        """macOS and Windows take names that differ in case or Unicode form for the same."""
        if self.exists(path):
            return path
        parent = self._respell(path.parent) if path.name else None
        if parent is None:
            return None
        if self.exists(parent / path.name):
            return parent / path.name
        matches = self._names_in(parent).get(_folded(path.name), [])
        return parent / matches[0] if len(matches) == 1 else None

    def _names_in(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._spellings:
            self._spellings[folder] = {}
            for entry in (self.root / folder).glob("*"):
                self._spellings[folder].setdefault(_folded(entry.name), []).append(entry.name)
        return self._spellings[folder]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
