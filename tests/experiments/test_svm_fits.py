"""An SVM's kept fits, its accuracy in `status`, and its vectors for LIBLINEAR."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from liblinear import liblinearutil

from pipeline.store.artefacts import read_tensors


def test_new_options_keep_the_fit_before(finished):
    project = finished("tiny-stages")
    first, before = project.run.head_path("model-f").read_bytes(), project.evaluate()
    assert "Fitting" not in project.ok("svm", "--bias", 1).stderr and not project.run.kept_heads()
    assert "kept as model-f@cost=1." in project.ok("svm", "--cost", 0.01, "--bias", -1).stderr
    after = project.evaluate()
    assert after["heads"]["model-f"]["cost"] == 0.01
    assert after["kept_heads"] == {"model-f@cost=1": before["heads"]["model-f"]}
    assert "model-f@cost=1 " in project.ok("evaluate").stdout
    assert len(project.predict("photos/test", "--head", "model-f@cost=1")) == 18

    assert "Fitting" not in project.ok("svm").stderr
    assert project.run.head_path("model-f").read_bytes() == first
    assert list(project.evaluate()["kept_heads"]) == ["model-f@cost=0.01,bias=-1"]
    assert "no head model-f@cost=7" in project.fails("compare", "s1", "*:model-f@cost=7")


def test_status_gives_the_accuracy_of_todays_test_images(finished):
    project = finished("tiny-frozen")

    def shown():
        return [
            line.strip() for line in project.ok("status").stdout.splitlines() if "top-1" in line
        ]

    def evaluated():
        summary = project.evaluate()
        head = summary["default_head"]
        return [f"top-1 of {head}: {summary['heads'][head]['top1']:.2f}"]

    assert (before := shown()) == evaluated()
    Path("photos/test/beach/16.jpg").rename("photos/test/forest/x.jpg")
    project.ok("finetune", "--dataset", "photos", "--recipe", "tiny-frozen.toml")
    assert shown() == []
    project.ok("extract-features")
    project.ok("svm")
    assert before != shown() == evaluated()


@pytest.mark.parametrize("balanced", [False, True])
def test_stock_liblinear_finds_the_same_svm_in_the_exported_files(finished, balanced):
    project = finished("tiny-frozen" if balanced else "tiny-stages")
    head = "both" if balanced else "model-f"
    if balanced:
        for file in sorted(Path("photos/train/beach").iterdir())[:10]:
            file.unlink()
        words = ("--dataset", "photos", "--recipe", "tiny-frozen.toml")
        project.ok("finetune", *words, "--set", "heads.both.balanced=true")
        project.ok("extract-features")
        project.ok("svm", "--cost", 2)
    result = project.ok(
        "export", "out", "--format", "libsvm", *(["--head", head] if balanced else [])
    )
    options = shlex.split(result.stderr.rpartition("with: train")[2])[:-2]
    assert options[4:6] == ["-B", "1"] and ("-w0" in options) == balanced
    assert Path("out/classes.txt").read_text() == "beach\nchurch/indoor\nforest\n"

    labels, rows = liblinearutil.svm_read_problem("out/train.libsvm")
    model = liblinearutil.train(labels, rows, [*options, "-q"])
    ours = read_tensors(project.run.head_path(head), "head")[0]
    for index, label in enumerate(model.get_labels()):
        weight, bias = model.get_decfun(index)
        np.testing.assert_allclose(
            weight, ours["head.margins.weight"][label][: len(weight)], atol=0.02
        )
        assert bias == pytest.approx(ours["head.margins.bias"][label].item(), abs=0.02)
    top1 = liblinearutil.predict(*liblinearutil.svm_read_problem("out/test.libsvm"), model, "-q")[
        1
    ][0]
    assert top1 == pytest.approx(project.evaluate()["heads"][head]["top1"])


def test_an_export_replaces_only_its_own_files(finished):
    project = finished("tiny-stages")
    words = ("export", "out", "--format", "libsvm")
    for _ in range(2):
        project.ok(*words)
    Path("out/classes.txt").write_text("mine")
    assert "classes.txt was edited" in project.fails(*words)
    assert Path("out/classes.txt").read_text() == "mine"
    assert "needs a folder" in project.fails("export", "tiny-stages.toml", *words[2:])
    assert "one of model-f" in project.fails(*words, "--head", "s1")
