"""Changing the backbone with one setting, and the normalisation that its weights need."""

import json
from pathlib import Path

import pytest
import timm
import torch
from data_fixtures import REVISION, disconnect, serving
from huggingface_hub import constants
from safetensors.torch import save_file

from pipeline.config.loading import load_recipe
from pipeline.config.schema import NetSpec
from pipeline.encoding.lazy_net import LazyNet
from pipeline.estimators import FeatureExtractor
from pipeline.nets.factory import load_net, load_pretrained, save_net
from pipeline.nets.timm_releases import normalisation
from pipeline.nets.weights import is_published, weights_source
from pipeline.runtime.errors import UserError
from pipeline.training.optimizers import parameter_groups

VIT = "vit_small_patch16_224"
IMAGENET, HALVES = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), ((0.5,) * 3, (0.5,) * 3)
OWN = ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))


def scene(recipe, *sets):
    return load_recipe(recipe, sets=[f"nets.scene.{each}" for each in sets]).nets["scene"]


def config(arch):
    return json.dumps({"architecture": arch, "pretrained_cfg": {"mean": OWN[0], "std": OWN[1]}})


@pytest.mark.parametrize("recipe", ["gms2f", "gms2f-resnet18", "fosnet-cpu"])
@pytest.mark.parametrize("arch", ["mobilenetv3_small_050.lamb_in1k", "test_mambaout"])
def test_one_setting_gives_a_net_whose_every_parameter_learns(tmp_path, recipe, arch):
    spec = scene(recipe, f"arch={arch}")
    assert spec.weights is None
    save_file(timm.create_model(arch).state_dict(), tmp_path / "a.safetensors")
    net = load_pretrained(spec, tmp_path / "a.safetensors", 64, "abc").train()
    parameter_groups(net, spec.param, net.is_new)
    outputs = net(torch.rand(2, 3, 64, 64))
    sum(value.sum() for name, value in outputs.items() if name.startswith("logits")).backward()
    assert [name for name, p in net.named_parameters() if p.grad is None] == []


def test_what_still_fits_the_new_backbone_stays(tmp_path):
    assert scene("gms2f-resnet18", "arch=resnet10t").param == scene("gms2f-resnet18").param
    assert set(scene("gms2f-resnet18", "arch=googlenet").param) == {
        "bias",
        "auxiliaries",
        "classifiers",
    }
    assert scene("placesnet", "arch=test_resnet").weights == "scratch"
    assert scene("fosnet-cpu", "arch=timm/resnet18.a1_in1k") == scene("fosnet-cpu")
    sets = ["weights=mine.pth", "param.blocks.lr_mult=0", "arch=test_efficientnet"]
    spec = scene("fosnet-cpu", *sets)
    assert spec == scene("fosnet-cpu", *sets[::-1])
    assert (spec.weights, set(spec.param)) == ("mine.pth", {"bias", "new", "blocks"})

    (tmp_path / "a.pth").touch()
    (tmp_path / "a.toml").write_text('extends = "fosnet-cpu"\nnets.scene.weights = "a.pth"')
    assert scene(str(tmp_path / "a.toml"), "arch=resnet18.tv_in1k").weights.endswith("a.pth")
    assert scene(str(tmp_path / "a.toml"), "arch=test_resnet").weights is None


@pytest.mark.parametrize(
    ("arch", "weights", "expected"),
    [
        (VIT, None, HALVES),
        (VIT, f"hf:timm/{VIT}.dino", IMAGENET),
        (f"{VIT}.augreg_in1k", f"hf:timm/{VIT}.dino", IMAGENET),
        (VIT, "dino_deitsmall16_pretrain.pth", IMAGENET),
        (f"{VIT}.dino", "mine.pth", IMAGENET),
        ("resnet50", "resnet50-places365", IMAGENET),
    ],
)
def test_known_weights_get_their_normalisation_offline(
    tmp_path, monkeypatch, arch, weights, expected
):
    disconnect(monkeypatch)
    assert (
        normalisation(NetSpec(arch=arch, weights=weights), arch, tmp_path / str(weights))
        == expected
    )


def test_a_file_gets_its_configs_normalisation_and_doubt_is_refused(tmp_path):
    spec, file = NetSpec(arch=VIT, weights="mine.pth"), tmp_path / "mine.pth"
    (tmp_path / "config.json").write_text(config("resnet18"))
    with pytest.raises(UserError, match=rf"give as arch .*{VIT}.dino \(mean 0.485"):
        normalisation(spec, VIT, file)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "config.json").write_text(config(VIT), encoding=encoding)
        assert normalisation(spec, VIT, file) == OWN
    for text, cause in [
        ("{", "not valid JSON"),
        (config(VIT).replace("0.6", "0"), "three numbers"),
    ]:
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(UserError, match=cause):
            normalisation(spec, VIT, file)


def test_a_repositorys_config_is_fetched_and_an_outage_is_not_taken_for_none(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def found(repository):
        spec = NetSpec(arch="resnet18", weights=f"hf:lab/{repository}")
        return normalisation(spec, "resnet18", tmp_path / "model.safetensors")

    with serving(monkeypatch) as server:
        for revision in ("main", REVISION):
            page = f"/lab/own/resolve/{revision}/config.json"
            server.add(
                page, config("resnet18").encode(), {"ETag": '"1"', "X-Repo-Commit": REVISION}
            )
        assert (found("own"), found("bare")) == (OWN, IMAGENET)
        disconnect(monkeypatch)
        assert found("own") == OWN
        with pytest.raises(UserError, match="as a file"):
            found("other")


def test_a_stored_net_keeps_its_normalisation(tmp_path):
    file = tmp_path / "a.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), file)
    (tmp_path / "config.json").write_text(config("test_resnet"))
    spec = NetSpec(arch="test_resnet", weights=str(file))
    save_net(tmp_path / "net.safetensors", load_pretrained(spec, file, 32, ()), {})
    (tmp_path / "config.json").unlink()
    stored = load_net(tmp_path / "net.safetensors").config
    assert (stored.mean, stored.std) == OWN


def test_nothing_is_reused_from_a_net_with_another_normalisation(project):
    spec = NetSpec(arch="test_efficientnet", weights="object.safetensors")
    extractor, photos = FeatureExtractor(**spec.stated()), ["photos/test/beach/16.jpg"]

    def made():
        project.ok("finetune", "--dataset", "photos", "--recipe", "tiny-frozen.toml")
        mean = load_net(project.run.net_path("cnn")).config.mean
        return mean, LazyNet.pretrained(spec, 32).id, extractor.fit_transform(photos).sum()

    before = made()
    Path("config.json").write_text(config("test_efficientnet"))
    after = made()
    assert after[0] == OWN[0]
    assert all(old != new for old, new in zip(before, after, strict=True))


def test_weights_with_only_a_url_are_found():
    source = weights_source(NetSpec(arch="legacy_seresnext50_32x4d"))
    assert source == timm.get_pretrained_cfg("legacy_seresnext50_32x4d").url and is_published(
        source
    )


def test_a_saved_net_is_not_frozen_at_other_stages_than_its_own(tmp_path):
    net = load_pretrained(NetSpec(arch="resnet10t"), None, 32, ())
    save_net(path := tmp_path / "net.safetensors", net, {})
    spec = NetSpec(arch="resnet10t", stages=("layer1", "layer2", "layer4"))
    with pytest.raises(UserError, match="leave stages out"):
        load_pretrained(spec, path, 32, ())
