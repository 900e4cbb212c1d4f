import csv
import html
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import TINTS, draw_picture

from pipeline.datasets.split import NO_SAMPLES, Samples
from pipeline.experiments.evaluation.report import (
    Confusion,
    Fusion,
    HeadScores,
    Images,
    precision_by_coverage,
    reliability,
    render,
)
from pipeline.heads.label_errors import Findings, LabelCheck
from pipeline.heads.metrics import measure

FROZEN = ("--recipe", "tiny-frozen.toml")
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def page_of(project):
    return project.run.report_path.read_text(encoding="utf-8")


def section(page, name):
    return re.search(f'<section id="{name}">(.*?)</section>', page, re.S)[1]


def list_photos(**renamed):
    """As list.csv, with absolute paths."""
    with Path("list.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for path in sorted(Path("photos").rglob("*.jpg")):
            label = renamed.get(path.parent.name, path.parent.name)
            writer.writerow([path.absolute(), label, path.parts[1]])


def synthetic(classes, each, families):
    """Three noisy stages and their product. Classes of one family resemble each other."""
    rng = np.random.default_rng(0)
    names = tuple(f"place_{label % families}/kind_{label}" for label in range(classes))
    labels = np.repeat(np.arange(classes), each)
    paths = [f"{names[label]}/{row}.jpg" for row, label in enumerate(labels)]
    signal = 3.0 * (labels[:, None] % families == np.arange(classes) % families)
    signal[np.arange(len(labels)), labels] += rng.uniform(0.3, 2.5, classes)[labels]
    scores = {f"s{n}": signal + rng.normal(0, 1.4, signal.shape) for n in (1, 2, 3)}
    scores["model-s"] = sum(scores.values())
    logs = {name: s - np.log(np.exp(s).sum(1, keepdims=True)) for name, s in scores.items()}
    *parts, fused = (HeadScores(name, names, labels, np.exp(logs[name])) for name in logs)
    facts = {"paper_top1": 64.06, "calibrated": False, "held_out": {}, "trained": "with its net"}
    summary = {
        "run": "synthetic",
        "dataset": "synthetic",
        "default_head": "model-s",
        "heads": {name: measure(logs[name], labels) | facts for name in logs},
        **dict.fromkeys(("n_train", "n_test", "n_test_also_in_train"), len(labels)),
        "n_classes": classes,
        "near_duplicates_checked": True,
        "not_fitted": [],
        "warnings": [],
        "default_head_reason": "the recipe names it",
        "departures": [],
    }
    noise = Image.fromarray(rng.integers(0, 256, (240, 320, 3), "u1"))
    rows = Samples(paths, labels, np.arange(len(labels)).astype("S32"))
    parts_of = {"train": NO_SAMPLES, "val": NO_SAMPLES, "test": rows}
    images = Images(
        SimpleNamespace(all_rows=rows, parts=parts_of, test=rows, classes=names, unreadable={})
    )
    images.thumbnail = lambda _, side: noise.crop((0, 0, side, side * 3 // 4))
    every = list(range(len(labels)))
    pairs = [[row - 1, row] for row in every]
    return {
        "summary": summary,
        "answers": fused,
        "histories": {},
        "images": images,
        "fusion": Fusion(fused, parts),
        "activation": lambda image, _: image,
        "check": LabelCheck(np.ones(len(labels)), labels),
        "findings": Findings(pairs, every, pairs),
        "provenance": {"Recipe": "gms2f"},
        "recipe": {},
        **dict.fromkeys(("audit_method", "warnings", "key"), ""),
    }


def test_run_ends_with_a_report_that_can_be_shared(finished, tmp_path):
    project = finished("tiny-fosnet")
    page, summary = page_of(project), project.evaluate()
    for name, head in summary["heads"].items():
        assert re.search(rf">{name}</td>\s*<td[^>]*>{head['top1']:.2f}<", page)
    assert "Scene coherence loss" in section(page, "training")
    assert "66 of the 66 labels" in page and "frozen features of object." in page
    assert "the best of its parts" in section(page, "fusion")
    assert "pipeline run --dataset photos --recipe tiny-fosnet.toml" in page
    assert str(tmp_path.parent) not in page
    assert not re.search(r'(src|href)="(?!data:|#)|url\(|@import', page)


def test_end_to_end_training_has_curves_of_its_own(project):
    sets = ["end_to_end=true", "default_head=ccg", "validation=0", "joint_solver.batch_size=4"]
    sets += [f"{solver}.max_iter=2" for solver in ("solver", "fusion.solver", "joint_solver")]
    options = [word for assignment in sets for word in ("--set", assignment)]
    project.ok("finetune", "--dataset", "photos", "--recipe", "tiny-fosnet.toml", *options)
    project.ok("extract-features")
    project.ok("report")
    assert "End to end, with ccg" in section(page_of(project), "training")
    assert "Not fitted yet: object, sum" in section(page_of(project), "heads")


def test_out_replaces_only_a_report(finished):
    project = finished("tiny-frozen")
    for _ in range(2):
        assert project.ok("report", "--out", "new/r.html").stdout == "new/r.html\n"
    Path("mine.html").write_text("<p>mine")
    assert "not a report" in project.fails("report", "--out", "mine.html")
    assert "not a report" in project.fails("report", "--out", "new")
    assert Path("mine.html").read_text() == "<p>mine"


def test_faults_in_the_data_are_shown_as_text_even_when_the_images_are_gone(project, tmp_path):
    name = '<b>"sand" & co'
    original = draw_picture(Path("photos/train/forest/twin.jpg"), TINTS["forest"], 5)
    shutil.copy(original, "photos/test/beach/<i>twin.jpg")
    Path("photos/train/beach/broken.jpg").write_text("no picture")
    list_photos(beach=name)
    result = project.ok("run", "--dataset", "list.csv", *FROZEN)
    assert result.stderr.splitlines()[-1] == f"Report: {project.run.report_path}"
    page = page_of(project)
    assert name not in page and "<i>twin" not in page and str(tmp_path) not in page
    mistakes, data = (html.unescape(section(page, part)) for part in ("mistakes", "data"))
    assert name in mistakes and "<i>twin.jpg" in mistakes and "activation map" in mistakes
    assert "1 set(s) of identical files or near-duplicates carry more than one label" in data
    assert "broken.jpg" in data and "<i>twin.jpg (test)" in data

    shutil.rmtree("photos")
    project.ok("report")
    page = page_of(project)
    assert "changed or gone" in page and "image not available" in page and "<img" not in page


def test_wrong_labels_and_copies_of_every_part_have_thumbnails(project, monkeypatch):
    draw_picture(Path("photos/train/beach/wrong.jpg"), TINTS["forest"], 1)
    draw_picture(Path("photos/test/forest/astray.jpg"), TINTS["beach"], 2)
    shutil.copy("photos/train/beach/00.jpg", "photos/test/beach/same.jpg")
    with Image.open("photos/train/beach/01.jpg") as picture:
        picture.save("photos/test/beach/resaved.png")
    project.ok("run", "--dataset", "photos", *FROZEN)
    labels, _, copies, _ = section(page_of(project), "data").split("<h3>")[1:]
    assert "train/beach/wrong.jpg (train)" in labels and "test/forest/astray.jpg (test)" in labels
    assert labels.count("<img") == labels.count("<figure") and copies.count("<img") == 4

    warnings = project.evaluate()["warnings"]
    assert sum("flatters" in warning for warning in warnings) == 2
    top = html.unescape(page_of(project).partition("<main>")[0])
    assert all(warning in top and warning in project.ok("evaluate").stdout for warning in warnings)

    stored = {path: path.read_bytes() for path in project.run.folder.rglob("*.safetensors")}
    monkeypatch.setattr("pipeline.experiments.steps.report.MAX_AUDITED", 30)
    project.ok("report")
    labels = section(page_of(project), "data").split("<h3>")[1]
    assert "over 30 images" in labels and "astray.jpg" in labels and "wrong.jpg" not in labels
    assert stored and all(path.read_bytes() == content for path, content in stored.items())


def test_a_fine_tuned_net_does_not_judge_its_training_labels(finished):
    data = section(page_of(finished("tiny-stages")), "data")
    assert "of 30 held-out images" in data and "memorised" in data and "(train)" not in data


def test_a_split_without_a_search_does_not_claim_to_have_no_near_duplicates():
    content = synthetic(3, 2, 1)
    content["summary"]["near_duplicates_checked"] = False
    data = section(render(**content).decode(), "data")
    assert "were not looked for" in data and "near-duplicates" not in data


def test_a_run_without_test_images_says_so(project):
    shutil.rmtree("photos/test")
    list_photos()
    project.ok("run", "--dataset", "list.csv", *FROZEN)
    assert "has no test images" in page_of(project) and "nets are frozen" in page_of(project)
    assert "no test images" in project.fails("compare", "vit", "both")


def test_a_default_head_is_called_chosen_only_if_images_were_held_out(finished):
    project = finished("tiny-frozen")
    assert "chosen by its log loss" in section(page_of(project), "heads")
    recipe = Path("tiny-frozen.toml")
    recipe.write_text(recipe.read_text().replace("folds = 3", "").replace("[1, 10]", "1"))
    printed = project.ok("run", "--dataset", "photos", *FROZEN).stdout
    written = project.run.report_path.stat().st_mtime_ns
    project.ok("run", "--dataset", "photos", *FROZEN)
    assert project.run.report_path.stat().st_mtime_ns == written  # it had nothing new to show
    for text in (printed, section(page_of(project), "heads")):
        assert "the first listed" in text and "chosen" not in text


def test_no_mistakes_and_no_calibration_are_said():
    perfect = HeadScores("model-s", ("a", "b", "c"), np.arange(3), np.eye(3))
    page = render(**synthetic(3, 2, 1) | {"answers": perfect}).decode()
    assert "made no mistakes" in page and "is uncalibrated" in section(page, "confidence")


def test_confusions_and_curves_count_right():
    scores = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.4, 0.6]])
    answers = HeadScores("h", ("a", "b"), np.array([0, 1, 1, 1]), scores)
    confusion = Confusion(answers)
    assert confusion.counts.tolist() == [[1, 0], [1, 2]] and confusion.pairs() == [(1, 0)]
    assert [(row["name"], row["precision"]) for row in confusion.class_rows()] == [
        ("b", 100),
        ("a", 50),
    ]
    curve, dots = precision_by_coverage(answers).series[0], reliability(answers).series[1]
    np.testing.assert_allclose(curve.points, [(50, 50), (75, 200 / 3), (100, 75)])
    np.testing.assert_allclose(dots.points, [(60, 100), (70, 100), (90, 50)])


def test_sun397s_size_stays_small_with_look_alikes_side_by_side():
    content = synthetic(397, 50, families=40)
    assert len(render(**content)) < 5e6
    families = np.array(Confusion(content["answers"]).order) % 40
    assert np.count_nonzero(np.diff(families)) < 50


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_narrow_browser_the_page_fits_and_the_classes_sort(tmp_path):
    probe = """<script>onload = () => {
      const page = frames[0].document, table = page.querySelector(".sortable");
      table.querySelectorAll("button")[2].click();
      const recalls = [...table.tBodies[0].rows].map((row) => row.cells[2].textContent);
      document.title = `${page.documentElement.scrollWidth} ${recalls.join(" ")}`;
    }</script>"""
    report = html.escape(render(**synthetic(30, 10, 5)).decode())
    (tmp_path / "p.html").write_text(f'<iframe width="360" srcdoc="{report}"></iframe>{probe}')
    command = ["chromium", *CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", (tmp_path / "p.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    width, *recalls = map(float, re.search("<title>(.*?)</title>", dom)[1].split())
    assert width <= 360
    assert len(recalls) == 30 and recalls == sorted(recalls, reverse=True) != sorted(recalls)
