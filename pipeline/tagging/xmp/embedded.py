"""The XMP, IPTC and EXIF metadata inside an image file, as XMP. No pixel is decoded."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngStream
from PIL.TiffImagePlugin import ImageFileDirectory_v1

from pipeline.images import formats
from pipeline.images.decode import read_header
from pipeline.tagging.xmp.keywords import WHOLE_COMMA
from pipeline.tagging.xmp.packet import MAX_BYTES, NOT_IN_XML, Packet

EXTENDED_XMP = b"http://ns.adobe.com/xmp/extension/\0"  # then a digest, a length and an offset
SCANNED_BYTES = 2**21  # the formats that Pillow cannot read have their metadata at the start
# IPTC's datasets by XMP property, in darktable's order of preference.
IPTC_ARRAYS = {
    "dc:title": ("Alt", [5]),
    "dc:description": ("Alt", [120]),
    "dc:rights": ("Alt", [116]),
    "dc:creator": ("Seq", [80, 122, 118]),
}
IPTC_PHOTOSHOP = {90: "City", 95: "State", 101: "Country", 105: "Headline", 110: "Credit"}
IPTC_KEYWORDS = 25
# In the image, EXIF takes precedence over these. In a sidecar, Immich would prefer them to EXIF.
BELOW_EXIF = {Tag.Orientation: "Orientation", Tag.DateTimeOriginal: "DateTimeOriginal|CreateDate"}


def embedded_metadata(image: str) -> list[Packet]:
    """The XMP of the file `image`, then its IPTC and EXIF. Damaged metadata is passed over."""
    blocks, tags, xmp = dict[str, Any](), dict[int, Any](), Packet()
    with Path(image).open("rb") as file, suppress(Exception):  # Pillow's parsers raise many kinds
        blocks.update(_blocks(file))
        tags.update(_exif_tags(blocks["exif"]))
    outranked = "|".join(names for tag, names in BELOW_EXIF.items() if tag in tags)
    for data in filter(None, (blocks.get("xmp"), blocks.get("extended"))):
        with suppress(ValueError):
            xmp.fill_from(Packet(data), f"}}({outranked})$")
    iptc = blocks.get("iptc") or b""
    return [xmp, _converted(iptc, tags)] if iptc or tags else [xmp]


def _blocks(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """The file's "xmp", "extended" (XMP), "iptc" and "exif" blocks, among others."""
    head = file.read(formats.SIGNATURE_BYTES)
    file.seek(0)
    if head.startswith(b"\xff\xd8"):
        jpeg = JpegImageFile(file)
        yield from jpeg.info.items()
        yield "iptc", jpeg.info.get("photoshop", {}).get(0x0404)
        parts = [s[len(EXTENDED_XMP) + 36 :] for _, s in jpeg.applist if s.startswith(EXTENDED_XMP)]
        yield "extended", b"".join(part[4:] for part in sorted(parts))
    elif head.startswith(b"\x89PNG"):
        yield from _png_blocks(file)
    elif formats.is_tiff(head):  # by its tags, as Pillow cannot open most RAW files
        (exif := Image.Exif()).load_from_fp(file)
        yield "exif", exif
        file.seek((raw := ImageFileDirectory_v1(exif.head)).next)
        raw.load(file)  # as bytes, whatever type the writer has given them
        yield "xmp", raw.tagdata.get(Tag.XMLPacket)
        yield "iptc", raw.tagdata.get(Tag.IPTCNAA)
    elif re.match(rb"(?s)RIFF|....ftyp(?!crx)", head):
        yield from read_header(file).info.items()
    else:
        yield from _scanned_blocks(file.read(SCANNED_BYTES))


def _png_blocks(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Read chunk by chunk, as Pillow decodes the pixels to reach the chunks that follow them."""
    file.seek(8)
    stream = PngStream(file)
    with suppress(struct.error, SyntaxError):  # the end of the file
        while True:
            kind, start, length = stream.read()
            if kind in (b"iTXt", b"tEXt", b"zTXt", b"eXIf") and length <= MAX_BYTES:
                with suppress(ValueError):
                    stream.call(kind, start, length)
            file.seek(start + length + 4)
    yield from stream.im_info.items()
    for key, text in stream.im_text.items():
        if key.startswith("Raw profile type "):  # as Exiv2 and ImageMagick write them
            yield key.split()[-1].replace("APP1", "exif"), bytes.fromhex(text.split("\n", 3)[3])


def _scanned_blocks(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Find the blocks by their first bytes, as in CR3, RAF, ORF, RW2 and JPEG XL files."""
    if formats.JXL.matches(data):
        from imagecodecs import brotli_decode

        for box in re.finditer(rb"(?s)(....)brob(Exif|xml )", data):
            packed = data[box.end() : box.start() + int.from_bytes(box[1])]
            data += box[2] + brotli_decode(packed, out=SCANNED_BYTES)
    if start := re.search(rb"<x:x[am]pmeta", data):
        yield "xmp", b"".join(data[start.start() :].partition(b"</" + start[0][1:] + b">")[:2])
    if data.startswith(b"IIR"):  # ORF is TIFF with another signature
        yield "exif", b"II*\0" + data[4:]
    elif start := re.search(rb"(Exif\0+|CMT1)(?=II\*\0|MM\0\*)", data):
        yield "exif", data[start.end() :]


def _exif_tags(block: bytes | Image.Exif) -> Iterator[tuple[int, Any]]:
    exif = block if isinstance(block, Image.Exif) else Image.Exif()
    if isinstance(block, bytes):
        exif.load(block)
    yield from ((tag, exif[tag]) for tag in exif if tag != Tag.IPTCNAA)  # Pillow warns of its type
    yield from (inner := exif.get_ifd(IFD.Exif)).items()
    comment = inner.get(Tag.UserComment, b"")  # eight bytes name its character set
    wide = "utf-16-be" if exif.endian == ">" else "utf-16-le"
    text = comment[8:].decode(wide).encode() if comment[:7] == b"UNICODE" else comment[8:]
    yield Tag.UserComment, "" if NOT_IN_XML.search(_text(text)) else text  # some cameras' is binary
    owner = re.search(rb"(?s)\x09\0\x02\0 \0\0\0(....)", inner.get(Tag.MakerNote, b""))
    if owner and exif.get(Tag.Make) == "Canon":  # the maker note's entry for OwnerName
        exif.fp.seek(int.from_bytes(owner[1], "little"))
        yield Tag.CameraOwnerName, exif.fp.read(32).partition(b"\0")[0]


def _converted(iptc: bytes, exif: dict[int, Any]) -> Packet:
    """The fields of IPTC and EXIF that photo programs stop showing once there is a sidecar."""
    datasets: dict[int, list[str]] = {}
    position = 0
    while record := re.compile(rb"(?s)\x1c\x02(.)(..)").search(iptc, position):
        position = record.end() + int.from_bytes(record[2])
        datasets.setdefault(record[1][0], []).append(_text(iptc[record.end() : position]))
    from_exif = {
        "dc:description": [exif.get(Tag.UserComment), exif.get(Tag.ImageDescription)],
        "dc:rights": [exif.get(Tag.Copyright)],
        "dc:creator": [exif.get(Tag.Artist), exif.get(Tag.CameraOwnerName)],
    }
    packet = Packet()
    for name, (array, numbers) in IPTC_ARRAYS.items():
        choices = [*map(datasets.get, numbers), *([_text(raw)] for raw in from_exif.get(name, []))]
        packet.put(name, next((texts for texts in choices if texts and all(texts)), []), array)
    for number, name in IPTC_PHOTOSHOP.items():
        packet.put(f"photoshop:{name}", datasets.get(number, [])[:1], None)
    windows = exif.get(Tag.XPKeywords)
    keywords = windows.decode("utf-16-le", "ignore").split(";") if type(windows) is bytes else []
    keywords = datasets.get(IPTC_KEYWORDS, []) + keywords
    packet.put("dc:subject", [keyword.translate(WHOLE_COMMA) for keyword in keywords])
    if isinstance(stars := exif.get(Tag.Rating), int):
        packet.put("xmp:Rating", [str(stars if stars <= 5 else -1)], None)
    elif isinstance(percent := exif.get(Tag.RatingPercent), int):
        packet.put("xmp:Rating", [str(percent // 20)], None)
    return packet


def _text(value: object) -> str:
    """Many programs write UTF-8 without saying so, and older ones the Windows code page."""
    raw = value.encode("latin-1", "replace") if isinstance(value, str) else value  # Pillow's codec
    raw = raw.replace(b"\0", b" ").strip() if isinstance(raw, bytes) else b""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")
