"""The layers of an int8 transformer in ONNX's standard operators: products and token merging."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

GELU_LEAST, GELU_ZERO_POINT = -0.17, 32  # so most of the bytes go to positive values


class Graph:
    """Nodes and weights. `graph.Add(x, 1.0)` appends that operator, and names its result."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return partial(self._append, operator)

    def _append(self, operator: str, *inputs: Any, results: int = 1, **attributes: Any) -> Any:
        names = [f"{operator}{len(self.nodes)}_{n}" for n in range(results)]
        given = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, given, names, **attributes))
        return names if results > 1 else names[0]

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name


def quantise_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` [outputs, inputs] as int8, and the scale [outputs] of each row.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, which saturate
    unless 255 |w1 + w2| < 2^15. Bounding the pairs' sums keeps most of the eighth bit, which the
    usual bound of 63 on each weight gives up.
    """
    pairs = weight[:, ::2] + weight[:, 1::2]
    largest = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1))
    scale = (largest / 127).clamp(min=torch.finfo().tiny)  # rounding can make a pair's sum 128
    return (weight / scale[:, None]).round().to(torch.int8), scale


def products(g: Graph, x: str, weights: Sequence[Tensor], after_gelu: bool = False) -> list[str]:
    """`x` [..., inputs] times each of `weights` [outputs, inputs] in int8, in the graph `g`.

    Each token has its own step, so no token affects another. `after_gelu` says where `x` is from.
    """
    zero = GELU_ZERO_POINT if after_gelu else 128
    step = g.Div(g.ReduceMax(x if after_gelu else g.Abs(x), [-1]), 255.0 - zero)
    step = g.Max(step, -GELU_LEAST / zero if after_gelu else 1e-12)
    # Scaled first, as OpenVINO returns no rows for a QuantizeLinear with a step for each row.
    as_bytes = g.QuantizeLinear(g.Mul(x, g.Reciprocal(step)), 1.0, np.uint8(zero))
    results = []
    for integers, scale in map(quantise_weights, weights):
        # Runtimes fuse a product of two DequantizeLinear into one product of integers.
        weight = g.DequantizeLinear(integers.T, scale, np.zeros(len(scale), np.int8), axis=1)
        sums = g.MatMul(g.DequantizeLinear(as_bytes, 1.0, np.uint8(zero)), weight)
        results.append(g.Mul(sums, step))
    return results


def merge_tokens(
    g: Graph, tokens: str, sizes: str, keys: str, importance: str, total: int, count: int
) -> tuple[str, str]:
    """Average `count` of the even tokens into the odd token that each is most like.

    This is token merging (Bolya and others, arXiv 2210.09461). Unlike the paper, it weighs each
    distance by the token's importance, which lessens the error. The even token that would cost
    the most to merge comes first in the result.

    Args:
        g: the graph.
        tokens: [n, total, dim].
        sizes: [n, total, 1], how many patches each token stands for.
        keys: [n, total, any], by whose cosines tokens are compared.
        importance: [n, total, 1], positive.
        total: how many tokens there are.
        count: how many go.

    Returns:
        The tokens [n, total - count, dim], and their sizes.
    """

    def every_other(values: str, start: int) -> str:
        return g.Gather(values, np.arange(start, total, 2), axis=1)

    def rows(values: str, even: str) -> str:
        return g.GatherND(values, g.Mul(even, 2), batch_dims=1)

    keys, n_even = g.Div(keys, g.Max(g.ReduceL2(keys, [2]), 1e-12)), (total + 1) // 2
    cosines = g.MatMul(every_other(keys, 0), g.Transpose(every_other(keys, 1), perm=[0, 2, 1]))
    # The 1e-4 keeps rounding from giving 0.
    costs = g.Mul(g.Sub(1 + 1e-4, g.ReduceMax(cosines, [2])), every_other(importance, 0))
    order = g.TopK(costs, [n_even], axis=1, results=2)[1]
    kept, merged = g.Split(order, [n_even - count, count], axis=1, results=2)
    nearest = g.GatherND(g.ArgMax(cosines, axis=2), merged, batch_dims=1)
    into = g.Cast(g.Equal(nearest, np.arange(total // 2)), to=TensorProto.FLOAT)
    moved = g.Transpose(g.Mul(into, rows(sizes, merged)), perm=[0, 2, 1])  # [n, odd, count]

    odd_sizes = every_other(sizes, 1)
    new_sizes = g.Add(odd_sizes, g.ReduceSum(moved, [2]))
    own = g.Mul(every_other(tokens, 1), g.Div(odd_sizes, new_sizes))
    means = g.Add(own, g.MatMul(g.Div(moved, new_sizes), rows(tokens, merged)))
    return (
        g.Concat(rows(tokens, kept), means, axis=1),
        g.Concat(rows(sizes, kept), new_sizes, axis=1),
    )
