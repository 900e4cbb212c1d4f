"""A user's table with the columns path, label and perhaps split."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pipeline.datasets.readers.labels import (
    class_name,
    first_with_several,
    is_unlabelled,
    labelled_only,
    listed_labels,
)
from pipeline.datasets.readers.listing import PART_NAMES, UNDIVIDED, Entry, Listing
from pipeline.datasets.readers.paths import locate
from pipeline.datasets.readers.review_record import picked_paths
from pipeline.datasets.readers.tables import read_table
from pipeline.datasets.spreadsheets import cell_text
from pipeline.runtime.errors import UserError

REQUIRED = ("path", "label")


def list_manifest(file: Path) -> Listing:
    """The labelled rows of the table in `file`, which may be one that `predict` wrote."""
    table, label_in = read_table(file, REQUIRED), cache(label_in_cell)
    rows: list[tuple[str, str, str]] = []  # part, path as written, label
    first_lines: dict[str, int] = {}
    for number, row in table.rows:
        where = f"{file}, line {number}"
        label = "" if table.is_predictions and row["error"] else label_in(row["label"])
        if is_unlabelled(label):
            rows += [("", row["path"], label)] if row["path"] else []
            continue
        if not row["path"]:
            raise UserError(f"{where}: no path. Fill it in, or remove the row.")
        first_lines.setdefault(label, number)
        rows.append((_part(row, where), row["path"], label))
    if rows and not first_lines:
        raise UserError(
            f"All {len(rows):,} row(s) of {file} have no label, or 'unknown'. Fill some in."
        )
    check_labels(file, first_lines)

    paths, notes = locate(file, table, [written for _, written, _ in rows])
    parts: dict[str, list[Entry]] = {}
    for (part, _, label), path in zip(rows, paths, strict=True):
        parts.setdefault(part, []).append((path, label))
    parts, unlabelled = labelled_only(parts)
    parts.pop("", None)
    if table.renamed:
        taken = " and ".join(f"{column!r} as the {role}" for role, column in table.renamed.items())
        notes.insert(0, f"Of the columns of {file.name}, took {taken}.")
    if picked := picked_paths(file, (path for part in parts.values() for path, _ in part)):
        notes.append(
            f"{len(picked):,} picture(s) of {file.name} were shown by a review for their scores, "
            "and not at random. They are not used for calibration, and an accuracy that includes "
            "them does not hold for the library: a spot check measures that."
        )
    protocol = f"as given by the split column of {file.name}"
    return Listing(file.parent, parts, protocol, notes=[*notes, *unlabelled], picked=picked)


def has_split_column(file: Path) -> bool:
    """Whether the table in `file` says which part each row belongs to."""
    return "split" in read_table(file, REQUIRED).columns


def label_in_cell(cell: str) -> str:
    """The class name that the label `cell` of a table stands for."""
    return class_name("|".join(listed_labels(cell_text(cell))).replace("\\", "/"))


def check_labels(file: Path, first_lines: Mapping[str, int]) -> None:
    """Refuse unclear labels of the table `file`. `first_lines` has the line of each label."""
    if several := first_with_several(first_lines):
        raise UserError(
            f"{file}, line {first_lines[several]}: {several!r} looks like several labels, and a "
            "picture can have only one label. Keep one, or join the words with _ to make a class."
        )
    spellings: dict[str, str] = {}
    for label, number in first_lines.items():
        if (first := spellings.setdefault(label.casefold(), label)) != label:
            raise UserError(
                f"{file}, line {number}: the label {label!r} is {first!r} above. Use one spelling."
            )


def _part(row: dict[str, str], where: str) -> str:
    if "split" not in row:
        return UNDIVIDED
    if row["split"].lower() not in PART_NAMES:
        raise UserError(f"{where}: the split is {row['split']!r}. Write train, val or test.")
    return PART_NAMES[row["split"].lower()]
