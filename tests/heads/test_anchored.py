"""The anchored probe on synthetic features, with a stand-in for the text tower."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from pipeline.config.loading import load_recipe
from pipeline.datasets.split import Samples
from pipeline.datasets.splitting import fold_numbers
from pipeline.experiments.workspace import default_recipe
from pipeline.heads import anchored
from pipeline.heads.classifier import fit_classifier
from pipeline.heads.discriminant import discriminant
from pipeline.heads.table import FeatureTable, FitData
from pipeline.nets.siglip_text import TextEncoder, prompt
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore, write_shard
from pipeline.tagging import zero_shot

pytest_plugins = ["tiny_siglip"]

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
        scatter = F.normalize(directions(rows) / torch.arange(3, DIM + 3).sqrt())
        self.x = F.normalize(common[0] + 0.27 * centres[self.labels] + 0.75 * scatter)
        # As with SigLIP, a specific name scores under a generic text on other classes' pictures.
        named = 0.6 * centres + 0.2 * directions(CLASSES) - 0.04 * common[0]
        texts = torch.cat([named, 0.1 * directions(CLASSES), torch.zeros(1, DIM)])
        prompts = [*map(prompt, NAMES + NUMBERS), anchored.GENERIC_PROMPT]
        self.texts = dict(zip(prompts, common[1] + texts, strict=True))
        self.hashes = np.array([f"{row:032}" for row in range(rows)], "S32")
        outputs = {"feature": self.x, "noise": directions(rows)}
        outputs["clean"] = 0.5 * directions(CLASSES)[self.labels] + directions(rows)
        write_shard(
            folder, {}, self.hashes, {name: x[:, None].numpy() for name, x in outputs.items()}
        )
        self.stores = {"siglip": FeatureStore(folder)}

    def text_vectors(self, texts):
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

    def probabilities(self, classifier, classes):
        test = FeatureTable(self.stores, self.samples(TEST_FROM, [PER_CLASS] * classes))
        return test.apply(classifier.log_probabilities, classifier.inputs).exp().numpy()

    def top1(self, classifier, classes=CLASSES):
        labels = np.repeat(np.arange(classes), PER_CLASS - TEST_FROM)
        return 100 * np.mean(self.probabilities(classifier, classes).argmax(1) == labels)

    def zero_shot(self, names=NAMES):
        test = self.samples(TEST_FROM, [PER_CLASS] * len(names))
        scores = self.x[test.paths] @ self.text_vectors(map(prompt, names)).T
        return 100 * np.mean(scores.argmax(1).numpy() == test.labels)


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path)
    monkeypatch.setattr(TextEncoder, "__call__", world.text_vectors)
    monkeypatch.setattr(TextEncoder, "logit_scale", SCALE)

    def vocabulary(_, names):
        return SimpleNamespace(is_plain=torch.tensor([not name.isdecimal() for name in names]))

    monkeypatch.setattr(anchored, "Vocabulary", vocabulary)
    return world


def test_the_default_for_own_pictures_shares_its_features_with_zero_shot():
    recipe = load_recipe(default_recipe("photos"))
    assert (recipe.nets, recipe.views) == ({"siglip": zero_shot.SIGLIP}, zero_shot.VIEWS)
    assert [recipe.heads[name].kind for name in recipe.candidates] == ["anchored"]
    assert "svm" in [head.kind for head in recipe.heads.values()]


@pytest.mark.parametrize("shots", [1, 2, 10, 60])
def test_good_names_and_labels_together_are_no_worse_than_either(world, shots):
    alone = world.zero_shot(), world.top1(world.fit(shots, head="siglip"))
    assert world.top1(world.fit(shots)) >= max(alone) - 1


def test_the_steps_run_by_default_and_the_export_needs_no_text_tower(
    project, tiny_siglip, monkeypatch
):
    project.ok("finetune", "--dataset", "photos", "--set", "precision=float32")
    project.ok("extract-features")
    assert "bias 1" in project.ok("svm", "--bias", 1).stdout
    assert "class names, such as" in project.ok("fuse").stderr  # a random text tower
    summary = project.evaluate()
    assert summary["default_head"] == "anchored"
    assert summary["heads"]["anchored"]["top1"] > 90
    project.ok("export", "model.safetensors")
    monkeypatch.delattr(TextEncoder, "__call__")
    (row,) = project.predict("photos/test/forest/16.jpg", "--model", "model.safetensors")
    assert row["label"] == "forest"


@pytest.mark.parametrize("shots", [1, 2, 10])
@pytest.mark.parametrize("names", [NUMBERS, NAMES[1:] + NAMES[:1]], ids=["numbers", "shuffled"])
def test_useless_names_are_ignored_and_it_matches_an_svm(world, names, shots):
    fitted = world.fit(shots, names)
    assert fitted.info["chosen"]["ignored_names"] == list(names)
    assert fitted.info["chosen"]["weights"]["names"] == 0
    assert world.top1(fitted) >= world.top1(world.fit(shots, head="siglip")) - 1


def test_only_the_meaningless_names_are_ignored_and_the_others_still_help(world):
    names = NUMBERS[:4] + NAMES[4:]
    fitted = world.fit(6, names)
    assert fitted.info["chosen"]["ignored_names"] == list(NUMBERS[:4])
    assert world.top1(fitted) > max(world.zero_shot(names), world.top1(world.fit(6, NUMBERS))) + 3


def test_two_names_with_one_prompt_are_told_apart_by_their_examples(world):
    probabilities = world.probabilities(world.fit(20, ("Scene_1", *NAMES[1:])), classes=2)
    assert np.mean(probabilities[:, :2].argmax(1) == np.repeat([0, 1], PER_CLASS - TEST_FROM)) > 0.9


def test_small_classes_are_not_drowned_by_large_ones(world):
    shots = [1, 2, 50] * 4
    assert world.top1(world.fit(shots)) >= world.zero_shot() - 1
    assert world.top1(world.fit(shots, NUMBERS)) >= world.top1(world.fit(shots, head="siglip"))


def test_a_class_with_no_examples_is_found_by_its_name(world):
    answers = world.probabilities(world.fit([0] + [4] * 11), classes=1).argmax(1)
    assert np.mean(answers == 0) > 0.6


@pytest.mark.parametrize("shots", [1, 10])
def test_two_classes(world, shots):
    assert world.top1(world.fit(shots, NAMES[:2]), classes=2) >= world.zero_shot(NAMES[:2]) - 2


def test_streams_are_weighed_by_what_they_add(world):
    sets = ['heads.anchored.inputs=["siglip.feature", "siglip.noise", "siglip.clean"]']
    fitted = world.fit(20, sets=sets)
    weights = fitted.info["chosen"]["weights"]
    assert weights["siglip.clean"] > 5 * weights["siglip.noise"] >= 0
    assert world.top1(fitted) > world.top1(world.fit(20)) + 3


def test_folds_take_the_same_share_of_each_class_and_keep_groups_whole():
    labels = torch.tensor([0, 0, 1, 1, 1, 2, 3, 3])
    groups = torch.tensor([0, 1, 3, 2, 3, 4, 0, 0])
    assert anchored.even_folds(groups, labels).tolist() == [0, 2, 2, 0, 2, -1, -1, -1]


def test_fitting_twice_gives_the_same_head(world):
    first, second = (world.fit(3).head.linear.weight for _ in range(2))
    assert torch.equal(first, second)


def test_held_out_rows_do_not_flatter_it(world):
    fitted = world.fit(20, NUMBERS)
    assert fitted.info["held_out"]["rows"] == 20 * CLASSES
    assert fitted.info["held_out"]["top1"] < world.top1(fitted) + 4


def test_identical_pictures_give_a_finite_head():
    x, labels = F.normalize(torch.ones(4, 8)), torch.tensor([0, 0, 1, 1])
    assert all(values.isfinite().all() for values in discriminant(x, labels, 3))


def test_with_many_examples_the_discriminant_is_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(6000) % 3
    means = torch.tensor([[0.0, 0, 0], [1, 0, 1], [3, 0, 3]])  # in a line, so the lengths matter
    mixing = torch.tensor([[1.0, 0.8, 0], [0, 0.5, 0.3], [0, 0, 1]])
    x = means[labels] + torch.randn(6000, 3, generator=generator) @ mixing
    answers = F.linear(x, *discriminant(x, labels, 3)).argmax(1).numpy()
    assert np.mean(answers == LinearDiscriminantAnalysis().fit(x, labels).predict(x)) > 0.995


def test_a_first_input_with_no_text_tower_is_refused_when_the_recipe_is_read():
    with pytest.raises(UserError, match="put a SigLIP 2 net's feature first"):
        load_recipe("frozen-best", sets=['heads.anchored.inputs=["dinov2.feature"]'])
