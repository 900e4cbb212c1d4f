import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from safetensors.torch import save_file

from pipeline import UserError, export_onnx, zero_shot_predictor
from pipeline.config.schema import NetSpec
from pipeline.encoding import lazy_net
from pipeline.encoding.extraction import Encoder
from pipeline.encoding.int8 import MERGES, engine, int8_pays, transformer
from pipeline.encoding.int8.engine import prepared_nets
from pipeline.encoding.int8.layers import Graph, merge_tokens, quantise_weights
from pipeline.encoding.onnx_graph import TELEMETRY, open_session
from pipeline.images.transforms import read_resized
from pipeline.nets.base import to_rgb
from pipeline.nets.factory import load_pretrained
from pipeline.runtime import device, locations
from pipeline.store.shared import store_entries
from pipeline.tagging import predictor
from pipeline.tagging.zero_shot import SIGLIP, VIEWS, DualEncoder

pytest_plugins = ["tiny_siglip"]
REPOSITORY = SIGLIP.arch
DINOV2 = "vit_small_patch14_dinov2.lvd142m"


@pytest.fixture
def in_int8(tiny_siglip, tmp_path_factory, monkeypatch):
    """The tiny SigLIP merges tokens, and has the test's own cache. Returns the nets prepared."""
    prepared, prepare = [], engine._prepare

    def prepare_once(net, folder):
        prepared.append(net.arch)
        if not (kept := tmp_path_factory.getbasetemp() / f"int8-{net.id}").exists():
            prepare(net, folder)
            shutil.copytree(folder, kept)
        shutil.copytree(kept, folder, dirs_exist_ok=True)

    monkeypatch.setitem(MERGES, REPOSITORY, {0: 0.125})
    monkeypatch.setattr(engine, "prepared_nets", prepared_nets)
    monkeypatch.setattr(engine, "_prepare", prepare_once)
    monkeypatch.setattr(device, "_detected_features", lambda: frozenset(["avx2"]))
    monkeypatch.setenv("PIPELINE_DEVICE", "cpu")
    return prepared


def pictures(project, count=6):
    files = sorted(Path("photos").rglob("*.*"))[::5][:count]
    return files, [read_resized(file, VIEWS) for file in files]


def uneven(net):
    """`net` with uneven norms, biases and layer scales, as trained nets have."""
    with torch.no_grad(), device.seeded(0):
        for parameter in net.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return net.eval()


@pytest.mark.parametrize("arch", [REPOSITORY, DINOV2])
def test_smoothing_and_folding_change_no_output(tiny_siglip, monkeypatch, arch):
    if arch == DINOV2:
        net = load_pretrained(NetSpec(arch=arch), None, 56, ())
        net.trunk.blocks = net.trunk.blocks[:2]
    else:
        net = lazy_net.LazyNet.pretrained(SIGLIP, 224).load()
    monkeypatch.setitem(MERGES, arch, {})

    def exact_products(g, x, weights, after_gelu=False):
        return [g.MatMul(x, weight.T) for weight in weights]

    monkeypatch.setattr(transformer, "products", exact_products)
    side = net.config.size
    crops = torch.randint(256, (2, side, side, 3), dtype=torch.uint8)

    @torch.no_grad()
    def check():
        expected = net(to_rgb(crops))
        session = open_session(transformer.int8_graph(net).SerializeToString(), 1)
        values = map(torch.from_numpy, session.run(None, {"crops": crops.numpy()}))
        found = dict(zip((output.name for output in session.get_outputs()), values, strict=True))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(net(to_rgb(crops)), expected, atol=0, rtol=0)

    uneven(net).requires_grad_(False)
    check()
    # Equal patches with no positions are equal tokens, and merging those must lose nothing.
    trunk = net.trunk
    (trunk.pos_embed if arch == DINOV2 else trunk.embeddings.position_embedding.weight).zero_()
    crops[:, : side // 2] = 128
    monkeypatch.setitem(MERGES, arch, {0: 0.2})
    check()


def test_merging_keeps_the_weighted_mean_and_spares_the_important():
    tokens, sizes = torch.randn(3, 11, 4), torch.randint(1, 4, (3, 11, 1)).float()
    importance = torch.ones(3, 11).index_fill(1, torch.tensor(4), 1e30)
    g = Graph()
    given = (g.Identity(each) for each in (tokens, sizes, tokens, importance[..., None]))
    results = [helper.make_tensor_value_info(n, 1, None) for n in merge_tokens(g, *given, 11, 5)]
    graph = helper.make_graph(g.nodes, "merge", [], results, g.weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
    merged, new_sizes = map(
        torch.from_numpy, open_session(model.SerializeToString(), 1).run([], {})
    )

    assert merged.shape == (3, 6, 4)
    torch.testing.assert_close(new_sizes.sum(1), sizes.sum(1))
    torch.testing.assert_close((merged * new_sizes).sum(1), (tokens * sizes).sum(1))
    assert torch.equal(merged[:, 0], tokens[:, 4])


@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_products_do_not_saturate(tmp_path, rows):
    weight = torch.cat([torch.randn(30, 64), torch.ones(1, 64), torch.zeros(1, 64)])
    as_bytes, scale = quantise_weights(weight)
    assert ((as_bytes * scale[:, None] - weight).abs() <= 0.501 * scale[:, None]).all()
    assert as_bytes.abs().max() > 100  # and not the 63 that would be safe for any pair

    x, w = np.full((rows, 64), 255, np.uint8), as_bytes.T.numpy().copy()
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.INT32, None)],
        [numpy_helper.from_array(w, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    onnx.save(model, tmp_path / "product.onnx")
    (y,) = open_session(tmp_path / "product.onnx", 1).run(None, {"x": x})
    np.testing.assert_array_equal(y, x.astype(int) @ w.astype(int))


def test_int8_is_only_for_a_cpu_with_avx2(monkeypatch):
    monkeypatch.setattr(device, "_detected_features", lambda: frozenset(["avx2"]))
    assert int8_pays(torch.device("cpu"))
    assert not int8_pays(torch.device("cuda"))
    monkeypatch.setattr(device, "_detected_features", frozenset)
    assert not int8_pays(torch.device("cpu"))


def test_other_crops_and_nets_with_a_classifier_have_no_int8_form(tmp_path, monkeypatch):
    def has_int8(size, classes):
        file = str(tmp_path / f"{size}-{classes}.safetensors")
        save_file(
            timm.create_model("test_vit", img_size=size, num_classes=classes).state_dict(), file
        )
        return lazy_net.LazyNet.pretrained(NetSpec(arch="test_vit", weights=file), size).has_int8

    monkeypatch.setitem(MERGES, "test_vit", {})
    assert has_int8(224, classes=0)
    assert not has_int8(224, classes=5)
    assert not has_int8(112, classes=0)


def test_features_are_near_the_exact_ones_whatever_the_batch(project, in_int8, monkeypatch):
    monkeypatch.delenv(TELEMETRY)
    images = pictures(project)[1]
    fast, exact = (DualEncoder(float32=float32).image_encoder() for float32 in (False, True))
    together = fast.engine(images)["feature"]

    assert (fast.dtype, exact.dtype) == ("int8", "float32")
    assert F.cosine_similarity(together, exact.engine(images)["feature"], dim=2).min() > 0.995
    assert torch.equal(fast.engine(images[2:3])["feature"], together[2:3])
    assert TELEMETRY not in os.environ


def test_a_net_is_prepared_once_and_again_if_its_file_is_damaged(project, in_int8, monkeypatch):
    images = pictures(project, 1)[1]

    def features():
        return DualEncoder().image_encoder().engine(images)["feature"]

    first = features()
    assert torch.equal(features(), first)
    assert len(in_int8) == 1
    (graph,) = (locations.cache() / "int8").glob("*/*.onnx")
    content = graph.read_bytes()
    for damaged in (b"", content[:-9], content[:9000] + b"\xff\x7f" + content[9002:]):
        graph.write_bytes(damaged)
        assert torch.equal(features(), first)
        assert graph.read_bytes() == content

    graph.write_bytes(damaged)
    monkeypatch.setattr(engine, "shutil", Mock())  # it cannot be removed
    assert torch.equal(features(), first)


def test_the_nets_used_longest_ago_are_deleted(project, in_int8, monkeypatch):
    for time, name in enumerate(["oldest", "old"]):
        (prepared_nets() / name).mkdir(parents=True)
        (prepared_nets() / name / "net.onnx").write_bytes(bytes(10**7))
        os.utime(prepared_nets() / name, (time, time))
    for limit, others in ((1.9e7, {"old"}), (1, set())):
        monkeypatch.setattr(engine, "LIMIT_BYTES", limit)
        used = DualEncoder().image_encoder().engine.graph.parent.name
        assert {folder.name for folder in prepared_nets().glob("*/")} == {used, *others}
    assert len(in_int8) == 1


def test_dinov2s_graph_gives_its_features(project, monkeypatch):
    net = load_pretrained(NetSpec(arch=DINOV2), None, 224, ())
    net.trunk.blocks = net.trunk.blocks[:2]
    monkeypatch.setitem(MERGES, DINOV2, {0: 0.1})
    images, lazy = pictures(project, 3)[1], lazy_net.LazyNet.of(uneven(net))
    fast, exact = (Encoder(lazy, VIEWS, dtype).engine(images) for dtype in ("int8", "float32"))
    assert lazy.has_int8 and list(fast) == list(exact) == ["patches", "feature"]
    for name, values in exact.items():  # centred, as what all images share would hide an error
        centred = (each - values.mean(0) for each in (fast[name], values))
        assert F.cosine_similarity(*centred, dim=2).min() > 0.98


def test_a_cache_that_cannot_be_written_costs_only_time(project, in_int8):
    locations.cache().mkdir(exist_ok=True)
    (locations.cache() / "int8").touch()
    images = pictures(project, 1)[1]
    assert DualEncoder().image_encoder().engine(images)["feature"].isfinite().all()


def test_dtypes_never_mix_and_warm_commands_load_no_net(project, in_int8, monkeypatch):
    project.ok("run", "--dataset", "photos", "--recipe", "frozen-siglip")
    assert project.run.record.dtype_of("siglip") == "int8"
    project.ok("export", "model.safetensors")
    files = pictures(project)[0]
    monkeypatch.setattr(predictor, "restore_net", Mock(wraps=predictor.restore_net))
    project.ok("predict", files[0], "--model", "model.safetensors")
    predictor.restore_net.assert_not_called()
    sources = [[], ["--model", "model.safetensors"], ["--labels", "sea,wood"]]
    for source in sources:
        project.ok("predict", files[0], *source)
        project.ok("predict", files[0], *source, "--float32")
    counts = {entry.dtype: entry.images for entry in store_entries()}
    assert counts == {"int8": len(list(Path("photos").rglob("*.*"))), "float32": 1}

    for module, name in [
        (lazy_net, "load_pretrained"),
        (predictor, "restore_net"),
        (predictor, "load_net"),
    ]:
        monkeypatch.setattr(module, name, Mock(side_effect=AssertionError(name)))
    for number, source in enumerate(sources):
        Path("new.png").write_bytes(files[0].read_bytes() + bytes(number + 1))
        project.ok("predict", "new.png", *source)
        project.ok("predict", files[0], *source, "--float32")
    assert len(in_int8) == 1
    with pytest.raises(AssertionError, match="restore_net"):  # most have no float32 features
        project.evaluate("--model", "model.safetensors", "--dataset", "photos", "--float32")
    assert project.evaluate("--model", "model.safetensors", "--dataset", "photos")["top1"] > 0


def test_a_run_keeps_its_dtype_and_a_stated_precision_is_obeyed(project, in_int8, monkeypatch):
    request = ("--dataset", "photos", "--recipe", "frozen-siglip")
    project.ok("finetune", *request, "--set", "precision=float32")
    assert project.run.record.dtype_of("siglip") == "float32"
    project.ok("finetune", *request)
    monkeypatch.setattr(device, "_detected_features", frozenset)
    project.ok("run", *request)
    assert project.run.record.dtype_of("siglip") == "int8"
    assert project.evaluate()["int8"] == ["siglip"]


def test_a_model_that_is_replaced_before_its_net_is_loaded_is_refused(finished):
    project = finished("tiny-stages")
    project.ok("export", "model.safetensors", "--head", "model-s")
    lazy = predictor.Predictor.load("model.safetensors", lazy=True)
    project.ok("export", "model.safetensors", "--head", "model-f")
    with pytest.raises(UserError, match="was replaced"):
        lazy.predict(pictures(project, 1)[0])


def test_the_onnx_export_is_the_int8_net_in_standard_operators(project, in_int8):
    files, images = pictures(project, 3)
    model = zero_shot_predictor(["sea", "wood", "town"], closed_set=True)
    export_onnx(model, "model.onnx")
    graph = onnx.load("model.onnx").graph
    nodes, scalars = graph.node, {each.name for each in graph.initializer if not each.dims}
    # OpenVINO gives an empty result for a scale on an axis of unknown length.
    assert all(node.input[1] in scalars for node in nodes if node.op_type == "QuantizeLinear")
    assert {node.domain for node in nodes} == {""}
    onnx.checker.check_model("model.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession("model.onnx", options)
    fused = [node.op_type for node in onnx.load("fused.onnx").graph.node]
    assert fused.count("MatMulIntegerToFloat") == 2 * 6 + 2 and "DequantizeLinear" not in fused

    session = open_session(Path("model.onnx"), 1)
    together = session.run(None, {"pixels": np.stack(images)})[0]
    alone = session.run(None, {"pixels": images[1][None]})[0]
    rows = [dict(row.top) for row in model.predict(files, top_k=3)]
    expected = [[row[name] for name in model.classes] for row in rows]
    np.testing.assert_allclose(together, expected, atol=2e-3)
    np.testing.assert_allclose(alone[0], together[1], atol=1e-6)


def test_several_views_of_an_int8_net_are_exported(project, in_int8):
    views = ("--set", "views.count=10", "--set", "views.resize=240")
    project.ok("run", "--dataset", "photos", "--recipe", "frozen-siglip", *views)
    model, files = predictor.Predictor.from_run(), pictures(project, 2)[0]
    export_onnx(model, "model.onnx")
    pixels = np.stack([read_resized(file, model.views) for file in files])
    found = open_session(Path("model.onnx"), 1).run(None, {"pixels": pixels})[0]
    expected = [row.confidence for row in model.predict(files)]
    np.testing.assert_allclose(found.max(1), expected, atol=1e-4)
