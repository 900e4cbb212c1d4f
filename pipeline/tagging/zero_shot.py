"""Tags with no training: a SigLIP 2 model under the tagger with no labels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from pipeline.config.schema import NetSpec, Views
from pipeline.datasets.split import names_only, wordings
from pipeline.encoding.extraction import Encoder, encode
from pipeline.encoding.lazy_net import LazyNet
from pipeline.heads.classifier import Classifier
from pipeline.heads.tagger import fit_tagger
from pipeline.images.decode import ImageSource
from pipeline.nets.siglip import hub_config
from pipeline.nets.siglip_text import TextEncoder, prompt
from pipeline.runtime.errors import UserError
from pipeline.tagging.answers import UNKNOWN
from pipeline.tagging.predictor import Predictor, several

# As in the recipe frozen-siglip, so that the two share their features.
SIGLIP = NetSpec(arch="google/siglip2-base-patch16-224")
VIEWS = Views(resize=224, crop=224, fit="fold", filter="bicubic", colour_profiles=True)
MOST_LABELS = 5000


class DualEncoder:
    """A SigLIP 2 model: an image encoder, and the text encoder that was trained with it.

    Args:
        repository: OWNER/NAME on the hub; by default the model of the recipe frozen-siglip.
        float32: encode images in float32, also where a smaller type is faster.

    Example:
        >>> model = DualEncoder()
        >>> model.embed_images(["a.jpg", "b.jpg"]) @ model.embed_texts(["red barn"]).T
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

    @cached_property
    def _encoders(self) -> dict[str, Encoder]:
        return {"siglip": self.image_encoder()}

    def embed_images(self, images: ImageSource | Iterable[ImageSource]) -> np.ndarray:
        """Unit vectors [images, dim], as `extract-features` writes. A bad image is a UserError."""
        vectors = []
        for n, each in enumerate(chain.from_iterable(encode(self._encoders, several(images)))):
            if each.error:
                raise UserError(f"Cannot read image {n}, counted from 0: {each.error}.")
            vectors.append((row := each.features["siglip.feature"][0]) / np.linalg.norm(row))
        return np.array(vectors, np.float32)

    def embed_texts(self, texts: str | Sequence[str]) -> np.ndarray:
        """Unit vectors [texts, dim]. The product with an image's is the score of `search`."""
        phrases = list(map(plain_phrase, [texts] if isinstance(texts, str) else texts))
        return self.text(phrases).numpy() if phrases else np.empty(0, np.float32)

    def predictor(self, classifier: Classifier, classes: Sequence[str]) -> Predictor:
        """The image tower under a `classifier` that reads "siglip.feature"."""
        return Predictor({"siglip": self.net}, classifier, self.views, classes, self.float32)


def plain_phrase(text: str) -> str:
    """`text` as the text tower was trained to read it."""
    return " ".join(text.lower().split())


def zero_shot_predictor(
    labels: Sequence[str] = (),
    float32: bool = False,
    closed_set: bool = False,
    siglip: str | None = None,
    tags: Sequence[str] = (),
) -> Predictor:
    """A predictor that needs no training. Its scores rank the labels, and are uncalibrated.

    Args:
        labels: the classes' names, best in English. "sofa=couch" is one class with two wordings.
        float32: run the net in float32, also where a smaller type is faster.
        closed_set: give every image its best label. Otherwise one that fits none is "unknown".
        siglip: another SigLIP 2 model on the hub, as OWNER/NAME.
        tags: the names of free-standing tags, of which an image may have any number.

    Example:
        >>> zero_shot_predictor(["kitchen", "garden"]).predict("photo.jpg")[0].label
    """
    _check_names(labels, tags, closed_set)
    model = DualEncoder(siglip, float32)
    tagger = fit_tagger(model.text, names_only(labels, tags), {}, closed_set=closed_set)
    return model.predictor(tagger.classifier, labels)


def _check_names(labels: Sequence[str], tags: Sequence[str], closed_set: bool) -> None:
    if isinstance(labels, str) or isinstance(tags, str):
        raise UserError('Give the names as a list, such as ["kitchen", "garden"].')
    if not (labels or tags) or len(labels) > MOST_LABELS:
        raise UserError(f"Give from 1 to {MOST_LABELS} labels, or some tags.")
    counts = Counter(prompt(wording) for name in (*labels, *tags) for wording in wordings(name))
    for name in (*labels, *tags):
        if prompt(name) == prompt(""):
            raise UserError(f"The name {name!r} has no words: remove or rename it.")
        if any(counts[prompt(wording)] > 1 for wording in wordings(name)):
            raise UserError(f"The name {name!r} is given twice: remove or rename one.")
        if prompt(name) == prompt(UNKNOWN) and not closed_set:
            raise UserError(
                f"Remove the name {name!r}: images that fit no label get that answer anyway."
            )
        if "|" in name and name in tags:
            raise UserError(f"The tag {name!r} has a |, which joins tags: join wordings with =.")
