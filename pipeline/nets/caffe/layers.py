"""Caffe's layers as torch modules, where torch has none that computes the same."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Pair = tuple[int, int]


class LocalResponseNorm(nn.Module):
    """Normalisation across channels, several times faster than torch's layer.

    y = x s^-beta, where s = k + a B(x^2), a = alpha / size, and B sums `size` neighbouring
    channels. B is a banded 1 x 1 convolution, and its own transpose.

    Args:
        channels: those of its input.
        size, alpha, beta, k: as in Caffe. The defaults are AlexNet's and GoogLeNet's.
    """

    band: Tensor

    def __init__(
        self, channels: int, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
    ) -> None:
        super().__init__()
        self.a, self.beta, self.k = alpha / size, beta, k
        distance = torch.arange(channels) - torch.arange(channels)[:, None]
        band = (distance.abs() <= size // 2).float()[..., None, None]
        self.register_buffer("band", band, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """[n, channels, height, width] to the same shape."""
        return _Normalise.apply(x, self.band.to(x.dtype), self.a, self.beta, self.k)


class _Normalise(torch.autograd.Function):
    """LRN with its gradient written out, as autograd passes over the maps twice as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, band: Tensor, a: float, beta: float, k: float) -> Tensor:
        scaled = x * a**0.5  # before squaring, so that float16 cannot overflow
        s = F.conv2d(scaled.mul_(scaled), band, band.new_full((len(band),), k))
        if beta == 0.75:  # two roots are much faster than a general power
            root = s.rsqrt()
            power = root.sqrt().mul_(root)
        else:
            power = s.pow(-beta)
        ctx.save_for_backward(x, s, power, band)
        ctx.factor = -2 * beta * a
        return x * power

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The input's gradient from the output's, g: g s^-beta - 2 beta a x B(g y / s)."""
        x, s, power, band = ctx.saved_tensors
        direct = gradient * power
        through_neighbours = F.conv2d((direct * x).div_(s).to(band.dtype), band)
        return direct.addcmul_(x, through_neighbours, value=ctx.factor), None, None, None, None


class Pooling(nn.Module):
    """Pooling with Caffe's rounding and divisor.

    The number of windows is rounded up, but a last one that would start in the padding is left
    out. An average counts the padding, and not what overhangs it.

    Args:
        average: whether it takes the mean, or else the maximum.
        kernel: (height, width), or None for the whole map.
        stride, pad: (height, width).
        rounds_up: False for Caffe's round_mode FLOOR.
    """

    def __init__(
        self, average: bool, kernel: Pair | None, stride: Pair, pad: Pair, rounds_up: bool
    ) -> None:
        super().__init__()
        self.average, self.kernel, self.stride, self.pad = average, kernel, stride, pad
        self.rounds_up = rounds_up

    def windows(self, size: Sequence[int]) -> list[int]:
        """The (height, width) of the result, for a map of this `size`."""
        counts = self._counts(size, math.ceil if self.rounds_up else math.floor)
        if any(self.pad):
            for axis in (0, 1):
                if (counts[axis] - 1) * self.stride[axis] >= size[axis] + self.pad[axis]:
                    counts[axis] -= 1
        return counts

    def _counts(self, size: Sequence[int], rounded: Callable[[float], int]) -> list[int]:
        axes = zip(size, self.kernel or size, self.stride, self.pad, strict=True)
        return [rounded((n + 2 * pad - kernel) / stride) + 1 for n, kernel, stride, pad in axes]

    def forward(self, x: Tensor) -> Tensor:
        """[n, channels, height, width] to [n, channels, *windows]."""
        size = (x.shape[2], x.shape[3])
        kernel, (rows, columns) = self.kernel or size, self.pad
        if self.average and kernel == size and not any(self.pad):
            return x.float().mean((2, 3), keepdim=True)
        windows = self.windows(size)
        # torch and ONNX pad by half a window at most, and differ on padded overhangs.
        is_usual = 2 * rows <= kernel[0] and 2 * columns <= kernel[1]
        if is_usual and windows == self._counts(size, math.floor):
            pool = F.avg_pool2d if self.average else F.max_pool2d
            return pool(x, kernel, self.stride, self.pad)
        if any(self.pad):
            x = F.pad(x, (columns, columns, rows, rows), value=0 if self.average else -math.inf)
        if self.average:
            x = F.avg_pool2d(x, kernel, self.stride, ceil_mode=True, count_include_pad=False)
        else:
            x = F.max_pool2d(x, kernel, self.stride, ceil_mode=True)
        return x[:, :, : windows[0], : windows[1]]


class BatchNorm(nn.BatchNorm2d):
    """Batch norm without weights, for input [n, channels, ...].

    Caffe stores decayed sums of the statistics, and as `scale_factor` the like sum of ones. Here
    the statistics are kept divided by it.

    Args:
        channels, eps: as in Caffe.
        fraction: Caffe's moving_average_fraction.
        frozen: whether the stored statistics also serve in training.
    """

    scale_factor: Tensor

    def __init__(self, channels: int, eps: float, fraction: float, frozen: bool) -> None:
        super().__init__(channels, eps, 1 - fraction, affine=False)
        self.frozen = frozen
        self.register_buffer("scale_factor", torch.zeros(()))

    def train(self, mode: bool = True) -> "BatchNorm":
        """Set training `mode`, unless the layer is `frozen`."""
        return super().train(mode and not self.frozen)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        super().reset_running_stats()
        if hasattr(self, "scale_factor"):  # torch calls this before there is one
            self.scale_factor.zero_()

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The stored mean and variance, each [channels]."""
        assert self.running_mean is not None and self.running_var is not None
        return self.running_mean, self.running_var

    def forward(
        self, input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """[n, channels, ...] to the same shape. `weight` and `bias` are the next Scale's."""
        stored = self.statistics()
        if not self.training:
            return F.batch_norm(input, *stored, weight, bias, eps=self.eps)
        mean, variance = (torch.zeros_like(each) for each in stored)
        result = F.batch_norm(input, mean, variance, weight, bias, True, 1, self.eps)
        share = 1 / self.scale_factor.mul_(1 - (self.momentum or 0)).add_(1)
        stored[0].lerp_(mean, share)
        stored[1].lerp_(variance, share)
        return result


class Affine(nn.Module):
    """Caffe's Scale and Bias layers: y = `weight` * x + `bias`.

    Args:
        weight, bias: [channels], or [1] for all of them. Either may be None.
    """

    def __init__(self, weight: Tensor | None, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = None if weight is None else nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        """[n, channels, ...] to the same shape."""
        shape = (-1, *[1] * (x.ndim - 2))
        if self.weight is not None:
            x = x * self.weight.view(shape).to(x.dtype)
        return x if self.bias is None else x + self.bias.view(shape).to(x.dtype)


class Function(nn.Module):
    """A layer without weights, which applies `function` to its inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        """A tensor [n, ...], or several."""
        return self.function(*inputs)
