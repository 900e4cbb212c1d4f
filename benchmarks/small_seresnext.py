"""A plug-in that adds `seresnext14_8x8d` to timm: an SE-ResNeXt that a CPU can train from scratch.

It has one block a stage and half the usual widths. As a timm model it takes the same path through
the pipeline as FOSNet's SE-ResNeXt-101. docs/accuracy.md has the commands that use it.
"""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.resnet import Bottleneck, ResNet

default_cfgs = generate_default_cfgs({"seresnext14_8x8d": {"classifier": "fc"}})


@register_model
def seresnext14_8x8d(pretrained: bool = False, **options: Any) -> ResNet:
    """The net, with timm's usual `options`. No `pretrained` weights exist."""
    return build_model_with_cfg(
        ResNet,
        "seresnext14_8x8d",
        pretrained,
        block=Bottleneck,
        layers=(1, 1, 1, 1),
        channels=(32, 64, 128, 256),
        cardinality=8,
        base_width=16,
        block_args={"attn_layer": "se"},
        **options,
    )
