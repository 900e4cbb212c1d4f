"""A user's folder of images, labelled by class folders or by tables that lie among them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.readers.listing import (
    PART_NAMES,
    UNDIVIDED,
    Entry,
    Listing,
    class_name,
    class_names,
    is_unlabelled,
    without_initial,
)
from pipeline.datasets.readers.manifest import list_manifest
from pipeline.datasets.readers.paths import locate
from pipeline.datasets.readers.tables import TABLE_SUFFIXES, NoImagesListed, read_table, read_text
from pipeline.images.walk import Folder, Walker, subfolders
from pipeline.runtime.errors import UserError, examples

PART_WORD = re.compile(rf"(?<![a-z])({'|'.join(PART_NAMES)})(?![a-z])")
# How cameras and import tools name folders: 2023, 2023-05-01 Rome, 20230501, DCIM, 100APPLE.
DATED = re.compile(r"(19|20)\d\d(\d{4})?([ _.-].*)?|DCIM|\d{3}[A-Z_][A-Z\d_]{4}")
# By the conventions of the hub and of Roboflow, these tables overrule the folders' names.
OVERRULING = ("metadata.csv", "metadata.jsonl", "_classes.csv")
UNREAD_TABLE = re.compile(r".*(label|class|metadata).*\.(xlsx?|ods|parquet)", re.IGNORECASE)


def list_folder(root: Path) -> Listing:
    """The images under `root`, in the classes that a table there or else their folders name."""
    walker = Walker()
    folders = walker.walk(root)
    images = ["/".join((*folder.names, image)) for folder in folders for image in folder.images]
    tables = _label_tables(folders)
    classes = {f.names for f in folders[1:] if f.images and f.names[-1].lower() not in PART_NAMES}
    if not tables:
        listing = _from_class_folders(root, walker, folders, images)
    elif all(f.name in OVERRULING for f in tables) or (len(tables) == 1 and len(classes) < 2):
        listing = _from_tables(root, tables, images)
        walker.passed_over.suffixes -= Counter(file.suffix.lower() for file in tables)
    else:
        raise UserError(
            f"{examples(list(map(str, tables)))} may label the images otherwise than their folders "
            "do. Give a table as --dataset, or move it away to take the folders for classes."
        )
    return replace(listing, notes=[*walker.passed_over.notes(), *listing.notes])


def unwrap(folder: Path) -> Path:
    """Step from `folder` into the single folder that most archives put around their contents."""
    while len(inner := subfolders(folder)) == 1:
        has_lists = any(folder.glob("[tT]rain*.txt"))
        is_part = inner[0].name.lower() in PART_NAMES
        if has_lists or is_part or inner[0].is_symlink() or not subfolders(inner[0]):
            break
        has_tables = any(name.lower().endswith(TABLE_SUFFIXES) for name in os.listdir(folder))
        if has_tables and _label_tables(Walker().walk(folder)):
            break
        folder = inner[0]
    return folder


def _label_tables(folders: Sequence[Folder]) -> list[Path]:
    """The tables in `folders` that label their images otherwise than the folders' names do."""
    files = [(folder.path, name) for folder in folders for name in folder.others]
    if unread := [Path(*file) for file in files if UNREAD_TABLE.fullmatch(file[1])]:
        raise UserError(f"{unread[0]} may hold labels. Save it as CSV, and move it away.")
    tables = [Path(*file) for file in files if file[1].lower().endswith(TABLE_SUFFIXES)]
    names = {image for folder in folders for image in folder.images}
    return [file for file in tables if _differs_from_folders(file, names)]


def _differs_from_folders(file: Path, images: set[str]) -> bool:
    """Whether the table `file` labels some of the file names `images` otherwise than by folder."""
    try:
        if (table := read_table(file, ["path"])).is_predictions:
            return False
        rows = [row for _, row in table.rows if row["path"]]
        paths = locate(file, table, [row["path"] for row in rows])[0]
    except NoImagesListed:  # it may only lack a header that we know
        return not images.isdisjoint(re.split(r'\s*[,;\t\n"/\\]\s*', read_text(file)))
    places = [os.path.split(os.path.join(file.parent, path)) for path in paths]
    found = [(row, f) for row, (f, name) in zip(rows, places, strict=True) if name in images]

    def agrees(column: str) -> bool:
        pairs = {(row[column], folder) for row, folder in found}
        pairs = {(_plain(label), _plain(f)) for label, f in pairs if not is_unlabelled(label)}
        numbers = {(label, folder) for label, folder in pairs if label != folder}
        is_one_to_one = len(numbers) == len(dict(numbers)) == len({f for _, f in numbers})
        return is_one_to_one and all(label.isdecimal() for label, _ in numbers)

    # If no column is named so, any whose values repeat may be the label.
    candidates = {"label"} & set(table.columns) or {
        column
        for column in set(table.columns) - {"path", "split"}
        if 1 < len({row[column] for row in rows}) <= len(rows) / 2
    }
    return bool(candidates) and not any(map(agrees, candidates))


def _plain(name: str) -> str:
    """The last step of the class or folder `name`, as its letters and digits in lower case."""
    return re.sub(r"[\W_]", "", class_name(os.path.basename(name)).casefold())


def _from_tables(root: Path, tables: Sequence[Path], images: Sequence[str]) -> Listing:
    """The rows of all `tables`. With no split column, a folder such as train/ gives their part."""
    parts: dict[str, list[Entry]] = {}
    notes, picked, bare = [], [], list[str]()
    unasked: dict[str, Sequence[str]] = {}
    tags: dict[str, dict[str, bool]] = {}
    for file in tables:
        listing, inside = list_manifest(file), file.parent.relative_to(root)
        notes += [f"The labels come from {file}.", *listing.notes]
        picked += [(inside / path).as_posix() for path in listing.picked]
        bare += listing.bare_classes
        unasked |= {(inside / path).as_posix(): newer for path, newer in listing.unasked.items()}
        for tag, answers in listing.tags.items():
            tags[tag] = tags.get(tag, {}) | {(inside / p).as_posix(): a for p, a in answers.items()}
        for part, entries in listing.parts.items():
            for path, name in (((inside / path).as_posix(), name) for path, name in entries):
                by_folder = PART_NAMES.get(path.partition("/")[0].lower(), part)
                parts.setdefault(by_folder if part == UNDIVIDED else part, []).append((path, name))
    if "train" in parts:
        parts.pop(UNDIVIDED, None)
    elif UNDIVIDED in parts and len(parts) > 1:  # a random split would drop the test/ or val/
        parts["train"] = parts.pop(UNDIVIDED)
    listing = Listing(root, parts, "as given by its tables and folders", notes=notes, picked=picked)
    listed = {path for path, _ in listing.entries}
    left_out = {path: "no label or part in a table" for path in images if path not in listed}
    return replace(listing, left_out=left_out, tags=tags, unasked=unasked, bare_classes=bare)


def _from_class_folders(
    root: Path, walker: Walker, everything: Sequence[Folder], images: Sequence[str]
) -> Listing:
    part_of = _part_folders(root, images)
    parts: dict[str, list[Entry]] = {part: [] for part in part_of.values() or [UNDIVIDED]}
    left_out: dict[str, str] = {}
    for top, part in part_of.items() or [("", UNDIVIDED)]:
        # Each part has a walk of its own, as val/ may well be a link to test/.
        folders, prefix = (walker.walk(root / top), f"{top}/") if top else (everything, "")
        left_out |= _unusable(folders, prefix, has_all_classes=part in ("train", UNDIVIDED))
        for folder in folders[1:]:
            name = class_name(inside := "/".join(folder.names))
            parts[part] += [(f"{prefix}{inside}/{image}", name) for image in folder.images]
        parts[part].sort(key=lambda entry: entry[0].split("/"))
    outside = [path for path in images if part_of and path.partition("/")[0] not in part_of]
    left_out |= dict.fromkeys(outside, f"not under {' or '.join(part_of)}")
    protocol = "as given by the folders " + ", ".join(f"{name}/" for name in part_of)
    listing = Listing(root, parts, protocol, left_out=left_out).labelled()

    short = {name: without_initial(name) for name in class_names(listing.entries)}
    if all(name != shortened for name, shortened in short.items()):  # else a letter may be a name
        parts = {part: [(p, short[n]) for p, n in rows] for part, rows in listing.parts.items()}
        listing = replace(listing, parts=parts)
    _refuse_unclear_classes(listing)
    return listing


def _part_folders(root: Path, images: Sequence[str]) -> dict[str, str]:
    """The part that each folder in `root` holds, by its name; empty if they are classes."""
    folders = subfolders(root)
    part_of = {f.name: PART_NAMES[f.name.lower()] for f in folders if f.name.lower() in PART_NAMES}
    # Beside bus/ and car/, a train/ with no folders inside is a class.
    if not any(subfolders(root / name) for name in part_of):
        return {}
    first = next(iter(part_of))
    if "train" not in part_of.values():
        raise UserError(f"{root} has {first}/ but no train/. Put the training classes in train/.")
    tops = {path.partition("/")[0] for path in images if "/" in path} - {first}
    if len(part_of) == 1 and (others := sorted(top for top in tops if not is_unlabelled(top))):
        raise UserError(
            f"{root} has {others[0]}/ beside {first}/, so it is unclear which folders are "
            "classes. Name the test folder test/, or list the images in a CSV."
        )
    return part_of


def _unusable(folders: Sequence[Folder], prefix: str, has_all_classes: bool) -> dict[str, str]:
    """The loose files and the empty or unreadable folders of one walk, each with its reason."""
    top, *inner = folders
    reasons = {}
    for image in top.images:
        is_there = os.path.exists(os.path.join(top.path, image))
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


def _refuse_unclear_classes(listing: Listing) -> None:
    """Refuse folders that may be parts of a split, more images of a class, or one class twice."""
    root, names = listing.root, dict.fromkeys(class_names(listing.entries))
    firsts: dict[str, str] = {}
    for name in names:
        first = firsts.setdefault(PART_WORD.sub("/", name.lower()), name)
        if first.lower() != name.lower():
            raise UserError(
                f"In {root}, {first} and {name} look like parts of a split, not like two classes. "
                "Give a folder that holds train/CLASS and test/CLASS, or list the images in a CSV."
            )
    has_one_top = len({name.partition("/")[0] for name in names}) == 1
    for steps in (name.split("/") for name in names):
        for depth in range(1, len(steps)):
            outer = "/".join(steps[:depth])
            if outer in names or (DATED.fullmatch(steps[depth]) and not has_one_top):
                raise UserError(
                    f"In {root}, {'/'.join(steps)} may be a class of its own or more images of "
                    f"{outer}. For a class, move it out and name it {'-'.join(steps)}. For more of "
                    f"{outer}, move its images up into {outer}/. A CSV can say either."
                )
    for entries in listing.parts.values():
        firsts = {}
        for name in class_names(entries):
            if (first := firsts.setdefault(name.casefold(), name)) != name:
                raise UserError(
                    f"In {root}, the folders {first} and {name} differ only in letter case. "
                    "Use one spelling: merge them, or rename one."
                )
