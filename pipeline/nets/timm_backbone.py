"""Any timm model as a backbone. timm takes seconds to import, so that happens on first use."""

import sys
import threading
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.registry import register_backbone
from pipeline.config.schema import NetSpec
from pipeline.nets.backbone import Backbone, State
from pipeline.nets.base import ModelConfig, Outputs, Windows, cut, pool, tokens_as_map
from pipeline.nets.checkpoints import Checkpoint
from pipeline.nets.timm_releases import normalisation, timm_defaults
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError

_this_thread = threading.local()


def _classifier_layers(arch: str) -> list[str]:
    layers = timm_defaults(arch).classifier
    return [layers] if isinstance(layers, str) else list(layers)


@register_backbone("timm")
class TimmBackbone(Backbone):
    """The timm model `config.arch`.

    Outputs:
        `feature` [n, dim]; a CNN's earlier stages as `feature1` and `feature2`; a plain ViT's mean
        patch as `patches`; and `logits` if its weights have a classifier.
    """

    def __init__(self, config: ModelConfig) -> None:
        import timm
        from timm.models.resnet import ResNet
        from timm.models.senet import SENet

        super().__init__(config)
        defaults = timm_defaults(config.arch)
        self.trunk = timm.create_model(
            config.arch,
            num_classes=config.classes if config.kind == "frozen" else 0,
            img_size=config.size if defaults.fixed_input_size else None,
            drop_rate=0.0,  # some families have dropout of their own; the recipe's is the only one
        )
        try:
            with self._probing():
                last = self.trunk.forward_features(torch.zeros(1, 3, config.size, config.size))
        except (RuntimeError, AssertionError):
            side = defaults.input_size[-1]
            raise UserError(f"{config.arch} needs views.crop = {side}.") from None
        self._last_ndim = last.ndim if isinstance(last, Tensor) else 0  # some have two branches
        self.is_convolutional = self._last_ndim == 4 and last.shape[1] == self.trunk.num_features
        # Some CNNs, such as MambaOut, keep the channels last. So does Swin, which has one size.
        self._is_permuted = (
            config.kind != "frozen"
            and self._last_ndim == 4
            and not (self.is_convolutional or defaults.fixed_input_size)
        )
        self.is_convolutional |= self._is_permuted
        self._is_resnet = isinstance(self.trunk, ResNet)
        self._has_head = not (config.kind == "places" and self.is_convolutional)
        self._removed = () if self._has_head else self._remove_head(last)
        self.has_foldable_norms = isinstance(self.trunk, ResNet | SENet)
        # The last layer at each stride, as the model itself lists them: positions and details.
        listed = getattr(self.trunk, "feature_info", [])
        layers = list(getattr(listed, "info", listed))
        by_stride = {layer["reduction"]: (index, layer) for index, layer in enumerate(layers)}
        self._stages = list(by_stride.values())[-3:]
        if config.stages:
            self._stages = _named_stages(config, layers)
        if self.is_convolutional and not self._is_resnet:
            # The hooks stay for good: one added for a single pass would see other threads' passes.
            for _, layer in self._stages[:2]:
                self.trunk.get_submodule(layer["module"]).register_forward_hook(_collect_map)

    def _remove_head(self, last: Tensor) -> tuple[str, ...]:
        """Take away the layers after the `last` map, and return their names.

        A PlacesNet classifies the cells of that map, so MobileNet's hidden layer would get no
        gradient.
        """
        called: set[nn.Module] = set()
        with ExitStack() as hooks, self._probing():
            for module in self.trunk.modules():
                hooks.enter_context(module.register_forward_hook(lambda m, *_: called.add(m)))
            self.trunk.forward_head(last, pre_logits=True)
        children = self.trunk.named_children()
        names = [name for name, child in children if called & set(child.modules())]
        for name in names:
            self.trunk.add_module(name, nn.Identity())
        return tuple(names)

    def maps(self, x: Tensor) -> list[Tensor]:
        """Normalised [n, 3, height, width] to a CNN's maps at its last three strides."""
        if self._is_resnet:  # it hands them out itself, which saves the hooks' copies
            indices = [index for index, _ in self._stages[:2]]
            last, earlier = self.trunk.forward_intermediates(x, indices)
            return [*earlier, last]
        _this_thread.maps = earlier = []
        try:
            last = self.last_map(x)
        finally:
            _this_thread.maps = None
        return [*map(self.as_map, earlier), last]

    def last_map(self, x: Tensor) -> Tensor:
        """Normalised [n, 3, height, width] to a CNN's last map, or a transformer's tokens."""
        last = self.trunk.forward_features(x)
        return self.as_map(last) if self._is_permuted else last

    def embed(self, last: Tensor) -> Tensor:
        """The `last` map through the model's own head, short of its classifier: [n, dim]."""
        if not self._has_head:
            return pool(last)
        last = last.float() if isinstance(last, Tensor) else last
        last = last.permute(0, 2, 3, 1) if self._is_permuted else last
        return self.trunk.forward_head(last, pre_logits=True)

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, height, width] in 0..1 to the outputs; five rows an image if `windows`."""
        outputs = {}
        if self.is_convolutional:
            *earlier, last = (cut(maps, windows) for maps in self.maps(self.normalise(rgb)))
            outputs = {f"feature{stage}": pool(maps) for stage, maps in enumerate(earlier, 1)}
        else:
            last = self.last_map(self.normalise(rgb))
            if self._last_ndim == 3:
                outputs["patches"] = self._patches(last).float().mean(1)
        outputs["feature"] = self.embed(last)
        if self.config.classes:
            outputs["logits"] = self.trunk.forward_head(last)
        return outputs

    def _patches(self, tokens: Tensor) -> Tensor:
        return tokens[:, getattr(self.trunk, "num_prefix_tokens", 0) :]

    def map_layers(self) -> list[nn.Module]:
        """Each stage's last layer, the deepest first, or a ViT's last block's first norm."""
        if self._last_ndim == 4:
            return [self.trunk.get_submodule(layer["module"]) for _, layer in self._stages[::-1]]
        # Under class-token pooling the last block's patches get no gradient; its input does.
        norm = getattr(getattr(self.trunk, "blocks", [None])[-1], "norm1", None)
        return [norm] if self._last_ndim == 3 and norm is not None else super().map_layers()

    def as_map(self, activations: Tensor) -> Tensor:
        """Tokens, or a map in either layout, as [n, channels, height, width]."""
        if activations.ndim == 3:
            return tokens_as_map(self._patches(activations))
        channels_first = self.is_convolutional and not self._is_permuted
        return activations if channels_first else activations.permute(0, 3, 1, 2)

    def unfuse_attention(self) -> None:
        """Compute attention as plain matrix products."""
        for module in self.trunk.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = False

    def fp32_layers(self) -> list[str]:
        """A bottleneck ResNet's first layers, whose rounding error outweighs all the others'."""
        if not (self.has_foldable_norms and hasattr(self.trunk.layer1[0], "conv3")):
            return []
        return ["trunk.conv1" if self._is_resnet else "trunk.layer0", "trunk.layer1.0"]

    @classmethod
    def default_weights(cls, arch: str) -> str:
        """The hub repository or the URL that timm lists for `arch`, or else "required"."""
        defaults = timm_defaults(arch)
        return f"hf:{defaults.hf_hub_id}" if defaults.hf_hub_id else defaults.url or "required"

    @staticmethod
    @cache
    def layer_names(arch: str) -> frozenset[str]:
        """The top-level layers of `arch` that have parameters, as `param` names them."""
        import timm

        if not timm.is_model(family := arch.partition(".")[0]):
            return frozenset()
        with seeded(0):  # the random starting values must not advance the caller's generator
            model = timm.create_model(family, num_classes=0)
        return frozenset(name.partition(".")[0] for name, _ in model.named_parameters())

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """The architecture that `checkpoint` fits, its normalisation and its class count."""
        arch = _arch_of(checkpoint, spec.arch) if checkpoint else spec.arch
        mean, std = normalisation(spec, arch, checkpoint.path if checkpoint else None)
        fields: dict[str, Any] = {"arch": arch, "mean": mean, "std": std}
        if spec.kind == "frozen":
            state = checkpoint.state if checkpoint else {}
            fields["classes"] = len(state.get(f"{_classifier_layers(arch)[0]}.weight", ()))
        return fields

    def convert(self, state: State) -> State:
        """`state` under this net's names, without the classifier unless the net is frozen."""
        # timm's own conversion for the family. It resamples position embeddings to our crop.
        adapt = getattr(sys.modules[type(self.trunk).__module__], "checkpoint_filter_fn", None)
        state = self._without_head(state)
        # If these are another net's tensors, loading them will say so.
        with suppress(LookupError, ValueError, RuntimeError):
            state = adapt(state, self.trunk) if adapt else state
        return super().convert(self._without_head(state))  # the conversion renames some heads

    def _without_head(self, state: State) -> State:
        if self.config.kind == "frozen":
            return state
        heads = {layer.partition(".")[0] for layer in _classifier_layers(self.config.arch)}
        heads, kept = heads | set(self._removed), self.trunk.state_dict()
        return {k: v for k, v in state.items() if k in kept or k.partition(".")[0] not in heads}


def _named_stages(config: ModelConfig, layers: list[Any]) -> list[tuple[int, Any]]:
    """The positions and details of `config.stages` among the `layers` that the model lists."""
    found = [(i, layer) for i, layer in enumerate(layers) if layer["module"] in config.stages]
    names = [layer["module"] for layer in layers]
    if tuple(names[i] for i, _ in found) != config.stages or config.stages[-1] != names[-1]:
        raise UserError(
            f"The stages of {config.arch} must be among these, in order and ending with the last: "
            f"{', '.join(names)}."
        )
    return found


def _collect_map(_layer: nn.Module, _inputs: Any, output: Any) -> None:
    if (maps := getattr(_this_thread, "maps", None)) is not None:
        # A stage with parallel branches, as in HRNet, gives a list whose first map is the largest.
        maps.append((output if isinstance(output, Tensor) else output[0]).clone())


def _arch_of(checkpoint: Checkpoint, wanted: str) -> str:
    """The timm model that computes what `checkpoint` was trained as.

    CSAIL's wideresnet and Cadene's SE-ResNeXt have the shapes of `wanted`, but other pooling.
    """
    if "wideresnet" in checkpoint.arch + checkpoint.path.name and "wide" not in wanted:
        raise UserError(f"{checkpoint.path} is CSAIL's wideresnet, which is not {wanted}.")
    is_cadene = "layer0.conv1.weight" in checkpoint.state
    if is_cadene and wanted.startswith("seresne"):
        return f"legacy_{wanted.partition('.')[0]}"  # it pools its stem differently
    return wanted
