"""Stored features, live nets, the reloaded file and ONNX give one answer."""

import re
import shutil
import socket
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import TINTS, draw_picture

from pipeline import Head, Predictor, UserError, export_onnx, load_features, zero_shot_predictor
from pipeline.config.schema import Views
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.results import Results
from pipeline.heads.classifier import load_classifier
from pipeline.images.transforms import read_resized
from pipeline.methods import fosnet
from pipeline.store import checksums
from pipeline.tagging.activation_maps import activation_map

pytest_plugins = ["tiny_siglip"]

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.S
)
HEADS = [("tiny-stages", head) for head in ("model-s", "model-f")]
HEADS += [("tiny-frozen", "both"), ("tiny-fosnet", "ccm-ccg-bn")]
FUSIONS = [kind.replace("linear", "object") for kind in fosnet.FUSIONS]


def scores(predictor, files):
    rows = predictor.predict(files, top_k=len(predictor.classes))
    return np.array([[dict(row.top)[name] for name in predictor.classes] for row in rows])


@pytest.mark.parametrize(("recipe", "head"), HEADS)
def test_every_path_gives_the_same_scores(finished, recipe, head):
    project = finished(recipe)
    split = stored_split(project.run)
    files = split.files(split.test)
    stored = np.exp(Results(project.run, split).log_probabilities(head))
    live = Predictor.from_run(head=head)
    project.ok("export", "model.safetensors", "--head", head)
    export_onnx(live, "model.onnx")
    pixels = np.stack([read_resized(file, live.views) for file in files])
    from_onnx, familiar = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})

    np.testing.assert_allclose(scores(live, files), stored, atol=1e-4)
    np.testing.assert_allclose(
        scores(Predictor.load("model.safetensors"), files[::-1])[::-1], stored, atol=1e-4
    )
    np.testing.assert_allclose(from_onnx, stored, atol=1e-4)
    assert familiar.tolist() == [row.familiar for row in live.predict(files)]


class SideBySide(Head):
    """Many heads in one graph, as each export of the nets takes seconds."""

    def __init__(self, classifiers):
        super().__init__([])
        self.classifiers = torch.nn.ModuleList(classifiers)

    def forward(self, features):
        return torch.cat([each.log_probabilities(features) for each in self.classifiers], dim=1)


def test_every_fusion_gives_the_same_scores_by_every_path(finished):
    run = finished("tiny-fosnet").run
    split = stored_split(run)
    files, results = split.files(split.test), Results(run, split)
    stored = [np.exp(results.log_probabilities(head)) for head in FUSIONS]
    for head, expected in zip(FUSIONS, stored, strict=True):
        Predictor.from_run(head=head).save("model.safetensors")
        np.testing.assert_allclose(
            scores(Predictor.load("model.safetensors"), files), expected, atol=1e-4
        )
    together = SideBySide([load_classifier(run.head_path(head)) for head in FUSIONS])
    export_onnx(Predictor.from_run().with_head(together), "model.onnx")
    pixels = np.stack([read_resized(file, run.recipe.views) for file in files])
    from_onnx = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})[0]
    np.testing.assert_allclose(len(FUSIONS) * from_onnx, np.hstack(stored), atol=1e-4)


def test_an_exported_model_needs_no_run_and_no_network(finished, monkeypatch):
    project = finished("tiny-frozen")
    expected = project.predict("photos/test")
    project.ok("export", "out/model.safetensors")
    assert str(project.folder).encode() not in Path("out/model.safetensors").read_bytes()
    shutil.rmtree("workspace")
    Path("object.safetensors").unlink()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("went online"))
    assert project.predict("photos/test", "--model", "out/model.safetensors") == expected


def test_slips_in_python_calls_are_named(finished):
    finished("tiny-frozen")
    predict = Predictor.from_run().predict
    slips = {
        "not int": lambda: predict([3]),
        "takes paths": lambda: predict([b"bytes"], store=True),
        "between 0 and 1": lambda: predict([], precision=90),
        "1 or more": lambda: predict([], top_k=0),
        "as a list": lambda: zero_shot_predictor("cat,dog"),
    }
    for cause, slip in slips.items():
        with pytest.raises(UserError, match=cause):
            slip()
    assert list(load_features(names="vit.feature").arrays) == ["vit.feature"]


def test_a_picture_may_come_in_any_form(finished):
    finished("tiny-frozen")
    predict, path = Predictor.from_run().predict, Path("photos/test/beach/16.jpg")
    Image.open(path).save(path := path.with_suffix(".png"))
    array, (expected,) = np.asarray(Image.open(path)), predict(path)
    assert expected.label == "beach"
    with path.open("rb") as file:
        for form in (str(path), path.read_bytes(), file, Image.open(path), array, array[None]):
            assert predict(form) == [expected]
    mixed = predict([b"<html>", array, np.array([path])[0]])
    assert [each.label for each in mixed] == [None, "beach", "beach"] and mixed[0].error


def test_python_and_the_command_choose_the_same_thresholds(finished):
    project = finished("tiny-frozen")
    files = [draw_picture(Path(f"red/{n}.jpg"), (250, 10, 10), n) for n in range(6)]
    files += [Path("gone.jpg"), *sorted(Path("photos/test").rglob("*.jpg"))]
    labels = [each.label or "" for each in Predictor.from_run().predict(files, precision=0.8)]
    assert labels == [row["label"] for row in project.predict(*files, "--precision", 0.8)]
    assert labels[:7] == ["unknown"] * 6 + [""] and "beach" in labels


def test_an_exported_model_is_scored_on_new_pictures_by_class_name(finished):
    project = finished("tiny-frozen")
    project.ok("export", "model.safetensors")
    own, model = project.evaluate(), ("--model", "model.safetensors", "--dataset")
    figures = project.evaluate(*model, "photos")
    assert (figures["n_test"], figures["n_test_also_in_train"]) == (18, 0)
    assert "trained on at least 48" in project.ok("evaluate", *model, "photos/train").stdout
    assert figures["log_loss"] == pytest.approx(
        own["heads"][own["default_head"]]["log_loss"], abs=1e-4
    )
    for n, tint in enumerate(["forest"] * 3 + ["beach"]):
        draw_picture(Path(f"new/Forest/{n}.jpg"), TINTS[tint], [9, n])
    draw_picture(Path("new/desert/0.jpg"), (240, 90, 20), 1)
    Path("new/Forest/broken.jpg").write_text("<html>")
    figures = project.evaluate(*model, "new")
    assert (figures["top1"], figures["n_test"], figures["not_in_model"]) == (75, 4, {"desert": 1})
    assert "no such class or tag: desert (1)" in project.ok("evaluate", *model, "new").stdout
    shutil.rmtree("new/Forest")
    assert "no image of the model's classes" in project.fails("evaluate", *model, "new")
    assert "together" in project.fails("evaluate", "--dataset", "new")


def test_export_replaces_only_an_earlier_export(finished):
    project = finished("tiny-frozen")
    project.ok("export", "model.safetensors")
    project.ok("export", "model.safetensors", "--head", "vit")
    before = Path("object.safetensors").read_bytes()
    assert "not an exported model" in project.fails("export", "object.safetensors")
    predictor = Predictor.from_run()
    for write in (Predictor.save, export_onnx):
        with pytest.raises(UserError, match="not an exported model"):
            write(predictor, "object.safetensors")
    assert Path("object.safetensors").read_bytes() == before
    assert "not a scene-pipeline model" in project.fails(
        "predict", "photos", "--model", "object.safetensors"
    )


def test_the_documented_examples(finished, tiny_siglip):
    project = finished("tiny-stages")
    Image.open("photos/test/forest/16.jpg").resize((700, 500)).save("photo.jpg")
    project.ok("export", "model.safetensors")
    project.ok("export", "model.onnx")
    assert b"site-packages" not in Path("model.onnx").read_bytes()
    checksum = (
        onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map["checksum"]
    )
    assert checksums.matches(Path("model.onnx"), checksum)
    names = {}
    for example in EXAMPLES:
        exec(example, names)
    assert names["prediction"].label == names["mine"].predict("photo.jpg")[0].label == "forest"
    assert names["probabilities"].max() == pytest.approx(names["prediction"].confidence, abs=1e-4)
    assert names["accuracy"] > 0.8 and Path("nearest-mean.onnx").exists()
    assert names["search"].score(names["unseen"].paths, names["unseen"].labels) > 0.8
    for changes in ({"filter": "caffe"}, {"filter": "bicubic", "fit": "centre"}):
        names["views"].update(changes)
        ours = read_resized(Path("photo.jpg"), Views(**names["views"]))
        np.testing.assert_array_equal(names["resized"]("photo.jpg"), ours)


def test_a_placesnets_map_is_the_papers_cam(finished):
    finished("tiny-fosnet")
    predictor = Predictor.from_run(head="scene")
    picture = Image.open("photos/test/forest/16.jpg").resize((64, 64))
    rgb = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255
    grid = predictor.nets["scene"](rgb)["grid"].detach()
    cam = torch.nn.functional.interpolate(grid - grid.mean(1), (64, 64), mode="bilinear")[0, 2]
    expected = (cam - cam.min()) / (cam.max() - cam.min())
    np.testing.assert_allclose(activation_map(predictor, picture, 2), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("recipe", "head"),
    [
        ("tiny-stages", "s1"),
        ("tiny-stages", "model-f"),
        ("tiny-fosnet", "ccg-bn"),
        ("tiny-frozen", "vit"),
    ],
)
def test_cam_draws_over_each_picture_and_namesakes_do_not_collide(finished, recipe, head):
    project = finished(recipe)
    files = ["photos/test/beach/16.jpg", "photos/test/forest/16.jpg"]
    project.ok("cam", *files, "--head", head, "--out", "maps")
    assert sorted(Image.open(p).size for p in Path("maps").iterdir()) == sorted(
        Image.open(f).size for f in files
    )
    predictor = Predictor.from_run(head=head)
    if recipe == "tiny-stages":  # at its own crop the last map is a single cell
        predictor.views = Views(resize=64, crop=64)
    heat = activation_map(predictor, Image.open(files[0]), 0)
    assert (heat.min(), heat.max()) == (0, 1)
