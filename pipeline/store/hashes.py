"""Hashes of files' bytes, remembered so that an unchanged file is read once."""

import errno
import hashlib
import os
import sqlite3
import stat
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import cache_table, remember

DIGITS = 32
BATCH = 500  # files a transaction: an interrupted job keeps what it has hashed
THREADS = 8
LARGE_FILE = 1 << 28  # gets a bar of its own
# File times tick coarsely (two seconds on FAT), so a file this young may change again unseen.
SETTLING_NS = 2 * 10**9


def content_hash(path: Path) -> str:
    """As `content_hashes`, for the one file `path`."""
    return content_hashes([path])[0]


def content_hashes(paths: Sequence[Path]) -> list[str]:
    """The first 32 hexadecimal digits of each file's SHA-256."""
    hashes = []
    for path, result in zip(paths, hashes_or_errors(paths), strict=True):
        if isinstance(result, OSError):
            raise UserError(f"Cannot read {path}: {result.strerror}. Check the path.")
        hashes.append(result)
    return hashes


def hashes_or_errors(paths: Sequence[Path | str], root: Path = Path()) -> list[str | OSError]:
    """As `content_hashes`, with the error in the place of each file that cannot be read."""
    results: list[str | OSError] = []
    base, real_folder = str(root.absolute()), cache(os.path.realpath)

    def name_of(path: Path | str) -> bytes:
        """The same from every working directory. Strings, as a Path costs more than a stat."""
        folder, name = os.path.split(os.path.join(base, path))  # noqa: PTH118
        return os.fsencode(os.path.join(real_folder(folder), name))  # noqa: PTH118

    with (
        cache_table("hashes", "path BLOB PRIMARY KEY, stamp TEXT, hash TEXT") as database,
        ThreadPoolExecutor(THREADS) as pool,
        progress("Checking files", len(paths), "file", leave=False) as bar,
    ):
        for start in range(0, len(paths), BATCH):
            batch = paths[start : start + BATCH]
            results += _hash_batch(list(map(name_of, batch)), database, pool)
            bar.update(len(batch))
    return results


def _hash_batch(
    names: list[bytes], database: sqlite3.Connection, pool: Executor
) -> list[str | OSError]:
    query = f"SELECT path, stamp, hash FROM hashes WHERE path IN ({','.join('?' * len(names))})"
    known = {(name, stamp): value for name, stamp, value in database.execute(query, names)}
    results: dict[bytes, str | OSError] = {}
    stale = {}
    for name in names:
        try:
            stamp = _stamp(name)
        except OSError as error:
            results[name] = error
            continue
        if (name, stamp) in known:
            results[name] = known[name, stamp]
        else:
            stale[name] = stamp
    # One file is read on this thread, where Ctrl-C can stop it however large it is.
    results.update(zip(stale, (pool.map if len(stale) > 1 else map)(_digest, stale), strict=True))
    fresh = [
        (name, stamp, results[name])
        for name, stamp in stale.items()
        if stamp and isinstance(results[name], str)
    ]
    remember(database, "hashes", fresh)
    return [results[name] for name in names]


def _stamp(name: bytes) -> str | None:
    """Changes whenever the bytes do; None while the file is too young for that to be sure."""
    status = os.stat(name)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if abs(time.time_ns() - status.st_ctime_ns) < SETTLING_NS:
        return None
    # `cp -p` and rsync restore the modification time, but nothing restores the change time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(name: bytes) -> str | OSError:
    path = Path(os.fsdecode(name))
    try:
        size = path.stat().st_size
        if size < LARGE_FILE:
            return hashlib.sha256(path.read_bytes()).hexdigest()[:DIGITS]
        return _digest_in_pieces(path, size)
    except OSError as error:
        return error


def _digest_in_pieces(path: Path, size: int) -> str:
    digest = hashlib.sha256()
    with (
        path.open("rb") as file,
        progress(f"Checking {path.name}", size, "B", unit_scale=True, leave=False) as bar,
    ):
        while piece := file.read(1 << 22):
            digest.update(piece)
            bar.update(len(piece))
    return digest.hexdigest()[:DIGITS]
