"""`predict --xmp`: each photo's class as a keyword in the sidecar `photo.jpg.xmp`."""

# Paths are strings here: pathlib takes seconds longer over 200,000 of them.
# ruff: noqa: PTH105, PTH108, PTH110, PTH114, PTH116, PTH118, PTH120, PTH122, PTH123

import errno
import os
import secrets
import shutil
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from pipeline.images.walk import is_image_name
from pipeline.runtime.console import progress
from pipeline.store.atomic import sweep
from pipeline.tagging.outcomes import Outcomes
from pipeline.tagging.xmp.embedded import MAX_XMP_BYTES, embedded_keywords
from pipeline.tagging.xmp.keywords import (
    Keyword,
    has_keywords,
    keyword_of,
    merged,
    retag,
    users_keywords,
)
from pipeline.tagging.xmp.packet import EMPTY_PACKET, BadPacket, Packet, Property

# Not named after the sidecar, whose name may be as long as a name can be.
SCRATCH = ".scene-pipeline-xmp.{}.tmp"
SIDECAR_FOR = Property("http://ns.adobe.com/photoshop/1.0/", "SidecarForExtension", "photoshop")
MAX_CACHED_BYTES = 4096
# A write mostly waits for the disk, which can flush many files in one go.
WRITERS = 16


def write_sidecars(tags: Iterable[tuple[str, str | None]]) -> Counter[str]:
    """Put each photo's class into its sidecar, in place of the one that we put there before.

    Args:
        tags: Each photo's path and its class. With None our keyword is withdrawn.

    Returns:
        The number of sidecars that were "written", "unchanged", "withdrawn", "left alone" (they
        cannot be edited safely) and "not written" (the system refused). A photo without a class
        and without a sidecar is not counted.
    """
    tags = list(tags)
    planner = _Planner()
    outcomes = Outcomes()
    pending: deque[tuple[str, str, Future[None]]] = deque()

    def finish_oldest() -> None:
        photo, outcome, write = pending.popleft()
        with _counting_problems(outcomes, photo):
            write.result()
            outcomes.add(outcome)

    with ThreadPoolExecutor(WRITERS) as pool:
        for photo, label in progress("Writing sidecars", len(tags), "photo", iterable=tags):
            with _counting_problems(outcomes, photo):
                change = planner.plan(photo, label)
                if change.old != change.new:
                    outcome = "written" if label else "withdrawn"
                    pending.append((photo, outcome, pool.submit(_apply, *change)))
                elif change.old is not None:
                    outcomes.add("unchanged")
            if len(pending) > 2 * WRITERS:
                finish_oldest()
        while pending:
            finish_oldest()
    return outcomes.counts


@contextmanager
def _counting_problems(outcomes: Outcomes, photo: str) -> Iterator[None]:
    try:
        yield
    except BadPacket as error:
        outcomes.add_problem("left alone", f"{photo}.xmp", error)
    except OSError as error:
        outcomes.add_problem("not written", f"{photo}.xmp", error)


class _Change(NamedTuple):
    path: str
    old: bytes | None  # None stands for no file
    new: bytes | None


class _Planner:
    def __init__(self) -> None:
        self._real = cache(os.path.realpath)
        self._sweep_once = cache(_sweep)
        self._keyword = cache(lambda label: keyword_of((label or "").split("/")))
        # The sidecars that hold nothing but a class are alike, and are parsed once.
        self._cached_edit = lru_cache(maxsize=8192)(_edit)

    def plan(self, photo: str, label: str | None) -> _Change:
        path = f"{photo}.xmp"
        is_link = os.path.islink(path)
        if is_link and not os.path.exists(path := os.path.realpath(path)):
            raise BadPacket("it is a link that leads nowhere")
        # By its real path, as a second sweep would catch our own writes in progress.
        self._sweep_once(self._real(os.path.dirname(path)))
        keyword = self._keyword(label)
        old = _read(path)
        if old is None and not keyword:
            return _Change(path, None, None)

        base, inherited = _from_lightroom(photo) if old is None else (old, [])
        edit = self._cached_edit if len(base) <= MAX_CACHED_BYTES else _edit
        new, had_keywords = edit(base, keyword, ())
        is_first = old is None or not had_keywords  # from now on it hides the photo's keywords
        if keyword and is_first and (inherited := merged(inherited, embedded_keywords(photo))):
            new, _ = edit(base, keyword, tuple(inherited))
        is_emptied = new == EMPTY_PACKET and new != old and not is_link
        return _Change(path, old, None if is_emptied else new)


def _edit(data: bytes, keyword: Keyword, inherited: tuple[Keyword, ...]) -> tuple[bytes, bool]:
    packet = Packet(data)
    return retag(packet, keyword, inherited), has_keywords(packet)


def _from_lightroom(photo: str) -> tuple[bytes, list[Keyword]]:
    """What a new sidecar starts from, and further keywords for it.

    A program that reads both names stops reading `photo.xmp` once `photo.jpg.xmp` exists, so that
    file is copied. If it belongs to a raw file of the same name, only its keywords are.
    """
    stem, suffix = os.path.splitext(photo)
    with suppress(BadPacket, OSError):
        if not is_image_name(stem) and (data := _read(f"{stem}.xmp")):
            packet = Packet(data)
            keywords = users_keywords(packet)
            if all(f".{owner.lower()}" == suffix.lower() for owner in packet.values(SIDECAR_FOR)):
                return data, keywords
            return EMPTY_PACKET, keywords
    return EMPTY_PACKET, []


def _read(path: str) -> bytes | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
            return None
        raise
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise BadPacket("it is not a regular file")
    if status.st_size > MAX_XMP_BYTES:
        raise BadPacket(f"it is larger than {MAX_XMP_BYTES // 2**20} MB")
    with open(path, "rb") as file:
        return file.read()


def _apply(path: str, old: bytes | None, new: bytes | None) -> None:
    if old is not None and not os.access(path, os.W_OK):
        raise BadPacket("it is read-only")
    if new is None:
        _check_unchanged(path, old, new)
        Path(path).unlink(missing_ok=True)
    else:
        _replace(path, old, new)


def _check_unchanged(path: str, old: bytes | None, new: bytes | None) -> None:
    if _read(path) not in (old, new):
        raise BadPacket("another program has just changed it")


def _replace(path: str, old: bytes | None, new: bytes) -> None:
    """Atomically, with the old file's owner and permissions."""
    scratch = os.path.join(os.path.dirname(path), SCRATCH.format(secrets.token_hex(8)))
    try:
        with open(scratch, "xb") as file:
            if old is not None:
                _copy_permissions(path, scratch)
            file.write(new)
            file.flush()
            os.fsync(file.fileno())
        _check_unchanged(path, old, new)
        os.replace(scratch, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(scratch)
        raise


def _copy_permissions(source: str, target: str) -> None:
    """As far as the user's rights and the file system allow."""
    status = os.stat(source)
    with suppress(OSError):
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with suppress(OSError):
        shutil.copystat(source, target)


def _sweep(folder: str) -> None:
    with suppress(OSError):
        sweep(Path(folder), SCRATCH.format("*"))
