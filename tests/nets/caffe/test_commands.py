"""A prototxt net through the commands."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from caffe_weights import FIXTURES
from support import Project

from pipeline.config.loading import load_recipe
from pipeline.config.schema import NetSpec, Views
from pipeline.encoding.engine import Engine, MultiCrop
from pipeline.estimators import FeatureExtractor
from pipeline.images.transforms import read_resized
from pipeline.nets.caffe.formats import as_state, read_caffemodel
from pipeline.nets.factory import load_net, load_pretrained
from pipeline.runtime.device import CPU
from pipeline.runtime.errors import UserError
from pipeline.store.shared import store_entries
from pipeline.tagging.predictor import Predictor

PHOTOS = sorted(FIXTURES.glob("photos/train/*/*.png"))
RECIPE = """precision = "float32"
[nets.places]
arch = "{net}.prototxt"
weights = "{net}.caffemodel"
outputs = ["{blob}", "prob"]
{more}
[heads]
svm = {{ kind = "svm", inputs = ["places.{blob}"] }}
"""
RUN = ("run", "--dataset", "photos", "--recipe", "nets/recipe.toml")


@pytest.fixture
def caffe(tmp_path, monkeypatch):
    """A working folder with `photos/`, and Caffe's files in `nets/`."""
    shutil.copytree(FIXTURES, tmp_path / "nets")
    shutil.move(tmp_path / "nets/photos", tmp_path)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


def write_recipe(net, blob, more=""):
    Path("nets/recipe.toml").write_text(RECIPE.format(net=net, blob=blob, more=more))


def edit(file, old, new):
    text = Path("nets", file).read_text()
    assert old in text
    Path("nets", file).write_text(text.replace(old, new))


def test_audit_takes_the_folder_of_weights_that_run_takes(caffe):
    write_recipe("train_val", "pool2")
    Path("nets/weights").mkdir()
    shutil.move("nets/train_val.caffemodel", "nets/weights")
    edit("recipe.toml", "train_val.caffemodel", str(Path("nets/weights").absolute()))
    caffe.ok(*RUN)
    caffe.ok("audit", *RUN[1:])
    assert len(store_entries()) == 1  # one net, under one key


def test_three_steps_of_a_solver_file_give_caffes_weights_and_blobs(caffe):
    write_recipe("train_val", "pool2")
    caffe.ok(*RUN, "--set", "solver=nets/solver.prototxt")
    net = load_net(caffe.run.net_path("places"))
    before, after = (
        net.convert(as_state(read_caffemodel(FIXTURES / f"{name}.caffemodel")))
        for name in ("train_val", "three_steps")
    )
    ours = net.state_dict()
    for name, theirs in after.items():
        change = (theirs - before[name]).abs().max()
        assert (ours[name] - theirs).abs().max() <= 1e-4 * change + 1e-7, name
    unchanged = {name for name in after if torch.equal(before[name], ours[name])}
    statistics = {f"trunk.bn2.{name}" for name in ("running_mean", "running_var", "scale_factor")}
    assert unchanged == {"trunk.conv1.bias", *statistics}

    views, theirs = caffe.run.recipe.views, np.load(FIXTURES / "three_steps.npz")
    found = Engine(net, views, "float32", CPU)([read_resized(each, views) for each in PHOTOS[:2]])
    np.testing.assert_allclose(found["logits2"][:, 0], theirs["fc"], atol=1e-5)
    np.testing.assert_allclose(found["pool2"][:, 0], theirs["pool2"].mean((2, 3)), atol=1e-5)

    # The result starts a frozen net with other outputs, under its own mean image.
    spec = NetSpec(arch="nets/train_val.prototxt", outputs=["fc"])
    again = load_pretrained(spec, caffe.run.net_path("places"), 20, ())
    reused = Engine(again, views, "float32", CPU)([read_resized(PHOTOS[0], views)])
    torch.testing.assert_close(reused["fc"], found["logits2"][:1])


def test_exports_need_none_of_caffes_files(caffe):
    write_recipe(
        "layers", "flat.gate", 'mean = "mean.binaryproto"\n[views]\nresize = 26\ncount = 2'
    )
    edit("recipe.toml", '"places.flat.gate"', '"places.flat.gate", "places.prob"')
    caffe.ok(*RUN)
    expected = caffe.predict("photos/test")
    shutil.rmtree("nets")
    caffe.ok("cam", PHOTOS[0], "--out", "cam.png")
    assert FeatureExtractor.from_run().fit().widths_ == {"flat_gate": 4, "prob": 5}
    for name in ("model.safetensors", "model.onnx"):
        caffe.ok("export", name)
        assert str(caffe.folder).encode() not in Path(name).read_bytes()
    shutil.rmtree("workspace")
    assert caffe.predict("photos/test", "--model", "model.safetensors") == expected
    model = Predictor.load("model.safetensors")
    pixels = np.stack([read_resized(photo, model.views) for photo in PHOTOS[:3]])
    found = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"pixels": pixels})
    tops = [dict(each.top) for each in model.predict(PHOTOS[:3], top_k=3)]
    np.testing.assert_allclose(found[0], [[top[name] for name in "abc"] for top in tops], atol=1e-5)


def test_editing_the_definition_or_the_mean_outdates_features_and_moving_them_does_not(caffe):
    def recomputed(*words):
        return "9 newly computed" in caffe.ok(*(words or RUN)).stderr

    write_recipe("layers_2014", "pool1/3x3")
    assert recomputed()
    edit("layers_2014.prototxt", "# The generation", "# Of the generation")
    shutil.copytree("nets", "elsewhere")
    key = caffe.run.record.nets["places"].key
    assert not recomputed(*RUN[:-1], "elsewhere/recipe.toml")
    assert caffe.run.record.nets["places"].key == key
    edit("layers_2014.prototxt", "alpha: 0.001", "alpha: 0.002")
    assert recomputed()
    mean = Path("nets/mean.binaryproto").read_bytes()
    Path("nets/mean.binaryproto").write_bytes(mean[:100] + bytes(4) + mean[104:])
    assert recomputed()


def test_a_fine_tune_is_not_kept_or_replaced_in_silence_after_an_edit(caffe):
    write_recipe("train_val", "pool2", 'solver = "solver.prototxt"')
    caffe.ok("finetune", *RUN[1:])
    edit("train_val.prototxt", "lr_mult: 10", "lr_mult: 5")
    assert "Add --force" in caffe.fails("finetune", *RUN[1:])


def test_a_train_val_file_fills_in_what_the_recipe_leaves_out(caffe, capsys):
    def loaded(*sets):
        recipe = load_recipe("nets/recipe.toml", sets=["solver=nets/solver.prototxt", *sets])
        net, views = recipe.nets["places"], recipe.views
        return (
            net.solver.batch_size,
            net.loss_weights,
            net.mirror,
            net.scale,
            views.resize,
            views.crop,
        )

    write_recipe("train_val", "pool2")
    assert loaded() == (6, (0.3, 1), False, 0.02, 20, 20)
    own = ("solver.batch_size=2", "nets.places.loss_weights=[0,1]", "views.resize=24")
    assert loaded(*own, "nets.places.mirror=true") == (2, (0, 1), True, 0.02, 24, 20)

    # A deploy file gives way to the training form that its solver names, but not to another net.
    Path("nets/deploy.prototxt").write_text(
        'input: "data" input_dim: [1, 3, 20, 20] '
        'layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1" } '
        'layer { name: "old" type: "InnerProduct" bottom: "conv1" top: "old" }'
    )
    write_recipe("deploy", "conv1")
    assert loaded() == (6, (0.3, 1), False, 0.02, 20, 20)
    assert "train_val.prototxt, is trained in place of" in capsys.readouterr().err
    write_recipe("layers", "conv1")
    assert loaded() == (20, (), True, 1, 23, 23)
    assert "only its schedule is used" in capsys.readouterr().err

    Path("nets/mean.binaryproto").unlink()
    write_recipe("train_val", "pool2")
    with pytest.raises(UserError, match=r"names the mean file mean\.binaryproto"):
        loaded()
    assert loaded("nets.places.mean=[104,117,123]")[0] == 6


@pytest.mark.parametrize(("net", "batch", "crop"), [("alexnet", 128, 227), ("vgg16", 48, 224)])
def test_csails_solvers_and_their_nets(shared, net, batch, crop):
    zoo = shared / "caffe/zoo"
    sets = [f"nets.places.arch={zoo}/deploy_{net}_places365.prototxt"]
    sets += [f"solver={zoo}/solver_{net}.prototxt"]
    recipe = load_recipe("places365-vgg-svm", sets=sets)
    found = recipe.nets["places"]
    assert (recipe.views.resize, recipe.views.crop, recipe.views.filter) == (256, crop, "caffe")
    assert (found.arch_name, found.solver.batch_size) == (f"train_val_{net}.prototxt", batch)


def test_an_extractor_takes_a_prototxt_and_sees_its_edits(caffe):
    def features():
        extractor = FeatureExtractor(
            Path("nets/layers_2014.prototxt"),
            weights="nets/layers_2014.caffemodel",
            outputs=["pool1/3x3", "fc8"],
            views={"resize": 20},
            float32=True,
            memory="memory",
        )
        return extractor.fit_transform(PHOTOS)

    theirs = np.load(FIXTURES / "layers_2014.npz")
    expected = np.hstack([theirs["pool1/3x3"].mean((2, 3)), theirs["fc8"]])
    np.testing.assert_allclose(features(), expected, rtol=1e-4, atol=1e-5)
    edit("layers_2014.prototxt", "alpha: 0.001", "alpha: 0.1")
    assert np.abs(features() - expected).max() > 0.1


def test_the_whole_pass_is_one_graph_for_the_compiler():
    spec = NetSpec(arch=str(FIXTURES / "layers.prototxt"), mean=str(FIXTURES / "mean.binaryproto"))
    net = load_pretrained(spec, FIXTURES / "layers.caffemodel", 23, ()).eval().requires_grad_(False)
    net.fuse_layers()
    model, pixels = MultiCrop(net, Views(resize=26, crop=23)), torch.full((2, 26, 26, 3), 9).byte()
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=False)
        torch.testing.assert_close(compiled(pixels), model(pixels))


def test_dense_views_are_cut_where_the_windows_fit_and_refused_where_not():
    spec = NetSpec(arch=str(FIXTURES / "layers_2014.prototxt"), mean=[0], outputs=["conv1", "fc8"])
    net = load_pretrained(spec, FIXTURES / "layers_2014.caffemodel", 16, ())
    pixels = [np.full((20, 20, 3), 99, np.uint8)]
    dense = Engine(net, Views(resize=20, crop=16, count=10, dense=True), "float32", CPU)(pixels)
    assert {name: v.shape for name, v in dense.items()} == {"conv1": (1, 10, 6), "fc8": (1, 10, 4)}
    spec = NetSpec(arch=str(FIXTURES / "layers.prototxt"), mean=[0])
    net = load_pretrained(spec, None, 23, ())
    with pytest.raises(UserError, match=r"views\.dense = false"):
        Engine(net, Views(resize=40, crop=23, count=10, dense=True), "float32", CPU)(
            [np.zeros((40, 40, 3), np.uint8)]
        )
