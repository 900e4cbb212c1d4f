"""What makes nets fast leaves their results alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_nets import CPU, IMAGES, VIEWS, random_net

from pipeline.encoding import engine as engines
from pipeline.encoding.engine import Engine
from pipeline.encoding.extraction import streamed
from pipeline.nets.caffe.layers import LocalResponseNorm
from pipeline.runtime.device import describe_processor

PLACES = {"kind": "places", "arch": "test_resnet", "partial_conv": True}


@pytest.fixture
def three_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_each_core_takes_its_own_batch_and_the_order_holds(three_cores):
    meeting, taken = threading.Barrier(3, timeout=60), []

    def compute(batch):
        if batch[0] < 3:
            meeting.wait()
        return batch[0], torch.get_num_threads()

    results = streamed(int, compute, (taken.append(n) or [n] for n in range(100)), CPU)
    assert next(results) == (0, 1) and len(taken) < 10
    with ThreadPoolExecutor(1) as meanwhile:  # the caller's own threads keep every core
        assert torch.get_num_threads() == meanwhile.submit(torch.get_num_threads).result() == 3
    assert list(results) == [(n, 1) for n in range(1, 100)]


@pytest.mark.parametrize("kind", ["frozen", "stages"])
@pytest.mark.parametrize("arch", ["test_resnet", "test_efficientnet", "legacy_seresnet18"])
def test_cores_that_share_a_net_never_get_each_others_features(three_cores, kind, arch):
    net = random_net({"kind": kind, "arch": arch})
    batches = [[IMAGES[0]], [IMAGES[1]], [255 - IMAGES[0]]]
    expected = list(map(Engine(net, VIEWS, "float32", CPU), batches))
    meeting = threading.Barrier(3, timeout=60)

    def in_step(*_):
        meeting.wait()

    for layer in net.map_layers():
        layer.register_forward_pre_hook(in_step)
    engine = Engine(net, VIEWS, "float32", CPU)
    found = list(streamed(lambda image: image, engine, batches, CPU))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ["test_convnext", "test_vit"])
def test_a_nets_work_is_counted_alike_in_every_precision(arch):
    net = random_net({"kind": "frozen", "arch": arch})
    exact, rounded = (Engine(net, VIEWS, p, CPU).flops_per_image() for p in ("float32", "bfloat16"))
    assert exact == rounded > 0


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("arch", ["test_efficientnet", "test_vit"])
def test_products_through_onednn_give_the_plain_results(monkeypatch, arch):
    net, found = random_net({"kind": "frozen", "arch": arch}), {}
    calls, pointwise = [], engines.pointwise
    monkeypatch.setattr(engines, "pointwise", lambda *args: calls.append(1) or pointwise(*args))
    for pays in (False, True):
        monkeypatch.setattr(engines, "ONEDNN_PAYS", pays)
        engine = Engine(net, VIEWS, "float32", CPU)
        found[pays] = engine(IMAGES), engine.flops_per_image()
        assert bool(calls) == pays
    torch.testing.assert_close(found[True], found[False], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("vendor", "family", "capability", "pays"),
    [
        ("AuthenticAMD", 26, "AVX512", True),
        ("AuthenticAMD", 26, "AVX2", False),
        ("AuthenticAMD", 25, "AVX512", False),
        ("GenuineIntel", 6, "AVX512", False),
    ],
)
def test_products_leave_mkl_only_on_zen_5(tmp_path, vendor, family, capability, pays):
    core = f"processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: {family}\ncpu MHz\t: 2445.4\n\n"
    (tmp_path / "cpuinfo").write_text(2 * core)
    processor = describe_processor(tmp_path / "cpuinfo")
    assert engines.onednn_pays(processor, capability) == pays
    assert not engines.onednn_pays(describe_processor(tmp_path / "absent"), capability)


def test_channels_come_first_on_x86_without_avx2(monkeypatch):
    net, layouts, found = random_net(PLACES), [], []
    net.map_layers()[0].register_forward_hook(lambda *call: layouts.append(call[2].is_contiguous()))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    for capability in ("AVX2", "DEFAULT"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda c=capability: c)
        found.append(Engine(net, VIEWS, "float32", CPU)(IMAGES))
    assert layouts == [False, True]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_only_a_bottleneck_resnets_first_layers_escape_rounding():
    def unrounded(arch):
        net = random_net({"kind": "frozen", "arch": arch})
        engines.round_weights(net, torch.bfloat16)
        weights = [p for p in net.parameters() if p.ndim > 1]
        return sum(weight.dtype == torch.float32 for weight in weights)

    assert (unrounded("resnet26"), unrounded("resnet18")) == (5, 0)


def test_response_norm_has_the_values_and_gradients_of_torchs():
    torch.manual_seed(0)
    x = (200 * torch.randn(2, 9, 3, 3, dtype=torch.float64)).requires_grad_()
    upstream = torch.randn_like(x)
    layers = LocalResponseNorm(9), torch.nn.LocalResponseNorm(5, 1e-4, 0.75, 1)
    ours, theirs = ((y := layer(x), torch.autograd.grad(y, x, upstream)) for layer in layers)
    torch.testing.assert_close(ours, theirs)
