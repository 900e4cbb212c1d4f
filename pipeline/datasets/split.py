"""A split: labelled images in training, validation and test parts, and its HDF5 file."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np

from pipeline.store.artefacts import creating_hdf5, open_hdf5

HASH_DTYPE = "S32"
UNKNOWN, ABSTAINED, RANDOM_SPLIT = "unknown", "abstained", "random split"
UNDECIDED, NO_CLASS = -1, -2  # labels beside the classes: none given, and "none of these"


@dataclass(frozen=True)
class Samples:
    """Labelled images in a fixed order, held by column so that millions fit in memory."""

    paths: Sequence[str]  # with "/", relative to the split's root unless absolute
    labels: np.ndarray  # int64, positions in the split's classes, or one of the two above
    hashes: np.ndarray  # HASH_DTYPE, image hashes or file hashes (see `store.hashes`)
    # The least hash among each image and its near-duplicates, if those were looked for.
    near_groups: np.ndarray | None = None
    tags: np.ndarray | None = None  # int8 [rows, the split's tags]: 1, 0 or UNDECIDED

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def groups(self) -> np.ndarray:
        """HASH_DTYPE [rows]: equal for the rows that are known to be copies of one image."""
        return self.hashes if self.near_groups is None else self.near_groups

    @property
    def tag_answers(self) -> np.ndarray:
        """`tags`, with no columns if the split has none."""
        return np.empty((len(self), 0), np.int8) if self.tags is None else self.tags

    @property
    def lone_answers(self) -> np.ndarray:
        """The labels of a single class as the answers of a tag: int8 [rows, 1]."""
        return np.where(self.labels == UNDECIDED, UNDECIDED, self.labels == 0).astype("i1")[:, None]

    def take(self, positions: np.ndarray) -> "Samples":
        """The rows at `positions`, in that order."""
        paths = [self.paths[position] for position in positions]
        groups = None if self.near_groups is None else self.near_groups[positions]
        tags = None if self.tags is None else self.tags[positions]
        return Samples(paths, self.labels[positions], self.hashes[positions], groups, tags)


NO_SAMPLES = Samples([], np.empty(0, np.int64), np.empty(0, HASH_DTYPE))


@dataclass(frozen=True)
class Split:
    """A dataset's images, divided into training, validation and test rows."""

    dataset: str  # a benchmark's name, or a short name for a user's data
    number: int  # which of the dataset's splits this is, from 1
    root: Path  # the folder that relative paths start from
    classes: tuple[str, ...]  # the names that the labels stand for
    train: Samples
    val: Samples  # may be empty
    test: Samples  # may be empty
    protocol: str  # how the rows were divided, such as "official partition 3"
    official: bool = False  # a benchmark, divided by its own protocol
    unreadable: Mapping[str, str] = field(default_factory=dict)  # why each path was left out
    notes: Sequence[str] = ()  # sentences on how the dataset was read; they are not stored
    picked: Sequence[str] = ()  # paths that a review chose by their scores: not for calibration
    tags: tuple[str, ...] = ()  # the names of the free-standing tags
    # By path: the classes that a review got after that image was labelled "none of these".
    unasked: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def has_near_groups(self) -> bool:
        """Whether near-duplicates were looked for. If not, only identical files are grouped."""
        return self.train.near_groups is not None

    @property
    def was_undivided(self) -> bool:
        """Whether the test rows were drawn from a user's data that has no parts of its own."""
        return not self.official and self.protocol.startswith(RANDOM_SPLIT)

    @property
    def label_names(self) -> tuple[str, ...]:
        """The name of each label by its index, NO_CLASS and UNDECIDED too."""
        return (*self.classes, UNKNOWN, "")

    @property
    def parts(self) -> dict[str, Samples]:
        """The rows of "train", "val" and "test"."""
        return {"train": self.train, "val": self.val, "test": self.test}

    @property
    def all_rows(self) -> Samples:
        """The training, validation and test rows, in that order."""
        parts = self.parts.values()
        return Samples(
            [path for rows in parts for path in rows.paths],
            np.concatenate([rows.labels for rows in parts]),
            np.concatenate([rows.hashes for rows in parts]),
            np.concatenate([rows.groups for rows in parts]) if self.has_near_groups else None,
            np.concatenate([rows.tag_answers.reshape(-1, len(self.tags)) for rows in parts])
            if self.tags
            else None,
        )

    def with_parts(self, parts: Mapping[str, Samples]) -> "Split":
        """This split with the rows `parts["train"]`, `parts["val"]` and `parts["test"]`."""
        return replace(self, train=parts["train"], val=parts["val"], test=parts["test"])

    def with_classes_only(self) -> "Split":
        """This split without its tags, and with only the rows that tell one class from another."""
        least = 1 if len(self.classes) == 1 else 0  # no row of a single class is kept
        if not self.tags and all((rows.labels >= least).all() for rows in self.parts.values()):
            return self
        parts = {
            part: replace(rows.take(np.flatnonzero(rows.labels >= least)), tags=None)
            for part, rows in self.parts.items()
        }
        return replace(self.with_parts(parts), tags=())

    def files(self, rows: Samples) -> list[Path]:
        """Where the images of `rows` lie."""
        return [self.root / path for path in rows.paths]

    def is_picked(self, rows: Samples) -> np.ndarray:
        """bool [rows], true for those in `picked`."""
        picked = set(self.picked)
        return np.array([path in picked for path in rows.paths], bool)

    def fingerprint(self, *parts: str) -> str:
        """A hash of the classes and of the rows of `parts` (by default all), without paths."""
        names = [*self.classes, self.tags] if self.tags else self.classes
        digest = hashlib.sha256(json.dumps(names).encode())
        for name in parts or self.parts:
            rows = self.parts[name]
            columns = rows.hashes, rows.labels.astype("<i8"), rows.tag_answers
            digest.update(name.encode() + b"".join(column.tobytes() for column in columns))
        return digest.hexdigest()[:16]


def names_only(classes: Sequence[str], tags: Sequence[str], rows: Samples = NO_SAMPLES) -> Split:
    """A split of no dataset: these `classes` and `tags`, and perhaps some training `rows`."""
    return Split("", 1, Path(), tuple(classes), rows, NO_SAMPLES, NO_SAMPLES, "", tags=tuple(tags))


def wordings(name: str) -> list[str]:
    """The wordings of a class or tag: "sofa=couch" has two."""
    parts = [part.strip() for part in name.split("=")]
    return parts if all(parts) else [name]


def short_names(names: Sequence[str]) -> tuple[str, ...]:
    """The first wording of each of `names`, unless two would then be the same."""
    firsts = tuple(wordings(name)[0] for name in names)
    return firsts if len(set(firsts)) == len(firsts) else tuple(names)


def save_split(path: Path, split: Split) -> None:
    """Write `split` to the HDF5 file `path`."""
    fields = "dataset", "number", "classes", "protocol", "official"
    info = {name: getattr(split, name) for name in fields} | {"unreadable": dict(split.unreadable)}
    info |= {name: each for name in ("picked", "tags", "unasked") if (each := getattr(split, name))}
    with creating_hdf5(path, "split", info) as file:
        for part, rows in split.parts.items():
            # Bytes, as a file's name need not be UTF-8.
            names = np.array([os.fsencode(name) for name in rows.paths], dtype=object)
            file.create_dataset(f"{part}/path", data=names, dtype=h5py.string_dtype("ascii"))
            file[f"{part}/label"], file[f"{part}/hash"] = rows.labels, rows.hashes
            if rows.near_groups is not None:
                file[f"{part}/group"] = rows.near_groups
            if rows.tags is not None:
                file[f"{part}/tags"] = rows.tags


def read_split(path: Path, root: Path) -> Split:
    """The split stored in `path`, for images that now lie under `root`."""
    with open_hdf5(path, "split") as (file, info):
        parts = {
            part: Samples(
                list(map(os.fsdecode, rows["path"][:])),
                rows["label"][:],
                rows["hash"][:],
                rows["group"][:] if "group" in rows else None,
                rows["tags"][:] if "tags" in rows else None,
            )
            for part, rows in file.items()
        }
    info.update(parts, classes=tuple(info["classes"]), tags=tuple(info.get("tags", ())))
    return Split(root=root, **info)


def read_classes(path: Path) -> tuple[str, ...]:
    """The class names of the split stored in `path`."""
    with open_hdf5(path, "split") as (_, info):
        return tuple(info["classes"])
