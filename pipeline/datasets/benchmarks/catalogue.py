"""The benchmarks, as the files in data_splits/ describe them, and their official lists."""

import hashlib
import posixpath
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline.datasets.readers.listing import Entry, without_initial
from pipeline.datasets.readers.tables import read_lines
from pipeline.downloads.archives import unpack
from pipeline.downloads.files import cached_path, fetch, has_checksum
from pipeline.runtime import locations

BENCHMARKS = ("scene15", "mit67", "sun397", "places365", "places365-challenge")


class Remote(NamedTuple):
    """A file to download."""

    name: str
    urls: list[str]  # tried in order
    checksum: str  # "algorithm:hex"
    size: int = 0  # in bytes, roughly

    def fetch(self) -> Path:
        """Its path in the cache, after downloading it if need be."""
        return fetch(self.urls, self.name, self.checksum)

    def is_cached(self) -> bool:
        """Whether `fetch` would download nothing."""
        return cached_path(self.urls, self.name, self.checksum).is_file()


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's protocol, downloads and folder layouts: one file of data_splits/."""

    name: str
    protocol: str  # "{number}" stands for the split's number
    splits: int
    train_size: int
    test_size: int
    archives: list[Remote]  # the images
    lists: dict[str, Remote]
    list_archive: Remote | None = None  # holds the lists that have no address of their own
    train_list: str = ""
    test_list: str = ""
    list_folders: list[str] = field(default_factory=list)  # where a local copy may keep lists
    image_folders: list[str] = field(default_factory=list)  # and images
    test_folders: list[str] = field(default_factory=list)  # and test images, if they lie apart
    class_folder_layouts: list[str] = field(default_factory=list)  # and train/ with val/
    classes: dict[str, dict] = field(default_factory=dict)  # where no list names them
    hub_copy: str = ""  # a repository that is downloaded in place of the archives
    hub_size: int = 0

    def lists_of(self, number: int) -> list[str]:
        """The names of the training and test lists of split `number`, if there are any."""
        return [name.format(number=number) for name in (self.train_list, self.test_list) if name]

    def local_list(self, root: Path | None, name: str) -> Path | None:
        """The list `name`, if the local copy in `root` has it."""
        candidates = [root / folder / name for folder in self.list_folders] if root else []
        return next((file for file in candidates if file.is_file()), None)

    def list_source(self, name: str) -> Remote:
        """The download that holds the list `name`: itself, or an archive of lists."""
        remote = self.lists[name]
        return self.list_archive if self.list_archive and not remote.urls else remote

    def find_list(self, root: Path | None, name: str) -> Path:
        """The list `name`: from the local copy in `root`, or else downloaded."""
        if local := self.local_list(root, name):
            return local
        file = self.list_source(name).fetch()
        return file if file.name == name else next(unpack(file).rglob(name))

    def protocol_of(self, files: list[Path], number: int) -> tuple[str, bool]:
        """The protocol of split `number` in words, and whether its list `files` are official."""
        if edited := [f.name for f in files if not _is_official(f, self.lists[f.name].checksum)]:
            return f"not the official split: the local {' and '.join(edited)} changed", False
        return self.protocol.format(number=number), True


@cache
def benchmark(name: str) -> Benchmark:
    """The description of `name`, one of `BENCHMARKS`."""
    fields = tomllib.loads((locations.bundled("data_splits") / f"{name}.toml").read_text("utf-8"))
    fields["archives"] = [Remote(**archive) for archive in fields["archives"]]
    if "list_archive" in fields:
        fields["list_archive"] = Remote(**fields["list_archive"])
    fields["lists"] = {
        file: Remote(file, [base + file for base in group["under"]], checksum, group.get("size", 0))
        for group in fields.get("lists", [])
        for file, checksum in group["checksums"].items()
    }
    return Benchmark(name=name, **fields)


def read_list(file: Path) -> list[Entry]:
    """The path and class of each line of `file`, a list of MIT67 or SUN397."""
    paths = [line.replace("\\", "/").lstrip("/") for _, line in read_lines(file)]
    return [(path, without_initial(posixpath.normpath(f"{path}/.."))) for path in paths]


def _is_official(file: Path, checksum: str) -> bool:
    """Whether `file` has the `checksum`, or would have with the usual line ends and slashes."""
    if has_checksum(file, checksum):
        return True
    algorithm, _, expected = checksum.partition(":")
    text = "\n".join(line.replace("\\", "/") for _, line in read_lines(file)).encode()
    return any(hashlib.new(algorithm, text + end).hexdigest() == expected for end in (b"", b"\n"))
