"""A prototxt as G-MS2F's stages and as FOSNet's PlacesNet, and Caffe's oldest format."""

from pathlib import Path

import numpy as np
import pytest
import torch
from caffe_weights import FIXTURES

from pipeline import Predictor
from pipeline.config.loading import load_recipe
from pipeline.encoding.engine import Engine, MultiCrop
from pipeline.methods.fosnet import PartialConv2d
from pipeline.nets.caffe.definition import parse_definition
from pipeline.nets.caffe.formats import message, read_caffemodel, read_solver
from pipeline.nets.factory import load_net, load_pretrained
from pipeline.runtime.device import CPU
from pipeline.runtime.errors import UserError

BLOCK = """
layer {{ name: "{0}" type: "Convolution" bottom: "{1}" top: "{0}"
  convolution_param {{ num_output: 12 kernel_size: 3 pad: 1 stride: {2} }} }}
layer {{ name: "{0}/bn" type: "BatchNorm" bottom: "{0}" top: "{0}" }}
layer {{ name: "{0}/scale" type: "Scale" bottom: "{0}" top: "{0}"
  scale_param {{ bias_term: true }} }}
layer {{ name: "{0}/relu" type: "ReLU" bottom: "{0}" top: "{0}" }}"""
BLOCKS = [("a", "data", 2), ("b", "a", 2), ("b2", "b", 1), ("c", "b2", 2)]
DEPLOY = f"""input: "data" input_dim: [1, 3, 32, 32]
{"".join(BLOCK.format(*block) for block in BLOCKS)}
layer {{ name: "drop" type: "Dropout" bottom: "c" top: "c" }}
layer {{ name: "scores" type: "Convolution" bottom: "c" top: "scores"
  convolution_param {{ num_output: 7 kernel_size: 1 }} }}
layer {{ name: "scores/relu" type: "ReLU" bottom: "scores" top: "scores" }}
layer {{ name: "pool" type: "Pooling" bottom: "scores" top: "pool"
  pooling_param {{ pool: AVE global_pooling: true }} }}"""
SCENE = """extends = "{}.toml"
[nets.scene]
arch = "deploy.prototxt"
weights = "net.caffemodel"
mean = "mean.binaryproto"
scale = 0.02
solver.max_iter = 3
"""


@pytest.fixture
def caffe(project):
    """The tiny recipes on a Caffe net with one classifier, as stages.toml and places.toml."""
    rng, stored = np.random.default_rng(0), message("StoredNet")

    def add(name, *arrays):
        blobs = [{"shape": {"dim": each.shape}, "data": each.ravel()} for each in arrays]
        stored.layer.add(name=name, blobs=blobs)

    for name, bottom, _ in BLOCKS:
        add(name, rng.normal(0, 0.2, (12, 3 if bottom == "data" else 12, 3, 3)), np.zeros(12))
        add(f"{name}/bn", np.zeros(12), np.ones(12), np.ones(1))
        add(f"{name}/scale", rng.uniform(0.5, 1.5, 12), rng.normal(0, 0.2, 12))
    add("scores", rng.normal(0, 1, (7, 12, 1, 1)), np.zeros(7))
    Path("net.caffemodel").write_bytes(stored.SerializeToString())
    Path("deploy.prototxt").write_text(DEPLOY)
    Path("mean.binaryproto").write_bytes((FIXTURES / "mean.binaryproto").read_bytes())
    Path("stages.toml").write_text(SCENE.format("tiny-stages"))
    Path("places.toml").write_text(SCENE.format("tiny-fosnet"))
    return project


def run(project, recipe, *sets):
    words = [word for each in sets for word in ("--set", each)]
    result = project.ok("run", "--dataset", "photos", "--recipe", recipe, *words)
    return result, {name: head["top1"] for name, head in project.evaluate()["heads"].items()}


def test_a_prototxt_is_cut_into_stages_and_starts_from_a_linear_probe(caffe):
    _, top1 = run(caffe, "stages.toml", "nets.scene.augment=crop", "solver.base_lr=1e-9")
    assert min(top1.values()) > 90  # at this rate only the probe can have learnt
    net, views = load_net(caffe.run.net_path("scene")), caffe.run.recipe.views
    assert net.config.stages == ("a", "b2", "c")
    assert net.mean_offsets(40).abs().max() > 10  # the mean image is stored with it
    pixels = np.random.default_rng(0).integers(0, 256, (2, 40, 40, 3), np.uint8)
    plain = MultiCrop(net, views)(torch.from_numpy(pixels))
    torch.testing.assert_close(Engine(net, views, "float32", CPU)(pixels), plain, atol=1e-3, rtol=0)

    # Its file starts the same net again, with the classifiers that it has learnt.
    again = load_pretrained(
        caffe.run.recipe.nets["scene"],
        caffe.run.net_path("scene"),
        32,
        ("beach", "church/indoor", "forest"),
    )
    torch.testing.assert_close(dict(again.named_parameters()), dict(net.named_parameters()))

    result, _ = run(caffe, "stages.toml", "nets.scene.linear_probe=false", "solver.base_lr=1e-9")
    assert "new classifiers" not in result.stderr
    assert load_net(caffe.run.net_path("scene")).classifiers[2].weight.abs().max() < 1e-6


def test_a_prototxt_is_a_placesnet_also_end_to_end(caffe):
    joint = ("end_to_end=true", "default_head=ccm-ccg-bn", "joint_solver.max_iter=2")
    frozen = "nets.scene.param.b*.lr_mult=0"
    _, top1 = run(caffe, "places.toml", *joint, frozen, "fusion.solver.max_iter=5")
    assert top1["scene"] > 90
    net = load_net(caffe.run.net_path("scene"))
    start = read_caffemodel(Path("net.caffemodel"))
    names = ("a", "b", "b2/scale", "c")
    kept = [torch.equal(net.trunk.get_submodule(name).weight, start[name][0]) for name in names]
    assert kept == [False, True, True, False]
    assert type(net.trunk.get_submodule("c")) is PartialConv2d
    assert net(torch.rand(2, 3, 64, 64))["grid"].shape == (2, 3, 8, 8)
    assert "scl" in (caffe.run.curves_folder / "scene.csv").read_text().splitlines()[0]
    caffe.ok("export", "model.safetensors")
    photo = "photos/test/forest/16.jpg"
    assert Predictor.load("model.safetensors").predict([photo])[0].label == "forest"


def test_a_nets_own_rectified_classifier_takes_the_probe(caffe):
    Path("own.toml").write_text(
        SCENE.partition("\n")[2] + "solver.base_lr = 1e-9\nsolver.batch_size = 8\n"
        '[heads]\nscene = { kind = "product", inputs = ["scene.logits"] }'
    )
    assert run(caffe, "own.toml")[1]["scene"] > 90


def test_a_fine_tune_that_ends_below_its_start_is_not_kept(caffe, monkeypatch):
    def ruinous(job):  # no rate does this: a probe tells the tints apart from any live layer
        for parameter in job.objective.parameters():
            torch.nn.init.zeros_(parameter)
        return []

    monkeypatch.setattr("pipeline.experiments.steps.finetune.train", ruinous)
    result, top1 = run(caffe, "stages.toml")
    assert "keeps its starting weights" in result.stderr
    assert top1["s3"] == 100


@pytest.mark.parametrize("recipe", ["stages.toml", "tiny-stages.toml"])
def test_one_setting_freezes_the_stages(caffe, recipe):
    _, top1 = run(caffe, recipe, "nets.scene.kind=frozen")
    assert list(top1) == ["model-f"]
    inputs = ("scene.feature1", "scene.feature2", "scene.feature")
    assert caffe.run.recipe.heads["model-f"].inputs == inputs


def test_a_file_freezes_the_net_that_it_inherits(tmp_path):
    for parent, dataset, heads in (("fosnet", "mit67", 12), ("gms2f", "sun397", 1)):
        file = tmp_path / "frozen.toml"
        file.write_text(f'extends = "{parent}"\nnets.scene.kind = "frozen"')
        recipe = load_recipe(str(file), dataset, weights="mine.pth")
        assert not any(map(recipe.is_tuned, recipe.nets))
        assert (len(recipe.heads), recipe.nets["scene"].weights) == (heads, "mine.pth")
    assert recipe.heads["model-f"].inputs[-1] == "scene.feature3"  # GoogLeNet has three of its own


def test_only_the_papers_own_nets_and_old_runs_go_without_a_probe():
    def has_probe(*arguments, **options):
        return load_recipe(*arguments, **options).nets["scene"].linear_probe

    assert not any(map(has_probe, ("gms2f", "fosnet", "placesnet")))
    assert all(map(has_probe, ("gms2f-resnet18", "fosnet-resnet50", "placesnet-short")))
    assert has_probe("gms2f", sets=["nets.scene.arch=caffe-vgg16"])
    old = load_recipe("gms2f-resnet18", sets=["nets.scene.linear_probe=false"])
    assert not has_probe("gms2f-resnet18", earlier=old)


@pytest.mark.parametrize(
    ("arch", "stages", "last_map"),
    [
        ("caffe-alexnet", ("norm2|conv2", "conv5", "fc7"), "pool5"),
        ("caffe-vgg16", ("conv4_3", "conv5_3", "fc7"), "pool5"),
        ("googlenet", (), "inception_5b/output"),
    ],
)
def test_default_stages_of_published_nets(arch, stages, last_map):
    def of(recipe):
        return load_recipe(recipe, sets=[f"nets.scene.arch={arch}"]).nets["scene"].stages

    assert len(found := of("gms2f-resnet18")) == len(stages)
    assert all(blob in names.split("|") for blob, names in zip(found, stages, strict=True))
    assert of("fosnet-cpu") == (last_map,)


def test_stages_can_be_named(caffe):
    def widths(recipe, stages):
        spec = load_recipe(recipe, sets=[f"nets.scene.stages={stages}"]).nets["scene"]
        return [m.shape[-1] for m in load_pretrained(spec, None, 32, "ab").backbone.probe()]

    assert widths("stages.toml", '["b", "b2", "c"]') == [8, 8, 4]
    assert widths("tiny-stages.toml", '["layer1", "layer3", "layer4"]') == [8, 2, 1]
    with pytest.raises(UserError, match="has no blob 'd'"):
        widths("stages.toml", '["a", "b", "d"]')
    with pytest.raises(UserError, match="layer3, layer4"):
        widths("tiny-stages.toml", '["layer1", "layer2", "layer3"]')


def test_the_oldest_format_gives_the_same_net(tmp_path):
    v0 = """input: "data" input_dim: [1, 3, 9, 9]
    layers { layer { name: "c" type: "conv" num_output: 6 kernelsize: 3 pad: 1 stride: 2 group: 3
      biasterm: false weight_filler { type: "gaussian" std: 0.5 } blobs_lr: 2. weight_decay: 0. }
      bottom: "data" top: "c" }
    layers { layer { name: "n" type: "lrn" local_size: 3 alpha: 0.1 } bottom: "c" top: "n" }
    layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 5 } bottom: "n" top: "p" }
    layers { layer { name: "d" type: "dropout" dropout_ratio: 0.25 } bottom: "p" top: "p" }"""
    current = """input: "data" input_dim: [1, 3, 9, 9]
    layer { name: "c" type: "Convolution" bottom: "data" top: "c" param { lr_mult: 2 decay_mult: 0 }
      convolution_param { num_output: 6 kernel_size: 3 pad: 1 stride: 2 group: 3 bias_term: false
      weight_filler { type: "gaussian" std: 0.5 } } }
    layer { name: "n" type: "LRN" bottom: "c" top: "n" lrn_param { local_size: 3 alpha: 0.1 } }
    layer { name: "p" type: "Pooling" bottom: "n" top: "p"
      pooling_param { pool: AVE kernel_size: 5 } }
    layer { name: "d" type: "Dropout" bottom: "p" top: "p"
      dropout_param { dropout_ratio: 0.25 } }"""
    assert parse_definition(v0, "v0").text == parse_definition(current, "current").text
    with pytest.raises(UserError, match="'n' does not take kernelsize"):
        parse_definition(v0.replace("local_size", "kernelsize"), "v0")

    # Written byte by byte: layers (2) { layer (1) { name (1), blobs (50) { shape, data } } }
    blob = bytes([8, 1, 16, 1, 24, 1, 32, 2, 42, 8]) + np.float32([3, 4]).tobytes()
    layer = b"\x0a\x01c\x92\x03" + bytes([len(blob)]) + blob
    (tmp_path / "v0.caffemodel").write_bytes(bytes([18, len(layer) + 2, 10, len(layer)]) + layer)
    assert read_caffemodel(tmp_path / "v0.caffemodel")["c"][0].tolist() == [[[[3, 4]]]]


def test_a_forks_ten_test_crops_and_several_gpus(tmp_path):
    text = (FIXTURES / "train_val.prototxt").read_text()
    head, _, tail = text.rpartition("transform_param {")
    (tmp_path / "net.prototxt").write_text(f"{head}transform_param {{ multi_view: true {tail}")
    sets = [f"nets.places.arch={tmp_path}/net.prototxt", "nets.places.mean=[0]"]
    (tmp_path / "r.toml").write_text(
        'nets.places.arch = "caffe-vgg16"\nheads.svm = { kind = "svm", inputs = ["places.prob"] }'
    )
    assert load_recipe(str(tmp_path / "r.toml"), sets=sets).views.count == 10
    (tmp_path / "solver.prototxt").write_text("base_lr: 0.1 max_iter: 5 device_id: [0,1]")
    assert read_solver(tmp_path / "solver.prototxt")["max_iter"] == 5
