"""Fetching images with fsspec. The cache remembers each version's image hash, to fetch it once."""

import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pipeline.downloads.base import TRANSIENT_STATUSES, DownloadError, retrying
from pipeline.images.identity import hashes_of
from pipeline.runtime.addresses import is_address, without_credentials
from pipeline.runtime.batches import checking
from pipeline.runtime.errors import UserError
from pipeline.store.cache import Table
from pipeline.store.hashes import BATCH, sha256

MOST_BYTES, MOST_SECONDS = 250_000_000, 60  # of one image
WAITS = (1, 4)  # seconds before each further attempt
AHEAD = 16  # requests at a time
UNFETCHED = "?"  # begins the stand-in for a hash that only a fetch can give
# What file systems call an object's version, the most exact first.
VERSIONS = ("ETag", "etag", "Content-MD5", "CRC", "mtime", "modify", "created", "Last-Modified")
# The parameters that change when S3, Google, CloudFront or Azure sign the same address again.
SIGNING = re.compile(r"(?i)(?<=[?&])(x-(amz|goog)-[\w-]+|signature|expires|policy|sig|s[et])=[^&]*")


class Listed(str):
    """An address from a listing, which also gave its `stamp`."""

    stamp: tuple[int | None, str]


class Fetched(io.BytesIO):
    """An object's bytes, with its `name` and the `version` that `known_hashes` looks up, if any."""

    name = version = hash = ""


def listing(address: str) -> dict[str, Listed]:
    """The objects at or under `address`, by their paths from there."""
    system, root = _locate(address)
    try:
        found = _retried(lambda: system.find(root, detail=True))
    except DownloadError as error:
        raise UserError(f"Cannot list {without_credentials(address)}: {error}") from None
    objects, (head, *chain) = {}, address.partition("::")
    for path, info in sorted(found.items()):
        if info["type"] == "file" and not path.endswith("/"):  # S3's consoles mark folders so
            name = path.removeprefix(root).lstrip("/")
            joined = "".join([head.removesuffix("/"), "/", name, *chain])
            objects[name] = Listed(joined if name else address)
            objects[name].stamp = _stamp(info)
    return objects


def known_hashes(addresses: Sequence[str]) -> list[str]:
    """The image hash of each of `addresses` that is unchanged since a fetch, or else a stand-in."""

    def now(address: str, remembered: bytes) -> str:
        version, _, image_hash = remembered.decode().rpartition(" ")
        with suppress(DownloadError):  # the fetch gives the reason
            if version and version == _retried(lambda: _look(address))[1]:
                return image_hash
        return UNFETCHED + sha256([address.encode(errors="replace")])[1:]

    hashes: list[str] = []
    with ThreadPoolExecutor(AHEAD) as pool:
        for batch in checking(addresses, BATCH, "address", "addresses"):
            found = Table("objects").get(keys := list(map(_key, batch)))
            asks = found and not all(isinstance(address, Listed) for address in batch)
            hashes += (pool.map if asks else map)(now, batch, [found.get(k, b"") for k in keys])
    return hashes


def remember_objects(fetched: Iterable[tuple[str, str, str]]) -> None:
    """Keep each (address, version, image hash) for `known_hashes`."""
    Table("objects").put({_key(a): f"{v} {image}".encode() for a, v, image in fetched if v})


def fetch(address: str, scale: int = 1) -> Fetched:
    """The object at `address`, within `scale` times an image's limits; or a DownloadError."""
    (system, path), most, seconds = _locate(address), scale * MOST_BYTES, scale * MOST_SECONDS

    def attempt() -> Fetched:
        (size, version), file = _look(address), Fetched()
        if "http" in system.protocol and (size or 0) <= most:  # a server may send without end
            # With a size, fsspec does not ask for it again. The timeout is for the whole body.
            with system.open(path, block_size=0, size=1, timeout=seconds) as stream:
                while file.tell() <= most and (piece := stream.read(1 << 20)):
                    file.write(piece)
        elif size != 0 and (size or 0) <= most:
            file.write(system.cat_file(path, start=0, end=most + 1, **_timeout(system, seconds)))
        if max(size or 0, file.tell()) > most:
            raise DownloadError(f"larger than the limit of {most / 1e6:,g} MB", "Divide it.")
        file.name = without_credentials(address).partition("?")[0]  # the suffix tells RAW from TIFF
        file.version = version if size in (None, file.tell()) else ""  # it has just changed
        return file

    return _retried(attempt)


def fetching_ahead(images: Iterable[Any]) -> Iterator[Any]:
    """`images`, each address as a Future of its `Fetched` image, begun before it is wanted."""

    def hashed(address: str) -> Fetched:
        file = fetch(address)
        file.hash = hashes_of(file.getvalue()).image
        return file

    pool, queue = ThreadPoolExecutor(AHEAD), deque[Any]()
    for image in images:
        queue.append(pool.submit(hashed, image) if is_address(image) else image)
        while queue and (len(queue) > AHEAD or not isinstance(queue[0], Future)):
            yield queue.popleft()
    pool.shutdown(wait=False)
    yield from queue


def _locate(address: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    # aiohttp would respell the escapes of an address, which a signature may cover.
    options = {"encoded": True} if re.fullmatch(r"http[!-~]*%[!-~]*", address) else {}
    try:
        return url_to_fs(address, use_listings_cache=False, **options)
    except ImportError as error:  # it names the package, and would be every address's error
        raise UserError(f"Cannot read {without_credentials(address)}. {error}") from None
    except Exception as error:  # such as an unknown protocol, or an FTP server's refusal
        raise _failure(error) from None


def _look(address: str) -> tuple[int | None, str]:
    if isinstance(address, Listed):
        return address.stamp
    system, path = _locate(address)
    return _stamp(system.info(path, **_timeout(system, MOST_SECONDS)))


def _stamp(info: dict[str, Any]) -> tuple[int | None, str]:
    """An object's size, and a text that changes whenever it does, if its server gives one."""
    version = next(filter(None, map(info.get, VERSIONS)), None)
    return info["size"], f"{info['size']},{version}" if version else ""


def _key(address: str) -> str:
    return sha256([SIGNING.sub("", address).encode(errors="replace")])


def _timeout(system: Any, seconds: float) -> dict[str, float]:
    return {"timeout": seconds} if system.async_impl else {}


def _retried(request: Callable[[], Any]) -> Any:
    def attempt() -> Any:
        try:
            return request()
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each file system has kinds of its own
            raise _failure(error) from None

    return retrying(attempt, WAITS)


def _failure(error: Any) -> DownloadError:
    """`error` in words of our own, as the libraries' hold the address with its credentials."""
    if isinstance(error, FileNotFoundError) and "aiohttp" in type(error.__cause__).__module__:
        error = error.__cause__  # fsspec reports any failure of HTTP as a missing file
    status, advice = getattr(error, "status", None), "Check the address and your credentials."
    if isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError):
        return DownloadError("the fetch took too long", transient=True)
    if status:
        return DownloadError(f"the server answered {status}", advice, status in TRANSIENT_STATUSES)
    if isinstance(error, FileNotFoundError | PermissionError):
        reason = "access denied" if isinstance(error, PermissionError) else "no such file"
        return DownloadError(reason, advice)
    cause = f"the fetch failed ({type(error).__name__})"
    return DownloadError(cause, advice, transient=not isinstance(error, ValueError))
