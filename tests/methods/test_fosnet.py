"""Each of FOSNet's equations against a literal, slow version of it."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pipeline.config.schema import NetSpec, Solver
from pipeline.methods.fosnet import (
    Fusion,
    PartialConv2d,
    scene_coherence_loss,
    use_partial_convolutions,
)
from pipeline.nets.factory import load_pretrained
from pipeline.runtime.errors import UserError
from pipeline.training.losses import net_metrics


def places_spec(arch="test_resnet", **settings):
    return NetSpec(
        kind="places", arch=arch, solver=Solver(base_lr=1, max_iter=1, batch_size=2), **settings
    )


def literal_scl(o):
    classes, rows, columns = o.shape
    total = 0
    for c in range(classes):
        down = sum(
            (o[c, n + 1, m] - o[c, n, m]) ** 2 for n in range(rows - 1) for m in range(columns)
        )
        across = sum(
            (o[c, n, m + 1] - o[c, n, m]) ** 2 for n in range(rows) for m in range(columns - 1)
        )
        total += (down + across) / ((rows - 1) * columns + rows * (columns - 1))
    return total / classes


@pytest.mark.parametrize("grid", [(7, 7), (2, 5), (4, 1), (1, 3)])
def test_equation_1(grid):
    scores = torch.randn(2, 3, *grid)
    torch.testing.assert_close(
        scene_coherence_loss({"grid": scores}), sum(map(literal_scl, scores)) / 2
    )


def test_a_single_cell_is_coherent():
    assert scene_coherence_loss({"grid": torch.randn(2, 3, 1, 1)}) == 0


@pytest.mark.parametrize("gamma", [0, 0.1, 1])
def test_equations_3_to_7(gamma):
    spec, labels = places_spec(scl_gamma=gamma), torch.tensor([2, 0])
    net, rgb = load_pretrained(spec, None, 64, "abc").eval(), torch.rand(2, 3, 64, 96)
    outputs, last = net(rgb), net.trunk.forward_features(net.normalise(rgb))
    weight, bias = net.classifier.weight[:, :, 0, 0], net.classifier.bias
    for image, n, m in product(range(2), range(2), range(3)):
        torch.testing.assert_close(
            outputs["grid"][image, :, n, m], weight @ last[image, :, n, m] + bias
        )
    logits = last.mean((2, 3)) @ weight.T + bias
    torch.testing.assert_close(outputs["logits"], logits)
    entropy = (
        -sum((row[y].exp() / row.exp().sum()).log() for row, y in zip(logits, labels, strict=True))
        / 2
    )
    coherence = sum(map(literal_scl, outputs["grid"])) / 2
    measures = net_metrics(outputs, labels, spec, 0)
    torch.testing.assert_close(measures["loss"], entropy + gamma * coherence)
    torch.testing.assert_close(measures["scl"], coherence, atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 7, "padding": 3, "stride": 2, "bias": False},
        {"kernel_size": 3, "padding": 1, "stride": 2, "groups": 2},
        {"kernel_size": (3, 5), "padding": (1, 2), "stride": (1, 2)},
        {"kernel_size": 3, "padding": 2, "dilation": 2},
    ],
)
def test_equations_9_and_10(options):
    conv, x = nn.Conv2d(4, 6, **options), torch.randn(1, 4, 6, 9)
    use_partial_convolutions(conv)
    ours, (height, width), per_group = conv(x)[0], conv.kernel_size, 4 // conv.groups
    for d, n, m in product(*map(range, ours.shape)):
        first, total, padded = d // (6 // conv.groups) * per_group, 0, 0
        for i, j in product(range(height), range(width)):
            row = n * conv.stride[0] - conv.padding[0] + i * conv.dilation[0]
            column = m * conv.stride[1] - conv.padding[1] + j * conv.dilation[1]
            if 0 <= row < 6 and 0 <= column < 9:
                total += conv.weight[d, :, i, j] @ x[0, first : first + per_group, row, column]
            else:
                padded += 1
        scale = height * width / (height * width - padded)
        expected = scale * total + (0 if conv.bias is None else conv.bias[d])
        assert abs(ours[d, n, m] - expected) < 1e-5


def test_padding_given_as_a_word_is_partial_and_reflection_is_not():
    same = nn.Conv2d(1, 1, (3, 5), padding="same", dilation=(2, 1), bias=False)
    others = [nn.Conv2d(1, 1, 3, padding="valid"), nn.Conv2d(1, 1, 3, 1, 1, padding_mode="reflect")]
    use_partial_convolutions(nn.Sequential(same, *others))
    nn.init.ones_(same.weight)
    torch.testing.assert_close(same(torch.ones(1, 1, 6, 7)), torch.full((1, 1, 6, 7), 15.0))
    assert [type(conv) for conv in others] == [nn.Conv2d, nn.Conv2d]


@pytest.mark.parametrize(
    "arch", ["resnet18", "resnet50", "seresnext50_32x4d", "seresnext101_32x4d"]
)
def test_every_padded_convolution_is_partial(arch):
    net = load_pretrained(places_spec(arch, partial_conv=True), None, 32, "ab")
    convs = [module for module in net.modules() if isinstance(module, nn.Conv2d)]
    assert all(isinstance(conv, PartialConv2d) == any(conv.padding) for conv in convs)
    assert sum(isinstance(conv, PartialConv2d) for conv in convs) >= 17


def test_a_net_that_does_not_classify_its_mean_is_no_placesnet():
    with pytest.raises(UserError, match="mean of its last map"):
        load_pretrained(places_spec("test_vit"), None, 64, "ab")


def test_a_cnn_with_a_head_of_its_own_classifies_its_mean_as_a_placesnet():
    net = load_pretrained(places_spec("test_convnext"), None, 64, "ab").eval()
    outputs = net(torch.rand(2, 3, 64, 64))
    expected = net.classifier(outputs["feature"][:, :, None, None]).flatten(1)
    torch.testing.assert_close(outputs["logits"], expected)


def converted(layers, x):
    y = x @ layers[0].weight.T
    if len(layers) == 1:
        return y + layers[0].bias
    norm = layers[1]
    return (y - norm.running_mean) / (norm.running_var + norm.eps).sqrt() * norm.weight + norm.bias


def sigmoid(x):
    return 1 / (1 + (-x).exp())


WIRING = {
    "sum": lambda h, o, s: s + o @ h.projection,
    "concat": lambda h, o, s: torch.cat([s, o], -1),
    "ccm": lambda h, o, s: s + converted(h.convert, o).clamp(min=0),
    "ccg": lambda h, o, s: sigmoid(converted(h.convert, o)) * s,
    "ccm-ccg": lambda h, o, s: sigmoid(converted(h.convert, o)) * converted(h.convert_scene, s),
    "score-ccm": lambda h, o, s: s + converted(h.convert, o),
    "score-ccg": lambda h, o, s: sigmoid(converted(h.convert, o)) * s,
}


@pytest.mark.parametrize("kind", sorted({*WIRING, *(f"{k}-bn" for k in WIRING if "cc" in k)}))
def test_equations_11_to_13_and_the_other_fusions(kind):
    head = Fusion(Fusion.Settings(kind=kind, inputs=["a.o", "b.s"]), (7, 4), 4)
    o, s = torch.randn(5, 10, 7), torch.randn(5, 10, 4)
    head({"a.o": 3 * o + 1, "b.s": 2 * s})  # gives the batch norms statistics of their own
    assert any(isinstance(m, nn.BatchNorm1d) for m in head.modules()) == kind.endswith("-bn")
    logits = WIRING[kind.removesuffix("-bn")](head.combine, o, s)
    if not kind.startswith("score"):
        logits = F.linear(logits, head.classifier.weight, head.classifier.bias)
    torch.testing.assert_close(head.eval()({"a.o": o, "b.s": s}).exp(), logits.softmax(2).mean(1))


def test_sum_projects_orthogonally_and_only_at_unequal_widths():
    spec = Fusion.Settings(kind="sum", inputs=["a.o", "b.s"])
    projection = Fusion(spec, (7, 4), 3).combine.projection
    torch.testing.assert_close(projection.T @ projection, torch.eye(4))
    assert Fusion(spec, (4, 4), 3).combine.projection is None
