"""A long job's net is compiled, and gives the same results."""

import os
import shutil

import pytest
import torch
import torch._inductor.compile_fx  # its import adds warning filters
from process_state import process_left_as_found
from random_nets import CPU, IMAGES, VIEWS, random_net

from pipeline.encoding.engine import Engine
from pipeline.encoding.extraction import streamed

PLACES = {"kind": "places", "arch": "test_resnet", "partial_conv": True}
LONG_JOB = 10**12


def through_streams(engine, batches=(IMAGES[:2], IMAGES[:1], IMAGES[1:2], IMAGES[2:])):
    return list(streamed(lambda image: image, engine, batches, CPU))


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(Engine, "compiling_pays", lambda _, n_images: n_images == LONG_JOB)
    return Engine(random_net(PLACES), VIEWS, "float32", CPU)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_code_gives_the_same_results_whatever_the_batch(engine):
    expected = through_streams(engine)
    assert not engine.expect(1000)
    with process_left_as_found():
        assert engine.expect(LONG_JOB)
    engine._multi_crop = None
    with torch.compiler.set_stance("fail_on_recompile"):
        together, *alone = found = through_streams(engine)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for name, values in together.items():
        assert torch.equal(values, torch.cat([each[name] for each in alone[:2]]))


def test_a_failing_compiler_costs_only_speed(engine, monkeypatch, capsys):
    monkeypatch.setattr(torch.export, "export", None)
    expected = through_streams(engine)
    assert not engine.expect(LONG_JOB)
    torch.testing.assert_close(through_streams(engine), expected)
    assert "going on without it" in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "other_user"), [(0o777, 0), (0o755, 1)])
def test_no_code_comes_from_a_cache_that_others_can_change(
    engine, tmp_path, monkeypatch, capsys, mode, other_user
):
    tmp_path.chmod(mode)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + other_user)
    assert not engine.expect(LONG_JOB)
    assert "other users can change" in capsys.readouterr().err


def test_nets_are_compiled_only_for_long_jobs_and_where_that_is_faster(monkeypatch):
    monkeypatch.setenv("CXX", "sh")
    nets = [random_net({"kind": "frozen", "arch": arch}) for arch in ("test_resnet", "test_vit")]
    engines, found = [Engine(net, VIEWS, "float32", CPU) for net in nets], {}
    for capability in ("DEFAULT", "AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda c=capability: c)
        found[capability] = [engine.compiling_pays(LONG_JOB) for engine in engines]
    assert found == {"AVX512": [True, True], "AVX2": [True, False], "DEFAULT": [False, False]}
    assert not engines[0].compiling_pays(1000)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not engines[0].compiling_pays(LONG_JOB)
