"""Nothing old is mixed with anything new, and nothing finished is lost."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import TINTS, draw_picture

from pipeline.encoding import extraction
from pipeline.encoding.engine import Engine
from pipeline.experiments.steps import finetune
from pipeline.images.transforms import read_resized
from pipeline.store import features
from pipeline.store.artefacts import FORMAT_VERSIONS

STAGES = ("--dataset", "photos", "--recipe", "tiny-stages.toml")
FROZEN = ("--dataset", "photos", "--recipe", "tiny-frozen.toml")
CHANGES = {
    "replaced": lambda: draw_picture(Path("photos/train/beach/00.jpg"), TINTS["beach"], 500),
    "relabelled": lambda: Path("photos/test/beach/16.jpg").rename("photos/test/forest/x.jpg"),
    "new class": lambda: draw_picture(Path("photos/train/desert/0.jpg"), (240, 90, 20), 1),
}


def contents(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_data_stops_every_stage_until_finetune_has_seen_it(finished, change):
    project = finished("tiny-frozen")
    assert "stale" not in project.ok("status").stdout
    CHANGES[change]()
    assert "finetune stale" in project.ok("status").stdout
    for command in ("extract-features", "svm", "fuse", "evaluate"):
        assert "dataset has changed" in project.fails(command)
    for words in (["predict", "photos/test/forest"], ["export", "model.safetensors"]):
        assert "touched after this model was trained" in project.ok(*words).stderr
    project.ok("finetune", *FROZEN)
    assert "features are stale" in project.fails("evaluate")
    project.ok("extract-features")
    assert project.run.head_state("vit") == ("done" if change == "relabelled" else "stale")
    project.ok("svm")
    assert project.evaluate()["n_classes"] == 3 + (change == "new class")


def test_new_weights_outdate_only_what_was_made_from_them(finished):
    project = finished("tiny-frozen")
    state = load_file("object.safetensors")
    save_file(state | {"conv_stem.weight": -state["conv_stem.weight"]}, "new.safetensors")
    Path("new.safetensors").replace("object.safetensors")
    project.ok("finetune", *FROZEN)
    assert "pipeline extract-features" in project.fails("predict", "photos", "--head", "both")
    errors = project.ok("extract-features").stderr
    assert "vit: 66 rows, 0 newly" in errors and "cnn: 66 rows, 66 newly" in errors
    assert project.evaluate()["not_fitted"] == ["both"]


def test_a_finished_fine_tune_goes_only_with_force(finished):
    project = finished("tiny-stages")
    nets, before = project.run.record.nets, contents("workspace/runs")
    CHANGES["replaced"]()
    assert "--force" in project.fails("finetune", *STAGES)
    name = project.run.name
    unfit = ("--force", "--name", name, "--weights", "object.safetensors")
    assert "does not fit" in project.fails("finetune", *STAGES, *unfit)
    assert contents("workspace/runs") == before
    project.ok("finetune", *STAGES, "--force")
    assert project.run.record.nets != nets and not project.run.fitted_heads()


def test_a_namesake_dataset_does_not_take_over_a_run(finished):
    project = finished("tiny-frozen")
    project.ok("finetune", *FROZEN)
    shutil.copytree("photos", "other/photos")
    Path("other/photos/train/beach/00.jpg").unlink()
    assert "another dataset" in project.fails("finetune", "--dataset", "other/photos", *FROZEN[2:])


def test_a_moved_dataset_and_a_moved_workspace_go_on(finished, monkeypatch):
    project = finished("tiny-stages")
    expected = project.evaluate()
    shutil.move("photos", "deep/down/photos")
    shutil.move("workspace", "elsewhere")
    monkeypatch.setenv("PIPELINE_WORKSPACE", "elsewhere")
    assert project.evaluate() == expected
    assert "no longer at" in project.fails("extract-features")
    errors = project.ok("run", "--dataset", "deep/down/photos", *STAGES[2:]).stderr
    assert "already fine-tuned" in errors and "0 newly computed" in errors
    assert project.evaluate() == expected


def test_a_copied_project_watches_its_own_dataset(project, tmp_path_factory, monkeypatch):
    project.ok("run", *FROZEN)
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("PIPELINE_WORKSPACE", "workspace")
    CHANGES["new class"]()
    assert "dataset has changed" in project.fails("evaluate")
    assert "4 classes" in project.ok("finetune", *FROZEN).stderr


def test_after_a_broken_off_finetune_the_run_before_is_not_used(finished, monkeypatch):
    project = finished("tiny-frozen")
    earlier = project.run.name
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(finetune, "plan_run", lambda *_: 1 / 0)
        project.ok("finetune", *STAGES)
    for words in (["extract-features"], ["evaluate"], ["predict", "photos"], ["export", "a.onnx"]):
        assert "tiny-stages.toml" in project.fails(*words)
    listing = project.ok("status").stdout
    assert "did not finish" in listing and listing.endswith("tiny-stages.toml\n")
    assert project.evaluate("--run", earlier)["n_test"] == 18


def test_a_refused_command_changes_nothing(finished, monkeypatch):
    project = finished("tiny-frozen")
    before, name = contents("workspace"), project.run.name
    refused = [
        ("run", "--dataset", "photos/test/beach", *FROZEN[2:]),
        ("run", "--dataset", "nowhere", *FROZEN[2:]),
        ("finetune", *STAGES, "--set", "no.such=1"),
        ("run", *FROZEN, "--set", 'heads.vit.inputs=["vit.nope"]'),
        ("finetune", *STAGES, "--weights", "missing.pth"),
        ("finetune", *STAGES, "--weights", "object.safetensors"),
        ("finetune", *STAGES, "--weights", "object.safetensors", "--name", name),
        ("finetune", *FROZEN, "--set", "nets.vit.weights=object.safetensors"),
    ]
    for words in refused:
        project.fails(*words)
        assert contents("workspace") == before, words
    assert [path.name for path in Path("workspace/runs").iterdir()] == [name]
    assert len(project.predict("photos/test")) == 18
    monkeypatch.setenv("PIPELINE_WORKSPACE", "fresh")
    project.fails(*refused[0])
    assert not Path("fresh").exists()


def test_a_damaged_run_does_not_stop_the_others(finished):
    project = finished("tiny-stages")
    broken = Path(shutil.copytree(project.run.folder, "workspace/runs/a-broken-one"))
    for name in ("run.json", "nets/scene/net.safetensors"):
        (broken / name).write_bytes(b"{")
    listing = project.ok("status").stdout
    assert "a-broken-one/run.json is damaged" in listing and "Next: pipeline evaluate" in listing
    assert "taking the same fine-tune" in project.ok("finetune", *STAGES, "--name", "twin").stderr


def test_a_second_process_on_a_run_is_turned_away(finished):
    project = finished("tiny-frozen")
    with project.run.locked():
        for words in (["svm"], ["extract-features"], ["finetune", *FROZEN]):
            assert "Another process" in project.fails(*words)
    assert project.evaluate()["n_test"] == 18


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_harms_nothing(finished, monkeypatch, code):
    project = finished("tiny-frozen")
    project.ok("export", "model.safetensors")
    before, write = contents("."), Path.write_bytes

    def lasting(files):
        return {p: c for p, c in files.items() if p.parts[0] != "cache" and p.stem != "current"}

    def half_written(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(code, "Disk trouble")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", half_written)
        for words in (["svm", "--cost", 3], ["export", "model.safetensors"], ["finetune", *FROZEN]):
            assert "Disk trouble: " in project.fails(*words)
    if code == errno.ENOSPC:
        assert "did not finish" in project.fails("evaluate")
    assert lasting(contents(".")) == lasting(before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_head_that_is_not_finite_is_not_stored(finished):
    project = finished("tiny-frozen")
    before = contents("workspace")
    assert "not finite" in project.fails("svm", "--cost", "1e300")
    assert contents("workspace") == before


def test_an_image_with_two_labels_is_named(project):
    shutil.copy("photos/train/beach/00.jpg", "photos/train/forest/twin.jpg")
    assert "train/forest/twin.jpg (forest)" in project.ok("finetune", *FROZEN).stderr


def test_extraction_resumes_and_refuses_what_is_not_finite(project, monkeypatch):
    project.ok("finetune", *FROZEN)
    compute = Engine.__call__
    ninth = read_resized(Path("photos/train/beach/08.jpg"), project.run.recipe.views)

    def spoilt(engine, images):
        factor = torch.nan if any((image == ninth).all() for image in images) else 1
        return {name: value * factor for name, value in compute(engine, images).items()}

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "FIRST_WAIT_SECONDS", 0)
        patch.setattr(extraction, "batch_size_for", lambda *_: 2)
        patch.setattr(Engine, "__call__", spoilt)
        assert "train/beach/08.jpg: vit." in project.fails("extract-features")
    assert "vit: 66 rows, 58 newly" in project.ok("extract-features").stderr
    infos = features.FeatureStore(project.run.features_folder("vit")).infos
    assert {info["job_size"] for info in infos} == {66}


def test_an_unreadable_image_is_left_out_and_listed(project):
    Path("photos/test/beach/16.jpg").write_bytes(b"")
    assert "test/beach/16.jpg" in project.ok("run", *FROZEN).stderr
    summary = project.evaluate()
    assert summary["n_test"] == 17 and list(summary["unreadable"]) == ["test/beach/16.jpg"]


def test_a_newer_format_is_refused_by_name(finished, monkeypatch):
    project = finished("tiny-frozen")
    project.ok("export", "model.safetensors")
    project.ok("predict", "photos/test", "--out", "tags.csv")
    readers = dict.fromkeys(("run", "features", "head"), ("evaluate",))
    readers["net"] = readers["split"] = ("export", "model.safetensors")
    readers["model"] = ("predict", "photos", "--model", "model.safetensors")
    readers["output"] = ("predict", "photos/test", "--out", "tags.csv")
    for kind, words in readers.items():
        version = FORMAT_VERSIONS[kind]
        with monkeypatch.context() as patch:
            patch.setitem(FORMAT_VERSIONS, kind, 0)
            assert f"{kind} format {version}, and this release reads up to 0" in project.fails(
                *words
            )


def test_ctrl_c_ends_a_training_in_one_line(project):
    job = project.start("finetune", *STAGES, "--set", "solver.max_iter=100000")
    next(line for line in job.stderr if line.startswith("Training"))
    job.send_signal(signal.SIGINT)
    errors = job.stderr.read()
    assert job.wait() == 130 and "same command goes on" in errors and "Traceback" not in errors


def test_help_and_status_import_nothing_heavy(finished):
    finished("tiny-frozen")
    code = (
        "import sys, json; from pipeline.cli import cli\n"
        "for words in (['--help'], ['status']): cli(words, standalone_mode=False)\n"
        "print(json.dumps([name for name in ('torch', 'scipy', 'PIL') if name in sys.modules]))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert json.loads(output.stdout.splitlines()[-1]) == []
