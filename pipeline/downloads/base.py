"""What all downloads share: their error, retrying, and the check before the first one starts."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from time import sleep
from typing import NamedTuple, TypeVar

from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.space import Space, format_size, require_space

Result = TypeVar("Result")
WAITS = (1, 2, 4, 8, 16, 32)  # seconds before each further attempt at a download
PROBE_WAITS = WAITS[:3]  # nothing is lost if the check before a download gives up
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_PROBES = 32  # at a time: hosts that never answer cost one timeout, not one each


@dataclass(eq=False)
class DownloadError(UserError):
    """No address gave the file."""

    cause: str  # a sentence without its full stop
    advice: str = "Check the connection and try again."
    transient: bool = False  # another attempt may succeed
    unreachable: bool = False  # no host answered at all, as when there is no network

    def __str__(self) -> str:
        return f"{self.cause}. {self.advice}"

    def with_advice(self, more: str) -> "DownloadError":
        """The same error, with the sentences `more` at its end."""
        return replace(self, advice=f"{self.advice} {more}")


def retrying(
    attempt: Callable[[], Result],
    waits: Sequence[float] = WAITS,
    received: Callable[[], int] = lambda: 0,
) -> Result:
    """The result of `attempt`, which is repeated after each transient DownloadError.

    Args:
        attempt: one try.
        waits: the seconds before each repeat. When they are used up, the error is raised.
        received: the bytes so far. An attempt that gets further than any before it starts the
            waits anew, so a long download outlasts any number of interruptions.
    """
    remaining, furthest = list(waits), received()
    while True:
        try:
            return attempt()
        except DownloadError as error:
            if received() > furthest:
                remaining, furthest = list(waits), received()
            if not (error.transient and remaining):
                raise
            wait = remaining.pop(0)
            log(f"{error.cause}. Trying again in {wait} s.")
            sleep(wait)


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
    """

    name: str
    probe: Callable[[], Size]
    folder: Path
    size: int = 0
    option: str = ""
    alternative: str = ""
    variable: str = "PIPELINE_CACHE"


def describe_downloads(downloads: Iterable[Download]) -> str:
    """The line that names `downloads`, each once and with its size."""
    sizes = {each.name: each.size for each in downloads}
    words = [f"{name}, {format_size(size)}" if size else name for name, size in sizes.items()]
    return f"To download: {'; '.join(words) or 'nothing'}."


def check_downloads(downloads: Iterable[Download]) -> None:
    """Ask every host and check the disk, then say what `downloads` holds. Nothing is fetched."""
    if not (distinct := list({each.name: each for each in downloads}.values())):
        return
    with ThreadPoolExecutor(MAX_PROBES) as pool:
        answers = [(each, pool.submit(each.probe)) for each in distinct]
    failures = [(each, e) for each, a in answers if isinstance(e := a.exception(), DownloadError)]
    if failures:
        raise _refusal(failures, some_answered=len(failures) < len(answers))
    sizes = [(each, answer.result()) for each, answer in answers]
    log(describe_downloads(replace(each, size=size.transfer) for each, size in sizes))
    needs = [Space(each.folder, size.disk, each.variable) for each, size in sizes]
    require_space("the downloads", needs)


def _refusal(
    failures: Sequence[tuple[Download, DownloadError]], some_answered: bool
) -> DownloadError:
    """One error for all `failures`, so that the user need not meet them one by one."""
    downloads, errors = zip(*failures, strict=True)
    options = " and ".join(dict.fromkeys(each.option for each in downloads if each.option))
    local = [f"Or pass a local copy with {options}."] if options else []
    if not some_answered and all(error.unreachable for error in errors):
        cause = f"There seems to be no network. {errors[0].cause}"
        return DownloadError(cause, " ".join(["Connect and try again.", *local]), unreachable=True)
    alternatives = [each.alternative for each in downloads if each.alternative]
    advice = dict.fromkeys([*(error.advice for error in errors), *local, *alternatives])
    return DownloadError(". ".join(error.cause for error in errors), " ".join(advice))
