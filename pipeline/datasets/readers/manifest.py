"""A user's table of paths with their classes and tags, and a review's record of it."""

import ast
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline.datasets.readers.listing import (
    PART_NAMES,
    UNDIVIDED,
    Entry,
    Listing,
    class_name,
    class_names,
    is_unlabelled,
)
from pipeline.datasets.readers.paths import locate
from pipeline.datasets.readers.tables import ANSWERS, ImageTable, Row, read_table
from pipeline.datasets.split import ABSTAINED, UNKNOWN
from pipeline.datasets.spreadsheets import cell_text
from pipeline.runtime.errors import UserError, examples
from pipeline.store.artefacts import DamagedFile, Info, read_json

REQUIRED = ("path", "label")
COMBINED_SHARE = 0.25  # "forest road" is one class, unless this many labels are made of others


def list_manifest(file: Path) -> Listing:
    """The rows of the table in `file` that hold a label. It may be one that `predict` wrote."""
    table, label_in = read_table(file, REQUIRED), cache(label_in_cell)
    listed = [(n, row) for n, row in table.rows if not (table.is_predictions and row["error"])]
    tags, has_classes = tag_answers(file, table, listed)
    tagged = {number for answers in tags.values() for number in answers}
    rows: dict[int, tuple[str, str, str]] = {}  # by line: part, path as written, label
    first_lines: dict[str, int] = {}
    for number, row in listed:
        label = label_in(row["label"]) if has_classes else ""
        if label.casefold() == UNKNOWN:
            label = UNKNOWN if not table.is_predictions or _is_sure(row) else ""
        part = PART_NAMES.get(row["split"].lower(), "") if "split" in row else UNDIVIDED
        if not is_unlabelled(label):
            first_lines.setdefault(label, number)
        elif number not in tagged and not part:
            label = ""
        if label in first_lines or number in tagged:
            if not row["path"]:
                raise UserError(f"{file}, line {number}: no path. Fill it in, or remove the row.")
            if not part:
                raise UserError(
                    f"{file}, line {number}: the split is {row['split']!r}. "
                    "Write train, val or test."
                )
        if row["path"]:
            rows[number] = part, row["path"], label
    if rows and not (first_lines or tags or record_path(file).exists()):
        raise UserError(
            f"All {len(rows):,} row(s) of {file} have no label, or 'unknown'. Fill some in."
        )
    check_labels(file, first_lines)

    paths, notes = locate(file, table, [written for _, written, _ in rows.values()])
    parts: dict[str, list[Entry]] = {}
    for (part, _, label), path in zip(rows.values(), paths, strict=True):
        parts.setdefault(part, []).append((path, label))
    if table.renamed:
        taken = " and ".join(f"{column!r} as the {role}" for role, column in table.renamed.items())
        notes.insert(0, f"Of the columns of {file.name}, took {taken}.")
    path_of = dict(zip(rows, paths, strict=True))
    answers = {tag: {path_of[n]: yes for n, yes in each.items()} for tag, each in tags.items()}
    notes += table.slips
    if tags:
        notes.append(f"{file.name} has {len(tags)} free-standing tag(s): {examples(list(tags))}.")
    protocol = f"as given by the split column of {file.name}"
    listing = Listing(file.parent, parts, protocol, notes=notes, tags=answers).labelled(True)
    return _with_review(listing, file) if record_path(file).exists() else listing


def _with_review(listing: Listing, table: Path) -> Listing:
    """The `listing` of `table`, with what the record of its review adds to the model."""
    record, key, notes = _read_record(table), picture_keys(table), list(listing.notes)
    used = [name for name in class_names(listing.entries) if not is_unlabelled(name)]
    taken = {name.casefold() for name in (*used, *listing.tags)}
    classes = [name for name in record["classes"] if name.casefold() not in taken]
    tags = [name for name in record["tags"] if name.casefold() not in taken]
    if classes or tags:
        notes.append(f"The review of {table.name} has no label yet for {examples(classes + tags)}.")
    unasked, picked = {}, []
    for path, name in listing.entries:
        image = key(str(table.parent / path))
        count = record["asked"].get(image) if name == UNKNOWN else None
        if count is not None and (newer := {*used, *classes}.difference(record["classes"][:count])):
            unasked[path] = sorted(newer)
        if not record["at_random"].get(image, True):
            picked.append(path)
    if picked:
        notes.append(
            f"A review chose {len(picked):,} image(s) of {table.name} by their scores, not at "
            "random. They are not used for calibration, and an accuracy that includes them does "
            "not hold for the library: a spot check measures that."
        )
    listing = replace(listing, tags={tag: {} for tag in tags} | dict(listing.tags), notes=notes)
    return replace(listing, picked=picked, unasked=unasked, bare_classes=classes)


def _is_sure(row: Mapping[str, str]) -> bool:
    """Whether "unknown" or a missing tag in a `row` of predictions is a no, and no abstention."""
    return row.get("source", ABSTAINED) != ABSTAINED


def tag_answers(
    file: Path, table: ImageTable, rows: Sequence[Row]
) -> tuple[dict[str, dict[int, bool]], bool]:
    """Each tag's answers by line, and whether the label column holds classes."""
    tags = {
        label_in_cell(table.written[column]): {
            n: ANSWERS[row[column]] for n, row in rows if row[column]
        }
        for column in table.binary
        if not is_unlabelled(column)
    }
    if "label" not in table.written:
        decided = [cells for _, row in rows if any(cells := [row[c] for c in table.binary])]
        ones = {sum(ANSWERS.get(cell, 2) for cell in cells) for cells in decided}
        # Roboflow's tables have a column "Unlabeled", and may then have rows of zeros.
        is_one_hot = len(tags) > 1 and ones <= ({1} if len(tags) == len(table.binary) else {0, 1})
        return ({}, True) if is_one_hot else (tags, False)
    column, label_in = "tags" if "tags" in table.written else "label", cache(label_in_cell)
    distinct = {label_in(row[column]) for _, row in rows}
    separator = r"\|" if column == "tags" or any("|" in cell for cell in distinct) else ""
    is_plural = table.written[column].casefold() in ("tags", "labels") and not table.is_predictions
    text = "".join(distinct)
    if is_plural and "|" not in text and (several := first_with_several(sorted(distinct))):
        separator = "[,;]" if re.search("[,;]", text) else " " if " " in several else ""
    if not separator:
        return tags, True
    # A list is complete, so it is a no for every other tag. A blank cell is undecided.
    lists = {
        n: {name.strip() for name in re.split(separator, label_in(row[column]))}
        for n, row in rows
        if (row["path"] and table.is_predictions)
        or label_in(row[column]).casefold() == UNKNOWN
        or not is_unlabelled(label_in(row[column]))
    }
    scored = (name[6:] for c, name in table.written.items() if c.startswith("score:"))
    lines = dict.fromkeys(scored, 1) | {name: n for n in reversed(lists) for name in lists[n]}
    _check_spellings(file, lines)
    unsure = {n for n, row in rows if table.is_predictions and not _is_sure(row)}
    for tag in sorted(name for name in lines if not is_unlabelled(name)):
        tags[tag] = {
            n: tag in names for n, names in lists.items() if tag in names or n not in unsure
        }
    return tags, column == "tags"


def label_in_cell(cell: str) -> str:
    """The class name in the label `cell` of a table.

    The labels in ['a', 'b'] or in Label Studio's {"choices": ["a", "b"]} are joined by |.
    """
    text = cell_text(cell)
    if text.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
            value = value.get("choices") if isinstance(value, dict) else value
            text = "|".join(map(str, value)) if isinstance(value, list) else text
    return class_name(text.replace("\\", "/"))


def check_labels(file: Path, first_lines: Mapping[str, int]) -> None:
    """Refuse unclear labels of the table `file`. `first_lines` has the line of each label."""
    if several := first_with_several(first_lines):
        raise UserError(
            f"{file}, line {first_lines[several]}: {several!r} looks like several labels. Join "
            "tags with |, or join the words with _ in a column named label to make one class."
        )
    _check_spellings(file, first_lines)


def _check_spellings(file: Path, first_lines: Mapping[str, int]) -> None:
    spellings: dict[str, str] = {}
    for label, number in first_lines.items():
        if (first := spellings.setdefault(label.casefold(), label)) != label:
            raise UserError(
                f"{file}, line {number}: the label {label!r} is {first!r} above. Use one spelling."
            )


def first_with_several(names: Collection[str]) -> str | None:
    """The first of the distinct `names` that is really several labels, such as beach|forest.

    A comma or a space may also be part of one name, so the other names decide.
    """
    known = {name.casefold() for name in names}
    orders: dict[frozenset[str], list[str]] = {}
    spaced = []
    for name in names:
        listed, joined, words = (_pieces(name, marks) for marks in ("[,;]", "[+&/]", " "))
        reordered = listed and orders.setdefault(frozenset(listed), listed) != listed
        if "|" in name or reordered or known & set(listed) or (joined and known >= set(joined)):
            return name
        if words and known >= set(words):
            spaced.append(name)
    if spaced and len(spaced) >= COMBINED_SHARE * len(names):
        return spaced[0]
    # Tags that never stand alone still recur, in lists of different lengths.
    lists = {name: words for name in names if (words := _pieces(name, "[,; ]"))}
    counts = Counter(word for words in lists.values() for word in set(words))
    recur = sum(count == 1 for count in counts.values()) < COMBINED_SHARE * len(counts)
    return next(iter(lists)) if recur and len(set(map(len, lists.values()))) > 1 else None


def _pieces(name: str, separator: str) -> list[str]:
    """`name` in lower case, split at `separator`; empty unless that gives several pieces."""
    pieces = [piece.strip() for piece in re.split(separator, name.casefold()) if piece.strip()]
    return pieces if len(pieces) > 1 else []


def record_path(table: Path) -> Path:
    """The path of the hidden record that `pipeline review` keeps beside `table`."""
    return table.with_name(f".{table.name}.review.json")


def picture_keys(table: Path) -> Callable[[str], str]:
    """A function from an image's path to its key in the record of `table`.

    The key is the same however its folder is spelt, and after a move together with the table.
    """
    here = os.path.realpath(table.parent)
    way_to = cache(lambda folder: os.path.relpath(os.path.realpath(folder), here))

    def key(file: str) -> str:
        folder, name = os.path.split(file)
        return os.path.join(way_to(folder), name)

    return key


def _read_record(table: Path) -> Info:
    kinds = {"classes": list, "tags": list, "asked": dict, "at_random": dict}
    try:
        record = read_json(record_path(table), "review")["record"]
        return {name: kind(record.get(name, ())) for name, kind in kinds.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise DamagedFile(record_path(table), "review") from None
