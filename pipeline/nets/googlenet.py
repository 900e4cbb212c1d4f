"""Caffe's GoogLeNet, with both auxiliary classifiers. torchvision's is another network."""

from typing import Any

from pipeline.config.registry import register_backbone
from pipeline.config.schema import NetSpec
from pipeline.nets.backbone import State
from pipeline.nets.caffe_net import CHANNEL_MEANS, CaffeNet
from pipeline.nets.checkpoints import Checkpoint
from pipeline.runtime.errors import UserError

# The releases differ only in their number of classes.
DATASETS = {205: "places205", 365: "places365", 1000: "imagenet"}


@register_backbone("googlenet")
class GoogLeNet(CaffeNet):
    """G-MS2F's net, which `caffe.published` defines. It takes any of the three releases.

    Outputs:
        `feature1` to `feature3` [n, 1024], and `logits1` to `logits3` [n, classes].
    """

    adds_layers = False  # the method needs the release's auxiliary branches

    def module_path(self, layer: str) -> str:
        """The name of `layer` with "." for "/", so that `param.inception_3a` is a whole module."""
        return ("trunk." if self.config.stages else "") + layer.replace("/", ".")

    def convert(self, state: State) -> State:
        """`state` under this net's names. As in the paper, fine-tuning replaces the classifiers."""
        if self.config.kind != "frozen":
            state = {name: value for name, value in state.items() if not self.is_classifier(name)}
        return super().convert(state)

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """As for any Caffe net. A frozen one has the classes of the release in `checkpoint`."""
        if size != 224:
            raise UserError("GoogLeNet takes crops of 224.")
        fields = super().describe(spec, checkpoint, size)
        fields.pop("classes", None)
        published = _published_classes(checkpoint)
        return fields | {"classes": published} if spec.kind == "frozen" and published else fields

    @classmethod
    def default_mean(cls, spec: NetSpec, checkpoint: Checkpoint | None) -> tuple[float, ...]:
        """The channel means of the release in `checkpoint`, or else those of Places205."""
        return CHANNEL_MEANS[DATASETS.get(_published_classes(checkpoint), "places205")]


def _published_classes(checkpoint: Checkpoint | None) -> int:
    return len(checkpoint.state.get("loss3.classifier.bias", ())) if checkpoint else 0
