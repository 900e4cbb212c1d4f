"""Folders in the cache that are built once, by one process, and appear whole or not at all."""

import shutil
from collections.abc import Callable
from pathlib import Path

from pipeline.runtime.errors import UserError
from pipeline.store.locks import wait_lock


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
