"""Finding the files that the paths in a list or table mean."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from pipeline.datasets.readers.tables import ImageTable, NoImagesListed
from pipeline.datasets.spreadsheets import cell_path
from pipeline.images.walk import Walker, is_image_name, subfolders
from pipeline.runtime.addresses import without_credentials
from pipeline.runtime.errors import UserError, examples
from pipeline.store.migrations import path_from_version_1

PROBES = 50  # paths that are tried, to tell which folder all of them start from
URL = re.compile(r"(?!file:)[a-z][a-z\d+-]+:/", re.IGNORECASE)  # a Path keeps one of its slashes
# Label Studio gives addresses on its server. It puts eight hex digits before an upload's name.
LABEL_STUDIO = re.compile(r"(https?://[^/]+)?/data/(local-files/\?d=|upload/\d+/)(?P<path>.+)")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def url_error(url: str) -> UserError:
    """The refusal of a `url` that was given in place of a path."""
    shown = re.sub(":/+", "://", without_credentials(url)[:200], count=1)
    return NoImagesListed(f"{shown} is a URL. Download the images, and give their paths.")


class PathFinder:
    """Finds files under `root` from paths that may have been written on another system."""

    def __init__(self, root: Path) -> None:
        self.root, self._prefix, self._names_in = root, os.fspath(root), cache(self._list)

    def find(self, written: str) -> str:
        """`written` as the disk spells it, with "/". A path that is not found is only tidied."""
        exact = cell_path(written)
        if self._exists(exact):
            is_tidy = os.sep == "/" and not re.search(r"(^|/)\./|//|/\.?$", exact)
            return exact if is_tidy else Path(exact).as_posix()
        if URL.match(exact.strip('"')):
            raise url_error(exact)
        unescaped = path_from_version_1(exact)
        # Explorer's "Copy as path" adds the quotes.
        path = Path(unescaped.strip('"').replace("\\", "/"))
        # Caffe and the benchmarks' lists begin relative paths with a slash.
        spellings = (Path(unescaped), path, Path(written), path.relative_to(path.anchor))
        return next(filter(None, map(self._respell, dict.fromkeys(spellings))), path).as_posix()

    def count_found(self, written: Sequence[str]) -> int:
        """How many of about `PROBES` paths, spread over `written`, are found."""
        return sum(self._exists(self.find(path)) for path in written[:: len(written) // PROBES + 1])

    def _exists(self, path: str | Path) -> bool:
        return os.path.lexists(os.path.join(self._prefix, path))

    def _respell(self, path: Path) -> Path | None:
        """`path` in the letter case and Unicode form of the disk, as macOS and Windows find it."""
        found = Path()
        for name in path.parts:
            matches = (
                [name] if self._exists(found / name) else self._names_in(found).get(_folded(name))
            )
            if not matches or len(matches) > 1:
                return None
            found /= matches[0]
        return found

    def _list(self, folder: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for entry in (self.root / folder).glob("*"):
            names.setdefault(_folded(entry.name), []).append(entry.name)
        return names


def locate(file: Path, table: ImageTable, cells: Sequence[str]) -> tuple[list[str], list[str]]:
    """The files that the path `cells` of `table` name, which was read from `file`.

    Other folders are tried only if none is found from that of `file`.

    Returns:
        A path for each cell, absolute or from that folder; and a note if they lie elsewhere.
    """
    here = PathFinder(file.parent)
    probes = cells[:PROBES]
    from_server = any(map(LABEL_STUDIO.fullmatch, probes)) and not any(map(os.path.exists, probes))
    if from_server:
        cells = [unquote(m["path"]) if (m := LABEL_STUDIO.fullmatch(c)) else c for c in cells]
    relative = [cell for cell in cells if not os.path.isabs(cell)]
    if relative and not here.count_found(relative):
        is_bare = not table.is_predictions and not any(re.search(r"[/\\]", c) for c in cells)
        if is_bare and (paths := _by_name(file, cells)):
            folders = sorted({f"{os.path.dirname(path) or '.'}/" for path in paths.values()})
            note = f"The images that {file.name} names were found in {examples(folders)}."
            return [paths.get(cell, cell) for cell in cells], [note]
        beside = [] if table.is_predictions else subfolders(file.parent)
        # These programs' paths may start from the working folder, or from one above the table.
        above = [Path.cwd(), *file.resolve().parents] if table.is_predictions or from_server else []
        if bases := _the_only(file, _best(relative, beside)) or _best(relative, above):
            there, start = PathFinder(bases[0]), bases[0].name if bases[0] in beside else bases[0]
            note = f"The paths in {file.name} are taken to start from {bases[0]}."
            return [Path(start, there.find(cell)).as_posix() for cell in cells], [note]
    # Plain paths are left to be reported one by one, as missing files.
    if cells and not here.count_found(cells):
        is_id = not (re.search(r"[/\\]", cells[0]) or is_image_name(cells[0]))
        if is_id or "path" in table.renamed:
            raise NoImagesListed(
                f"The column {table.renamed.get('path', 'path')!r} of {file} names no image in or "
                f"below its folder, such as {cells[0]!r}. Move the table beside the images, or "
                "write paths such as train/1.jpg in a column named path."
            )
    return [here.find(cell) for cell in cells], []


def _best(cells: Sequence[str], folders: Iterable[Path]) -> list[Path]:
    """Those of `folders` that hold the most of `cells`, if any holds one."""
    counts = {folder: PathFinder(folder).count_found(cells) for folder in folders}
    most = max([1, *counts.values()])
    return [folder for folder, count in counts.items() if count == most]


def _the_only(file: Path, folders: list[Path]) -> list[Path]:
    """Narrow `folders` to one by the name of the table `file`, or refuse the tie.

    For example, train.csv means train/ or train_images/.
    """
    words = set(re.findall(r"[a-z]+", file.stem.lower())) & {"train", "val", "valid", "test"}
    named = [f for f in folders if words & set(re.findall(r"[a-z]+", f.name.lower()))]
    if len(named or folders) > 1:
        raise UserError(
            f"The names in {file} fit images in both {folders[0]} and {folders[1]}. "
            "Write each with its folder and suffix, such as train/1.jpg."
        )
    return named or folders


def _by_name(file: Path, cells: Sequence[str]) -> dict[str, str]:
    """The path of each name that lacks a folder or a suffix, as Kaggle's ids do, if it is found."""
    index: dict[str, list[str]] = {}
    for folder in Walker().walk(file.parent):
        for image in folder.images:
            for key in {_folded(image), _folded(os.path.splitext(image)[0])}:
                index.setdefault(key, []).append("/".join((*folder.names, image)))
    keys = {cell: _folded(cell) for cell in cells}
    matches = {c: index.get(k) or index.get(UPLOAD_PREFIX.sub("", k), []) for c, k in keys.items()}
    if any(len(paths) > 1 for paths in matches.values()):
        # Only a folder that holds nearly all the names can be the one that the table lists.
        counts = Counter(f for paths in matches.values() for f in set(map(os.path.dirname, paths)))
        enough = 0.9 * sum(map(bool, matches.values()))
        fitting = {file.parent / name: name for name in sorted(counts) if counts[name] >= enough}
        for chosen in map(fitting.get, _the_only(file, list(fitting))):
            matches = {c: [p for p in matches[c] if os.path.dirname(p) == chosen] for c in cells}
    for cell, paths in matches.items():
        if len(paths) > 1:
            raise UserError(
                f"In {file}, {cell!r} may be {paths[0]} or {paths[1]}. "
                "Write each name with its folder and suffix."
            )
    return {cell: paths[0] for cell, paths in matches.items() if paths}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
