"""Frozen vision transformers in int8, with merged tokens, on ONNX Runtime."""

import torch

from pipeline.nets.base import ModelConfig
from pipeline.runtime.device import cpu_features

# The nets whose accuracy in int8 has been measured, and the share of its tokens that each block
# merges. Stored int8 features depend on these and on the arithmetic of this package: a change that
# moves them by more than int8's own error needs a new name for the dtype.
MERGES: dict[str, dict[int, float]] = {
    "google/siglip2-base-patch16-224": {5: 0.1, 6: 0.1, 7: 0.08, 8: 0.08, 10: 0.1},
    "vit_small_patch14_dinov2.lvd142m": {6: 0.1, 7: 0.1, 8: 0.15, 9: 0.2, 10: 0.3},
    "vit_base_patch14_dinov2.lvd142m": {},  # it is there for accuracy
}
MEASURED_CROP = 224  # with other numbers of tokens, what merging costs is not known


def was_measured(arch: str, kind: str, size: int) -> bool:
    """Whether the accuracy in int8 is known for a net of this `arch`, `kind` and input `size`."""
    return kind == "frozen" and arch in MERGES and size == MEASURED_CROP


def has_int8(config: ModelConfig) -> bool:
    """Whether the net of this `config` has an int8 form. That form has no classifier."""
    return was_measured(config.arch, config.kind, config.size) and not config.classes


def int8_pays(device: torch.device) -> bool:
    """Whether int8 is the fastest on `device`: AVX2 multiplies twice as many bytes as floats."""
    return device.type == "cpu" and "avx2" in cpu_features()
