"""Tar and zip files, unpacked into the cache."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from pipeline.runtime import locations
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once, private_folder
from pipeline.store.hashes import content_hash
from pipeline.store.space import Space, format_size, require_space

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    KeyError,  # a hard link to a member that is not there
)
LONGEST_PADDING = 1 << 16  # after a tar's last member
# An archive may unpack to this multiple of its size, or to so many bytes if that is more.
MOST_GROWTH, SMALL_ENOUGH = 20, 100_000_000


def is_archive(path: Path) -> bool:
    """Whether `path` is named like an archive. By content, PyTorch checkpoints would be too."""
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def unpack(archive: Path) -> Path:
    """The folder in the cache that holds the contents of `archive`. Copies of it share one."""
    folder = private_folder("unpacked") / content_hash(archive)
    return build_once(folder, lambda scratch: extract(archive, scratch))


def extract(archive: Path, folder: Path) -> None:
    """Write the contents of `archive` into `folder`, unless it is damaged or unsafe."""
    # Images hardly compress, so the contents are about as large as the archive.
    size = archive.stat().st_size
    require_space(f"unpacking {archive.name}", [Space(locations.cache(), size)])
    limit, total = max(SMALL_ENOUGH, MOST_GROWTH * size), 0
    members = _zip_members if archive.name.lower().endswith(".zip") else _tar_members
    try:
        for name, length in members(archive, folder):
            path = PureWindowsPath(name)  # splits at both kinds of slash
            if path.root or ".." in path.parts:
                raise _unsafe(archive, name)
            if (total := total + length + tarfile.BLOCKSIZE) > limit:  # empty files count too
                raise UserError(
                    f"{archive} would unpack to more than {format_size(limit)} and {MOST_GROWTH} "
                    "times its size. If you trust it, unpack it yourself and give the folder."
                )
    except tarfile.FilterError as error:
        raise _unsafe(archive, error.tarinfo.name) from error
    except DAMAGE as error:
        raise UserError(
            f"{archive} is damaged, cut short or not an archive. Download or copy it again."
        ) from error
    except (UnicodeDecodeError, RuntimeError) as error:
        raise UserError(
            f"{archive} is encrypted, compressed in an unusual way, or has names that are not "
            "UTF-8. Unpack it yourself and give the folder."
        ) from error


def _zip_members(archive: Path, folder: Path) -> Iterator[tuple[str, int]]:
    """Yield each member's name and size for checking, then write them all to `folder`."""
    with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:
        members = zipped.infolist()
        yield from ((member.filename, member.file_size) for member in members)
        for member in progress(f"Unpacking {archive.name}", len(members), "file", iterable=members):
            member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
            zipped.extract(member, folder)


def _tar_members(archive: Path, folder: Path) -> Iterator[tuple[str, int]]:
    """Yield each member's name and size for checking, then write that member to `folder`."""
    with (
        archive.open("rb") as file,
        tarfile.open(fileobj=file) as tar,
        progress(f"Unpacking {archive.name}", archive.stat().st_size, "B") as bar,
    ):
        while member := tar.next():
            yield member.name, member.size
            tar.extract(member, folder, filter="data")
            tar.members.clear()  # type: ignore[attr-defined]  # gigabytes for Places365
            bar.update(file.tell() - bar.n)
        # tarfile takes a cut between members, a damaged header or a run of zeros for the end.
        is_cut = tar.fileobj.tell() - tar.offset < tarfile.BLOCKSIZE
        rest = tar.fileobj.read(LONGEST_PADDING)
        if is_cut or any(rest[: tarfile.BLOCKSIZE]) or tar.fileobj.read(1):  # gzip's sum comes last
            raise EOFError


def _unsafe(archive: Path, name: str) -> UserError:
    return UserError(
        f"{archive} was not unpacked: its member {name!r} points outside the archive or is a "
        "device. Get another copy."
    )
