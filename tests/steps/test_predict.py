"""Bulk prediction, and what its confidence means."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINTS, draw_picture

from pipeline import Predictor
from pipeline.data.datasets import places
from pipeline.heads.calibration import fit_temperature
from pipeline.heads.classifier import Classifier
from pipeline.inference import zero_shot
from pipeline.methods.gms2f import ProductRule
from pipeline.methods.nets import build_net
from pipeline.models.base import ModelConfig
from pipeline.photos.journal import Journal
from pipeline.photos.output import claim
from pipeline.runtime.errors import UserError
from pipeline.steps import predict as stage

TAG = ("predict", "photos/test", "--out", "tags.csv")


@pytest.fixture
def project(finished):
    return finished("tiny-frozen")


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_file_gets_exactly_one_row(project):
    Path("photos/test/broken.jpg").write_text("<html>")
    Path("list.txt").write_text(
        "photos\\test\\beach\\16.jpg\r\n\r\nphotos/train/forest/00.jpg\r\ngone.jpg"
    )
    rows = project.predict("photos/test", "photos/test/../test/beach", "list.txt", "--top-k", 9)
    assert len(rows) == 18 + 3
    assert {row["path"] for row in rows if row["error"]} == {"photos/test/broken.jpg", "gone.jpg"}
    assert all(bool(row["label"]) != bool(row["error"]) for row in rows)
    answered = [row for row in rows if row["label"]]
    assert sum(f"/{row['label']}/" in row["path"] for row in answered) >= 17
    assert all(
        sum(float(r[f"confidence_{k}"]) for k in (1, 2, 3)) == pytest.approx(1, abs=1e-4)
        for r in answered
    )
    assert "no file or folder" in project.fails("predict", "nowhere")


def test_a_later_job_adds_only_new_and_changed_files(project):
    Path("photos/test/late.jpg").write_bytes(b"")
    project.ok(*TAG)
    first = Path("tags.csv").read_bytes()
    assert "1 failed, 18 done before" in project.ok(*TAG).stderr
    assert Path("tags.csv").read_bytes() == first
    for name in ("beach/16.jpg", "new.jpg", "late.jpg"):
        draw_picture(Path("photos/test", name), TINTS["forest"], 77)
    assert "3 labelled, 17 done before" in project.ok(*TAG).stderr
    labels = {row["path"]: row["label"] for row in rows_of("tags.csv")}
    assert len(rows_of("tags.csv")) == 20 and labels["photos/test/beach/16.jpg"] == "forest"


def test_files_that_are_away_keep_their_rows(project):
    Path("list.txt").write_text("photos/test/beach/16.jpg")
    project.ok("predict", "list.txt", "--out", "tags.csv")
    Path("photos").rename("unmounted")
    project.ok("predict", "list.txt", "--out", "tags.csv")
    assert [row["label"] for row in rows_of("tags.csv")] == ["beach"]


def test_a_killed_job_goes_on_where_it_stopped(project, monkeypatch):
    project.ok("predict", "photos", "--out", "unbroken.csv")
    record, calls = Journal.record, []

    def dying(*arguments):
        if len(calls) == 1:
            raise KeyboardInterrupt
        calls.append(1)
        return record(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stage, "SECONDS_BETWEEN_WRITES", 0)
        patch.setattr(Journal, "record", dying)
        stage.predict(Predictor.from_run(), [Path("photos")], Path("tags.csv"))
    os.truncate("tags.csv", Path("tags.csv").stat().st_size - 9)  # in the middle of a row
    assert "done before" in project.ok("predict", "photos", "--out", "tags.csv").stderr
    assert Path("tags.csv").read_bytes() == Path("unbroken.csv").read_bytes()


def test_no_file_of_others_is_overwritten_and_no_answers_are_mixed(project):
    Path("mine.csv").write_text("path,label\na.jpg,cat\n")
    assert "not written by predict" in project.fails("predict", "photos", "--out", "mine.csv")
    assert Path("mine.csv").read_text() == "path,label\na.jpg,cat\n"
    project.ok(*TAG, "--head", "vit")
    written = Path("tags.csv").read_text()
    assert "another model" in project.fails(*TAG, "--head", "both")
    assert "other options" in project.fails(*TAG, "--head", "vit", "--top-k", 2)
    for edited in (written + "my note\n", written.replace(",beach,", ",shore,")):
        Path("tags.csv").write_text(edited)
        assert "edited" in project.fails(*TAG, "--head", "vit")
        assert Path("tags.csv").read_text() == edited
    Path("tags.csv").unlink()
    assert "18 labelled" in project.ok(*TAG, "--head", "both").stderr
    with claim(Path("other.csv"), "job", b""):
        assert "Another process" in project.fails("predict", "photos", "--out", "other.csv")


def test_names_stay_text(project):
    names = ["=1+1.jpg", "@cmd.jpg", 'a,"b"\r\n.jpg', os.fsdecode(b"caf\xe9.jpg")]
    for name in names:
        shutil.copy("photos/test/beach/16.jpg", name)
    for out in ("tags.csv", "tags.jsonl"):
        project.ok("predict", *names, "--out", out)
    assert [row["path"] for row in rows_of("tags.csv")] == [
        "'=1+1.jpg",
        "'@cmd.jpg",
        names[2],
        "caf\\udce9.jpg",
    ]
    assert [
        json.loads(line)["path"] for line in Path("tags.jsonl").read_text().splitlines()
    ] == names


def test_pictures_of_no_class_are_unknown(project):
    for index in range(5):
        draw_picture(Path(f"strangers/{index}.jpg"), (250, 10, 10), index)
    result = project.ok(
        "predict", "strangers", "photos/test", "--precision", 0.8, "--out", "tags.csv"
    )
    assert "which keeps" in result.stderr
    labels = [row["label"] for row in rows_of("tags.csv")]
    assert labels[:5] == ["unknown"] * 5 and labels[5:].count("unknown") <= 4
    assert "48 held-out pictures vouch" in project.fails("predict", "photos", "--precision", 0.999)


def simulated(rows, seed):
    """Scores three times too sharp, and labels drawn from the true probabilities."""
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(rows, 6, generator=generator)
    return 3 * logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def test_calibration_finds_the_temperature_and_promises_no_certainty():
    assert fit_temperature(*simulated(5000, 0))[0] == pytest.approx(3, rel=0.06)
    scores, labels = torch.eye(2).repeat(5, 1), torch.tensor([0, 1] * 5)
    assert 0.9 < (scores / fit_temperature(scores, labels)[0]).softmax(1).max() < 0.97


def test_the_threshold_delivers_its_precision_on_new_rows():
    delivered = []
    new_scores, new_labels = simulated(20_000, 99)
    for seed in range(10):
        classifier = Classifier(
            ProductRule(ProductRule.Settings(kind="product", inputs=["a.logits"]), [6], 6)
        )
        scores, labels = simulated(1500, seed)
        classifier.calibrate(scores, torch.ones_like(scores), labels)
        threshold = classifier.threshold_for(0.95)
        confidence, answers = classifier({"a.logits": new_scores[:, None]})[0].max(1)
        kept = confidence >= threshold.confidence
        assert kept.float().mean() == pytest.approx(threshold.coverage, abs=0.04)
        delivered.append((answers == new_labels)[kept].float().mean())
    assert sum(precision >= 0.95 for precision in delivered) >= 9 and np.mean(delivered) < 0.975


def test_labels_become_prompts():
    assert zero_shot.prompt("tennis_court/indoor") == "a photo of an indoor tennis court"
    assert (
        zero_shot.prompt("living-room")
        == zero_shot.prompt(" Living Room")
        == "a photo of a living room"
    )
    with pytest.raises(UserError, match="given twice"):
        zero_shot.zero_shot_predictor(["living_room", "Living room"])


def test_with_no_run_the_places_categories_are_used_and_not_called_calibrated(project, monkeypatch):
    config = {"image_size": 224, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    config = ModelConfig(
        kind="frozen",
        arch="a/b",
        classes=0,
        size=224,
        mean=(0.5,) * 3,
        std=(0.5,) * 3,
        siglip=config,
    )
    net = build_net(config)
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    monkeypatch.setattr(zero_shot, "find_weights", lambda _: Path("object.safetensors"))
    monkeypatch.setattr(zero_shot, "load_pretrained", lambda *_: net)
    monkeypatch.setattr(zero_shot, "text_vectors", lambda _, texts: torch.eye(24)[: len(texts)])
    monkeypatch.setattr(zero_shot, "logit_scale", lambda _: 9)
    monkeypatch.setattr(places, "places_categories", lambda: {"bar": "indoor", "sky": "outdoor"})
    Path("labels.txt").write_text("\ufeffsea\r\n\r\nwood\r\n")
    (row,) = project.predict("photos/test/beach/16.jpg", "--labels", "labels.txt")
    assert [row] == project.predict("photos/test/beach/16.jpg", "--labels", "sea, wood")
    assert row["label"] in ("sea", "wood") and row["calibrated"] == "false"
    assert "uncalibrated" in project.fails(
        "predict", "photos", "--labels", "a,b", "--precision", 0.9
    )
    shutil.rmtree("workspace")
    (row,) = project.predict("photos/test/beach/16.jpg")
    assert (row["label"], row["setting"]) in [("bar", "indoor"), ("sky", "outdoor")]
