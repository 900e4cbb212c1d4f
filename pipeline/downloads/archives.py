"""Tar and zip files, unpacked into the cache."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from pipeline.runtime import locations
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once, private_folder
from pipeline.store.hashes import content_hash
from pipeline.store.space import Space, require_space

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


def is_archive(path: Path) -> bool:
    """Whether `path` is one, by its name: PyTorch checkpoints and .npz files are zip files too."""
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def unpack(archive: Path) -> Path:
    """The folder in the cache that holds the contents of `archive`. Copies of it share one."""
    folder = private_folder("unpacked") / content_hash(archive)
    return build_once(folder, lambda scratch: _extract(archive, scratch))


def _extract(archive: Path, folder: Path) -> None:
    # Images hardly compress, so the contents are about as large as the archive.
    require_space(f"unpacking {archive.name}", [Space(locations.cache(), archive.stat().st_size)])
    extract = _extract_zip if archive.name.lower().endswith(".zip") else _extract_tar
    try:
        extract(archive, folder)
    except tarfile.FilterError as error:
        raise _unsafe(archive, error.tarinfo.name) from error
    except DAMAGE as error:
        raise UserError(
            f"{archive} is damaged, cut short or not an archive. Download or copy it again."
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(
            f"The names in {archive} are not UTF-8. Unpack it yourself and give the folder."
        ) from error
    except RuntimeError as error:  # zipfile's word for a password or an unknown compression
        raise UserError(
            f"{archive} is encrypted or compressed in an unusual way. "
            "Unpack it yourself and give the folder."
        ) from error


def _extract_zip(archive: Path, folder: Path) -> None:
    with (
        zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped,
        progress(f"Unpacking {archive.name}", len(zipped.infolist()), "file") as bar,
    ):
        for member in zipped.infolist():
            _require_inside(archive, member.filename)
            member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
            zipped.extract(member, folder)
            bar.update()


def _extract_tar(archive: Path, folder: Path) -> None:
    with (
        archive.open("rb") as file,
        tarfile.open(fileobj=file) as tar,
        progress(f"Unpacking {archive.name}", archive.stat().st_size, "B", unit_scale=True) as bar,
    ):
        while member := tar.next():
            _require_inside(archive, member.name)
            tar.extract(member, folder, filter="data")
            tar.members.clear()  # type: ignore[attr-defined]  # gigabytes for Places365
            bar.update(file.tell() - bar.n)
        _require_whole(tar)


def _require_whole(tar: tarfile.TarFile) -> None:
    """tarfile takes a cut between members, a damaged header or a run of zeros for the end."""
    if tar.fileobj.tell() - tar.offset < tarfile.BLOCKSIZE:
        raise EOFError
    rest = tar.fileobj.read(LONGEST_PADDING)
    if any(rest[: tarfile.BLOCKSIZE]) or tar.fileobj.read(1):  # gzip checks its sum at the very end
        raise EOFError


def _require_inside(archive: Path, name: str) -> None:
    path = PureWindowsPath(name)  # splits at both kinds of slash
    if path.root or ".." in path.parts:
        raise _unsafe(archive, name)


def _unsafe(archive: Path, name: str) -> UserError:
    return UserError(
        f"{archive} was not unpacked: its member {name!r} points outside the archive or is a "
        "device. Get another copy."
    )
