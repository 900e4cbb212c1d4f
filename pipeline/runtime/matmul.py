"""float32 matrix products as 1 x 1 convolutions, which oneDNN computes.

torch gives plain products to MKL, which leaves AVX-512 unused on AMD processors. Zen 5 is the first
whose AVX-512 is faster than its AVX2, and there MKL has half of oneDNN's speed. With AVX2 or less,
oneDNN gains nothing, and is up to 9% slower. So nets come here only if PAYS.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.runtime.device import describe_processor

ZEN_5 = 26  # its "cpu family"


def onednn_pays(processor: Mapping[str, str], capability: str) -> bool:
    """Whether oneDNN beats MKL on this `processor`, of which torch uses the `capability`."""
    is_amd = processor.get("vendor_id") == "AuthenticAMD"
    return capability == "AVX512" and is_amd and int(processor["cpu family"]) >= ZEN_5


PAYS = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and onednn_pays(describe_processor(), torch.backends.cpu.get_cpu_capability())
)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """A 1 x 1 convolution of `x` [n, inputs, h, w] with `weight` [outputs, inputs / groups, 1, 1].

    oneDNN is asked for by name, as on one thread torch would use MKL for this as well.
    """
    if torch.compiler.is_compiling():  # the compiler picks oneDNN for any convolution
        return F.conv2d(x, weight, bias, groups=groups)
    return torch.mkldnn_convolution(x, weight, bias, (0, 0), (1, 1), (1, 1), groups)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` [..., inputs] @ `weight` [outputs, inputs].T + `bias` [outputs]."""
    row_of_pixels = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    y = pointwise(row_of_pixels, weight[..., None, None], bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))
