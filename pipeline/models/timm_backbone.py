"""Any timm model as a backbone. timm takes seconds to import, so that happens on first use."""

import sys
import threading
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.registry import register_backbone
from pipeline.config.schema import NetSpec
from pipeline.models.backbone import Backbone, State
from pipeline.models.base import ModelConfig, Outputs, Windows, cut, pool, tokens_as_map
from pipeline.models.checkpoints import Checkpoint
from pipeline.runtime.errors import UserError

_this_thread = threading.local()


def timm_defaults(arch: str) -> Any:
    """timm's description of the published weights of `arch`."""
    import timm

    try:
        defaults = timm.get_pretrained_cfg(arch) if timm.is_model(arch) else None
    except RuntimeError:  # an unknown tag after the dot
        defaults = None
    if defaults is None:
        raise UserError(
            f"No net {arch}: give googlenet, a timm model, a SigLIP repository, or a backbone of "
            "your own with `pipeline --plugin FILE.py`."
        )
    return defaults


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
                last = self.last_map(torch.zeros(1, 3, config.size, config.size))
        except (RuntimeError, AssertionError):
            side = defaults.input_size[-1]
            raise UserError(f"{config.arch} needs views.crop = {side}.") from None
        self._last_ndim = last.ndim if isinstance(last, Tensor) else 0  # some have two branches
        self.is_convolutional = self._last_ndim == 4 and last.shape[1] == self.trunk.num_features
        self._is_resnet = isinstance(self.trunk, ResNet)
        self.has_foldable_norms = isinstance(self.trunk, ResNet | SENet)
        # The last layer at each stride, as the model itself lists them: positions and details.
        listed = getattr(self.trunk, "feature_info", [])
        layers = list(getattr(listed, "info", listed))
        by_stride = {layer["reduction"]: (index, layer) for index, layer in enumerate(layers)}
        self._stages = list(by_stride.values())[-3:]
        if self.is_convolutional and not self._is_resnet:
            # The hooks stay for good: one added for a single pass would see other threads' passes.
            for _, layer in self._stages[:2]:
                self.trunk.get_submodule(layer["module"]).register_forward_hook(_collect_map)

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
        return [*earlier, last]

    def last_map(self, x: Tensor) -> Tensor:
        """Normalised [n, 3, height, width] to a CNN's last map, or a transformer's tokens."""
        return self.trunk.forward_features(x)

    def embed(self, last: Tensor) -> Tensor:
        """The `last` map through the model's own head, short of its classifier: [n, dim]."""
        last = last.float() if isinstance(last, Tensor) else last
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
        return activations if self.is_convolutional else activations.permute(0, 3, 1, 2)

    def unfuse_attention(self) -> None:
        """Compute attention as plain matrix products."""
        for module in self.trunk.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = False

    def fp32_layers(self) -> list[str]:
        """Rounding in a bottleneck ResNet's first layers outweighs that in all the others."""
        if not (self.has_foldable_norms and hasattr(self.trunk.layer1[0], "conv3")):
            return []
        return ["trunk.conv1" if self._is_resnet else "trunk.layer0", "trunk.layer1.0"]

    @classmethod
    def default_weights(cls, arch: str) -> str:
        """The hub repository that timm lists for `arch`, or "required" if it lists none."""
        repository = timm_defaults(arch).hf_hub_id
        return f"hf:{repository}" if repository else "required"

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """The architecture that `checkpoint` fits, its normalisation and its class count."""
        arch = _arch_of(checkpoint, spec.arch) if checkpoint else spec.arch
        defaults = timm_defaults(arch)
        fields = {"arch": arch, "mean": defaults.mean, "std": defaults.std}
        if spec.kind == "frozen":
            state = checkpoint.state if checkpoint else {}
            fields["classes"] = len(state.get(f"{_classifier_layers(arch)[0]}.weight", ()))
        return fields

    def convert(self, state: State) -> State:
        """`state` under this net's names, without the classifier unless the net is frozen."""
        if self.config.kind != "frozen":
            replaced = tuple(f"{layer}." for layer in _classifier_layers(self.config.arch))
            state = {name: value for name, value in state.items() if not name.startswith(replaced)}
        # timm's own conversion for the family. It resamples position embeddings to our crop.
        adapt = getattr(sys.modules[type(self.trunk).__module__], "checkpoint_filter_fn", None)
        # If these are another net's tensors, loading them will say so.
        with suppress(LookupError, ValueError, RuntimeError):
            state = adapt(state, self.trunk) if adapt else state
        return super().convert(state)


def _collect_map(_layer: nn.Module, _inputs: Any, output: Any) -> None:
    if (maps := getattr(_this_thread, "maps", None)) is not None:
        # A stage with parallel branches, as in HRNet, gives a list whose first map is the largest.
        maps.append((output if isinstance(output, Tensor) else output[0]).clone())


def _arch_of(checkpoint: Checkpoint, wanted: str) -> str:
    """Two known files have the right shapes for a net that computes something else."""
    if "wideresnet" in checkpoint.arch + checkpoint.path.name and "wide" not in wanted:
        raise UserError(f"{checkpoint.path} is CSAIL's wideresnet, which is not {wanted}.")
    is_cadene = "layer0.conv1.weight" in checkpoint.state
    if is_cadene and wanted.startswith("seresne"):
        return f"legacy_{wanted.partition('.')[0]}"  # it pools its stem differently
    return wanted
