"""What a prototxt may say, what is refused, and which weights a net takes."""

import numpy as np
import pytest
import torch
from caffe_weights import FIXTURES, write_caffemodel

from pipeline.config.schema import NetSpec, Solver
from pipeline.nets.caffe.definition import TEST, TRAIN, parse_definition, read_definition
from pipeline.nets.caffe.formats import read_mean_image
from pipeline.nets.factory import load_pretrained
from pipeline.runtime.errors import UserError

INPUT = 'input: "data" input_dim: [1, 3, 16, 16]\n'
SOLVER = Solver(base_lr=1, max_iter=1, batch_size=2)


def layer(kind, text="", name="x", bottom="data"):
    return f'layer {{ name: "{name}" type: "{kind}" bottom: "{bottom}" top: "{name}" {text} }}\n'


def linear(name, bottom, width=2, text=""):
    return layer(
        "InnerProduct", f"inner_product_param {{ num_output: {width} }} {text}", name, bottom
    )


def conv(text):
    return layer("Convolution", f"convolution_param {{ num_output: 2 {text} }}")


@pytest.fixture
def load(tmp_path):
    def net(text, blobs=None, size=16, **keys):
        (tmp_path / "net.prototxt").write_text(INPUT + text)
        weights = blobs and write_caffemodel(tmp_path / "net.caffemodel", blobs)
        spec = NetSpec(**{"arch": str(tmp_path / "net.prototxt"), "mean": [0]} | keys)
        return load_pretrained(spec, weights, size, "abc")

    return net


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (layer("Deconvolution"), "layer 'x' has the type 'Deconvolution'"),
        (
            layer("Python", "python_param {}"),
            r"line 2 \(at the Python layer 'x'\): python_param is",
        ),
        ('layers { name: "x" type: ARGMAX bottom: "data" top: "x" }', "'ARGMAX'"),
        (layer("ReLU", "pooling_param {}"), "the ReLU layer 'x' does not take pooling_param"),
        (layer("ReLU", "loss_weight: 1"), "has a loss_weight"),
        (layer("ReLU", bottom="label"), "reads 'label'"),
        (layer("ReLU") + layer("ReLU")[:-9], "net.prototxt"),
        (layer("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }"), "STOCHASTIC"),
        (layer("Pooling", "pooling_param { pool: MEDIAN }"), "pool: MEDIAN is not supported"),
        (layer("Pooling", "pooling_param { kernel_size: 1 stride: 2 }"), "window outside"),
        (layer("Concat", "concat_param { axis: 0 }"), "axis: 0, which is the batch"),
        (layer("Reshape", "reshape_param { shape { dim: [1, -1] } }"), "cannot make"),
        (layer("Scale", "scale_param { axis: 2 }"), "axis: 2, and only 1"),
        (layer("LRN", "lrn_param { alpha: nan }"), "not finite"),
        (layer("BatchNorm", "batch_norm_param { use_global_stats: false }"), "depend on its batch"),
        (conv("kernel_size: 1 group: 2"), "group: 2"),
        (conv("kernel_size: 17"), "does not fit"),
        (conv(""), "above 0 as kernel_size"),
        (conv("kernel_size: 1 num_output: 3"), "num_output is given twice"),
        (conv('kernel_size: 1 weight_filler { type: "bilinear" }'), "filler 'bilinear'"),
        (conv("kernel_size: 1 weight_filler { sparse: 3 }"), "sparse is not supported"),
        (linear("x", "data", 10**9), "more than Caffe allows"),
        (linear("x", "data") + linear("x", "x"), "name of an earlier layer"),
        (
            linear("x", "data", 2, 'param { name: "w" }')
            + linear("y", "x", 2, 'param { name: "w" }'),
            "shares weights with 'x'",
        ),
        ("", "defines no layers"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(load, text, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        load(text)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("gbk", "\r")])
def test_comments_and_line_ends_do_not_count(tmp_path, encoding, newline):
    text = "# 卷积层\n" + (FIXTURES / "layers.prototxt").read_text()
    (tmp_path / "a.prototxt").write_text(text, encoding, newline=newline)
    original = read_definition(FIXTURES / "layers.prototxt")
    assert read_definition(tmp_path / "a.prototxt").text == original.text


def test_files_of_another_kind_are_refused(tmp_path):
    (tmp_path / "a.prototxt").write_text(INPUT + layer("ReLU"), "utf-16")
    with pytest.raises(UserError, match="save it as UTF-8"):
        read_definition(tmp_path / "a.prototxt")
    with pytest.raises(UserError, match="not a mean image"):
        read_mean_image(FIXTURES / "layers.caffemodel")


def test_a_mean_image_may_be_a_numpy_file(tmp_path):
    image = read_mean_image(FIXTURES / "mean.binaryproto")
    np.save(tmp_path / "mean.npy", image.astype(float))
    np.testing.assert_array_equal(read_mean_image(tmp_path / "mean.npy"), image)


def test_phases_stages_and_levels_pick_the_layers():
    rules = ["", "include { phase: TRAIN }", "exclude { phase: TRAIN }", 'include { stage: "a" }']
    rules += ['include { stage: "b" }', 'include { not_stage: "a" }', "include { min_level: 1 }"]
    text = "".join(layer("ReLU", rule, str(number)) for number, rule in enumerate(rules))
    definition = parse_definition(INPUT + 'state { stage: "a" }' + text, "net")
    names = ["".join(x.name for x in definition.in_phase(phase)) for phase in (TRAIN, TEST)]
    assert names == ["013", "023"]


def test_multipliers_of_2014_and_of_layers_that_no_gradient_reaches(load):
    spec = NetSpec(arch=str(FIXTURES / "layers_2014.prototxt"), solver=SOLVER)
    found = load_pretrained(spec, None, 16, "abc").multipliers().values()
    rates = [(each.lr_mult, each.decay_mult) for each in found]
    assert rates == [(1, 1), (2, 0), (0, 1), (0, 1), (1, 1), (1, 1)]
    net = load(linear("x", "data") + linear("y", "x", 2, "propagate_down: false"), solver=SOLVER)
    net(torch.rand(1, 3, 16, 16))["logits"].sum().backward()
    assert [p.grad is not None for p in net.parameters()] == [False, False, True, True]
    assert [each.lr_mult for each in net.multipliers().values()] == [0, 0, 1, 1]


HIDDEN = {"fc6": [np.full((2, 768), 0.5), np.ones(2)]}
CLASSIFIER = {"fc8": [np.full((2, 2), 3.0), np.ones(2)]}


def test_fine_tuning_fills_new_closing_layers_and_says_so(load, capsys):
    text = linear("fc6", "data") + linear("fc7", "fc6") + linear("mine", "fc7")
    net = load(text, HIDDEN | CLASSIFIER, solver=SOLVER)
    assert (net.trunk.fc6.weight == 0.5).all() and net.trunk.mine.weight.shape == (3, 2)
    assert [net.is_new(name) for name, _ in net.named_parameters()] == [False] * 2 + [True] * 4
    said = capsys.readouterr().err
    assert "has no layer fc8" in said and "have no layer fc7" in said


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        (linear("fc6", "data") + linear("fc7", "fc6"), {}, r"2 missing \(trunk.fc7.weight"),
        (
            linear("new", "data") + linear("fc8", "new") + linear("y", "fc8"),
            {"solver": SOLVER},
            "new",
        ),
        (linear("fc6", "data", 5), {}, "another shape"),
        (linear("fc6", "data") + linear("fc8", "fc6"), {"size": 18}, "needs views.crop = 16"),
        (linear("fc6", "data"), {"mean": None}, "which mean"),
        (linear("fc6", "data"), {"outputs": ["fc7"]}, "no blob 'fc7'. It has fc6"),
    ],
)
def test_weights_and_recipes_that_do_not_fit_are_refused(load, text, keys, cause):
    with pytest.raises(UserError, match=cause):
        load(text, HIDDEN | CLASSIFIER, **keys)


def test_a_frozen_net_holds_only_the_layers_that_its_outputs_need(load, capsys):
    net = load(linear("fc6", "data") + linear("fc8", "fc6"), HIDDEN | CLASSIFIER, outputs=["fc6"])
    assert list(net.state_dict()) == ["trunk.fc6.weight", "trunk.fc6.bias"]
    assert not capsys.readouterr().err


def test_a_convolution_may_be_the_classifier(load):
    pool = "pooling_param { pool: AVE global_pooling: true }"
    text = (
        conv("kernel_size: 3")
        + layer("BatchNorm", "", "bn", "x")
        + layer("Pooling", pool, "p", "bn")
    )
    outputs = load(text + layer("Softmax", "", "prob", "p"), solver=SOLVER)(
        torch.rand(2, 3, 16, 16)
    )
    assert {name: value.shape[1] for name, value in outputs.items()} == {"feature": 3, "logits": 3}
