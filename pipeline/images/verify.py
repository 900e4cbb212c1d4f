"""Decoding each file's content once, to check it and to keep its signature."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np

from pipeline.images.decode import UnreadableImage, open_image
from pipeline.images.signatures import SIGNATURE_BYTES, SIGNATURE_SIZE, signature
from pipeline.runtime.console import progress
from pipeline.store.cache import Table

BATCH = 200
THREADS = min(8, os.cpu_count() or 1)


def remember_signatures(signatures: Mapping[str, bytes]) -> None:
    """Keep `signatures`, by content hash, so that no dataset check decodes those images again."""
    Table("signatures").put(signatures)


def undecodable(root: Path, path_by_hash: Mapping[str, str], sign: bool) -> dict[str, str]:
    """The reason for each hash whose file does not decode.

    Args:
        root: the folder that the paths start from.
        path_by_hash: a file for each content hash.
        sign: whether to keep the signatures, or only that the files decode.
    """
    results = _check(root, path_by_hash, sign)
    return {key: result for key, result in results if isinstance(result, str)}


def unusable(root: Path, paths: Sequence[str]) -> dict[str, str]:
    """The reason for each of `paths` under `root` that fails even if corrupt data is tolerated."""
    reasons = {}
    for path in paths:
        try:
            open_image(root / path, strict=False)
        except UnreadableImage as error:
            reasons[path] = error.reason
    return reasons


def load_signatures(root: Path, path_by_hash: Mapping[str, str]) -> np.ndarray:
    """uint8 [hashes, SIGNATURE_BYTES]. A file that does not decode gets zeros, which match nothing.

    Args:
        root: the folder that the paths start from.
        path_by_hash: a file for each content hash, in the order of the result.
    """
    signatures = np.zeros((len(path_by_hash), SIGNATURE_BYTES), np.uint8)
    row_of = {key: row for row, key in enumerate(path_by_hash)}
    for key, result in _check(root, path_by_hash, sign=True):
        if isinstance(result, bytes):
            signatures[row_of[key]] = np.frombuffer(result, np.uint8)
    return signatures


def _check(
    root: Path, path_by_hash: Mapping[str, str], sign: bool
) -> Iterator[tuple[str, bytes | str]]:
    """Each hash with its signature (perhaps empty, unless `sign`), or why it does not decode.

    Only successes are remembered: a failure may end when the HEIC extra is installed.
    """
    table, keys = Table("signatures"), list(path_by_hash)
    with (
        ThreadPoolExecutor(THREADS) as pool,
        progress("Checking images", len(keys), "image", leave=False) as bar,
    ):
        for start in range(0, len(keys), BATCH):
            batch = keys[start : start + BATCH]
            stored = {key: value for key, value in table.get(batch).items() if value or not sign}
            files = {key: root / path_by_hash[key] for key in batch if key not in stored}
            new = dict(zip(files, pool.map(_decode, files.values(), repeat(sign)), strict=True))
            table.put({key: value for key, value in new.items() if isinstance(value, bytes)})
            yield from (stored | new).items()
            bar.update(len(batch))


def _decode(file: Path, sign: bool) -> bytes | str:
    try:
        image = open_image(file, at_least=SIGNATURE_SIZE if sign else 1)
    except UnreadableImage as error:
        return error.reason
    return signature(image) if sign else b""
