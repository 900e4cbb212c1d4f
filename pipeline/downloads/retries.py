"""Failed downloads, and trying again after those that may pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import sleep
from typing import TypeVar

from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

Result = TypeVar("Result")
WAITS = (1, 2, 4, 8, 16, 32)  # seconds before each further attempt at a download
PROBE_WAITS = WAITS[:3]  # nothing is lost if the check before a download gives up
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(eq=False)
class DownloadError(UserError):
    """No address gave the file."""

    cause: str  # a sentence without its full stop
    advice: str = "Check the connection and try again."
    transient: bool = False  # another attempt may succeed
    unreachable: bool = False  # no host answered at all, as when there is no network

    def __post_init__(self) -> None:
        self.args = self.cause, self.advice  # for pickle, as torchrun's processes share errors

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
