"""`predict --xmp`: each image's class and tags as keywords in the sidecar `photo.jpg.xmp`.

Photo programs stop reading an image's other metadata once it has this sidecar, so a new sidecar
starts as a copy of that metadata.
"""

import os
import re
import shutil
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from pipeline.images.walk import is_image_name
from pipeline.runtime.console import progress
from pipeline.store.atomic import replacing
from pipeline.tagging.output import Outcomes
from pipeline.tagging.xmp import darktable, keywords
from pipeline.tagging.xmp.embedded import embedded_metadata
from pipeline.tagging.xmp.packet import EMPTY, MAX_BYTES, BadPacket, Packet

SCRATCH = re.compile(r"\.(.+\.xmp\.\d+|scene-pipeline-xmp\.\w+)\.tmp")  # of `replacing`, or of 0.2
VERSION_SIDECAR = re.compile(r"(.+)_\d{2,4}(\.[^.]+)\.xmp")  # darktable's photo_01.jpg.xmp
# Besides keywords: edits that darktable would apply a second time, and data about the file's bytes.
NOT_COPIED = (
    r"}(subject|hierarchicalSubject|TagsList|SidecarForExtension|HasExtendedXMP|Thumbnails)$"
    r"|scene-pipeline|darktable.sf.net/}(?!colorlabels)|ns.google.com/photos/(?!1.0/panorama)"
)
MAX_CACHED_BYTES = 4096
WRITERS = 16  # a write mostly waits for the disk, which can flush many files in one go


def write_sidecars(
    tags: Iterable[tuple[str, Collection[str]]],
    scope: Collection[str] | None,
    outcomes: Outcomes | None = None,
) -> Counter[str]:
    """Bring each image's keywords up to date. Raises a UserError if no sidecar could be written.

    Args:
        tags: each image's path, and the names of its class and tags.
        scope: the names that the command speaks for. Our other keywords stay, unless it is None.
        outcomes: takes the problems, for a caller that shows them itself.

    Returns:
        The number of sidecars "written", "unchanged", "withdrawn", "left alone" (they cannot be
        edited safely) and "not written" (the system refused), and of keywords in `Outcomes.OTHERS`.
    """
    tags, editor, outcomes = list(tags), _Editor(scope), outcomes or Outcomes()
    pending: deque[tuple[str, str, Future[None]]] = deque()

    def finish_writes(left: int) -> None:
        while len(pending) > left:
            path, outcome, write = pending.popleft()
            with outcomes.attempt("not written", path):
                write.result()
                outcomes.counts[outcome] += 1

    with ThreadPoolExecutor(WRITERS) as pool:
        for image, names in progress("Writing sidecars", len(tags), "image", iterable=tags):
            for path in editor.sidecars_of(image):
                with outcomes.attempt("not written", path):
                    old = _read(path)
                    new, others = editor.edit(image, old, names)
                    outcomes.counts[Outcomes.OTHERS] += others
                    if new != old:
                        outcome = "written" if names else "withdrawn"
                        pending.append((path, outcome, pool.submit(_write, path, old, new)))
                    elif old is not None:
                        outcomes.counts["unchanged"] += 1
            finish_writes(2 * WRITERS)
        finish_writes(0)
    return outcomes.require("No sidecar could be written", "written", "withdrawn", "unchanged")


class _Editor:
    """Works out the new content of sidecars, for one command."""

    def __init__(self, scope: Collection[str] | None) -> None:
        self._keyword = cache(keywords.keyword_of)
        self._scope = None if scope is None else set(map(self._keyword, scope))
        self._now = time.time_ns() // 1000
        self._edited = darktable.edited_images()
        self._real, self._list = cache(os.path.realpath), cache(_list_sidecars)
        # Sidecars that hold nothing but our keywords are alike, and are parsed once.
        self._cached_edit = lru_cache(maxsize=8192)(self._edit)

    def sidecars_of(self, image: str) -> list[str]:
        """The path of the sidecar of `image`, and those of its other versions in darktable."""
        folder, name = os.path.split(image)
        versions = self._list(self._real(folder))[1].get(name, [])
        return [f"{image}.xmp", *(os.path.join(folder, version) for version in versions)]

    def edit(self, image: str, old: bytes | None, names: Iterable[str]) -> tuple[bytes | None, int]:
        """The sidecar's new content, or None for no file, and our keywords outside the scope."""
        wanted = tuple(map(self._keyword, names))
        if old is None and not wanted:
            return None, 0
        folder, name = os.path.split(image)
        stem, listed = os.path.splitext(name)[0], self._list(self._real(folder))[0]
        spellings = [f"{name}.XMP"] + [f"{stem}.xmp", f"{stem}.XMP"] * (not is_image_name(stem))
        paths = [os.path.join(folder, spelling) for spelling in spellings if spelling in listed]
        edit = self._cached_edit if len(old or b"") <= MAX_CACHED_BYTES else self._edit
        new, others, up_to = edit(old, wanted)
        if any(os.stat(path).st_ctime_ns // 1000 > up_to for path in (image, *paths)):
            sources = [(image, packet) for packet in embedded_metadata(image) if packet.names()]
            for path in reversed(paths):
                with suppress(BadPacket):
                    sources.insert(0, (path, Packet(_read(path) or b"")))
            if sources:
                new, others, _ = self._edit(old, wanted, sources)
        is_edited = (self._real(folder), name) in self._edited
        if new != old and is_edited and b"darktable:history" not in (old or b""):
            raise BadPacket(
                "darktable would lose its edits of this image, which are only in its database. "
                'Select the image there, and use "write sidecar files" first'
            )
        return new, others

    def _edit(
        self, old: bytes | None, wanted: tuple[str, ...], sources: Sequence[tuple[str, Packet]] = ()
    ) -> tuple[bytes | None, int, float]:
        """Edit a sidecar, given the image's other metadata as `sources`, each with its file.

        Returns as `edit` does, and the time before which a change to a source is of no account.
        """
        packet = Packet(EMPTY if old is None else old)
        written, is_released = keywords.written_at(packet), keywords.is_from_release(packet)
        if not (wanted or written or is_released):
            return old, 0, float("inf")
        packets = [each for _, each in sources]
        found, known = keywords.users_keywords(*packets), packet.values(keywords.COPIED)
        # Immich would prefer the image's own TagsList to the fields of a sidecar without one.
        embedded = [each for path, each in sources if not path.lower().endswith(".xmp")]
        tags_list = any(each.values(keywords.TAGS_LIST) for each in embedded)
        if is_released:  # it copied keywords from everywhere but a file ending in .XMP
            known = keywords.users_keywords(*(p for path, p in sources if path[-4:] != ".XMP"))
            keywords.mend_tags_list(packet, tags_list)
            darktable.mend_rating(packet, keywords.TAGGED_AS, packets)
        elif not written and any(map(packet.values, (keywords.HIERARCHY, keywords.TAGS_LIST))):
            known = found  # the user's sidecar takes precedence over them already
        for each in packets if old is None or is_released else ():
            packet.fill_from(each, NOT_COPIED)
        inherited = [keyword for keyword in found if keyword not in known]
        others = keywords.retag(packet, wanted, self._scope, inherited, tags_list)

        if not any(map(packet.values, (keywords.TAGGED_AS, keywords.WITHDRAWN))):
            packet.put(keywords.COPIED, [])
            packet.put(keywords.WRITTEN, [])
        elif packet.is_changed or not written:
            packet.put(keywords.COPIED, known + found)
            packet.put(keywords.WRITTEN, [str(self._now)], None)
            darktable.mark(packet, self._now)
        if not packet.is_changed:
            return old, others, written
        return bytes(packet) if packet.names() else None, others, written


def _list_sidecars(folder: str) -> tuple[set[str], dict[str, list[str]]]:
    """The sidecars in `folder`, and the versions' sidecars by image. Removes old scratch files."""
    names: set[str] = set()
    versions: dict[str, list[str]] = {}
    with suppress(OSError):
        names = set(os.listdir(folder))
    for name in names:
        if SCRATCH.fullmatch(name):
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))
        elif (match := VERSION_SIDECAR.fullmatch(name)) and name[:-4] not in names:
            versions.setdefault(match[1] + match[2], []).append(name)
    return {name for name in names if name.endswith((".xmp", ".XMP"))}, versions


def _read(path: str) -> bytes | None:
    if not os.path.lexists(path):
        return None
    if not os.path.isfile(path):  # opening a pipe would wait for ever
        raise BadPacket("it is not a regular file, or a link to one")
    if os.path.getsize(path) > MAX_BYTES:
        raise BadPacket(f"it is larger than {MAX_BYTES // 2**20} MB")
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, old: bytes | None, new: bytes | None) -> None:
    """Replace `old` by `new` atomically, with the old file's owner and permissions."""
    if old is not None and not os.access(path, os.W_OK):
        raise BadPacket("it is read-only")
    if new is None and not os.path.islink(path) and _read(path) == old:
        return os.unlink(path)
    target = Path(os.path.realpath(path) if os.path.islink(path) else path)
    with replacing(target) as scratch, scratch.open("xb") as file:
        if old is not None:
            with suppress(OSError):  # the user's rights or the file system may not allow it
                shutil.copystat(path, scratch)
                os.chown(scratch, -1, os.stat(path).st_gid)
                os.chown(scratch, os.stat(path).st_uid, -1)
        file.write(new or EMPTY)
        file.flush()
        os.fsync(file.fileno())  # the slow part, so it comes before the check
        if _read(path) not in (old, new):
            raise BadPacket("another program has just changed it")
