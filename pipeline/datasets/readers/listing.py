"""What a source says about its images, before any of them is opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

Entry = tuple[str, str]  # path, class name
UNDIVIDED = "all"  # the only part of a source that has no split of its own
PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


@dataclass(frozen=True)
class Listing:
    """The images of a dataset, and their classes.

    Args:
        root: the folder that relative paths start from.
        parts: the entries of "train", "val" and "test", or of UNDIVIDED.
        protocol: how the source divides them, in words.
        official: whether that is a benchmark's official split.
        class_order: where the source numbers its classes; else they go by name.
        left_out: the reason for each path that cannot be used.
        notes: whole sentences for the user, such as counts of the files passed over.
        picked: the paths that a review showed by their scores, and not at random.
    """

    root: Path
    parts: Mapping[str, Sequence[Entry]]
    protocol: str
    official: bool = False
    class_order: Sequence[str] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    picked: Sequence[str] = ()


def without_initial(name: str) -> str:
    """SUN397 and Places365 file `church/outdoor` under `/c/`, which is no part of its name."""
    initial, _, rest = name.strip("/").partition("/")
    return rest if len(initial) == 1 and rest.startswith(initial) else name.strip("/")
