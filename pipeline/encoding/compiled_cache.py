"""Compiled nets in the cache: whole, undamaged, the user's own, and of a bounded size.

Each has a folder `compiled/net-KEY`, with its library and a description that holds a checksum.
"""

import grp
import json
import os
import pwd
import shlex
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.encoding.compiled_net import CompiledNet
from pipeline.runtime import locations
from pipeline.runtime.console import log
from pipeline.store.cache import may_write
from pipeline.store.checksums import crc32_of
from pipeline.store.locks import wait_lock

LIMIT_BYTES = 2_000_000_000  # a library is as large as its weights: 100 MB for ResNet-50
LIBRARY, DESCRIPTION = "net.so", "net.json"

# Writes LIBRARY into a folder, where it may leave other files. Returns CompiledNet's shapes.
Build = Callable[[Path], dict[str, Any]]


def is_cached(key: str) -> bool:
    """Whether a net was compiled under `key`. It may have been damaged since."""
    return is_private(_entry(key) / LIBRARY)


def load_or_build(key: str, build: Build) -> CompiledNet:
    """The net that was compiled under `key`. If there is none, `build` makes it."""
    entry = _entry(key)
    if net := _load(entry):
        return net
    if not _can_keep(entry.parent):
        with TemporaryDirectory() as scratch:
            return CompiledNet(Path(scratch, LIBRARY), **build(Path(scratch)))
    with wait_lock(entry.with_name(".lock"), "compiling a net"):
        if net := _load(entry):  # another process made it meanwhile
            return net
        if entry.exists():
            log(f"{entry} is damaged. It is compiled again.")
            shutil.rmtree(entry)
        shapes = _write(entry, build)
        _evict(entry)
        return CompiledNet(entry / LIBRARY, **shapes)


def is_private(path: Path) -> bool:
    """Whether `path`, which has no links, exists and only this user or root can replace it."""
    for part in (path, *path.parents):
        try:
            status = part.lstat()
        except OSError:
            return False
        writable = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
        )
        sticky = part != path and status.st_mode & stat.S_ISVTX  # as /tmp: entries are the owner's
        if status.st_uid not in (0, os.geteuid()) or (writable and not sticky):
            return False
    return True


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of their own, and let it write their files."""
    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user}


def _entry(key: str) -> Path:
    return Path(os.path.realpath(locations.cache() / "compiled"), f"net-{key}")


def _can_keep(root: Path) -> bool:
    if not may_write():
        return False
    with suppress(OSError):
        root.mkdir(mode=0o700, parents=True)
    if is_private(root) and os.access(root, os.W_OK):
        return True
    log(
        f"The compiled net is not kept, as {root} is read-only or other users can change it. "
        "To keep it, set PIPELINE_CACHE to a folder of your own."
    )
    return False


def _load(entry: Path) -> CompiledNet | None:
    if not (is_private(entry / LIBRARY) and is_private(entry / DESCRIPTION)):
        return None
    try:
        description = json.loads((entry / DESCRIPTION).read_bytes())
        shapes = description["shapes"]
        if description["crc32"] != _checksum(entry.name, entry / LIBRARY, shapes):
            return None
        net = CompiledNet(entry / LIBRARY, **shapes)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if may_write():
        with suppress(OSError):
            os.utime(entry)  # the nets that were used last are kept longest
    return net


def _checksum(name: str, library: Path, shapes: dict[str, Any]) -> int:
    return crc32_of([library], json.dumps([name, shapes]).encode())


def _write(entry: Path, build: Build) -> dict[str, Any]:
    # The name is fixed, so each attempt clears away what a killed one left, of any net.
    scratch = entry.with_name(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    try:
        finished = scratch / "finished"
        finished.mkdir(mode=0o700)
        # Inductor does not quote paths for the compiler, so it cannot work under one with a space.
        place = scratch if shlex.quote(str(scratch)) == str(scratch) else None
        with TemporaryDirectory(dir=place) as work:
            shapes = build(Path(work))
            library = finished / LIBRARY
            shutil.move(Path(work, LIBRARY), library)
        description = {"shapes": shapes, "crc32": _checksum(entry.name, library, shapes)}
        (finished / DESCRIPTION).write_text(json.dumps(description))
        for file in finished.iterdir():
            file.chmod(0o600)
        finished.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return shapes


def _evict(newest: Path) -> None:
    """Delete the nets that were used longest ago, down to the limit. Running ones are unharmed."""
    size = 0
    entries = newest.parent.glob("net-*/")
    for entry in sorted(entries, key=lambda e: (e == newest, e.stat().st_mtime), reverse=True):
        size += sum(file.stat().st_size for file in entry.iterdir())
        if size > LIMIT_BYTES and entry != newest:
            shutil.rmtree(entry)
