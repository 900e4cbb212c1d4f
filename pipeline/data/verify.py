"""Decoding each file's content once, to check it and to keep its signature."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.data.decode import UnreadableImage, open_image
from pipeline.data.signatures import SIGNATURE_SIZE, signature
from pipeline.runtime.console import progress
from pipeline.store.cache import cache_table, remember

BATCH = 200
THREADS = min(8, os.cpu_count() or 1)
TABLE, COLUMNS = "signatures", "hash TEXT PRIMARY KEY, signature BLOB"


def remember_signatures(signatures: Mapping[str, bytes]) -> None:
    """Keep `signatures`, by content hash, so that no dataset check decodes those images again."""
    with cache_table(TABLE, COLUMNS) as database:
        remember(database, TABLE, list(signatures.items()))


def undecodable(root: Path, path_by_hash: Mapping[str, str]) -> dict[str, str]:
    """The reason for each hash whose file does not decode.

    Only successes are remembered: a failure may end when the HEIC extra is installed.
    """
    reasons: dict[str, str] = {}
    with cache_table(TABLE, COLUMNS) as database:
        query = f"SELECT 1 FROM {TABLE} WHERE hash = ?"
        new = [key for key in path_by_hash if not database.execute(query, [key]).fetchall()]
        with (
            ThreadPoolExecutor(THREADS) as pool,
            progress("Checking images", len(new), "image", leave=False) as bar,
        ):
            for start in range(0, len(new), BATCH):
                batch = new[start : start + BATCH]
                files = [root / path_by_hash[key] for key in batch]
                found = dict(zip(batch, pool.map(_signature_or_reason, files), strict=True))
                reasons |= {key: value for key, value in found.items() if isinstance(value, str)}
                remember(database, TABLE, [row for row in found.items() if row[0] not in reasons])
                bar.update(len(batch))
    return reasons


def _signature_or_reason(file: Path) -> bytes | str:
    try:
        return signature(open_image(file, at_least=SIGNATURE_SIZE))
    except UnreadableImage as error:
        return error.reason
