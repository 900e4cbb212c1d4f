"""What a split holds, and what about it flatters or limits an accuracy."""

from collections.abc import Iterator

import numpy as np

from pipeline.datasets.duplicates import MAX_SEARCHED, duplicate_groups, shared_with_test
from pipeline.datasets.split import Split
from pipeline.runtime.console import log
from pipeline.runtime.errors import examples

SHOWN_UNREADABLE = 10


def describe_split(split: Split) -> None:
    """Log the sizes, classes and copies of `split`, and its `caveats`."""
    sizes = ", ".join(f"{len(rows)} {part}" for part, rows in split.parts.items() if len(rows))
    log(f"{split.dataset}: {len(split.classes)} classes; {sizes} ({split.protocol}).")
    totals = np.bincount(split.all_rows.labels % len(split.label_names))
    counted = zip(split.label_names, totals, strict=False)
    listed = [f"{name} ({n})" for name, n in counted if name and n]
    # A user's classes are all shown, as any of them may be a folder that was not meant as one.
    if listed:
        log(f"Classes: {examples(listed) if split.official else ', '.join(listed)}.")
    for line in (*split.notes, *caveats(split, with_paths=True)):
        log(line)
    for path, reason in list(split.unreadable.items())[:SHOWN_UNREADABLE]:
        log(f"  {path}: {reason}")


def caveats(split: Split, with_paths: bool = False) -> Iterator[str]:
    """Sentences that belong beside any accuracy on `split`. `with_paths` names example files."""

    def such_as(paths: list[str]) -> str:
        return f", such as {' = '.join(paths[:2])}" if with_paths else ""

    if len(untested := np.setdiff1d(np.arange(len(split.classes)), split.test.labels)):
        names = ", ".join(split.classes[n] for n in untested) if split.test else "any class"
        yield f"No test image for {names}, so the reported accuracy says nothing about them."
    groups = duplicate_groups(split)
    if groups and with_paths:
        yield (
            f"{sum(map(len, groups))} images form {len(groups)} group(s) of identical files or "
            f"near-duplicates{such_as([path for _, path, _ in groups[0]])}."
        )
    if conflicts := [group for group in groups if len({label for *_, label in group}) > 1]:
        by_label = {label: f"{path} ({label})" for _, path, label in conflicts[0]}
        yield f"{len(conflicts)} image(s) have more than one label{such_as([*by_label.values()])}."
    identical = shared_with_test(split, identical_only=True)
    near = sorted(set(shared_with_test(split)) - set(identical))
    for pairs, relation in ((identical, "identical to"), (near, "near-duplicates of")):
        if pairs:
            copies = f"{len(pairs)} test image(s) are {relation} a training image"
            yield f"{copies}{such_as([*pairs[0]])}. That flatters the accuracy."
    if shared := np.isin(split.val.groups, split.train.groups).sum():
        yield f"{shared} validation image(s) have a copy among the training images."
    if not split.has_near_groups:
        can_search = sum(map(len, split.parts.values())) <= MAX_SEARCHED
        way_out = "; --force splits anew" if can_search else ""
        yield f"This run's split was made without looking for near-duplicates{way_out}."
    if split.unreadable:
        yield f"Left out {len(split.unreadable)} file(s) or folder(s); see `evaluate --json`."
