"""When to use torch.compile, and going on without it where it cannot work."""

import logging
import math
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.runtime import locations
from pipeline.runtime.console import log

# About four minutes of uncompiled work for a core: compiling takes up to one, and saves a quarter.
# Work is counted and not timed, so that the same job makes the same choice each time.
BREAK_EVEN_FLOPS_A_CORE = 4e13
INDUCTOR = {
    "freezing": True,
    "cpp_wrapper": True,
    "compile_threads": 1,  # worker processes would outlive a killed job
    "cpp_cache_precompile_headers": False,  # they go to a folder in /tmp that others can write
}


def count_flops(work: Callable[[], object]) -> int:
    def convolution(_input: Any, weight: Any, *_: Any, out_shape: Any, **__: Any) -> int:
        return 2 * math.prod(out_shape) * math.prod(weight[1:])

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    unlisted = {
        torch.ops.aten.mkldnn_convolution: convolution,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    }
    with FlopCounterMode(display=False, custom_mapping=unlisted) as counter:
        work()
    return counter.get_total_flops()


def compiling_pays(flops: float, device: torch.device) -> bool:
    """Only on a CPU, the one device where it has been measured."""
    long_job = flops > BREAK_EVEN_FLOPS_A_CORE * torch.get_num_threads()
    return device.type == "cpu" and long_job and bool(shutil.which(os.environ.get("CXX", "g++")))


class Compiled:
    """Inference with fixed weights, compiled at its first call. The result stays in the cache.

    It runs on one core and releases the GIL, so several threads may call it at once.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(locations.cache() / "compiled")
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for CUDA
        self._plain, self._first_call = function, threading.Lock()
        self._function: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        with self._first_call:
            if self._function is None:
                self._function = self._compile(arguments)
        return self._function(*arguments)

    def _compile(self, arguments: tuple) -> Callable[..., Any]:
        log("Compiling the net, which can take a minute the first time.")
        try:
            from torch._inductor import config
            from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

            compiled = torch.compile(self._plain, dynamic=False)
            # The weights are arguments, but torch notes their addresses in comments of the
            # source, which would then never be found in the cache.
            with config.patch(INDUCTOR), patch.object(CppWrapperCpu, "write_constant"):
                compiled(*arguments)
        except Exception as error:  # a fault of the net itself comes again without compiling
            log(f"Compiling failed ({type(error).__name__}); going on without it.")
            return self._plain
        return compiled
