"""The benchmarks, as the files in data_splits/ describe them."""

import tomllib
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from pipeline.downloads.files import cached_path, fetch, probe
from pipeline.downloads.preflight import Download
from pipeline.runtime import locations

BENCHMARKS = ("scene15", "mit67", "sun397", "places365", "places365-challenge")


@dataclass(frozen=True)
class Remote:
    """A file to download.

    Attributes:
        name: its name in the cache.
        urls: its mirrors, tried in order.
        checksum: "algorithm:hex".
        size: its bytes, roughly.
    """

    name: str
    urls: list[str]
    checksum: str
    size: int = 0

    def fetch(self) -> Path:
        """Its path in the cache, after downloading it if need be."""
        return fetch(self.urls, self.name, self.checksum)

    def is_cached(self) -> bool:
        """Whether `fetch` would download nothing."""
        return cached_path(self.urls, self.name, self.checksum).is_file()

    def as_download(self, option: str, is_list: bool = False) -> Download:
        """What `fetch` would download. `option` and `is_list` are as for `Download`."""
        ask = partial(probe, self.urls, self.name, self.checksum, self.size)
        return Download(self.name, ask, locations.cache(), self.size, option, is_list=is_list)


@dataclass(frozen=True)
class HubCopy:
    """A hub `repository` of about `size` bytes with a benchmark's images and their file names."""

    repository: str
    size: int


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
    hub_copy: HubCopy | None = None  # downloaded in place of the archives


@cache
def benchmark(name: str) -> Benchmark:
    """The description of `name`, one of `BENCHMARKS`."""
    file = locations.bundled("data_splits") / f"{name}.toml"
    fields = tomllib.loads(file.read_text(encoding="utf-8"))
    fields["archives"] = [Remote(**archive) for archive in fields["archives"]]
    if "list_archive" in fields:
        fields["list_archive"] = Remote(**fields["list_archive"])
    if "hub_copy" in fields:
        fields["hub_copy"] = HubCopy(**fields["hub_copy"])
    fields["lists"] = {
        list_name: Remote(
            list_name, [base + list_name for base in group["under"]], checksum, group.get("size", 0)
        )
        for group in fields.get("lists", [])
        for list_name, checksum in group["checksums"].items()
    }
    return Benchmark(name=name, **fields)
