"""The one type that every source of labelled images becomes."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np

from pipeline.store.artefacts import creating_hdf5, open_hdf5

HASH_DTYPE = "S32"


@dataclass(frozen=True)
class Samples:
    """Labelled images in a fixed order, held by column so that millions fit in memory."""

    paths: Sequence[str]  # with "/", relative to the split's root unless absolute
    labels: np.ndarray  # int64 positions in the split's classes
    hashes: np.ndarray  # HASH_DTYPE: hexadecimal hashes of the files' bytes

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, positions: np.ndarray) -> "Samples":
        paths = [self.paths[position] for position in positions]
        return Samples(paths, self.labels[positions], self.hashes[positions])


@dataclass(frozen=True)
class Split:
    dataset: str  # a benchmark's name, or a short name for a user's data
    number: int  # counts from 1
    root: Path
    classes: tuple[str, ...]
    train: Samples
    val: Samples  # may be empty
    test: Samples
    protocol: str  # how the rows were divided, such as "official partition 3"
    official: bool = False  # a benchmark, divided by its own protocol
    unreadable: Mapping[str, str] = field(default_factory=dict)  # path left out: the reason

    @property
    def parts(self) -> dict[str, Samples]:
        return {"train": self.train, "val": self.val, "test": self.test}

    @property
    def all_rows(self) -> Samples:
        parts = self.parts.values()
        return Samples(
            [path for rows in parts for path in rows.paths],
            np.concatenate([rows.labels for rows in parts]),
            np.concatenate([rows.hashes for rows in parts]),
        )

    def files(self, rows: Samples) -> list[Path]:
        return [self.root / path for path in rows.paths]

    def fingerprint(self, *parts: str) -> str:
        """Identifies the classes and the named parts (by default all), wherever the files lie."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for name in parts or self.parts:
            rows = self.parts[name]
            digest.update(
                name.encode() + rows.hashes.tobytes() + rows.labels.astype("<i8").tobytes()
            )
        return digest.hexdigest()[:16]


def save_split(path: Path, split: Split) -> None:
    info = {
        "dataset": split.dataset,
        "number": split.number,
        "classes": split.classes,
        "protocol": split.protocol,
        "official": split.official,
        "unreadable": dict(split.unreadable),
    }
    with creating_hdf5(path, "split", info) as file:
        for part, rows in split.parts.items():
            # Bytes, as a file's name need not be UTF-8.
            names = np.array([os.fsencode(name) for name in rows.paths], dtype=object)
            file.create_dataset(f"{part}/path", data=names, dtype=h5py.string_dtype("ascii"))
            file[f"{part}/label"], file[f"{part}/hash"] = rows.labels, rows.hashes


def read_split(path: Path, root: Path) -> Split:
    with open_hdf5(path, "split") as (file, info):
        parts = {
            part: Samples(
                list(map(os.fsdecode, rows["path"][:])), rows["label"][:], rows["hash"][:]
            )
            for part, rows in file.items()
        }
    info.update(parts, classes=tuple(info["classes"]))
    return Split(root=root, **info)


def read_classes(path: Path) -> tuple[str, ...]:
    with open_hdf5(path, "split") as (_, info):
        return tuple(info["classes"])
