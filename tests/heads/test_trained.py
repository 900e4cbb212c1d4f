"""What a fusion head reads in training, where it is trained, and how often."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline.config.schema import FusionTraining, HeadSpec, Solver
from pipeline.datasets.split import Samples
from pipeline.experiments.steps.fit import starting_head
from pipeline.heads import table, trained
from pipeline.heads.base import resolve_head
from pipeline.methods.fosnet import FUSIONS, Fusion
from pipeline.store.features import FeatureStore, write_shard
from pipeline.training.distributed import SINGLE_PROCESS
from pipeline.training.optimizers import make_optimizer

ROWS, VIEWS, CLASSES = 30, 10, ("a", "b", "c")
WIDTHS, INPUTS = {"object": 5, "scene": 3}, ["object.feature", "scene.feature"]
SOLVER = Solver(base_lr=0.1, max_iter=4, batch_size=8, momentum=0.9)
RECIPE = SimpleNamespace(fusion=FusionTraining(solver=SOLVER, dropout=0.1, scene_dropout=0.5))


@pytest.fixture
def rows():
    hashes = np.array([b"%032d" % row for row in range(ROWS)])
    return Samples(hashes.astype(str), np.arange(ROWS) % 3, hashes)


@pytest.fixture
def folders(tmp_path, rows):
    """Each net's features, shuffled over three shards."""
    rng = np.random.default_rng(0)
    for net, width in WIDTHS.items():
        for hashes in np.split(rng.permutation(rows.hashes), 3):
            values = rng.normal(size=(len(hashes), VIEWS, width)).astype("f4")
            write_shard(tmp_path / net, {}, hashes, {"other": -values, "feature": values})
    return {net: tmp_path / net for net in WIDTHS}


@pytest.fixture
def data(folders, rows):
    train = table.FeatureTable({net: FeatureStore(at) for net, at in folders.items()}, rows)
    return table.FitData(train, train.take(np.arange(0)), None, CLASSES, 0, RECIPE)


def fitted(kind, data):
    cls, settings = resolve_head(HeadSpec(kind=kind, inputs=INPUTS))
    return cls.fitted(settings, data)


@pytest.mark.parametrize("held", [[], INPUTS])
def test_one_view_a_row_is_that_part_of_the_whole(data, held):
    rng = np.random.default_rng(1)
    rows, views = rng.integers(ROWS, size=200), rng.integers(VIEWS, size=200)
    data.train.hold(held)
    for name in INPUTS:
        assert data.train.read_views(name, rows, views).equal(data.train[name][rows, views])


def test_a_streamed_step_reads_one_view_of_its_rows(data, monkeypatch):
    monkeypatch.setattr(table, "IN_MEMORY_BYTES", 0)
    sizes = []

    def counted(read):
        def counting(*arguments):
            sizes.append((values := read(*arguments)).size)
            return values

        return counting

    for method in ("read", "read_views"):
        monkeypatch.setattr(FeatureStore, method, counted(getattr(FeatureStore, method)))
    fitted("ccg-bn", data)
    sample, steps = ROWS * VIEWS, SOLVER.max_iter * SOLVER.batch_size
    assert sum(sizes) == (sample + steps) * sum(WIDTHS.values())


@pytest.mark.parametrize("kind", FUSIONS)
def test_every_tensor_of_a_step_is_on_the_chosen_device(data, monkeypatch, kind):
    """The meta device refuses the CPU's tensors as a GPU does. It has no values to log or copy."""
    meta, seen = torch.device("meta"), []

    def one_step(job):
        vectors, labels = next(job.load([[0, 1, 2, 3]]))
        job.objective(vectors, labels)["loss"].backward()
        make_optimizer(SOLVER, job.groups).step()
        gradients = [weight.grad for group in job.groups for weight in group["params"]]
        seen.extend(x.device for x in (job, *vectors, labels, *gradients, *job.objective.buffers()))

    monkeypatch.setattr(trained, "best_device", lambda: meta)
    monkeypatch.setattr(trained, "train", one_step)
    monkeypatch.setattr(Fusion, "cpu", lambda head: head.to_empty(device="cpu"))
    head = fitted(kind, data)
    assert set(seen) == {meta} and all(value.is_cpu for value in head.state_dict().values())


def test_the_head_before_end_to_end_training_is_fitted_once(data, folders, rows, monkeypatch):
    run = SimpleNamespace(recipe=RECIPE, record=SimpleNamespace(request=SimpleNamespace(seed=0)))
    split = SimpleNamespace(train=rows, classes=CLASSES)
    spec, expected = HeadSpec(kind="ccg-bn", inputs=INPUTS), fitted("ccg-bn", data).state_dict()
    first = starting_head(run, spec, folders, split, SINGLE_PROCESS)
    monkeypatch.setattr(Fusion, "fit", lambda *_: pytest.fail("fitted again"))
    resumed = starting_head(run, spec, folders, split, SINGLE_PROCESS)
    for head in (first, resumed):
        torch.testing.assert_close(head.state_dict(), expected, rtol=0, atol=0)
