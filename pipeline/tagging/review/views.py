"""What the page shows, as plain data: the grids, one image's scores, and the review's state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from pipeline.datasets.split import UNDECIDED
from pipeline.heads.names import Vocabulary
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.tagging.review.groups import Group
from pipeline.tagging.review.labelling import Review
from pipeline.tagging.review.labels import CLASSES
from pipeline.tagging.review.library import CHUNK_ROWS, Library
from pipeline.tagging.search import is_blank, matches, text_query

PAGE_SIZE, SCORES_SHOWN, NAMES_SUGGESTED = 24, 6, 12


@dataclass(frozen=True)
class View:
    """One grid.

    Attributes:
        kind: the images of any label ("next") or of one ("class"), a spot check, the likely wrong
            labels, or a search by phrase ("text") or by image ("like").
        name: for "class", the label; for "text", the phrase.
        order: for "class", which of its images.
        like: for "like", the image.
        seen: the images of earlier pages, which are left out.
        column: that of the classes, or a tag.
    """

    kind: Literal["next", "class", "check", "wrong", "text", "like"] = "next"
    name: str = ""
    order: Literal["doubtful", "surest", "labelled"] = "doubtful"
    like: int = 0
    seen: list[int] = field(default_factory=list)
    column: str = CLASSES


def page(review: Review, view: View) -> Info:
    """The `cards` of the next page of `view`, and how many images are `left` in it.

    `is_waiting` means that the model must first catch up. The guesses are for these `names`.
    """
    names, group, library = review.now.record.all_names, review.group(view.column), review.library
    is_waiting = group.model is None and len(group.names) > 1
    unseen = ~library.unreadable
    unseen[list(map(library.checked, view.seen))] = False
    guesses: dict[int, str] = {}
    if view.kind == "check":
        drawn = review.spot_check(view.column, PAGE_SIZE)
        guesses, is_waiting = drawn or {}, drawn is None
        shown = found = np.array(list(guesses), int)
    elif view.kind == "wrong":
        shown = (found := group.likely_wrong[unseen[group.likely_wrong]])[:PAGE_SIZE]
        if group.model:
            guesses = {n: group.names[group.model.check.suggestions[n]] for n in shown.tolist()}
    elif view.kind in ("text", "like"):
        shown = _nearest(library, view, found := np.flatnonzero(library.ready & unseen))
    elif view.kind == "class" and view.name not in group.names:
        raise UserError(f"There is no class {view.name!r}. It may have been renamed or deleted.")
    elif view.kind == "class" and view.order == "labelled":
        is_listed = unseen & (group.given == group.names.index(view.name))
        shown = (found := group.latest[is_listed[group.latest]])[:PAGE_SIZE]
    else:
        in_view = group.guesses == group.names.index(view.name) if view.kind == "class" else True
        found = np.flatnonzero(group.is_open & unseen & in_view & (not is_waiting))
        shown = (group.surest if view.order == "surest" else group.doubtful)(found, PAGE_SIZE)
    listed = cards(review, shown.tolist(), group)
    for card in listed:
        if card["id"] in guesses:
            card |= {"guess": guesses[card["id"]], "confidence": None, "by_burst": False}
    return {"cards": listed, "left": len(found), "is_waiting": is_waiting, "names": names}


def _nearest(library: Library, view: View, candidates: np.ndarray) -> np.ndarray:
    """A page of the best matches. As in `search`, identical copies are listed once."""
    files, hashes, like = library.files, library.hashes, library.checked(view.like)
    if view.kind == "text":
        query, wants_blanks = text_query(library.siglip.text, view.name), False
    elif library.ready[like]:
        query, wants_blanks = library.take(np.array([like])), is_blank(files[like], hashes[like])
    else:
        raise UserError("This image has no features yet.")
    cosines = torch.empty(len(library), len(query))  # a list of parts would fragment the heap
    for part, x in library.chunks(candidates):
        cosines[part] = x @ query.T
    shown, listed = [], set(hashes[view.seen])
    for n, _ in matches(candidates, cosines[candidates], files, hashes, wants_blanks):
        shown += [] if hashes[n] in listed else [n]
        listed.add(hashes[n])
        if len(shown) == PAGE_SIZE:
            break
    return np.array(shown, int)


def cards(review: Review, numbers: Sequence[int], group: Group) -> list[Info]:
    """Each of the images `numbers`, with its labels by column, and its guess in `group`."""
    library, groups = review.library, review.now.groups
    return [
        {
            "id": n,
            "image": library.hashes[n].decode(),
            "path": printable(library.files[n]),
            "labels": {c: g.names[g.given[n]] for c, g in groups.items() if g.given[n] >= 0},
            "guess": None if group.guesses[n] == UNDECIDED else group.names[group.guesses[n]],
            "confidence": float(group.confidence[n]),
            "by_burst": bool(group.by_burst[n]),
            "burst": int((group.bursts == group.bursts[n]).sum()),
            "is_unreadable": n in library.errors,
        }
        for n in map(library.checked, numbers)
    ]


def scores(review: Review, id: int) -> Info:
    """The probabilities of the best `classes` of the image `id`, and of all `tags`."""
    model, group, n = review.now.model, review.group(), review.library.checked(id)
    chances = group.model.probabilities(n) if group.model and group.model.guesses[n] >= 0 else []
    tags = zip(model.tags, model.tag_scores[n].tolist(), strict=True) if model else ()
    best = Counter(dict(zip(group.names, chances, strict=False))).most_common(SCORES_SHOWN)
    return {"classes": best, "tags": [pair for pair in tags if pair[1] >= 0]}


def suggest(review: Review) -> Info:
    """The general terms that fit a sample of the library most often, each with its best image."""
    library = review.library
    sample = np.flatnonzero(library.ready & library.in_job & ~library.unreadable)[:CHUNK_ROWS]
    if not len(sample):
        return {}
    vocabulary = Vocabulary(library.siglip.text, ["scene"])
    cosines, best = (library.take(sample) @ vocabulary.entries.T).max(1)
    examples = {int(best[row]): int(sample[row]) for row in cosines.argsort()}
    found = Counter(best.tolist()).most_common(NAMES_SUGGESTED)
    return {"suggestions": [(vocabulary.words[e], n / len(sample), examples[e]) for e, n in found]}


def status(review: Review) -> Info:
    """The counts and spot checks of the classes (the last is none of them) and of the tags."""

    def counts(group: Group) -> list[Info]:
        labelled = np.bincount(group.given[group.latest], minlength=len(group.names)).tolist()
        guessed = np.bincount(group.guesses[group.is_open], minlength=len(group.names)).tolist()
        rows = zip(group.names, labelled, guessed, strict=True)
        return [dict(zip(("name", "labelled", "guessed"), row, strict=True)) for row in rows]

    is_learning, now, library = review.is_learning, review.now, review.library
    (classes, *tags), errors = now.groups.values(), dict(library.errors)
    return {
        "file": printable(str(review.file.path)),
        "revision": review.revision,
        "is_learning": is_learning,
        "held_back": len(now.labels) - len(now.learnt),
        "scored": max(int((group.guesses != UNDECIDED).sum()) for group in (classes, *tags)),
        "classes": counts(classes),
        "tags": [{"name": t.column, "counts": counts(t), "precision": t.precision} for t in tags],
        "renamed": [(name, now.record.current(name)) for name in now.record.renamed],
        "likely_wrong": len(classes.likely_wrong),
        "precision": classes.precision,
        "stage": library.stage,
        "pictures": len(library),
        "checked": library.n_checked,
        "ready": int((library.ready & ~library.unreadable).sum()),
        "seconds_left": library.seconds_left,
        "unreadable": len(errors),
        "examples": [(printable(library.files[n]), errors[n]) for n in list(errors)[:20]],
    }


def printable(text: str) -> str:
    """`text` with escapes for the bytes of a file name that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
