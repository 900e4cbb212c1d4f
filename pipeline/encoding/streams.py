"""Taking batches from files through a net, so that no core and no GPU waits."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

import torch

from pipeline.runtime.batches import load_batches
from pipeline.runtime.threads import thread_per_core

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")
Result = TypeVar("Result")


def streamed(
    load: Callable[[Item], Loaded],
    compute: Callable[[list[Loaded]], Result],
    batches: Iterable[list[Item]],
    device: torch.device,
) -> Iterator[Result]:
    """`compute` of each loaded batch, in order and in constant memory.

    On a CPU each core takes whole batches. Cores that share a batch wait for each other at every
    layer, and stand idle in all that is not parallel.

    Args:
        load: reads one item, such as an image file.
        compute: takes a list of loaded items. On a CPU, several threads call it at once.
        batches: lists of items.
        device: where `compute` runs.
    """
    if device.type == "cpu":
        return _on_each_core(lambda batch: compute(list(map(load, batch))), batches)
    return map(compute, load_batches(load, batches, device))


def _on_each_core(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    running: deque[Future[Result]] = deque()
    with thread_per_core() as pool:
        for item in items:
            # A worker may load a net, and must know whether the cache is read-only.
            running.append(pool.submit(copy_context().run, work, item))
            if len(running) > 2 * torch.get_num_threads():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
