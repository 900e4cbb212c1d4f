"""The hidden record that `pipeline review` keeps beside its table, as far as `run` needs it."""

# Paths are strings here: pathlib takes seconds longer over 200,000 of them.
# ruff: noqa: PTH118

import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from pipeline.store.artefacts import DamagedFile, read_json


def record_path(table: Path) -> Path:
    """Where the record of `table` lies."""
    return table.with_name(f".{table.name}.review.json")


def picture_keys(table: Path) -> Callable[[str], str]:
    """A function from an image's path to its key in the record of `table`.

    The key is the same however its folder is spelt, and after a move together with the table.
    """
    here = os.path.realpath(table.parent)
    way_to = cache(lambda folder: os.path.relpath(os.path.realpath(folder), here))

    def key(file: str) -> str:
        folder, name = os.path.split(file)
        return os.path.join(way_to(folder), name)

    return key


def picked_paths(table: Path, paths: Iterable[str]) -> list[str]:
    """Those `paths`, from the folder of `table`, that a review chose by their scores.

    They are no random sample of their library. A table with no record has none.
    """
    if not (file := record_path(table)).exists():
        return []
    try:
        at_random = dict(read_json(file, "review")["record"]["at_random"])
    except (KeyError, TypeError, ValueError):
        raise DamagedFile(file, "review") from None
    key = picture_keys(table)
    return [
        path for path in paths if not at_random.get(key(os.path.join(table.parent, path)), True)
    ]
