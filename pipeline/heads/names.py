"""Names as text vectors, and the general vocabulary that they are compared with."""

import tomllib
from collections.abc import Sequence
from importlib.resources import files

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.datasets.split import wordings
from pipeline.nets.siglip_text import TextEncoder, prompt

# These were chosen on MiniPlaces' training images.
FOREGROUND_PENALTY = 2.0  # in logits: a kitchen with a child in it is still a kitchen
# A name means its nearest term, and any term almost as near, unless all are far.
ALMOST_AS_NEAR, LEAST_COSINE = 0.9, 0.3
PLAIN_COSINE = 0.42  # numbers and words such as "misc" stay under it
LEFT_OUT = 1e4  # the penalty of an entry that does not count


def name_vectors(text: TextEncoder, names: Sequence[str], also_bare: bool = False) -> Tensor:
    """Unit vectors [names, dim]: the mean over the prompts of each name's wordings.

    `also_bare` adds the words without "a photo of a", which suits tags such as night or clouds.
    """
    prompts = [[prompt(wording) for wording in wordings(name)] for name in names]
    if also_bare:
        prompts = [each + [sentence.split(" ", 4)[4] for sentence in each] for each in prompts]
    vectors = text([sentence for each in prompts for sentence in each])
    return F.normalize(torch.stack([v.mean(0) for v in vectors.split(list(map(len, prompts)))]))


class Vocabulary:
    """General terms for what an image may show, and which of them the `names` mean.

    Attributes:
        entries: unit vectors [entries, dim], of the `words`.
        penalties: [entries], for their logits as rivals of the names. An entry is left out if a
            name means the same, or means a broader term for it.
        is_plain: bool [names], true for a name that lies near some term, as "17" does not.
    """

    def __init__(self, text: TextEncoder, names: Sequence[str]) -> None:
        listing = (files(__package__) / "vocabulary.toml").read_text("utf-8")
        groups = tomllib.loads(listing)["groups"]
        entries = [(entry, group) for group in groups for entry in group["entries"]]
        broader = [term for group in groups for term in group["broader"]]
        terms = list(dict.fromkeys([entry for entry, _ in entries] + broader))
        vectors, listed = text([prompt(term) for term in terms]), list(map(wordings, names))
        self.entries, self.words = vectors[: len(entries)], [entry for entry, _ in entries]

        # Any two prompts have a cosine of about 0.8, so what they share is taken out first.
        centre, own = self.entries.mean(0), text([prompt(w) for each in listed for w in each])
        cosines = F.normalize(own - centre, dim=1) @ F.normalize(vectors - centre, dim=1).T
        near = cosines >= (ALMOST_AS_NEAR * cosines.amax(1, keepdim=True)).clamp(min=LEAST_COSINE)
        meant = {term for term, is_near in zip(terms, near.any(0), strict=True) if is_near}
        nearest = torch.stack([part.max() for part in cosines.split(list(map(len, listed)))])
        self.is_plain = nearest >= PLAIN_COSINE

        def penalty(entry: str, group: dict) -> float:
            if meant.intersection([entry, *group["broader"]]):
                return LEFT_OUT
            return FOREGROUND_PENALTY if group.get("foreground") else 0.0

        self.penalties = torch.tensor([penalty(*pair) for pair in entries])
