"""Batches, and loading them ahead of a net.

Pillow releases the GIL, so threads decode in parallel. Unlike forked workers they hold no copy
of open files or locks, and they end with the process.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from pipeline.runtime.console import progress

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """`items` in lists of `size`; the last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def checking(items: Sequence[Item], size: int, unit: str, units: str) -> Iterator[list[Item]]:
    """`batched`, with a bar that says "Checking `units`" and goes when it is done."""
    with progress(f"Checking {units}", len(items), unit, leave=False) as bar:
        for batch in batched(items, size):
            yield batch
            bar.update(len(batch))


def load_batches(
    load: Callable[[Item], Loaded], batches: Iterable[list[Item]], device: "torch.device"
) -> Iterator[list[Loaded]]:
    """`load` over each of `batches`, in order and in flat memory, for a net on `device`."""
    import torch  # images are read without it too

    on_cpu = device.type == "cpu"
    # An accelerator must never wait. On a CPU, decoding beside the net would stall its threads
    # at every barrier, so the two take turns, a few batches at a time.
    ahead = 4
    workers = torch.get_num_threads() if on_cpu else max(4, torch.get_num_threads())
    pool = ThreadPoolExecutor(workers)
    waiting = iter(batches)
    queue: deque[list[Future[Loaded]]] = deque()
    try:
        while True:
            for batch in islice(waiting, ahead - len(queue)):
                queue.append([pool.submit(load, item) for item in batch])
            if not queue:
                return
            taken = [queue.popleft() for _ in range(len(queue) if on_cpu else 1)]
            yield from [[future.result() for future in futures] for futures in taken]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
