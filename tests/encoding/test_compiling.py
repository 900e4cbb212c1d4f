"""A net is compiled once a machine, gives the same results, and is loaded only if it is sound."""

import os
import shutil
import sys
import threading

import numpy as np
import pytest
import torch
import torch._inductor.compile_fx  # its import adds warning filters
from process_state import process_left_as_found
from random_nets import CPU, IMAGES, VIEWS, random_net

from pipeline.encoding import compiled_cache, compiling
from pipeline.encoding.compiled_cache import LIBRARY, is_cached, load_or_build
from pipeline.encoding.engine import Engine, batch_size_for
from pipeline.encoding.streams import streamed
from pipeline.runtime import locations
from pipeline.store.cache import read_only_cache

PLACES = {"kind": "places", "arch": "test_resnet", "partial_conv": True}
BATCH = batch_size_for(VIEWS, CPU)


def through_streams(engine, batches=(IMAGES, IMAGES[:1])):
    return list(streamed(lambda image: image, engine, batches, CPU))


def pretend(monkeypatch, capability):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)


def refuse_to_trace(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no tracing")

    monkeypatch.setattr(torch.export, "export", broken)


@pytest.fixture(scope="module")
def compiled_once(tmp_path_factory):
    cache = tmp_path_factory.mktemp("a cache")
    engine = Engine(random_net(PLACES), VIEWS, "float32", CPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPELINE_CACHE", str(cache))
        with process_left_as_found():
            engine.compile(BATCH)
    return cache


@pytest.fixture
def compiled(compiled_once, monkeypatch, capsys):
    """An engine as a later command has it."""
    shutil.copytree(compiled_once, locations.cache())
    refuse_to_trace(monkeypatch)
    engine = Engine(random_net(PLACES), VIEWS, "float32", CPU)
    engine.compile(BATCH)
    monkeypatch.setattr(engine, "_uncompiled", None)
    assert "ompiling" not in capsys.readouterr().err
    return engine


def test_a_later_command_gets_the_same_results_without_tracing(compiled):
    expected = through_streams(Engine(random_net(PLACES), VIEWS, "float32", CPU))
    torch.testing.assert_close(through_streams(compiled), expected, atol=1e-4, rtol=1e-4)
    kept = {file.name for file in (locations.cache() / "compiled").rglob("*") if file.is_file()}
    assert kept - {".lock"} == {"net.so", "net.json"}


def test_compiled_features_do_not_depend_on_the_batch(compiled):
    together, *alone = through_streams(compiled, [IMAGES, *([image] for image in IMAGES)])
    for name, values in together.items():
        assert torch.equal(values, torch.cat([each[name] for each in alone]))


def test_other_threads_go_on_while_compiled_code_runs(compiled, monkeypatch):
    net, inside, seen_inside = compiled._compiled, [], threading.Event()
    call = net._call

    def watched(function, *arguments):
        inside.append(function)
        call(function, *arguments)
        inside.clear()

    def watch():
        while not seen_inside.wait(0.001):
            if inside == ["AOTInductorModelContainerRun"]:
                seen_inside.set()

    monkeypatch.setattr(net, "_call", watched)
    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1000)  # the watcher runs only when the GIL is given up
    try:
        watcher.start()
        batch = torch.from_numpy(np.stack(IMAGES))
        assert any(net(batch) and seen_inside.is_set() for _ in range(2000))
    finally:
        seen_inside.set()
        watcher.join()
        sys.setswitchinterval(interval)


def test_compiled_code_refuses_images_of_another_size(compiled):
    with pytest.raises(ValueError, match="compiled for"):
        through_streams(compiled, [[IMAGES[0][:70, :70]]])


def test_a_small_job_uses_only_the_very_net_that_was_compiled(compiled, monkeypatch):
    def finds(net=None, views=VIEWS, dtype="float32"):
        return Engine(net or random_net(PLACES), views, dtype, CPU).should_compile(1)

    pretend(monkeypatch, "AVX2")
    assert finds() and not is_cached(compiled._key(BATCH + 1))
    assert not finds(random_net(PLACES, seed=1))
    assert not finds(random_net(PLACES | {"partial_conv": False}))
    assert not finds(views=VIEWS.model_copy(update={"dense": True}))
    assert not finds(dtype="bfloat16")
    for name, other in [
        ("torch.__version__", "0"),
        ("timm.__version__", "0"),
        ("pipeline.__file__", __file__),
        ("pipeline.encoding.compiling.describe_processor", dict),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(name, other)
            assert not finds(), name
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert not finds()


def test_a_failing_compiler_costs_only_speed(monkeypatch, capsys):
    refuse_to_trace(monkeypatch)
    engine = Engine(random_net(PLACES), VIEWS, "float32", CPU)
    expected = through_streams(engine)
    engine.compile(BATCH)
    torch.testing.assert_close(through_streams(engine), expected)
    assert "going on without it" in capsys.readouterr().err
    assert not list(locations.cache().glob("compiled/*/"))


def test_only_long_jobs_are_compiled_and_only_with_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "sh")
    assert compiling.compiling_pays(1e18) and not compiling.compiling_pays(1e12)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not compiling.compiling_pays(1e18)


def test_nets_are_compiled_only_where_that_is_faster(monkeypatch):
    monkeypatch.setenv("CXX", "sh")
    nets = [random_net({"kind": "frozen", "arch": arch}) for arch in ("test_resnet", "test_vit")]
    engines, found = [Engine(net, VIEWS, "float32", CPU) for net in nets], {}
    for capability in ("AVX512", "AVX2", "DEFAULT"):
        pretend(monkeypatch, capability)
        found[capability] = [engine.should_compile(10**12) for engine in engines]
    assert found == {"AVX512": [True, True], "AVX2": [True, False], "DEFAULT": [False, False]}


@pytest.fixture
def builds(monkeypatch):
    """The folders that `get(key)` has built in. Its libraries are text, and loading reads them."""
    monkeypatch.setattr(compiled_cache, "CompiledNet", lambda file, **_: file.read_text())
    folders = []

    def get(key):
        def build(folder):
            folders.append(folder)
            (folder / LIBRARY).write_text(1000 * key)
            return {"input_shape": [1]}

        assert load_or_build(key, build) == 1000 * key

    return folders, get


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "net.so").write_text(999 * "a" + "b"),
        lambda entry: (entry / "net.so").unlink(),
        lambda entry: (entry / "net.so").chmod(0o666),
        lambda entry: (entry / "net.json").write_text("[]"),
        lambda entry: (entry / "net.json").write_bytes(b"\xff"),
        lambda entry: (f := entry / "net.json").write_text(f.read_text().replace("[1]", "[2]")),
        lambda entry: shutil.copytree(entry.with_name("net-b"), entry, dirs_exist_ok=True),
    ],
)
def test_a_damaged_net_is_compiled_again(builds, capsys, damage):
    folders, get = builds
    get("a"), get("b"), get("a")
    damage(locations.cache() / "compiled" / "net-a")
    get("a"), get("a")
    assert len(folders) == 3 and capsys.readouterr().err.count("is damaged") == 1


@pytest.mark.parametrize("folder", ["", "compiled"])
def test_no_code_comes_from_a_cache_that_others_can_write(builds, capsys, folder):
    folders, get = builds
    get("a")
    (locations.cache() / folder).chmod(0o777)
    assert not is_cached("a")
    get("a")
    assert not folders[1].is_relative_to(locations.cache()) and not folders[1].exists()
    assert "other users can change it" in capsys.readouterr().err


def test_no_code_comes_from_another_users_files(builds, monkeypatch):
    builds[1]("a")
    if os.geteuid() == 0:
        os.chown(locations.cache() / "compiled" / "net-a" / LIBRARY, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not is_cached("a")


def test_a_read_only_cache_gets_no_compiled_net(builds):
    with read_only_cache():
        builds[1]("a")
    assert not locations.cache().exists()


def test_the_nets_used_longest_ago_and_a_killed_build_are_deleted(builds, monkeypatch):
    get, root = builds[1], locations.cache() / "compiled"
    monkeypatch.setattr(compiled_cache, "LIMIT_BYTES", 2500)
    for time, key in enumerate("ab"):
        get(key)
        os.utime(root / f"net-{key}", (time, time))
    (root / ".partial" / "net-z").mkdir(parents=True)
    get("a"), get("c")
    assert {folder.name for folder in root.glob("*/")} == {"net-a", "net-c"}
    monkeypatch.setattr(compiled_cache, "LIMIT_BYTES", 1)
    get("d")
    assert {folder.name for folder in root.glob("*/")} == {"net-d"}
