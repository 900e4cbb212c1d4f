"""Damage to a stored file is noticed. What can be recomputed is, and the rest is refused."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support import TINTS, draw_picture

from pipeline import Predictor, UserError
from pipeline.store.artefacts import read_tensors, save_tensors
from pipeline.store.features import FeatureStore, write_shard
from pipeline.store.shared import store_folder


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) - 9 if at is None else at] ^= 0x10
    path.write_bytes(content)


def zero_a_block(path):
    with path.open("r+b") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        file.write(bytes(4096))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:3000])


def test_no_flipped_bit_in_a_tensor_file_goes_unnoticed(tmp_path):
    path, tensors = tmp_path / "model.safetensors", {"w": torch.arange(6.0).view(2, 3)}
    save_tensors(path, "model", tensors, {"classes": ["crc32:¿¿¿¿", "b"]})
    assert read_tensors(path, "model")[1] == {"classes": ["crc32:¿¿¿¿", "b"]}
    whole = path.read_bytes()
    for at in range(len(whole)):
        for bit in (1, 2, 0x80):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            with pytest.raises(UserError, match=r"model\.safetensors"):
                read_tensors(path, "model")


def test_a_damaged_shard_never_gives_other_rows(tmp_path):
    hashes, rows = np.array([b"a" * 32, b"b" * 32]), np.arange(8, dtype="f4").reshape(2, 1, 4)
    path = write_shard(tmp_path, {}, hashes, {"feature": rows})
    whole = path.read_bytes()
    for at in range(0, len(whole), 64):
        path.write_bytes(whole[:at] + bytes(len(whole[at : at + 64])) + whole[at + 64 :])
        store = FeatureStore(tmp_path)
        if ((places := store.locate(hashes)) >= 0).any():
            assert (store.read("feature", places) == rows).all()


@pytest.mark.parametrize("damage", [zero_a_block, cut_short, Path.unlink])
def test_a_runs_features_are_recomputed(finished, damage):
    project = finished("tiny-frozen")
    expected, shard = project.evaluate(), next(project.run.features_folder("vit").glob("*.h5"))
    damage(shard)
    result = project.ok("evaluate")
    assert "extracting them again" in result.stderr
    assert damage == Path.unlink or f"{shard} is damaged" in result.stderr
    loss = project.evaluate()["heads"]["vit"]["log_loss"]
    assert loss == pytest.approx(expected["heads"]["vit"]["log_loss"], abs=1e-4)


def test_the_stores_features_a_head_and_a_frozen_net_are_recomputed(finished):
    project = finished("tiny-frozen")
    draw_picture(Path("new.jpg"), TINTS["beach"], 1)
    expected = project.predict("new.jpg", "--head", "both")
    run = project.run
    paths = next(store_folder().rglob("*.h5")), run.head_path("both"), run.net_path("vit")
    for seed, path in enumerate(paths, 2):
        flip_a_bit(path)
        draw_picture(Path("newer.jpg"), TINTS["beach"], seed)  # it needs the net
        outcome = project.ok("predict", "new.jpg", "newer.jpg", "--head", "both")
        assert f"{path} is damaged" in outcome.stderr
        assert project.predict("new.jpg", "--head", "both") == expected
    flip_a_bit(run.split_path)
    assert "making it again from the dataset" in project.ok("evaluate").stderr
    cut_short(run.head_path("vit"))
    assert "fitting it again" in project.ok("evaluate").stderr


def test_an_export_and_a_fine_tuned_net_are_refused_by_name(finished):
    project = finished("tiny-stages")
    project.ok("export", "model.safetensors")
    flip_a_bit(Path("model.safetensors"))
    refusal = project.fails("predict", "photos", "--model", "model.safetensors")
    assert "model.safetensors is damaged" in refusal
    with pytest.raises(UserError, match="damaged"):
        Predictor.load("model.safetensors")
    net = project.run.net_path("scene")
    flip_a_bit(net)
    draw_picture(Path("new.jpg"), TINTS["beach"], 1)  # stored pictures need no net
    assert f"{net} is damaged" in project.fails("predict", "new.jpg")
    shutil.copy(net, "start.safetensors")
    again = (
        "--dataset",
        "photos",
        "--recipe",
        "tiny-stages.toml",
        "--weights",
        "start.safetensors",
    )
    assert "start.safetensors is damaged" in project.fails(
        "finetune", *again, "--set", "validation=0"
    )


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_shard_that_the_user_has_open_is_sound(finished, mode):
    project = finished("tiny-frozen")
    with h5py.File(next(project.run.features_folder("vit").glob("*.h5")), mode):
        assert "damaged" not in project.ok("evaluate").stderr
