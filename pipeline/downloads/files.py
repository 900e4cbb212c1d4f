"""Checked downloads into the cache. One that has a checksum goes on where it stopped."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import Any

from pipeline.downloads.archives import SUFFIXES
from pipeline.downloads.base import (
    PROBE_WAITS,
    TRANSIENT_STATUSES,
    DownloadError,
    Result,
    Size,
    retrying,
)
from pipeline.runtime import locations
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once

TIMEOUTS = (10, 60)  # seconds to connect, and to wait for more bytes
PROBE_TIMEOUTS = (10, 20)
PIECE = 1 << 16


def fetch(
    urls: Sequence[str],
    name: str,
    checksum: str | None = None,
    read: Callable[[Path], object] | None = None,
) -> Path:
    """A file in the cache, downloaded if it is not there.

    A file is checked before it gets its place in the cache, and is trusted from then on.

    Args:
        urls: addresses to try in order.
        name: the file's name.
        checksum: such as "sha256:…".
        read: the check if there is no checksum. It raises UserError on a damaged file.
    """

    def fill(folder: Path) -> None:
        attempt = _in_turn(urls, name, lambda url: _download(url, partial, name, checksum))
        try:
            retrying(attempt, received=lambda: _size_of(partial))
        except DownloadError:
            if not checksum:
                partial.unlink(missing_ok=True)
            raise
        partial.rename(folder / name)
        if read and not checksum:
            try:
                read(folder / name)
            except UserError as error:
                reason = str(error).replace(f"{folder}/", "").rstrip(".")
                raise DownloadError(f"The download from {urls[0]} was not kept: {reason}") from None

    file = cached_path(urls, name, checksum)
    if file.parent.is_dir() and not any(file.parent.iterdir()):  # deleted to make room
        file.parent.rmdir()
    partial = _partial_path(file)
    build_once(file.parent, fill)
    return file


def probe(urls: Sequence[str], name: str, checksum: str | None = None, expected: int = 0) -> Size:
    """Ask the hosts how much `fetch(urls, name, checksum)` has left to download and to store.

    `expected` is the size to go by if the host states none.
    """
    whole = retrying(_in_turn(urls, name, _stated_size), PROBE_WAITS) or expected
    received = _size_of(_partial_path(cached_path(urls, name, checksum))) if checksum else 0
    remaining = max(0, whole - received)
    unpacked = whole if name.lower().endswith(SUFFIXES) else 0
    return Size(remaining, remaining + unpacked)


def cached_path(urls: Sequence[str], name: str, checksum: str | None = None) -> Path:
    """Where `fetch` keeps the file of these `urls`, `name` and `checksum`, now or later."""
    key = hashlib.sha256(f"{name} {checksum or urls[0]}".encode()).hexdigest()[:16]
    return locations.cache() / "downloads" / key / name


def has_checksum(file: Path, checksum: str) -> bool:
    """Whether `file` has the `checksum`, which reads "ALGORITHM:HEXADECIMAL"."""
    algorithm, _, expected = checksum.partition(":")
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest() == expected


def _partial_path(file: Path) -> Path:
    return file.parent.with_name(f".{file.parent.name}.bytes")


def _size_of(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _in_turn(urls: Sequence[str], name: str, ask: Callable[[str], Result]) -> Callable[[], Result]:
    """A function for `retrying`, which calls `ask` on each of `urls` until one gives `name`.

    A host that has never answered is not asked again, so that having no network shows at once.
    """
    remaining, failures = list(urls), dict[str, DownloadError]()

    def attempt() -> Result:
        for url in list(remaining):
            try:
                return ask(url)
            except DownloadError as error:
                if not (error.transient or (error.unreachable and url in failures)):
                    remaining.remove(url)
                failures[url] = error
        tried = " or ".join(f"{url} ({error.cause})" for url, error in failures.items())
        raise DownloadError(
            f"Could not download {name} from {tried}",
            transient=bool(remaining),
            unreachable=all(error.unreachable for error in failures.values()),
        )

    return attempt


@contextmanager
def _requesting(url: str, timeouts: tuple[int, int], start: int = 0) -> Iterator[Any]:
    """The response from byte `start` on. Failures within the block become DownloadErrors too."""
    import requests  # here, as most commands find everything in the cache
    from urllib3.exceptions import MaxRetryError

    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=timeouts) as response:
            status = response.status_code
            is_complete = start and status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
            if not (response.ok or is_complete):
                raise DownloadError(f"HTTP {status}", transient=status in TRANSIENT_STATUSES)
            yield response
    except requests.RequestException as error:
        if not (error.args and isinstance(error.args[0], MaxRetryError)):  # it had connected
            raise DownloadError("cut short", transient=True) from error
        if isinstance(error, requests.exceptions.SSLError):
            raise DownloadError("no secure connection") from error
        raise DownloadError("no answer", unreachable=True) from error


def _stated_size(url: str) -> int:
    """The size that the host states. It uses GET, as HEAD may be refused and hides login pages."""
    with _requesting(url, PROBE_TIMEOUTS) as response:
        _check_beginning(next(response.iter_content(512), b""))
        return int(response.headers.get("Content-Length", 0))


def _download(url: str, partial: Path, name: str, checksum: str | None) -> None:
    """Download the rest of the file `partial` from `url`. Delete it if its checksum is wrong."""
    # Only a checksum can show that the pieces of two attempts belong together.
    start = _size_of(partial) if checksum else 0
    with _requesting(url, TIMEOUTS, start) as response:
        if response.ok:  # else nothing lies past `start`
            first = next(pieces := response.iter_content(PIECE), b"")
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                start = 0
                _check_beginning(first)  # a login page must not replace what has come
            total = start + int(response.headers.get("Content-Length", 0)) or None
            bar = progress(f"Downloading {name}", total, "B", unit_scale=True, initial=start)
            with bar, partial.open("ab" if start else "wb") as file:
                for piece in chain([first], pieces):
                    bar.update(file.write(piece))
    if checksum and not has_checksum(partial, checksum):
        partial.unlink()
        if not start:
            raise DownloadError("wrong checksum")
        _download(url, partial, name, checksum)


def _check_beginning(piece: bytes) -> None:
    start = piece[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        raise DownloadError("a web page in place of the file")
    if not piece:
        raise DownloadError("an empty file")
