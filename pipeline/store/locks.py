"""Locks between processes. They end with the process, however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

SILENT_WAIT_SECONDS = 2
PROBE_SECONDS = 0.05  # far longer than `is_locked` holds a lock


@contextmanager
def try_lock(file: Path, work: str) -> Iterator[None]:
    """Hold the lock `file`, or raise a UserError that another process is doing this `work`."""
    try:
        held = FileLock(file).acquire(timeout=4 * PROBE_SECONDS)
    except Timeout:
        raise UserError(f"Another process is {work}: wait for it.") from None
    with held:
        yield


def is_locked(file: Path) -> bool:
    """Whether a process holds the lock `file`."""
    try:
        with FileLock(file).acquire(timeout=PROBE_SECONDS):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that can only be read
        return False


@contextmanager
def wait_lock(file: Path, work: str) -> Iterator[None]:
    """Hold the lock `file`. If it must be waited for, say that another process does this `work`."""
    lock = FileLock(file)
    try:
        held = lock.acquire(timeout=SILENT_WAIT_SECONDS)
    except Timeout:
        log(f"Waiting for another process, which is {work}.")
        held = lock.acquire()
    with held:
        yield
