"""A transformer's blocks as plain weights, with the channels of their inputs evened out.

This is SmoothQuant (Xiao and others, arXiv 2211.10438), with the channels' means taken out too.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

from pipeline.nets.base import Net, to_rgb

CALIBRATION_IMAGES = 8


class Affine(NamedTuple):
    """The `weight` of a linear layer, [outputs, inputs], or of a norm, [dim]; and the `bias`."""

    weight: Tensor
    bias: Tensor


class Block(NamedTuple):
    """A pre-norm block. `qkv` makes queries, keys and values, in that order."""

    norm1: Affine
    qkv: Affine
    proj: Affine
    norm2: Affine
    fc1: Affine
    fc2: Affine


def affine(*layers: Any, scale: Any = 1) -> Affine:
    """A copy of the weights of `layers`, joined, with each output times its `scale`."""
    weight, bias = (torch.cat([getattr(each, part) for each in layers]) for part in Affine._fields)
    return Affine((weight.t() * scale).t(), bias * scale)


def smoothed(net: Net, blocks: Iterator[Block], readers: Sequence[nn.Module]) -> Iterator[Block]:
    """The `blocks` of `net`, which compute the same afterwards.

    `readers` are the layers of `net` that read the inputs of qkv, proj and fc1, block by block.
    """
    statistics = []

    def measure(_layer: nn.Module, given: tuple[Tensor]) -> None:
        mean = (rows := given[0].flatten(0, 1)).mean(0)
        # Each token has its own step, so a few huge tokens must not outweigh the others.
        statistics.append((mean, F.normalize(rows - mean, dim=1).norm(dim=0).clamp(min=1e-6)))

    images = [dead_leaves(seed, net.config.size) for seed in range(CALIBRATION_IMAGES)]
    with ExitStack() as hooks:
        for layer in readers:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        net(to_rgb(torch.from_numpy(np.stack(images))))
    for n, block in enumerate(blocks):
        of_qkv, of_proj, of_fc1 = statistics[3 * n : 3 * n + 3]
        # Each row of attention sums to 1, so shifting the values shifts its result.
        _smooth(Affine(*(part.chunk(3)[2] for part in block.qkv)), block.proj, *of_proj)
        _smooth(block.norm1, block.qkv, *of_qkv)
        _smooth(block.norm2, block.fc1, *of_fc1)
        yield block


def _smooth(maker: Affine, reader: Affine, mean: Tensor, spread: Tensor) -> None:
    """W x + b = (W s) ((x - m) / s) + (W m + b), where `maker` makes x and `reader` is W and b."""
    scale = (spread / reader.weight.norm(dim=0).clamp(min=1e-6)).sqrt()
    reader.bias.add_(reader.weight @ mean)
    reader.weight.mul_(scale)
    maker.weight.t().div_(scale)
    maker.bias.sub_(mean).div_(scale)


def dead_leaves(seed: int, side: int) -> np.ndarray:
    """A generated image with a photograph's statistics, for calibration: uint8 [side, side, 3].

    Shapes of every size hide one another (the dead leaves model: Lee and others, IJCV 2001).
    """
    random = np.random.default_rng(seed)
    large = 2 * side  # drawn at twice the size, for smooth edges
    palette = random.uniform(0, 255, (8, 1)) + random.normal(0, random.uniform(5, 50), (8, 3))
    n_shapes = int(10 ** random.uniform(1.5, 3.5))
    radii = 0.6 * large / np.sqrt(np.sort(random.uniform(1, 3 * n_shapes, n_shapes)))

    def colour() -> tuple[int, ...]:
        return tuple((random.choice(palette) + random.normal(0, 20)).clip(0, 255).astype(int))

    image = Image.new("RGB", (large, large), colour())
    draw = ImageDraw.Draw(image)
    for radius in radii:
        centre, extent = random.uniform(0, large, 2), radius * random.lognormal(0, 0.6, 2)
        if (shape := random.integers(3)) == 2:
            draw.polygon((centre + random.normal(0, radius, (3, 2))).ravel().tolist(), colour())
        else:
            (draw.ellipse, draw.rectangle)[shape]([*centre - extent, *centre + extent], colour())
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 2)))
    pixels = np.array(image.resize((side, side), Image.Resampling.BICUBIC), np.float32)
    for cells in (3, 8, 24, 75, side):  # shading and grain
        noise = random.normal(0, random.uniform(0, 40) / cells**0.4, (cells, cells))
        smooth = Image.fromarray(noise.astype(np.float32)).resize((side, side))
        pixels += np.asarray(smooth)[..., None]
    return pixels.clip(0, 255).astype(np.uint8)
