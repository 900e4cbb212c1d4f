"""`pipeline audit`: the wrong labels and the copies in a dataset, worst first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.config.loading import load_recipe
from pipeline.config.schema import Recipe
from pipeline.datasets.assembly import user_split
from pipeline.datasets.duplicates import MAX_SEARCHED
from pipeline.datasets.readers.listing import Listing
from pipeline.datasets.sources import is_local, load_split, training_size
from pipeline.datasets.split import Samples, Split
from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.encoding.extraction import Encoder
from pipeline.encoding.lazy_net import LazyNet
from pipeline.heads.detectors import TagHead
from pipeline.heads.label_errors import (
    FOLDS,
    Findings,
    LabelCheck,
    audit_head,
    check_out_of_fold,
    find_problems,
)
from pipeline.heads.tagger import out_of_fold_tags
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples
from pipeline.tagging.inputs import expand, from_working_directory
from pipeline.tagging.output import OutputPaths, claim
from pipeline.tagging.photo_features import report_unreadable, store_images

COLUMNS = ("path", "problem", "label", "suggestion", "score")
TAG_DOUBT = 0.9  # a tag's label is listed if the other labels make the opposite this probable


def audit(
    dataset: str,
    recipe_name: str,
    root: Path | None = None,
    split_number: int = 1,
    out: Path | None = None,
) -> None:
    """Write the rows `path,problem,label,suggestion,score`. No run is made or changed.

    Args:
        dataset: any form of --dataset. Its training, validation and test rows are all checked.
        recipe_name: a recipe whose nets are all frozen.
        root: a local copy of a benchmark.
        split_number: which of a benchmark's splits, from 1.
        out: a CSV file, in place of stdout.
    """
    recipe = load_recipe(recipe_name, dataset)
    if not recipe.is_frozen:
        raise UserError(
            f"Recipe {recipe_name} fine-tunes a net, which would memorise the wrong labels: "
            "use a frozen recipe, such as frozen-siglip or frozen-fast."
        )
    _check_size(dataset, training_size(dataset) or 0)
    with claim(out, "audit") as output:
        split = _load(dataset, root, split_number, bool(recipe.taggers))
        split = _lone_class_as_tag(split) if len(split.classes) == 1 else split
        rows = split.all_rows
        _check_size(dataset, len(rows))
        for note in split.notes:
            log(note)
        if left_out := [f"{path} ({reason})" for path, reason in split.unreadable.items()]:
            log(f"Left out {len(left_out)} file(s) or folder(s): {examples(left_out)}.")

        files = from_working_directory(split.files(rows))
        check, doubts = _check_labels(recipe, files, rows, split)
        findings = find_problems(rows, check)
        table = list(_table(findings, check, doubts, split, files, output.paths))
        output.write(csv_line(row).encode(errors="replace") for row in (COLUMNS, *table))
    _summarise(Counter(problem for _, problem, *_ in table), check, rows, split.classes)


def _load(dataset: str, root: Path | None, number: int, for_tagger: bool) -> Split:
    """The split of `dataset`. A folder that gives no labels still has its copies listed."""
    try:
        return load_split(dataset, root, number, for_tagger=for_tagger)
    except UserError as error:
        if root or number != 1 or not (is_local(dataset) and Path(dataset).is_dir()):
            raise
        entries = [(file, "") for file in expand([Path(dataset)])]
        log(f"Only copies are listed, as no labels were read. {error}")
        return user_split(Listing(Path.cwd(), {"train": entries}, ""), dataset, 1, None, fewest=0)


def _lone_class_as_tag(split: Split) -> Split:
    """`split` with its single class as one more tag, as it has no other to be compared with."""
    parts = {
        part: replace(rows, tags=np.hstack([rows.tag_answers, rows.lone_answers]))
        for part, rows in split.parts.items()
    }
    return replace(split.with_parts(parts), tags=(*split.tags, *split.classes))


def _check_size(dataset: str, n_images: int) -> None:
    if n_images > MAX_SEARCHED:
        raise UserError(
            f"{dataset} has over {MAX_SEARCHED:,} images, which is the most that audit checks: "
            "list a part of them in a CSV of path,label."
        )


def _check_labels(
    recipe: Recipe, files: Sequence[str], rows: Samples, split: Split
) -> tuple[LabelCheck, np.ndarray]:
    """The check of the classes, and the out-of-fold chance [rows, tags] of the opposite answer."""
    doubts = np.zeros(rows.tag_answers.shape)
    if len(split.classes) < 2 and not split.tags:
        return LabelCheck.unchecked(len(rows)), doubts
    head = audit_head(recipe)
    assert head is not None  # every net is frozen
    float32 = recipe.precision == "float32"
    nets = {name: LazyNet.pretrained(recipe.nets[name], recipe.views.crop) for name in head[1].nets}
    encoders = {name: Encoder.fastest(net, recipe.views, float32) for name, net in nets.items()}
    stored = store_images(encoders, files)
    report_unreadable(stored, files)
    readable = np.flatnonzero(stored.rows >= 0)
    if split.tags:
        name, text = head[1].inputs[0], TextEncoder(recipe.nets[head[1].nets[0]])
        x, tagged = stored.table.take(stored.rows[readable]).unit_vectors(name), rows.take(readable)
        scores = out_of_fold_tags(TagHead.named(name, text, split.tags), x, tagged, FOLDS).numpy()
        doubts[readable] = (tagged.tag_answers >= 0) * np.abs(tagged.tag_answers - scores)
    classed = readable[rows.labels[readable] >= 0]
    if not len(classed):
        return LabelCheck.unchecked(len(rows)), doubts
    table = stored.table.take(stored.rows[classed])
    check = check_out_of_fold(head, table, rows.take(classed), split.classes, recipe)
    return check.placed(classed, len(rows)), doubts


def _table(
    findings: Findings,
    check: LabelCheck,
    doubts: np.ndarray,
    split: Split,
    files: Sequence[str],
    paths: OutputPaths,
) -> Iterator[tuple[str, str, str, str, float]]:
    """The CSV's rows. A conflict scores 1, as one of its labels is wrong, and a mere copy 0."""
    rows, classes = split.all_rows, split.label_names

    def path(row: int) -> str:
        return path_cell(paths.written(files[row]))

    def label(row: int) -> str:
        return classes[rows.labels[row]]

    for group in findings.conflicts:
        # A label that could not be checked may be the right one, so then none is suggested.
        log_odds = check.log_odds[group]
        likeliest = "" if np.isnan(log_odds).any() else label(group[log_odds.argmin()])
        for row in sorted(group, key=lambda row: label(row) == likeliest):
            yield path(row), "conflict", label(row), likeliest, 1
    for row in findings.wrong_labels:
        suggestion = classes[check.suggestions[row]]
        yield path(row), "wrong-label", label(row), suggestion, round(check.probability(row), 6)
    for row, tag in sorted(np.argwhere(doubts >= TAG_DOUBT).tolist(), key=lambda at: -doubts[*at]):
        answers = f"not {split.tags[tag]}", split.tags[tag]
        given = rows.tag_answers[row, tag]
        yield path(row), "wrong-tag", answers[given], answers[1 - given], round(doubts[row, tag], 6)
    for group in findings.copies:
        # One file of a group is not listed, so deleting all that are listed loses no image.
        kept = max(group, key=lambda row: _size(files[row]))
        for row in group:
            if paths.identity(files[row]) != paths.identity(files[kept]):
                yield path(row), "near-duplicate", label(row), path(kept), 0


def _size(file: str) -> int:
    """The bytes of `file` itself: a link counts as small, so that its target is the one kept."""
    try:
        return Path(file).lstat().st_size
    except OSError:
        return -1


def _summarise(
    counts: Counter[str], check: LabelCheck, rows: Samples, classes: Sequence[str]
) -> None:
    problems = ["conflict", "wrong-label", "near-duplicate"]
    problems += [] if rows.tags is None else ["wrong-tag"]
    found = ", ".join(f"{counts[name]} {name}" for name in problems)
    if len(classes) < 2:
        return log(f"Checked {len(rows)} images. Found: {found}.")
    log(f"Checked {check.n_checked} of {len(rows)} labels. Found: {found}.")
    unchecked = np.setdiff1d(rows.labels[rows.labels >= 0], rows.labels[check.suggestions >= 0])
    if names := examples([classes[label] for label in unchecked]):
        log(f"Labels of {names} were not checked: that needs two classes with two images each.")
