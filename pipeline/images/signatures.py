"""Signatures: the small thumbnails by which near-duplicates are recognised.

Each image is decoded once for its signature, which the cache keeps. That also checks the file.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.images.decode import UnreadableImage, open_image
from pipeline.runtime.batches import checking
from pipeline.store.cache import Table

SIGNATURE_SIZE = 224  # the `at_least` with which an image is decoded for its signature
LUMA_SIDE, CHROMA_SIDE = 24, 6
SIGNATURE_BYTES = LUMA_SIDE**2 + 2 * CHROMA_SIDE**2
BATCH = 200
THREADS = min(8, os.cpu_count() or 1)


def signature(image: Image.Image) -> bytes:
    """A 24 x 24 luma thumbnail, then 6 x 6 of Cb and of Cr, whatever the aspect ratio.

    Args:
        image: RGB, as `open_image(file, at_least=SIGNATURE_SIZE)` gives it.
    """
    small = image.resize((LUMA_SIDE, LUMA_SIDE), Image.Resampling.LANCZOS, reducing_gap=4)
    luma, *chroma = small.convert("YCbCr").split()
    planes = [luma, *(plane.reduce(LUMA_SIDE // CHROMA_SIDE) for plane in chroma)]
    return b"".join(plane.tobytes() for plane in planes)


def luma_of(signatures: np.ndarray) -> np.ndarray:
    """float32 [n, 24, 24], from uint8 `signatures` [n, SIGNATURE_BYTES]."""
    return signatures[:, : LUMA_SIDE**2].reshape(-1, LUMA_SIDE, LUMA_SIDE).astype(np.float32)


def chroma_of(signatures: np.ndarray) -> np.ndarray:
    """float32 [n, 2, 6, 6] with 0 for grey, from uint8 `signatures` [n, SIGNATURE_BYTES]."""
    planes = signatures[:, LUMA_SIDE**2 :].reshape(-1, 2, CHROMA_SIDE, CHROMA_SIDE)
    return planes.astype(np.float32) - 128


def remember_signatures(signatures: Mapping[str, bytes]) -> None:
    """Keep `signatures`, by hash, so that no dataset check decodes those images again."""
    Table("signatures").put(signatures)


def undecodable(root: Path, path_by_hash: Mapping[str, str], sign: bool) -> dict[str, str]:
    """Decode the images that are new to the cache, and return the reason for each that fails.

    Args:
        root: the folder that the paths start from.
        path_by_hash: a file for each hash.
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
    """The signatures, uint8 [hashes, SIGNATURE_BYTES]. An unreadable image gets zeros.

    Args:
        root: the folder that the paths start from.
        path_by_hash: a file for each hash, in the order of the result.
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
    table = Table("signatures")
    with ThreadPoolExecutor(THREADS) as pool:
        for batch in checking(list(path_by_hash), BATCH, "image", "images"):
            stored = {key: value for key, value in table.get(batch).items() if value or not sign}
            files = {key: root / path_by_hash[key] for key in batch if key not in stored}
            new = dict(zip(files, pool.map(_decode, files.values(), repeat(sign)), strict=True))
            table.put({key: value for key, value in new.items() if isinstance(value, bytes)})
            yield from (stored | new).items()


def _decode(file: Path, sign: bool) -> bytes | str:
    try:
        image = open_image(file, at_least=SIGNATURE_SIZE if sign else 1)
    except UnreadableImage as error:
        return error.reason
    return signature(image) if sign else b""
