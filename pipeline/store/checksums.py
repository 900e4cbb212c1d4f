"""A CRC-32 of a whole file, kept as text inside that file. It covers descriptions and tensors.

In safetensors and ONNX a writer puts PLACEHOLDER into the metadata, and `seal` fills it in. HDF5
can loop for ever on a damaged file, so there the checksum is in the user block, which is read
without that library.
"""

import mmap
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# As many bytes as a checksum's text. It is not ASCII, so no JSON of users' names can hold it.
PLACEHOLDER = "crc32:¿¿¿¿"
USER_BLOCK = 512
HDF5_SIGNATURE = b"\x89HDF"
_OPEN_FLAGS = slice(USER_BLOCK + 20, USER_BLOCK + 24)  # set while a user has the file open
_LAYOUT_END = 1 << 16  # a shard's groups, attributes and dataset headers lie before this byte


def seal(content: bytes) -> bytearray:
    """A file's `content`, with its checksum in the place of PLACEHOLDER."""
    sealed, start = bytearray(content), content.index(PLACEHOLDER.encode())
    place = slice(start, start + len(PLACEHOLDER.encode()))
    sealed[place] = _checksum(memoryview(content), place)
    return sealed


def matches(path: Path, checksum: str) -> bool:
    """Whether the file at `path`, whose metadata states `checksum`, is as `seal` left it."""
    stated = checksum.encode(errors="replace")
    with mapped(path) as content, memoryview(content) as view:
        start = content.find(stated)
        return start >= 0 and _checksum(view, slice(start, start + len(stated))) == stated


def seal_hdf5(content: memoryview) -> memoryview:
    """Write two checksums into the user block of `content`: of its beginning, and of all of it."""
    text = b"%s %s\n" % (_hdf5_checksum(content, _LAYOUT_END), _hdf5_checksum(content, None))
    content[: len(text)] = text
    return content


def hdf5_matches(path: Path, whole: bool) -> bool:
    """Whether the beginning of the file `path`, or the `whole` of it, is as `seal_hdf5` left it."""
    if path.stat().st_size < USER_BLOCK:
        return False
    with mapped(path) as content, memoryview(content) as view:
        return _hdf5_checksum(view, None if whole else _LAYOUT_END) in content[:USER_BLOCK]


def _hdf5_checksum(content: memoryview, end: int | None) -> bytes:
    return _checksum(content[:end], _OPEN_FLAGS, USER_BLOCK)


def _checksum(content: memoryview, left_out: slice, start: int = 0) -> bytes:
    before = zlib.crc32(content[start : left_out.start])
    return b"crc32:%08x" % zlib.crc32(content[left_out.stop :], before)


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    """The bytes of the file `path`, which is not empty, without reading them all."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
