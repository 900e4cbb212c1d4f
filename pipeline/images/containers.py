"""Taking image files apart into what decides their pixels and their metadata, without decoding."""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

Tag = ExifTags.Base
JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
JPEG_END, START_OF_SCAN = b"\xff\xd9", 0xDA
# The header that libjpeg writes by default. It replaces a file's own, which states a resolution.
JFIF = b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
MAX_METADATA_BYTES = 1 << 26
# Size, sample layout, compression, palette, JPEG tables, and a RAW file's mosaic and colours.
TIFF_LAYOUT = (256, 257, 258, 259, 262, 266, 277, 278, 284, 317, 320, 322, 323, 338, 339, 347, 530)
TIFF_LAYOUT_OF_RAW = (33422, 50721, 50722, 50728)
TIFF_BLOCKS = ((273, 279), (324, 325), (513, 514))  # offsets and lengths: strips, tiles, a preview
JXL_ASPECTS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}
PQ, HLG = 16, 18  # the transfer functions of HDR, as ITU-T H.273 numbers them


@dataclass
class Parts:
    """An image file, taken apart.

    Attributes:
        pixels: the bytes that decide the stored pixels, which a metadata edit leaves alone.
        info: the metadata that bears on the decoded image, under Pillow's keys. "hdr" is ours:
            the H.273 numbers of an HDR image's primaries and transfer function.
    """

    pixels: list[bytes | memoryview] = field(default_factory=list)
    info: dict[Any, Any] = field(default_factory=dict)


def jpeg_parts(data: bytes) -> Parts:
    """A JPEG file without metadata, stray bytes or a trailer. Its colour profile stays in place."""
    info: dict[str, bytes] = {}
    profile, adobe, tables, position, has_more_images = [], [], [], 2, False
    while (match := JPEG_SEGMENT.search(data, position)) and match[1][0] != START_OF_SCAN:
        marker, position = match[1][0], match.start(2) + max(2, int.from_bytes(match[2]))
        segment = data[match.start() : position]
        if marker < 0xE0:
            tables.append(segment)
        elif segment.startswith(b"ICC_PROFILE\0", 4):
            profile.append(segment)
        elif marker == 0xEE and segment.startswith(b"Adobe", 4):  # it names the colour space
            adobe.append(segment)
        elif segment.startswith(b"Exif\0\0", 4):
            info["exif"] = info.get("exif", b"Exif\0\0") + segment[10:]
        elif segment.startswith(b"http://ns.adobe.com/xap/1.0/\0", 4):
            info["xmp"] = segment
        has_more_images |= segment.startswith(b"MPF\0", 4)
    start = match.start() if match else position
    end = (data.find if has_more_images else data.rfind)(JPEG_END, start)
    scans = memoryview(data)[start : end + 2 if end > 0 else None]
    return Parts([JFIF, *profile, *adobe, *tables, scans], info)


def png_parts(data: bytes) -> Parts:
    """A PNG file of the first frame alone. Damaged metadata is passed over."""
    view, position = memoryview(data), 8
    parts = Parts([view[:8]])
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        chunk = view[position : (position := position + 12 + length)]
        if kind in PNG_PIXELS:
            parts.pixels.append(chunk)
        elif zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]:
            with suppress(zlib.error, IndexError):
                parts.info |= _png_metadata(kind, bytes(chunk[8:-4]))
        if kind == b"IEND":
            break
    return parts


def _png_metadata(kind: bytes, body: bytes) -> dict[str, bytes | str]:
    def inflated(packed: bytes) -> bytes:
        return zlib.decompressobj().decompress(packed, MAX_METADATA_BYTES)

    keyword, _, value = body.partition(b"\0")
    if kind == b"eXIf":
        return {"exif": body}
    if kind == b"iCCP":
        return {"icc_profile": inflated(value[1:])}
    if keyword not in (b"XML:com.adobe.xmp", b"Raw profile type exif"):
        return {}
    if kind == b"iTXt":
        text = value[2:].split(b"\0", 2)[2]  # after two flags, a language and a translation
        value = inflated(text) if value[0] else text
    return {keyword.decode(): (inflated(value[1:]) if kind == b"zTXt" else value).decode("latin-1")}


def webp_parts(data: bytes) -> Parts:
    """A WebP file without the extended header, which an editor adds along with metadata."""
    parts, position = Parts(), 12
    keys = {b"ICCP": "icc_profile", b"EXIF": "exif", b"XMP ": "xmp"}
    while position + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, position)
        chunk = memoryview(data)[position : (position := position + 8 + length + length % 2)]
        if kind in keys:
            parts.info[keys[kind]] = bytes(chunk[8 : 8 + length])
        elif kind in (b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"):
            parts.pixels.append(chunk)
    parts.pixels.insert(0, struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, parts.pixels)), b"WEBP"))
    return parts


def tiff_parts(data: bytes) -> Parts:
    """The layout and pixel data of every image in a TIFF file, as most RAW files are."""
    is_big, order = b"+" in data[2:4], data[:2]
    magic = data[2:4] if is_big else b"*\0" if order == b"II" else b"\0*"  # makers have their own
    tags = ImageFileDirectory_v2(order + magic + data[4 : 16 if is_big else 8])
    parts, file, offsets = Parts(), io.BytesIO(data), [tags.next]
    for offset in offsets:
        file.seek(offset)
        tags.load(file)
        if offset == offsets[0]:
            parts.info = {"icc_profile": tags.get(Tag.InterColorProfile)}
            parts.info |= {"xmp": tags.get(Tag.XMLPacket), "orientation": tags.get(Tag.Orientation)}
        for starts, lengths in TIFF_BLOCKS:
            if starts in tags:
                layout = [tags.get(tag) for tag in TIFF_LAYOUT + TIFF_LAYOUT_OF_RAW]
                blocks = zip(_several(tags[starts]), _several(tags[lengths]), strict=True)
                parts.pixels.append(order + str(layout).encode())
                parts.pixels += [memoryview(data)[at : at + length] for at, length in blocks]
        further = (*_several(tags.get(Tag.SubIFDs, ())), tags.next)
        offsets += [each for each in further if each and each not in offsets]
    # Some makers keep the sensor's data where no standard tag points. Others' blocks may overlap.
    if not -len(data) < len(data) - sum(map(len, parts.pixels)) < max(1 << 20, len(data) // 2):
        raise ValueError("the pixels were not found")
    return parts


def _several(value: Any) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


def boxes(data: bytes | memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The kind and content of each box, of which HEIC, AVIF, JPEG XL and JPEG 2000 consist."""
    position = 0
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        start = position + (16 if length == 1 else 8)
        length = int.from_bytes(data[position + 8 : start]) if length == 1 else length
        position += length or len(data)
        yield kind, memoryview(data)[start:position]


def heif_parts(data: bytes) -> Parts:
    """The items of a HEIC or AVIF file but EXIF and XMP. Their properties hold the orientation."""
    top = dict(boxes(data))
    if b"moov" in top:
        raise ValueError("a sequence, whose frames are no items")
    meta = dict(boxes(top[b"meta"][4:]))
    entries = [entry for _, entry in boxes(meta[b"iinf"][8 if meta[b"iinf"][0] else 6 :])]
    kinds = dict(struct.unpack_from(">4xH2x4s" if e[0] == 2 else ">4xI2x4s", e) for e in entries)
    parts = Parts([meta[b"pitm"], meta[b"iprp"]])
    for item, is_inline, start, length in sorted(_extents(meta[b"iloc"]), key=lambda e: e[0]):
        if kinds[item] not in (b"Exif", b"mime", b"uri "):
            source = meta[b"idat"] if is_inline else memoryview(data)
            parts.pixels.append(source[start : start + length if length else None])
    properties = _properties(meta[b"iprp"], int.from_bytes(meta[b"pitm"][4:]))
    colours = {bytes(content[:4]): content for kind, content in properties if kind == b"colr"}
    if list(colours) == [b"nclx"] and colours[b"nclx"][7] in (PQ, HLG):  # and no ICC profile
        parts.info["hdr"] = colours[b"nclx"][5], colours[b"nclx"][7]
    return parts


class BitReader:
    """Reads `data` as a series of bit fields, in this byte `order`."""

    def __init__(self, data: bytes | memoryview, order: Literal["big", "little"] = "big") -> None:
        self._data, self._order, self._position = data, order, 0

    def __call__(self, count: int) -> int:
        """The number in the next `count` bits."""
        start, self._position = self._position, self._position + count
        if self._position > 8 * len(self._data):
            raise ValueError("the file is truncated")
        value = int.from_bytes(self._data[start // 8 : (self._position + 7) // 8], self._order)
        return (value >> (-self._position if self._order == "big" else start) % 8) % (1 << count)


def _extents(iloc: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """(item, whether it lies in the idat box, start, length) of each piece of each item."""
    take, version = BitReader(iloc[4:]), iloc[0]
    start_bits, length_bits, base_bits, index_bits = (8 * take(4) for _ in range(4))
    number_bits = 32 if version == 2 else 16
    for _ in range(take(number_bits)):
        item, is_inline, _file, base = (
            take(number_bits),
            version and take(16),
            take(16),
            take(base_bits),
        )
        for _ in range(take(16)):
            take(version and index_bits)
            yield item, is_inline, base + take(start_bits), take(length_bits)


def _properties(iprp: memoryview, item: int) -> Iterator[tuple[bytes, memoryview]]:
    inner = dict(boxes(iprp))
    listed, ipma = list(boxes(inner[b"ipco"])), inner[b"ipma"]
    take = BitReader(ipma[4:])
    for _ in range(take(32)):
        owner = take(32 if ipma[0] else 16)
        for _ in range(take(8)):
            _is_essential, number = take(1), take(15 if ipma[3] & 1 else 7)
            if owner == item and number:
                yield listed[number - 1]


def jxl_parts(data: bytes) -> Parts:
    """The codestream of a JPEG XL file. A repacked JPEG also takes its orientation from EXIF."""
    found = list(boxes(data)) if data[0] == 0 else [(b"jxlc", memoryview(data))]
    parts = Parts([box[4:] if k == b"jxlp" else box for k, box in found if k in (b"jxlc", b"jxlp")])
    if (by_kind := dict(found)).keys() >= {b"jbrd", b"Exif"}:
        parts.info["exif"] = bytes(by_kind[b"Exif"][4:])
    return parts


def jxl_header(parts: Parts) -> tuple[int, int, int]:
    """(width, height, bits a sample) of a JPEG XL file, none of which imagecodecs tells."""
    take = BitReader(b"".join(part[:64] for part in parts.pixels)[2:], "little")

    def number(*choices: tuple[int, int]) -> int:
        """Read a number: two bits choose a (least value, width of the offset from it)."""
        least, bits = choices[take(2)]
        return least + take(bits)

    def size(small: Callable[[], int], large: Callable[[], int]) -> tuple[int, int]:
        side = small if take(1) else large
        height, aspect = side(), JXL_ASPECTS.get(take(3))
        return height * aspect[0] // aspect[1] if aspect else side(), height

    sides = lambda: 8 + 8 * take(5), lambda: number((1, 9), (1, 13), (1, 18), (1, 30))
    width, height = size(*sides)
    if take(1):  # every other field has its default
        return width, height, 8
    if take(1):  # an orientation follows, and perhaps a display size, a preview and an animation
        take(3)
        if take(1):
            size(*sides)
        if take(1):
            size(
                lambda: number((16, 0), (32, 0), (1, 5), (33, 9)),
                lambda: number((1, 6), (65, 8), (321, 10), (1345, 12)),
            )
        if take(1):
            number((100, 0), (1000, 0), (1, 10), (1, 30))
            number((1, 0), (1001, 0), (1, 8), (1, 10))
            number((0, 0), (0, 3), (0, 16), (0, 32))
            take(1)
    is_float = take(1)
    return width, height, 16 if is_float else number((8, 0), (10, 0), (12, 0), (1, 6))
