"""SigLIP's image tower, as a frozen net.

Zhai, Mustafa, Kolesnikov and Beyer, arXiv 2303.15343; SigLIP 2: Tschannen and others, 2502.14786.
"""

import json
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.registry import register_backbone
from pipeline.config.schema import NetSpec
from pipeline.downloads.hub_client import model_file
from pipeline.nets.backbone import Backbone, State
from pipeline.nets.base import ModelConfig, Outputs, Windows, tokens_as_map
from pipeline.nets.checkpoints import Checkpoint
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import strip_prefix

# The keys of a stored configuration that are used. Others can make transformers load code.
SHAPE_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("image_size", "patch_size", "hidden_act", "layer_norm_eps"),
)
# Some of transformers' other activations import a package of their name.
ACTIVATIONS = ("gelu_pytorch_tanh", "gelu", "gelu_new", "quick_gelu", "relu", "silu")


@register_backbone("siglip")
class SiglipBackbone(Backbone):
    """The image tower of the hub repository `config.arch`. Its output is `feature` [n, dim]."""

    is_convolutional = False

    def __init__(self, config: ModelConfig) -> None:
        from transformers import SiglipVisionConfig, SiglipVisionModel

        super().__init__(config)
        stated = {key: value for key, value in (config.siglip or {}).items() if key in SHAPE_KEYS}
        vision = SiglipVisionConfig(**stated)
        if vision.hidden_act not in ACTIVATIONS:
            raise UserError(
                f"{config.arch} has the activation {vision.hidden_act!r}: use a SigLIP model with "
                f"one of {', '.join(ACTIVATIONS)}."
            )
        if vision.image_size != config.size:
            raise UserError(f"{config.arch} needs views.crop = {vision.image_size}.")
        with torch.device("meta"):  # random values would take seconds, only to be overwritten
            self.trunk = SiglipVisionModel(vision)
        self.trunk.to_empty(device="cpu")
        positions = self.trunk.embeddings.position_ids
        positions.copy_(torch.arange(positions.numel()))
        self.trunk.head.register_forward_pre_hook(_tokens_first)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = True) -> Any:
        """Take the tensors over, as a copy beside the mapped file would double the memory."""
        state = {name: value.float() for name, value in state_dict.items()}
        return super().load_state_dict(state, strict, assign)

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, size, size] in 0..1 to `feature` [n, dim]. `windows` is unused."""
        return {"feature": self.trunk(pixel_values=self.normalise(rgb)).pooler_output}

    def unfuse_attention(self) -> None:
        """Compute attention as plain matrix products."""
        self.trunk.set_attn_implementation("eager")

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


def _tokens_first(_head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """The same tokens, laid out in memory as torch's attention layer reads them.

    Otherwise it projects them one position at a time, which takes as long as nine blocks.
    """
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)


def hub_config(repository: str) -> dict:
    """The config.json of the SigLIP model `repository`. Any other kind of model is refused."""
    config = json.loads(model_file(repository, "config.json").read_bytes())
    if config.get("model_type") != "siglip":
        raise UserError(
            f"{repository} is not a SigLIP model of a fixed image size: choose one that is, or "
            "name a timm model without its owner."
        )
    return config
