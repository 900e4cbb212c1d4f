"""Which files are images: their suffixes, their first bytes and the extra that each needs."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

SIGNATURE_BYTES = 32


@dataclass(frozen=True)
class Format:
    """A family of image files.

    Args:
        suffixes: in lower case, with the dot.
        signature: a pattern for the first `SIGNATURE_BYTES` bytes.
        name: what messages call it.
        extra: the extra of this package that decodes it, if it needs one.
        package: the distribution that the extra installs.
    """

    suffixes: tuple[str, ...]
    signature: bytes
    name: str = ""
    extra: str = ""
    package: str = ""

    def matches(self, head: bytes) -> bool:
        """Whether a file that begins with `head` has the signature."""
        return re.match(self.signature, head, re.DOTALL) is not None

    def is_installed(self) -> bool:
        """Whether its decoder can be imported."""
        return not self.package or find_spec(self.package.replace("-", "_")) is not None

    def advice(self) -> str:
        """How to get its decoder."""
        return f"{self.name} needs the {self.extra} extra: pip install {self.package}"


TIFF_SIGNATURE = rb"II[*+]\0|MM\0[*+]"
BUILT_IN = Format(
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".jpg_large", ".mpo"),
        *(".jp2", ".jpf", ".jpx", ".j2k", ".j2c", ".png", ".apng", ".gif", ".bmp"),
        *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm"),
    ),
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0\0\0\0|RIFF....WEBP|....ftypavi[fs]|"
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51|P[1-6]\s+[#\d]|" + TIFF_SIGNATURE,
)
HEIC = Format(
    (".heic", ".heif", ".hif"),
    rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    *("HEIC", "heic", "pillow-heif"),
)
JXL = Format((".jxl",), rb"\xff\x0a|\0\0\0\x0cJXL ", "JPEG XL", "jxl", "imagecodecs")
# Most makers write a TIFF file, which only its suffix or its tags tell from an ordinary one.
RAW = Format(
    (
        *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq"),
        *(".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw"),
        *(".rw2", ".rwl", ".sr2", ".srf", ".srw"),
    ),
    rb"II\*\0....(CR|IIII)|....ftypcrx |II\x1a\0\0\0HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILM|\0MRM",
    *("RAW", "raw", "rawpy"),
)
FORMATS = (BUILT_IN, HEIC, JXL, RAW)
FORMAT_OF_SUFFIX = {suffix: family for family in FORMATS for suffix in family.suffixes}


def format_of(head: bytes) -> Format | None:
    """The family of a file that begins with `head`, or None if it is no image."""
    return next((family for family in reversed(FORMATS) if family.matches(head)), None)


def is_heif(head: bytes) -> bool:
    """Whether a file that begins with `head` is HEIC or AVIF."""
    return HEIC.matches(head) or head.startswith(b"ftypavi", 4)


def is_tiff(head: bytes) -> bool:
    """Whether a file that begins with `head` is a TIFF, as most RAW files are too."""
    return re.match(TIFF_SIGNATURE, head) is not None
