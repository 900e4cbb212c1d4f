"""Telling a deleted photo from one whose disk is not there at the moment.

A missing file looks the same in both cases, so two facts are recorded about each folder while
its photos are present: its disk, and its library (the folder that the user named, or the target
of a link that leads out of it). A missing photo is deleted if that disk is mounted and that
library still holds a picture. In any doubt it is not.

    presence = Presence(named=paths_of_the_command, recorded=stored.get("presence"))
    for photo in photos_of_this_command:
        presence.saw(photo)
    kept = [photo for photo in other_photos_in_the_output if not presence.is_deleted(photo)]
    stored["presence"] = presence.record  # plain JSON, one entry a folder

Paths are absolute, or relative to the working directory.
"""

# Paths are strings here: pathlib takes seconds longer over 200,000 of them.
# ruff: noqa: PTH112, PTH113, PTH118, PTH120

import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from pipeline.images.walk import Walker


class Presence:
    """The state of the disks during one command. Each folder is examined once.

    Args:
        named: The paths that the user gave to the command. The folders among them are libraries.
        recorded: The `record` of the last command that wrote the same output.

    Attributes:
        record: The library and the disk of each folder with a photo that was seen or kept.
    """

    def __init__(
        self, named: Iterable[Path] = (), recorded: Mapping[str, list[str]] | None = None
    ) -> None:
        self.record: dict[str, list[str]] = {}
        self._known = dict(recorded or {})
        self._libraries = {os.path.realpath(path) for path in named if os.path.isdir(path)}
        self._libraries |= {library for library, _ in self._known.values()}
        self._seen: set[str] = set()
        self._real = cache(os.path.realpath)
        self._library = cache(self._find_library)
        self._disk = cache(self._find_disk)
        self._is_available = cache(self._check_available)
        self._has_pictures = cache(_has_pictures)

    def saw(self, photo: str) -> None:
        """Record where `photo`, which exists now, lies. Call this before any `is_deleted`."""
        folder = os.path.dirname(photo)
        if folder not in self._seen:
            self._seen.add(folder)
            real = self._real(folder)
            self._known[real] = self.record[real] = [self._library(folder), self._disk(real)]

    def is_deleted(self, photo: str) -> bool:
        """Whether `photo` is certainly gone. If it is not, its folder stays in `record`."""
        folder = os.path.dirname(photo)
        if self._is_available(folder) and _is_missing(photo):
            return True
        if (real := self._real(folder)) in self._known:
            self.record[real] = self._known[real]
        return False

    def is_off_its_disk(self, photo: str) -> bool:
        """Whether `photo` is missing although the disk that it was seen on is mounted."""
        real = self._real(os.path.dirname(photo))
        return (
            real in self._known and self._disk(real) == self._known[real][1] and _is_missing(photo)
        )

    def _check_available(self, folder: str) -> bool:
        real = self._real(folder)
        try:
            if real in self._known:
                library, disk = self._known[real]
                if self._disk(real) != disk:
                    return False
            else:
                library = self._library(folder)
                if _is_empty(_nearest_existing(real)):  # it may be a mount point
                    return False
            return self._has_pictures(library) if library else not _is_empty(real)
        except OSError:
            return False

    def _find_library(self, folder: str) -> str:
        """The outermost library above `folder`, or "" for photos that were named one by one."""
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


def _is_missing(path: str) -> bool:
    """A dangling link is not missing, nor is a file on a stale or forbidden mount."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _nearest_existing(folder: str) -> str:
    while _is_missing(folder):
        folder = os.path.dirname(folder)
    return folder


def _is_empty(folder: str) -> bool:
    with os.scandir(folder) as entries:
        return all(entry.name.startswith(".") for entry in entries)


def _has_pictures(library: str) -> bool:
    return any(
        os.path.isfile(os.path.join(library, *folder.names, image))
        for folder in Walker().visit(Path(library))
        for image in folder.images
    )
