"""The layers of an int8 transformer: linear layers, smoothed blocks and token merging."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.onnx.ops import symbolic

GELU_ZERO_POINT = 32  # GELU is never below -0.17, so most of the bytes go to positive values


def quantise_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` [outputs, inputs] as int8, and the scale [outputs] of each row.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, which saturate
    unless 255 |w1 + w2| < 2^15. Bounding the pairs' sums keeps most of the eighth bit, which the
    usual bound of 63 on each weight gives up.
    """
    pairs = weight.unflatten(1, (-1, 2)).sum(2)
    largest = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1))
    scale = (largest / 127).clamp(min=torch.finfo().tiny)  # rounding can make a pair's sum 128
    return (weight / scale[:, None]).round().to(torch.int8), scale


class Int8Linear(nn.Module):
    """`layer`, with a scale for each output and for each token. No token affects another.

    It is written in ONNX's standard operators, and runs only as an exported graph.

    Args:
        layer: the float32 layer.
        zero_point: the byte that stands for 0. It divides the range between the signs.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Linear, zero_point: int = 128) -> None:
        super().__init__()
        weight, scale = quantise_weights(layer.weight.detach())
        self.register_buffer("weight", weight.T.contiguous())
        self.register_buffer("scale", scale)
        self.register_buffer("bias", layer.bias.detach().clone())
        self.zero_point = zero_point

    def forward(self, x: Tensor) -> Tensor:
        """[n, tokens, inputs] to [n, tokens, outputs]."""
        rows, zero = x.flatten(0, 1), self.zero_point
        zero_byte = torch.tensor(zero, dtype=torch.uint8)
        step = torch.maximum(rows.amax(1) / (255 - zero), rows.amin(1) / -zero).clamp(min=1e-12)
        inputs = [rows, step, torch.full_like(step, zero, dtype=torch.uint8)]
        if isinstance(x.shape[0], torch.SymInt):
            # With a batch of any size, OpenVINO returns no rows for a scale on each row. Dividing
            # first gives the same bytes. A graph of a fixed batch size saves that pass.
            inputs = [rows / step[:, None], torch.tensor(1.0), zero_byte]
        as_bytes = symbolic(
            "QuantizeLinear", inputs, {"axis": 0}, dtype=torch.uint8, shape=rows.shape
        )
        sums = symbolic(
            "MatMulInteger",
            [as_bytes, self.weight, zero_byte],
            dtype=torch.int32,
            shape=(rows.shape[0], len(self.scale)),
        )
        return (sums.float() * self.scale * step[:, None]).unflatten(0, x.shape[:2]) + self.bias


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
        x = torch.cat([self.feed_forward(self.attend(image)[0]) for image in x.split(1)])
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


def merge_tokens(
    tokens: Tensor, sizes: Tensor, keys: Tensor, importance: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Average `count` of the even tokens into the odd token that each is most like.

    This is token merging (Bolya and others, arXiv 2210.09461). Unlike the paper, it weighs each
    distance by the token's importance, which lessens the error. The even token that would cost
    the most to merge comes first in the result.

    Args:
        tokens: [n, tokens, dim].
        sizes: [n, tokens, 1], how many patches each token stands for.
        keys: [n, tokens, any], by whose cosines tokens are compared.
        importance: [n, tokens], positive.
        count: how many tokens go.

    Returns:
        The tokens [n, tokens - count, dim], and their sizes.
    """
    keys = F.normalize(keys, dim=2)
    cosines, nearest = (keys[:, ::2] @ keys[:, 1::2].mT).max(2)
    costs = (1 + 1e-4 - cosines) * importance[:, ::2]  # the 1e-4 keeps rounding from giving 0
    order = costs.topk(costs.shape[1]).indices
    kept, merged = order[:, :-count], order[:, -count:]
    odd = torch.arange(tokens.shape[1] // 2)[:, None]
    into = (nearest.gather(1, merged)[:, None] == odd).float()  # [n, odd tokens, count]

    moved = into * _rows(sizes, 2 * merged).mT
    new_sizes = sizes[:, 1::2] + moved.sum(2, keepdim=True)
    means = tokens[:, 1::2] * (sizes[:, 1::2] / new_sizes)
    means = means + (moved / new_sizes) @ _rows(tokens, 2 * merged)
    return (
        torch.cat([_rows(tokens, 2 * kept), means], 1),
        torch.cat([_rows(sizes, 2 * kept), new_sizes], 1),
    )


def _rows(values: Tensor, indices: Tensor) -> Tensor:
    """`values` [n, tokens, dim] at `indices` [n, count]. Whole rows are copied, unlike `gather`."""
    starts = torch.arange(values.shape[0])[:, None] * values.shape[1]
    return F.embedding(indices + starts, values.flatten(0, 1))


def attention_received(attention: Tensor) -> Tensor:
    """`attention` [n, heads, tokens, tokens], summed over heads and queries: [n, tokens]."""
    rows = attention.flatten(1, 2)
    return (torch.ones(1, rows.shape[1]) @ rows)[:, 0]  # ONNX Runtime's own sum is far slower
