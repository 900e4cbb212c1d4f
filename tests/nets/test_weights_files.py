"""Every kind of weights file: loaded strictly, or refused in one line."""

import os

import numpy as np
import pytest
import timm
import torch
from caffe_weights import FIXTURES, write_caffemodel
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pipeline.config.schema import NetSpec, Solver
from pipeline.nets.caffe.formats import as_state, read_caffemodel
from pipeline.nets.factory import load_pretrained
from pipeline.runtime.errors import UserError

SOLVER = Solver(base_lr=1, max_iter=1, batch_size=2)
BLOBS = arrays("f", array_shapes(max_dims=4, max_side=3), elements=st.floats(-9, 9, width=32))


def test_the_format_of_2014_as_caffe_wrote_it():
    state = as_state(read_caffemodel(FIXTURES / "v1_counting.caffemodel"))
    shapes = {"conv.weight": (4, 3, 2, 2), "conv.bias": (4,), "fc.weight": (5, 4), "fc.bias": (5,)}
    assert {name: value.shape for name, value in state.items()} == shapes
    assert all(value.flatten().tolist() == list(range(value.numel())) for value in state.values())


def test_real_weights_in_the_current_format(shared):
    layers = read_caffemodel(shared / "caffe/mtcnn_det1.caffemodel")
    assert [blob.shape for blob in layers["conv1"]] == [(10, 3, 3, 3), (10,)]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.dictionaries(
        st.text("abc/_1", min_size=1), st.lists(BLOBS, min_size=1, max_size=2), min_size=1
    ),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_caffemodel_reads_back_and_a_cut_one_is_refused(tmp_path_factory, layers, form):
    path = write_caffemodel(tmp_path_factory.mktemp("net") / "a.caffemodel", layers, *form)
    found = read_caffemodel(path)
    assert list(found) == list(layers)
    for name, blobs in layers.items():
        for ours, theirs in zip(found[name], blobs, strict=True):
            np.testing.assert_array_equal(ours.squeeze(), theirs.squeeze())
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="cut short"):
        read_caffemodel(path)


def csail_checkpoint(path, net, arch):
    state = {f"module.{k}": v for k, v in net.state_dict().items() if "num_batches" not in k}
    content = {"epoch": 90, "arch": arch, "state_dict": state, "best_prec1": 54.0}
    torch.save(content, path, pickle_protocol=2, _use_new_zipfile_serialization=False)
    # The real files name a GPU, and hold Python 2 strings that are not ASCII.
    data = path.read_bytes().replace(b"X\x03\x00\x00\x00cpu", b"U\x06cuda:0")
    path.write_bytes(data.replace(b"X\x05\x00\x00\x00epoch", b"U\x05\xe9poch"))
    return path


def assert_same_features(arch, path, reference, size=64):
    net = load_pretrained(NetSpec(kind="places", arch=arch, solver=SOLVER), path, size, "ab").eval()
    rgb = torch.rand(1, 3, size, size)
    with torch.no_grad():
        expected = reference.eval().forward_features(net.normalise(rgb)).mean((2, 3))
        torch.testing.assert_close(net(rgb)["feature"], expected)
    return net


def test_csails_checkpoint_loads(tmp_path):
    reference = timm.create_model("resnet18", num_classes=365)
    assert_same_features(
        "resnet18", csail_checkpoint(tmp_path / "a.pth.tar", reference, "resnet18"), reference
    )
    with pytest.raises(UserError, match="wideresnet"):
        assert_same_features(
            "resnet18", csail_checkpoint(tmp_path / "b.pth.tar", reference, "wideresnet18"), None
        )


@pytest.mark.parametrize("layout", ["seresnext26d_32x4d", "legacy_seresnext26_32x4d"])
def test_timms_and_cadenes_layouts_each_get_their_own_net(tmp_path, layout):
    reference = timm.create_model(layout)
    torch.save(reference.state_dict(), tmp_path / "a.pth")
    arch = layout if "26d" in layout else "seresnext26_32x4d"
    assert assert_same_features(arch, tmp_path / "a.pth", reference).config.arch == layout


@pytest.mark.parametrize("arch", ["test_efficientnet", "test_convnext", "test_vit"])
def test_weights_of_another_architecture_are_refused(tmp_path, arch):
    torch.save({"model_state_dict": timm.create_model("test_resnet").state_dict()}, tmp_path / "a")
    with pytest.raises(UserError, match=rf"does not fit {arch}. Tensors: \d+ missing"):
        load_pretrained(NetSpec(arch=arch), tmp_path / "a", 32, ())


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="could run code"):
        load_pretrained(NetSpec(arch="test_resnet"), tmp_path / "a.pth", 32, ())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors", "a.caffemodel", "a.tar.gz"])
@pytest.mark.parametrize("content", [b"", b"<html>404 Not Found</html>"])
def test_what_is_no_weights_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is (damaged, )?cut short"):
        load_pretrained(NetSpec(arch="test_resnet"), tmp_path / name, 32, ())
