"""Using every core of a CPU."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_starting_workers = threading.Lock()


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which each pass would fault in anew.

    This changes the whole process for good, so only the `pipeline` command calls it.
    """
    _mallopt(_M_MMAP_THRESHOLD, 1 << 30)
    _mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    _mallopt(_M_TOP_PAD, 64 << 20)  # other threads' heaps come and go in this size


def share_one_heap() -> None:
    """For a server: have glibc give all threads one heap, and return large blocks after all.

    Otherwise each thread keeps the most that it ever used. This too changes the process for good.
    """
    _mallopt(_M_ARENA_MAX, 1)
    _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def _mallopt(parameter: int, value: int) -> None:
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(parameter, value)


@contextmanager
def thread_per_core() -> Iterator[Executor]:
    """A pool of as many workers as torch has threads. Each one's operations stay on one core."""
    import torch

    def use_one_core(everyone: threading.Barrier) -> None:
        torch.get_num_threads()  # sets the thread up, which would otherwise undo the next line
        torch.set_num_threads(1)
        everyone.wait()  # so that each call gets a worker of its own

    with ExitStack() as stack:
        # A worker's count also becomes that of every thread that starts later. So all the workers
        # start now, and the caller's count is put back before any work is done.
        with _starting_workers:
            cores = torch.get_num_threads()
            pool, everyone = ThreadPoolExecutor(cores), threading.Barrier(cores)
            # The collector may close a generator inside threading's own lock, which joining needs.
            stack.push(
                lambda error, *_: pool.shutdown(error is not GeneratorExit, cancel_futures=True)
            )
            try:
                list(pool.map(use_one_core, [everyone] * cores))
            except BaseException:
                everyone.abort()  # frees the workers that did start
                raise
            finally:
                torch.set_num_threads(cores)
        yield pool
