"""The rule that is chosen for a job, on simulated features of classes that overlap."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipeline.config.loading import load_recipe
from pipeline.config.schema import HeadSpec
from pipeline.datasets.split import Samples
from pipeline.heads.classifier import SAMPLE_BUFFERS, Classifier, fit_classifier, restore_classifier
from pipeline.heads.precision import lowest_chance
from pipeline.heads.table import FeatureTable, FitData
from pipeline.runtime.errors import UserError

KNOWN, WIDTH = 10, 48
MEANS = 0.62 * np.random.default_rng(0).normal(size=(2 * KNOWN + 1, WIDTH))
MEANS[1] = 0.6 * MEANS[0] + 0.45 * MEANS[1]  # the two hardest classes
LOOK_ALIKE = 2 * KNOWN
MEANS[LOOK_ALIKE] = MEANS[5] + 0.8 * MEANS[LOOK_ALIKE]


def pictures(classes, each, seed=1):
    """Features by name, and labels. Classes from KNOWN on are none of the classifier's."""
    labels = np.repeat(classes, each)
    vectors = MEANS[labels] + np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
    return {"net.feature": torch.from_numpy(vectors[:, None]).float()}, labels


def fitted(each, recipe="frozen-fast", sets=(), folds=True, seed=2):
    features, labels = pictures(range(len(each)), each, seed)
    store = SimpleNamespace(
        shapes={"feature": (1, WIDTH)},
        locate=lambda rows: rows,
        read=lambda _, rows: features["net.feature"].numpy()[rows],
    )
    rows = np.arange(len(labels))
    train = FeatureTable({"net": store}, Samples([""] * len(rows), labels, rows))
    names = tuple(f"class{label}" for label in range(len(each)))
    numbers = rows % 5 if folds else None
    data = FitData(train, train.take(rows[:0]), numbers, names, 0, load_recipe(recipe, sets=sets))
    return fit_classifier(HeadSpec(kind="svm", inputs=["net.feature"]), data)


@pytest.fixture(scope="module")
def classifier():
    return fitted([60] * KNOWN)


def as_released(classifier):
    """The classifier as release 0.1 would have stored it."""
    added = (*SAMPLE_BUFFERS, "embedding_basis", "small_classes")
    state, info = (
        {key: value for key, value in stored.items() if key not in added}
        for stored in (classifier.state_dict(), classifier.info)
    )
    return restore_classifier(state, info)


def outcome(classifier, features, labels):
    """At a precision of 0.9: what the job's rule and the fixed threshold give."""
    probabilities, familiar = classifier(features)
    right = probabilities.argmax(1).numpy() == labels
    fixed = (familiar & (probabilities.amax(1) >= classifier.threshold_for(0.9))).numpy()
    rule = classifier.rule_for(0.9, features)
    kept = rule.accepts(features).numpy()
    assert not (kept & ~fixed).any()
    return SimpleNamespace(kept=kept, fixed=fixed, right=right, message=rule.message)


def test_a_job_half_of_other_classes_gets_its_precision(classifier):
    features, labels = pictures(range(2 * KNOWN), 100)
    job = outcome(classifier, features, labels)
    assert job.right[job.fixed].mean() < 0.8
    assert job.right[job.kept].mean() >= 0.85 and job.kept[labels < KNOWN].mean() >= 0.5
    share, estimate = map(int, re.findall(r"(\d+)%", job.message))
    assert share == pytest.approx(100 * job.kept.mean(), abs=0.6)
    assert 90 <= estimate <= 100 * job.right[job.kept].mean() + 3
    assert "scores lower" in job.message


def test_a_foreign_class_close_to_a_known_one_is_found_by_its_neighbours(classifier):
    features, labels = pictures([*range(KNOWN), *range(10, 13), *[LOOK_ALIKE] * 3], 100)
    job = outcome(classifier, features, labels)
    alike = labels == LOOK_ALIKE
    assert job.fixed[alike].mean() > 0.7 and job.kept[alike].mean() < 0.3
    assert job.right[job.kept].mean() >= 0.85 and job.kept[labels < KNOWN].mean() >= 0.5


def test_what_is_stored_of_held_out_rows_is_bounded(monkeypatch):
    monkeypatch.setattr("pipeline.heads.classifier.SAMPLE_ROWS", 200)
    classifier = fitted([60] * KNOWN)
    assert {len(classifier.state_dict()[name]) for name in SAMPLE_BUFFERS} == {200}
    job = outcome(classifier, *pictures(range(2 * KNOWN), 50))
    assert job.right[job.kept].mean() >= 0.85


def test_a_released_model_adapts_too_and_says_that_it_knows_less(classifier):
    job = outcome(as_released(classifier), *pictures(range(2 * KNOWN), 100))
    assert job.right[job.kept].mean() > job.right[job.fixed].mean() + 0.04
    assert "new run" in job.message


def test_a_job_of_the_two_hardest_classes_gets_its_precision():
    # Their 120 held-out rows leave an error of three points, so several models are averaged.
    hardest = pictures([0, 1], 400)
    jobs = [outcome(fitted([60] * KNOWN, seed=seed), *hardest) for seed in range(2, 8)]
    assert np.mean([job.right[job.fixed].mean() for job in jobs]) < 0.83
    assert np.mean([job.right[job.kept].mean() for job in jobs]) >= 0.85
    assert min(job.kept.mean() for job in jobs) >= 0.5


@pytest.mark.parametrize("stored", [lambda c: c, as_released], ids=["today", "released"])
def test_a_job_like_the_labelled_pictures_loses_no_answer(classifier, stored):
    job = outcome(stored(classifier), *pictures(range(KNOWN), 300))
    assert (job.kept == job.fixed).all() and job.right[job.kept].mean() >= 0.9
    assert "no drop" in job.message


def test_a_job_of_other_classes_alone_gets_next_to_no_answers(classifier):
    job = outcome(classifier, *pictures(range(KNOWN, 2 * KNOWN), 50))
    assert job.fixed.mean() > 0.1 and job.kept.mean() < 0.05


def test_a_small_job_gets_no_estimate(classifier):
    clear = {"net.feature": torch.from_numpy(MEANS[5][None, None]).float()}
    rule = classifier.rule_for(0.9, clear)
    assert rule.accepts(clear).tolist() == [True]
    assert "too few for an estimate" in rule.message and "estimated" not in rule.message
    for rows in (0, 1):
        broken = {"net.feature": torch.full((rows, 1, WIDTH), torch.nan)}
        rule = classifier.rule_for(0.9, broken)
        assert rule.accepts(broken).tolist() == [False] * rows and "or none" in rule.message


def test_the_rule_depends_on_neither_order_nor_chunks_nor_storage(classifier):
    features, _ = pictures(range(2 * KNOWN), 20)
    whole = classifier.rule_for(0.9, features).accepts(features)
    restored = restore_classifier(classifier.state_dict(), classifier.info)
    rule = restored.rule_for(0.9, {"net.feature": features["net.feature"].flip(0)})
    chunks = [rule.accepts({"net.feature": chunk}) for chunk in features["net.feature"].split(7)]
    assert torch.equal(torch.cat(chunks), whole)


@pytest.mark.parametrize(
    ("chances", "cut"),
    [([1, 0.9], 0), ([1, 0.85, 0.45], 0.65), ([1, 0.82, 0.82], 0.9), ([0.8], 0.9), ([], 0.9)],
)
def test_the_cut_keeps_as_many_as_the_mean_allows(chances, cut):
    assert lowest_chance(np.array(chances, float), 0.9) == pytest.approx(cut)


def refusal(classifier, precision=0.9):
    with pytest.raises(UserError) as error:
        classifier.threshold_for(precision)
    return str(error.value)


def test_a_refusal_names_its_cause(classifier):
    assert "600 held-out images support a precision of 0.9" in refusal(classifier, 0.999)
    one_picture = fitted([30, 1], folds=False)
    assert "'class1' (1 for training)" in refusal(one_picture)
    assert "recipe" not in refusal(one_picture)
    assert "five images of each class" in refusal(as_released(one_picture))
    no_folds = fitted([5, 5], "gms2f", ["validation=0"], folds=False)
    assert "use a recipe that holds images out" in refusal(no_folds)
    assert "pipeline run" in refusal(Classifier(classifier.head))


def test_a_class_that_could_not_be_held_out_is_named():
    classifier = fitted([60, 1, 60, 60])
    message = classifier.rule_for(0.9, pictures([0], 5)[0]).message
    assert "'class1' (1 for training)" in message and "class0" not in message
    assert "'class1'" in refusal(classifier, 0.999)
