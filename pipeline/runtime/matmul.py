"""float32 matrix products as 1 x 1 convolutions, which oneDNN computes.

torch gives plain products to MKL, which leaves AVX-512 unused on AMD processors and then has half
of oneDNN's speed. With AVX2 alone the two are within 4% of each other on nets, and oneDNN takes up
to three times as long on the SVM's wide products. Callers come here only if PAYS.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PAYS = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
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
