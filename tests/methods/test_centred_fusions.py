"""Fusions that are trained on the object vector less its mean."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline.config.loading import load_recipe
from pipeline.config.schema import FusionTraining, HeadSpec, Solver
from pipeline.datasets.split import Samples
from pipeline.experiments.evaluation.departures import recipe_departures
from pipeline.heads import table
from pipeline.methods.fosnet import Fusion
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore, write_shard

ROWS, INPUTS = 120, ["object.logits", "scene.logits"]
SOLVER = Solver(type="AdamW", base_lr=0.05, max_iter=30, batch_size=32, momentum=0.9)
RECIPE = SimpleNamespace(fusion=FusionTraining(solver=SOLVER, rescale=True, dropout=0.5))


def scores(folder, kind, offset, centre):
    """A fitted head's scores, where only the objects tell the class, and their accuracy."""
    rng, labels = np.random.default_rng(0), np.arange(ROWS) % 3
    objects = np.eye(3)[labels].repeat(20, 1) + rng.normal(size=(ROWS, 60)) / 2 + offset
    scenes = 3 + rng.normal(size=(ROWS, 3)) / 4
    hashes = np.array([b"%032d" % row for row in range(ROWS)])
    stores = {}
    for net, values in {"object": objects, "scene": scenes}.items():
        write_shard(folder / net, {}, hashes, {"logits": values[:, None].astype("f4")})
        stores[net] = FeatureStore(folder / net)
    train = table.FeatureTable(stores, Samples(hashes.astype(str), labels, hashes))
    data = table.FitData(train, train.take(np.arange(0)), None, tuple("abc"), 0, RECIPE)
    head = Fusion.fitted(Fusion.Settings(kind=kind, inputs=INPUTS, centre=centre), data)
    result = train.apply(head, INPUTS)
    return result, (result.argmax(1).numpy() == labels).mean()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", ["score-ccg", "score-ccg-bn", "score-ccm", "ccm-ccg-bn"])
def test_a_centred_head_is_the_same_whatever_the_offset(tmp_path, monkeypatch, kind, streamed):
    if streamed:
        monkeypatch.setattr(table, "IN_MEMORY_BYTES", 0)
    near, _ = scores(tmp_path / "near", kind, 0, centre=True)
    far, accuracy = scores(tmp_path / "far", kind, -12, centre=True)
    torch.testing.assert_close(far.exp(), near.exp(), atol=0.01, rtol=0)
    assert accuracy > 0.95


def test_an_offset_keeps_an_uncentred_gate_from_learning(tmp_path):
    assert scores(tmp_path, "score-ccg", -12, centre=False)[1] < 0.6


def test_only_a_conversion_can_be_centred():
    with pytest.raises(UserError, match="centre needs a CCM or a CCG"):
        load_recipe("fosnet", sets=["heads.sum.centre=true"])


def test_centring_is_a_departure_and_a_head_stored_without_the_key_is_none():
    paper, ours = load_recipe("fosnet"), load_recipe("fosnet-cpu")
    assert "heads: score-ccg has centre True" in recipe_departures(ours, paper, ["score-ccg"])
    stored = HeadSpec(kind="score-ccg", inputs=INPUTS)
    earlier = ours.model_copy(update={"heads": {"score-ccg": stored}})
    assert not any("score-ccg" in x for x in recipe_departures(earlier, paper, ["score-ccg"]))
