"""Caffe's GoogLeNet, with both auxiliary classifiers. torchvision's is another network."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.caffe.layers import LocalResponseNorm
from pipeline.config.registry import register_backbone
from pipeline.config.schema import NetSpec
from pipeline.models.backbone import Backbone, State
from pipeline.models.base import ModelConfig, Outputs, Windows, cut, pool
from pipeline.models.checkpoints import Checkpoint
from pipeline.runtime.errors import UserError

# input, 1x1, 3x3_reduce, 3x3, 5x5_reduce, 5x5, pool_proj
INCEPTIONS = {
    "3a": (192, 64, 96, 128, 16, 32, 32),
    "3b": (256, 128, 128, 192, 32, 96, 64),
    "4a": (480, 192, 96, 208, 16, 48, 64),
    "4b": (512, 160, 112, 224, 24, 64, 64),
    "4c": (512, 128, 128, 256, 24, 64, 64),
    "4d": (512, 112, 144, 288, 32, 64, 64),
    "4e": (528, 256, 160, 320, 32, 128, 128),
    "5a": (832, 256, 160, 320, 32, 128, 128),
    "5b": (832, 384, 192, 384, 48, 128, 128),
}
# B, G, R in 0..255. The releases differ only in their number of classes.
CHANNEL_MEANS = {
    205: (104.930, 113.255, 116.210),
    365: (104.051, 112.514, 116.676),
    1000: (104.0, 117.0, 123.0),
}


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2)


def _halve(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, stride=2, ceil_mode=True)


class Inception(nn.ModuleDict):
    """One Inception module: maps of `inputs` channels through four branches of these `widths`."""

    def __init__(self, inputs: int, *widths: int) -> None:
        one, reduce3, three, reduce5, five, projection = widths
        layers = {
            "1x1": _conv(inputs, one, 1),
            "3x3_reduce": _conv(inputs, reduce3, 1),
            "3x3": _conv(reduce3, three, 3),
            "5x5_reduce": _conv(inputs, reduce5, 1),
            "5x5": _conv(reduce5, five, 5),
            "pool_proj": _conv(inputs, projection, 1),
        }
        super().__init__(layers)

    def forward(self, x: Tensor) -> Tensor:
        """[n, inputs, height, width] to the four branches' channels, at the same size."""
        branches = [
            self["1x1"](x),
            self["3x3"](self["3x3_reduce"](x).relu_()),
            self["5x5"](self["5x5_reduce"](x).relu_()),
            self["pool_proj"](F.max_pool2d(x, 3, stride=1, padding=1)),
        ]
        return torch.cat(branches, dim=1).relu_()


class Auxiliary(nn.Module):
    """A side branch: maps [n, inputs, 14, 14] to features [n, 1024], which `classifier` reads."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.conv = _conv(inputs, 128, 1)
        self.fc = nn.Linear(2048, 1024)
        self.classifier = nn.Linear(1024, classes)

    def forward(self, x: Tensor) -> Tensor:
        """[n, inputs, 14, 14] to [n, 1024]."""
        return self.fc(self.conv(F.avg_pool2d(x, 5, stride=3)).relu_().flatten(1)).relu_()


@register_backbone("googlenet")
class GoogLeNet(Backbone):
    """G-MS2F's net. A parameter's name is its Caffe layer's, with "." for "/".

    Outputs:
        `feature1` to `feature3` [n, 1024], and `logits1` to `logits3` [n, classes].
    """

    has_stages = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.conv1 = nn.ModuleDict({"7x7_s2": _conv(3, 64, 7, stride=2)})
        self.conv2 = nn.ModuleDict({"3x3_reduce": _conv(64, 64, 1), "3x3": _conv(64, 192, 3)})
        self.norm1, self.norm2 = LocalResponseNorm(64), LocalResponseNorm(192)
        for name, widths in INCEPTIONS.items():
            self.add_module(f"inception_{name}", Inception(*widths))
        self.loss1 = Auxiliary(512, config.classes)
        self.loss2 = Auxiliary(528, config.classes)
        self.loss3 = nn.ModuleDict({"classifier": nn.Linear(1024, config.classes)})
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_uniform_(parameter, nonlinearity="linear")  # Caffe's "xavier"
            else:
                nn.init.constant_(parameter, 0 if self.is_classifier(name) else 0.2)

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, height, width] in 0..1 to the outputs; five rows an image if `windows`."""
        bgr = self.normalise(rgb).flip(1)
        x = self.norm1(_halve(self.conv1["7x7_s2"](bgr)).relu())  # ReLU and the maximum commute
        x = self.conv2["3x3"](self.conv2["3x3_reduce"](x).relu_()).relu_()
        x = _halve(self.norm2(x))
        first = self._through("4a", _halve(self._through("3a 3b", x)))
        second = self._through("4b 4c 4d", first)
        third = self._through("5a 5b", _halve(self._through("4e", second)))

        features = [
            self.loss1(cut(first, windows)),
            self.loss2(cut(second, windows)),
            pool(cut(third, windows)),
        ]
        classifiers = [self.loss1.classifier, self.loss2.classifier, self.loss3["classifier"]]
        outputs = {}
        for stage, rate in enumerate(self.config.dropout or (0, 0, 0)):
            dropped = F.dropout(features[stage], rate, self.training)
            outputs[f"feature{stage + 1}"] = features[stage]
            outputs[f"logits{stage + 1}"] = classifiers[stage](dropped)
        return outputs

    def _through(self, inceptions: str, x: Tensor) -> Tensor:
        for name in inceptions.split():
            x = getattr(self, f"inception_{name}")(x)
        return x

    def is_classifier(self, parameter: str) -> bool:
        """Whether `parameter` belongs to one of the three classifiers."""
        return ".classifier." in parameter

    def is_new(self, parameter: str) -> bool:
        """Whether `parameter` is a classifier's: the releases hold all the others."""
        return self.is_classifier(parameter)

    def map_layers(self) -> list[nn.Module]:
        """The last Inception module of each stage, the deepest first."""
        return [self.get_submodule(f"inception_{name}") for name in ("5b", "4d", "4a")]

    @classmethod
    def default_weights(cls, arch: str) -> str:
        """The release that G-MS2F starts from."""
        return "googlenet-places205"

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """The channel means of the release in `checkpoint` and, if frozen, its class count."""
        if spec.kind == "places" or spec.partial_conv or size != 224:
            raise UserError("GoogLeNet takes crops of 224, and has no PlacesNet or partial form.")
        published = len(checkpoint.state.get("loss3.classifier.bias", ())) if checkpoint else 0
        bgr = CHANNEL_MEANS.get(published, CHANNEL_MEANS[205])
        fields = {"mean": [value / 255 for value in bgr[::-1]], "std": [1 / 255] * 3}
        return fields | {"classes": published} if spec.kind == "frozen" and published else fields

    def convert(self, state: State) -> State:
        """`state` as it is: the parameters have Caffe's names."""
        return state
