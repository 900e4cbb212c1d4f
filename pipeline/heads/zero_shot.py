"""Classes from their names alone: SigLIP compares an image with the names' text vectors.

A softmax over the classes always names one of them. To answer "unknown", the best class is also
compared with a general vocabulary, as negative labels.
"""

import tomllib
from importlib.resources import files

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.heads.base import Features, Head, unit_vectors
from pipeline.heads.ood import Rejector
from pipeline.nets.siglip_text import TextEncoder, prompt

FEATURE = "siglip.feature"
# These three were chosen on MiniPlaces' training images. The last two are in logits.
BEST_ENTRIES = 3  # their mean is steadier than the best one alone
MARGIN = 3.5  # how far the best label may fall short of them
FOREGROUND_PENALTY = 2.0  # a kitchen with a child in it is still a kitchen
# A label means its nearest term, and any term almost as near, unless all are far.
ALMOST_AS_NEAR, LEAST_COSINE = 0.9, 0.3


class ZeroShotHead(Head):
    """SigLIP's logits [batch, texts], from `texts`: unit vectors times the model's logit scale."""

    texts: Tensor

    def __init__(self, texts: Tensor) -> None:
        super().__init__([FEATURE])
        self.register_buffer("texts", texts)

    def forward(self, features: Features) -> Tensor:
        """The logits [batch, texts] for `features`."""
        return unit_vectors(features, self.inputs) @ self.texts.T


def zero_shot_rejector(text: TextEncoder, labels: Tensor) -> Rejector:
    """Reject an image whose best of `labels` [labels, dim] falls MARGIN short of the vocabulary."""
    scale, (entries, penalties) = text.logit_scale, _negative_labels(text, labels)
    state = {"texts": scale * labels, "entries": scale * entries, "penalties": penalties}
    state["shares"] = torch.full((BEST_ENTRIES,), 1 / BEST_ENTRIES)
    state |= {"slope": torch.tensor(1.0), "bias": torch.tensor(MARGIN)}
    return Rejector(FEATURE, state | {"weight": torch.zeros(labels.shape[1])})


def _negative_labels(text: TextEncoder, labels: Tensor) -> tuple[Tensor, Tensor]:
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
