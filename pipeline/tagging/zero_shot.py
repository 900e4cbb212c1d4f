"""Tags with no training: SigLIP compares an image with the labels' words.

A softmax over the labels always names one of them. To answer "unknown", the best label is also
compared with a general vocabulary, as negative labels.
"""

import tomllib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config.schema import NetSpec, Views
from pipeline.encoding.extraction import Encoder
from pipeline.encoding.lazy_net import LazyNet
from pipeline.heads.base import Features, Head
from pipeline.heads.classifier import Classifier
from pipeline.nets.siglip import hub_config
from pipeline.nets.siglip_text import TextEncoder, prompt
from pipeline.runtime.errors import UserError
from pipeline.tagging.answers import UNKNOWN
from pipeline.tagging.predictor import Predictor

# As in the recipe frozen-siglip, so that the two share their features.
SIGLIP = NetSpec(arch="google/siglip2-base-patch16-224")
VIEWS = Views(resize=224, crop=224, filter="bicubic", colour_profiles=True)
MOST_LABELS = 5000

# These three were chosen on MiniPlaces' training images. The last two are in logits.
BEST_ENTRIES = 3  # their mean is steadier than the best one alone
MARGIN = 3.5  # how far the best label may fall short of them
FOREGROUND_PENALTY = 2.0  # a kitchen with a child in it is still a kitchen
# A label means its nearest term, and any term almost as near, unless all are far.
ALMOST_AS_NEAR, LEAST_COSINE = 0.9, 0.3


class DualEncoder:
    """A SigLIP 2 model: an image encoder, and the text encoder that was trained with it.

    Args:
        repository: OWNER/NAME on the hub; by default the model of the recipe frozen-siglip.
        float32: encode images in float32, also where a smaller type is faster.
    """

    def __init__(self, repository: str | None = None, float32: bool = False) -> None:
        if repository and "/" not in repository:
            raise UserError(f"Name a SigLIP 2 model as OWNER/NAME, such as {SIGLIP.arch}.")
        self.spec, self.float32 = NetSpec(arch=repository) if repository else SIGLIP, float32
        self.text = TextEncoder(self.spec)
        self.views = VIEWS
        if repository:  # this also refuses another kind of model before its weights are fetched
            side = hub_config(repository)["vision_config"].get("image_size", VIEWS.crop)
            self.views = VIEWS.model_copy(update={"resize": side, "crop": side})

    @cached_property
    def net(self) -> LazyNet:
        """The image tower."""
        return LazyNet.pretrained(self.spec, self.views.crop)

    def image_encoder(self) -> Encoder:
        """A new encoder of images. The net stays in memory only as long as that does."""
        return Encoder.fastest(self.net, self.views, self.float32)

    def predictor(self, classifier: Classifier, classes: Sequence[str]) -> Predictor:
        """The image tower under a `classifier` that reads "siglip.feature"."""
        return Predictor({"siglip": self.net}, classifier, self.views, classes, self.float32)


class ZeroShotHead(Head):
    """SigLIP's logits [batch, texts].

    Args:
        texts: [texts, dim], unit vectors times the model's logit scale.
    """

    texts: Tensor

    def __init__(self, texts: Tensor) -> None:
        super().__init__(["siglip.feature"])
        self.register_buffer("texts", texts)

    def forward(self, features: Features) -> Tensor:
        """The logits [batch, texts] for `features`."""
        return F.normalize(features[self.inputs[0]].mean(1), dim=1) @ self.texts.T


class VocabularyMargin(Head):
    """Each label's logit less the mean of the vocabulary's best logits: [batch, labels].

    Args:
        labels: the labels' logits.
        entries: the logits of the vocabulary's entries.
        penalties: [entries], taken off their logits. Infinity leaves an entry out.
    """

    penalties: Tensor

    def __init__(self, labels: ZeroShotHead, entries: ZeroShotHead, penalties: Tensor) -> None:
        super().__init__(labels.inputs)
        self.labels, self.entries = labels, entries
        self.register_buffer("penalties", penalties)

    def forward(self, features: Features) -> Tensor:
        """The margins [batch, labels] for `features`."""
        best = (self.entries(features) - self.penalties).topk(BEST_ENTRIES).values
        return self.labels(features) - best.mean(1, keepdim=True)


def zero_shot_predictor(
    labels: Sequence[str],
    float32: bool = False,
    closed_set: bool = False,
    siglip: str | None = None,
) -> Predictor:
    """A predictor that needs no training. Its scores rank the labels, and are uncalibrated.

    Args:
        labels: the classes' names, best in English.
        float32: run the net in float32, also where a smaller type is faster.
        closed_set: give every image its best label. Otherwise one that fits none is "unknown".
        siglip: another SigLIP 2 model on the hub, as OWNER/NAME.

    Example:
        >>> zero_shot_predictor(["kitchen", "garden"]).predict("photo.jpg")[0].label
    """
    model = DualEncoder(siglip, float32)
    return model.predictor(zero_shot_classifier(model.text, labels, closed_set), labels)


def zero_shot_classifier(
    text: TextEncoder, labels: Sequence[str], closed_set: bool = False
) -> Classifier:
    """A classifier of "siglip.feature" [batch, views, dim], from the vectors of `labels`."""
    _check_labels(labels, closed_set)
    scale, vectors = text.logit_scale, text([prompt(label) for label in labels])
    head = ZeroShotHead(scale * vectors)
    if closed_set:
        return Classifier(head)
    entries, penalties = negative_labels(text, vectors)
    classifier = Classifier(head, VocabularyMargin(head, ZeroShotHead(scale * entries), penalties))
    classifier.familiarity_floor.fill_(-MARGIN)
    classifier.rejects_unfamiliar = True
    return classifier


def _check_labels(labels: Sequence[str], closed_set: bool) -> None:
    if isinstance(labels, str):
        raise UserError('Give the labels as a list, such as ["kitchen", "garden"].')
    if not 2 <= len(labels) <= MOST_LABELS:
        raise UserError(f"Give from 2 to {MOST_LABELS} labels: a score only compares them.")
    counts = Counter(map(prompt, labels))
    for label in labels:
        if prompt(label) == prompt(""):
            raise UserError(f"The label {label!r} has no words: remove or rename it.")
        if counts[prompt(label)] > 1:
            raise UserError(f"The label {label!r} is given twice: remove or rename one.")
        if prompt(label) == prompt(UNKNOWN) and not closed_set:
            raise UserError(
                f"Remove the label {label!r}: images that fit no label get that answer anyway."
            )


def negative_labels(text: TextEncoder, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The vocabulary's vectors [entries, dim] and penalties, given the labels' [labels, dim].

    An entry is left out if a label means the same, or means a broader term for it.
    """
    groups = tomllib.loads((files(__package__) / "vocabulary.toml").read_text("utf-8"))["groups"]
    entries = [(entry, group) for group in groups for entry in group["entries"]]
    broader = [term for group in groups for term in group["broader"]]
    terms = list(dict.fromkeys([entry for entry, _ in entries] + broader))
    vectors = text([prompt(term) for term in terms])

    # Any two prompts have a cosine of about 0.8, so what they share is taken out first.
    centre = vectors[: len(entries)].mean(0)
    cosines = F.normalize(labels - centre, dim=1) @ F.normalize(vectors - centre, dim=1).T
    near = cosines >= (ALMOST_AS_NEAR * cosines.amax(1, keepdim=True)).clamp(min=LEAST_COSINE)
    meant = {term for term, is_near in zip(terms, near.any(0), strict=True) if is_near}

    def penalty(entry: str, group: dict) -> float:
        if meant.intersection([entry, *group["broader"]]):
            return torch.inf
        return FOREGROUND_PENALTY if group.get("foreground") else 0.0

    return vectors[: len(entries)], torch.tensor([penalty(*pair) for pair in entries])
