"""Prototxt nets against the blobs that real Caffe computed, and against CSAIL's definitions."""

import numpy as np
import pytest
import torch
from caffe_weights import FIXTURES, write_caffemodel
from torch import nn

from pipeline.config.schema import NetSpec, Views
from pipeline.encoding.engine import Engine
from pipeline.images.transforms import read_resized
from pipeline.nets.caffe.assembly import Assembler
from pipeline.nets.caffe.definition import (
    COMPUTING_TYPES,
    TEST,
    parse_definition,
    published_definition,
    read_definition,
)
from pipeline.nets.caffe.formats import as_state, read_caffemodel
from pipeline.nets.caffe.graph import Graph
from pipeline.nets.caffe.layers import BatchNorm, Pooling
from pipeline.nets.factory import load_pretrained
from pipeline.runtime.device import CPU

PHOTOS = sorted(FIXTURES.glob("photos/train/*/*.png"))
WITH_WEIGHTS = ("BatchNorm", "Convolution", "InnerProduct", "Scale")
INPUT = 'input: "data" input_dim: [1, 3, 16, 16] '


def assert_matches(ours, theirs):
    assert ours.shape == theirs.shape
    assert np.abs(np.asarray(ours) - theirs).max() < 1e-5 * np.abs(theirs).max()


def assembled(definition, blobs, weights):
    root = nn.Module()
    assembler = Assembler(definition, root, lambda x: x.replace(".", "_"), definition.input.crop)
    _, program = assembler.programs(lambda g: {b: g.blobs[b] for b in blobs}, False, 0, ())
    for layer in assembler.learned.values():
        state = layer.take(weights, root.get_submodule(layer.path))
        assert not root.load_state_dict(state, strict=False).unexpected_keys
    return root.eval().requires_grad_(False), program


@pytest.mark.parametrize("wanted", ["every blob", "the last"])
@pytest.mark.parametrize("folded", [False, True])
def test_every_layer_gives_caffes_blobs(wanted, folded):
    theirs, definition = (
        np.load(FIXTURES / "layers.npz"),
        read_definition(FIXTURES / "layers.prototxt"),
    )
    assert {layer.type for layer in definition.layers} == COMPUTING_TYPES.keys() - {"Axpy"}
    blobs = list(theirs) if wanted == "every blob" else ["fc2"]
    weights = as_state(read_caffemodel(FIXTURES / "layers.caffemodel"))
    root, program = assembled(definition, blobs, weights)
    if folded:
        program.fold(root)
        assert [s.path for s in program.steps if s.kind == "BatchNorm"] == ["bn3"]
        assert not any(isinstance(module, BatchNorm) for module in root.modules())
    ours = program.run(root, torch.from_numpy(theirs["data"]))
    for blob in blobs:
        assert_matches(ours[blob], theirs[blob])


def test_axpy_scales_each_channel_and_adds():
    definition = parse_definition(
        INPUT + 'layer { type: "Pooling" bottom: "data" top: "a" '
        "pooling_param { global_pooling: true } }"
        'layer { type: "AbsVal" bottom: "data" top: "y" }'
        'layer { type: "Axpy" bottom: ["a", "data", "y"] top: "sum" }',
        "net",
    )
    root, program = assembled(definition, ["sum"], {})
    x = torch.linspace(-2, 1, 2 * 3 * 256).view(2, 3, 16, 16)
    torch.testing.assert_close(program.run(root, x)["sum"], x.amax((2, 3), True) * x + x.abs())


def test_pooling_can_round_down():
    x = torch.arange(16.0).view(1, 1, 4, 4)
    up, down = (Pooling(False, (3, 3), (2, 2), (0, 0), rounds_up)(x) for rounds_up in (True, False))
    assert (up.flatten().tolist(), down.flatten().tolist()) == ([10, 11, 14, 15], [10])


def net_of_2014(**keys):
    mean = str(FIXTURES / "mean.binaryproto")
    spec = NetSpec(arch=str(FIXTURES / "layers_2014.prototxt"), mean=mean, scale=0.5, **keys)
    return load_pretrained(spec, FIXTURES / "layers_2014.caffemodel", 16, ())


def test_a_net_of_2014_with_a_mean_image_gives_what_caffes_data_layer_leads_to():
    theirs, views = np.load(FIXTURES / "layers_2014.npz"), Views(resize=20, crop=16, filter="caffe")
    net = net_of_2014(outputs=["data", "pool1/3x3", "fc6", "fc8", "prob"])
    ours = Engine(net, views, "float32", CPU)([read_resized(photo, views) for photo in PHOTOS])
    assert_matches(ours["data"][:, 0], theirs["data"].mean((2, 3)))
    assert_matches(ours["pool1_3x3"][:, 0], theirs["pool1/3x3"].mean((2, 3)))
    for blob in ("fc6", "fc8"):
        assert_matches(ours[blob][:, 0], theirs[blob])
    torch.testing.assert_close(ours["prob"], ours["fc8"].softmax(2))


def test_the_mean_image_is_subtracted_before_cropping_and_mirroring():
    net, views = net_of_2014(outputs=["fc8"]), Views(resize=20, crop=16, count=10)
    pixels = read_resized(PHOTOS[0], views)
    ours = Engine(net, views, "float32", CPU)([pixels])["fc8"][0]
    centred = (torch.tensor(pixels) - net.mean_offsets(20)).permute(2, 0, 1)[None] / 255
    torch.testing.assert_close(ours[6], net.eval()(centred[..., :16, 4:].flip(3))["fc8"][0].data)


def test_a_net_of_one_channel_is_given_grey(tmp_path):
    (tmp_path / "grey.prototxt").write_text(
        'input: "data" input_dim: [1, 1, 16, 16] layer { name: "conv" type: "Convolution" '
        'bottom: "data" top: "conv" convolution_param { num_output: 1 kernel_size: 1 } }'
    )
    blobs = {"conv": [np.full((1, 1, 1, 1), 2), np.array([1])]}
    weights = write_caffemodel(tmp_path / "a.caffemodel", blobs, legacy_shapes=True)
    spec = NetSpec(arch=str(tmp_path / "grey.prototxt"), mean=[10], scale=0.5, outputs=["conv"])
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 16, 16)
    found = load_pretrained(spec, weights, 16, ())(red)["conv"].item()
    assert found == pytest.approx((0.299 * 255 - 10) * 0.5 * 2 + 1)


@pytest.mark.parametrize("net", ["alexnet", "vgg16", "resnet152", "googlenet"])
def test_a_built_in_definition_has_the_layers_of_csails_file(shared, net):
    def described(definition, last):
        """Each layer as its settings and what it reads, by the blob that it leaves."""
        graph, values, rows = Graph(definition, TEST), {0: "data"}, set()
        for node in graph.needed_for([graph.blobs[last]]):
            layer = node.layer
            conv, pool = layer.convolution_param, layer.pooling_param
            is_global = pool.global_pooling or pool.kernel_size == 7
            settings = (
                (conv.num_output, *conv.kernel_size, *(conv.pad or [0]), *(conv.stride or [1])),
                (conv.group, conv.bias_term, layer.scale_param.bias_term, layer.lrn_param.alpha),
                (pool.pool, is_global or (pool.kernel_size, pool.stride, pool.pad)),
                layer.name if layer.type in WITH_WEIGHTS else "",
                layer.inner_product_param.num_output if net != "googlenet" else 0,
            )
            values[node.outputs[0]] = layer.type, layer.top[0]
            rows.add((layer.type, layer.top[0], settings, tuple(map(values.get, node.inputs))))
        return definition.input.crop, rows

    theirs = read_definition(shared / f"caffe/zoo/deploy_{net}_places365.prototxt")
    ours = published_definition(net if net == "googlenet" else f"caffe-{net}")
    last = "loss3/classifier" if net == "googlenet" else "prob"
    assert described(ours, last) == described(theirs, last)
