"""The benchmarks: their descriptions in data_splits/, their lists and their folder layouts."""

import hashlib
import os
import posixpath
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pipeline.datasets.readers.listing import Entry, Listing, without_initial
from pipeline.datasets.readers.lists import read_numbered
from pipeline.datasets.readers.tables import read_lines
from pipeline.downloads.archives import unpack
from pipeline.downloads.files import Remote, has_checksum
from pipeline.images.walk import iter_images
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError, examples

BENCHMARKS = ("scene15", "mit67", "sun397", "places365", "places365-challenge")
CATEGORIES, INDOOR_OUTDOOR = "categories_places365.txt", "IO_places365.txt"
GIVE_A_WHOLE_COPY = "Give a complete copy with --root, or pass this folder as --dataset."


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


def list_scene15(spec: Benchmark, root: Path, number: int) -> Listing:
    """All images of Scene15 (`spec`) under `root` as one part, to draw split `number` from."""

    def plain(folder: str) -> str:
        return re.sub(r"[\W_]", "", folder).lower()

    class_of = {plain(f): name for name, of in spec.classes.items() for f in (name, *of["folders"])}
    found = ((file, class_of.get(plain(file.parent.name))) for file in iter_images(root))
    entries = [(file.relative_to(root).as_posix(), name) for file, name in found if name]
    counts = Counter(name for _, name in entries)
    if wrong := [
        f"{name} has {counts[name]} images instead of {known['images']}"
        for name, known in spec.classes.items()
        if counts[name] != known["images"]
    ]:
        raise UserError(f"{root} is not all of {spec.name}: {examples(wrong)}. {GIVE_A_WHOLE_COPY}")
    return Listing(root, {"train": entries}, spec.protocol.format(number=number), official=True)


def list_by_partition(spec: Benchmark, root: Path, number: int) -> Listing:
    """Split `number` of MIT67 or SUN397 (`spec`), whose copy is in `root`."""
    files = [spec.find_list(root, name) for name in spec.lists_of(number)]
    train, test = map(read_list, files)
    tops = {path.partition("/")[0] for path, _ in train}
    images = max(
        (root / folder for folder in spec.image_folders),
        key=lambda folder: sum((folder / top).is_dir() for top in tops),
    )
    return Listing(images, {"train": train, "test": test}, *spec.protocol_of(files, number))


def places_categories() -> dict[str, str]:
    """Each class of Places365 in the official order, with "indoor" or "outdoor"."""
    marks = read_numbered(benchmark("places365").lists[INDOOR_OUTDOOR].fetch())
    return {without_initial(name): {1: "indoor", 2: "outdoor"}[mark] for name, mark in marks}


def class_folder_layout(spec: Benchmark, root: Path) -> Path | None:
    """The folder under `root` with train/ and val/, if this copy of `spec` has class folders."""
    tops = (root / name for name in spec.class_folder_layouts)
    return next((top for top in tops if (top / "train").is_dir() and (top / "val").is_dir()), None)


def list_places(spec: Benchmark, roots: Sequence[Path]) -> Listing:
    """Places365 (`spec`), from a local copy or the unpacked archives in `roots`.

    The labels of the real test set are not public, so the validation set is the test part.
    """
    categories = read_numbered(spec.find_list(roots[0], CATEGORIES))
    names = dict(sorted((number, without_initial(name)) for name, number in categories))
    if top := class_folder_layout(spec, roots[0]):
        train = _walk_classes(top, "train", names, spec.train_size)
        test = _walk_classes(top, "val", names, spec.test_size)
        protocol = spec.protocol, True
    else:
        top = Path(os.path.commonpath(roots))
        files = [spec.find_list(roots[0], name) for name in spec.lists_of(1)]
        train = _read_entries(files[0], roots, spec.image_folders, names)
        test = _read_entries(files[1], roots, spec.test_folders, names)
        protocol = spec.protocol_of(files, 1)
    for entries in (train, test):  # by class and file name, so that both layouts give one order
        entries.sort(key=lambda entry: entry[::-1])
    return Listing(top, {"train": train, "test": test}, *protocol, list(names.values()))


def _read_entries(
    file: Path, roots: Sequence[Path], folders: Sequence[str], names: dict[int, str]
) -> list[Entry]:
    """The lines of `file`, whose paths start from the first of `folders` that is in `roots`."""
    if not (found := [root / name for name in folders for root in roots if (root / name).is_dir()]):
        raise UserError(
            f"{roots[0]} is not a copy of Places365: it has no {' or '.join(folders)}, and no "
            "train/ with val/. Give the folder that holds them with --root."
        )
    folder = found[0].relative_to(os.path.commonpath(roots)).as_posix()
    try:
        return [(f"{folder}/{path.lstrip('/')}", names[n]) for path, n in read_numbered(file)]
    except KeyError as error:
        raise UserError(
            f"{file} has class {error}, which {CATEGORIES} lacks. Use the official lists."
        ) from error


def _walk_classes(top: Path, part: str, names: dict[int, str], expected: int) -> list[Entry]:
    class_of = {name.replace("/", "-"): name for name in names.values()}
    absent = [folder for folder in class_of if not (top / part / folder).is_dir()]
    entries = [
        (f"{part}/{folder}/{file.name}", class_of[folder])
        for folder in class_of.keys() - absent
        for file in iter_images(top / part / folder)
    ]
    if len(entries) != expected:
        raise UserError(
            f"{top / part} has {len(entries):,} images, and Places365 has {expected:,}"
            f"{'; missing: ' + examples(absent) if absent else ''}. {GIVE_A_WHOLE_COPY}"
        )
    return entries
