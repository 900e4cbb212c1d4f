"""Checked downloads into the cache. One that has a checksum goes on where it stopped."""

import hashlib
from collections.abc import Callable, Sequence
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import Any

from pipeline.runtime import locations
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once

TIMEOUTS = (15, 60)  # seconds to connect, and to wait for more bytes


class DownloadError(UserError):
    """No address gave the file."""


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
        _try_each(urls, partial, folder / name, checksum)
        if read and not checksum:
            try:
                read(folder / name)
            except UserError as error:
                reason = str(error).replace(f"{folder}/", "")
                raise DownloadError(f"The download from {urls[0]} was not kept: {reason}") from None

    file = cached_path(urls, name, checksum)
    if file.parent.is_dir() and not any(file.parent.iterdir()):  # deleted to make room
        file.parent.rmdir()
    partial = file.parent.with_name(f".{file.parent.name}.bytes")
    build_once(file.parent, fill)
    return file


def cached_path(urls: Sequence[str], name: str, checksum: str | None = None) -> Path:
    """Where `fetch` keeps the file of these `urls`, `name` and `checksum`, now or later."""
    key = hashlib.sha256(f"{name} {checksum or urls[0]}".encode()).hexdigest()[:16]
    return locations.cache() / "downloads" / key / name


def _try_each(urls: Sequence[str], partial: Path, file: Path, checksum: str | None) -> None:
    failures = []
    for url in urls:
        # Only a checksum can show that the pieces of two attempts belong together.
        resumes = bool(checksum) and partial.exists()
        failure = _attempt(url, partial, file.name, checksum, resumes)
        if failure and resumes and not partial.exists():
            failure = _attempt(url, partial, file.name, checksum, resumes=False)
        if failure is None:
            partial.rename(file)
            return
        failures.append(f"{url} ({failure})")
    if not checksum:
        partial.unlink(missing_ok=True)
    raise DownloadError(
        f"Could not download {file.name} from {' or '.join(failures)}. "
        "Check the connection and try again."
    )


def _attempt(url: str, partial: Path, name: str, checksum: str | None, resumes: bool) -> str | None:
    """Returns what went wrong, if anything did. Bytes that are known to be wrong are removed."""
    import requests  # here, as most commands find everything in the cache

    start = partial.stat().st_size if resumes else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUTS) as response:
            if not (start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
                if not response.ok:
                    return f"HTTP {response.status_code}"
                if fault := _receive(response, partial, name, start):
                    return fault
    except requests.exceptions.ChunkedEncodingError:
        return "cut short"
    except requests.RequestException:
        return "no answer"
    if checksum and not has_checksum(partial, checksum):
        partial.unlink()
        return "wrong checksum"
    return None


def _receive(response: Any, partial: Path, name: str, start: int) -> str | None:
    pieces = response.iter_content(1 << 16)
    first = next(pieces, b"")
    if response.status_code != HTTPStatus.PARTIAL_CONTENT:
        start = 0
        if fault := _fault_in_beginning(first):  # a login page must not replace what has come
            return fault
    total = start + int(response.headers.get("Content-Length", 0)) or None
    with (
        partial.open("ab" if start else "wb") as file,
        progress(f"Downloading {name}", total, "B", unit_scale=True, initial=start) as bar,
    ):
        for piece in chain([first], pieces):
            bar.update(file.write(piece))
    return None


def _fault_in_beginning(piece: bytes) -> str | None:
    start = piece[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        return "a web page in place of the file"
    return None if piece else "an empty file"


def has_checksum(file: Path, checksum: str) -> bool:
    """Whether `file` has the `checksum`, which reads "ALGORITHM:HEXADECIMAL"."""
    algorithm, _, expected = checksum.partition(":")
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest() == expected
