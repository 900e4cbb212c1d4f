"""Finding the images in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp"),
    *(".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"),
)
RAW_SUFFIXES = (".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".pef", ".srw")
# The list that `predict --sort-into` keeps of its links, at the top of its folder.
SORTED_LINKS = ".scene-pipeline-links.json"
# Left by macOS, Windows and Synology; some hold thumbnails that would pass for photographs.
LITTER = {"__macosx", "thumbs.db", "$recycle.bin", "system volume information", "@eadir"}


def iter_images(folder: Path) -> Iterator[Path]:
    """Every image under `folder`, depth first, in the order of names.

    A folder that cannot be listed and a link that leads nowhere are yielded like images,
    so that the caller reports them along with the other files that it cannot read.
    """
    return _walk(folder, frozenset(Path(os.path.realpath(folder)).parents))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _visible_entries(folder) if _is_folder(entry)]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = Path(os.path.realpath(folder))
    if real in above:  # a link back up
        return
    try:
        entries = _visible_entries(folder)
    except OSError:
        yield folder
        return
    for entry in entries:
        if _is_folder(entry):
            yield from _walk(folder / entry.name, above | {real, *real.parents})
        elif is_image_name(entry.name) or _is_lost_folder(entry):
            yield folder / entry.name


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in LITTER]
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _is_lost_folder(entry: os.DirEntry[str]) -> bool:
    """A dangling link with no suffix, such as one to a disk that is not mounted."""
    return entry.is_symlink() and "." not in entry.name and not os.path.exists(entry)  # noqa: PTH110
