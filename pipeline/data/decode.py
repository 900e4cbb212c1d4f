"""The one decoder: any ordinary image file becomes upright 8-bit RGB."""

import io
import os
import stat
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pipeline.runtime.errors import UserError

ImageSource = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray
MAX_PIXELS = 250_000_000
TOO_LARGE = f"more than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
# Named one by one, as some of Pillow's other formats (EPS) start an outside program.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "HEIF")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# Pillow's own limit refuses a 200 MP phone photo. Its warnings on size and metadata name no file.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class UnreadableImage(UserError):
    def __init__(self, source: object, reason: str) -> None:
        super().__init__(f"Cannot read the image {source}: {reason}")
        self.source = str(source)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """Lets a worker process hand the error to its parent."""
        return type(self), (self.source, self.reason)


def open_image(
    source: ImageSource, at_least: int | None = None, colour_profiles: bool = True
) -> Image.Image:
    """The first frame as upright RGB, with transparency flattened on white."""
    try:
        if isinstance(source, np.ndarray):
            return _upright_rgb(Image.fromarray(source))
        if isinstance(source, Image.Image):
            return _upright_rgb(source.copy())
        if isinstance(source, str | os.PathLike):
            _require_regular_file(Path(source))
            with Path(source).open("rb") as file:
                return _decode_file(file, at_least)
        data = source if isinstance(source, bytes) else source.read()
        return _decode_file(io.BytesIO(data), at_least)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        name = source if isinstance(source, str | os.PathLike) else "given in memory"
        raise UnreadableImage(name, failure_reason(error)) from error


def failure_reason(error: Exception) -> str:
    """Why a file could not be read, in words that do not repeat its path."""
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE
    if isinstance(error, FileNotFoundError):
        return "no such file"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return " ".join(str(error).split()) or "damaged file"


def _decode_file(file: BinaryIO, at_least: int | None) -> Image.Image:
    image = _read_header(file)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(TOO_LARGE)
    if at_least and image.format in ("JPEG", "MPO"):
        image.draft("RGB", (at_least, at_least))
    image.load()
    return _upright_rgb(image)


def _require_regular_file(path: Path) -> None:
    """Checked before opening, because opening a pipe would wait for ever."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        listable = os.access(path, os.R_OK | os.X_OK)
        raise ValueError("a folder, not an image" if listable else "a folder that cannot be listed")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")
    if status.st_size == 0:
        raise ValueError("empty file")


def _read_header(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_installed_formats())
    except UnidentifiedImageError:
        file.seek(4)
        is_heif = file.read(4) == b"ftyp" and file.read(4) in HEIF_BRANDS
        if is_heif and "HEIF" not in _installed_formats():
            raise ValueError("HEIC needs the heic extra: pip install pillow-heif") from None
        raise ValueError("not an image in a supported format") from None


@cache
def _installed_formats() -> tuple[str, ...]:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in FORMATS if name in Image.OPEN)


def _upright_rgb(image: Image.Image) -> Image.Image:
    # The pixels are loaded by now, and damaged metadata is no reason to lose them.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no defined range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        return _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white."""
    values = np.asarray(image)
    if values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("32-bit pixels have no defined range; save it with 8 or 16 bits")
    return Image.fromarray((values >> 8).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(rgba, mask=rgba)
    return flat
