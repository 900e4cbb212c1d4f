"""The processes that torchrun started. Without torchrun there is one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from joblib import cpu_count
from torch import distributed

from pipeline.runtime.device import best_device
from pipeline.runtime.errors import UserError

Result = TypeVar("Result")


@dataclass(frozen=True)
class DistContext:
    """This process's `rank` among the `size` processes that share a job."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the main process, which alone locks the run and writes shared files."""
        return self.rank == 0

    def run_on_main(self, work: Callable[[], Result]) -> Result:
        """The main process does `work`, and all get its result. A UserError is reported once."""
        box: list[Any] = [None]
        if self.is_main:
            try:
                box = [work()]
            except UserError as error:
                box = [error]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        if isinstance(box[0], UserError):
            # If another process failed, torchrun would kill the main one before its message.
            raise box[0] if self.is_main else SystemExit(0)
        return box[0]

    def wait(self) -> None:
        """Return once every process has come here."""
        if self.size > 1:
            distributed.barrier()

    def use_all_cores(self) -> None:
        """Give this process every core, once the others are done, until `process_group` ends."""
        if self.size > 1:
            torch.set_num_threads(cpu_count())

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, summed in place over the processes."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor


SINGLE_PROCESS = DistContext()


@contextmanager
def process_group() -> Iterator[DistContext]:
    """Join torchrun's other processes for the block, and share the machine's cores with them."""
    device = best_device()  # one that cannot be used is refused before any download
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield SINGLE_PROCESS
        return
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The others wait while the main process downloads and hashes a dataset, which can take hours.
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(days=2))
    finished, threads = False, torch.get_num_threads()
    try:
        if threads == 1:  # torchrun's default, which would leave most cores idle
            torch.set_num_threads(max(1, cpu_count() // local_processes))
        yield DistContext(distributed.get_rank(), distributed.get_world_size())
        finished = True
    finally:
        torch.set_num_threads(threads)
        if finished or backend == "gloo":  # NCCL would wait for the others, who wait for this one
            distributed.destroy_process_group()
