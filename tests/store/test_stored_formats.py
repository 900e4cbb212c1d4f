"""What a release stored opens, whole, in this one. The samples are never rewritten."""

import csv
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import Project, draw_picture

from pipeline.config.schema import Views
from pipeline.datasets.split import save_split
from pipeline.experiments.dataset import stored_split
from pipeline.images.transforms import read_resized

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(
    params=sorted(FIXTURES.glob("stored-*.tar.xz")),
    ids=lambda p: p.name,
)
def project(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


def test_a_run_is_still_fresh_and_gives_its_figures(project):
    assert "extract-features done, svm done, fuse done" in project.ok("status").stdout
    heads = project.evaluate("--run", "finished")["heads"]
    for name, stored in json.loads(Path("expected.json").read_text()).items():
        assert heads[name]["log_loss"] == pytest.approx(stored["log_loss"], abs=1e-3)
    again = project.ok(
        "run", "--dataset", "photos", "--recipe", "recipe.toml", "--name", "finished"
    )
    assert "Training" not in again.stderr and "Fitting" not in again.stderr


def test_models_give_the_stored_answers(project):
    stored = list(csv.DictReader(Path("tags.csv").read_text().splitlines()))
    confidences = [float(row["confidence"]) for row in stored]
    for source in (("--run", "finished"), ("--model", "model.safetensors")):
        rows = project.predict("photos/test", *source)
        assert [row["label"] for row in rows] == [row["label"] for row in stored]
        assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences, abs=1e-3)
    session = onnxruntime.InferenceSession("model.onnx")
    views = Views(**json.loads(session.get_modelmeta().custom_metadata_map["views"]))
    pixels = np.stack([read_resized(Path(row["path"]), views) for row in stored])
    assert session.run(None, {"pixels": pixels})[0].max(1) == pytest.approx(confidences, abs=1e-3)


def test_unfinished_work_goes_on(project):
    resumed = project.ok("finetune", "--dataset", "photos", "--recipe", "recipe.toml", "--seed", 1)
    assert "Resuming scene at step 4" in resumed.stderr
    project.ok("predict", "photos", "--model", "model.safetensors", "--out", "tags.csv")
    assert len(Path("tags.csv").read_text().splitlines()) == 1 + 18


def test_a_half_written_output_is_completed_and_an_edited_one_is_kept(project):
    tag, whole = (
        ("predict", "photos/test", "--run", "finished", "--out", "tags.csv"),
        Path("tags.csv").read_text(),
    )
    Path("tags.csv").write_text(whole.replace(",beach,", ",shore,"))
    assert "edited" in project.fails(*tag)
    Path("tags.csv").write_text(whole[:-80] if Path(".tags.csv.journal").exists() else whole)
    project.ok(*tag)
    rows = [line.split(",")[:2] for line in Path("tags.csv").read_text().splitlines()]
    assert rows == [line.split(",")[:2] for line in whole.splitlines()]


def test_a_run_of_version_1_outlives_new_rules_for_listing(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "stored-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    expected = project.evaluate("--run", "finished")
    shutil.copytree("photos/train/forest", "photos/train/beach/2023")  # refused today
    assert project.evaluate("--run", "finished") == expected
    shutil.copy("photos/train/beach/00.jpg", "photos/test/beach/04.jpg")
    project.fails("evaluate", "--run", "finished")


def test_a_run_too_large_for_groups_notices_new_images(finished):
    project = finished("tiny-frozen")
    run = project.run
    split = stored_split(run)
    ungrouped = {name: replace(rows, near_groups=None) for name, rows in split.parts.items()}
    save_split(run.split_path, split.with_parts(ungrouped))
    project.evaluate()
    draw_picture(Path("photos/test/beach/new.jpg"), (1, 2, 3), 0)
    assert "The dataset has changed" in project.fails("evaluate")
