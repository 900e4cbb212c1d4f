"""Backbones: the pretrained part of a net, which recipes name as `arch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from pipeline.config.registry import BACKBONES
from pipeline.config.schema import NetSpec, Settings, is_prototxt
from pipeline.nets.base import ModelConfig, Net, Outputs, Windows, cut, pool
from pipeline.nets.checkpoints import Checkpoint
from pipeline.runtime.errors import UserError

State = dict[str, Tensor]
# The attributes and methods of `Net` that only concern the trunk, and so are the backbone's.
_FROM_BACKBONE = (
    *("is_convolutional", "has_foldable_norms", "is_new", "multipliers"),
    *("fuse_layers", "map_layers", "fp32_layers", "unfuse_attention"),
)


class Backbone(Net):
    """A net as it is used frozen. G-MS2F's stages and FOSNet's PlacesNet are built on one.

    A backbone that recipes can name is decorated with `register_backbone`. It keeps its layers in
    `self.trunk`, whose `state_dict` a weights file holds, and defines `maps`.

    Args:
        config: its architecture, input size and normalisation.

    Attributes:
        Settings: the keys of the net's `options` table in a recipe, as a pydantic model.
        settings: their values.
        rgb_mean, rgb_std: the normalisation of RGB in 0..1; ImageNet's by default.

    Example:
        >>> class Patches(Backbone):
        ...     def __init__(self, config):
        ...         super().__init__(config)
        ...         self.trunk = torch.nn.Conv2d(3, 64, 16, stride=16)
        ...
        ...     def maps(self, x):
        ...         return [self.trunk(x).relu()]
    """

    Settings: ClassVar[Any] = Settings
    rgb_mean: ClassVar[tuple[float, float, float]] = (0.485, 0.456, 0.406)
    rgb_std: ClassVar[tuple[float, float, float]] = (0.229, 0.224, 0.225)
    has_classifiers = False  # whether it is fine-tuned with classifiers of its own
    trunk: Any

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        try:
            self.settings = self.Settings.model_validate(config.options)
        except ValidationError:
            raise UserError(f"{config.arch} does not take the options {config.options}.") from None

    def maps(self, x: Tensor) -> list[Tensor]:
        """Normalised [n, 3, height, width] to up to three maps [n, dim, h, w], deepest last."""
        raise UserError(f"{type(self).__name__} must define maps(self, x).")

    def last_map(self, x: Tensor) -> Tensor:
        """The last of `maps`."""
        return self.maps(x)[-1]

    def embed(self, last: Tensor) -> Tensor:
        """The last map as the vectors [n, dim] that a classifier would be given."""
        return pool(last)

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`feature`, and the earlier maps' means as `feature1` and `feature2`."""
        *earlier, last = (cut(maps, windows) for maps in self.maps(self.normalise(rgb)))
        means = {f"feature{stage}": pool(maps) for stage, maps in enumerate(earlier, 1)}
        return means | {"feature": self.embed(last)}

    def probe(self) -> list[Tensor]:
        """The `maps` of one blank image, for their shapes."""
        with self._probing():
            return self.maps(torch.zeros(1, 3, self.config.size, self.config.size))

    def probe_embed(self, last: Tensor) -> Tensor:
        """`embed` of `last`, leaving batch norm's statistics alone."""
        with self._probing():
            return self.embed(last)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        training = self.training
        with torch.no_grad():
            self.eval()
            yield
        self.train(training)

    @classmethod
    def default_weights(cls, arch: str) -> str:
        """The `weights` of a recipe that names none for `arch`: a file or "hf:OWNER/NAME"."""
        raise UserError(
            f'{arch} has no published weights: give its net weights = "FILE" in the recipe, or '
            '"scratch" for random ones.'
        )

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """The fields of `ModelConfig` that follow from the architecture and its `checkpoint`."""
        return {"mean": cls.rgb_mean, "std": cls.rgb_std}

    def convert(self, state: State) -> State:
        """A weights file's tensors under this net's names."""
        return {f"trunk.{name}": value for name, value in state.items()}


class BackboneNet(Net):
    """A net that adds layers of its own to `backbone`, whose layers it holds as `trunk`."""

    backbone: Backbone

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone.config)
        self.trunk: nn.Module = backbone.trunk
        self.__dict__["backbone"] = backbone  # as a submodule its weights would be saved twice
        for name in _FROM_BACKBONE:
            setattr(self, name, getattr(backbone, name))

    def train(self, mode: bool = True) -> Self:
        """Set training `mode`, also on the backbone, which is no submodule."""
        self.backbone.training = mode
        return super().train(mode)


def check_backbone(backbone: Backbone) -> None:
    """Refuse a plug-in's `backbone` if nets cannot be built on it, and say why."""
    name, frozen = type(backbone).__name__, backbone.config.kind == "frozen"
    if not isinstance(getattr(backbone, "trunk", None), nn.Module):
        raise UserError(f"{name} must keep its layers in self.trunk, a torch module.")
    outside = [key for key in backbone.state_dict() if not key.startswith("trunk.")]
    if outside and not frozen:
        raise UserError(f"{name}.{outside[0]} would not be trained: move it into self.trunk.")
    if frozen and type(backbone).forward is not Backbone.forward:
        return  # its own `forward` need not use `maps`
    maps = backbone.probe()
    if not (isinstance(maps, list | tuple) and {getattr(m, "ndim", 0) for m in maps} == {4}):
        raise UserError(f"{name}.maps must return a list of tensors [n, channels, height, width].")


def backbone_name(arch: str) -> str:
    """The registered name for `arch`: itself, or "prototxt", "siglip" or "timm" for a family."""
    if arch in ("prototxt", "siglip", "timm"):
        raise UserError(f"{arch} is a family of nets: give one of its models as arch.")
    if arch in BACKBONES:
        return arch
    if is_prototxt(arch):
        return "prototxt"
    return "siglip" if "/" in arch else "timm"


def backbone_class(arch: str) -> type[Backbone]:
    """The class that builds the architecture `arch`."""
    return BACKBONES[backbone_name(arch)]
