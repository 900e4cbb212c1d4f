"""What the page shows, as plain data: the grids, one picture's scores, and the review's state."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

import numpy as np

from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.tagging.review.labelling import Review
from pipeline.tagging.review.model import UNDECIDED
from pipeline.tagging.review.tags import Tags
from pipeline.tagging.search import text_query

PAGE_SIZE = 24
SCORES_SHOWN = 6


@dataclass(frozen=True)
class View:
    """One grid.

    Attributes:
        kind: the doubtful pictures of all classes ("next") or the pictures of one ("class"), a spot
            check, the likely wrong labels, or a search by phrase ("text") or by picture ("like").
        name: for "class", the class or "unknown"; for "text", the phrase.
        order: for "class", which of its pictures.
        like: for "like", the picture.
        seen: the pictures of earlier pages, which are left out.
    """

    kind: Literal["next", "class", "check", "wrong", "text", "like"] = "next"
    name: str = ""
    order: Literal["doubtful", "surest", "labelled"] = "doubtful"
    like: int = 0
    seen: list[int] = field(default_factory=list)


def page(review: Review, view: View) -> Info:
    """The `cards` of the next page of `view`, and how many pictures are `left` in it.

    `is_waiting` means that the model must first catch up.
    """
    tags, library = review.tags, review.library
    is_waiting = tags.model is None and bool(tags.record.classes)
    unseen = ~library.unreadable
    unseen[[review.checked_number(n) for n in view.seen]] = False
    guesses: dict[int, str] = {}
    if view.kind == "check":
        drawn = review.spot_check(PAGE_SIZE)
        guesses, is_waiting = drawn or {}, drawn is None
        shown = found = np.array(list(guesses), int)
    elif view.kind == "wrong":
        shown = (found := tags.likely_wrong[unseen[tags.likely_wrong]])[:PAGE_SIZE]
        if tags.model:
            guesses = {n: tags.names[tags.model.check.suggestions[n]] for n in shown.tolist()}
    elif view.kind in ("text", "like"):
        found, is_waiting = np.flatnonzero(library.ready & unseen), False
        if view.kind == "text":
            query = text_query(library.siglip.text, view.name)
        elif library.ready[review.checked_number(view.like)]:
            query = library.vectors[view.like].float()
        else:
            raise UserError("This picture has no features yet.")
        shown = tags.nearest(found, query, PAGE_SIZE)
    elif view.kind == "class" and view.name not in tags.names:
        raise UserError(f"There is no class {view.name!r}. It may have been renamed or deleted.")
    elif view.kind == "class" and view.order == "labelled":
        is_listed = unseen & (tags.given == tags.names.index(view.name))
        found, is_waiting = tags.latest[is_listed[tags.latest]], False
        shown = found[:PAGE_SIZE]
    else:
        in_view = tags.guesses == tags.names.index(view.name) if view.kind == "class" else True
        found = np.flatnonzero(tags.is_open & unseen & in_view & (not is_waiting))
        shown = (tags.surest if view.order == "surest" else tags.doubtful)(found, PAGE_SIZE)
    listed = cards(review, shown.tolist(), tags)
    for card in listed:
        if card["id"] in guesses:
            card |= {"guess": guesses[card["id"]], "confidence": None, "by_burst": False}
    return {"cards": listed, "left": len(found), "is_waiting": is_waiting}


def cards(review: Review, numbers: Sequence[int], tags: Tags | None = None) -> list[Info]:
    """The path, label and guess of each of the pictures `numbers`, by `tags` or else as now."""
    tags = tags or review.tags

    def name(position: int) -> str | None:
        return None if position == UNDECIDED else tags.names[position]

    return [
        {
            "id": n,
            "path": printable(review.library.files[n]),
            "label": name(tags.given[n]),
            "guess": name(tags.guesses[n]),
            "confidence": float(tags.confidence[n]),
            "by_burst": bool(tags.by_burst[n]),
            "burst": int((tags.bursts == tags.bursts[n]).sum()),
        }
        for n in map(review.checked_number, numbers)
    ]


def scores(review: Review, number: int) -> list[tuple[str, float]]:
    """The best classes of the picture `number` with their probabilities, once it has a guess."""
    tags = review.tags
    if tags.model is None or tags.model.guesses[review.checked_number(number)] == UNDECIDED:
        return []
    pairs = zip(tags.names, tags.model.probabilities(number), strict=True)
    return sorted(pairs, key=lambda pair: -pair[1])[:SCORES_SHOWN]


def status(review: Review) -> Info:
    """The counts of each class (the last is none of them), the progress and the spot check."""
    tags, library = review.tags, review.library
    labelled = np.bincount(tags.given[tags.latest], minlength=len(tags.names)).tolist()
    guessed = np.bincount(tags.guesses[tags.is_open], minlength=len(tags.names)).tolist()
    errors = dict(library.errors)
    return {
        "file": printable(str(review.file.path)),
        "revision": review.revision,
        "is_learning": review.model_revision != review.revision,
        "scored": int((tags.guesses != UNDECIDED).sum()),
        "classes": [
            {"name": name, "labelled": n_labelled, "guessed": n_guessed}
            for name, n_labelled, n_guessed in zip(tags.names, labelled, guessed, strict=True)
        ],
        "likely_wrong": len(tags.likely_wrong),
        "precision": tags.precision and asdict(tags.precision),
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
