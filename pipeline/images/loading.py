"""Feeding nets from image files.

Pillow releases the GIL, so threads decode in parallel. Unlike forked workers they hold no copy
of open files or locks, and they end with the process.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from pipeline.config.schema import Views
from pipeline.datasets.split import Samples, Split
from pipeline.images.transforms import read_resized

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")
IMAGE_CACHE_BYTES = 4 << 30  # for all of a machine's processes together


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """`items` in lists of `size`; the last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def load_batches(
    load: Callable[[Item], Loaded], batches: Iterable[list[Item]], device: torch.device
) -> Iterator[list[Loaded]]:
    """`load` over each of `batches`, in order and in flat memory, for a net on `device`."""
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


class ResizedImages:
    """The resized images of some rows, by index. A set that fits the cache is decoded only once.

    Under torchrun, each of a machine's processes has an equal part of the cache, and decodes the
    rows beyond it every time.

    Args:
        split: gives the folder that the paths start from.
        rows: one part of it.
        views: how to resize. Each image is uint8 [resize, resize, 3].
    """

    def __init__(self, split: Split, rows: Samples, views: Views) -> None:
        self._root, self._paths, self._views = split.root, rows.paths, views
        capacity = IMAGE_CACHE_BYTES // (3 * views.resize**2)
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._cached_rows = capacity // processes if len(rows.paths) <= capacity else 0
        self._kept: dict[int, np.ndarray] = {}

    def __getitem__(self, row: int) -> np.ndarray:
        resized = self._kept.get(row)
        if resized is None:
            resized = read_resized(self._root / self._paths[row], self._views, strict=False)
            if row < self._cached_rows:
                self._kept[row] = resized
        return resized
