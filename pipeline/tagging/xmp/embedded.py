"""The keywords stored inside a photo. Only its metadata is read, never its pixels."""

import struct
import zlib
from contextlib import suppress
from typing import BinaryIO

from PIL import ExifTags, Image, IptcImagePlugin
from PIL.JpegImagePlugin import JpegImageFile

from pipeline.images import formats
from pipeline.images.decode import read_header
from pipeline.tagging.xmp.keywords import Keyword, keyword_of, merged, users_keywords
from pipeline.tagging.xmp.packet import BadPacket, Packet

IPTC_KEYWORDS = (2, 25)
PNG_XMP = b"XML:com.adobe.xmp\0"
MAX_XMP_BYTES = 16 * 2**20


def embedded_keywords(photo: str) -> list[Keyword]:
    """The XMP and IPTC keywords of the file `photo`. Damaged metadata gives none."""
    from_xmp: list[Keyword] = []
    from_iptc: list[Keyword] = []
    with open(photo, "rb") as file:  # noqa: PTH123
        head = file.read(formats.SIGNATURE_BYTES)
        file.seek(0)
        xmp, image = None, None
        with suppress(Exception):  # Pillow's parsers raise many kinds on damaged files
            if head.startswith(b"\x89PNG"):
                xmp = _png_xmp(file)
            elif formats.is_tiff(head):  # by its tags, as Pillow cannot open most RAW files
                (tags := Image.Exif()).load_from_fp(file)
                xmp = tags.get(ExifTags.Base.XMLPacket)
                image = read_header(file)
            else:
                image = JpegImageFile(file) if head.startswith(b"\xff\xd8") else read_header(file)
                xmp = image.info.get("xmp")
            if image:
                from_iptc = _iptc_keywords(image)
    if isinstance(xmp, str | bytes):
        with suppress(BadPacket):
            from_xmp = users_keywords(Packet(xmp.encode() if isinstance(xmp, str) else xmp))
    return merged(from_xmp, from_iptc)


def _iptc_keywords(image: Image.Image) -> list[Keyword]:
    found = (IptcImagePlugin.getiptcinfo(image) or {}).get(IPTC_KEYWORDS, [])  # type: ignore[arg-type]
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
