"""Telling a deleted image from one whose disk is not there at the moment.

A missing file looks the same in both cases, so two facts are recorded about each folder while
its images are present: its disk, and its library (the folder that the user named, or the target
of a link that leads out of it). A missing image is deleted if that disk is mounted and that
library still holds an image. In any doubt it is not.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from pipeline.images.walk import Walker


class Presence:
    """The state of the disks during one command. Each folder is examined once.

    Args:
        named: The paths that the user gave to the command. The folders among them are libraries.
        recorded: The `record` of the last command that wrote the same output.

    Attributes:
        record: The library and the disk of each folder with an image that was seen or kept.
    """

    def __init__(self, named: Iterable[Path], recorded: Mapping[str, list[str]] | None) -> None:
        self.record: dict[str, list[str]] = {}
        self._known = dict(recorded or {})
        self._libraries = {os.path.realpath(path) for path in named if os.path.isdir(path)}
        self._libraries |= {library for library, _ in self._known.values()}
        self._real, self._has_images = cache(os.path.realpath), cache(_has_images)
        self._library, self._disk = cache(self._find_library), cache(self._find_disk)

    def saw(self, image: str) -> None:
        """Record the library and disk of `image`, which exists. Call this before `is_deleted`."""
        if (real := self._real(folder := os.path.dirname(image))) not in self.record:
            self._known[real] = self.record[real] = [self._library(folder), self._disk(real)]

    def is_deleted(self, image: str) -> bool:
        """Whether `image` is certainly gone. If it is not, its folder stays in `record`."""
        real = self._real(os.path.dirname(image))
        if self.is_off_its_disk(image):
            library = self._known.get(real, [""])[0]
            if self._has_images(library) if library else _has_files(real):
                return True
        if real in self._known:
            self.record[real] = self._known[real]
        return False

    def is_off_its_disk(self, image: str) -> bool:
        """Whether `image` is missing although the disk that it was seen on, if any, is mounted."""
        try:
            os.lstat(image)  # a dangling link is not missing
        except (FileNotFoundError, NotADirectoryError):
            real = self._real(os.path.dirname(image))
            with suppress(OSError):
                return real not in self._known or self._disk(real) == self._known[real][1]
        except OSError:  # nor is a file on a stale or forbidden mount
            pass
        return False

    def _find_library(self, folder: str) -> str:
        """The outermost library above `folder`, or "" for images that were named one by one."""
        real = self._real(folder)
        parent, name = os.path.split(folder)
        if name in ("", ".", "..") and folder != real:
            return self._library(real)
        if above := self._library(parent) if name else "":
            return above if Path(real).is_relative_to(above) else real
        return real if real in self._libraries else ""

    def _find_disk(self, real: str) -> str:
        """The mount point above a folder, and an id, since disks take turns at a mount point."""
        parent = os.path.dirname(real)
        if parent == real:
            return ""
        return f"{real}:{os.statvfs(real).f_fsid}" if os.path.ismount(real) else self._disk(parent)


def _has_files(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(not entry.name.startswith(".") for entry in entries)
    return False


def _has_images(library: str) -> bool:
    return any(
        os.path.isfile(os.path.join(library, *folder.names, image))
        for folder in Walker().visit(Path(library))
        for image in folder.images
    )
