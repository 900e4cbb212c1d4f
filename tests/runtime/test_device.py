"""The choice of a device and a dtype, on made-up hardware."""

import shutil
import subprocess
import threading
import warnings
from functools import cache
from pathlib import Path

import click
import pytest
import torch

from pipeline.cli import cli
from pipeline.runtime import device
from pipeline.runtime.device import CPU, best_device, best_dtype, cpu_features, fused_attention_pays
from pipeline.runtime.errors import UserError

SAPPHIRE_RAPIDS = {"avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile"}


@pytest.fixture
def any_processor(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(device, "_detected_features", device._detected_features.__wrapped__)
    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("limit", "expected", "dtype"),
    [
        ("DEFAULT", SAPPHIRE_RAPIDS, "bfloat16"),
        ("AVX512_CORE_BF16", SAPPHIRE_RAPIDS - {"amx_tile", "avx_vnni"}, "bfloat16"),
        ("AVX512_CORE_VNNI", {"avx2", "avx512f", "avx512_vnni"}, "float32"),
        ("AVX2_VNNI", {"avx2", "avx_vnni"}, "float32"),
        ("avx2", {"avx2"}, "float32"),
    ],
)
def test_onednns_limit_hides_instruction_sets(any_processor, monkeypatch, limit, expected, dtype):
    device.CPUINFO.write_text(f"flags\t: fpu avx {' '.join(SAPPHIRE_RAPIDS)}\n")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert cpu_features() == expected
    assert best_dtype(CPU) == dtype
    assert fused_attention_pays(CPU, "bfloat16") == ("amx_tile" in expected)


@pytest.fixture
def machine(monkeypatch):
    """machine(...) makes up GPUs. `failure` is what their first kernel raises."""
    for name in ("PIPELINE_DEVICE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(device, "_choose_device", cache(device._choose_device.__wrapped__))
    ones = torch.ones

    def make(gpus=(), failure=None, available=True, built=True, driver=False, mps=False, **env):
        def is_available():
            if not available:
                warnings.warn(f"CUDA initialization: {failure}", stacklevel=1)
            return available and bool(gpus)

        def ones_anywhere(*size, device=None, **options):
            if failure and device is not None and device.type != "cpu":
                warnings.warn("Found GPU0, which is of\nan old compute capability", stacklevel=1)
                raise RuntimeError(failure)
            return ones(*size, **options)

        monkeypatch.setattr(torch, "ones", ones_anywhere)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: gpus[gpu.index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "Tesla")
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(shutil, "which", lambda name: name if driver else None)
        for name, value in env.items():
            monkeypatch.setenv(name, value)

    return make


V100, A100 = (7, 0), (8, 0)
SECOND_OF_TWO = {"LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nFor debugging"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update it"


@pytest.mark.parametrize(
    ("hardware", "name", "expected"),
    [
        ({}, "auto", "cpu"),
        ({"built": False}, "", "cpu"),
        ({"built": False, "mps": True}, "auto", "mps"),
        ({"built": False, "mps": True} | SECOND_OF_TWO, "auto", "cpu"),
        ({"built": False, "driver": True, "CUDA_VISIBLE_DEVICES": ""}, "auto", "cpu"),
        ({"gpus": [A100] * 2}, "auto", "cuda:0"),
        ({"gpus": [A100] * 2}, "CUDA:1", "cuda:1"),
        ({"gpus": [A100] * 2} | SECOND_OF_TWO, "cuda", "cuda:1"),
        ({"gpus": [V100], "failure": NO_KERNELS}, "cpu", "cpu"),
    ],
)
def test_the_device_is_chosen_without_a_word(machine, capsys, hardware, name, expected):
    machine(**hardware, PIPELINE_DEVICE=name)
    assert best_device() == torch.device(expected)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("hardware", "advice"),
    [
        ({"gpus": [V100], "failure": NO_KERNELS}, "Tesla (sm_70): install the CUDA 12.6 build"),
        ({"gpus": [(13, 0)], "failure": NO_KERNELS}, "(sm_130): install a build for it"),
        ({"gpus": [A100], "failure": OLD_DRIVER, "available": False}, "12040)): update the driver"),
        ({"failure": "Error 804: forward compatibility", "available": False}, "(Error 804: "),
        ({"gpus": [A100], "failure": "CUDA error: out of memory\nmore"}, "memory): see in nvidia"),
        ({"built": False, "driver": True}, "built without CUDA: install a CUDA build"),
    ],
)
def test_an_unusable_gpu_gets_one_line(machine, monkeypatch, capsys, recwarn, hardware, advice):
    machine(**hardware)
    assert best_device() == best_device() == CPU
    [note] = capsys.readouterr().err.splitlines()
    assert advice in note and "Using the CPU" in note and not recwarn
    for name, value in (("PIPELINE_DEVICE", "cuda"), ("WORLD_SIZE", "2")):
        with monkeypatch.context() as patch, pytest.raises(UserError) as refusal:
            patch.setenv(name, value)
            best_device()
        assert str(refusal.value) == note.partition(". Using")[0] + ", or use --device cpu."


@pytest.mark.parametrize(
    ("hardware", "name", "message"),
    [
        ({}, "gpu", "There is no device 'gpu'"),
        ({}, "cuda:-1", "There is no device"),
        ({}, "cuda", "finds no CUDA GPU"),
        ({}, "mps", "finds no Apple GPU"),
        ({"mps": True} | SECOND_OF_TWO, "mps", "MPS serves one process"),
        ({"gpus": [A100] * 2}, "cuda:2", "the last is cuda:1"),
        ({"gpus": [A100] * 2} | SECOND_OF_TWO, "cuda:0", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": [A100]} | SECOND_OF_TWO | {"LOCAL_RANK": "0"}, "auto", "lower NPROC"),
    ],
)
def test_a_device_that_cannot_serve_is_refused(machine, hardware, name, message):
    machine(**hardware, PIPELINE_DEVICE=name)
    with pytest.raises(UserError, match=message):
        best_device()


def test_an_apple_gpu_that_cannot_allocate_is_not_used(machine, monkeypatch, capsys):
    machine(built=False, mps=True, failure="MPS backend out of memory (MPS allocated: 0 bytes)")
    assert best_device() == CPU
    assert "cannot use mps (MPS backend out of memory" in capsys.readouterr().err
    monkeypatch.setenv("PIPELINE_DEVICE", "mps")
    with pytest.raises(UserError, match="cannot use mps"):
        best_device()


@pytest.mark.parametrize(("name", "is_shared"), [("mps", False), ("cuda", False), ("cpu", True)])
def test_threads_take_turns_on_a_gpu(name, is_shared):
    entered = threading.Event()

    def enter():
        with device.using_device(torch.device(name)):
            entered.set()

    with device.using_device(torch.device(name)):
        (other := threading.Thread(target=enter)).start()
        assert entered.wait(30 if is_shared else 0.1) == is_shared
    other.join()
    assert entered.is_set()


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch 2.9")
@pytest.mark.parametrize("hosts", ["tf32", "ieee"])
def test_tf32_is_off_whatever_the_host_program_has_set(request, hosts):
    cudnn = torch.backends.cudnn
    request.addfinalizer(lambda: setattr(cudnn, "allow_tf32", True))
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = hosts, "ieee"
    with device.using_device(torch.device("cuda")):
        assert (cudnn.conv.fp32_precision, cudnn.deterministic) == ("ieee", True)
    assert (cudnn.conv.fp32_precision, cudnn.deterministic) == (hosts, False)


def test_the_dtype_is_that_of_the_chosen_gpu(machine):
    machine([A100, V100])
    assert [best_dtype(torch.device("cuda", n)) for n in (0, 1)] == ["bfloat16", "float16"]


def test_the_option_overrides_the_variable_for_one_command(machine, project, monkeypatch):
    machine([A100] * 2, PIPELINE_DEVICE="cpu")
    monkeypatch.setitem(cli.commands, "where", click.command()(lambda: click.echo(best_device())))
    assert project.ok("--device", "cuda:1", "where").stdout == "cuda:1\n"
    assert "There is no device 'tpu'" in project.fails("--device", "tpu", "where")
    assert "--device goes before the command" in project.fails("where", "--device", "cpu")
    assert project.ok("where").stdout == "cpu\n"


def test_a_missing_gpu_is_refused_before_the_dataset_is_opened(machine, project):
    machine()
    assert "no CUDA GPU" in project.fails("--device", "cuda", "finetune", "--dataset", "photos")
    assert not list(project.folder.glob("workspace/**/*.safetensors"))


def test_a_full_gpu_ends_the_command_in_one_line(project, monkeypatch):
    def fill():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setitem(cli.commands, "fill", click.command()(fill))
    assert "halve the solver's batch_size" in project.fails("fill")


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    "words", [["fuse"], ["finetune"], ["finetune", "NPROC=2"], ["reproduce", "NPROC=2"]]
)
def test_make_puts_the_device_before_the_command(words):
    command = ["make", "--dry-run", "-C", Path(__file__).parents[2], *words, "DEVICE=cuda:1"]
    assert f"pipeline --device 'cuda:1' {words[0]}" in subprocess.check_output(command, text=True)
