"""The files that the paths of a command stand for."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from pipeline.datasets.readers.lists import read_paths
from pipeline.datasets.readers.paths import URL, url_error
from pipeline.datasets.readers.tables import TABLE_SUFFIXES
from pipeline.images.walk import Walker
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

LIST_SUFFIXES = (".txt", ".lst", *TABLE_SUFFIXES)


def expand(paths: Sequence[str | Path]) -> list[str]:
    """The images that `paths` name, each once, as it was first named.

    Folders are walked, and one line on stderr counts what was passed over in them. Lists and tables
    are read. Anything else is taken for an image, so that a missing file gets its error later.
    Two paths name the same file if they differ only in the way to its folder.
    """
    walker, real_folder = Walker(), cache(os.path.realpath)
    files: dict[tuple[str, str], str] = {}  # by real folder and name
    for path in _with_lists_read(paths):
        if not os.path.isdir(path):
            if URL.match(path) and not os.path.lexists(path):
                raise url_error(path)
            parent, name = os.path.split(path)
            files.setdefault((real_folder(parent), name), path)
            continue
        for folder in walker.walk(path):
            prefix = os.path.join(folder.path, "")
            if path == os.curdir:
                prefix = prefix.removeprefix(os.curdir + os.sep)
            if not folder.listed:
                files.setdefault((folder.real, ""), prefix.removesuffix(os.sep) or path)
            for name in folder.images:
                files.setdefault((folder.real, name), prefix + name)
    notes = walker.passed_over.notes()
    if not files:
        raise UserError(" ".join([f"There are no images in {', '.join(map(str, paths))}.", *notes]))
    for note in notes:
        log(note)
    return list(files.values())


def _with_lists_read(paths: Sequence[str | Path]) -> Iterator[str]:
    for path in map(str, paths):
        if path.lower().endswith(LIST_SUFFIXES) and os.path.isfile(path):
            yield from read_paths(Path(path))
        else:
            yield path
