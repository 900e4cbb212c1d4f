"""SigLIP and DINOv2, rebuilt from blocks that merge tokens and multiply in int8."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

from pipeline.encoding.int8 import MERGES
from pipeline.encoding.int8.layers import (
    GELU_ZERO_POINT,
    Block,
    Int8Linear,
    attention_received,
    merge_tokens,
)
from pipeline.nets.base import Net, Outputs, Windows, to_rgb

CALIBRATION_IMAGES = 8


class Transformer(Net):
    """A copy of the frozen `net`, with the same outputs. `converted` gives it its blocks.

    Attributes:
        merges: the share of its tokens that a block merges, by its index; none for the last.
    """

    is_convolutional = False
    has_class_token = False
    outputs: tuple[str, ...]

    def __init__(self, net: Net) -> None:
        super().__init__(net.config)
        self.blocks: Any = nn.ModuleList()
        self.merges: dict[int, float] = {}

    @staticmethod
    def copy_blocks(net: Any) -> Iterator[Block]:
        """The blocks of `net`, one at a time, so that only one is held twice in float32."""
        raise NotImplementedError

    def embed(self, x: Tensor) -> Tensor:
        """Normalised [n, 3, size, size] to tokens [n, tokens, dim]."""
        raise NotImplementedError

    def pool(self, tokens: Tensor, sizes: Tensor) -> Outputs:
        """The last block's `tokens` [n, tokens, dim], of `sizes` [n, tokens, 1], to the outputs."""
        raise NotImplementedError

    def quantise_pooling(self) -> None:
        """Replace the large layers of `pool`, if it has any, by int8 ones."""

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, size, size] in 0..1 to [n, dim] by name. `windows` is unused."""
        x, sizes = self.embed(self.normalise(rgb)), None
        for index, block in enumerate(self.blocks):
            x, attention = block.attend(x, sizes)
            if count := round(self.merges.get(index, 0) * x.shape[1]):
                importance = attention_received(attention)
                if self.has_class_token:  # it stays first, and whole
                    importance = F.pad(importance[:, 1:], (1, 0), value=1e30)
                keys = self.blocks[index + 1].norm1(x)  # the tokens as the next block sees them
                sizes = torch.ones_like(x[..., :1]) if sizes is None else sizes
                x, sizes = merge_tokens(x, sizes, keys, importance, count)
            x = block.feed_forward(x)
        return self.pool(x, torch.ones_like(x[..., :1]) if sizes is None else sizes)


class Siglip(Transformer):
    """SigLIP's image tower: the backbone `net`."""

    outputs = ("feature",)
    probes: Tensor
    to_value: Tensor
    value_bias: Tensor

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        trunk, attention = net.trunk, net.trunk.head.attention
        self.embeddings, self.norm, self.projection, self.mlp_norm, self.mlp = deepcopy(
            (
                trunk.embeddings,
                trunk.post_layernorm,
                attention.out_proj,
                trunk.head.layernorm,
                trunk.head.mlp,
            )
        )
        # Pooling has one fixed query q, so no token x needs a key: q . (K x) = (K' q) . x.
        by_head = (3, attention.num_heads, -1)
        to_query, to_key, to_value = attention.in_proj_weight.unflatten(0, by_head)
        query_bias, _, value_bias = attention.in_proj_bias.unflatten(0, by_head)
        query = (to_query @ trunk.head.probe.flatten() + query_bias) * attention.head_dim**-0.5
        self.register_buffer("probes", (query[:, None] @ to_key)[:, 0])  # [heads, dim]
        self.register_buffer("to_value", to_value.mT.contiguous())
        self.register_buffer("value_bias", value_bias.clone())

    @staticmethod
    def copy_blocks(net: Any) -> Iterator[Block]:
        """The blocks of `net`, with the layers for queries, keys and values joined."""
        for layer in map(deepcopy, net.trunk.encoder.layers):
            attention, mlp = layer.self_attn, layer.mlp
            qkv = _joined(attention.q_proj, attention.k_proj, attention.v_proj)
            norms = layer.layer_norm1, layer.layer_norm2
            linears = qkv, attention.out_proj, mlp.fc1, mlp.fc2
            yield Block(norms, linears, attention.num_heads, "tanh")

    def embed(self, x: Tensor) -> Tensor:
        """Normalised [n, 3, size, size] to tokens [n, tokens, dim]."""
        return self.embeddings(x)

    def pool(self, tokens: Tensor, sizes: Tensor) -> Outputs:
        """Attention pooling, as `feature`. Values are linear, so tokens are averaged first."""
        x = self.norm(tokens)
        means = (self.probes @ x.mT + sizes.log().mT).softmax(2) @ x  # [n, heads, dim]
        values = (means.transpose(0, 1) @ self.to_value).transpose(0, 1) + self.value_bias
        pooled = self.projection(values.flatten(1))[:, None]
        return {"feature": (pooled + self.mlp(self.mlp_norm(pooled)))[:, 0]}

    def quantise_pooling(self) -> None:
        """Put the pooling MLP in int8, as it would otherwise be a sixth of the file."""
        mlp = self.mlp
        mlp.fc1, mlp.fc2 = Int8Linear(mlp.fc1), Int8Linear(mlp.fc2, GELU_ZERO_POINT)


class Dinov2(Transformer):
    """timm's ViT with a class token and layer scales: the backbone `net`."""

    has_class_token = True
    outputs = ("patches", "feature")

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        self.patches, self.class_token, self.positions, self.norm = deepcopy(
            (net.trunk.patch_embed, net.trunk.cls_token, net.trunk.pos_embed, net.trunk.norm)
        )

    @staticmethod
    def copy_blocks(net: Any) -> Iterator[Block]:
        """The blocks of `net`, with their layer scales folded in."""
        for block in map(deepcopy, net.trunk.blocks):
            attention, mlp = block.attn, block.mlp
            for layer, layer_scale in ((attention.proj, block.ls1), (mlp.fc2, block.ls2)):
                layer.weight *= layer_scale.gamma[:, None]
                layer.bias *= layer_scale.gamma
            linears = attention.qkv, attention.proj, mlp.fc1, mlp.fc2
            yield Block((block.norm1, block.norm2), linears, attention.num_heads, "none")

    def embed(self, x: Tensor) -> Tensor:
        """Normalised [n, 3, size, size] to the class token and the patches: [n, tokens, dim]."""
        class_tokens = self.class_token.expand(x.shape[0], -1, -1)
        return torch.cat([class_tokens, self.patches(x)], 1) + self.positions

    def pool(self, tokens: Tensor, sizes: Tensor) -> Outputs:
        """The class token as `feature`, and the mean patch as `patches`."""
        x, shares = self.norm(tokens), F.normalize(sizes[:, 1:], p=1, dim=1)
        return {"patches": (shares.mT @ x[:, 1:])[:, 0], "feature": x[:, 0]}


@torch.no_grad()
def converted(net: Net, int8: bool = True) -> Transformer:
    """A copy of `net` that merges tokens. With `int8` it can only be exported to ONNX."""
    transformer = Siglip(net) if net.config.siglip else Dinov2(net)
    images = [dead_leaves(seed, net.config.size) for seed in range(CALIBRATION_IMAGES)]
    rgb = to_rgb(torch.stack(list(map(torch.from_numpy, images))))
    x = transformer.embed(transformer.normalise(rgb))
    for block in transformer.copy_blocks(net):
        x = block.smooth(x)
        if int8:
            block.quantise()
        transformer.blocks.append(block)
    if int8:
        transformer.quantise_pooling()
    transformer.merges = MERGES[net.config.arch]
    return transformer.eval().requires_grad_(False)


def _joined(*layers: nn.Linear) -> nn.Linear:
    weight = torch.cat([layer.weight for layer in layers])
    joined = nn.Linear(weight.shape[1], len(weight), device="meta")
    joined.weight = nn.Parameter(weight)
    joined.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    return joined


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
