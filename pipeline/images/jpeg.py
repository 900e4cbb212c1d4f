"""Decoding JPEG so that damage is an error.

Pillow hides libjpeg's warnings and returns an image that is half grey. simplejpeg wraps the same
library and reports them, so it decodes, and Pillow only reads the header and the rare kinds.
"""

import io
import re

import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from pipeline.images.containers import JPEG_END, jpeg_parts

SEQUENTIAL_FRAMES = (0xC0, 0xC1)
LOST_PIXELS = re.compile(
    r"(?i)premature end|bad \w+ code|instead of RST|inconsistent progression|unsupported marker"
)
LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker")
# Some encoders leave a few bytes after the pixels. Damage leaves as many as it displaced.
HARMLESS_BYTES = 64


def decode_jpeg(
    header: JpegImageFile, data: bytes, at_least: int | None, strict: bool
) -> Image.Image:
    """The loaded image with its metadata, in the pixels that Pillow would give.

    Args:
        header: the file, opened and not yet loaded.
        data: the whole file.
        at_least: if given, decode at 1/2, 1/4 or 1/8 size while both sides keep this many pixels.
        strict: whether lost pixels are an error.

    Raises:
        ValueError: if pixels are lost, with `strict`.
    """
    full_size = header.size
    if at_least:
        header.draft("RGB", (at_least, at_least))
    if header.mode != "CMYK":
        width, height = (0, 0) if header.size == full_size else header.size
        space = "GRAY" if header.mode == "L" else "RGB"
        try:
            pixels = simplejpeg.decode_jpeg(data, space, min_width=width, min_height=height)
        except ValueError:
            pass  # judged below
        else:
            image = Image.fromarray(pixels[..., 0] if header.mode == "L" else pixels)
            image.info = header.info
            return image
    if strict:
        _require_every_pixel(data, "CMYK" if header.mode == "CMYK" else "GRAY")
    whole = JpegImageFile(io.BytesIO(data + JPEG_END))
    if at_least:
        whole.draft("RGB", (at_least, at_least))
    whole.load()
    return whole


def _require_every_pixel(data: bytes, space: str) -> None:
    """Raise if pixels are lost. libjpeg reports one warning, so harmless causes go first."""
    bare = _without_metadata(data)
    warning = _first_warning(bare + JPEG_END, space)
    if left_over := LEFT_OVER.search(warning):
        # Padding is harmless if the image is whole without it. An interrupted copy is padded too.
        body = bare[:end] if (end := bare.rfind(JPEG_END)) > 0 else bare
        unpadded = body.rstrip(body[-1:])
        if len(body) - len(unpadded) >= int(left_over[1]):
            warning = _first_warning(body[: len(unpadded) + 2] + JPEG_END, space)
            left_over = LEFT_OVER.search(warning)
    if LOST_PIXELS.search(warning) or (left_over and int(left_over[1]) > HARMLESS_BYTES):
        if JPEG_END not in bare:
            raise ValueError("the file is truncated")
        raise ValueError(f"corrupt JPEG data ({warning.rpartition(': ')[2]})")


def _first_warning(data: bytes, space: str) -> str:
    try:
        simplejpeg.decode_jpeg(data, space, min_width=1, min_height=1)
    except ValueError as error:
        return str(error)
    return ""


def _without_metadata(data: bytes) -> bytes:
    """`data` without metadata and stray bytes, and with scan fields mended that phones zero."""
    _start, *segments, scans = jpeg_parts(data).pixels
    tables, scans = [segment for segment in segments if segment[1] < 0xE0], bytes(scans)
    if any(segment[1] in SEQUENTIAL_FRAMES for segment in tables):
        end = 2 + int.from_bytes(scans[2:4])
        scans = scans[: end - 3] + b"\0\x3f\0" + scans[end:]
    return b"".join([data[:2], *tables, scans])
