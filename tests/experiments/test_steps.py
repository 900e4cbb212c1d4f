"""The steps in their order, on tiny nets."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support import TINTS, draw_picture

import pipeline
from pipeline.heads import table
from pipeline.heads.classifier import load_classifier
from pipeline.store.artefacts import read_tensors

STAGES = ("--dataset", "photos", "--recipe", "tiny-stages.toml")
FOSNET_HEADS = [
    "scene",
    "object",
    "sum",
    "concat",
    "ccm",
    "ccm-bn",
    "ccg",
    "ccg-bn",
    "ccm-ccg",
    "ccm-ccg-bn",
    "score-ccm",
    "score-ccm-bn",
    "score-ccg",
    "score-ccg-bn",
    "scene-svm",
    "object-svm",
    "concat-svm",
]


def next_command(project):
    return project.ok("status").stdout.splitlines()[-1].split()[2]


def test_each_step_names_the_next(project):
    assert "pipeline run --dataset sample" in project.fails("svm")
    project.ok("finetune", *STAGES)
    assert next_command(project) == "extract-features"
    assert "pipeline extract-features" in project.fails("svm")
    project.ok("extract-features")
    assert list(project.evaluate()["heads"]) == ["s1", "s2", "s3"]
    assert next_command(project) == "svm"
    assert "1,120 wide" in project.ok("svm", "--bias", 1).stdout
    assert "pipeline fuse" in project.fails("predict", "photos", "--head", "model-s")
    assert project.evaluate()["default_head"] in project.evaluate()["heads"]
    assert next_command(project) == "fuse"
    project.ok("fuse")
    assert next_command(project) == "evaluate"
    summary = project.evaluate()
    assert (summary["n_train"], summary["n_validation"], summary["n_test"]) == (48, 12, 18)
    assert summary["default_head"] == "model-s"
    assert summary["heads"]["model-s"]["top1"] > 85 and summary["heads"]["model-f"]["top1"] > 85


def test_a_second_run_of_the_command_redoes_nothing(finished):
    project = finished("tiny-stages")
    files = [*project.folder.rglob("*.safetensors"), *project.run.folder.rglob("features-*/*.h5")]
    before = [file.stat().st_mtime_ns for file in files]
    project.ok("run", *STAGES)
    assert [file.stat().st_mtime_ns for file in files] == before


def test_features_are_where_the_documented_format_says(finished):
    run = finished("tiny-stages").run
    rows = {}
    for path in run.features_folder("scene").glob("*.h5"):
        with h5py.File(path) as shard:
            assert json.loads(shard.attrs["info"])["precision"] == "float32"
            assert len(shard["outputs"]) == 6
            rows |= zip(shard["hash"][:], shard["outputs/logits2"][:], strict=True)
    with h5py.File(run.split_path) as split:
        documented = np.stack([rows[key] for key in split["test/hash"]])
    assert documented.shape == (18, 10, 3)
    loaded = pipeline.load_features("test").arrays["scene.logits2"]
    np.testing.assert_array_equal(loaded, documented)


def test_svm_options_replace_the_recipes(finished):
    project = finished("tiny-stages")
    assert (
        "gram, cost 0.5, bias -1"
        in project.ok("svm", "--cost", 0.5, "--bias", -1, "--solver", "gram").stdout
    )
    assert not read_tensors(project.run.head_path("model-f"), "head")[0]["head.margins.bias"].any()
    assert "heads: model-f has solver gram, cost [0.5]" in " ".join(
        project.evaluate()["departures"]
    )


def test_svm_on_a_file_needs_no_run(project):
    x = np.eye(3, dtype="f").repeat(4, axis=0)
    y = np.repeat([7, 2, 5], 4)
    np.savez("good.npz", x_train=x, y_train=y, x_test=x[::3], y_test=[7, 7, 2, 7])
    assert json.loads(project.ok("svm", "--features", "good.npz").stdout) == {"top1": 75.0}
    np.savez("narrow.npz", x_train=x, y_train=y, x_test=x[:, :2], y_test=y)
    assert "one dim" in project.fails("svm", "--features", "narrow.npz")
    assert "must be an .npz" in project.fails("svm", "--features", "tiny-stages.toml")


def features_of(part):
    stored = pipeline.load_features(part)
    return {name: torch.from_numpy(array) for name, array in stored.arrays.items()}, stored.labels


@torch.no_grad()
def probabilities(run, head, features):
    return load_classifier(run.head_path(head))(features)[0].double().numpy()


def held_out_losses(run, heads):
    """Worked out from each stored head, and not read from what the run has noted."""
    features, labels = features_of("val")
    right = {h: probabilities(run, h, features)[np.arange(len(labels)), labels] for h in heads}
    return {head: -np.log(p).mean() for head, p in right.items()}


def test_fosnet_lists_every_head_and_chooses_by_held_out_loss(finished):
    project = finished("tiny-fosnet")
    summary = project.evaluate()
    assert list(summary["heads"]) == FOSNET_HEADS
    losses = held_out_losses(project.run, project.run.recipe.default_head)
    assert len(set(losses.values())) > 1 and summary["default_head"] == min(losses, key=losses.get)
    assert all(head["calibrated"] and head["top1"] > 60 for head in summary["heads"].values())
    for words in ("orthogonal", "scale 0.3 and shift 1", "crops of the resized image"):
        assert sum(words in line for line in summary["departures"]) == 1
    assert "no head nope" in project.fails("fuse", "--head", "nope")


def test_the_default_head_follows_the_held_out_loss_wherever_it_is_listed(finished, monkeypatch):
    run = finished("tiny-fosnet").run
    infos = {head: run.head_info(head) for head in FOSNET_HEADS}
    monkeypatch.setattr(type(run), "head_info", lambda _, head: infos[head])
    infos["sum"]["held_out"]["log_loss"] = -99  # the least of all, but it is no candidate
    for rank, head in enumerate(run.recipe.default_head, 1):
        infos[head]["held_out"]["log_loss"] = -rank
        assert run.default_head() == head


@pytest.mark.parametrize("recipe", ["tiny-fosnet", "tiny-stages", "tiny-frozen"])
def test_every_fitted_head_listens_to_each_of_its_inputs(finished, recipe):
    """Either stream alone solves this dataset, so accuracy cannot show that both are used."""
    run = finished(recipe).run
    features, _ = features_of("test")
    for name, spec in run.recipe.heads.items():
        head = load_classifier(run.head_path(name)).head
        scores = head(features).log_softmax(1)
        for swapped in spec.inputs:
            another_class = features | {swapped: features[swapped].roll(6, 0)}
            change = (head(another_class).log_softmax(1) - scores).abs().mean()
            assert change > 0.01, (name, swapped, change)


def test_the_paths_of_stored_features_open_from_any_folder(finished, monkeypatch):
    project = finished("tiny-frozen")
    test = pipeline.load_features("test")
    monkeypatch.chdir("/")
    assert sorted(map(Path, test.paths)) == sorted(project.folder.glob("photos/test/**/*.jpg"))
    for path, label in zip(test.paths, test.labels, strict=True):
        assert f"/{test.classes[label]}/" in path


@pytest.mark.parametrize("recipe", ["tiny-stages", "tiny-frozen"])
def test_test_images_steer_nothing(finished, recipe):
    project = finished(recipe)
    first = project.run
    for index, file in enumerate(sorted((project.folder / "photos/test").rglob("*.jpg"))):
        draw_picture(file, TINTS["beach"], 1000 + index)
    project.ok("run", "--dataset", "photos", "--recipe", f"{recipe}.toml", "--name", "b", "--force")
    assert project.run.record.nets == first.record.nets
    assert project.run.default_head() == first.default_head()
    for head in first.recipe.heads:
        ours, theirs = (
            read_tensors(run.head_path(head), "head")[0] for run in (first, project.run)
        )
        for name, tensor in ours.items():
            # Centred rows span one dimension fewer, so rounding chooses the last component.
            kept = np.s_[:, :-1] if name in ("embedding_basis", "sample_embedding") else ...
            np.testing.assert_allclose(tensor[kept], theirs[name][kept], atol=1e-4)


def test_frozen_features_are_computed_once_an_image(finished):
    project = finished("tiny-frozen")
    for index in range(3):
        draw_picture(
            project.folder / f"photos/train/forest/new{index}.jpg", TINTS["forest"], 99 + index
        )
    command = ("run", "--dataset", "photos", "--recipe", "tiny-frozen.toml")
    assert project.ok(*command).stderr.count("69 rows, 3 newly computed") == 2
    assert project.ok(*command, "--seed", 1).stderr.count("69 rows, 0 newly computed") == 2


def test_tiny_and_very_unequal_classes_are_learnt(project):
    sizes = {"beach": 80, "church/indoor": 4, "forest": 4}
    lines = ["path,label,split"]
    for name, size in sizes.items():
        for index in range(size + 5):
            file = draw_picture(
                project.folder / name / f"{index}.jpg", TINTS[name], [size, index, 9]
            )
            lines.append(f"{file},{name},{'train' if index < size else 'test'}")
    lines.append(f"{draw_picture(project.folder / 'one.jpg', (250, 0, 0), 0)},lonely,train")
    (project.folder / "uneven.csv").write_text("\n".join(lines))
    balanced = [f"--set=heads.{head}.balanced=true" for head in ("vit", "both")]
    project.ok("run", "--dataset", "uneven.csv", "--recipe", "tiny-frozen.toml", *balanced)
    summary = project.evaluate()
    best = summary["heads"][summary["default_head"]]
    assert best["mean_class"] > 90 and best["held_out"]["rows"] == 88


def test_a_head_streamed_from_hdf5_equals_one_fitted_in_memory(finished, monkeypatch):
    project = finished("tiny-fosnet")
    path = project.run.head_path("ccg-bn")
    held = {name: tensor.clone() for name, tensor in read_tensors(path, "head")[0].items()}
    path.unlink()
    monkeypatch.setattr(table, "IN_MEMORY_BYTES", 0)
    project.ok("fuse", "--head", "ccg-bn")
    for name, tensor in read_tensors(path, "head")[0].items():
        np.testing.assert_array_equal(tensor, held[name])


def test_a_variant_takes_over_the_same_fine_tune(finished):
    project = finished("tiny-stages")
    first = project.run
    assert (
        "taking the same fine-tune" in project.ok("run", *STAGES, "--set", "views.count=2").stderr
    )
    assert project.run.name != first.name and project.run.record.nets == first.record.nets
    assert pipeline.load_features().arrays["scene.feature1"].shape[1] == 2


def test_a_recipe_that_holds_nothing_out_says_uncalibrated(project):
    assert "uncalibrated" in project.ok("run", *STAGES, "--set", "validation=0").stdout
    assert project.predict("photos/test/beach/16.jpg")[0]["calibrated"] == "false"
    assert "uncalibrated" in project.fails("predict", "photos", "--precision", 0.9)
