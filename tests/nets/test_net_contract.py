"""What holds for every kind of net."""

import numpy as np
import pytest
import torch
from random_nets import CPU, IMAGES, VIEWS, random_net

from pipeline.config.schema import Views
from pipeline.encoding.engine import Engine, MultiCrop
from pipeline.nets.base import Windows
from pipeline.nets.factory import load_net, save_net
from pipeline.runtime.errors import UserError

SIGLIP = {"image_size": 64, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
VIT = {"kind": "frozen", "arch": "test_vit"}
NETS = [
    {"kind": "stages", "arch": "test_resnet"},
    {"kind": "stages", "arch": "test_convnext"},
    {"kind": "stages", "arch": "mobilenetv3_small_050"},
    {"kind": "places", "arch": "test_resnet", "partial_conv": True},
    {"kind": "places", "arch": "legacy_seresnet18"},
    {"kind": "stages", "arch": "legacy_seresnext26_32x4d"},
    {"kind": "frozen", "arch": "test_efficientnet"},
    VIT,
    {"kind": "frozen", "arch": "test_mambaout"},
    {"kind": "stages", "arch": "selecsls42b"},
    {"kind": "frozen", "arch": "a/siglip", "siglip": SIGLIP},
]


@pytest.mark.parametrize("plan", NETS, ids=lambda plan: f"{plan['kind']}-{plan['arch']}")
def test_saving_batching_and_the_fast_path_change_nothing(plan, tmp_path):
    net = random_net(plan)
    with torch.no_grad():
        plain = MultiCrop(net, VIEWS)(torch.from_numpy(np.stack(IMAGES)))
    save_net(tmp_path / "net.safetensors", net, {})
    fast = Engine(load_net(tmp_path / "net.safetensors"), VIEWS, "float32", CPU)
    rounded = Engine(net, VIEWS, "bfloat16", CPU)(IMAGES)
    whole, last = fast(IMAGES), fast(IMAGES[2:])
    for name, value in plain.items():
        assert value.shape[:2] == (3, 2)
        torch.testing.assert_close(whole[name], value, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(last[name], value[2:], atol=1e-4, rtol=1e-4)
        assert torch.cosine_similarity(rounded[name], value, dim=2).min() > 0.999


def test_windows_lie_where_the_crops_do():
    maps = (10 * torch.arange(8.0)[:, None] + torch.arange(8.0))[None, None]
    centres = Windows(resize=256, crop=224).cut(maps).mean((1, 2, 3))
    assert centres.tolist() == [33, 34, 43, 44, 38.5]


def test_a_transformer_has_no_dense_views():
    with pytest.raises(UserError, match="needs a CNN"):
        MultiCrop(random_net(VIT), Views(resize=72, crop=64, count=10, dense=True))
