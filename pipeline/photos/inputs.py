"""The files that the paths of a command stand for."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from pipeline.data.readers.lists import read_paths
from pipeline.data.readers.tables import TABLE_SUFFIXES
from pipeline.data.readers.walk import iter_images
from pipeline.runtime.errors import UserError

LIST_SUFFIXES = (".txt", ".lst", *TABLE_SUFFIXES)


def expand(paths: Sequence[Path]) -> Iterator[Path]:
    """Folders are walked and lists are read. Anything else is taken for an image."""
    files = _files(paths)
    if (first := next(files, None)) is None:
        raise UserError(f"There are no images in {', '.join(map(str, paths))}.")
    return chain([first], files)


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        is_list = path.suffix.lower() in LIST_SUFFIXES and path.is_file()
        for entry in read_paths(path) if is_list else [path]:
            yield from iter_images(entry) if entry.is_dir() else [entry]
