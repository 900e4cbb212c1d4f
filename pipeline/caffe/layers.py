"""Caffe's local response normalisation, several times faster than torch's layer.

y = x s^-0.75, where s = 1 + a B(x^2), a = 1e-4 / 5, and B sums five neighbouring channels.
B is a banded 1 x 1 convolution, and its own transpose.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_A = 1e-4 / 5


class LocalResponseNorm(nn.Module):
    """Normalisation across `channels`, with GoogLeNet's size 5, alpha 1e-4 and beta 0.75."""

    band: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        distance = torch.arange(channels) - torch.arange(channels)[:, None]
        band = (distance.abs() <= 2).float()[..., None, None]
        self.register_buffer("band", band, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """[n, channels, height, width] to the same shape."""
        return _Normalise.apply(x, self.band.to(x.dtype))


class _Normalise(torch.autograd.Function):
    """These are the net's largest maps, and autograd would pass over them twice as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, band: Tensor) -> Tensor:
        scaled = x * _A**0.5  # before squaring, so that float16 cannot overflow
        s = F.conv2d(scaled.mul_(scaled), band, band.new_ones(len(band)))
        root = s.rsqrt()
        power = root.sqrt().mul_(root)
        ctx.save_for_backward(x, s, power, band)
        return x * power

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """g s^-0.75 - 1.5 a x B(g y / s)"""
        x, s, power, band = ctx.saved_tensors
        direct = gradient * power
        through_neighbours = F.conv2d((direct * x).div_(s).to(band.dtype), band)
        return direct.addcmul_(x, through_neighbours, value=-1.5 * _A), None
