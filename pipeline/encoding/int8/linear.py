"""A linear layer in int8, in ONNX's standard operators. It runs only as an exported graph."""

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic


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
        step = torch.maximum(rows.amax(1) / (255 - zero), rows.amin(1) / -zero).clamp(min=1e-12)
        zeros = torch.full_like(step, zero, dtype=torch.uint8)
        as_bytes = symbolic(
            "QuantizeLinear", [rows, step, zeros], {"axis": 0}, dtype=torch.uint8, shape=rows.shape
        )
        sums = symbolic(
            "MatMulInteger",
            [as_bytes, self.weight, torch.tensor(zero, dtype=torch.uint8)],
            dtype=torch.int32,
            shape=(rows.shape[0], len(self.scale)),
        )
        return (sums.float() * self.scale * step[:, None]).unflatten(0, x.shape[:2]) + self.bias
