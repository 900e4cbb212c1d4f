"""Checking free disk space before long work, not during it."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pipeline.runtime.errors import UserError


class Space(NamedTuple):
    """`size` bytes that will be written under `folder`, which the environment `variable` moves."""

    folder: Path
    size: int
    variable: str = "PIPELINE_CACHE"


def format_size(size: int) -> str:
    """`size` bytes, such as "39.5 GB" or "92 MB"."""
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else "under 1 MB"


def shortage(purpose: str, needs: Iterable[Space]) -> str | None:
    """A message if some disk cannot hold its share of `needs`, which are for `purpose`."""
    by_disk = defaultdict(list)
    for need in needs:
        by_disk[_existing(need.folder).stat().st_dev].append(need)
    for together in by_disk.values():
        largest = max(together, key=lambda need: need.size)
        size = sum(need.size for need in together)
        free = shutil.disk_usage(_existing(largest.folder)).free
        if size > free:
            return (
                f"The disk of {largest.folder} has {format_size(free)} free, and needs "
                f"{format_size(size)} for {purpose}. Make room, or set {largest.variable} to a "
                "folder on another disk."
            )
    return None


def require_space(purpose: str, needs: Iterable[Space]) -> None:
    """Raise the `shortage` of `purpose` and `needs`, if there is one."""
    if message := shortage(purpose, needs):
        raise UserError(message)


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())
