"""SigLIP 2's text tower, which turns class names and search phrases into vectors."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config.schema import NetSpec
from pipeline.downloads.hub_client import model_file
from pipeline.nets.backbone import State
from pipeline.nets.checkpoints import read_checkpoint
from pipeline.nets.siglip import hub_config, shape_of
from pipeline.nets.weights import find_weights
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import digest, strip_prefix
from pipeline.store.cache import Table
from pipeline.store.hashes import content_hash

BATCH = 16
# The default model's vectors of the vocabulary, which would take two cores 20 seconds to compute.
# `python -m benchmarks.vocabulary` writes them.
BUNDLED = Path(__file__).with_name("vocabulary.npz")


def prompt(label: str) -> str:
    """The sentence for a label: "tennis_court/indoor" gives "a photo of an indoor tennis court"."""
    spaced = re.sub("[_-]", " ", " ".join(label.split("/")[::-1]))
    words = " ".join(spaced.lower().split())
    return f"a photo of {'an' if words[:1] in 'aeiou' else 'a'} {words}"


class TextEncoder:
    """The text tower that was trained with the image tower `spec`, from the same weights file.

    Making one reads nothing. Its vectors are kept in the cache, so each text is encoded once.
    """

    def __init__(self, spec: NetSpec) -> None:
        self.spec = spec

    @cached_property
    def logit_scale(self) -> float:
        """The factor that turns the cosine of an image and a text into the model's logit."""
        return self.state()["logit_scale"].float().exp().item()

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """The unit vectors [len(texts), dim] of `texts`."""
        weights = content_hash(self._weights)
        keys = {text: digest(weights, text) for text in texts}
        table = Table("texts")
        found = _bundled() | table.get(keys.values())
        if missing := [text for text, key in keys.items() if key not in found]:
            encoded = encode_texts(self.spec.arch, self.state(), missing).numpy()
            new = {keys[t]: vector.tobytes() for t, vector in zip(missing, encoded, strict=True)}
            table.put(new)
            found |= new
        return torch.from_numpy(np.stack([np.frombuffer(found[keys[t]], "<f4") for t in texts]))

    @cached_property
    def _weights(self) -> Path:
        if not (weights := find_weights(self.spec)):
            raise UserError(f"{self.spec.arch} needs weights to read class names.")
        return weights

    def state(self) -> State:
        """The tensors of the whole model. Weights of the image tower alone are refused."""
        state = read_checkpoint(self._weights).state
        if not {"logit_scale", "text_model.head.weight"} <= state.keys():
            raise UserError(
                f"{self._weights} has no text tower to read class names with: give the whole "
                "model's weights, or use a recipe with no anchored head."
            )
        return state


@cache
def _bundled() -> dict[str, bytes]:
    with np.load(BUNDLED) as bundled:
        return dict(zip(bundled["keys"], map(bytes, bundled["vectors"]), strict=True))


@torch.no_grad()
def encode_texts(repository: str, model: State, texts: Sequence[str]) -> Tensor:
    """Unit vectors [texts, dim] of `texts`, by the `model` in `repository`, with no cache."""
    from sentencepiece import SentencePieceProcessor

    config = hub_config(repository).get("text_config", {})
    if config.get("vocab_size", 32_000) == 32_000:  # the first SigLIP has another tokenizer
        raise UserError(f"{repository} cannot read class names: use a SigLIP 2 model.")
    tokenizer = SentencePieceProcessor(model_file=str(model_file(repository, "tokenizer.model")))
    state = {name: value.float() for name, value in strip_prefix("text_model.", model).items()}
    shape, positions = shape_of(repository, config), state["embeddings.position_embedding.weight"]
    with torch.device("meta"):
        encoder, norm, length = shape.encoder(), shape.norm(), len(positions)
    encoder.load_state_dict(strip_prefix("encoder.", state), assign=True)
    norm.load_state_dict(strip_prefix("final_layer_norm.", state), assign=True)
    # The tower reads its last position, so every text is padded to the length it was trained on.
    tokens = torch.full((len(texts), length), tokenizer.pad_id())
    for row, text in zip(tokens, texts, strict=True):
        ids = tokenizer.encode(text.lower().encode(errors="replace"))[: length - 1]
        row[: len(ids) + 1] = torch.tensor([*ids, tokenizer.eos_id()])
    vectors = []
    with progress("Reading labels", len(texts), "text") as bar:
        for batch in tokens.split(BATCH):
            x = encoder(state["embeddings.token_embedding.weight"][batch] + positions)
            vectors.append(F.linear(norm(x[:, -1]), state["head.weight"], state["head.bias"]))
            bar.update(len(batch))
    return F.normalize(torch.cat(vectors), dim=1)
