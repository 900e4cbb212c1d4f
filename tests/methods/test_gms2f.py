"""Model-S and Model-F's input against their definitions."""

import pytest
import torch

from pipeline.config.loading import load_recipe
from pipeline.heads.base import resolve_head


@pytest.mark.parametrize(
    ("recipe", "head", "powers"),
    [
        ("gms2f", "model-s", (1, 1, 1)),
        ("gms2f-resnet18", "model-s-plain", (1, 1, 1)),
        ("gms2f-resnet18", "model-s", (0.3, 0.3, 1)),
    ],
)
def test_model_s_multiplies_the_stages_mean_softmax(recipe, head, powers):
    logits = {f"scene.logits{stage}": 3 * torch.randn(4, 10, 5) for stage in (1, 2, 3)}
    product = 1
    for stage, power in zip(logits.values(), powers, strict=True):
        product = product * stage.softmax(2).mean(1) ** power
    scores = build_head(load_recipe(recipe).heads[head], (5, 5, 5), 5)(logits)
    torch.testing.assert_close(scores.softmax(1), product / product.sum(1, keepdim=True))


def build_head(spec, widths, n_classes):
    cls, settings = resolve_head(spec)
    return cls.build(settings, widths, n_classes)


def test_stages_that_are_sure_and_disagree_still_give_an_answer():
    sure = {f"scene.logits{n}": 500 * torch.eye(2)[n % 2].view(1, 1, 2) for n in (1, 2, 3)}
    scores = build_head(load_recipe("gms2f").heads["model-s"], (2, 2, 2), 2)(sure)
    assert scores.softmax(1).tolist() == [[0, 1]]


def test_model_f_takes_the_root_of_the_centre_crops_unit_features():
    features = {f"scene.feature{stage}": torch.randn(4, 10, 6).relu() + 0.01 for stage in (1, 2, 3)}
    units = [stage[:, 4] / stage[:, 4].norm(dim=1, keepdim=True) for stage in features.values()]
    head = build_head(load_recipe("gms2f").heads["model-f"], (6, 6, 6), 2)
    torch.testing.assert_close(head.vectors(features), torch.cat(units, dim=1).sqrt())
