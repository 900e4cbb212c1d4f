"""Compiling a net with torch.compile: when that pays, and going on without it where it fails."""

import copy
import math
import os
import shutil
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.nets.base import Net, Outputs
from pipeline.runtime import DType
from pipeline.runtime.console import log, quiet_loggers
from pipeline.runtime.device import CPU, autocast
from pipeline.runtime.threads import thread_per_core

# Four to ten minutes of work for a core: compiling takes about one, and saves 10 to 25%
# (`make bench ARGS=variants`). Work is counted and not timed, so a job always makes one choice.
BREAK_EVEN_FLOPS_A_CORE = 4e13
INDUCTOR = {
    "freezing": True,
    "cpp_wrapper": True,  # it releases the GIL, so that each core can run its own batch
    "compile_threads": 1,  # worker processes would outlive a killed job
    "cpp_cache_precompile_headers": False,  # they go to a folder in /tmp that others can write
}
_compiling = threading.Lock()  # Inductor's settings belong to the process, so one net at a time


def count_flops(work: Callable[[], object]) -> int:
    """The floating-point operations in the products and convolutions that `work` runs."""

    def convolution(_input: Any, weight: Any, *_: Any, out_shape: Any, **__: Any) -> int:
        return 2 * math.prod(out_shape) * math.prod(weight[1:])

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    from torch.utils.flop_counter import FlopCounterMode  # it imports triton

    unlisted = {
        torch.ops.aten.mkldnn_convolution: convolution,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    }
    with FlopCounterMode(display=False, custom_mapping=unlisted) as counter:
        work()
    return counter.get_total_flops()


def compiled_is_faster(net: Net, device: torch.device) -> bool:
    """Whether compiled code has been measured to beat `net` as it is, on a `device` like this.

    With AVX2, a transformer is no faster: nearly all its time goes to matrix products.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    gains = capability == "AVX512" or (capability == "AVX2" and net.is_convolutional)
    return device.type == "cpu" and gains


def compiling_pays(flops: float) -> bool:
    """Whether a job of `flops` on the CPU repays compiling, and there is a compiler."""
    long_job = flops > BREAK_EVEN_FLOPS_A_CORE * torch.get_num_threads()
    return long_job and bool(shutil.which(os.environ.get("CXX", "g++")))


def compile_net(module: nn.Module, batch: Tensor, dtype: DType) -> Callable[[Tensor], Outputs]:
    """`module`, compiled for one core, `dtype` and the shape of `batch`; or itself on failure."""
    log("Compiling the net, which can take a minute or two.")
    try:
        # oneDNN lays the weights out for the number of threads that asks.
        with _compiling, thread_per_core() as one_core:
            return one_core.submit(_compile, module, batch, dtype).result()
    except Exception as error:  # a fault of the net itself comes again without compiling
        reason = error.strerror if isinstance(error, OSError) else None
        log(f"Compiling failed ({reason or type(error).__name__}); going on without it.")
        return module


def _compile(module: nn.Module, batch: Tensor, dtype: DType) -> Callable[[Tensor], Outputs]:
    from torch._inductor import config  # freezing has no effect among torch.compile's options

    # torch runs code from its cache, which by default has a name in /tmp that anyone can take.
    status = (cache := Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])).stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o002:
        raise OSError(0, f"other users can change {cache}: set TORCHINDUCTOR_CACHE_DIR")
    with (
        config.patch(INDUCTOR),
        quiet_loggers("torch.utils.cpp_extension"),  # it looks for CUDA
        warnings.catch_warnings(action="ignore"),  # of torch, about its own code
        torch.no_grad(),
        autocast(CPU, dtype),
    ):
        # One graph, free of Python state. Tracing swaps weights that other threads may be using.
        graph = torch.export.export(copy.deepcopy(module), (batch,), strict=False).module()
        compiled = torch.compile(graph, dynamic=False)
        compiled(batch)
    return compiled
