"""The one decoder: any ordinary image becomes upright 8-bit sRGB.

It changes none of Pillow's global settings. Pillow's own limit would refuse a 200 MP phone photo,
so files go straight to the reader of their format, and the limit is checked here.
"""

import io
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from pipeline.images import containers, formats
from pipeline.images.colour import from_hdr, to_srgb
from pipeline.images.containers import JPEG_END
from pipeline.runtime.errors import UserError

ImageSource = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray
MAX_PIXELS = 250_000_000
# Named one by one, as some of Pillow's other formats (EPS) start an outside program.
PILLOW_FORMATS = ("PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
SMALLEST_PREVIEW = 512  # pixels on the long side; below that, a RAW file is developed
EXIF_OF_LIBRAW_FLIP = {3: 3, 5: 8, 6: 6}
Tag = ExifTags.Base
SEQUENTIAL_FRAMES = (0xC0, 0xC1)
LOST_PIXELS = re.compile(
    r"(?i)premature end|bad \w+ code|instead of RST|inconsistent progression|unsupported marker"
)
LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker")
# Some encoders leave a few bytes after the pixels. Damage leaves as many as it displaced.
HARMLESS_BYTES = 64


class UnreadableImage(UserError):
    """An image that cannot be decoded: `source` names it, and `reason` says why."""

    def __init__(self, source: object, reason: str) -> None:
        super().__init__(f"Cannot read the image {source}: {reason}")
        self.source = str(source)
        self.reason = reason


def open_image(
    source: ImageSource,
    at_least: int | None = None,
    colour_profiles: bool = True,
    strict: bool = True,
) -> Image.Image:
    """The first frame as a loaded, upright RGB image, with transparency flattened on white.

    Args:
        source: a path, a file's bytes, an open binary file, a Pillow image, or a uint8 array of
            [height, width], [height, width, 3] (RGB) or [height, width, 4] (RGBA). It is not
            changed, and a file is left open.
        at_least: the image may come smaller, which is much faster, as long as both sides keep this
            many pixels: a JPEG at 1/2, 1/4 or 1/8 of its size, and a HEIC as its thumbnail.
        colour_profiles: whether to convert from an embedded ICC profile to sRGB.
        strict: whether corrupt JPEG data is an error. If not, the damaged part comes as it may.

    Raises:
        UnreadableImage: with the reason.
    """
    try:
        image = _load(source, at_least, strict)
        with suppress(Exception):  # damaged metadata is no reason to lose the pixels
            ImageOps.exif_transpose(image, in_place=True)
        return to_srgb(image, colour_profiles)
    except MemoryError:
        raise
    except Exception as error:  # the parsers raise many kinds on damaged files
        raise UnreadableImage(_name(source) or "given in memory", failure_reason(error)) from error


def failure_reason(error: Exception) -> str:
    """Why a file could not be read, in words that do not repeat its path."""
    if isinstance(error, Image.DecompressionBombError):
        return "more pixels than Pillow reads in this format; scale it down"
    if isinstance(error, FileNotFoundError):
        return "no such file"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return " ".join(str(error).split()) or "damaged file"


def _name(source: ImageSource) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", "")
    return os.fspath(name) if isinstance(name, str | os.PathLike) else ""


def _load(source: ImageSource, at_least: int | None, strict: bool) -> Image.Image:
    if isinstance(source, Image.Image):
        return source.copy()
    if isinstance(source, np.ndarray):
        return _from_array(source)
    suffix = Path(_name(source)).suffix.lower()
    if isinstance(source, str | os.PathLike):
        _require_regular_file(Path(source))
        with Path(source).open("rb") as file:
            return _decode(file, suffix, at_least, strict)
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), suffix, at_least, strict)
    if isinstance(source, io.TextIOBase):
        raise ValueError("the file is open as text; open it with 'rb'")
    if not hasattr(source, "read"):
        raise ValueError(
            f"it is of type {type(source).__name__}; give a path, bytes, a binary file, "
            "a Pillow image or a NumPy array"
        )
    with suppress(AttributeError, OSError):  # a stream is read from where it stands
        source.seek(0)
    return _decode(io.BytesIO(source.read()), suffix, at_least, strict)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8:
        raise ValueError(f"an array of {array.dtype} has no defined range; give uint8, 0 to 255")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise ValueError(
            f"an array of shape {array.shape} is not one image with its channels last; "
            "give [height, width], [height, width, 3] or [height, width, 4]"
        )
    return Image.fromarray(array)


def _require_regular_file(path: Path) -> None:
    """Refuse a folder, and a pipe, which would block for ever when opened."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        listable = os.access(path, os.R_OK | os.X_OK)
        raise ValueError("a folder, not an image" if listable else "a folder that cannot be listed")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")


def _require_within_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"more than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down")


def _decode(file: BinaryIO, suffix: str, at_least: int | None, strict: bool) -> Image.Image:
    head = file.read(formats.SIGNATURE_BYTES)
    if not head:
        raise ValueError("empty file")
    is_raw = formats.is_tiff(head) and _is_raw_tiff(file, suffix)
    family = formats.RAW if is_raw else formats.format_of(head)
    size = file.seek(0, os.SEEK_END)  # reading with no size copies the data twice
    file.seek(0)
    if head.startswith(b"\xff\xd8\xff"):
        return _decode_jpeg(file.read(size), at_least, strict)
    if head.startswith(b"\x89PNG"):
        parts = containers.png_parts(file.read(size))  # Pillow refuses long or damaged metadata
        image = _decode_with_pillow(io.BytesIO(b"".join(parts.pixels)))
        image.info |= parts.info
        return image
    if formats.is_heif(head):
        return _decode_heif(file.read(size), at_least)
    if family and not family.is_installed():
        raise ValueError(family.advice())
    if family is formats.RAW:
        return _decode_raw(file, at_least)
    if family is formats.JXL:
        return _decode_jxl(file.read(size), at_least, strict)
    return _decode_with_pillow(file)


def _decode_with_pillow(file: BinaryIO, at_least: int | None = None) -> Image.Image:
    image = read_header(file)
    _require_within_limit(*image.size)
    if at_least:  # pillow-heif takes only a thumbnail that decodes and is a scaled copy
        image.draft(None, (at_least, at_least))
    if image.format == "TIFF":  # its reader applies Pillow's limit unless the memory is there
        tags = image.getexif()
        image.im = Image.new(image.mode, (tags[Tag.ImageWidth], tags[Tag.ImageLength])).im
    image.load()
    return image


def read_header(file: BinaryIO) -> Image.Image:
    """The image in `file` with its metadata, before any pixel is decoded."""
    Image.init()
    file.seek(0)
    head = file.read(formats.SIGNATURE_BYTES)
    known = [Image.OPEN[name] for name in PILLOW_FORMATS if name in Image.OPEN]
    readers = [reader for reader, accepts in known if accepts and accepts(head) is True]
    is_heic = formats.HEIC.matches(head)
    if is_heic and formats.HEIC.is_installed():
        from pillow_heif import HeifImageFile

        readers.append(HeifImageFile)
    for reader in readers:
        file.seek(0)
        with suppress(SyntaxError):  # Pillow's word for "not of this format"
            return reader(file, "")
    if is_heic and not formats.HEIC.is_installed():
        raise ValueError(formats.HEIC.advice())
    raise ValueError("not an image in a supported format")


def _decode_heif(data: bytes, at_least: int | None) -> Image.Image:
    hdr = None
    with suppress(Exception):  # the decoder says what is wrong with a damaged file
        hdr = containers.heif_parts(data).info.get("hdr")
    # The thumbnail of an HDR image may be either kind, and need not say which.
    image = _decode_with_pillow(io.BytesIO(data), None if hdr else at_least)
    image.info.pop("xmp", None)  # the container states the orientation, whatever XMP says
    return from_hdr(image, *hdr) if hdr else image


def _is_raw_tiff(file: BinaryIO, suffix: str) -> bool:
    """Whether a TIFF file is a RAW file, of which Pillow would read only the tiny thumbnail."""
    if suffix in formats.FORMAT_OF_SUFFIX:
        return suffix in formats.RAW.suffixes
    file.seek(0)
    (tags := Image.Exif()).load_from_fp(file)
    is_mosaic = tags.get(Tag.PhotometricInterpretation) == 32803
    return is_mosaic or Tag.DNGVersion in tags or (Tag.SubIFDs in tags and Tag.Make in tags)


def _decode_raw(file: BinaryIO, at_least: int | None) -> Image.Image:
    """The embedded preview, which is quick to read, or else the developed sensor data."""
    import rawpy

    try:
        # LibRaw closes a file after an error, such as for a preview that is H.265 or corrupt.
        with suppress(rawpy.LibRawError, ValueError, OSError), rawpy.imread(file) as raw:
            sizes, data = raw.sizes, raw.extract_thumb().data
            if isinstance(data, bytes):
                image = _decode_jpeg(data, at_least, strict=True)
                size = JpegImageFile(io.BytesIO(data)).size  # before any reduction
            else:
                size = (image := Image.fromarray(data)).size
            if max(size) >= min(SMALLEST_PREVIEW, max(sizes.width, sizes.height) // 2):
                image.getexif().setdefault(Tag.Orientation, EXIF_OF_LIBRAW_FLIP.get(sizes.flip, 1))
                return image
        file.seek(0)
        with rawpy.imread(file) as raw:
            _require_within_limit(raw.sizes.raw_width, raw.sizes.raw_height)
            return Image.fromarray(raw.postprocess(half_size=True, use_camera_wb=True))
    except rawpy.LibRawError:
        raise ValueError("a RAW file that is damaged, or of a camera unknown to rawpy") from None


def _decode_jxl(data: bytes, at_least: int | None, strict: bool) -> Image.Image:
    import imagecodecs

    width, height, bits = containers.jxl_header(containers.jxl_parts(data))
    _require_within_limit(width, height)
    if data[0] == 0 and b"jbrd" in dict(containers.boxes(data)):
        # A repacked JPEG comes back whole, with its colour profile, unless its metadata was edited.
        with suppress(RuntimeError, ValueError):
            jpeg = bytes(imagecodecs.jpegxl_decode_jpeg(data, numthreads=1))
            return _decode_jpeg(jpeg, at_least, strict)
    try:
        pixels = imagecodecs.jpegxl_decode(data, index=0, numthreads=1)
    except RuntimeError:
        raise ValueError("a JPEG XL file that is damaged or truncated") from None
    if pixels.dtype.kind == "f":  # in JPEG XL, 1 is white
        pixels = (pixels.clip(0, 1) * 255).round()
    elif bits >= 8:
        pixels = pixels >> (bits - 8)
    else:
        pixels = (pixels * np.float32(255 / (2**bits - 1))).round()
    return Image.fromarray(pixels.astype(np.uint8, copy=False))


def _decode_jpeg(data: bytes, at_least: int | None, strict: bool) -> Image.Image:
    """Decode a JPEG file to the pixels that Pillow would give, so that damage is an error.

    Pillow hides libjpeg's warnings and returns an image that is half grey. simplejpeg wraps the
    same library and reports them, so it decodes, and Pillow reads the header and the rare kinds.
    """
    try:
        header = JpegImageFile(io.BytesIO(data))
    except SyntaxError:
        raise ValueError("a JPEG whose header is damaged or truncated") from None
    _require_within_limit(*header.size)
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
    _start, *segments, scans = containers.jpeg_parts(data).pixels
    tables, scans = [segment for segment in segments if segment[1] < 0xE0], bytes(scans)
    if any(segment[1] in SEQUENTIAL_FRAMES for segment in tables):
        end = 2 + int.from_bytes(scans[2:4])
        scans = scans[: end - 3] + b"\0\x3f\0" + scans[end:]
    return b"".join([data[:2], *tables, scans])
