"""SigLIP's image tower as a frozen net, and the blocks that its text tower has too.

Zhai, Mustafa, Kolesnikov and Beyer, arXiv 2303.15343; SigLIP 2: Tschannen and others, 2502.14786.

The layers are torch's own, as importing transformers would take longer than most commands. They
have the names and the order of transformers' layers, on which a net's id depends.
"""

import json
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor, nn

from pipeline.config.registry import register_backbone
from pipeline.config.schema import NetSpec
from pipeline.downloads.hub_client import model_file
from pipeline.nets.backbone import Backbone, State
from pipeline.nets.base import ModelConfig, Outputs, Windows, tokens_as_map
from pipeline.nets.checkpoints import Checkpoint
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import strip_prefix

ACTIVATIONS: dict[str, Callable[[], Any]] = {
    "gelu_pytorch_tanh": lambda: nn.GELU("tanh"),
    "gelu_new": lambda: nn.GELU("tanh"),
    "gelu": nn.GELU,
    "quick_gelu": lambda: lambda x: x * (1.702 * x).sigmoid(),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class Shape(BaseModel):
    """The keys of a tower's table in config.json that are used, with their defaults."""

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    def norm(self) -> nn.LayerNorm:
        """A new layer norm."""
        return nn.LayerNorm(self.hidden_size, self.layer_norm_eps)

    def encoder(self) -> nn.Sequential:
        """New blocks."""
        blocks = (Block(self) for _ in range(self.num_hidden_layers))
        return nn.Sequential(OrderedDict(layers=nn.Sequential(*blocks)))


def shape_of(arch: str, table: dict[str, Any]) -> Shape:
    """The shape that a tower's `table` in the config.json of `arch` states."""
    try:
        shape = Shape(**table)
    except ValidationError as error:
        raise UserError(f"{arch} has an unusable {error.errors()[0]['loc'][0]}.") from None
    if shape.hidden_act not in ACTIVATIONS:
        raise UserError(
            f"{arch} has the activation {shape.hidden_act!r}: use a SigLIP model with "
            f"one of {', '.join(ACTIVATIONS)}."
        )
    return shape


class _Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.fc1 = nn.Linear(shape.hidden_size, shape.intermediate_size)
        self.act = ACTIVATIONS[shape.hidden_act]()
        self.fc2 = nn.Linear(shape.intermediate_size, shape.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class Block(nn.Module):
    """A pre-norm transformer block of this `shape`, on tokens [n, tokens, dim]."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.is_fused, width = shape.num_attention_heads, True, shape.hidden_size
        self.layer_norm1 = shape.norm()
        projections = {f"{name}_proj": nn.Linear(width, width) for name in ("k", "v", "q", "out")}
        self.self_attn = nn.ModuleDict(projections)
        self.layer_norm2, self.mlp = shape.norm(), _Mlp(shape)

    def forward(self, x: Tensor) -> Tensor:
        """The tokens `x` after attention and the MLP."""
        y = self.layer_norm1(x)
        parts = (self.self_attn[f"{name}_proj"](y).unflatten(2, (self.heads, -1)) for name in "qkv")
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        if self.is_fused:
            y = F.scaled_dot_product_attention(queries, keys, values)
        else:
            y = (queries @ keys.mT * keys.shape[3] ** -0.5).softmax(3) @ values
        x = x + self.self_attn["out_proj"](y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.layer_norm2(x))


class _PoolingHead(nn.Module):
    """One learnt query attends to the tokens: [n, tokens, dim] to [n, dim]."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.empty(1, 1, shape.hidden_size))
        self.attention = nn.MultiheadAttention(shape.hidden_size, shape.num_attention_heads)
        self.layernorm, self.mlp = shape.norm(), _Mlp(shape)

    def forward(self, x: Tensor) -> Tensor:
        # In any other layout, torch projects the tokens one position at a time.
        tokens = x.transpose(0, 1).contiguous()
        pooled = self.attention(self.probe.expand(1, x.shape[0], -1), tokens, tokens)[0][0]
        return pooled + self.mlp(self.layernorm(pooled))


@register_backbone("siglip")
class SiglipBackbone(Backbone):
    """The image tower of the hub repository `config.arch`. Its output is `feature` [n, dim]."""

    is_convolutional = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shape = shape_of(config.arch, config.siglip or {})
        if shape.image_size != config.size:
            raise UserError(f"{config.arch} needs views.crop = {shape.image_size}.")
        width, patch = shape.hidden_size, shape.patch_size
        with torch.device("meta"):  # random values would take seconds, only to be overwritten
            self.trunk = trunk = nn.Module()
            positions = torch.empty((config.size // patch) ** 2, width)
            trunk.embeddings = nn.Module()
            trunk.embeddings.patch_embedding = nn.Conv2d(3, width, patch, patch)
            trunk.embeddings.position_embedding = nn.Embedding.from_pretrained(positions)
            trunk.encoder, trunk.post_layernorm = shape.encoder(), shape.norm()
            trunk.head = _PoolingHead(shape)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = True) -> Any:
        """Take the tensors over, as a copy beside the mapped file would double the memory."""
        state = {name: value.float() for name, value in state_dict.items()}
        return super().load_state_dict(state, strict, assign)

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, size, size] in 0..1 to `feature` [n, dim]. `windows` is unused."""
        trunk = self.trunk
        patches = trunk.embeddings.patch_embedding(self.normalise(rgb)).flatten(2).mT
        tokens = trunk.encoder(patches + trunk.embeddings.position_embedding.weight)
        return {"feature": trunk.head(trunk.post_layernorm(tokens))}

    def unfuse_attention(self) -> None:
        """Compute attention as plain matrix products."""
        for block in self.trunk.encoder.layers:
            block.is_fused = False

    def map_layers(self) -> list[nn.Module]:
        """The norm after the last block, whose tokens the pooling head reads."""
        return [self.trunk.post_layernorm]

    def as_map(self, activations: Tensor) -> Tensor:
        """Tokens [n, side * side, dim] as [n, dim, side, side]."""
        return tokens_as_map(activations)

    @classmethod
    def default_weights(cls, arch: str) -> str:
        """The weights in the hub repository `arch`."""
        return f"hf:{arch}"

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """The normalisation and the tower's shape, from the repository `spec.arch`."""
        if spec.kind != "frozen" or checkpoint is None:
            raise UserError(f"{spec.arch} can only be a frozen net, with weights.")
        processor = json.loads(model_file(spec.arch, "preprocessor_config.json").read_bytes())
        return {
            "classes": 0,
            "mean": processor["image_mean"],
            "std": processor["image_std"],
            "siglip": hub_config(spec.arch)["vision_config"],
        }

    def convert(self, state: State) -> State:
        """The image tower's tensors in `state`, under this net's names."""
        return super().convert(strip_prefix("vision_model.", state))


def hub_config(repository: str) -> dict:
    """The config.json of the SigLIP model `repository`. Any other kind of model is refused."""
    config = json.loads(model_file(repository, "config.json").read_bytes())
    if config.get("model_type") != "siglip":
        raise UserError(
            f"{repository} is not a SigLIP model of a fixed image size: choose one that is, or "
            "name a timm model without its owner."
        )
    return config
