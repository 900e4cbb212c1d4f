"""Frozen vision transformers in int8, with merged tokens, on ONNX Runtime."""

import torch

from pipeline.runtime.device import cpu_features

# The nets whose accuracy in int8 has been measured, and the share of its tokens that each block
# merges. Stored int8 features depend on these and on the arithmetic of this package: a change to
# either needs a new name for the dtype.
MERGES: dict[str, dict[int, float]] = {
    "google/siglip2-base-patch16-224": {5: 0.1, 6: 0.1, 7: 0.08, 8: 0.08, 10: 0.1},
    "vit_small_patch14_dinov2.lvd142m": {6: 0.1, 7: 0.1, 8: 0.15, 9: 0.2, 10: 0.3},
    "vit_base_patch14_dinov2.lvd142m": {},  # it is there for accuracy
}


def has_int8(arch: str, kind: str) -> bool:
    """Whether a net of this `arch` and `kind` has an int8 form."""
    return kind == "frozen" and arch in MERGES


def int8_pays(device: torch.device) -> bool:
    """Whether int8 is the fastest on `device`: AVX2 multiplies twice as many bytes as floats."""
    return device.type == "cpu" and "avx2" in cpu_features()
