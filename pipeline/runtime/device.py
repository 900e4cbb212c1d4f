"""Choosing the device and the number format, and computing on that device."""

import os
import re
import shutil
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch

from pipeline.runtime import DType
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

CPU = torch.device("cpu")
INSTALL_PAGE = "https://pytorch.org/get-started/locally/"

# The instruction sets that bear on speed, as /proc/cpuinfo names them.
CPU_FEATURES = {"avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile"}
CPUINFO = Path("/proc/cpuinfo")
_gpu_lock = threading.RLock()

# What each value of ONEDNN_MAX_CPU_ISA leaves on x86. Any other value leaves everything.
_AVX512_BF16 = {"avx2", "avx512f", "avx512_vnni", "avx512_bf16"}
ISA_LIMITS: dict[str, set[str]] = {
    "SSE41": set(),
    "AVX": set(),
    "AVX2": {"avx2"},
    "AVX2_VNNI": {"avx2", "avx_vnni"},
    "AVX2_VNNI_2": {"avx2", "avx_vnni"},
    "AVX512_CORE": {"avx2", "avx512f"},
    "AVX512_CORE_VNNI": {"avx2", "avx512f", "avx512_vnni"},
    "AVX512_CORE_BF16": _AVX512_BF16,
    "AVX512_CORE_FP16": _AVX512_BF16 | {"avx_vnni"},
    "AVX10_1_512": _AVX512_BF16 | {"avx_vnni"},
}


def describe_processor(cpuinfo: Path = CPUINFO) -> dict[str, str]:
    """The fields of the first core in Linux's `cpuinfo`; none on other systems."""
    first_core = cpuinfo.read_text().partition("\n\n")[0] if cpuinfo.exists() else ""
    fields = (map(str.strip, line.partition(":")) for line in first_core.splitlines())
    return {name: value for name, _, value in fields}


def cpu_features() -> frozenset[str]:
    """The names in CPU_FEATURES that the processor has and ONEDNN_MAX_CPU_ISA allows."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return _detected_features() & ISA_LIMITS.get(limit.upper(), CPU_FEATURES)


@cache
def _detected_features() -> frozenset[str]:
    return frozenset(describe_processor(CPUINFO).get("flags", "").split())


def best_device() -> torch.device:
    """The device that `--device` or PIPELINE_DEVICE names; by default CUDA, else MPS, else the CPU.

    A named device that does not work is refused. By default, a GPU that does not work gets a
    note, and the CPU takes its place.
    """
    name = os.environ.get("PIPELINE_DEVICE", "").strip().lower() or "auto"
    if not re.fullmatch("auto|cpu|mps|cuda(:[0-9]{1,2})?", name):
        raise UserError(
            f"There is no device {name!r}: give --device or PIPELINE_DEVICE as auto, cpu, cuda, "
            "cuda:N or mps."
        )
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    processes = int(os.environ.get("WORLD_SIZE", 1))
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return _choose_device(name, local_rank, processes, local_processes)


@cache  # so that a GPU is tried, and a note is written, once
def _choose_device(
    name: str, local_rank: int, processes: int, local_processes: int
) -> torch.device:
    if name == "cpu":
        return CPU
    if name != "mps" and _has_cuda_gpu():
        gpu = _cuda_device(name, local_rank, local_processes)
    elif name.startswith("cuda"):
        raise UserError(
            f"torch {torch.__version__} finds no CUDA GPU: check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    elif processes == 1 and torch.backends.mps.is_available():
        gpu = torch.device("mps")
    elif name == "auto":
        return CPU
    elif processes > 1:  # gloo cannot exchange MPS tensors
        raise UserError("MPS serves one process: leave out NPROC, or use --device cpu.")
    else:
        raise UserError(f"torch {torch.__version__} finds no Apple GPU: use --device cpu.")
    if (problem := _gpu_problem(gpu)) is None:
        return gpu
    # Processes that chose different devices would wait for each other for ever.
    if name != "auto" or processes > 1:
        raise UserError(f"{problem}, or use --device cpu.")
    log(f"{problem}. Using the CPU; --device cpu hides this note.")
    return CPU


def _has_cuda_gpu() -> bool:
    """Whether there is a GPU for CUDA, even one that this torch cannot use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if not torch.backends.cuda.is_built():
        return shutil.which("nvidia-smi") is not None
    # Where the driver is too old or broken, torch only warns, and reports CUDA as unavailable.
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = torch.cuda.is_available() or torch.cuda.device_count() > 0
    return found or any("CUDA initialization" in str(warning.message) for warning in caught)


def _cuda_device(name: str, local_rank: int, local_processes: int) -> torch.device:
    """The GPU that `name` means for this process, if the machine has that many."""
    number = name.partition(":")[2]
    if number and local_processes > 1:
        raise UserError(
            f"Each process needs a GPU of its own, so --device {name} cannot serve them all: "
            "choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    index = int(number) if number else local_rank
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()
    if 0 < count < max(index + 1, local_processes):
        way_out = f"the last is cuda:{count - 1}" if number else "lower NPROC"
        raise UserError(f"This machine has {count} GPU(s): {way_out}.")
    return torch.device("cuda", index)


def _gpu_problem(gpu: torch.device) -> str | None:
    """Why `gpu` cannot be used, and the way out; None if it runs a kernel."""
    release = f"torch {torch.__version__}"
    if gpu.type == "cuda" and not torch.backends.cuda.is_built():
        return (
            f"This machine has NVIDIA's driver, but {release} is built without CUDA: "
            f"install a CUDA build from {INSTALL_PAGE}"
        )
    with warnings.catch_warnings(action="ignore"):  # torch's own advice takes a dozen lines
        try:
            (torch.ones(1, device=gpu) + 1).item()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        else:
            return None
        if "no kernel image" in cause:
            major, minor = torch.cuda.get_device_capability(gpu)
            build = "the CUDA 12.6 build" if (5, 0) <= (major, minor) < (7, 5) else "a build for it"
            return (
                f"{release} has no kernels for the {torch.cuda.get_device_name(gpu)} "
                f"(sm_{major}{minor}): install {build} from {INSTALL_PAGE}"
            )
    if gpu.type == "mps":  # as in virtual machines, where it is "available" and cannot allocate
        return f"{release} cannot use mps ({cause}): free the Apple GPU's memory"
    if "too old" in cause:
        return (
            f"{release} cannot use {gpu} ({cause}): update the driver, or install a build for an "
            f"older CUDA from {INSTALL_PAGE}"
        )
    return f"{release} cannot use {gpu} ({cause}): see in nvidia-smi that it is free and working"


def best_dtype(device: torch.device) -> DType:
    """The fastest dtype that `device` supports natively. Emulated bfloat16 is slow."""
    if device.type == "cuda":
        # torch.cuda.is_bf16_supported asks the current GPU, which need not be this one.
        native = torch.version.hip or torch.cuda.get_device_capability(device)[0] >= 8
        return "bfloat16" if native else "float16"
    if device.type == "mps":
        return "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    return "bfloat16" if "avx512_bf16" in cpu_features() else "float32"


def fused_attention_pays(device: torch.device, dtype: DType) -> bool:
    """Whether torch's fused attention is faster than plain products on `device` in `dtype`.

    On a CPU, its kernel uses bfloat16 instructions only through AMX.
    """
    return device.type != "cpu" or dtype == "float32" or "amx_tile" in cpu_features()


def autocast(device: torch.device, dtype: DType) -> AbstractContextManager:
    """Mixed precision in `dtype` on `device`; none for float32."""
    if dtype == "float32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, getattr(torch, dtype))


@contextmanager
def using_device(device: torch.device) -> Iterator[None]:
    """Compute on a GPU in one thread at a time, repeatably and without TF32. No effect on a CPU.

    Several threads on MPS can kill the process (PyTorch issue 197805), and on CUDA they would
    restore each other's flags. `cudnn.flags` is avoided: it reads `allow_tf32`, which raises once
    the host program has set `fp32_precision`.
    """
    cudnn = torch.backends.cudnn
    flags: list[tuple[object, str, object]] = []
    if device.type == "cuda":
        flags = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
        conv = getattr(cudnn, "conv", None)  # since torch 2.9
        flags.append((conv, "fp32_precision", "ieee") if conv else (cudnn, "allow_tf32", False))
    with ExitStack() as stack:
        if device.type != "cpu":
            stack.enter_context(_gpu_lock)
        for owner, name, value in flags:
            if (before := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, before)
                setattr(owner, name, value)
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


def training_layout(device: torch.device) -> torch.memory_format:
    """The memory format of images and convolution weights for training on `device`.

    On MPS, channels-last backward passes of batch norm and pooling crash or give wrong gradients
    before torch 2.14 (PyTorch issues 175189 and 175190).
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def channels_last(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """`module` on `device`, in the layout of decoded pixels, in which convolutions are fastest.

    A module with parameters to train gets `training_layout`, which differs on MPS.
    """
    trains = any(parameter.requires_grad for parameter in module.parameters())
    layout = training_layout(device) if trains else torch.channels_last
    return module.to(device, memory_format=layout)  # type: ignore[call-overload]
