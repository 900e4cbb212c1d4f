"""When to use torch.compile, and going on without it where it cannot work."""

import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.runtime import locations
from pipeline.runtime.console import log, quiet_loggers

# About four minutes of uncompiled work for a core: compiling takes up to one, and saves a quarter.
# Work is counted and not timed, so that the same job makes the same choice each time.
BREAK_EVEN_FLOPS_A_CORE = 4e13
INDUCTOR = {
    "freezing": True,
    "cpp_wrapper": True,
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

    unlisted = {
        torch.ops.aten.mkldnn_convolution: convolution,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    }
    with FlopCounterMode(display=False, custom_mapping=unlisted) as counter:
        work()
    return counter.get_total_flops()


def compiling_pays(flops: float, device: torch.device) -> bool:
    """Whether a job of `flops` repays compiling: only on a CPU, where that has been measured."""
    long_job = flops > BREAK_EVEN_FLOPS_A_CORE * torch.get_num_threads()
    return device.type == "cpu" and long_job and bool(shutil.which(os.environ.get("CXX", "g++")))


class Compiled:
    """Inference with fixed weights, compiled at its first call. The result stays in the cache.

    It runs on one core and releases the GIL, so several threads may call it at once.

    Args:
        function: a module or function of tensors, which must keep their shapes between calls.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._plain = function
        self._function: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        """The function's result for `arguments`. The first call compiles it."""
        if self._function is None:
            with _compiling:
                if self._function is None:  # another thread may have compiled it meanwhile
                    self._function = self._compile(arguments)
        return self._function(*arguments)

    def _compile(self, arguments: tuple) -> Callable[..., Any]:
        log("Compiling the net, which can take a minute the first time.")
        try:
            from torch._inductor import config
            from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

            folder = str(locations.cache() / "compiled")
            with (
                temporary_cache_dir(folder),
                config.patch(INDUCTOR),
                _repeatable_source(),
                quiet_loggers("torch.utils.cpp_extension"),  # it looks for CUDA
            ):
                compiled = torch.compile(self._plain, dynamic=False)
                compiled(*arguments)
        except Exception as error:  # a fault of the net itself comes again without compiling
            log(f"Compiling failed ({type(error).__name__}); going on without it.")
            return self._plain
        return compiled


@contextmanager
def _repeatable_source() -> Iterator[None]:
    """Within the block, Inductor writes the same C++ for the same architecture.

    Its cache is keyed by that source. The weights are only arguments, but its own generator notes
    their addresses in comments, so that nothing would be found again, and no option turns that
    off. So a subclass takes its place in Inductor's table of generators, which other backends
    extend too.
    """
    from torch._inductor.codegen import common
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    class WithoutAddresses(CppWrapperCpu):
        @staticmethod
        def create(*_: Any, **__: Any) -> CppWrapperCpu:
            return WithoutAddresses()

        def write_constant(self, name: str, hashed: str) -> None:
            pass

    common.init_backend_registration()
    usual = common.device_codegens["cpu"]
    common.device_codegens["cpu"] = replace(usual, cpp_wrapper_codegen=WithoutAddresses)
    try:
        yield
    finally:
        common.device_codegens["cpu"] = usual
