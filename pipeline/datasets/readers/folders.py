"""A user's folder of class folders, which may lie under train/, val/ and test/."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pipeline.datasets.readers.labels import class_name, is_unlabelled, labelled_only
from pipeline.datasets.readers.listing import PART_NAMES, UNDIVIDED, Entry, Listing, without_initial
from pipeline.images.walk import Folder, Walker, subfolders
from pipeline.runtime.errors import UserError

PART_WORD = re.compile(rf"(?<![a-z])({'|'.join(PART_NAMES)})(?![a-z])")
# How cameras and import tools name folders: 2023, 2023-05-01 Rome, 20230501, DCIM, 100APPLE.
DATED = re.compile(r"(19|20)\d\d(\d{4})?([ _.-].*)?|DCIM|\d{3}[A-Z_][A-Z\d_]{4}")


def list_folder(root: Path) -> Listing:
    """The images under `root`, each in the class that its folders name."""
    part_of, walker = part_folders(root), Walker()
    parts: dict[str, list[Entry]] = {part: [] for part in part_of.values() or [UNDIVIDED]}
    left_out: dict[str, str] = {}
    # Each part has a walk of its own, as val/ may well be a link to test/.
    for top, part in part_of.items() or [("", UNDIVIDED)]:
        folders = walker.walk(root / top)
        prefix = f"{top}/" if top else ""
        left_out |= _unusable(folders, prefix, has_all_classes=part in ("train", UNDIVIDED))
        for folder in folders[1:]:
            inside = "/".join(folder.names)
            name = class_name(inside)
            parts[part] += [(f"{prefix}{inside}/{image}", name) for image in folder.images]
    for folder in walker.walk(root) if part_of else []:
        if not folder.names or folder.names[0] not in part_of:
            paths = ["/".join((*folder.names, image)) for image in folder.images]
            left_out |= dict.fromkeys(paths, f"not under {' or '.join(part_of)}")
    for entries in parts.values():
        entries.sort(key=lambda entry: entry[0].split("/"))

    parts, notes = labelled_only(parts)
    _refuse_parts_as_classes(root, _classes(*parts.values()))
    parts = _without_initials(parts)
    _refuse_subfolders_as_classes(root, _classes(*parts.values()))
    for entries in parts.values():
        _refuse_two_spellings(root, _classes(entries))
    protocol = "as given by the folders " + ", ".join(f"{name}/" for name in part_of)
    notes = [*walker.passed_over.notes(), *notes]
    return Listing(root, parts, protocol, left_out=left_out, notes=notes)


def part_folders(root: Path) -> dict[str, str]:
    """The part that each folder in `root` holds, by its name; empty if they are classes."""
    folders = subfolders(root)
    part_of = {f.name: PART_NAMES[f.name.lower()] for f in folders if f.name.lower() in PART_NAMES}
    # Beside bus/ and car/, a train/ with no folders inside is a class.
    if not any(subfolders(root / name) for name in part_of):
        return {}
    if "train" not in part_of.values():
        raise UserError(
            f"{root} has {next(iter(part_of))}/ but no train/. Put the training classes in train/."
        )
    for folder in Walker().visit(root) if len(part_of) == 1 else []:
        top = folder.names[0] if folder.names else ""
        if folder.images and top not in part_of and not is_unlabelled(top):
            raise UserError(
                f"{root} has {top}/ beside {next(iter(part_of))}/, so it is unclear which "
                "folders are classes. Name the test folder test/, or list the images in a CSV."
            )
    return part_of


def unwrap(folder: Path) -> Path:
    """Step from `folder` into the single folder that most archives put around their contents."""
    while len(inner := subfolders(folder)) == 1:
        has_lists = any(file.stem.lower().startswith("train") for file in folder.glob("*.txt"))
        is_part = inner[0].name.lower() in PART_NAMES
        if has_lists or is_part or inner[0].is_symlink() or not subfolders(inner[0]):
            break
        folder = inner[0]
    return folder


def _unusable(folders: Sequence[Folder], prefix: str, has_all_classes: bool) -> dict[str, str]:
    """The reason for each file or folder of one walk that gives no class an image."""
    top, *inner = folders
    reasons = {}
    for image in top.images:
        is_there = os.path.exists(Path(top.path, image))  # noqa: PTH110 (never raises)
        reasons[prefix + image] = "not inside a class folder" if is_there else "a link to nothing"
    filled = {f.names[0] for f in inner if f.images or f.has_copies}
    for folder in inner:
        path = prefix + "/".join(folder.names)
        if not folder.listed:
            reasons[path] = "a folder that cannot be listed"
        elif folder.alias_of is not None:
            reasons[path] = f"a second way to {prefix}{'/'.join(folder.alias_of)}"
        elif has_all_classes and len(folder.names) == 1 and folder.names[0] not in filled:
            reasons[path] = "no image of a known format"
    return reasons


def _classes(*parts: Sequence[Entry]) -> list[str]:
    return sorted({name for entries in parts for _, name in entries})


def _refuse_parts_as_classes(root: Path, names: Sequence[str]) -> None:
    firsts: dict[str, str] = {}
    for name in names:
        first = firsts.setdefault(PART_WORD.sub("/", name.lower()), name)
        if first.lower() != name.lower():
            raise UserError(
                f"In {root}, {first} and {name} look like parts of a split, not like two classes. "
                "Give a folder that holds train/CLASS and test/CLASS, or list the images in a CSV."
            )


def _refuse_subfolders_as_classes(root: Path, names: Sequence[str]) -> None:
    """church/indoor beside church/outdoor is a class. One inside a class, or a date, may not be."""
    known = set(names)
    has_one_top = len({name.partition("/")[0] for name in names}) == 1
    for name in names:
        steps = name.split("/")
        for depth in range(1, len(steps)):
            outer = "/".join(steps[:depth])
            if outer in known or (DATED.fullmatch(steps[depth]) and not has_one_top):
                raise UserError(
                    f"In {root}, {name} may be a class of its own or more pictures of {outer}. "
                    f"For a class, move it out and name it {'-'.join(steps)}. For more of {outer}, "
                    f"move its pictures up into {outer}/. A CSV of path,label can say either."
                )


def _refuse_two_spellings(root: Path, names: Sequence[str]) -> None:
    firsts: dict[str, str] = {}
    for name in names:
        if (first := firsts.setdefault(name.casefold(), name)) != name:
            raise UserError(
                f"In {root}, the folders {first} and {name} differ only in letter case. "
                "Use one spelling: merge them, or rename one."
            )


def _without_initials(parts: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
    """Only if every class is filed under its initial: else a letter may be a real name."""
    short = {name: without_initial(name) for name in _classes(*parts.values())}
    if any(name == shortened for name, shortened in short.items()):
        return parts
    return {part: [(path, short[name]) for path, name in rows] for part, rows in parts.items()}
