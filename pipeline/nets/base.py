"""What every net is, how it describes itself, and the tensors that it takes."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from pipeline.config.schema import Kind, Multipliers, Settings, Views
from pipeline.images.transforms import corners
from pipeline.runtime.errors import UserError

Outputs = dict[str, Tensor]


class ModelConfig(Settings):
    """All that is needed to build a net again with no network. It is saved with the weights."""

    kind: Kind
    arch: str
    classes: int  # the classifiers' width; 0 if there is none
    size: int
    mean: tuple[float, float, float]  # of RGB in 0..1
    std: tuple[float, float, float]
    dropout: tuple[float, ...] = ()
    partial_conv: bool = False
    use_global_stats: bool = False
    stages: tuple[str, ...] = ()  # the blobs or layers at which the stages end
    siglip: dict[str, Any] | None = None
    options: dict[str, Any] = Field(default_factory=dict)  # the backbone's own settings
    plugin: str = ""  # a hash of the backbone's code, if a plug-in defines it
    # Of a Caffe net: its definition unless that is built in, its blobs to store, and the
    # (height, width) of its mean image.
    prototxt: str = ""
    outputs: tuple[str, ...] = ()
    mean_image: tuple[int, int] | None = None


@dataclass(frozen=True)
class Windows:
    """The five crops of a resized image, cut from its feature maps and not from its pixels."""

    resize: int
    crop: int

    def cut(self, maps: Tensor) -> Tensor:
        """[n, channels, side, side] to [n * 5, channels, window, window]."""
        side = maps.shape[-1]
        window = max(1, round(side * self.crop / self.resize))
        far = side - window

        def at(top: int, left: int) -> Tensor:
            return maps[..., top : top + window, left : left + window]

        # The centre may lie between two cells. It is then the mean of its four neighbours.
        middle = sorted({far // 2, (far + 1) // 2})
        centre = torch.stack([at(top, left) for top in middle for left in middle]).mean(0)
        five = [at(0, 0), at(0, far), at(far, 0), at(far, far), centre]
        return torch.stack(five, dim=1).flatten(0, 1)


def cut(maps: Tensor, windows: Windows | None) -> Tensor:
    """`windows` of `maps` [n, channels, side, side], or the whole maps if there are none."""
    return maps if windows is None else windows.cut(maps)


def pool(maps: Tensor) -> Tensor:
    """Global average pooling: [n, channels, height, width] to float32 [n, channels]."""
    return maps.float().mean((2, 3))


class Net(nn.Module):
    """RGB in 0..1 to named tensors.

    Args:
        config: its architecture, input size and normalisation.
    """

    mean: Tensor
    std: Tensor
    mean_image: Tensor | None  # Caffe's, less its channel means: RGB [3, height, width] in 0..255
    is_convolutional = True
    # Whether each batch norm is listed right after the convolution that it reads.
    has_foldable_norms = False
    not_loaded: frozenset[str] = frozenset()  # the tensors that its starting weights did not give

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        for name in ("mean", "std"):
            values = torch.tensor(getattr(config, name)).view(3, 1, 1)
            self.register_buffer(name, values, persistent=False)
        image = torch.zeros(3, *config.mean_image) if config.mean_image else None
        self.register_buffer("mean_image", image)

    def train(self, mode: bool = True) -> Self:
        """With `use_global_stats`, as in Caffe, the trunk's batch norms keep their statistics."""
        super().train(mode)
        if self.config.use_global_stats:
            for name, module in self.named_modules():
                if name.startswith("trunk.") and isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def normalise(self, rgb: Tensor) -> Tensor:
        """RGB [n, 3, height, width] in 0..1, as the weights expect it."""
        return (rgb - self.mean) / self.std

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, height, width] to [n, dim] by name, or [n * 5, dim] with `windows`."""
        raise NotImplementedError

    def is_classifier(self, parameter: str) -> bool:
        """Whether this parameter belongs to a layer whose width is the number of classes."""
        return parameter.startswith("classifier")

    def is_new(self, parameter: str) -> bool:
        """Whether published weights have nothing for this parameter."""
        return not parameter.startswith("trunk.")

    def multipliers(self) -> dict[str, Multipliers]:
        """The factors on learning rate and decay that the net itself states, by parameter."""
        return {}

    def mean_offsets(self, side: int) -> Tensor | None:
        """What to subtract from a resized image before it is cropped, if the net has a mean image.

        That image less its channel means, which `normalise` subtracts: float32 [side, side, 3],
        as RGB in 0..255.
        """
        if self.mean_image is None:
            return None
        # The mean of resized images is the resized mean.
        resized = F.interpolate(self.mean_image[None], (side, side), mode="bilinear")
        return resized[0].permute(1, 2, 0).contiguous()

    def fuse_layers(self) -> None:
        """Merge layers for inference, in ways that only the net knows. It cannot be saved after."""

    def map_layers(self) -> list[nn.Module]:
        """The layers whose outputs can be drawn as activation maps, the deepest first."""
        raise UserError(f"{self.config.arch} has no layer to draw a map from.")

    def as_map(self, activations: Tensor) -> Tensor:
        """A map layer's output as [n, channels, height, width]."""
        return activations

    def fp32_layers(self) -> list[str]:
        """A run of layers, by name, for which bfloat16 is too coarse."""
        return []

    def unfuse_attention(self) -> None:
        """Compute attention, if the net has any, as plain matrix products."""


def tokens_as_map(tokens: Tensor) -> Tensor:
    """[n, side * side, channels] to [n, channels, side, side]."""
    side = round(tokens.shape[1] ** 0.5)
    return tokens.transpose(1, 2).unflatten(2, (side, side))


def to_rgb(pixels: Tensor) -> Tensor:
    """[n, height, width, 3] in 0..255 to [n, 3, height, width] in 0..1, channels last in memory."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def cut_views(images: Tensor, views: Views) -> Tensor:
    """[n, side, side, 3] to [n * passes, crop, crop, 3]. Dense views pass whole images."""
    chosen = corners(views)[-1:] if views.count < 10 else corners(views)
    crops = [images[:, top : top + views.crop, left : left + views.crop] for top, left in chosen]
    if views.dense:
        crops = [images]
    if views.count > 1:
        crops += [crop.flip(2) for crop in crops]
    return torch.stack(crops, dim=1).flatten(0, 1)
