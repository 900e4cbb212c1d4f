"""Writes that leave the old file or the whole new one, whenever the process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):
            error.filename = str(path)  # the name that the user knows
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes | bytearray | memoryview) -> None:
    """Make `data` the content of `path`."""
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def sweep(folder: Path, pattern: str = "**/.*.tmp") -> None:
    """Remove the scratch files of killed writers. The caller must be the only writer."""
    for scratch in folder.glob(pattern):
        scratch.unlink(missing_ok=True)
