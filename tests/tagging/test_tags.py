"""Tags, "unknown" and a person's labels through the commands, on a tiny random SigLIP."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import draw_picture

from pipeline import Predictor
from pipeline.datasets.readers.manifest import record_path
from pipeline.images.transforms import read_resized
from pipeline.store.artefacts import save_json
from pipeline.tagging.review.labels import Record
from pipeline.tagging.review.start import Sources, open_review
from pipeline.tagging.zero_shot import DualEncoder

pytest_plugins = ["tiny_siglip"]

FLOAT32 = "--set", "precision=float32"


def write_table(header, cells_by_folder):
    """A row for each training image of those folders."""
    rows = [
        f"{file},{cells}"
        for folder, cells in cells_by_folder.items()
        for file in sorted(Path("photos/train", folder).glob("*.jpg"))
    ]
    Path("labels.csv").write_text("\n".join([header, *rows]))


def test_tags_and_unknown_rows_reach_every_output(project, tiny_siglip):
    cells = {"beach": "beach,1,0", "forest": "forest,1,1", "church/indoor": "unknown,0,0"}
    write_table("path,label,day=daylight,green", cells)
    assert (
        "also learnt from the test" in project.ok("run", "--dataset", "labels.csv", *FLOAT32).stdout
    )
    summary = project.evaluate()
    assert summary["tags"]["map"] > 90 and summary["unknown"]["n_of_no_class"] == 3
    assert 'id="tags"' in project.run.report_path.read_text()

    done = project.ok("predict", "photos/test", "--xmp", "--sort-into", "sorted")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert {row["source"] for row in rows} == {"model"}
    for row in rows:
        tags = [tag for tag in ("day", "green") if float(row[f"score:{tag}"]) >= 0.5]
        assert row["tags"] == "|".join(tags)
        assert all(f">{tag}<" in Path(f"{row['path']}.xmp").read_text() for tag in tags)
    n_green = sum("green" in row["tags"] for row in rows)
    assert len(list(Path("sorted/green").iterdir())) == n_green > 0
    assert f"green {n_green}" in done.stderr.splitlines()[-1]

    project.ok("export", "model.safetensors")
    model = Predictor.load("model.safetensors")
    assert model.classifier.info["n_labels"] == 48
    assert project.predict("photos/test", "--model", "model.safetensors") == rows
    again = project.evaluate("--model", "model.safetensors", "--dataset", "labels.csv")
    assert again["n_test"] == again["n_test_also_in_train"] == 48
    assert again["unknown"]["n_of_no_class"] == 16 and list(again["tags"]["each"]) == [
        "day=daylight",
        "green",
    ]

    project.ok("export", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    pixels = np.stack([read_resized(row["path"], model.views) for row in rows])
    scores = [[float(row[f"score:{tag}"]) for tag in model.tags] for row in rows]
    np.testing.assert_allclose(
        session.run(["tag_scores"], {"pixels": pixels})[0], scores, atol=2e-3
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["tags"]) == ["day", "green"]
    project.ok("export", "closed.safetensors", "--closed-set")
    assert model.classifier.rejects_unfamiliar
    assert not Predictor.load("closed.safetensors").classifier.rejects_unfamiliar
    for options in ((), ("--precision", 0.8)):
        ours, theirs = (
            project.predict("photos/test", "--model", f"model.{suffix}", *options)
            for suffix in ("safetensors", "onnx")
        )
        assert list(ours[0]) == list(theirs[0])
        for column in ("tags",) if options else ("label", "tags", "familiar", "source"):
            assert [row[column] for row in ours] == [row[column] for row in theirs]


def test_a_zero_shot_model_is_exported_and_converted(project, tiny_siglip):
    names = "--labels", "beach,forest", "--tags", "night"
    assert "run" in project.fails("export", "model.onnx")
    project.ok("export", "model.safetensors", *names, "--float32")
    project.ok("export", "model.onnx", "--model", "model.safetensors")
    expected = project.predict("photos/test", *names, "--float32")
    assert project.predict("photos/test", "--model", "model.safetensors") == expected
    rows = project.predict("photos/test", "--model", "model.onnx")
    for row, same in zip(rows, expected, strict=True):
        for column in ("confidence", "confidence_1", "score:night"):
            assert float(row.pop(column)) == pytest.approx(float(same.pop(column)), abs=1e-3)
        assert row == same


def test_a_correction_sticks_and_stays_out_of_the_export(project, tiny_siglip):
    write_table("path,label,green", {"beach": "beach,0", "forest": "forest,1"})
    with Path("labels.csv").open("a") as table:
        table.write("\nphotos/test/forest/16.jpg,beach,0\nphotos/test/forest/17.jpg,unknown,")
    project.ok("run", "--dataset", "labels.csv", *FLOAT32)
    moved = shutil.copy("photos/test/forest/16.jpg", "moved.jpg")
    files = moved, "photos/test/forest/17.jpg", "photos/test/forest/18.jpg"
    assert [(row["label"], row["tags"], row["source"]) for row in project.predict(*files)] == [
        ("beach", "", "person"),
        ("unknown", "green", "person"),
        ("forest", "green", "model"),
    ]
    project.ok("export", "model.safetensors")
    (row,) = project.predict(moved, "--model", "model.safetensors")
    assert (row["label"], row["source"]) == ("forest", "model")


def write_record(**fields):
    stored = {"record": Record(**fields).model_dump(), "table": "", "table_before": ""}
    save_json(record_path(Path("labels.csv")), "review", stored)


@pytest.mark.parametrize("labelled", [("beach", "forest"), ("beach",)])
def test_run_and_review_fit_the_same_model(project, tiny_siglip, labelled):
    write_table("path,label", {name: name for name in labelled} | {"church/indoor": "unknown"})
    nones = map(str, Path("photos/train/church/indoor").glob("*.jpg"))
    classes = "beach", "forest", "kitchen"
    write_record(classes=classes, tags=("night",), asked=dict.fromkeys(nones, 1))
    done = project.ok("run", "--dataset", "labels.csv", *FLOAT32)
    assert "has no label yet for" in done.stderr
    siglip = DualEncoder(float32=True)
    with open_review([Path("photos/test")], Path("labels.csv"), Sources(), siglip) as review:
        review.library.load([], lambda: None)
        review.refit()
    ours = siglip.predictor(review.now.model.classifier, review.now.model.classes).predict(
        review.library.files, 2
    )
    theirs = Predictor.from_run().predict(review.library.files, 2)
    assert (Predictor.from_run().classes, Predictor.from_run().tags) == (classes, ("night",))
    assert [each.label for each in ours] == [each.label for each in theirs]
    assert [each.confidence for each in ours] == pytest.approx(
        [each.confidence for each in theirs], abs=0.02
    )


def test_a_none_says_nothing_about_a_class_that_came_after_it(project, tiny_siglip):
    write_table("path,label,green", {"beach": "beach,0", "forest": "forest,1"})
    old, new = "photos/test/forest/16.jpg", "photos/test/forest/17.jpg"
    with Path("labels.csv").open("a") as table:
        table.write(f"\n{old},unknown\n{new},unknown")
    write_record(classes=("beach", "forest"), asked={old: 1, new: 2})
    project.ok("run", "--dataset", "labels.csv", *FLOAT32)
    assert [(row["label"], row["source"]) for row in project.predict(old, new)] == [
        ("forest", "model"),
        ("unknown", "person"),
    ]


def test_tags_alone_and_a_single_class(project, tiny_siglip):
    project.ok("predict", "photos/test/beach", "--tags", "night", "--out", "a.jsonl", "--float32")
    rows = [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]
    assert len(rows) == 6 and all(
        row["label"] is None and 0 <= row["score:night"] <= 1 for row in rows
    )
    assert "pipeline run" in project.fails("predict", "photos", "--tags", "a,b", "--precision", 0.9)
    for header, cells in (("path,green", "1"), ("path,label", "forest")):
        write_table(header, {"forest": cells})
        project.ok("run", "--dataset", "labels.csv", *FLOAT32)
        assert "top1" not in project.evaluate()["heads"]["anchored"]
        assert "Next: pipeline evaluate" in project.ok("status").stdout
        assert len(project.predict("photos/test", "--precision", 0.9)) == 18


def test_precision_works_from_one_label_a_class(project, tiny_siglip):
    rows = "photos/train/beach/00.jpg,beach\nphotos/train/forest/00.jpg,forest\n"
    Path("labels.csv").write_text(f"path,label\n{rows}")
    project.ok("run", "--dataset", "labels.csv", *FLOAT32)
    done = project.ok("predict", "photos/test", "--precision", 0.9)
    assert "This is an estimate" in done.stderr
    for row in csv.DictReader(io.StringIO(done.stdout)):
        assert row["label"] == "unknown" or float(row["confidence"]) >= 0.9


def test_audit_finds_a_wrong_tag_and_the_copies_of_an_unlabelled_folder(
    project, tiny_siglip, monkeypatch
):
    monkeypatch.setattr("pipeline.tagging.audit.TAG_DOUBT", 0.6)  # the tiny net is never sure
    write_table("path,green", {"beach": "0", "forest": "1"})
    with Path("labels.csv").open("a") as table:
        table.write("\nphotos/test/forest/16.jpg,0")
    lines = project.ok("audit", "--dataset", "labels.csv").stdout.splitlines()
    assert lines[1].startswith("photos/test/forest/16.jpg,wrong-tag,not green,green,")
    write_table("path,label", {"beach": "unknown", "forest": "green"})  # as a single class
    with Path("labels.csv").open("a") as table:
        table.write("\nphotos/test/forest/16.jpg,unknown")
    lines = project.ok("audit", "--dataset", "labels.csv").stdout.splitlines()
    assert lines[1].startswith("photos/test/forest/16.jpg,wrong-tag,not green,green,")
    shutil.copy(draw_picture(Path("loose/a.jpg"), (9, 99, 199), 0), "loose/b.jpg")
    draw_picture(Path("loose/c.jpg"), (199, 99, 9), 1)
    assert project.ok("audit", "--dataset", "loose").stdout.splitlines()[1:] == [
        "loose/b.jpg,near-duplicate,,loose/a.jpg,0"
    ]


def test_columns_are_made_without_torch():
    code = "import sys, pipeline.tagging.output; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
