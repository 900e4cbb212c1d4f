"""Finding the images in a folder, and counting what is passed over."""

import hashlib
import os
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.images import formats
from pipeline.runtime.errors import examples

IMAGE_SUFFIXES = tuple(formats.FORMAT_OF_SUFFIX)
# The list that `predict --sort-into` keeps of its links, at the top of its folder.
SORTED_LINKS = ".scene-pipeline-links.json"
MAP_NAME = re.compile(r"-cam-([0-9a-f]{8})\.png$")
SUFFIXES_SHOWN = 12

# Bookkeeping of macOS, Windows and Synology. Like hidden files, it is not worth a mention.
SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "system volume information", "@eadir"}
# Bins, snapshots and thumbnails. A name that could also be a class must match in letter case.
COPY_FOLDERS = re.compile(
    r"""
    (?i: [#@$~_]+ (nas_)? (recycle|snapshot|thumb|transcode) s? ([._-]?bin|nails?)? _?
       | @recently-snapshot | @sharebin | @sharesnap | @tmp | @syno\w+
       | network\ (recycle\ bin(\ \d+)?|trash\ folder) | lost\+found
       | files_trashbin | files_versions | appdata_oc\w{10}
       | .+\.(lrdata|lrcat-data) | ipod\ photo\ cache )
    | Recycle\ Bin | RECYCLER | RECYCLED | trashbox | Temporary\ Items | CaptureOne
    """,
    re.VERBOSE,
)
# A file that marks its folder as a cache: the common convention, and PhotoPrism's.
CACHE_MARKS = ("CACHEDIR.TAG", ".ppstorage")
IMMICH_CACHES = ("thumbs", "encoded-video")  # where they hold a file named .immich
# Apple Photos, iPhoto, Aperture and Capture One keep previews beside the originals.
LIBRARY = re.compile(r".+\.((migrated)?(photos?|ap)library|cocatalog)", re.IGNORECASE)
ORIGINALS = ("originals", "masters")


@dataclass
class PassedOver:
    """Counts of the files and folders that walks have skipped."""

    suffixes: Counter[str] = field(default_factory=Counter)
    own_output: Counter[str] = field(default_factory=Counter)
    folders: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        """One line with the counts, or no line if nothing was passed over."""
        # Image formats first, so that they are never among the suffixes that are cut.
        ranked = sorted(
            self.suffixes.items(), key=lambda item: (item[0] not in IMAGE_SUFFIXES, -item[1], item)
        )
        counts = [f"{n:,} {suffix or 'with no suffix'}" for suffix, n in ranked[:SUFFIXES_SHOWN]]
        if rest := sum(n for _, n in ranked[SUFFIXES_SHOWN:]):
            counts.append(f"{rest:,} of other kinds")
        clauses = [f"{self.suffixes.total():,} file(s): {', '.join(counts)}"] if counts else []
        clauses += [f"{n:,} {what}" for what, n in self.own_output.items()]
        if self.folders:
            names = examples(list(dict.fromkeys(self.folders)))
            clauses.append(f"{len(self.folders):,} bin, snapshot or preview folder(s): {names}")
        advice = [
            f" {family.advice()}."
            for family in formats.FORMATS
            if self.suffixes.keys() & family.suffixes and not family.is_installed()
        ]
        return [f"Passed over {'; '.join(clauses)}.{''.join(advice)}"] if clauses else []


@dataclass(frozen=True)
class Folder:
    """A folder that a walk has reached.

    Args:
        path: the top of the walk as it was given, joined with `names`.
        names: the folders from the top down to this one.
        real: its absolute path, without links.
        images: the names of its images, sorted. They include links that lead nowhere, so that the
            caller reports those with the other files that it cannot read.
        others: the names of its other files.
        listed: False if the folder could not be listed.
        has_copies: whether it was found to hold a cache, or the product's own output.
        alias_of: if it is a second way to a folder of this walk, that one's `names`.
    """

    path: str
    names: tuple[str, ...]
    real: str
    images: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    listed: bool = True
    has_copies: bool = False
    alias_of: tuple[str, ...] | None = None


class Walker:
    """Lists folders in time linear in their number, however they link to one another."""

    def __init__(self) -> None:
        self.passed_over = PassedOver()
        self._counted: set[str] = set()
        self._installed = {family: family.is_installed() for family in formats.FORMATS}

    def walk(self, top: str | Path) -> list[Folder]:
        """`top` and each folder under it, once, depth first in the order of names."""
        return sorted(self.visit(top), key=lambda folder: folder.names)

    def visit(self, top: str | Path) -> Iterator[Folder]:
        """Yield the folders of `walk`, unsorted. Links come last, so a folder keeps its name."""
        start = Folder(os.fspath(top), (), os.path.realpath(top))
        # Each with the real folders that led to it, and whether it is under sorted links.
        waiting: deque[tuple[Folder, tuple[str, ...], bool]] = deque([(start, (), False)])
        seen: dict[str, tuple[str, ...]] = {}
        while waiting:
            folder, way, is_sorted = waiting.pop()
            if folder.real in seen:
                yield Folder(folder.path, folder.names, folder.real, alias_of=seen[folder.real])
                continue
            seen[folder.real] = folder.names
            try:
                with os.scandir(folder.path) as scan:
                    entries = {entry.name: entry for entry in scan}
            except OSError:
                yield Folder(folder.path, folder.names, folder.real, listed=False)
                continue
            is_sorted = is_sorted or (bool(folder.names) and SORTED_LINKS in entries)
            found, inner = self._sort_entries(folder, entries, is_sorted)
            yield found
            for entry in inner:
                names = (*folder.names, entry.name)
                if not entry.is_symlink():
                    real = os.path.join(folder.real, entry.name)
                    waiting.append((Folder(entry.path, names, real), way, is_sorted))
                    continue
                real, longer_way = os.path.realpath(entry.path), (*way, folder.real)
                if not any(_is_within(passed, real) for passed in longer_way):  # no way back up
                    waiting.appendleft((Folder(entry.path, names, real), longer_way, is_sorted))

    def _sort_entries(
        self, folder: Folder, entries: dict[str, os.DirEntry[str]], is_sorted: bool
    ) -> tuple[Folder, list[os.DirEntry[str]]]:
        """The folder with its images, and the folders inside it that are to be walked."""
        passed_over = PassedOver() if folder.real in self._counted else self.passed_over
        self._counted.add(folder.real)
        name = os.path.basename(folder.real)
        is_cache = any(mark in entries for mark in CACHE_MARKS)
        if folder.names and (is_cache or (name in IMMICH_CACHES and ".immich" in entries)):
            passed_over.folders.append(name)
            return replace(folder, has_copies=True), []
        if LIBRARY.fullmatch(name):
            passed_over.folders.append(f"the previews in {name}")
            entries = {key: entry for key, entry in entries.items() if key.lower() in ORIGINALS}

        images, others, inner, own_before = [], [], [], passed_over.own_output.total()
        for name in sorted(entries):
            entry, lower = entries[name], name.lower()
            if name[0] == "." or lower in SYSTEM_NAMES:
                continue
            if is_sorted and entry.is_symlink():
                passed_over.own_output["link(s) made by --sort-into"] += 1
            elif _is_folder(entry):
                if COPY_FOLDERS.fullmatch(name):
                    passed_over.folders.append(name)
                else:
                    inner.append(entry)
            elif not self._is_image(entry, suffix := _suffix(lower)):
                passed_over.suffixes[suffix] += 1
                others.append(name)
            elif suffix == ".png" and _is_activation_map(entry):
                passed_over.own_output["map(s) drawn by cam"] += 1
            else:
                images.append(name)
        has_copies = passed_over.own_output.total() > own_before
        found = replace(folder, images=tuple(images), others=tuple(others), has_copies=has_copies)
        return found, inner

    def _is_image(self, entry: os.DirEntry[str], suffix: str) -> bool:
        family = formats.FORMAT_OF_SUFFIX.get(suffix)
        if family is formats.BUILT_IN or family is formats.HEIC:
            return True
        if suffix and not (family and self._installed[family]):
            return False
        # Other programs use the suffixes of RAW files too, and a name with no suffix says nothing.
        try:
            if not entry.is_file():
                entry.stat()  # raises for a link that leads nowhere, such as to an unmounted disk
                return False
            with open(entry, "rb", buffering=0) as file:
                return formats.format_of(file.read(formats.SIGNATURE_BYTES)) is not None
        except OSError:
            return True


def iter_images(folder: Path) -> Iterator[Path]:
    """Every image under `folder`, depth first, in the order of names.

    A folder that cannot be listed and a link that leads nowhere are yielded like images,
    so that the caller reports them along with the other files that it cannot read.
    """
    found = [
        (*inner.names, *name)
        for inner in Walker().visit(folder)
        for name in ([(image,) for image in inner.images] if inner.listed else [()])
    ]
    return (folder.joinpath(*names) for names in sorted(found))


def subfolders(folder: Path) -> list[Path]:
    """The folders in `folder`, sorted, without hidden ones, bins, snapshots and previews."""
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if _is_folder(entry))
    return [
        folder / name
        for name in names
        if name[0] != "." and name.lower() not in SYSTEM_NAMES and not COPY_FOLDERS.fullmatch(name)
    ]


def is_image_name(name: str) -> bool:
    """Whether `name` ends in the suffix of an image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def map_name(stem: str, content: bytes) -> str:
    """The file name of an activation map, by which a walk knows it for the product's own.

    Args:
        stem: of the image that it is drawn over.
        content: the PNG file.
    """
    return f"{os.fsencode(stem)[:120].decode(errors='ignore')}-cam-{_mark(content)}.png"


def _mark(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _is_activation_map(entry: os.DirEntry[str]) -> bool:
    """Whether `map_name` named `entry`. A user's trail-cam-20240131.png has the wrong hash."""
    match = MAP_NAME.search(entry.name)
    try:
        return bool(match and entry.is_file() and _mark(Path(entry).read_bytes()) == match[1])
    except OSError:
        return False


def _suffix(name: str) -> str:
    """The suffix of `name`. Names such as "scan 1.5.2024" and "a.jpg?w=300" have none."""
    _, dot, ending = name.rpartition(".")
    suffix = dot + ending
    if suffix in formats.FORMAT_OF_SUFFIX:
        return suffix
    return suffix if dot and re.fullmatch(r"\d?[a-z][\w~]*", ending, re.ASCII) else ""


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))
