"""A transformer block that takes merged tokens, and whose linear layers can become int8."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.encoding.int8.linear import Int8Linear

GELU_ZERO_POINT = 32  # GELU is never below -0.17, so most of the bytes go to positive values


class Block(nn.Module):
    """A pre-norm block, in two halves so that tokens can be merged in between.

    It takes its layers over, and changes them.

    Args:
        norms: the layer norms before the attention and before the MLP.
        linears: queries, keys and values in one layer; the projection; the MLP's two layers.
        heads: the number of attention heads.
        gelu: "none" for the exact GELU, or "tanh".
    """

    def __init__(
        self,
        norms: Sequence[nn.LayerNorm],
        linears: Sequence[nn.Linear],
        heads: int,
        gelu: str,
    ) -> None:
        super().__init__()
        self.norm1, self.norm2 = norms
        names = "qkv", "proj", "fc1", "fc2"
        self.layers: Any = nn.ModuleDict(dict(zip(names, linears, strict=True)))
        self.heads, self.gelu = heads, gelu
        qkv, width = linears[0], linears[0].in_features
        qkv.weight[:width] *= (width / heads) ** -0.5
        qkv.bias[:width] *= (width / heads) ** -0.5

    def attend(self, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The tokens `x` [n, tokens, dim] after attention, and that attention.

        Args:
            x: the tokens.
            sizes: [n, tokens, 1], how many patches each stands for, once some are merged.
        """
        qkv = self.layers["qkv"](self.norm1(x)).unflatten(2, (3 * self.heads, -1))
        queries, keys, values = qkv.transpose(1, 2).chunk(3, 1)
        scores = queries @ keys.mT
        if sizes is not None:  # a merged token draws the attention of all its patches
            scores = scores + sizes.log().mT[:, None]
        attention = scores.softmax(3)  # [n, heads, tokens, tokens]
        return x + self.layers["proj"]((attention @ values).transpose(1, 2).flatten(2)), attention

    def feed_forward(self, x: Tensor) -> Tensor:
        """The tokens `x` [n, tokens, dim] after the MLP."""
        hidden = F.gelu(self.layers["fc1"](self.norm2(x)), approximate=self.gelu)
        return x + self.layers["fc2"](hidden)

    def smooth(self, x: Tensor) -> Tensor:
        """Even out the channels of three layers' inputs, as they are for the tokens `x`.

        The block computes the same afterwards. Returns its output for `x`, with nothing merged.
        """
        qkv, proj, fc1 = (self.layers[name] for name in ("qkv", "proj", "fc1"))
        inputs: dict[nn.Module, list[Tensor]] = {qkv: [], proj: [], fc1: []}
        hooks = [
            layer.register_forward_pre_hook(lambda layer, given: inputs[layer].append(given[0][0]))
            for layer in inputs
        ]
        x = torch.cat([self.feed_forward(self.attend(picture)[0]) for picture in x.split(1)])
        for hook in hooks:
            hook.remove()
        width = x.shape[2]
        # Each row of attention sums to 1, so shifting the values shifts its result.
        _smooth(qkv.weight[-width:], qkv.bias[-width:], proj, inputs[proj])
        _smooth(self.norm1.weight[:, None], self.norm1.bias, qkv, inputs[qkv])
        _smooth(self.norm2.weight[:, None], self.norm2.bias, fc1, inputs[fc1])
        return x

    def quantise(self) -> None:
        """Replace the linear layers by int8 ones."""
        for name, layer in self.layers.items():
            self.layers[name] = Int8Linear(layer, GELU_ZERO_POINT if name == "fc2" else 128)


def _smooth(weight: Tensor, bias: Tensor, layer: nn.Linear, inputs: list[Tensor]) -> None:
    """SmoothQuant (Xiao and others, arXiv 2211.10438), with the channels' means taken out too.

    W x + b = (W s) ((x - m) / s) + (W m + b). The shift and the division go into the `weight`
    [channels, any] and `bias` that make x, and the rest into the `layer` that reads it.
    """
    rows = torch.cat(inputs)
    mean = rows.mean(0)
    # Each token has its own scale, so a few huge tokens must not outweigh the others.
    spread = F.normalize(rows - mean, dim=1).norm(dim=0).clamp(min=1e-6)
    scale = (spread / layer.weight.norm(dim=0).clamp(min=1e-6)).sqrt()
    layer.bias.add_(layer.weight @ mean)
    layer.weight.mul_(scale)
    weight.div_(scale[:, None])
    bias.sub_(mean).div_(scale)
