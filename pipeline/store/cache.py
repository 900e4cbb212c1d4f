"""The cache's tables, and its folders that are built once and appear whole or not at all."""

import os
import shutil
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from pipeline.runtime import locations
from pipeline.runtime.batches import batched
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.locks import wait_lock

KEYS_A_QUERY = 500
_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_UNWRITTEN: dict[Path, dict[str, bytes]] = {}
_WRITING = ContextVar("writing", default=True)


@contextmanager
def read_only_cache(active: bool = True) -> Iterator[None]:
    """Within the block, if `active`, stored hashes and features are used and none are added."""
    token = _WRITING.set(may_write() and not active)
    try:
        yield
    finally:
        _WRITING.reset(token)


def may_write() -> bool:
    """False within `read_only_cache`."""
    return _WRITING.get()


class Table:
    """Bytes by key, in the cache's file `name`.sqlite. Processes and threads may share it.

    Each value is stored with a CRC-32 of its key and itself, and counts as missing if that fails.
    A table only saves work, so it raises no error: what cannot be written stays in memory.
    """

    def __init__(self, name: str) -> None:
        self.file = locations.cache() / f"{name}.sqlite"
        self._unwritten = _UNWRITTEN.setdefault(self.file, {})

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """The values of those `keys` that have a sound one."""
        wanted = {os.fsencode(key): key for key in keys}
        found, is_damaged = {}, False
        with self._tolerating_errors(), self._connect() as database:
            for batch in batched(sorted(wanted), KEYS_A_QUERY):
                marks = ",".join("?" * len(batch))
                query = f"SELECT key, CAST(value AS BLOB) FROM checked WHERE key IN ({marks})"
                for name, sealed in database.execute(query, batch):
                    if name in wanted and sealed and sealed[:4] == _checksum(name, sealed[4:]):
                        found[wanted[name]] = sealed[4:]
                    else:
                        is_damaged = True
        if is_damaged:
            self._discard()
        return found | {k: self._unwritten[k] for k in wanted.values() if k in self._unwritten}

    def put(self, values: Mapping[str, bytes]) -> None:
        """Add or replace `values`."""
        if values and may_write():
            encoded = zip(map(os.fsencode, values), values.values(), strict=True)
            rows = [(name, _checksum(name, value) + value) for name, value in encoded]
            with self._tolerating_errors():
                self.file.parent.mkdir(parents=True, exist_ok=True)
                self.file.touch(0o600)  # tables hold the paths and thumbnails of private images
                with self._connect() as database, database:
                    database.executemany("INSERT OR REPLACE INTO checked VALUES (?, ?)", rows)
                values = {key: value for key, value in values.items() if key in self._unwritten}
        self._unwritten.update(values)

    def _connect(self) -> closing[sqlite3.Connection]:
        address = f"{self.file.as_uri()}?mode={'rw' if may_write() else 'ro'}"
        database = sqlite3.connect(address, timeout=120, uri=True)
        database.execute(
            "CREATE TABLE IF NOT EXISTS checked (key PRIMARY KEY, value) WITHOUT ROWID"
        )
        return closing(database)

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:  # the latter quotes a damaged schema
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE:
                self._discard()
        except OSError:
            pass

    def _discard(self) -> None:
        if may_write():
            log(f"{self.file} is damaged. What it held is computed again.")
            with suppress(OSError):
                self.file.unlink()


def _checksum(key: bytes, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key)).to_bytes(4)


def private_folder(name: str) -> Path:
    """The cache's folder `name`, made if need be, and closed to other users."""
    folder = locations.cache() / name
    with suppress(OSError):  # whoever writes into it reports that
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    return folder


def build_once(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Return `folder`, which `fill` first writes under another name if it is not there."""
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with wait_lock(folder.with_name(f".{folder.name}.lock"), f"writing {folder}"):
            if not folder.is_dir():
                _build(folder, fill)
    except OSError as error:
        raise UserError(
            f"Cannot write {folder}: {error.strerror or error}. "
            "Make room, or set PIPELINE_CACHE to another folder."
        ) from error
    return folder


def _build(folder: Path, fill: Callable[[Path], object]) -> None:
    # The name is fixed, so each attempt clears away what a killed one left.
    scratch = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        fill(scratch)
        scratch.rename(folder)
    except Exception:  # not on Ctrl-C: removing a million files would take minutes
        shutil.rmtree(scratch, ignore_errors=True)
        raise
