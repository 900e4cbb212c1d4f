"""The device that the user asks for. Unlike `device`, this module does not import torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.runtime.errors import UserError

VARIABLE = "PIPELINE_DEVICE"


def requested_device() -> str:
    """The value of PIPELINE_DEVICE: "auto" (also if unset), "cpu", "mps", "cuda" or "cuda:N"."""
    name = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if not re.fullmatch("auto|cpu|mps|cuda(:[0-9]{1,2})?", name):
        raise UserError(
            f"There is no device {os.environ[VARIABLE]!r}: "
            f"give --device or {VARIABLE} as auto, cpu, cuda, cuda:N or mps."
        )
    return name


@contextmanager
def requesting_device(name: str) -> Iterator[None]:
    """Set PIPELINE_DEVICE to `name` for the block. A name that is no device is refused at once."""
    earlier = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = name
    try:
        requested_device()
        yield
    finally:
        if earlier is None:
            del os.environ[VARIABLE]
        else:
            os.environ[VARIABLE] = earlier
