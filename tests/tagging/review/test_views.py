"""What a review learns, shows, measures and writes, with no server."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest, hypergeom

from pipeline.datasets.readers.manifest import list_manifest
from pipeline.runtime.errors import UserError
from pipeline.tagging.review.finish import Finish
from pipeline.tagging.review.groups import interval_for_the_rest
from pipeline.tagging.review.labelling import Decision
from pipeline.tagging.review.views import PAGE_SIZE, View, page, scores, status


def ids(review, **view):
    return [card["id"] for card in page(review, View(**view))["cards"]]


def wrong_tags(world):
    tags = world.review.group()
    return [
        n for n in np.flatnonzero(tags.is_open) if tags.names[tags.guesses[n]] != world.truth(n)
    ]


def test_the_names_alone_fill_each_grid(world, files):
    dogs = world.add("dog", 5)
    review = world.open()
    for name, each in (files | {"unknown": dogs}).items():
        assert set(ids(review, kind="class", name=name)) == set(map(world.number, each))
    cards = page(review, View("class", "beach", "surest"))["cards"]
    assert (found := [card["confidence"] for card in cards]) == sorted(found, reverse=True)
    assert scores(review, cards[0]["id"])["classes"][0] == ("beach", pytest.approx(found[0]))


def test_the_doubtful_come_first_and_no_picture_comes_twice(world, files):
    doubtful = world.add("beach", 6, noise=0.3, like="forest")
    review = world.open()
    seen = ids(review)
    assert set(map(world.number, doubtful)) <= set(seen) and world.truth(seen[0]) == "beach"
    while more := ids(review, seen=seen):
        seen += more
    assert sorted(seen) == list(range(66))


def test_a_page_is_spread_over_unlike_pictures(world):
    alike = world.add("beach", 40, noise=0.05)
    world.add("kitchen", 40)
    review, numbers = world.open(), list(map(world.number, alike))
    review.group().confidence[:] = 0.8
    review.group().confidence[numbers] = 0.5
    assert [n in numbers for n in ids(review)] == [True] + [False] * (PAGE_SIZE - 1)


def test_a_burst_is_shown_once_and_follows_its_label(world, files):
    burst = world.add("beach", 5, like="forest")
    review = world.open()
    numbers = sorted(map(world.number, burst))
    review.library.bursts[numbers] = numbers[0]
    review.library_changed()
    [card] = [card for card in page(review, View())["cards"] if card["id"] in numbers]
    assert card["burst"] == 5
    review.decide([Decision(card["id"], "kitchen")])
    assert not set(ids(review)) & set(numbers)
    assert Finish(review).write_tags() == {"model": 60, "burst": 4, "person": 1}
    assert {r["label"] for r in world.rows("labels-tags.csv") if r["path"] in burst} == {"kitchen"}


def test_it_learns_a_class_whose_name_says_nothing_and_what_is_none(world, files):
    sheds, saunas = world.add("shed", 20, like="beach"), world.add("sauna", 20, like="kitchen")
    review = world.open(names=("beach", "forest", "kitchen", "17"))

    def count(each, name):
        return sum(
            review.group().names[review.group().guesses[world.number(f)]] == name for f in each
        )

    assert count(sheds[8:], "17") == 0 and count(saunas[8:], "unknown") < 6
    world.label(sheds[:8], "17")
    world.label(saunas[:8], "unknown")
    for name, each in files.items():
        world.label(each[:4], name)
    assert status(review)["is_learning"] and count(sheds[8:], "17") == 0
    review.refit()
    assert count(sheds[8:], "17") >= 11 and count(saunas[8:], "unknown") >= 10
    assert all(count(each[4:], name) >= 15 for name, each in files.items())


def test_a_few_odd_labels_do_not_spoil_the_names(world, files):
    odd = {name: world.add(name, 2, like="fog", noise=2.5) for name in files}
    review = world.open()
    for name, each in odd.items():
        world.label(each, name)
    review.refit()
    assert wrong_tags(world) == []


def test_one_class_is_enough(world, files):
    review = world.open(names=("beach",))
    world.label(files["beach"][:2], "beach")
    world.label(files["forest"][:2], "unknown")
    review.refit()
    assert set(ids(review, kind="class", name="beach")) == set(
        map(world.number, files["beach"][2:])
    )


def test_a_wrong_label_is_listed_until_it_is_kept(world, files):
    review, slip = world.open(), world.number(files["beach"][0])
    world.answer(n for n in range(60) if n != slip)
    review.decide([Decision(slip, "kitchen")])
    review.refit()
    [card] = page(review, View("wrong"))["cards"]
    assert (card["id"], card["labels"]["label"], card["guess"]) == (slip, "kitchen", "beach")
    change = review.decide([Decision(slip, "kitchen", "kitchen")], keep=True)[0]
    assert ids(review, kind="wrong") == []
    review.undo(change)
    assert ids(review, kind="wrong") == [slip]
    review.decide([Decision(slip, "kitchen", "kitchen")], keep=True)
    assert ids(world.open(), kind="wrong") == []


def test_search_needs_no_class(world, files):
    dogs = world.add("dog", 5)
    review, wanted = world.open(names=()), set(map(world.number, dogs))
    assert set(ids(review, kind="text", name="a brown dog")[:5]) == wanted
    similar = ids(review, kind="like", like=min(wanted))
    assert similar[0] == min(wanted) and set(similar[:5]) == wanted


def test_it_works_on_the_pictures_that_are_ready(world, files):
    review = world.open(is_loaded=False)
    review.refit()
    assert ids(review) == [] and status(review)["ready"] == 0
    world.load(np.array([0, 1, 2, 30]))
    review.refit()
    assert sorted(ids(review)) == [0, 1, 2, 30]
    assert sorted(ids(review, kind="check")) == [0, 1, 2]  # the last was not reached at random
    assert Finish(review).write_tags() == {"model": 4, "": 56}


@pytest.fixture
def hard(world, files):
    for name, other in [("beach", "forest"), ("forest", "kitchen"), ("kitchen", "beach")]:
        world.add(name, 25, like=other)
    return world.open()


def test_a_spot_check_counts_whole_draws_of_the_tags_that_were_shown(world, hard):
    cards = page(hard, View("check"))["cards"]
    mistakes = [card["id"] for card in cards if card["guess"] != world.truth(card["id"])]
    assert len(cards) == PAGE_SIZE and mistakes
    world.answer(mistakes)
    review = world.open()
    assert review.group().precision is None
    again = page(review, View("check"))["cards"]
    assert [(c["id"], c["guess"]) for c in again] == [(c["id"], c["guess"]) for c in cards]
    world.answer(card["id"] for card in cards)
    found, right = review.group().precision, PAGE_SIZE - len(mistakes)
    assert (found["right"], found["total"], found["is_current"]) == (right, PAGE_SIZE, True)

    def state():
        review.refit()
        return [review.group().precision[key] for key in ("total", "is_current")]

    guesses = review.now.model.guesses
    world.answer(ids(review, kind="check"))
    assert state() == [2 * PAGE_SIZE, True] and (review.now.model.guesses == guesses).all()
    unopened = ids(review, kind="check")
    world.answer([unopened[0], next(n for n in ids(review) if n not in unopened)])
    assert page(review, View("check"))["is_waiting"] and state() == [2 * PAGE_SIZE, False]
    drawn = ids(review, kind="check")
    assert len(set(drawn) - set(unopened)) > PAGE_SIZE / 3
    world.answer(drawn)
    assert state() == [PAGE_SIZE, True]
    review.learn()
    assert state() == [PAGE_SIZE, False] and (review.now.model.guesses != guesses).any()


@pytest.mark.parametrize(("total", "left"), [(24, 1), (24, 30), (48, 100)])
def test_the_interval_covers_every_possible_truth_95_times_in_100(total, left):
    intervals = np.array([interval_for_the_rest(n, total, left) for n in range(total + 1)])
    drawn = np.arange(total + 1)
    for right in range(total + left + 1):
        truth = 100 * (right - drawn) / left
        is_covered = (intervals[:, 0] - 1e-9 <= truth) & (truth <= intervals[:, 1] + 1e-9)
        assert hypergeom.pmf(drawn, total + left, right, total) @ is_covered >= 0.95
    exact = binomtest(20, total).proportion_ci()
    assert interval_for_the_rest(20, total, 10**7) == pytest.approx(100 * np.array(exact), abs=0.01)


def test_a_spot_check_of_one_library_is_not_taken_for_that_of_another(world, hard):
    world.add("beach", 30, folder="other")
    world.answer(ids(hard, kind="check"))
    review = world.open("other")
    assert not review.group().precision["is_current"]
    world.answer(ids(review, kind="check"))
    assert review.group().precision["total"] == PAGE_SIZE


def test_a_draw_that_was_begun_in_another_library_does_not_count(world, hard):
    others = world.add("beach", 30, folder="other")
    hard.decide([Decision(ids(hard, kind="check")[0], "unknown")])
    review = world.open("other")
    assert review.group().precision is None
    assert len(set(ids(review, kind="check")) & set(map(world.number, others))) == PAGE_SIZE


def test_doubtful_pictures_feed_neither_the_estimate_nor_the_calibration(world, hard):
    for _ in range(2):
        world.answer(ids(hard))
        hard.refit()
    assert status(hard)["precision"] is None and hard.now.model.classifier.temperature == 1
    assert not hard.now.model.classifier.is_calibrated
    for review in (world.open("labels.csv"), world.open("labels.csv", out="copy.csv")):
        assert not review.now.model.classifier.is_calibrated  # though all that it lists is labelled

    review = world.open()
    world.answer(ids(review, kind="check"))
    classifier = Finish(review).export_model()
    # Doubtful images count where the draw passed over them.
    [draw] = review.now.record.draws
    assert 0 < len(draw.passed) < 2 * PAGE_SIZE
    assert classifier.info["held_out"]["rows"] == PAGE_SIZE + len(draw.passed)
    assert classifier.temperature != 1 and review.group().precision["is_current"]


def test_the_record_tells_run_which_labels_are_not_random(world, files, hard):
    def picked(table="labels.csv"):
        return set(list_manifest(Path(table)).picked)

    Path("old.csv").write_text(f"path,label\n{files['beach'][0]},beach\n")
    review = world.open("photos", "old.csv")
    world.answer(doubtful := ids(review))
    review.refit()
    assert picked() == (everything := {review.library.files[n] for n in doubtful})
    change = world.answer(ids(review, kind="check"))
    assert picked() == everything - set(review.now.record.draws[0].passed) < everything
    review.undo(change)
    assert picked() == everything
    world.open("labels.csv", out="work/copy.csv", is_loaded=False).save()
    assert picked("work/copy.csv") == {f"../{path}" for path in everything}


def test_a_library_that_is_labelled_throughout_calibrates(world, hard):
    world.answer(range(len(hard.library)))
    assert list_manifest(Path("labels.csv")).picked == []
    hard.refit()
    assert hard.now.model.classifier.info["held_out"]["rows"] == len(hard.library)


def test_in_the_tags_a_persons_label_beats_the_models(world, files):
    review, (first, second, third) = world.open(), files["beach"][:3]
    world.label([first], "kitchen")
    world.label([second], "unknown")
    Path(third).write_bytes(b"")
    review.library.errors[world.number(third)] = "empty file"
    Finish(review).write_tags()
    rows = {r["path"]: (r["label"], r["source"], r["error"]) for r in world.rows("labels-tags.csv")}
    expected = {file: (name, "model", "") for name, each in files.items() for file in each}
    expected |= {first: ("kitchen", "person", ""), second: ("unknown", "person", "")}
    assert rows == expected | {third: ("", "", "empty file")}

    photo = Path(first).read_bytes()
    assert Finish(review).write_keywords().counts["written"] == 58
    assert ">kitchen<" in Path(f"{first}.xmp").read_text() and Path(first).read_bytes() == photo

    Path("labels-tags.csv").write_text("mine")
    with pytest.raises(UserError, match="move it away"):
        Finish(review).write_tags()


def test_a_copy_has_the_label_and_a_label_that_cannot_follow_its_image_stops_finish(world, files):
    first = files["beach"][0]
    Path("labels.csv").write_text(f"path,label\n{first},kitchen\n")
    shutil.copytree("photos", "copies")
    assert Finish(world.open("copies")).write_tags() == {"model": 59, "burst": 1}
    written = Path("labels-tags.csv").read_text()
    assert "beach-0.png,kitchen" in written

    shutil.rmtree("photos")
    Path(".labels.csv.review.json").unlink()
    review = world.open("copies")
    review.library.errors[world.number(first)] = "no such file"
    for write in (Finish.write_tags, Finish.write_keywords):
        with pytest.raises(UserError, match=f"{first} is missing, and may now be copies/"):
            write(Finish(review))
    assert Path("labels-tags.csv").read_text() == written and not list(Path().rglob("*.xmp"))


def test_no_keyword_outlasts_its_class_or_tag(world, files):
    def keywords():
        texts = " ".join(path.read_text() for path in Path("photos").glob("*.xmp"))
        return {name for name in (*files, "sandy beach", "dog", "pet") if f">{name}<" in texts}

    dogs = world.add("dog", 2)
    review = world.open(tags=("dog",))
    world.label(dogs, "1", column="dog")
    Finish(review).write_keywords()
    assert keywords() == {*files, "dog"}
    review.rename("beach", "sandy beach")
    review.merge("forest", "kitchen")
    change = review.rename("dog", "pet")
    Finish(review).write_keywords()
    assert keywords() == {"sandy beach", "kitchen", "pet"}
    review.undo(change)
    review.merge("sandy beach", None)
    Finish(world.open()).write_keywords()
    assert keywords() == {"kitchen", "dog"}


def test_search_lists_copies_once_and_blank_images_only_when_asked_for(world, files):
    shutil.copy(files["beach"][0], "photos/copy.png")
    for shade in (0, 9):
        Image.new("L", (16, 12), shade).save(f"photos/blank-{shade}.png")
    review = world.open()
    blanks = [world.number(f"photos/blank-{shade}.png") for shade in (0, 9)]
    review.library.add(
        np.array(blanks),
        np.stack([world.word_vector("beach") + 2 * world.word_vector("blank")] * 2),
    )
    for view in (
        {"kind": "text", "name": "beach"},
        {"kind": "like", "like": world.number("photos/copy.png")},
    ):
        seen = []
        while more := ids(review, seen=seen, **view):
            seen += more
        assert len(set(review.library.hashes[seen])) == len(seen) == 60
    assert set(ids(review, kind="like", like=blanks[0])[:2]) == set(blanks)
