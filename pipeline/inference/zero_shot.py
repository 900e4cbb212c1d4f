"""Tags with no training: SigLIP compares a picture with the labels' words."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from pipeline.config.schema import NetSpec, Views
from pipeline.heads.base import Features, Head
from pipeline.heads.classifier import Classifier
from pipeline.inference.predictor import Predictor
from pipeline.methods.nets import load_pretrained
from pipeline.models.siglip_text import logit_scale, prompt, text_vectors
from pipeline.models.weights import find_weights
from pipeline.runtime.errors import UserError

# As in the recipe frozen-siglip, so that the two share their features.
SIGLIP = NetSpec(arch="google/siglip2-base-patch16-224")
VIEWS = Views(resize=224, crop=224, filter="bicubic", colour_profiles=True)
MOST_LABELS = 5000


class ZeroShotHead(Head):
    texts: Tensor

    def __init__(self, texts: Tensor) -> None:
        super().__init__(["siglip.feature"])
        self.register_buffer("texts", texts)

    def forward(self, features: Features) -> Tensor:
        return F.normalize(features[self.inputs[0]].mean(1), dim=1) @ self.texts.T


def zero_shot_predictor(
    labels: Sequence[str], float32: bool = False, closed_set: bool = False
) -> Predictor:
    if isinstance(labels, str):
        raise UserError('Give the labels as a list, such as ["kitchen", "garden"].')
    prompts = [prompt(label) for label in labels]
    if not 2 <= len(labels) <= MOST_LABELS:
        raise UserError(f"Give from 2 to {MOST_LABELS} labels: a score only compares them.")
    if len(set(prompts)) < len(prompts):
        twice = next(label for label in labels if prompts.count(prompt(label)) > 1)
        raise UserError(f"The label {twice!r} is given twice: remove or rename one.")
    weights = find_weights(SIGLIP)
    texts = logit_scale(SIGLIP.arch) * text_vectors(SIGLIP.arch, prompts)
    classifier = Classifier(ZeroShotHead(texts))
    net = load_pretrained(SIGLIP, weights, VIEWS.crop, labels)
    return Predictor({"siglip": net}, classifier, VIEWS, labels, float32)
