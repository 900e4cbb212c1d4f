"""Which processor this is."""

import platform
from contextlib import suppress
from pathlib import Path

# What names a processor and its instructions in /proc/cpuinfo: on x86, then on Arm.
_FIELDS = {"vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features"}


def describe_processor(cpuinfo: Path = Path("/proc/cpuinfo")) -> dict[str, str]:
    """The `machine` and, on Linux, the maker, model and instruction sets that `cpuinfo` lists."""
    found = {"machine": platform.machine()}
    with suppress(OSError), cpuinfo.open() as lines:
        for line in lines:
            if not line.strip():  # the end of the first core
                break
            name, _, value = (part.strip() for part in line.partition(":"))
            if name in _FIELDS:
                found[name] = value
    return found
