"""The images that the paths of a command stand for, and the other columns of its tables."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from pipeline.datasets.readers import tables
from pipeline.datasets.readers.lists import find_paths
from pipeline.datasets.readers.paths import LABEL_STUDIO, URL, url_error
from pipeline.downloads.base import DownloadError
from pipeline.images.remote import fetch, listing
from pipeline.images.walk import Walker, is_image_name
from pipeline.runtime.addresses import is_address, without_credentials
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

LIST_SUFFIXES = (".txt", ".lst", ".parquet", *tables.TABLE_SUFFIXES)
TABLE_SCALE = 8  # a table's fetch gets so many times an image's limits
OUR_COLUMNS = re.compile(
    r"(?i)(label|confidence)(_\d+)?|score(:.*)?|error|calibrated|familiar|setting|tags|source|"
    "embedding"
)
URL_COLUMN = re.compile(r"(image|photo)?[\s_-]*ur[li]")
Cells = Mapping[str, Any]  # a table's row, without its path
NO_CELLS: Cells = {}


class Inputs(NamedTuple):
    """The rows that a command is given."""

    files: list[str]  # paths and addresses; empty where a table's cell is
    cells: list[Cells]  # for each, the other columns of its table
    columns: dict[str, Any]  # the Arrow type of each of those


def expand(paths: Sequence[str | Path]) -> list[str]:
    """The image files that `paths` name, each once. Addresses are refused."""
    return gather(paths, files_only=True).files


def from_working_directory(files: Sequence[Path]) -> list[str]:
    """Files below the working directory get relative paths, and the others stay absolute."""
    here = f"{Path.cwd()}{os.sep}"
    return [str(file).removeprefix(here) for file in files]


def gather(paths: Sequence[str | Path], files_only: bool = False) -> Inputs:
    """Each row of the tables that have other columns, and the other images that `paths` name, once.

    Folders are walked, and one line on stderr counts what was passed over in them. Lists and tables
    are read. Anything else is taken for an image, so that a missing file gets its error later.
    Two paths name the same file if they differ only in the way to its folder.
    """
    walker, real_folder, columns = Walker(), cache(os.path.realpath), dict[str, Any]()
    files: dict[object, str] = {}  # by real folder and name, by address, or by a row's number
    cells: dict[object, Cells] = {}
    for path, own in _named(paths, walker, columns, files_only):
        if own and not files_only:
            cells[len(files)], files[len(files)] = own, path
        elif is_address(path) and not files_only:
            files[path] = path
        elif os.path.isdir(path):
            for folder in walker.walk(path):
                prefix = os.path.join(folder.path, "")
                if path == os.curdir:
                    prefix = prefix.removeprefix(os.curdir + os.sep)
                if not folder.listed:
                    files.setdefault((folder.real, ""), prefix.removesuffix(os.sep) or path)
                for name in folder.images:
                    files.setdefault((folder.real, name), prefix + name)
        elif path:
            if URL.match(path) and not os.path.lexists(path):
                raise url_error(path)
            parent, name = os.path.split(path)
            files.setdefault((real_folder(parent), name), path)
    del walker.passed_over.suffixes[".xmp"]  # a sidecar is part of its image
    notes = walker.passed_over.notes()
    if not files:
        named = ", ".join(without_credentials(str(path)) for path in paths)
        raise UserError(" ".join([f"There are no images in {named}.", *notes]))
    for note in notes:
        log(note)
    return Inputs(list(files.values()), [cells.get(key, NO_CELLS) for key in files], columns)


def _named(
    paths: Sequence[str | Path], walker: Walker, columns: dict[str, Any], files_only: bool
) -> Iterator[tuple[str, Cells]]:
    """`paths`, with lists read and remote folders listed. Tables add to `columns`."""
    for path in map(str, paths):
        is_remote = is_address(path) and not files_only
        folder, _, name = (path.partition("?")[0] if is_remote else path).rpartition("/")
        if name.lower().endswith(LIST_SUFFIXES) and is_remote:
            with TemporaryDirectory() as scratch:
                try:
                    (file := Path(scratch, name)).write_bytes(fetch(path, TABLE_SCALE).getbuffer())
                except DownloadError as error:
                    raise UserError(f"Cannot read {without_credentials(path)}: {error}") from None
                yield from _rows(file, columns, folder)
        elif name.lower().endswith(LIST_SUFFIXES) and os.path.isfile(path):
            yield from _rows(Path(path), columns)
        elif is_remote and not (is_image_name(name) or path.lower().startswith("http")):
            for key, address in listing(path).items():
                suffix = os.path.splitext(key)[1].lower()
                if key and suffix and not is_image_name(key):
                    walker.passed_over.suffixes[suffix] += 1
                elif "/." not in f"/{key}":
                    yield address, NO_CELLS
        else:
            yield path, NO_CELLS


def _rows(file: Path, columns: dict[str, Any], origin: str = "") -> Iterator[tuple[str, Cells]]:
    """The rows of the list or table `file`, which may be a copy from the remote folder `origin`."""
    if file.suffix.lower() in (".txt", ".lst"):
        lines = [line for _, line in tables.read_lines(file)]
        return ((path, NO_CELLS) for path in _paths(file, lines, None, origin))
    is_parquet = file.suffix.lower() == ".parquet"
    table = tables.read_parquet(file) if is_parquet else tables.read_table(file, ["path"])
    rows, source = [row for _, row in table.rows], "path"
    urls = list(filter(URL_COLUMN.fullmatch, table.written)) if "path" in table.renamed else []
    try:
        paths = _paths(file, [row[source] for row in rows], table, origin)
    except tables.NoImagesListed:
        if not urls:
            raise
        paths = None
    # In a table such as id,url, the ids stand for images only if those are on this disk.
    if paths is None or (origin and urls and table.renamed["path"].endswith("id")):
        source = urls[0]
        paths = _paths(file, [row[source] for row in rows], table, origin)

    names = {}
    for column, name in table.written.items():
        is_ours = OUR_COLUMNS.fullmatch(name)
        if not name or column == source or (is_ours and table.is_predictions):
            continue
        while is_ours and name in table.written.values():
            name = f"input_{name}"
        names[column], kind = name, table.types.get(column, "string")
        if columns.setdefault(name, kind) != kind:
            raise UserError(f"{name} has another type in {file.name}: give one table.")
    cells = ({name: _shown(row[column]) for column, name in names.items()} for row in rows)
    return zip(paths, cells, strict=True)


def _paths(file: Path, given: list[Any], table: tables.ImageTable | None, origin: str) -> list[str]:
    """The path or address that each of the cells `given` in `file` stands for."""

    def is_local(cell: str) -> bool:
        return bool(cell) and (not is_address(cell) or bool(LABEL_STUDIO.fullmatch(cell)))

    cells = ["" if cell is None else str(cell) for cell in given]
    local = list(filter(is_local, cells))
    if origin:
        found = iter([cell if os.path.isabs(cell) else f"{origin}/{cell}" for cell in local])
    else:
        found = iter(find_paths(file, local, table))
    return [next(found) if is_local(cell) else cell for cell in cells]


def _shown(cell: Any) -> Any:
    """`cell` without the credentials of any address in it, also in Parquet's nested types."""
    if isinstance(cell, str) and "://" in cell:
        return re.sub(r"\b\w+://\S+", lambda address: without_credentials(address[0]), cell)
    if isinstance(cell, dict):
        return {key: _shown(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple) and cell and not isinstance(cell[0], int | float):
        return type(cell)(map(_shown, cell))
    return cell
