"""`predict --sort-into`: a folder of symbolic links for each class.

A link is ours if the list at the top of the folder names it and it still leads where the list
says. Nothing else is ever removed. Old links go first, then the list is saved, then the new links
are made, so that a killed process leaves no link unlisted.
"""

# Paths are strings here: pathlib takes seconds longer over 200,000 of them.
# ruff: noqa: PTH103, PTH106, PTH108, PTH110, PTH112, PTH115, PTH118, PTH119, PTH120, PTH122
# ruff: noqa: PTH211

import errno
import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pipeline.images.walk import SORTED_LINKS
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_json, save_json
from pipeline.store.atomic import sweep
from pipeline.store.locks import wait_lock
from pipeline.tagging.outcomes import Outcomes
from pipeline.tagging.presence import Presence

LOCK = ".scene-pipeline-links.lock"
MAX_NAME_BYTES = 255
# A leading dot would hide a name, or lead out of the folder.
UNSAFE_IN_NAME = re.compile(r"^\.+|[\x00-\x1f\x7f\\]")
NO_SYMLINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)


class _Link(NamedTuple):
    name: str  # relative to the sorted folder
    photo: str
    label: str


def check_sort_folder(folder: Path) -> None:
    """Raise a UserError if `sort_into` could not use `folder`. Nothing is written."""
    folder = folder.absolute()
    if any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in folder.parts):
        raise UserError(f"Cannot sort into {folder}: the name is too long. Choose a shorter one.")
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.exists(nearest):
        problem = "is a link that leads nowhere. Mount its disk, or choose another folder"
    elif not os.path.isdir(nearest):
        problem = "is not a folder. Choose another name"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        problem = "cannot be written to. Change its permissions, or choose another folder"
    else:
        _read_list(folder)
        return
    raise UserError(f"Cannot sort into {folder}: {nearest} {problem}.")


def sort_into(
    folder: Path, tags: Iterable[tuple[str, str | None]], named: Iterable[Path] = ()
) -> Counter[str]:
    """Link each photo as `folder/CLASS/name`, and bring earlier links up to date.

    Args:
        folder: Where the class folders go. It is made if need be.
        tags: Each photo's path and its class. With None the photo has no link.
        named: The paths that the user gave to the command. Without them the links into a deleted
            sub-folder stay, as it cannot be told from an unmounted disk.

    Returns:
        The number of links that were "made", "unchanged", "removed", "kept from earlier",
        "not made" and "not removed". A changed class is one link removed and one made.
    """
    check_sort_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    top = os.path.realpath(folder)
    outcomes = Outcomes()
    with wait_lock(folder / LOCK, f"sorting photos into {folder}"):
        sweep(folder, f".{SORTED_LINKS}.*.tmp")
        stored = _read_list(folder)
        presence = Presence(named, stored["presence"])
        links = _intact_links(top, stored)
        labels = _labels_by_photo(top, tags, links, presence)
        links = _remove_outdated(top, links, labels, presence, outcomes)
        names = _Names(top, _remove_empty_folders(top, stored["folders"]))
        new = _plan(names, links, labels, outcomes)

        by_class: dict[str, dict[str, str]] = {}
        for link in sorted(links + new):
            by_class.setdefault(link.label, {})[link.name] = link.photo
        updated = {"links": by_class, "folders": sorted(names.made), "presence": presence.record}
        if updated != stored:
            save_json(folder / SORTED_LINKS, "links", updated)
        _make_links(top, new, outcomes)
    return outcomes.counts


def _read_list(folder: Path) -> Info:
    try:
        return read_json(folder / SORTED_LINKS, "links")
    except FileNotFoundError:
        return {"links": {}, "folders": [], "presence": {}}


def _intact_links(top: str, stored: Info) -> list[_Link]:
    """The listed links that the user has not moved, replaced or deleted."""
    is_inside = cache(_is_inside)
    return [
        _Link(name, photo, label)
        for label, links in stored["links"].items()
        for name, photo in links.items()
        if is_inside(top, os.path.dirname(name)) and _target(f"{top}/{name}") == photo
    ]


def _labels_by_photo(
    top: str, tags: Iterable[tuple[str, str | None]], links: list[_Link], presence: Presence
) -> dict[str, str | None]:
    """Keyed by absolute path, so that a photo has one link however it was named."""
    real = cache(os.path.realpath)
    ours = {f"{top}/{link.name}": link.photo for link in links}
    labels = {}
    for path, label in tags:
        parent, name = os.path.split(path)
        photo = os.path.join(real(parent), name)
        if photo not in ours:
            presence.saw(path)
        labels[ours.get(photo, photo)] = label
    return labels


def _remove_outdated(
    top: str,
    links: list[_Link],
    labels: dict[str, str | None],
    presence: Presence,
    outcomes: Outcomes,
) -> list[_Link]:
    """Returns the links that remain."""
    remaining = []
    for link in progress("Checking links", len(links), "link", iterable=links):
        is_deleted = presence.is_deleted(link.photo)
        if not is_deleted and labels.get(link.photo, link.label) == link.label:
            outcomes.add("unchanged" if link.photo in labels else "kept from earlier")
            remaining.append(link)
            continue
        path = f"{top}/{link.name}"
        try:
            if _target(path) == link.photo:  # the user may have replaced it since it was checked
                os.unlink(path)
                outcomes.add("removed")
        except OSError as error:
            outcomes.add_problem("not removed", path, error)
            remaining.append(link)
    return remaining


def _remove_empty_folders(top: str, made: list[str]) -> set[str]:
    """Returns those of our folders that remain."""
    inside = [name for name in made if _is_inside(top, name)]
    for name in sorted(inside, reverse=True):
        with suppress(OSError):
            os.rmdir(f"{top}/{name}")
    return {name for name in inside if os.path.isdir(f"{top}/{name}")}


class _Names:
    """Chooses free names. Case and Unicode form do not count, as some file systems ignore them."""

    def __init__(self, top: str, made: set[str]) -> None:
        self.top = top
        self.made = made
        self._taken = cache(self._list)

    def class_folder(self, label: str) -> str:
        folder = ""
        for part in [part for part in label.split("/") if part] or [""]:
            folder = self._subfolder(folder, part)
        return folder

    def link(self, folder: str, photo: str) -> str | None:
        """None if the user has put the photo, or a link to it, there already."""
        taken = self._taken(folder)
        candidates = _candidates(*os.path.splitext(os.path.basename(photo)), key=photo)
        while _folded(name := next(candidates)) in taken:
            path = f"{self.top}/{folder}/{name}"
            if photo in (path, _target(path)):
                return None
        taken.add(_folded(name))
        return f"{folder}/{name}"

    def _subfolder(self, parent: str, part: str) -> str:
        candidates = _candidates(part, "", key=part)
        first_two = [os.path.join(parent, next(candidates)) for _ in range(2)]
        for folder in reversed(first_two):  # a class stays in the folder that it was once given
            if folder in self.made:
                return folder
        taken = self._taken(parent)
        candidates = _candidates(part, "", key=part)
        while _folded(name := next(candidates)) in taken:
            folder = os.path.join(parent, name)
            if folder in self.made or self._is_plain_folder(parent, name):
                return folder
        taken.add(_folded(name))
        self.made.add(folder := os.path.join(parent, name))
        return folder

    def _is_plain_folder(self, parent: str, name: str) -> bool:
        return any(e.name == name and e.is_dir(follow_symlinks=False) for e in self._scan(parent))

    def _list(self, folder: str) -> set[str]:
        return {_folded(entry.name) for entry in self._scan(folder)}

    def _scan(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with suppress(OSError), os.scandir(f"{self.top}/{folder}") as entries:
            yield from entries


def _plan(
    names: _Names, links: list[_Link], labels: dict[str, str | None], outcomes: Outcomes
) -> list[_Link]:
    """The missing links. They are named in sorted order, so that a rerun names them alike."""
    linked = {(link.label, link.photo) for link in links}
    missing = sorted({(c, photo) for photo, c in labels.items() if c is not None} - linked)
    folders = {label: names.class_folder(label) for label in sorted({c for c, _ in missing})}
    new = []
    for label, photo in missing:
        if name := names.link(folders[label], photo):
            new.append(_Link(name, photo, label))
        else:
            outcomes.add("unchanged")
    return new


def _make_links(top: str, links: list[_Link], outcomes: Outcomes) -> None:
    make_folder = cache(lambda folder: os.makedirs(folder, exist_ok=True))
    for link in progress("Making links", len(links), "link", iterable=links):
        path = f"{top}/{link.name}"
        try:
            make_folder(os.path.dirname(path))
            os.symlink(link.photo, path)
            outcomes.add("made")
        except OSError as error:
            if error.errno in NO_SYMLINKS and not outcomes.counts["made"]:
                raise UserError(
                    f"Cannot sort into {top}: its file system has no symbolic links (FAT, exFAT "
                    "and some network shares). Choose a folder on another disk."
                ) from None
            outcomes.add_problem("not made", path, error)


def _candidates(stem: str, suffix: str, key: str) -> Iterator[str]:
    """The name itself if it is safe, then the name with a hash of `key`, then with a number too."""
    name = stem + suffix
    if not UNSAFE_IN_NAME.search(name) and 0 < len(_encoded(name)) <= MAX_NAME_BYTES:
        with suppress(UnicodeError):
            os.fsencode(name)
            yield name
    mark = hashlib.sha256(_encoded(key)).hexdigest()[:8]
    stem = _encoded(stem)[:200].decode(errors="ignore") or "_"
    suffix = _encoded(suffix)[:20].decode(errors="ignore")
    yield UNSAFE_IN_NAME.sub("_", f"{stem}-{mark}{suffix}")
    for number in count(2):
        yield UNSAFE_IN_NAME.sub("_", f"{stem}-{mark}-{number}{suffix}")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _is_inside(top: str, folder: str) -> bool:
    """False if `folder` leads through a link or `..`."""
    return os.path.realpath(f"{top}/{folder}") == os.path.join(top, folder)


def _target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
