"""Using every core of a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which each pass would fault in anew.

    This changes the whole process for good, so only the `pipeline` command calls it.
    """
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TOP_PAD, 64 << 20)  # other threads' heaps come and go in this size


@contextmanager
def thread_per_core() -> Iterator[Executor]:
    """A pool of workers whose torch operations each stay on one core."""
    import torch

    def use_one_core() -> None:
        torch.get_num_threads()  # sets the thread up, which would otherwise undo the next line
        torch.set_num_threads(1)

    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores, initializer=use_one_core)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # threads that start later would inherit the workers' one
