"""A user's folder of class folders, which may lie under train/, val/ and test/."""

import re
from collections.abc import Iterable
from pathlib import Path

from pipeline.data.readers.listing import PART_NAMES, UNDIVIDED, Entry, Listing, without_initial
from pipeline.data.readers.lists import class_name
from pipeline.data.readers.walk import is_image_name, iter_images, subfolders
from pipeline.runtime.errors import UserError

PART_WORD = re.compile(rf"(?<![a-z])({'|'.join(PART_NAMES)})(?![a-z])")


def list_folder(root: Path) -> Listing:
    part_of = part_folders(root)
    parts: dict[str, list[Entry]] = {part: [] for part in part_of.values() or [UNDIVIDED]}
    left_out = {}
    for file in iter_images(root):
        path = file.relative_to(root)
        folders = path.parts[:-1]
        part = UNDIVIDED
        if part_of and folders:
            part, folders = part_of.get(folders[0], ""), folders[1:]
        if not is_image_name(path.name):
            left_out[path.as_posix()] = "a folder that cannot be listed"
        elif not part:
            left_out[path.as_posix()] = f"not under {' or '.join(part_of)}"
        elif not folders:
            left_out[path.as_posix()] = "not inside a class folder"
        else:
            parts[part].append((path.as_posix(), class_name("/".join(folders))))
    for part, entries in parts.items():
        aliases = _aliases(root, {path.rpartition("/")[0] for path, _ in entries})
        parts[part] = [entry for entry in entries if entry[0].rpartition("/")[0] not in aliases]
        left_out |= {alias: f"a second way to {first}" for alias, first in aliases.items()}
    for top in [root / name for name, part in part_of.items() if part == "train"] or [root]:
        bare = [folder for folder in subfolders(top) if not any(iter_images(folder))]
        left_out |= {f.relative_to(root).as_posix(): "no image of a known format" for f in bare}
    _refuse_parts_as_classes(root, {name for entries in parts.values() for _, name in entries})
    protocol = "as given by the folders " + ", ".join(f"{name}/" for name in part_of)
    return Listing(root, _without_initials(parts), protocol, left_out=left_out)


def _aliases(root: Path, folders: Iterable[str]) -> dict[str, str]:
    """Links to another class's folder, which would make its images a class again."""
    real_root, real = root.resolve(), {name: (root / name).resolve() for name in folders}
    firsts: dict[Path, str] = {}
    for name in sorted(real, key=lambda n: (real[n] != real_root / n, n.count("/"), n)):
        firsts.setdefault(real[name], name)
    return {name: firsts[real[name]] for name in sorted(real) if firsts[real[name]] != name}


def _refuse_parts_as_classes(root: Path, names: set[str]) -> None:
    firsts: dict[str, str] = {}
    for name in sorted(names):
        first = firsts.setdefault(PART_WORD.sub("/", name.lower()), name)
        if first.lower() != name.lower():
            raise UserError(
                f"In {root}, {first} and {name} look like parts of a split, not like two classes. "
                "Give a folder that holds train/CLASS and test/CLASS, or list the images in a CSV."
            )


def part_folders(root: Path) -> dict[str, str]:
    """The part that each top folder holds, by its name; empty if those folders are classes."""
    folders = subfolders(root)
    part_of = {f.name: PART_NAMES[f.name.lower()] for f in folders if f.name.lower() in PART_NAMES}
    # Beside bus/ and car/, a train/ with no folders inside is a class.
    if not any(subfolders(root / name) for name in part_of):
        return {}
    others = [f for f in folders if f.name not in part_of and any(iter_images(f))]
    if "train" not in part_of.values():
        raise UserError(
            f"{root} has {next(iter(part_of))}/ but no train/. Put the training classes in train/."
        )
    if others and len(part_of) == 1:
        raise UserError(
            f"{root} has {others[0].name}/ beside {next(iter(part_of))}/, so it is unclear which "
            "folders are classes. Name the test folder test/, or list the images in a CSV."
        )
    return part_of


def unwrap(folder: Path) -> Path:
    """Step into the single folder that most archives put around their contents."""
    inner = subfolders(folder)
    if len(inner) != 1 or inner[0].name.lower() in PART_NAMES or not subfolders(inner[0]):
        return folder
    has_lists = any(file.stem.lower().startswith("train") for file in folder.glob("*.txt"))
    return folder if has_lists else unwrap(inner[0])


def _without_initials(parts: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
    """Only if every class is filed under its initial: else a letter may be a real name."""
    short = {name: without_initial(name) for entries in parts.values() for _, name in entries}
    if any(name == shortened for name, shortened in short.items()):
        return parts
    return {part: [(path, short[name]) for path, name in rows] for part, rows in parts.items()}
