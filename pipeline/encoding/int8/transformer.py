"""SigLIP and DINOv2 as ONNX graphs that merge tokens and multiply in int8.

The graph is written operator by operator, as tracing it would take ten times as long. Tokens are
[tokens, n, dim]: in that order, ONNX Runtime multiplies the heads without copying them.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto, helper
from torch import Tensor, nn

from pipeline.encoding.int8 import MERGES
from pipeline.encoding.int8.layers import Graph, merge_tokens, products
from pipeline.encoding.int8.smoothing import Affine, Block, affine, smoothed
from pipeline.encoding.onnx_graph import OPSET
from pipeline.nets.base import Net


class Transformer:
    """Writes the frozen `net` into the graph `g`. A subclass knows where its layers are."""

    gelu: str  # "none" for the exact GELU, or "tanh"
    has_class_token: bool
    patches: Any  # the convolution that makes the tokens
    positions: Tensor  # [tokens, dim], with any class token added
    heads: int
    last_norm: nn.LayerNorm
    readers: Sequence[nn.Module]  # as `smoothed` takes them

    def __init__(self, net: Net) -> None:
        self.net, self.g = net, Graph()

    def blocks(self) -> Iterator[Block]:
        """Copies of the blocks, one at a time, so that few are held twice in float32."""
        raise NotImplementedError

    def pool(self, x: str, sizes: str) -> dict[str, str]:
        """The last norm's tokens `x` [n, tokens, dim], of `sizes` [n, tokens, 1], to [n, dim]."""
        raise NotImplementedError

    def write(self, crops: str) -> dict[str, str]:
        """uint8 `crops` [n, size, size, 3] to the net's outputs."""
        g, x, total, sizes = self.g, self.embed(crops), len(self.positions), ""
        blocks: Any = chain(smoothed(self.net, self.blocks(), self.readers), [None])
        for index, (block, following) in enumerate(pairwise(blocks)):
            x, attention = self.attend(x, block, sizes)
            if count := round(MERGES[self.net.config.arch].get(index, 0) * total):
                # The attention that each token receives. ONNX Runtime's own sum is far slower.
                rows = g.Reshape(attention, [0, -1, total])
                importance = g.Reshape(g.MatMul(np.ones((1, self.heads * total)), rows), [0, -1, 1])
                x = self.swap(x)
                sizes = sizes or self.ones(x)
                if self.has_class_token:  # it stays first, and whole
                    importance = g.Add(importance, 1e30 * np.eye(total, 1))
                keys = self.norm(x, following.norm1)  # the tokens as the next block sees them
                x, sizes = merge_tokens(g, x, sizes, keys, importance, total, count)
                x, total = self.swap(x), total - count
            x = self.feed_forward(x, block.norm2, block.fc1, block.fc2)
        x = self.norm(self.swap(x), affine(self.last_norm))
        return self.pool(x, sizes or self.ones(x))

    def embed(self, crops: str) -> str:
        """uint8 `crops` [n, size, size, 3] to tokens [tokens, n, dim]."""
        g, net, layer = self.g, self.net, self.patches
        rgb = g.Transpose(g.Cast(crops, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
        bias = layer.bias - (layer.weight * net.mean / net.std).sum((1, 2, 3))
        maps = g.Conv(rgb, layer.weight / (255 * net.std), bias, strides=layer.stride)
        x = g.Transpose(g.Reshape(maps, [0, 0, -1]), perm=[2, 0, 1])
        if self.has_class_token:
            x = g.Pad(x, [1, 0, 0, 0, 0, 0])
        return g.Add(x, self.positions[:, None])

    def attend(self, x: str, block: Block, sizes: str) -> tuple[str, str]:
        """The tokens `x` after the attention of `block`, and that: [n, heads, tokens, tokens]."""
        g, factor = self.g, (len(block.proj.weight) / self.heads) ** -0.5
        to_query, to_key, to_value = block.qkv.weight.chunk(3)
        query_bias, _, value_bias = block.qkv.bias.chunk(3)  # the keys' changes no softmax
        parts = products(g, self.norm(x, block.norm1), [to_query * factor, to_key, to_value])
        parts[0] = g.Add(parts[0], query_bias * factor)
        queries, keys, values = (
            g.Transpose(g.Reshape(part, [0, 0, self.heads, -1]), perm=order)
            for part, order in zip(parts, ([1, 2, 0, 3], [1, 2, 3, 0], [1, 2, 0, 3]), strict=True)
        )
        scores = g.MatMul(queries, keys)
        if sizes:  # a merged token draws the attention of all its patches
            scores = g.Add(scores, g.Reshape(g.Log(sizes), [0, 1, 1, -1]))
        attention = g.Softmax(scores, axis=3)
        mixed = g.Reshape(g.Transpose(g.MatMul(attention, values), perm=[2, 0, 1, 3]), [0, 0, -1])
        proj = Affine(block.proj.weight, block.proj.bias + block.proj.weight @ value_bias)
        return g.Add(x, self.linear(mixed, proj)), attention

    def feed_forward(self, x: str, norm: Affine, fc1: Affine, fc2: Affine) -> str:
        """The tokens `x` after the MLP of these layers."""
        hidden = self.g.Gelu(self.linear(self.norm(x, norm), fc1), approximate=self.gelu)
        return self.g.Add(x, self.linear(hidden, fc2, after_gelu=True))

    def linear(self, x: str, layer: Affine, after_gelu: bool = False) -> str:
        """`layer` on `x`, in int8."""
        return self.g.Add(*products(self.g, x, [layer.weight], after_gelu), layer.bias)

    def norm(self, x: str, layer: Affine) -> str:
        """The layer norm `layer` on `x`."""
        return self.g.LayerNormalization(x, *layer, epsilon=self.last_norm.eps)

    def swap(self, x: str) -> str:
        """`x` with the first two of its three axes exchanged."""
        return self.g.Transpose(x, perm=[1, 0, 2])

    def ones(self, x: str) -> str:
        """The sizes [n, tokens, 1] of the tokens `x` [n, tokens, dim], if none is merged."""
        return self.g.Expand(1.0, self.g.Concat(self.g.Shape(x, end=2), [1], axis=0))


class Siglip(Transformer):
    """SigLIP's image tower: the backbone `net`."""

    gelu, has_class_token = "tanh", False

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        embeddings, self.layers = net.trunk.embeddings, net.trunk.encoder.layers
        self.patches, self.head = embeddings.patch_embedding, net.trunk.head
        self.positions = embeddings.position_embedding.weight
        self.heads, self.last_norm = self.head.attention.num_heads, net.trunk.post_layernorm
        names = "self_attn.q_proj", "self_attn.out_proj", "mlp.fc1"
        self.readers = [block.get_submodule(name) for block in self.layers for name in names]

    def blocks(self) -> Iterator[Block]:
        """The blocks, with the layers for queries, keys and values joined."""
        for block in self.layers:
            attention, mlp = block.self_attn, block.mlp
            qkv = affine(attention.q_proj, attention.k_proj, attention.v_proj)
            others = attention.out_proj, block.layer_norm2, mlp.fc1, mlp.fc2
            yield Block(affine(block.layer_norm1), qkv, *map(affine, others))

    def pool(self, x: str, sizes: str) -> dict[str, str]:
        """Attention pooling, as `feature`. Values are linear, so tokens are averaged first."""
        g, head, by_head = self.g, self.head, (3, self.heads, -1)
        to_query, to_key, to_value = head.attention.in_proj_weight.unflatten(0, by_head)
        query_bias, _, value_bias = head.attention.in_proj_bias.unflatten(0, by_head)
        query = (to_query @ head.probe.flatten() + query_bias) * head.attention.head_dim**-0.5
        # There is one fixed query q, so no token x needs a key: q . (K x) = (K' q) . x.
        scores = g.Add(g.MatMul(x, (query[:, None] @ to_key)[:, 0].T), g.Log(sizes))
        means = g.MatMul(g.Softmax(g.Transpose(scores, perm=[0, 2, 1]), axis=2), x)
        values = g.Add(self.swap(g.MatMul(self.swap(means), to_value.mT)), value_bias)
        pooled = g.Gemm(g.Flatten(values), *affine(head.attention.out_proj), transB=1)
        mlp = map(affine, (head.layernorm, head.mlp.fc1, head.mlp.fc2))
        return {"feature": self.feed_forward(pooled, *mlp)}


class Dinov2(Transformer):
    """timm's ViT with a class token and layer scales: the backbone `net`."""

    gelu, has_class_token = "none", True

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        trunk, self.layers = net.trunk, net.trunk.blocks
        self.patches, self.positions = trunk.patch_embed.proj, trunk.pos_embed[0].clone()
        self.positions[0] += trunk.cls_token.flatten()
        self.heads, self.last_norm = self.layers[0].attn.num_heads, trunk.norm
        names = "attn.qkv", "attn.proj", "mlp.fc1"
        self.readers = [block.get_submodule(name) for block in self.layers for name in names]

    def blocks(self) -> Iterator[Block]:
        """The blocks, with their layer scales folded in."""
        for block in self.layers:
            proj = affine(block.attn.proj, scale=block.ls1.gamma)
            fc1, fc2 = affine(block.mlp.fc1), affine(block.mlp.fc2, scale=block.ls2.gamma)
            norm1, qkv, norm2 = map(affine, (block.norm1, block.attn.qkv, block.norm2))
            yield Block(norm1, qkv, proj, norm2, fc1, fc2)

    def pool(self, x: str, sizes: str) -> dict[str, str]:
        """The mean patch as `patches`, and the class token as `feature`."""
        g, patches = self.g, len(self.positions) - 1
        total = g.Flatten(g.MatMul(g.Transpose(sizes, perm=[0, 2, 1]), x))
        class_token = g.Gather(x, 0, axis=1)
        return {"patches": g.Div(g.Sub(total, class_token), float(patches)), "feature": class_token}


@torch.no_grad()
def int8_graph(net: Net) -> ModelProto:
    """`net` as a graph from `crops`, uint8 [batch, size, size, 3], to its outputs [batch, dim]."""
    transformer = Siglip(net) if net.config.siglip else Dinov2(net)
    g, size, width = transformer.g, net.config.size, transformer.positions.shape[1]
    outputs, declare = transformer.write("crops"), helper.make_tensor_value_info
    g.nodes += [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
    inputs = [declare("crops", TensorProto.UINT8, ["batch", size, size, 3])]
    results = [declare(name, TensorProto.FLOAT, ["batch", width]) for name in outputs]
    graph = helper.make_graph(g.nodes, net.config.arch, inputs, results, g.weights)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
