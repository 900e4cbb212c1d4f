"""G-MS2F: GoogLeNet based multi-stage feature fusion.

Pengjie Tang, Hanli Wang and Sam Kwong, "G-MS2F: GoogLeNet Based Multi-Stage Feature Fusion of
Deep CNN for Scene Recognition", Neurocomputing 225, pp. 188-197, 2017.
doi:10.1016/j.neucom.2016.11.023

A CNN is cut into three stages, S1 to S3, each with a classifier of its own (Fig. 2). Model-S
multiplies the stages' probabilities (Fig. 2a). Model-F joins their features for a linear SVM
(Fig. 2b). This follows the authors' project page, which has figures and no numbered equations,
and their code where the page is silent.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from pipeline.config.registry import register_head
from pipeline.config.schema import HeadSettings, Positive
from pipeline.heads.base import Features, Head, log_mean_softmax
from pipeline.heads.svm.head import SVMHead
from pipeline.images.transforms import centre_view
from pipeline.nets.backbone import Backbone, BackboneNet
from pipeline.nets.base import Outputs, Windows, cut, pool
from pipeline.runtime.errors import UserError

AUXILIARY_WIDTH = 512


# The three stages (Fig. 2). Training sums their cross-entropies, each times its `loss_weights`.


class StagesNet(BackboneNet):
    """Any CNN with a classifier at each of its last three strides.

    The paper's own net, `nets.caffe_net.GoogLeNet`, has the three classifiers already.

    Args:
        backbone: the CNN.

    Outputs:
        `feature1` to `feature3` [n, dim], and `logits1` to `logits3` [n, classes].
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        maps = backbone.probe() if backbone.is_convolutional else []
        if len(maps) != 3:
            raise UserError(f"{self.config.arch} is no CNN with three stages: use it frozen.")
        # As in GoogLeNet, an early stage gets a hidden layer. Without one the backbone would
        # have to make its early maps linearly separable, at the later stages' cost.
        self.auxiliaries = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(early.shape[1], AUXILIARY_WIDTH, 1, bias=False),
                nn.BatchNorm2d(AUXILIARY_WIDTH),
                nn.ReLU(inplace=True),
            )
            for early in maps[:2]
        )
        widths = (AUXILIARY_WIDTH, AUXILIARY_WIDTH, backbone.probe_embed(maps[2]).shape[1])
        # Pooled activations share a large mean and vary little. Standardised, they let a
        # classifier converge within a short schedule.
        self.standardisers = nn.ModuleList(
            nn.BatchNorm1d(width, eps=1e-3, affine=False) for width in widths
        )
        self.classifiers = nn.ModuleList(nn.Linear(width, self.config.classes) for width in widths)
        for parameter in self.classifiers.parameters():
            nn.init.zeros_(parameter)  # random ones would send noise into the pretrained weights

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, height, width] in 0..1 to the outputs; five rows an image if `windows`."""
        *earlier, last = self.backbone.maps(self.normalise(rgb))
        hidden = [layer(maps) for layer, maps in zip(self.auxiliaries, earlier, strict=True)]
        features = [pool(cut(maps, windows)) for maps in hidden]
        features.append(self.backbone.embed(cut(last, windows)))
        outputs = {}
        for stage, rate in enumerate(self.config.dropout or (0, 0, 0)):
            dropped = F.dropout(self.standardisers[stage](features[stage]), rate, self.training)
            outputs[f"feature{stage + 1}"] = features[stage]
            outputs[f"logits{stage + 1}"] = self.classifiers[stage](dropped)
        return outputs


# Model-S: fusion of scores (Fig. 2a)


@register_head("product")
class ProductRule(Head):
    """p(c) is proportional to the product over stages of the mean over views of the softmax.

    It returns the log of that product, [batch, classes]. With one input it is that stage alone.

    Args:
        settings: `inputs` are logits. `powers` has an exponent for each; the paper's are all 1.
        widths: the length of each input, which must be `n_classes`.
        n_classes: the number of classes.
    """

    trained = "with its net"

    class Settings(HeadSettings):
        """`powers` has one exponent an input, or none."""

        powers: tuple[Positive, ...] = ()

        @model_validator(mode="after")
        def _check(self) -> Self:
            if len(self.powers) not in (0, len(self.inputs)):
                raise ValueError("powers needs one value an input")
            return self

    def __init__(self, settings: Settings, widths: Sequence[int], n_classes: int) -> None:
        super().__init__(settings.inputs)
        if set(widths) != {n_classes}:
            raise UserError("The product rule needs the logits of nets fine-tuned on this dataset.")
        self.powers = dict(zip(self.inputs, settings.powers or [1] * len(widths), strict=True))

    def forward(self, features: Features) -> Tensor:
        """The log of the product, [batch, classes], from logits [batch, views, classes]."""
        logs = [self.powers[name] * log_mean_softmax(features[name]) for name in self.inputs]
        return torch.stack(logs).sum(0)

    @classmethod
    def step(cls, settings: Any) -> str:
        """The command that fits the head. A single classifier needs no fusing."""
        return "extract-features" if len(settings.inputs) == 1 else "fuse"


# Model-F: fusion of features (Fig. 2b)


def model_f_vectors(blocks: Sequence[Tensor], scaling: Literal["unit", "root"]) -> Tensor:
    """Each of `blocks` [n, dim] at unit length, side by side: [n, sum of the dims].

    With `scaling` "root" the signed square root follows, as in the authors' code.
    """
    joined = torch.cat([F.normalize(block, dim=1) for block in blocks], dim=1)
    if scaling == "unit":
        return joined
    return joined / joined.abs().clamp(min=1e-20).sqrt()  # unlike sqrt, it has a slope at 0


@register_head("svm")
class ModelF(SVMHead):
    """A linear SVM on the joined features: 3 x 1,024 in the paper. Frozen nets use it too.

    Args:
        settings: `inputs` are features; the rest is in `Settings`.
        widths: the length of each input.
        n_classes: the number of classes.
    """

    class Settings(SVMHead.Settings):
        """Beside the SVM's keys: which `view` of an image it reads, and the vectors' `scaling`."""

        view: Literal["centre", "mean"] = "mean"
        scaling: Literal["unit", "root"] = "unit"

    def vectors(self, features: Features) -> Tensor:
        """`model_f_vectors` of the [batch, views, dim] `features`: [batch, sum of the dims]."""
        inputs = [features[name] for name in self.inputs]
        if self.settings.view == "centre":
            blocks = [views[:, centre_view(views.shape[1])] for views in inputs]
        else:
            blocks = [views.mean(1) for views in inputs]
        return model_f_vectors(blocks, self.settings.scaling)
