"""The image hash: what names an image in splits and stores, whatever its keywords or captions.

It is the SHA-256 of the file without its metadata, followed by the orientation and the colour
profile, which change what a net sees. Nothing is decoded but a GIF. An ordinary JPEG, PNG or WebP
file that has no metadata keeps its file hash.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from pipeline.images import containers, formats
from pipeline.images.containers import Parts
from pipeline.images.decode import open_image
from pipeline.store.hashes import Hashes, hash_files, sha256


def image_hashes(paths: Sequence[Path | str], root: Path = Path()) -> list[str | OSError]:
    """The image hash of each of `paths` under `root`, or the error if it cannot be read."""
    return [each.image if isinstance(each, Hashes) else each for each in hash_images(paths, root)]


def hash_images(paths: Sequence[Path | str], root: Path = Path()) -> list[Hashes | OSError]:
    """As `image_hashes`, with the file hashes too."""
    return hash_files("images", hashes_of, paths, root)


def hashes_of(data: bytes) -> Hashes:
    """The hashes of the file `data`. One that cannot be taken apart is known by its bytes."""
    try:
        parts = _take_apart(data)
    except Exception:  # the parsers raise many kinds on damaged files
        parts = Parts()
    pieces = list(parts.pixels or [data])
    if parts.pixels and isinstance(profile := parts.info.get("icc_profile"), bytes):
        pieces.append(profile)  # a damaged TIFF tag may have another type, and is not applied
    if (turn := _orientation(parts) or 1) in range(2, 9):
        pieces.append(b"orientation %d" % turn)
    image_hash = sha256(pieces)
    if _was_misread(data, parts):
        return Hashes(*[sha256([image_hash.encode()])] * 2)
    is_bare = sum(map(len, pieces)) == len(data) and b"".join(pieces) == data
    return Hashes(image_hash, image_hash if is_bare else sha256([data]))


def _take_apart(data: bytes) -> Parts:
    head = data[: formats.SIGNATURE_BYTES]
    if head.startswith(b"\xff\xd8\xff"):
        return containers.jpeg_parts(data)
    if head.startswith(b"\x89PNG"):
        return containers.png_parts(data)
    if head.startswith(b"WEBP", 8):
        return containers.webp_parts(data)
    if head.startswith((b"II", b"MM")):
        return containers.tiff_parts(data)
    if formats.is_heif(head):
        return containers.heif_parts(data)
    if formats.JXL.matches(head):
        return containers.jxl_parts(data)
    if head.startswith(b"jP  ", 4):
        return Parts([box for kind, box in containers.boxes(data) if kind in (b"jp2h", b"jp2c")])
    if head.startswith(b"ftypcrx ", 4):  # Canon's CR3 keeps its first EXIF directory in CMT1
        exif = next(containers.boxes(memoryview(data)[data.index(b"CMT1") - 4 :]))[1]
        return Parts([dict(containers.boxes(data))[b"mdat"]], {"exif": bytes(exif)})
    if head.startswith(b"FUJIFILM"):  # a JPEG with all the metadata, and then the sensor's data
        start, length = int.from_bytes(data[84:88]), int.from_bytes(data[88:92])
        parts = containers.jpeg_parts(data[start : start + length])
        return Parts([*parts.pixels, memoryview(data)[int.from_bytes(data[92:96]) :]], parts.info)
    if head.startswith(b"GIF8"):
        image = open_image(data)
        return Parts([str(image.size).encode(), image.tobytes()])
    return Parts()


def _orientation(parts: Parts) -> int | None:
    """The EXIF orientation that the decoder applies, which Pillow may also find in XMP."""
    if parts.info and not parts.info.get("orientation"):
        with suppress(Exception):  # as the decoder does
            (image := Image.Image()).info = parts.info
            return image.getexif().get(ExifTags.Base.Orientation)
    return parts.info.get("orientation")


def _was_misread(data: bytes, parts: Parts) -> bool:
    """Whether version 0.2 decoded this file wrongly. Its file hash must then find no features."""
    with suppress(ValueError):
        if formats.JXL.matches(data):
            return containers.jxl_header(parts)[2] not in (8, 16)
    return "hdr" in parts.info
