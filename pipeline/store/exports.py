"""Where a model may be exported to."""

import glob
import mmap
from pathlib import Path

from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import header
from pipeline.store.atomic import sweep


def claim_for_export(path: Path, kind: str) -> None:
    """Only an earlier export, or an empty file, is replaced."""
    if path.exists() and not _is_export(path, kind):
        raise UserError(f"{path} exists and is not an exported model: choose another name.")
    sweep(path.parent, f".{glob.escape(path.name)}.*.tmp")


def _is_export(path: Path, kind: str) -> bool:
    if not path.is_file() or path.stat().st_size == 0:
        return path.is_file()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(header(kind)["format"].encode()) >= 0
