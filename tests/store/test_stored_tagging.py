"""What release 0.2 stored besides plain runs opens, and answers as it did, with no pass of a net.

fixtures/make_second_sample.py made the sample, which is never rewritten.
"""

import csv
import json
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from huggingface_hub import constants
from review_client import review
from support import TINTS, Project

from pipeline.runtime import device

SAMPLE = Path(__file__).parents[1] / "fixtures/second-2.tar.xz"
TAG = ("predict", "library", "--xmp", "--sort-into", "sorted", "--out", "tags.csv")
KEYWORDS = ".//{*}hierarchicalSubject//{*}li"
RUNS = ("default", "reviewed", "caffe", "joint")


@pytest.fixture
def without_int8():
    """The stored features are int8, as by default."""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The sample, as if it had been made in `tmp_path`."""
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(tmp_path, filter="tar")
    made_in = json.loads((tmp_path / "expected.json").read_text())["folder"]
    for path in list(tmp_path.rglob("*")):
        if path.is_symlink():
            target = tmp_path / path.readlink().relative_to(made_in)
            path.unlink()
            path.symlink_to(target)
        elif path.suffix == ".json":
            path.write_text(path.read_text().replace(made_in, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIPELINE_DEVICE", "cpu")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(device, "_detected_features", lambda: frozenset(["avx2"]))
    return Project(tmp_path)


@pytest.fixture
def expected(project):
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def no_net(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("an image went through a net, though its features are stored")

    # Not the layers themselves: loading a net to learn its id probes them with a blank.
    monkeypatch.setattr("pipeline.encoding.engine.Engine.__call__", refuse)
    monkeypatch.setattr("onnxruntime.InferenceSession", refuse)


def assert_same_answers(rows, stored):
    def answers(table):
        return [(row["path"], row["label"], row.get("familiar")) for row in table]

    def confidences(table):
        return [float(row["confidence"] or 0) for row in table]

    assert answers(rows) == answers(stored)
    assert confidences(rows) == pytest.approx(confidences(stored), abs=1e-3)


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def keywords(image):
    sidecar = Path(f"{image}.xmp")
    items = ElementTree.parse(sidecar).iterfind(KEYWORDS) if sidecar.exists() else ()
    return {item.text.replace("|", "/") for item in items}


def links():
    return {path: path.readlink() for path in Path("sorted").rglob("*") if path.is_symlink()}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_and_its_export_give_their_figures_and_answers(project, expected, no_net, name):
    stored = expected["runs"][name]
    heads = project.evaluate("--run", name)["heads"]
    for head, figures in stored["heads"].items():
        for figure in ("top1", "log_loss"):
            assert heads[head][figure] == pytest.approx(figures[figure], abs=1e-3)
        assert heads[head]["trained"] == figures["trained"]
    for source in (("--run", name), ("--model", f"{name}.safetensors")):
        assert_same_answers(project.predict("library", *source), stored["rows"])


def test_repeating_a_reviews_run_learns_its_unknown_rows(project, expected):
    project.ok("run", *expected["runs"]["reviewed"]["words"], "--name", "reviewed")
    assert project.evaluate("--run", "reviewed")["unknown"]["n_of_no_class"] > 0


@pytest.mark.parametrize("name", [name for name in RUNS if name != "reviewed"])
def test_repeating_a_run_computes_nothing_again(project, expected, name):
    def results():
        files = (*Path("workspace").rglob("*.safetensors"), *Path().glob("**/*features*/**/*.h5"))
        return {file: file.stat().st_mtime_ns for file in files}

    before = results()
    project.ok("run", *expected["runs"][name]["words"], "--name", name)
    assert results() == before


@pytest.mark.parametrize("name", ["caffe", "joint"])
def test_an_exported_net_gives_its_answers_without_the_store(project, expected, monkeypatch, name):
    monkeypatch.setenv("PIPELINE_CACHE", "empty")
    rows = project.predict("library", "--model", f"{name}.safetensors")
    assert_same_answers(rows, expected["runs"][name]["rows"])


def test_a_model_with_a_rejector_rejects_the_same_images(project, expected, no_net):
    rows = project.predict("library", "--model", "labels-model.safetensors")
    assert "unknown" in {row["label"] for row in rows}
    assert_same_answers(rows, expected["rejector"])


def test_the_store_serves_zero_shot_and_search_and_can_be_pruned(project, expected, no_net):
    assert "int8" in project.ok("store").stdout
    found = project.ok("search", "library", "--like", "library/0-00.jpg").stdout
    best, stored = (list(csv.DictReader(text.splitlines())) for text in (found, expected["search"]))
    assert [row["path"] for row in best[:10]] == [row["path"] for row in stored[:10]]
    project.ok("store", "prune", "library")
    rows = project.predict("library", "--labels", ",".join(TINTS))
    assert_same_answers(rows, expected["zero-shot"])


def test_a_review_goes_on_with_its_labels_classes_and_spot_check(project, expected, no_net):
    def finish(page):
        status = page.settled()
        page.call("finish", what="tags")
        return status

    def decided(rows):
        return {row["path"]: row["label"] for row in rows if row.get("source") in (None, "person")}

    labels = decided(rows_of("labels.csv"))
    status, stored = review(project, ["library"], finish), expected["review"]
    counts = [[(c["name"], c["labelled"]) for c in each["classes"]] for each in (status, stored)]
    assert counts[0] == counts[1]
    (low, high), wilson = (each["precision"].pop("interval") for each in (status, stored))
    assert (low, high) == pytest.approx(wilson, abs=3)  # it is now the exact interval
    assert status["precision"] == stored["precision"]
    assert decided(rows_of("labels.csv")) == decided(rows_of("labels-tags.csv")) == labels


def test_the_same_tags_leave_keywords_and_links_as_they_are(project, no_net):
    images, rows = sorted(Path("library").glob("*.jpg")), rows_of("tags.csv")
    before = list(map(keywords, images)), links()
    project.ok(*TAG)
    assert (list(map(keywords, images)), links()) == before
    assert_same_answers(rows_of("tags.csv"), rows)


def test_other_tags_replace_the_stored_keywords_and_links_but_not_the_users(project, no_net):
    assert keywords("library/0-00.jpg") == {"holiday", "beach"}
    project.ok(*TAG, "--replace-keywords", "--labels", ",".join(TINTS))
    rows = rows_of("tags.csv")
    assert keywords("library/0-00.jpg") == {"holiday", "forest"}
    assert 'Rating="4"' in Path("library/0-00.jpg.xmp").read_text()
    assert all(keywords(row["path"]) == {row["label"]} for row in rows[1:])
    assert set(links()) == {Path("sorted", row["label"], Path(row["path"]).name) for row in rows}
