"""Notes and progress. Both go to stderr, so that stdout holds results only."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

if TYPE_CHECKING:  # imported on use, as `--help` and `status` need neither
    from tqdm import tqdm

_BARS: "WeakSet[tqdm]" = WeakSet()


def is_main_process() -> bool:
    """Whether this process may print. Under torchrun only the first does."""
    return os.environ.get("RANK", "0") == "0"


def log(message: str) -> None:
    """Write the line `message` to stderr, above any progress bars."""
    from tqdm import tqdm

    if is_main_process():
        for bar in _BARS:
            bar.delay = 0  # writing draws it early, and it would then leave its line open
        tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int | None, unit: str, **options: Any) -> "tqdm":
    """A bar with the time left. Short jobs show none, and log files get few updates.

    Args:
        description: the text before the bar.
        total: the number of items, if it is known.
        unit: what an item is called. Bytes, "B", are shown as kB, MB and so on.
        options: further arguments of tqdm.
    """
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 15
    defaults = {
        "delay": 1,
        "mininterval": interval,
        "maxinterval": 30,
        "disable": not is_main_process(),
        "unit_scale": unit == "B",
    }
    _BARS.add(bar := tqdm(desc=description, total=total, unit=unit, **defaults | options))
    return bar


@contextmanager
def quiet_loggers(*names: str, level: str = "ERROR") -> Iterator[None]:
    """Within the block, the libraries' loggers `names` show only what reaches `level`."""
    import logging

    with ExitStack() as restore:
        for logger in map(logging.getLogger, names):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


def duration(seconds: float) -> str:
    """Such as "about 40 s", "about 2 h 5 min" or "about 12 days"."""
    if seconds < 90:
        return f"about {max(seconds, 1):.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 72:
        return f"about {hours / 24:,.0f} days"
    return f"about {hours} h {minutes} min" if hours else f"about {minutes} min"
