"""A source's images and their class names, before any image is opened."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.datasets.split import UNKNOWN
from pipeline.runtime.errors import examples

Entry = tuple[str, str]  # path, class name
UNDIVIDED = "all"  # the only part of a source that has no split of its own
PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# `predict` answers "unknown"; labelling programs export the others.
NO_LABEL = re.compile(r"(_*(unknown|no[ _-]?label|unlabell?ed)_*(/.*)?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    """The images of a dataset, and their classes. The fields with no comment are a `Split`'s."""

    root: Path
    parts: Mapping[str, Sequence[Entry]]  # "train", "val" and "test", or UNDIVIDED
    protocol: str
    official: bool = False
    class_order: Sequence[str] = ()  # where the source numbers its classes; else they go by name
    left_out: Mapping[str, str] = field(default_factory=dict)  # the reason for each unusable path
    notes: Sequence[str] = ()
    picked: Sequence[str] = ()
    tags: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)  # answers by tag and path
    unasked: Mapping[str, Sequence[str]] = field(default_factory=dict)
    bare_classes: Sequence[str] = ()  # those of a review that have no label yet

    @property
    def entries(self) -> list[Entry]:
        """The entries of all parts."""
        return [entry for entries in self.parts.values() for entry in entries]

    def labelled(self, for_tagger: bool = False) -> "Listing":
        """This listing without the images that have no class, and with a note that counts them.

        `for_tagger` keeps the tags, the `bare_classes`, and the images that are UNKNOWN or have a
        yes or a no for a tag.
        """
        if not for_tagger and (self.tags or self.bare_classes):
            left_out = examples([*self.tags, *self.bare_classes])
            note = f"Left out {left_out}, which need frozen-siglip."
            return replace(self, tags={}, bare_classes=(), notes=[*self.notes, note]).labelled()
        tagged = {path for answers in self.tags.values() for path in answers}
        names = set(filter(is_unlabelled, class_names(self.entries)))
        names -= {UNKNOWN} if for_tagger else set()
        dropped = [e for e in self.entries if e[1] in names and e[0] not in tagged]
        if not (gone := set(dropped)):
            return self
        shown = examples([repr(name) if name else "blank" for name in class_names(dropped)])
        kept = {part: [e for e in rows if e not in gone] for part, rows in self.parts.items()}
        parts = {part: entries for part, entries in kept.items() if entries}
        note = f"Left out {len(dropped):,} image(s) with no label ({shown})."
        return replace(self, parts=parts, notes=[*self.notes, note])


def class_names(entries: Sequence[Entry]) -> list[str]:
    """The distinct class names of `entries`, sorted."""
    return sorted({name for _, name in entries})


def class_name(written: str) -> str:
    """`written` in NFC, with single spaces, and with escapes for bytes that are not UTF-8."""
    storable = written.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return " ".join(unicodedata.normalize("NFC", storable).split())


def is_unlabelled(name: str) -> bool:
    """Whether the class `name` says that an image has no label."""
    return NO_LABEL.fullmatch(name) is not None


def without_initial(name: str) -> str:
    """`name` without the letter that SUN397 and Places365 file it under, as in /c/church/indoor."""
    initial, _, rest = name.strip("/").partition("/")
    return rest if len(initial) == 1 and rest.startswith(initial) else name.strip("/")
