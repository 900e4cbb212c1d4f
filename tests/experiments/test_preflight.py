"""What is checked before the first training step, and where weights come from."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from data_fixtures import disconnect, serving, sha256, tar_bytes, write
from huggingface_hub import constants
from safetensors.torch import load_file, save
from support import draw_picture

from pipeline.config.loading import load_recipe
from pipeline.config.schema import NetSpec
from pipeline.downloads.archives import unpack
from pipeline.downloads.hub_client import COMPANIONS, REVISIONS, model_file
from pipeline.experiments import preflight
from pipeline.experiments.dataset import stored_split
from pipeline.experiments.preflight import NetSize, WorkspaceNeeds, starting_net, try_net
from pipeline.experiments.run import Run
from pipeline.nets.weights import CATALOGUE, Source, find_weights, weights_source
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError
from pipeline.store import checksums
from pipeline.store.features import FeatureStore

STAGES = ("--dataset", "photos", "--recipe", "tiny-stages.toml", "--set", "solver.max_iter=1")


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with serving(monkeypatch) as running:
        yield running


def leave_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))


@pytest.mark.parametrize(
    ("words", "ways_out"),
    [
        (("finetune", "--dataset", "sun397"), ["ROOT=", "WEIGHTS="]),
        (("reproduce", "gms2f"), ["ROOT=", "WEIGHTS="]),
        (("pretrain",), ["ROOT="]),
        (("finetune", "--dataset", "mit67", "--root", "photos"), ["the lists too", "WEIGHTS="]),
        (("run", "--dataset", "hf:a/b", "--recipe", "gms2f-resnet18"), ["DATASET=", "WEIGHTS="]),
        (("run", "--dataset", "photos"), [".weights=FILE"]),
    ],
)
def test_no_network_is_said_without_a_wait(project, server, monkeypatch, words, ways_out):
    disconnect(monkeypatch)
    monkeypatch.setattr(time, "sleep", server.waits.append)  # the hub's client has its own retries
    message = project.fails(*words)
    assert all(part in message for part in ["no network", *ways_out]), message
    assert server.waits == []


def test_a_model_outside_a_run_fails_without_a_wait_too(server, monkeypatch):
    disconnect(monkeypatch)
    monkeypatch.setattr(time, "sleep", server.waits.append)
    with pytest.raises(UserError, match=r"hf:a/b .*name resolution"):
        model_file("a/b", "model.safetensors")
    assert server.waits == []


def test_weights_that_cannot_be_had_name_the_ways_out(project, server, monkeypatch):
    monkeypatch.setitem(CATALOGUE, "googlenet-places205", [Source(server.url + "/gone.tar.gz")])
    server.add_hub_dataset("a/b", {"train.parquet": b"never asked for"})
    message = project.fails("finetune", "--dataset", "hf:a/b", "--recipe", "gms2f")
    assert "HTTP 404" in message and "WEIGHTS=" in message and "gms2f-resnet18" in message
    assert "no network" not in message and not any("parquet" in path for path in server.requests)
    message = project.fails("finetune", "--dataset", "photos", "--recipe", "fosnet")
    assert all(way in message for way in ("WEIGHTS=", "placesnet-short", "a day", "130 epochs"))


def test_downloads_that_do_not_fit_the_disk_are_not_begun(project, server, monkeypatch):
    url = server.add("/a.tar.gz", bytes(1000), {"Content-Length": 3 * 10**9})
    monkeypatch.setitem(CATALOGUE, "some", [Source(url)])
    leave_free(monkeypatch, 5 * 10**9)
    message = project.fails("finetune", *STAGES, "--weights", "some")
    assert "5.0 GB free, and needs 6.0 GB" in message and "PIPELINE_CACHE" in message
    assert server.requests == ["/a.tar.gz"]


def test_an_archive_that_does_not_fit_the_disk_is_not_unpacked(tmp_path, monkeypatch):
    leave_free(monkeypatch, 1000)
    with pytest.raises(UserError, match=r"for unpacking a\.tar"):
        unpack(write(tmp_path / "a.tar", tar_bytes({"a": bytes(2000)})))


def test_a_full_workspace_is_refused_before_training(project, monkeypatch):
    leave_free(monkeypatch, 10**5)
    assert "PIPELINE_WORKSPACE" in project.fails("finetune", *STAGES)
    assert not list(project.folder.rglob("run.json"))


@pytest.mark.parametrize(("name", "copies"), [("tiny-stages", 2), ("tiny-frozen", 1)])
def test_the_estimate_of_features_is_what_they_take(
    finished, monkeypatch, tmp_path, capsys, name, copies
):
    """Two runs on the same images have their own fine-tuned nets, and share frozen ones."""
    run, recipe = finished(name).run, load_recipe(f"{name}.toml")
    needs, stored = WorkspaceNeeds(tmp_path / "new"), 0
    for net in recipe.nets:
        store, split = FeatureStore(run.features_folder(net)), stored_split(run)
        stored += copies * sum(4 * len(store.hashes) * v * dim for v, dim in store.shapes.values())
        size = NetSize(0, try_net(recipe, net, starting_net(recipe, net, split.classes)).widths)
        for other in "ab":
            needs.add(Run(tmp_path / "new", other), recipe, net, size, split)
    leave_free(monkeypatch, stored)
    needs.check(extracts=True)
    leave_free(monkeypatch, stored - 1)
    with pytest.raises(UserError, match="their features"):
        needs.check(extracts=True)
    needs.check(extracts=False)
    assert "`extract-features` would not" in capsys.readouterr().err


def test_a_frozen_net_is_loaded_once_and_verified_once_if_no_image_needs_it(project, monkeypatch):
    words = ("--dataset", "photos", "--recipe", "tiny-frozen.toml")
    monkeypatch.setattr(preflight, "load_pretrained", load := Mock(wraps=preflight.load_pretrained))
    project.ok("run", *words)
    assert load.call_count == len(project.run.recipe.nets)
    monkeypatch.setattr(checksums, "matches", matches := Mock(wraps=checksums.matches))
    project.ok("run", *words)
    verified = [call.args[0] for call in matches.call_args_list]
    assert verified.count(project.run.net_path("vit")) == 1


def test_a_second_source_needs_its_checksum_and_a_run_keeps_its_hash(project, server, monkeypatch):
    project.ok("finetune", *STAGES, "--name", "donor")
    state = load_file(project.run.net_path("scene"))
    state = {k.removeprefix("trunk."): v for k, v in state.items() if k.startswith("trunk.")}
    first, second = (save(state, {"from": source}) for source in ("first", "second"))
    copy = Source(server.add("/copy.safetensors", first), sha256(second), third_party=True)
    hosts = [Source(f"{server.url}/{name}.safetensors") for name in "ab"]
    monkeypatch.setitem(CATALOGUE, "some", [*hosts, copy])
    words = ("finetune", *STAGES, "--weights", "some")
    assert "wrong checksum" in project.fails(*words)

    server.add("/copy.safetensors", second)
    assert "a third party's copy" in project.ok(*words).stderr
    assert project.run.record.nets["scene"].weights_hash == sha256(second)[7:39]
    shutil.rmtree(locations.cache())
    server.add("/b.safetensors", first)
    assert "already fine-tuned" in project.ok(*words).stderr
    assert project.run.record.nets["scene"].weights_hash == sha256(second)[7:39]
    project.ok(*words, "--force")
    assert project.run.record.nets["scene"].weights_hash == sha256(first)[7:39]
    with pytest.raises(ValueError, match="needs a checksum"):
        Source(server.url, third_party=True)


def test_a_built_in_model_comes_at_its_pinned_revision_with_its_other_files(server):
    repository = "google/siglip2-base-patch16-224"
    names = ["model.safetensors", *COMPANIONS[repository]]
    for name in names:
        headers = {"ETag": f'"{sha256(name.encode())[7:]}"', "X-Repo-Commit": REVISIONS[repository]}
        server.add(f"/{repository}/resolve/{REVISIONS[repository]}/{name}", name.encode(), headers)
    find_weights(NetSpec(arch=repository))
    server.requests.clear()
    assert [model_file(repository, name).read_text() for name in names] == names
    assert server.requests == []


def test_each_pinned_repository_is_one_of_a_built_in_recipe():
    files = locations.bundled("prototxt_equivalents").glob("*.toml")
    used = {weights_source(net) for file in files for net in load_recipe(file.stem).nets.values()}
    assert {f"hf:{repository}" for repository in REVISIONS} <= used


@pytest.mark.parametrize(
    ("arch", "cause"), [("dla46_c", "a multiple of 32"), ("test_vit", "needs a CNN")]
)
def test_dense_views_that_the_net_cannot_take_are_refused_beforehand(project, arch, cause):
    sets = [f"nets.vit.arch={arch}", "views.count=10", "views.dense=true", "views.resize=48"]
    words = [word for each in sets for word in ("--set", each)]
    message = project.fails(
        "finetune", "--dataset", "photos", "--recipe", "tiny-frozen.toml", *words
    )
    assert cause in message


@pytest.mark.parametrize("recipe", ["gms2f", "gms2f-resnet18"])
def test_dense_views_that_fit_give_the_widths_of_crops(recipe):
    def widths(dense):
        sets = ["views.count=10", f"views.dense={dense}"]
        loaded = load_recipe(recipe, "", sets, "scratch")
        return try_net(loaded, "scene", starting_net(loaded, "scene", ("a", "b"))).widths

    assert widths("true") == widths("false")


def test_fosnet_finds_the_one_finished_pretraining_of_its_net(project):
    tiny = ["nets.scene.arch=test_resnet", "views={resize=72, crop=64}", "solver.max_iter=1"]
    tiny = [f"--set={each}" for each in (*tiny, "solver.batch_size=4", "solver.iter_size=1")]
    for number, name in enumerate("ab"):
        for index in range(3):
            draw_picture(Path(f"places/train/{name}/{index}.jpg"), (90, 90, 90), [9, number, index])
    pretrain = ("pretrain", "--dataset", "places", *tiny, "--name")
    words = ("--dataset", "photos", "--recipe", "tiny-fosnet.toml", "--set=solver.max_iter=1")
    words += ("--set=nets.scene.weights=required",)
    assert "make pretrain" in project.fails("reproduce", "fosnet-3", *words, "--dry-run")
    project.ok(*pretrain, "first")
    assert "Net scene starts from run first." in project.ok("finetune", *words).stderr
    project.ok(*pretrain, "second", "--seed", 1)
    assert "already fine-tuned" in project.ok("finetune", *words).stderr
    assert "Several runs" in project.fails("finetune", *words, "--seed", 1)
    assert "make pretrain" in project.fails("finetune", "--dataset", "photos", "--recipe", "fosnet")
