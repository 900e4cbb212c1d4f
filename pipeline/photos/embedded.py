"""The keywords stored inside a photo. Only its metadata is read, never its pixels."""

import struct
import zlib
from contextlib import suppress
from typing import BinaryIO

from PIL import Image, IptcImagePlugin

from pipeline.data.decode import _read_header
from pipeline.photos.keywords import Keyword, keyword_of, merged, users_keywords
from pipeline.photos.xmp_packet import Packet

IPTC_KEYWORDS = (2, 25)
PNG_XMP = b"XML:com.adobe.xmp\0"
MAX_XMP_BYTES = 16 * 2**20


def embedded_keywords(photo: str) -> list[Keyword]:
    """The XMP and IPTC keywords of the file `photo`. Damaged metadata gives none."""
    from_xmp: list[Keyword] = []
    from_iptc: list[Keyword] = []
    # Pillow's parsers raise many kinds on damaged files.
    with open(photo, "rb") as file, suppress(Exception):  # noqa: PTH123
        image = _read_header(file)
        with suppress(Exception):
            from_iptc = _iptc_keywords(image)
        if xmp := _png_xmp(file) if image.format == "PNG" else image.info.get("xmp"):
            from_xmp = users_keywords(Packet(xmp.encode() if isinstance(xmp, str) else xmp))
    return merged(from_xmp, from_iptc)


def _iptc_keywords(image: Image.Image) -> list[Keyword]:
    found = (IptcImagePlugin.getiptcinfo(image) or {}).get(IPTC_KEYWORDS, [])
    values = found if isinstance(found, list) else [found]
    return [keyword_of([_iptc_text(value)]) for value in values if value]


def _iptc_text(value: bytes) -> str:
    """Many programs write UTF-8 without saying so, and older ones the Windows code page."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", "replace")


def _png_xmp(file: BinaryIO) -> bytes | None:
    """Pillow finds a chunk that follows the pixels only by decoding them."""
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        following = file.tell() + length + 4
        if kind == b"iTXt" and length <= MAX_XMP_BYTES and file.read(len(PNG_XMP)) == PNG_XMP:
            body = file.read(length - len(PNG_XMP))
            text = body[2:].split(b"\0", 2)[2]  # after two flags, a language and a translation
            return zlib.decompressobj().decompress(text, MAX_XMP_BYTES) if body[0] else text
        file.seek(following)
    return None
