"""`predict --sort-into`: a folder of symbolic links for each class.

A link is ours if the list at the top of the folder names it and it still leads where the list
says. Nothing else is ever removed. Old links go first, then the list is saved, then the new links
are made, so that a killed process leaves no link unlisted.
"""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, reduce
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from pipeline.images.walk import SORTED_LINKS
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_json, save_json
from pipeline.store.atomic import sweep
from pipeline.store.locks import wait_lock
from pipeline.tagging.output import Outcomes
from pipeline.tagging.presence import Presence

LOCK = ".scene-pipeline-links.lock"
MAX_NAME_BYTES = 255
# A leading dot would hide a name, or lead out of the folder.
UNSAFE_IN_NAME = re.compile(r"^\.+|[\x00-\x1f\x7f\\]")


class _Link(NamedTuple):
    name: str  # relative to the sorted folder
    image: str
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
    folder: Path,
    tags: Iterable[tuple[str, Collection[str]]],
    scope: Collection[str] | None,
    named: Iterable[Path],
) -> Counter[str]:
    """Link each image as `folder/CLASS/name`, and bring earlier links up to date.

    Args:
        folder: where the class folders go. It is made if need be.
        tags: each image's path, and the names of its class and tags.
        scope: the names that the command speaks for. Our other links stay, unless it is None.
        named: the paths that the user gave to the command, for `Presence`.

    Returns:
        The number of links by outcome. A changed class is one link removed and one made.
    """
    check_sort_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with wait_lock(folder / LOCK, f"sorting images into {folder}"):
        sweep(folder, f".{SORTED_LINKS}.*.tmp")
        stored = _read_list(folder)
        presence, tree = Presence(named, stored["presence"]), _Tree(folder, stored)
        # By absolute path, so that an image has one link however it was named, even by that link.
        real, wanted = cache(os.path.realpath), {}
        ours = {f"{tree.top}/{link.name}": link.image for link in tree.links}
        for path, names in tags:
            image = os.path.join(real(os.path.dirname(path)), os.path.basename(path))
            if image not in ours:
                presence.saw(path)
            wanted[ours.get(image, image)] = names
        tree.remove_outdated(wanted, None if scope is None else set(scope), presence)
        new = tree.plan(wanted)

        by_class: dict[str, dict[str, str]] = {}
        for link in sorted(tree.links + new):
            by_class.setdefault(link.label, {})[link.name] = link.image
        updated = {"links": by_class, "folders": sorted(tree.folders), "presence": presence.record}
        if updated != stored:
            save_json(folder / SORTED_LINKS, "links", updated)
        tree.make(new)
    message = "No link could be made (FAT, exFAT and some network shares have no symbolic links)"
    return tree.outcomes.require(message, "made", "removed", "unchanged")


def _read_list(folder: Path) -> Info:
    try:
        return read_json(folder / SORTED_LINKS, "links")
    except FileNotFoundError:
        return {"links": {}, "folders": [], "presence": {}}


class _Tree:
    """The sorted folder `top`, with those of our `links` and `folders` that the user has left."""

    def __init__(self, folder: Path, stored: Info) -> None:
        self.top, self.outcomes = os.path.realpath(folder), Outcomes()
        # Nothing is touched through a link to a folder, or through `..`.
        is_inside = cache(lambda name: os.path.realpath(self._path(name)) == self._path(name))
        self.folders = set(filter(is_inside, stored["folders"]))
        self.links = [
            _Link(name, image, label)
            for label, links in stored["links"].items()
            for name, image in links.items()
            if is_inside(os.path.dirname(name)) and self._target(name) == image
        ]
        self._taken = cache(self._list)

    def remove_outdated(
        self, wanted: dict[str, Collection[str]], scope: set[str] | None, presence: Presence
    ) -> None:
        """Remove the links to deleted images, the unwanted ones in `scope`, and emptied folders."""
        counts, removed = self.outcomes.counts, set()
        for link in progress("Checking links", len(self.links), "link", iterable=self.links):
            is_unwanted = link.image in wanted and link.label not in wanted[link.image]
            is_withdrawn = is_unwanted and (scope is None or link.label in scope)
            if not presence.is_deleted(link.image) and not is_withdrawn:
                kept = "unchanged" if link.image in wanted else "kept from earlier"
                counts[Outcomes.OTHERS if is_unwanted else kept] += 1
                continue
            with self.outcomes.attempt("not removed", self._path(link.name)):
                if self._target(link.name) == link.image:  # the user may have just replaced it
                    os.unlink(self._path(link.name))
                    counts["removed"] += 1
                removed.add(link)
        self.links = [link for link in self.links if link not in removed]
        for name in sorted(self.folders, reverse=True):
            with suppress(OSError):
                os.rmdir(self._path(name))
        self.folders = {name for name in self.folders if os.path.isdir(self._path(name))}

    def plan(self, wanted: dict[str, Collection[str]]) -> list[_Link]:
        """Name the missing links, in sorted order, so that a rerun names them alike."""
        missing = {(label, image) for image, labels in wanted.items() for label in labels}
        missing -= {(link.label, link.image) for link in self.links}
        folders = {}
        for label in sorted({label for label, _ in missing}):
            parts = [part for part in label.split("/") if part] or [""]
            folders[label] = reduce(self._subfolder, parts, "")
        new = []
        for label, image in sorted(missing):
            taken = self._taken(folders[label])
            for name in _candidates(*os.path.splitext(os.path.basename(image)), key=image):
                link = f"{folders[label]}/{name}"
                if _folded(name) not in taken:
                    taken[_folded(name)] = name
                    new.append(_Link(link, image, label))
                    break
                if image in (self._path(link), self._target(link)):  # the user has put it there
                    self.outcomes.counts["unchanged"] += 1
                    break
        return new

    def make(self, links: list[_Link]) -> None:
        """Make `links` and their folders."""
        make_folder = cache(lambda folder: os.makedirs(folder, exist_ok=True))
        for link in progress("Making links", len(links), "link", iterable=links):
            with self.outcomes.attempt("not made", path := self._path(link.name)):
                make_folder(os.path.dirname(path))
                os.symlink(link.image, path)
                self.outcomes.counts["made"] += 1

    def _subfolder(self, parent: str, part: str) -> str:
        """The folder for one level of a class: ours, a new one, or the user's of that name."""
        for name in islice(_candidates(part, "", key=part), 2):
            if (folder := os.path.join(parent, name)) in self.folders:
                return folder
        taken, candidates = self._taken(parent), _candidates(part, "", key=part)
        while _folded(name := next(candidates)) in taken:
            path = self._path(folder := os.path.join(parent, name))
            is_plain = os.path.isdir(path) and not os.path.islink(path)
            if folder in self.folders or (is_plain and taken[_folded(name)] == name):
                return folder
        taken[_folded(name)] = name
        self.folders.add(folder := os.path.join(parent, name))
        return folder

    def _list(self, folder: str) -> dict[str, str]:
        with suppress(OSError):
            return {_folded(name): name for name in os.listdir(self._path(folder))}
        return {}

    def _path(self, name: str) -> str:
        return f"{self.top}/{name}"

    def _target(self, name: str) -> str | None:
        with suppress(OSError):
            return os.readlink(self._path(name))
        return None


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
    """`name` without letter case and Unicode form, which some file systems ignore."""
    return unicodedata.normalize("NFD", name).casefold()
