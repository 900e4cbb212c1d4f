"""Hashes of files, remembered so that an unchanged file is read once.

An image has two: its file hash, of all its bytes, and its image hash, which leaves out metadata.
Benchmarks' splits, and all that was stored up to version 0.2, name images by their file hashes. So
the cache records which hashes belong together, and `aliases` looks them up.
"""

import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.runtime.batches import checking
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import Table

DIGITS = 32
BATCH = 500  # files a transaction: an interrupted job keeps what it has hashed
THREADS = 8
LARGE_FILE = 1 << 28  # is read in pieces, and gets a progress bar of its own
# File times tick coarsely (two seconds on FAT), so a file this young may change again unseen.
SETTLING_NS = 2 * 10**9


class Hashes(NamedTuple):
    """The `image` hash and the `file` hash of one file. They are equal if it has no metadata."""

    image: str
    file: str


Hasher = Callable[[bytes], Hashes]  # takes a file's content


def sha256(parts: Iterable[bytes | memoryview]) -> str:
    """The first 32 hexadecimal digits of the SHA-256 of `parts`, joined."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:DIGITS]


def content_hash(path: Path) -> str:
    """The `sha256` of the file `path`."""
    return content_hashes([path])[0]


def content_hashes(paths: Sequence[Path]) -> list[str]:
    """The `sha256` of each of the files `paths`."""
    results = hash_files("hashes", lambda data: Hashes(*[sha256([data])] * 2), paths)
    return [hashes.file for hashes in all_read(paths, results)]


def all_read(paths: Sequence[Path | str], results: Sequence[Hashes | OSError]) -> list[Hashes]:
    """The `results` of `hash_files` for `paths`, or a UserError for the first that failed."""
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, OSError):
            raise UserError(f"Cannot read {path}: {result.strerror}. Check the path.")
    return [result for result in results if isinstance(result, Hashes)]


def hash_files(
    table: str, hasher: Hasher, paths: Sequence[Path | str], root: Path = Path()
) -> list[Hashes | OSError]:
    """Hash each of `paths` under `root`, or give its error. Results are cached in `table`."""
    results: list[Hashes | OSError] = []
    base, real_folder = str(root.absolute()), cache(os.path.realpath)

    def name_of(path: Path | str) -> str:
        """The absolute name of `path`, as a string, because a Path costs more than a stat."""
        folder, name = os.path.split(os.path.join(base, path))  # noqa: PTH118
        return os.path.join(real_folder(folder), name)  # noqa: PTH118

    with ThreadPoolExecutor(THREADS) as pool:
        for batch in checking(paths, BATCH, "file", "files"):
            results += _hash_batch(list(map(name_of, batch)), hasher, Table(table), pool)
    return results


def _hash_batch(
    names: list[str], hasher: Hasher, table: Table, pool: Executor
) -> list[Hashes | OSError]:
    known, stale = table.get(names), {}
    results: dict[str, Hashes | OSError] = {}
    for name in names:
        try:
            stamp = _stamp(name)
        except OSError as error:
            results[name] = error
            continue
        row = known.get(name, b"").decode().split()
        if row and row[0] == stamp:
            results[name] = Hashes(row[1], row[2])
        else:
            stale[name] = stamp
    # If the table of aliases was lost, a few of the remembered files show it.
    pairs = [
        each for each in results.values() if isinstance(each, Hashes) and each.image != each.file
    ]
    sample = {pair.file for pair in pairs[:: 1 + len(pairs) // 10]}
    if sample and len(Table("aliases").get(sample)) < len(sample):
        _add_aliases(pairs)
    # One file is read on this thread, where Ctrl-C can stop it however large it is.
    digests = (pool.map if len(stale) > 1 else map)(partial(_digest, hasher), stale)
    results.update(zip(stale, digests, strict=True))
    new = {name: found for name in stale if isinstance(found := results[name], Hashes)}
    _add_aliases([found for found in new.values() if found.image != found.file])
    table.put({n: " ".join([stale[n], *found]).encode() for n, found in new.items() if stale[n]})
    return [results[name] for name in names]


def _stamp(name: str) -> str:
    """A text that changes whenever the file does; empty while it is too young to be sure."""
    status = os.stat(name)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if abs(time.time_ns() - status.st_ctime_ns) < SETTLING_NS:
        return ""
    # `cp -p` and rsync restore the modification time, but nothing restores the change time.
    return f"{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns}"


def _digest(hasher: Hasher, name: str) -> Hashes | OSError:
    try:
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123
            if (size := os.fstat(file.fileno()).st_size) < LARGE_FILE:
                return hasher(file.readall())
            title, pieces = f"Checking {Path(name).name}", iter(lambda: file.read(1 << 20), b"")
            digest = sha256(progress(title, size >> 20, "MiB", iterable=pieces, leave=False))
            return Hashes(digest, digest)
    except OSError as error:
        return error


def _add_aliases(pairs: Sequence[Hashes]) -> None:
    """Record `pairs`: file hash to image hash, and image hash to itself and its file hashes."""
    if pairs:
        table = Table("aliases")
        rows = table.get(pair.image for pair in pairs)
        for image, file in pairs:
            rows[file], known = image.encode(), rows.get(image, image.encode())
            rows[image] = known if file.encode() in known else known + file.encode()
        table.put(rows)


def aliases(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Other hashes of the images `hashes`, as (positions in `hashes`, aliases).

    Only files that this cache has seen are known. An image's first alias is its image hash.
    """
    keys = [key.decode() for key in hashes.tolist()]
    rows = Table("aliases").get(keys)
    found = [rows.get(key, b"") for key in keys]
    positions = np.repeat(np.arange(len(keys)), [len(row) // DIGITS for row in found])
    return positions, np.frombuffer(b"".join(found), f"S{DIGITS}")


def as_image_hashes(hashes: np.ndarray) -> np.ndarray:
    """`hashes`, with each known file hash replaced by its image hash."""
    positions, others = aliases(hashes)
    known, firsts = np.unique(positions, return_index=True)
    result = hashes.copy()
    result[known] = others[firsts]
    return result
