import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINTS, draw_picture

from pipeline.config.loading import load_recipe
from pipeline.datasets.split import Samples
from pipeline.encoding.extraction import Encoder
from pipeline.heads import discriminant
from pipeline.heads import label_errors as audit
from pipeline.heads.label_errors import audit_head, check_out_of_fold, check_scores, find_problems
from pipeline.heads.table import FeatureTable
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore

pytest_plugins = ["tiny_siglip"]
AUDIT = ("audit", "--dataset", "photos", "--recipe", "tiny-frozen.toml")


def read(text):
    return [tuple(row.values()) for row in csv.DictReader(io.StringIO(text))]


def clusters(sizes, width=32, noise=0.3):
    """Features around a centre for each class, and the true labels."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centres = rng.normal(size=(len(sizes), width))
    return centres[labels] + rng.normal(0, noise, (len(labels), width)), labels


def checked(x, labels, groups=None):
    recipe, store = load_recipe("frozen-siglip"), FeatureStore()
    hashes = np.arange(len(x)).astype("S32")
    store.add_for_now(hashes, {"feature": x[:, None]})
    rows = Samples([""] * len(x), labels, hashes, None if groups is None else hashes[groups])
    classes = [str(label) for label in range(labels.max() + 1)]
    table, head = FeatureTable({"siglip": store}, rows), audit_head(recipe, use_names=False)
    check = check_out_of_fold(head, table, rows, classes, recipe)
    return check, find_problems(rows, check)


def test_every_part_is_checked_and_the_worst_comes_first(project):
    draw_picture(Path("photos/train/beach/wrong.jpg"), TINTS["forest"], 1)
    draw_picture(Path("photos/test/forest/astray.jpg"), TINTS["beach"], 2)
    draw_picture(Path("photos/train/alone/only.jpg"), TINTS["forest"], 3)
    shutil.copy("photos/train/forest/03.jpg", "photos/test/beach/copy.jpg")
    with Image.open("photos/train/beach/01.jpg") as picture:
        picture.save("photos/test/beach/small.jpg", quality=50)
    result = project.ok(*AUDIT)
    assert result.stdout.startswith("path,problem,label,suggestion,score\n")
    rows = read(result.stdout)
    assert rows[:2] == [
        ("photos/test/beach/copy.jpg", "conflict", "beach", "forest", "1"),
        ("photos/train/forest/03.jpg", "conflict", "forest", "forest", "1"),
    ]
    assert {row[:4] for row in rows[2:-1]} == {
        ("photos/train/beach/wrong.jpg", "wrong-label", "beach", "forest"),
        ("photos/test/forest/astray.jpg", "wrong-label", "forest", "beach"),
    }
    kept = "photos/train/beach/01.jpg"
    assert rows[-1] == ("photos/test/beach/small.jpg", "near-duplicate", "beach", kept, "0")
    scores = [float(row[-1]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    counts = "70 of 71 labels. Found: 2 conflict, 2 wrong-label, 1 near-duplicate"
    assert counts in result.stderr and "Labels of alone were not checked" in result.stderr
    assert not Path("workspace").exists()


def test_out_is_read_from_its_own_folder_and_replaces_only_its_own_work(project):
    shutil.copy("photos/train/beach/00.jpg", "photos/train/beach/=1+1.jpg")
    Path("photos/train/beach").rename("photos/train/=beach")
    Path("photos/test/beach").rename("photos/test/=beach")
    out = Path("lists/audit.csv")
    for _ in range(2):
        assert project.ok(*AUDIT, "--out", out).stdout == ""
    ((path, _, label, kept, _),) = read(out.read_text())
    assert label == "'=beach" and path != kept
    assert (out.parent / path).read_bytes() == (out.parent / kept).read_bytes()

    out.write_text(edited := out.read_text() + "my note\n")
    assert "edited since" in project.fails(*AUDIT, "--out", out) and out.read_text() == edited
    assert ".csv" in project.fails(*AUDIT, "--out", "audit.txt")


def test_what_cannot_be_audited_is_refused_before_any_work(project):
    assert "frozen recipe" in project.fails(*AUDIT[:3], "--recipe", "tiny-stages.toml")
    assert "over 500,000 images" in project.fails("audit", "--dataset", "places365")


def test_the_default_recipe_shares_features_and_leaves_the_run_alone(
    project, tiny_siglip, monkeypatch
):
    project.ok("run", "--dataset", "photos")
    draw_picture(Path("new/wrong.jpg"), TINTS["forest"], 1)
    project.ok("predict", "new", "--labels", "beach,forest")
    shutil.copytree("photos", "more")
    shutil.copy("new/wrong.jpg", "more/train/beach")
    before = {path: path.read_bytes() for path in Path("workspace").rglob("*") if path.is_file()}
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "engine", property(lambda _: pytest.fail("a net ran again")))
        rows = read(project.ok("audit", "--dataset", "more").stdout)
    assert rows[0][:4] == ("more/train/beach/wrong.jpg", "wrong-label", "beach", "forest")
    assert len(rows) <= 3  # the tiny text tower makes every class name misleading
    assert before == {p: p.read_bytes() for p in Path("workspace").rglob("*") if p.is_file()}

    def offline(_):
        raise UserError("no network")

    monkeypatch.setattr("pipeline.heads.anchored.TextEncoder", offline)
    project.ok("report")
    assert "66 of the 66 labels" in project.run.report_path.read_text(encoding="utf-8")


def test_copies_do_not_support_each_others_wrong_label():
    x, labels = clusters([12, 12, 12], width=200, noise=1.5)
    x[:6], groups = x[12], np.arange(36)
    x[12], groups[:6] = x[13], 0
    assert set(checked(x, labels, groups)[1].wrong_labels) == set(range(6))
    assert not checked(x, labels)[1].wrong_labels


def test_classes_of_one_picture_are_neither_listed_nor_suggested():
    x, labels = clusters([1, 10, 1, 10, 2])
    x[0], x[11], x[1] = x[2], x[3], x[12]
    check, findings = checked(x, labels)
    assert findings.wrong_labels == [1] and check.suggestions[1] == 3 and check.n_checked == 22
    assert checked(*clusters([1, 1, 5]))[0].n_checked == 0


def test_features_that_tell_nothing_list_next_to_nothing():
    assert len(checked(*clusters([50] * 4, noise=1000))[1].wrong_labels) <= 2


def test_a_large_set_is_fitted_on_a_sample_and_checked_whole(monkeypatch):
    monkeypatch.setattr(audit, "FIT_ROWS", 90)
    monkeypatch.setattr(audit, "CHUNK_ROWS", 64)
    sizes, fit = [], discriminant.discriminant
    monkeypatch.setattr(
        discriminant, "discriminant", lambda x, *rest: sizes.append(len(x)) or fit(x, *rest)
    )
    x, labels = clusters([200, 200, 5])
    labels[[7, 150]], labels[399] = 1, 0
    check, findings = checked(x, labels)
    assert sorted(findings.wrong_labels) == [7, 150, 399] and check.n_checked == 405
    assert sizes == [30 + 30 + 4] * 5


def test_the_score_is_a_probability_when_labels_are_flipped_at_the_assumed_rate():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (4000, 10))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    is_wrong = rng.random(4000) < audit.ERROR_RATE
    labels = (truth + is_wrong * rng.integers(1, 10, 4000)) % 10
    check = check_scores(torch.from_numpy(logits / 7).float(), labels)
    scores = np.array([check.probability(row) for row in range(4000)])
    for band in (scores < 0.1, (scores >= 0.1) & (scores < 0.5), scores >= 0.5):
        assert scores[band].mean() == pytest.approx(is_wrong[band].mean(), abs=0.06)
