"""Checked downloads into the cache. One that has a checksum goes on where it stopped."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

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


class Remote(NamedTuple):
    """A file to download. It is checked before it gets its place in the cache, and then trusted."""

    name: str
    urls: Sequence[str]  # tried in order
    checksum: str = ""  # such as "sha256:…"
    size: int = 0  # in bytes, roughly: what to go by if the host states none

    @property
    def path(self) -> Path:
        """Where the cache keeps it, now or later."""
        key = hashlib.sha256(f"{self.name} {self.checksum or self.urls[0]}".encode()).hexdigest()
        return locations.cache() / "downloads" / key[:16] / self.name

    @property
    def _partial(self) -> Path:
        return self.path.parent.with_name(f".{self.path.parent.name}.bytes")

    def fetch(self, read: Callable[[Path], object] | None = None) -> Path:
        """Its `path`, after downloading it if need be.

        With no checksum, the check is `read`, which raises UserError on a damaged file.
        """

        def fill(folder: Path) -> None:
            try:
                retrying(self._in_turn(self._download), received=self._received)
            except DownloadError:
                if not self.checksum:
                    self._partial.unlink(missing_ok=True)
                raise
            file = self._partial.rename(folder / self.name)
            if read and not self.checksum:
                try:
                    read(file)
                except UserError as error:
                    reason = str(error).replace(f"{folder}/", "").rstrip(".")
                    cause = f"The download from {self.urls[0]} was not kept: {reason}"
                    raise DownloadError(cause) from None

        home = self.path.parent
        if home.is_dir() and not any(home.iterdir()):  # deleted to make room
            home.rmdir()
        return build_once(home, fill) / self.name

    def probe(self) -> Size:
        """Ask the hosts how much `fetch` has left to download and to store."""
        whole = retrying(self._in_turn(_stated_size), PROBE_WAITS) or self.size
        remaining = max(0, whole - self._received()) if self.checksum else whole
        unpacked = whole if self.name.lower().endswith(SUFFIXES) else 0
        return Size(remaining, remaining + unpacked)

    def _received(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def _in_turn(self, ask: Callable[[str], Result]) -> Callable[[], Result]:
        """A function for `retrying`, which calls `ask` on each address until one answers.

        A host that has never answered is not asked again, so that having no network shows at once.
        """
        remaining, failures = list(self.urls), dict[str, DownloadError]()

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
                f"Could not download {self.name} from {tried}",
                transient=bool(remaining),
                unreachable=all(error.unreachable for error in failures.values()),
            )

        return attempt

    def _download(self, url: str) -> None:
        """Download the rest of the file from `url`. Delete it if its checksum is wrong."""
        # Only a checksum can show that the pieces of two attempts belong together.
        start = self._received() if self.checksum else 0
        with _requesting(url, TIMEOUTS, start) as response:
            if response.ok:  # else nothing lies past `start`
                first = next(pieces := response.iter_content(PIECE), b"")
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    start = 0
                    _check_beginning(first)  # a login page must not replace what has come
                total = start + int(response.headers.get("Content-Length", 0)) or None
                bar = progress(f"Downloading {self.name}", total, "B", initial=start)
                with bar, self._partial.open("ab" if start else "wb") as file:
                    for piece in chain([first], pieces):
                        bar.update(file.write(piece))
        if self.checksum and not has_checksum(self._partial, self.checksum):
            self._partial.unlink()
            if not start:
                raise DownloadError("wrong checksum")
            self._download(url)


def has_checksum(file: Path, checksum: str) -> bool:
    """Whether `file` has the `checksum`, which reads "ALGORITHM:HEXADECIMAL"."""
    algorithm, _, expected = checksum.partition(":")
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest() == expected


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


def _check_beginning(piece: bytes) -> None:
    start = piece[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        raise DownloadError("a web page in place of the file")
    if not piece:
        raise DownloadError("an empty file")
