"""What counts as a class name, whatever the source."""

import ast
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from pipeline.datasets.readers.listing import Entry
from pipeline.runtime.errors import examples

# `predict` answers "unknown"; labelling programs export the others.
NO_LABEL = re.compile(r"(_*(unknown|no[ _-]?label|unlabell?ed)_*(/.*)?)?", re.IGNORECASE)
COMBINED_SHARE = 0.25  # "forest road" is one class, unless this many labels are made of others


def class_name(written: str) -> str:
    """One spelling for names that look the same, and one that any file format can store."""
    storable = written.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return " ".join(unicodedata.normalize("NFC", storable).split())


def is_unlabelled(name: str) -> bool:
    """Whether the class `name` says that a picture has no label."""
    return NO_LABEL.fullmatch(name) is not None


def labelled_only(parts: Mapping[str, Sequence[Entry]]) -> tuple[dict[str, list[Entry]], list[str]]:
    """`parts` without the pictures that have no label, and a note that counts those, if any."""
    names = sorted({name for entries in parts.values() for _, name in entries})
    dropped = dict.fromkeys(filter(is_unlabelled, names))
    kept = {part: [e for e in entries if e[1] not in dropped] for part, entries in parts.items()}
    count = sum(map(len, parts.values())) - sum(map(len, kept.values()))
    shown = examples([repr(name) if name else "blank" for name in dropped])
    return kept, [f"Left out {count:,} picture(s) with no label ({shown})."] if count else []


def listed_labels(cell: str) -> list[str]:
    """The labels in a cell such as ['a', 'b'] or Label Studio's {"choices": ["a"]}; else `cell`."""
    if not cell.startswith(("[", "{")):
        return [cell]
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return [cell]
    value = value.get("choices") if isinstance(value, dict) else value
    return [str(label) for label in value] if isinstance(value, list) else [cell]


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
    return spaced[0] if spaced and len(spaced) >= COMBINED_SHARE * len(names) else None


def _pieces(name: str, separator: str) -> list[str]:
    """Empty unless there are several."""
    pieces = [piece.strip() for piece in re.split(separator, name.casefold()) if piece.strip()]
    return pieces if len(pieces) > 1 else []
