"""Finding out, once for each file's content, whether an image decodes."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.data.decode import UnreadableImage, open_image
from pipeline.runtime.console import progress
from pipeline.store.cache import cache_table, remember

BATCH = 200
THREADS = min(8, os.cpu_count() or 1)


def undecodable(root: Path, path_by_hash: Mapping[str, str]) -> dict[str, str]:
    """The reason for each hash whose file does not decode.

    Only successes are remembered: a failure may end when the HEIC extra is installed.
    """
    reasons: dict[str, str] = {}
    with cache_table("decodable", "hash TEXT PRIMARY KEY") as database:
        query = "SELECT 1 FROM decodable WHERE hash = ?"
        new = [key for key in path_by_hash if not database.execute(query, [key]).fetchall()]
        with (
            ThreadPoolExecutor(THREADS) as pool,
            progress("Checking images", len(new), "image", leave=False) as bar,
        ):
            for start in range(0, len(new), BATCH):
                batch = new[start : start + BATCH]
                faults = pool.map(_fault, [root / path_by_hash[key] for key in batch])
                reasons |= {key: fault for key, fault in zip(batch, faults, strict=True) if fault}
                remember(database, "decodable", [[key] for key in batch if key not in reasons])
                bar.update(len(batch))
    return reasons


def _fault(file: Path) -> str | None:
    try:
        open_image(file, at_least=1)
    except UnreadableImage as error:
        return error.reason
    return None
