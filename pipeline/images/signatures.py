"""Signatures: the small thumbnails by which near-duplicate images are recognised."""

import numpy as np
from PIL import Image

SIGNATURE_SIZE = 224  # the `at_least` with which an image is decoded for its signature
LUMA_SIDE, CHROMA_SIDE = 24, 6
SIGNATURE_BYTES = LUMA_SIDE**2 + 2 * CHROMA_SIDE**2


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
