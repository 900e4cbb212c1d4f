"""The tagger on made-up vectors: an image lies near the words for what it shows."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score

from pipeline.datasets.split import NO_CLASS, UNDECIDED, Samples, names_only
from pipeline.heads.classifier import restore_classifier
from pipeline.heads.metrics import measure_tagging
from pipeline.heads.tagger import fit_tagger
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore

WIDTH, CLASSES = 256, ("beach", "forest", "kitchen")


def word(text):
    vector = np.random.default_rng(zlib.crc32(text.split()[-1].encode())).normal(size=WIDTH)
    return vector / np.linalg.norm(vector)


class Text:
    logit_scale = 20.0

    def __call__(self, texts):
        return torch.tensor(np.array([word(text) for text in texts])).float()


def images(words, count, noise=0.6, seed=0):
    """`count` vectors that show all of the `words`."""
    centre = sum(map(word, words.split()))
    scatter = np.random.default_rng([seed, *words.encode()]).normal(size=(count, WIDTH))
    return (centre / np.linalg.norm(centre) + noise * scatter / WIDTH**0.5).astype(np.float32)


def fit(classes=(), tags=(), examples=(), picked=False):
    """`examples` are (vectors, class, an answer for each tag)."""
    store, split = FeatureStore(), names_only(classes, tags)
    if examples:
        x = np.concatenate([each[0] for each in examples])
        given = np.concatenate([[each[1:]] * len(each[0]) for each in examples])
        hashes = np.array([f"{n:032}" for n in range(len(x))], "S32")
        store.add_for_now(hashes, {"feature": x[:, None]})
        answers = given[:, 1:].astype(np.int8) if tags else None
        rows = Samples(list(map(str, range(len(x)))), given[:, 0], hashes, tags=answers)
        split = replace(split, train=rows, picked=rows.paths if picked else ())
    fitted = fit_tagger(Text(), split, {"siglip": store}).classifier
    return restore_classifier(fitted.state_dict(), fitted.info)


@torch.no_grad()
def outputs(classifier, words, count=100, noise=0.6):
    features = {"siglip.feature": torch.from_numpy(images(words, count, noise, seed=1))[:, None]}
    return {key: value.numpy() for key, value in classifier.outputs(features).items()}


def share_tagged(classifier, words):
    return (outputs(classifier, words)["tag_scores"] >= 0.5).mean(0)


def test_an_image_has_any_number_of_tags_from_their_names():
    classifier = fit(tags=("snow", "night"))
    shown = ("snow", "night", "snow night", "kitchen")
    assert [share_tagged(classifier, words).round().tolist() for words in shown] == [
        [1, 0],
        [0, 1],
        [1, 1],
        [0, 0],
    ]
    assert list(outputs(classifier, "snow")) == ["tag_scores"] and not classifier.is_calibrated


@pytest.mark.parametrize("count", [0, 1, 30])
def test_labels_of_classes_do_not_end_unknown(count):
    classifier = fit(CLASSES, (), [(images(c, count), n) for n, c in enumerate(CLASSES) if count])
    assert outputs(classifier, "beach")["familiar"].all()
    assert not outputs(classifier, "dog")["familiar"].any()


def test_none_of_these_is_learnt():
    examples = [(images(name, 15), n) for n, name in enumerate(CLASSES)]
    assert outputs(fit(CLASSES, (), examples), "beach bunker")["familiar"].all()
    classifier = fit(CLASSES, (), [*examples, (images("beach bunker", 30), NO_CLASS)])
    assert outputs(classifier, "beach bunker")["familiar"].mean() < 0.2
    assert outputs(classifier, "beach")["familiar"].mean() > 0.9


@pytest.mark.parametrize("count", [1, 10])
def test_classes_with_numbers_for_names_are_not_unknown(count):
    classifier = fit(("1", "2", "3"), (), [(images(c, count), n) for n, c in enumerate(CLASSES)])
    found = outputs(classifier, "forest")
    assert found["familiar"].all() and (found["probabilities"].argmax(1) == 1).all()


def test_doubtful_labels_do_not_cost_the_names():
    names = np.stack([word(name) for name in CLASSES])
    doubtful = [images("dog", 6, noise=6, seed=n) for n in range(3)]
    examples = [(x - x @ np.linalg.pinv(names) @ names, n) for n, x in enumerate(doubtful)]
    classifier = fit(CLASSES, (), examples)
    assert classifier.info["chosen"]["ignored_names"] == []
    assert (outputs(classifier, "kitchen")["probabilities"].argmax(1) == 2).all()


@pytest.mark.parametrize("name", ["bunker", "17"])
def test_yeses_alone_make_a_filter(name):
    yeses = images("bunker", 15)
    tagger, lone = fit((), [name], [(yeses, UNDECIDED, 1)]), fit([name], (), [(yeses, 0)])
    assert share_tagged(tagger, "bunker") > 0.9 and share_tagged(tagger, "beach") == 0
    found, other = outputs(lone, "bunker"), outputs(lone, "beach")
    assert found["familiar"].mean() > 0.9 and not other["familiar"].any()
    assert other["probabilities"].max() < 0.5 < np.median(found["probabilities"]) < 1


def test_wordings_share_one_class():
    classifier = fit(("sofa=couch", "bed"))
    for words in ("sofa", "couch"):
        found = outputs(classifier, words)
        assert found["familiar"].all() and found["probabilities"][:, 0].min() > 0.99


def test_a_tags_precision_is_bounded_estimated_or_refused():
    examples = [
        (images("snow", 150), UNDECIDED, 1, UNDECIDED, 1),
        (images("snow", 50, seed=2), UNDECIDED, 1, UNDECIDED, 0),
        (images("night", 20), UNDECIDED, 0, 1, 0),
        (images("dog", 50), UNDECIDED, 0, 0, 0),
    ]
    tags = "snow", "night", "cold"
    thresholds, message = fit((), tags, examples).tag_thresholds(0.9)
    assert 0.5 <= thresholds[0] < 1 and thresholds[1:].tolist() == [0.9, np.inf]
    assert (
        "night have too few" in message and "cold are left out" in message and "snow" not in message
    )
    assert not fit((), tags, examples, picked=True).is_calibrated
    with pytest.raises(UserError, match="pipeline run"):
        fit((), tags).tag_thresholds(0.9)


def test_a_single_class_with_noes_has_a_bound_on_its_precision():
    yeses, noes = (images("snow", 120), 0), (images("dog", 60), NO_CLASS)
    lone = fit(["snow"], (), [yeses, noes])
    rule = lone.rule_for(0.9, None)
    job = torch.from_numpy(np.concatenate([images(name, 50, seed=1) for name in ("snow", "dog")]))
    kept = rule.accepts({"siglip.feature": job[:, None]})
    assert lone.is_calibrated and not rule.message and kept[:50].sum() > 45 and not kept[50:].any()
    assert not fit(["snow"], (), [yeses]).is_calibrated
    mixed = fit(["snow"], (), [yeses, noes, (images("snow", 40, seed=2), NO_CLASS)])
    with pytest.raises(UserError, match="support a precision of"):
        mixed.rule_for(0.95, None)


def test_the_share_that_a_precision_keeps_leaves_out_none_of_these():
    examples = [(images(name, 40), n) for n, name in enumerate(CLASSES)]
    classifier = fit(CLASSES, (), examples)
    classifier.rejector.bias -= 1000  # so it rejects what the job's own rule would keep
    job = {"siglip.feature": torch.from_numpy(images("beach", 50, seed=1))[:, None]}
    rule = classifier.rule_for(0.9, job)
    assert rule.accepts(job).sum() > 25 and "hardly any answer" in rule.message


def test_the_tags_figures_are_scikit_learns():
    rng = np.random.default_rng(0)
    scores, answers = rng.random((200, 3)).round(1), rng.integers(-1, 2, (200, 3))
    answers[:, 2] = 1
    rows = Samples([""] * 200, np.full(200, UNDECIDED), np.zeros(200), tags=answers)
    found = measure_tagging({"tag_scores": scores}, rows, "abc")["tags"]
    pairs = [(a[a >= 0], s[a >= 0]) for a, s in zip(answers.T[:2], scores.T, strict=False)]
    assert found["map"] == pytest.approx(
        100 * np.mean([average_precision_score(*p) for p in pairs])
    )
    assert found["macro_f1"] == pytest.approx(
        100 * np.mean([f1_score(a, s >= 0.5) for a, s in pairs])
    )
