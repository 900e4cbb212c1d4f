"""GoogLeNet and its solver against the outputs of real Caffe."""

import tarfile

import numpy as np
import pytest
import torch
from caffe_weights import FIXTURES, SPEC, stand_in_layers, write_caffemodel

from pipeline.config.loading import load_recipe
from pipeline.config.schema import NetSpec, Solver
from pipeline.encoding.engine import Engine
from pipeline.images.transforms import read_resized
from pipeline.nets.base import cut_views, to_rgb
from pipeline.nets.factory import load_pretrained
from pipeline.runtime.errors import UserError
from pipeline.training.loop import Training, train
from pipeline.training.losses import NetObjective
from pipeline.training.optimizers import parameter_groups
from pipeline.training.schedule import Schedule

GOLDEN = np.load(FIXTURES / "golden.npz")
VIEWS = load_recipe("gms2f").views
CANVAS = read_resized(FIXTURES / "input.png", VIEWS)
BLOBS = {"feature1": "loss1/fc", "feature2": "loss2/fc", "feature3": "pool5/7x7_s1"}
BLOBS |= {f"logits{stage}": f"loss{stage}/classifier" for stage in (1, 2, 3)}


@pytest.fixture(scope="module")
def layers():
    return stand_in_layers()


@pytest.fixture(scope="module")
def caffemodel(layers, tmp_path_factory):
    return write_caffemodel(tmp_path_factory.mktemp("caffe") / "standin.caffemodel", layers)


def as_published(path):
    return load_pretrained(NetSpec(arch="googlenet"), path, 224, ())


def assert_gives_caffes_outputs(net):
    outputs = Engine(net, VIEWS, "float32", torch.device("cpu"))([CANVAS])
    for ours, theirs in BLOBS.items():
        assert (
            np.abs(outputs[ours][0].numpy() - GOLDEN[theirs]).max()
            < 1e-4 * np.abs(GOLDEN[theirs]).max()
        )


def test_outputs_of_ten_crops_match(caffemodel):
    net = as_published(caffemodel)
    assert sum(parameter.numel() for parameter in net.parameters()) == 10_933_655
    assert_gives_caffes_outputs(net)


def test_an_archive_that_caffe_wrote_gives_the_same(shared):
    assert_gives_caffes_outputs(as_published(shared / "caffe/googlenet_places205_standin.tar.gz"))


def test_three_solver_steps_move_every_layer_as_caffe_does(caffemodel):
    class ThreeOfFourSteps(Schedule):
        steps = 3

        def rate(self, step):
            return Schedule(self.solver, self.n_rows).rate(step)

    # Caffe had iter_size 2, on the same batch twice, which gives the same mean gradient.
    solver = Solver(
        base_lr=1e-6,
        lr_policy="poly",
        power=0.5,
        max_iter=4,
        batch_size=10,
        momentum=0.9,
        weight_decay=0.0005,
    )
    net = as_published(caffemodel)
    before = {name: value.clone() for name, value in net.state_dict().items()}
    batch = to_rgb(cut_views(torch.tensor(CANVAS[None]), VIEWS)), torch.arange(10) * 20
    objective, groups = NetObjective(net, SPEC, 0), parameter_groups(net, SPEC.param)
    schedule = ThreeOfFourSteps(solver, 10)
    train(Training("net", objective, groups, schedule, lambda passes: (batch for _ in passes), 0))
    change = {name: (value - before[name]).norm() for name, value in net.state_dict().items()}
    norms = [
        [change[f"{layer.replace('/', '.')}.{role}"] for role in ("weight", "bias")]
        for layer in GOLDEN["layers"]
    ]
    np.testing.assert_allclose(norms, GOLDEN["update_norms"], rtol=0.005)


def test_fine_tuning_replaces_the_classifiers_and_nothing_else(caffemodel, tmp_path):
    with tarfile.open(tmp_path / "release.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(caffemodel, "release/net.caffemodel")
    published = as_published(caffemodel).state_dict()
    state = load_pretrained(SPEC, tmp_path / "release.tar.gz", 224, "abc").state_dict()
    replaced = [name for name, value in state.items() if not torch.equal(value, published[name])]
    assert replaced == [f"loss{n}.classifier.{role}" for n in "123" for role in ("weight", "bias")]


def test_a_release_without_auxiliary_heads_is_refused(layers, tmp_path):
    trunk = {name: blobs for name, blobs in layers.items() if name.startswith(("conv", "loss3"))}
    path = write_caffemodel(tmp_path / "a.caffemodel", trunk, old_format=True, legacy_shapes=True)
    with pytest.raises(UserError, match=r"Tensors: 116 missing \(inception_3a.1x1.weight\)\.$"):
        load_pretrained(SPEC, path, 224, "abc")


def test_pooled_windows_come_close_to_true_crops(caffemodel):
    net, device = as_published(caffemodel), torch.device("cpu")
    crops, dense = (
        Engine(net, VIEWS.model_copy(update={"dense": dense}), "float32", device)([CANVAS])
        for dense in (False, True)
    )
    for name in ("feature1", "feature2", "feature3"):
        assert dense[name].shape == (1, 10, 1024)
        assert torch.cosine_similarity(crops[name].mean(1), dense[name].mean(1)) > 0.98
