"""The choice of a device and a dtype, on made-up hardware."""

import pytest
import torch

from pipeline.runtime import device
from pipeline.runtime.device import CPU, best_dtype, cpu_features, fused_attention_pays

SAPPHIRE_RAPIDS = {"avx2", "avx_vnni", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_tile"}


@pytest.fixture
def any_processor(monkeypatch):
    monkeypatch.setattr(device, "_detected_features", device._detected_features.__wrapped__)
    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("limit", "expected", "dtype"),
    [
        ("DEFAULT", SAPPHIRE_RAPIDS, "bfloat16"),
        ("AVX512_CORE_BF16", SAPPHIRE_RAPIDS - {"amx_tile", "avx_vnni"}, "bfloat16"),
        ("AVX512_CORE_VNNI", {"avx2", "avx512_f", "avx512_vnni"}, "float32"),
        ("AVX2_VNNI", {"avx2", "avx_vnni"}, "float32"),
        ("avx2", {"avx2"}, "float32"),
    ],
)
def test_onednns_limit_hides_instruction_sets(any_processor, monkeypatch, limit, expected, dtype):
    capabilities = dict.fromkeys(SAPPHIRE_RAPIDS, True) | {"dot": False, "architecture": "x86_64"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert cpu_features() == expected
    assert best_dtype(CPU) == dtype
    assert fused_attention_pays(CPU, "bfloat16") == ("amx_tile" in expected)


def test_an_older_torch_reads_the_kernels_flags(any_processor, monkeypatch, tmp_path):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(device, "CPUINFO", tmp_path / "cpuinfo")
    assert cpu_features() == set()
    device.CPUINFO.write_text("flags\t: avx avx2 avx512f avx512_vbmi\n")
    assert cpu_features() == {"avx2", "avx512_f"}
    device.CPUINFO.write_text("Features\t: fp asimd asimddp\n")
    assert cpu_features() == {"dot"}
