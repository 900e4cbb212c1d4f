"""The anchored probe on synthetic features, with a stand-in for the text tower."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline.config.loading import load_recipe
from pipeline.data.split import Samples
from pipeline.data.splitting import fold_numbers
from pipeline.heads.classifier import fit_classifier, restore_classifier
from pipeline.heads.table import FeatureTable, FitData
from pipeline.inference import zero_shot
from pipeline.methods import anchored
from pipeline.models.siglip_text import prompt
from pipeline.steps.requests import default_recipe
from pipeline.store.features import FeatureStore, ShardWriter

CLASSES, DIM, PER_CLASS, TEST_FROM, SCALE = 12, 96, 140, 60, 110
NAMES = tuple(f"scene {n}" for n in range(CLASSES))
NUMBERS = tuple(str(n) for n in range(CLASSES))


class World:
    """Pictures scatter around their class's direction. Its name points roughly that way too."""

    def __init__(self, folder):
        generator = torch.Generator().manual_seed(0)

        def directions(count):
            return F.normalize(torch.randn(count, DIM, generator=generator), dim=1)

        centres, common = directions(CLASSES), directions(2)
        self.labels = np.repeat(np.arange(CLASSES), PER_CLASS)
        rows = len(self.labels)
        self.x = F.normalize(common[0] + 0.27 * centres[self.labels] + 0.75 * directions(rows))
        texts = torch.cat([centres + 0.35 * directions(CLASSES), 0.5 * directions(CLASSES)])
        prompts = map(prompt, NAMES + NUMBERS)
        self.texts = dict(zip(prompts, F.normalize(2 * common[1] + texts), strict=True))
        self.hashes = np.array([f"{row:032}" for row in range(rows)], "S32")
        outputs = {"feature": self.x, "noise": directions(rows)}
        outputs["clean"] = 0.5 * directions(CLASSES)[self.labels] + directions(rows)
        writer = ShardWriter(folder, {})
        writer.add(self.hashes, {name: x[:, None].numpy() for name, x in outputs.items()})
        writer.flush()
        self.stores = {"siglip": FeatureStore(folder)}

    def text_vectors(self, _repository, texts):
        return torch.stack([self.texts[text] for text in texts])

    def samples(self, starts, stops):
        """Each class's pictures from its start to its stop; there are as many classes as stops."""
        place = np.arange(len(self.labels)) % PER_CLASS
        stops = np.pad(stops, (0, CLASSES - len(stops)))
        rows = np.flatnonzero((place >= starts) & (place < stops[self.labels]))
        return Samples(rows, self.labels[rows], self.hashes[rows])

    def fit(self, shots, names=NAMES, head="anchored", sets=()):
        recipe = load_recipe("frozen-siglip", sets=sets)
        train = self.samples(0, np.broadcast_to(shots, len(names)))
        tables = (FeatureTable(self.stores, rows) for rows in (train, self.samples(0, [0])))
        folds = fold_numbers(train, recipe.folds) if np.max(shots) > 1 else None
        return fit_classifier(recipe.heads[head], FitData(*tables, folds, names, 0, recipe))

    def top1(self, classifier, classes=CLASSES):
        test = FeatureTable(self.stores, self.samples(TEST_FROM, [PER_CLASS] * classes))
        answers = test.apply(classifier.log_probabilities, classifier.inputs).argmax(1)
        return 100 * np.mean(answers.numpy() == test.labels)

    def zero_shot(self, names=NAMES):
        test = self.samples(TEST_FROM, [PER_CLASS] * len(names))
        scores = self.x[test.paths] @ self.text_vectors("", map(prompt, names)).T
        return 100 * np.mean(scores.argmax(1).numpy() == test.labels)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("features"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(anchored, "text_vectors", world.text_vectors)
        patch.setattr(anchored, "logit_scale", lambda _: SCALE)
        yield world


def test_the_default_for_own_pictures_shares_its_features_with_zero_shot():
    recipe = load_recipe(default_recipe("photos"))
    assert (recipe.nets, recipe.views) == ({"siglip": zero_shot.SIGLIP}, zero_shot.VIEWS)
    assert [recipe.heads[name].kind for name in recipe.candidates] == ["anchored"]
    assert "svm" in [head.kind for head in recipe.heads.values()]


@pytest.mark.parametrize("shots", [1, 2, 10, 60])
def test_good_names_and_labels_together_are_no_worse_than_either(world, shots):
    alone = world.zero_shot(), world.top1(world.fit(shots, head="siglip"))
    assert world.top1(world.fit(shots)) >= max(alone) - 1


def test_a_stored_head_needs_no_text_tower(world, monkeypatch):
    fitted = world.fit(2)
    monkeypatch.delattr(anchored, "text_vectors")
    assert world.top1(restore_classifier(fitted.state_dict(), fitted.info)) == world.top1(fitted)
