"""FOSNet: fusion of object and scene.

Hongje Seong, Junhyuk Hyun and Euntai Kim, "FOSNet: An End-to-End Trainable Deep Neural Network
for Scene Recognition".

A PlacesNet learns scenes under the scene coherence loss (Eq. 1-7), with partial convolution
(Eq. 8-10). Its vector `s` is fused with the vector `o` of an ImageNet object net (Eq. 11-13).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from pipeline.config.registry import register_head, register_loss
from pipeline.config.schema import HeadSettings, NetSpec
from pipeline.heads.table import FitData
from pipeline.heads.trained import TrainedHead
from pipeline.nets.backbone import Backbone, BackboneNet
from pipeline.nets.base import Net, Outputs, Windows, cut, pool
from pipeline.runtime.errors import UserError
from pipeline.training.losses import Metrics, classification, net_metrics

# The ObjectNet (Section III-A) is any ImageNet backbone as it stands, so it has no code here.

# The scene coherence loss (Section III-B, Eq. 1)


@register_loss("scl")
def scene_coherence_loss(outputs: Outputs, labels: Tensor | None = None) -> Tensor:
    """Eq. 1: the mean squared difference between neighbouring cells' class scores.

    Args:
        outputs: a PlacesNet's, whose `grid` is [n, classes, N, M].
        labels: unused; the loss needs none.
    """
    steps = [outputs["grid"].float().diff(dim=axis).flatten(2) for axis in (2, 3)]
    both = torch.cat(steps, dim=2)  # (N - 1) M + N (M - 1) pairs of cells
    return both.square().sum() / max(1, both.numel())


# The PlacesNet (Eq. 2-4 and 6). Its loss, Eq. 7, is the cross-entropy (Eq. 5) plus `scl_gamma`
# times Eq. 1: `NetSpec.loss_terms` lists the two, and `training.losses.net_metrics` adds them.


class PlacesNet(BackboneNet):
    """The scene stream in its fully convolutional form.

    Eq. 3: pooling and then a linear layer equals a 1 x 1 convolution (Eq. 4) and then pooling
    (Eq. 6). The second order gives every cell of the last map (Eq. 2) its own class scores.

    Args:
        backbone: a CNN whose own classifier reads the mean of its last map.

    Outputs:
        `feature` [n, dim], `logits` [n, classes] and `grid` [n, classes, N, M].
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        last = backbone.probe()[-1] if backbone.is_convolutional else None
        if last is None or not _pools_by_mean(backbone, last.shape[1:]):
            raise UserError(
                f"{self.config.arch} does not classify the mean of its last map, which a PlacesNet "
                "needs: use a ResNet or an SE-ResNeXt."
            )
        self.classifier = nn.Conv2d(last.shape[1], self.config.classes, 1)

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, height, width] in 0..1 to the outputs; five rows an image if `windows`."""
        last = cut(self.backbone.last_map(self.normalise(rgb)), windows)  # Eq. 2
        # Whole channels drop, as they would after pooling; single cells would count as incoherence.
        rate = self.config.dropout[0] if self.config.dropout else 0
        grid = self.classifier(F.dropout2d(last, rate, self.training))  # Eq. 4
        return {"feature": pool(last), "logits": pool(grid), "grid": grid}  # Eq. 6


def _pools_by_mean(backbone: Backbone, shape: torch.Size) -> bool:
    ramp = torch.linspace(0, 1, 2 * shape.numel()).view(2, *shape)
    embedded = backbone.probe_embed(ramp)
    return embedded.shape == ramp.shape[:2] and torch.allclose(embedded, pool(ramp))


# Partial convolution (Eq. 8-10)


class PartialConv2d(nn.Conv2d):
    """A zero-padded convolution (Eq. 8) whose borders are scaled up for the padding (Eq. 9)."""

    def forward(self, x: Tensor) -> Tensor:
        """[n, in_channels, height, width] to [n, out_channels, height', width']."""
        y = self._conv_forward(x, self.weight, None)
        # A window's real inputs form a rectangle, so Eq. 10 is a row factor times a column factor.
        scale = (self._factors(x, y, 0)[:, None] * self._factors(x, y, 1)).to(y.dtype)
        if self.bias is None:
            return y * scale
        return torch.addcmul(self.bias.to(y.dtype)[:, None, None], y, scale)

    def _factors(self, x: Tensor, y: Tensor, axis: int) -> Tensor:
        """The kernel's length over its number of real taps, for each output position."""
        kernel = self.kernel_size[axis]
        starts = torch.arange(y.shape[2 + axis], device=x.device) * self.stride[axis]
        taps = starts[:, None] + torch.arange(kernel, device=x.device) * self.dilation[axis]
        taps = taps - _padding_before(self)[axis]
        real = ((taps >= 0) & (taps < x.shape[2 + axis])).sum(1)
        return kernel / real.clamp(min=1)


def _padding_before(conv: nn.Conv2d) -> Sequence[int]:
    """The rows above the input and the columns left of it, also where `padding` is a word."""
    if conv.padding == "same":
        return [d * (k - 1) // 2 for d, k in zip(conv.dilation, conv.kernel_size, strict=True)]
    return (0, 0) if isinstance(conv.padding, str) else conv.padding


def use_partial_convolutions(net: nn.Module) -> None:
    """Change every zero-padded convolution of `net` in place. Parameters and their names stay."""
    for module in net.modules():
        is_plain = type(module) is nn.Conv2d and module.padding_mode == "zeros"
        if is_plain and module.padding not in ("valid", (0, 0)):
            module.__class__ = PartialConv2d


# Fusion (Section III-C, Eq. 11-13). `o` is the object net's vector, and `s` the scene net's.

MIXED_SCALE, MIXED_SHIFT = 0.3, 1  # where the mixed head's batch norm on `s` starts


def _conversion(inputs: int, outputs: int, batch_norm: bool) -> nn.Sequential:
    """The class conversion matrix: Wx + b, or BN(Wx)."""
    linear = nn.Linear(inputs, outputs, bias=not batch_norm)
    return nn.Sequential(linear, nn.BatchNorm1d(outputs)) if batch_norm else nn.Sequential(linear)


@torch.no_grad()
def _absorb(conversion: nn.Sequential, mean: Tensor) -> None:
    """Make a `conversion` that was trained on x - `mean` give the same results for x."""
    linear, *norms = conversion
    shift = F.linear(mean, linear.get_parameter("weight"))
    if norms:
        norms[0].get_buffer("running_mean").add_(shift)
    else:
        linear.get_parameter("bias").sub_(shift)


class Concatenation(nn.Module):
    """[s, o], of width scenes + objects. It takes any number of vectors."""

    def forward(self, *vectors: Tensor) -> Tensor:
        """[n, dim] `vectors` side by side, the last first: [n, sum of the dims]."""
        return torch.cat(vectors[::-1], dim=1)


class Sum(nn.Module):
    """s + o. If the widths `objects` and `scenes` differ, a fixed orthogonal matrix projects o."""

    projection: Tensor | None

    def __init__(self, objects: int, scenes: int) -> None:
        super().__init__()
        projection = None
        if objects != scenes:
            seeded = torch.Generator().manual_seed(0)
            projection = nn.init.orthogonal_(torch.empty(objects, scenes), generator=seeded)
        self.register_buffer("projection", projection)

    def forward(self, o: Tensor, s: Tensor) -> Tensor:
        """`o` [n, objects] and `s` [n, scenes] to [n, scenes]."""
        return s + (o if self.projection is None else o @ self.projection)


class CCM(nn.Module):
    """The class conversion matrix, the paper's reference [9]: s + ReLU(Wo + b).

    Args:
        objects, scenes: the widths of o and s.
        batch_norm: BN(Wo) in place of Wo + b.
        rectified: whether there is a ReLU. Scores may be negative, so their level has none.
    """

    def __init__(self, objects: int, scenes: int, batch_norm: bool, rectified: bool) -> None:
        super().__init__()
        self.convert, self.rectified = _conversion(objects, scenes, batch_norm), rectified

    def forward(self, o: Tensor, s: Tensor) -> Tensor:
        """`o` [n, objects] and `s` [n, scenes] to [n, scenes]."""
        return s + (self.convert(o).relu() if self.rectified else self.convert(o))


class CCG(nn.Module):
    """Correlative context gating: sigmoid(Wo + b) * s (Eq. 11).

    Args:
        objects, scenes: the widths of o and s.
        batch_norm: BN(Wo) in place of Wo + b (Eq. 12).
        mixed: W2 s + b2 in place of s, which is the mixed CCM-CCG (Eq. 13). With `batch_norm`
            it is BN(W2 s).
    """

    def __init__(self, objects: int, scenes: int, batch_norm: bool, mixed: bool) -> None:
        super().__init__()
        self.convert = _conversion(objects, scenes, batch_norm)
        self.convert_scene = _conversion(scenes, scenes, batch_norm) if mixed else nn.Sequential()
        if mixed and batch_norm:
            # Centred on 0, the scene factor would flip the gate's sign at random, and the head
            # would hardly learn from the objects. So it starts near 1.
            norm = self.convert_scene[1]
            assert isinstance(norm, nn.BatchNorm1d)
            nn.init.constant_(norm.weight, MIXED_SCALE)
            nn.init.constant_(norm.bias, MIXED_SHIFT)

    def forward(self, o: Tensor, s: Tensor) -> Tensor:
        """`o` [n, objects] and `s` [n, scenes] to [n, scenes]."""
        return self.convert(o).sigmoid() * self.convert_scene(s)


FUSIONS = (
    *("linear", "sum", "concat", "ccm", "ccm-bn", "ccg", "ccg-bn", "ccm-ccg", "ccm-ccg-bn"),
    *("score-ccm", "score-ccm-bn", "score-ccg", "score-ccg-bn"),
)


@register_head(*FUSIONS)
class Fusion(TrainedHead):
    """The heads of Table VI, and Eq. 13. At feature level a linear layer follows the fusion.

    Args:
        settings: `kind` names the fusion, and `inputs` are o and then s.
        widths: the length of each input.
        n_classes: the number of classes.
    """

    class Settings(HeadSettings):
        """The recipe's [fusion] table says how a fusion is trained.

        Args:
            centre: train a CCM or CCG on o less its mean. The fitted head reads o as it is.
        """

        centre: bool = False

        @model_validator(mode="after")
        def _check(self) -> Self:
            if self.kind != "linear" and len(self.inputs) != 2:
                raise ValueError("a fusion takes two inputs: the object's, then the scene's")
            if self.centre and self.kind in ("linear", "sum", "concat"):
                raise ValueError("centre needs a CCM or a CCG")
            return self

    def __init__(self, settings: Settings, widths: Sequence[int], n_classes: int) -> None:
        super().__init__(settings.inputs)
        self.at_score_level = settings.kind.startswith("score-")
        if self.at_score_level and widths[1] != n_classes:
            raise UserError(f"{settings.kind} needs the scene net's logits for these classes.")
        self.combine, width = _combiner(settings.kind, widths)
        self.classifier = nn.Identity() if self.at_score_level else nn.Linear(width, n_classes)
        self.centre = settings.centre

    def fit(self, data: FitData) -> None:
        """Train on `data.train`. With `centre`, the mean of o is left out during training."""
        if not self.centre:
            super().fit(data)
            return
        # Logits may share a large offset, such as -12. Every column of W then acts as a bias, and
        # together they saturate a gate before it has learnt anything. Dropout makes it noise, too.
        objects = self.inputs[0]
        mean = data.train.mean(objects)
        super().fit(replace(data, train=data.train.minus(objects, mean)))
        assert isinstance(self.combine, CCM | CCG)
        _absorb(self.combine.convert, mean * self.scales[0])

    def classify(self, *vectors: Tensor) -> Tensor:
        """Logits [n, classes] from the `vectors` o [n, objects] and s [n, scenes]."""
        return self.classifier(self.combine(*vectors))


def _combiner(kind: str, widths: Sequence[int]) -> tuple[nn.Module, int]:
    """The module that joins the vectors, and the width of its result."""
    if kind in ("linear", "concat"):
        return Concatenation(), sum(widths)
    objects, scenes = widths
    words = kind.split("-")
    if kind == "sum":
        return Sum(objects, scenes), scenes
    if "ccg" in words:
        return CCG(objects, scenes, "bn" in words, mixed="ccm" in words), scenes
    return CCM(objects, scenes, "bn" in words, rectified="score" not in words), scenes


# End-to-end training (Fig. 1)


class JointObjective(nn.Module):
    """The fusion's cross-entropy plus each fine-tuned net's own loss, which keeps Eq. 7 at work.

    Args:
        nets: the two streams, by name.
        head: the fusion.
        specs: the recipe's nets, by name.
        smoothing: label smoothing.
    """

    def __init__(
        self,
        nets: Mapping[str, Net],
        head: TrainedHead,
        specs: Mapping[str, NetSpec],
        smoothing: float,
    ) -> None:
        super().__init__()
        self.names, self.nets, self.head = list(nets), nn.ModuleList(nets.values()), head
        self.specs, self.smoothing = specs, smoothing

    def train(self, mode: bool = True) -> Self:
        """Set training `mode`. If a stream has `use_global_stats`, all batch norms keep theirs."""
        # Statistics move within a few steps, and at the joint rate the weights cannot follow.
        super().train(mode)
        if any(self.specs[name].use_global_stats for name in self.names):
            for module in self.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.eval()
        return self

    def forward(self, rgb: Tensor, labels: Tensor) -> Metrics:
        """The loss and accuracy of `rgb` [n, 3, crop, crop] and `labels` [n]."""
        outputs = {name: net(rgb) for name, net in zip(self.names, self.nets, strict=True)}
        inputs = [outputs[net][output] for net, output in (n.split(".") for n in self.head.inputs)]
        metrics = classification(self.head.logits(inputs), labels, self.smoothing)
        for name in self.names:
            if (spec := self.specs[name]).solver:
                own = net_metrics(outputs[name], labels, spec, self.smoothing)
                metrics = own | metrics | {"loss": metrics["loss"] + own["loss"]}
        return metrics
