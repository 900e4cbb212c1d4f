"""The cache's tables, and its folders that are built once and appear whole or not at all."""

import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from pipeline.runtime import locations
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.locks import wait_lock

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


@contextmanager
def cache_table(name: str, columns: str) -> Iterator[sqlite3.Connection]:
    """The cache's table `name`, with these SQL `columns`. Several processes may use it at once.

    A table only saves work, so an empty one stands in where the cache cannot be written.
    """
    file = table_file(name)
    create = f"CREATE TABLE IF NOT EXISTS {name} ({columns}) WITHOUT ROWID"
    try:
        database = _open(file, create)
    except (sqlite3.Error, OSError) as error:
        if type(error) is sqlite3.DatabaseError:
            _discard(file)
        database = sqlite3.connect(":memory:")
        database.execute(create)
    with closing(database):
        try:
            yield database
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError:
                _discard(file)
            raise UserError(f"Cannot use {file}: {error}. Run the command again.") from error


def table_file(name: str) -> Path:
    """The SQLite file of the cache's table `name`."""
    return locations.cache() / f"{name}.sqlite"


def _open(file: Path, create: str) -> sqlite3.Connection:
    if may_write() and not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)  # tables hold the paths and thumbnails of private photos
    address = f"{file.as_uri()}?mode={'rw' if may_write() else 'ro'}"
    database = sqlite3.connect(address, timeout=120, uri=True)
    database.execute(create)
    return database


def _discard(file: Path) -> None:
    log(f"{file} is damaged. What it held is computed again.")
    with suppress(OSError):
        file.unlink()


def remember(database: sqlite3.Connection, name: str, rows: Sequence[Sequence[object]]) -> None:
    """Add `rows` to the table `name` of `database`, unless the cache is read-only or full."""
    if rows:
        marks = ", ".join("?" * len(rows[0]))
        with suppress(sqlite3.OperationalError), database:
            database.executemany(f"INSERT OR REPLACE INTO {name} VALUES ({marks})", rows)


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
