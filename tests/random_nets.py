"""Small random nets, and canvases to give them."""

import numpy as np
import torch

from pipeline.config.schema import Views
from pipeline.nets.base import ModelConfig
from pipeline.nets.factory import build_net

CPU = torch.device("cpu")
VIEWS = Views(resize=72, crop=64, count=2)
IMAGES = list(np.random.default_rng(0).integers(0, 256, (3, 72, 72, 3), dtype=np.uint8))


def random_net(plan, seed=0):
    """Random throughout: timm starts residual branches at zero, which would hide faults in them."""
    torch.manual_seed(seed)
    net = build_net(ModelConfig(classes=5, size=64, mean=(0.5,) * 3, std=(0.25,) * 3, **plan))
    if net.config.siglip:  # it has no memory until its weights are loaded
        net.trunk.to_empty(device=CPU)
    for name, value in net.state_dict().items():
        if value.ndim > 1:
            value.normal_(0, value[0].numel() ** -0.5)
        elif value.is_floating_point():
            value.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    return net.eval()
