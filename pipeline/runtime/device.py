"""The device and the dtype that this machine is best at."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path

import torch

from pipeline.runtime import DType

CPU = torch.device("cpu")

# The instruction sets that cpu_features reports: torch's name, and that in /proc/cpuinfo.
CPU_FEATURES = {
    "avx2": "avx2",
    "avx_vnni": "avx_vnni",
    "avx512_f": "avx512f",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx_tile": "amx_tile",
    "dot": "asimddp",  # Arm's int8 dot product
}
CPUINFO = Path("/proc/cpuinfo")

# What each value of ONEDNN_MAX_CPU_ISA leaves on x86. Any other value leaves everything.
_AVX512_BF16 = {"avx2", "avx512_f", "avx512_vnni", "avx512_bf16"}
ISA_LIMITS: dict[str, set[str]] = {
    "SSE41": set(),
    "AVX": set(),
    "AVX2": {"avx2"},
    "AVX2_VNNI": {"avx2", "avx_vnni"},
    "AVX2_VNNI_2": {"avx2", "avx_vnni"},
    "AVX512_CORE": {"avx2", "avx512_f"},
    "AVX512_CORE_VNNI": {"avx2", "avx512_f", "avx512_vnni"},
    "AVX512_CORE_BF16": _AVX512_BF16,
    "AVX512_CORE_FP16": _AVX512_BF16 | {"avx_vnni"},
    "AVX10_1_512": _AVX512_BF16 | {"avx_vnni"},
}


def cpu_features() -> frozenset[str]:
    """The names in CPU_FEATURES that the processor has and ONEDNN_MAX_CPU_ISA allows."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    allowed = ISA_LIMITS.get(limit.upper(), set(CPU_FEATURES))
    return _detected_features() & (allowed | {"dot"})


@cache
def _detected_features() -> frozenset[str]:
    if hasattr(torch.cpu, "get_capabilities"):
        capabilities = torch.cpu.get_capabilities()
        return frozenset(name for name in CPU_FEATURES if capabilities.get(name))
    # Older releases of torch have no public way to ask. Off Linux they get the plain float32 path.
    flags = CPUINFO.read_text().split() if CPUINFO.exists() else []
    return frozenset(name for name, flag in CPU_FEATURES.items() if flag in flags)


def best_device() -> torch.device:
    """CUDA, else MPS, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1  # gloo cannot exchange MPS tensors
    return torch.device("mps" if alone and torch.backends.mps.is_available() else "cpu")


def best_dtype(device: torch.device) -> DType:
    """The fastest dtype that `device` supports natively. Emulated bfloat16 is slow."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bfloat16" if native else "float16"
    if device.type == "mps":
        return "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    return "bfloat16" if "avx512_bf16" in cpu_features() else "float32"


def fused_attention_pays(device: torch.device, dtype: DType) -> bool:
    """Whether torch's fused attention is the faster on `device` in `dtype`.

    On a CPU, its kernel uses bfloat16 instructions only through AMX.
    """
    return device.type != "cpu" or dtype == "float32" or "amx_tile" in cpu_features()


def autocast(device: torch.device, dtype: DType) -> AbstractContextManager:
    """Mixed precision in `dtype` on `device`; none for float32."""
    if dtype == "float32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, getattr(torch, dtype))


@contextmanager
def exact_cudnn(device: torch.device) -> Iterator[None]:
    """Within the block a resumed run is exact, and float32 is not TF32. No effect off CUDA."""
    if device.type != "cuda":
        yield
        return
    enabled = torch.backends.cudnn.enabled
    with torch.backends.cudnn.flags(enabled=enabled, deterministic=True, allow_tf32=False):
        yield


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` for the block, then restore them."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:  # torch.manual_seed would seed every other GPU as well
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` on `device`. A copy to a GPU goes through pinned memory, and does not block."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def channels_last(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """`module` on `device`, in the layout of decoded pixels, in which convolutions are fastest."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
