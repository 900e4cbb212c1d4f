"""A benchmark's own lists: from the local copy where it has them, else downloaded."""

import hashlib
import posixpath
from pathlib import Path

from pipeline.datasets.benchmarks.catalogue import Benchmark, Remote
from pipeline.datasets.readers.listing import Entry, Listing, without_initial
from pipeline.datasets.readers.tables import read_lines
from pipeline.downloads.archives import unpack
from pipeline.downloads.files import has_checksum


def list_by_partition(spec: Benchmark, root: Path, number: int) -> Listing:
    """Split `number` of MIT67 or SUN397 (`spec`), whose copy is in `root`.

    Each line of a list is a path, whose folder names the class.
    """
    files = [find_list(spec, root, name) for name in partition_lists(spec, number)]
    train, test = map(read_list, files)
    tops = {path.partition("/")[0] for path, _ in train}
    images = max(
        (root / folder for folder in spec.image_folders),
        key=lambda folder: sum((folder / top).is_dir() for top in tops),
    )
    return Listing(images, {"train": train, "test": test}, *protocol_of(spec, files, number))


def read_list(file: Path) -> list[Entry]:
    """The path and class of each line of `file`, a list of MIT67 or SUN397."""
    paths = [line.replace("\\", "/").lstrip("/") for _, line in read_lines(file)]
    return [(path, without_initial(posixpath.normpath(f"{path}/.."))) for path in paths]


def partition_lists(spec: Benchmark, number: int) -> list[str]:
    """The names of the training and test lists of split `number` of `spec`."""
    return [name.format(number=number) for name in (spec.train_list, spec.test_list)]


def protocol_of(spec: Benchmark, files: list[Path], number: int) -> tuple[str, bool]:
    """The protocol of split `number` in words, and whether its list `files` are the official."""
    if edited := [file.name for file in files if not _is_official(file, spec.lists[file.name])]:
        return f"not the official split: the local {' and '.join(edited)} changed", False
    return spec.protocol.format(number=number), True


def find_list(spec: Benchmark, root: Path | None, name: str) -> Path:
    """The list `name` of `spec`: from the local copy in `root`, or else downloaded."""
    if local := local_list(spec, root, name):
        return local
    source = list_source(spec, name)
    if source is spec.list_archive:
        return next(unpack(source.fetch()).rglob(name))
    return source.fetch()


def local_list(spec: Benchmark, root: Path | None, name: str) -> Path | None:
    """The list `name` of `spec`, if the local copy in `root` has it."""
    candidates = [root / folder / name for folder in spec.list_folders] if root else []
    return next((file for file in candidates if file.is_file()), None)


def list_source(spec: Benchmark, name: str) -> Remote:
    """The download that holds the list `name` of `spec`: itself, or an archive of lists."""
    remote = spec.lists[name]
    return spec.list_archive if spec.list_archive and not remote.urls else remote


def _is_official(file: Path, remote: Remote) -> bool:
    """Saving a list again with other line ends does not make it another list."""
    if has_checksum(file, remote.checksum):
        return True
    algorithm, _, expected = remote.checksum.partition(":")
    text = "\n".join(line.replace("\\", "/") for _, line in read_lines(file)).encode()
    return any(hashlib.new(algorithm, text + end).hexdigest() == expected for end in (b"", b"\n"))
