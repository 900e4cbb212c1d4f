"""Compiling a net with AOTInductor: when that pays, and going on without it where it fails."""

import copy
import hashlib
import math
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import pipeline
from pipeline.encoding.compiled_cache import LIBRARY, load_or_build
from pipeline.encoding.compiled_net import CompiledNet
from pipeline.encoding.rewrites import avoid_mkl
from pipeline.nets.base import Net
from pipeline.runtime import DType
from pipeline.runtime.console import log, quiet_loggers
from pipeline.runtime.device import CPU, autocast, describe_processor
from pipeline.runtime.threads import thread_per_core
from pipeline.store.artefacts import digest

# Four to ten minutes of work for a core: compiling takes about one, and saves 10 to 25%.
# Work is counted and not timed, so that the same job makes the same choice each time.
BREAK_EVEN_FLOPS_A_CORE = 4e13
INDUCTOR = {
    "freezing": True,
    "compile_threads": 1,  # worker processes would outlive a killed job
    "aot_inductor.precompile_headers": False,  # they go to a folder in /tmp that others can write
}
# These limit the instructions that the code uses, or change the layout of its weights.
ISA_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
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


def code_key(module: nn.Module, *settings: Any) -> str:
    """A hash of all that shapes the compiled `module`. `settings` are those that are not in it."""
    hasher = hashlib.sha256(repr(module).encode())
    for tensor in (*module.parameters(), *module.buffers()):
        hasher.update(f"{tensor.dtype}{tensor.shape}".encode())
        hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    # A forward pass can call any of our code. Libraries are known by version, plug-ins by config.
    for source in sorted(Path(pipeline.__file__).parent.rglob("*.py")):
        hasher.update(source.read_bytes())
    packages = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    versions = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in packages}
    machine = describe_processor(), [os.environ.get(name) for name in ISA_VARIABLES]
    return digest(hasher.hexdigest(), settings, versions, torch.__version__, machine)


def compile_net(module: nn.Module, batch: Tensor, dtype: DType, key: str) -> CompiledNet | None:
    """`module` as machine code for one core, from the cache if it is there. None if that fails.

    Args:
        module: takes uint8 images to float32 tensors by name. It is left as it is.
        batch: uint8 [n, side, side, 3], an input of the shape to compile for.
        dtype: the number format to compute in.
        key: a hash of all these, from `code_key`.
    """
    try:
        # oneDNN lays the weights out for the number of threads that asks.
        with _compiling, thread_per_core() as one_core:
            build = partial(_build, module, batch, dtype)
            return one_core.submit(load_or_build, key, build).result()
    except Exception as error:  # a fault of the net itself comes again without compiling
        reason = error.strerror if isinstance(error, OSError) else None
        log(f"Compiling failed ({reason or type(error).__name__}); going on without it.")
        return None


def _build(module: nn.Module, batch: Tensor, dtype: DType, folder: Path) -> dict[str, Any]:
    log("Compiling the net, which can take a minute or two. Later commands reuse it.")
    from torch._inductor import aot_compile
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    module = copy.deepcopy(module)  # tracing swaps its weights, which other threads may be using
    # AOTInductor cannot use MKL's packed products, and what it takes instead is 20 to 35% slower.
    avoid_mkl(module)
    library = folder / LIBRARY
    with (
        temporary_cache_dir(str(folder / "inductor")),  # the usual one is in /tmp
        quiet_loggers("torch.utils.cpp_extension"),  # it looks for CUDA
        warnings.catch_warnings(action="ignore"),  # of torch, about its own code
        torch.no_grad(),
        autocast(CPU, dtype),
    ):
        outputs = {name: list(value.shape) for name, value in module(batch).items()}
        program = torch.export.export(module, (batch,), strict=False)
        options = INDUCTOR | {"aot_inductor.output_path": str(library)}
        aot_compile(program.module(), (batch,), options=options)
    # An operator that has no C function in torch fails only when it runs.
    CompiledNet(library, batch.shape, outputs)(batch)
    return {"input_shape": list(batch.shape), "output_shapes": outputs}
