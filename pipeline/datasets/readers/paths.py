"""From the paths in a list or table to the files that they mean."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from pipeline.datasets.readers.tables import Table
from pipeline.datasets.spreadsheets import cell_path
from pipeline.images.walk import Walker, is_image_name, subfolders
from pipeline.runtime.errors import UserError, examples
from pipeline.store.migrations import path_from_version_1

PROBES = 50  # paths that are tried, to tell which folder all of them start from
# Label Studio gives addresses on its server. It puts eight hex digits before an upload's name.
LABEL_STUDIO = re.compile(r"(https?://[^/]+)?/data/(local-files/\?d=|upload/\d+/)(?P<path>.+)")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class PathFinder:
    """Finds files under `root` from paths that may have been written on another system."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = os.fspath(root)
        self._spellings: dict[Path, dict[str, list[str]]] = {}

    def find(self, written: str) -> str:
        """`written` as the disk spells it, with "/". A path that is not found is only tidied."""
        exact = cell_path(written)
        if self.exists(exact):
            is_tidy = os.sep == "/" and not re.search(r"(^|/)\./|//|/\.?$", exact)
            return exact if is_tidy else Path(exact).as_posix()
        unescaped = path_from_version_1(exact)
        # Explorer's "Copy as path" adds the quotes.
        path = Path(unescaped.strip('"').replace("\\", "/"))
        # Caffe and the benchmarks' lists begin relative paths with a slash.
        spellings = (Path(unescaped), path, Path(written), path.relative_to(path.anchor))
        for candidate in dict.fromkeys(spellings):
            if found := self._respell(candidate):
                return found.as_posix()
        return path.as_posix()

    def exists(self, path: str | Path) -> bool:
        """Whether `path`, taken from `root`, is on the disk in exactly this spelling."""
        return os.path.lexists(os.path.join(self._prefix, path))

    def count_found(self, written: Sequence[str]) -> int:
        """How many of about `PROBES` paths, spread over `written`, are found."""
        return sum(self.exists(self.find(path)) for path in written[:: len(written) // PROBES + 1])

    def _respell(self, path: Path) -> Path | None:
        """macOS and Windows take names that differ in case or Unicode form for the same."""
        found = Path()
        for name in path.parts:
            if not self.exists(found / name):
                matches = self._names_in(found).get(_folded(name), [])
                if len(matches) != 1:
                    return None
                name = matches[0]
            found /= name
        return found

    def _names_in(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._spellings:
            self._spellings[folder] = {}
            for entry in (self.root / folder).glob("*"):
                self._spellings[folder].setdefault(_folded(entry.name), []).append(entry.name)
        return self._spellings[folder]


def locate(file: Path, table: Table, cells: Sequence[str]) -> tuple[list[str], list[str]]:
    """The files that a table's path column names. Other folders are tried only if its own has none.

    Args:
        file: the table's file.
        table: its header.
        cells: the column, without blanks.

    Returns:
        A path for each cell, absolute or from the table's folder; and a note if they were
        found elsewhere.
    """
    here = PathFinder(file.parent)
    from_server = any(map(LABEL_STUDIO.fullmatch, cells[:PROBES])) and not here.count_found(cells)
    cells = [_without_server(cell) for cell in cells] if from_server else cells
    relative = [cell for cell in cells if not os.path.isabs(cell)]
    if relative and not here.count_found(relative):
        has_folders = any(re.search(r"[/\\]", cell) for cell in cells)
        bases = []
        if not table.is_predictions and has_folders:
            bases = _the_only(file, _best(relative, subfolders(file.parent)))
        elif not table.is_predictions and (paths := _by_name(file, cells)):
            folders = sorted({f"{os.path.dirname(path) or '.'}/" for path in paths.values()})
            note = f"The pictures that {file.name} names were found in {examples(folders)}."
            return [paths.get(cell, cell) for cell in cells], [note]
        if table.is_predictions or (from_server and has_folders):
            # Version 0.1 of predict wrote paths from the working folder, and Label Studio writes
            # them from its document root. Either is likely to be above the table.
            bases += _best(relative, [Path.cwd(), *file.resolve().parents])
        if bases:
            there = PathFinder(bases[0])
            start = bases[0].name if bases[0].parent == file.parent else bases[0]
            note = f"The paths in {file.name} are taken to start from {bases[0]}."
            return [Path(start, there.find(cell)).as_posix() for cell in cells], [note]
    if cells and not here.count_found(cells):
        _explain_none_found(file, table, cells[0])
    return [here.find(cell) for cell in cells], []


def _without_server(cell: str) -> str:
    match = LABEL_STUDIO.fullmatch(cell)
    return unquote(match["path"]) if match else cell


def _best(cells: Sequence[str], folders: Iterable[Path]) -> list[Path]:
    """Those of `folders` that hold the most of `cells`, if any holds one."""
    counts = {folder: PathFinder(folder).count_found(cells) for folder in folders}
    most = max([1, *counts.values()])
    return [folder for folder, count in counts.items() if count == most]


def _the_only(file: Path, folders: list[Path]) -> list[Path]:
    """At most one folder. Of several that fit, train.csv means train/ or train_images/."""
    words = set(re.findall(r"[a-z]+", file.stem.lower())) & {"train", "val", "valid", "test"}
    named = [f for f in folders if words & set(re.findall(r"[a-z]+", f.name.lower()))]
    if len(named or folders) > 1:
        raise UserError(
            f"The names in {file} fit pictures in both {folders[0]} and {folders[1]}. "
            "Write each with its folder and suffix, such as train/1.jpg."
        )
    return named or folders


def _by_name(file: Path, cells: Sequence[str]) -> dict[str, str]:
    """The path of each name that lacks a folder or a suffix, as Kaggle's ids do, if it is found."""
    index: dict[str, list[tuple[str, str]]] = {}
    for folder in Walker().walk(file.parent):
        inside = "/".join(folder.names)
        for image in folder.images:
            for key in {_folded(image), _folded(os.path.splitext(image)[0])}:
                index.setdefault(key, []).append((inside, image))
    matches = [
        index.get(key) or index.get(UPLOAD_PREFIX.sub("", key), []) for key in map(_folded, cells)
    ]
    counts = Counter(inside for places in matches for inside in {inside for inside, _ in places})
    if any(len(places) > 1 for places in matches):
        # Then one folder must hold nearly all the names; else it is not what the table lists.
        enough = 0.9 * sum(map(bool, matches))
        fitting = [file.parent / inside for inside in sorted(counts) if counts[inside] >= enough]
        chosen = _the_only(file, fitting)
        kept = {inside for inside in counts if not chosen or file.parent / inside in chosen}
        matches = [[place for place in places if place[0] in kept] for places in matches]
    paths = [["/".join(filter(None, place)) for place in places] for places in matches]
    for cell, options in zip(cells, paths, strict=True):
        if len(options) > 1:
            raise UserError(
                f"In {file}, {cell!r} may be {options[0]} or {options[1]}. "
                "Write each name with its folder and suffix."
            )
    return {cell: options[0] for cell, options in zip(cells, paths, strict=True) if options}


def _explain_none_found(file: Path, table: Table, cell: str) -> None:
    """Says nothing if the cells are plain paths: each is then reported as a missing file."""
    if re.match(r"(https?|s3|gs|azure-blob)://", cell):
        raise UserError(
            f"{file} gives addresses such as {cell!r}, not files. "
            "Download the pictures, and write their paths in a column named path."
        )
    if not re.search(r"[/\\]", cell) and not is_image_name(cell):
        raise UserError(
            f"The ids in {file}, such as {cell!r}, lack a folder and a suffix, and no picture "
            "below its folder has such a name. Write paths such as train/1.jpg in a path column."
        )
    if "path" in table.renamed:
        raise UserError(
            f"{file} has no header that names {' and '.join(map(repr, table.renamed))}, and its "
            f"column {table.renamed['path']!r} names no file that exists, such as {cell!r}. "
            "Move the table beside the pictures, or rename the right column to path."
        )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
