"""Checking all of a command's downloads before the first one starts."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pipeline.downloads.retries import DownloadError
from pipeline.runtime.console import log
from pipeline.store.space import Space, format_size, require_space

MAX_PROBES = 32  # at a time: hosts that never answer cost one timeout, not one each
MAX_NAMED_LISTS = 2


class Size(NamedTuple):
    """The bytes that are still to be received (0 if unknown), and the `disk` space they take."""

    transfer: int
    disk: int


@dataclass(frozen=True)
class Download:
    """Something that a command needs and the cache lacks.

    Attributes:
        name: as shown to the user.
        probe: asks the host for the size. It raises DownloadError if the download would fail.
        folder: where it goes.
        size: its bytes as far as they are known without the network, else 0.
        option: how to pass a local copy, such as "ROOT=DIR (--root)".
        alternative: a sentence with another way out.
        variable: the environment variable that moves `folder`.
        is_list: whether it is one of a benchmark's lists, which are counted rather than named.
    """

    name: str
    probe: Callable[[], Size]
    folder: Path
    size: int = 0
    option: str = ""
    alternative: str = ""
    variable: str = "PIPELINE_CACHE"
    is_list: bool = False


def describe_downloads(downloads: Iterable[Download]) -> str:
    """The line that names `downloads`, each once and with its size."""
    distinct = _distinct(downloads)
    items = [(each.name, each.size) for each in distinct]
    if len(lists := [each for each in distinct if each.is_list]) > MAX_NAMED_LISTS:
        items = [(each.name, each.size) for each in distinct if not each.is_list]
        items.append((f"{len(lists)} lists", sum(each.size for each in lists)))
    words = [f"{name}, {format_size(size)}" if size else name for name, size in items]
    return f"To download: {'; '.join(words) or 'nothing'}."


def check_downloads(downloads: Iterable[Download]) -> None:
    """Ask every host and check the disk, then say what `downloads` holds. Nothing is fetched."""
    if not (distinct := _distinct(downloads)):
        return
    with ThreadPoolExecutor(MAX_PROBES) as pool:
        answers = list(zip(distinct, pool.map(_probe, distinct), strict=True))
    sizes = [(each, answer) for each, answer in answers if isinstance(answer, Size)]
    if failures := [(each, answer) for each, answer in answers if not isinstance(answer, Size)]:
        raise _refusal(failures, some_answered=bool(sizes))
    log(describe_downloads(replace(each, size=size.transfer) for each, size in sizes))
    needs = [Space(each.folder, size.disk, each.variable) for each, size in sizes]
    require_space("the downloads", needs)


def _distinct(downloads: Iterable[Download]) -> list[Download]:
    return list({each.name: each for each in downloads}.values())


def _probe(download: Download) -> Size | DownloadError:
    try:
        return download.probe()
    except DownloadError as error:
        return error


def _refusal(
    failures: Sequence[tuple[Download, DownloadError]], some_answered: bool
) -> DownloadError:
    """One error for all `failures`, so that the user need not meet them one by one."""
    options = " and ".join(dict.fromkeys(each.option for each, _ in failures if each.option))
    local = [f"Or pass a local copy with {options}."] if options else []
    if not some_answered and all(error.unreachable for _, error in failures):
        cause = f"There seems to be no network. {failures[0][1].cause}"
        return DownloadError(cause, " ".join(["Connect and try again.", *local]), unreachable=True)
    lists = [failure for failure in failures if failure[0].is_list]
    errors = [error for each, error in failures if not each.is_list]
    errors += [error for _, error in lists[:1]]  # the others have the same hosts
    alternatives = [each.alternative for each, _ in failures if each.alternative]
    advice = dict.fromkeys([*(error.advice for error in errors), *local, *alternatives])
    return DownloadError(". ".join(error.cause for error in errors), " ".join(advice))
