"""Write the bundled text vectors of the vocabulary. Run it after changing the terms or prompts."""

import tomllib
from importlib.resources import files

import numpy as np

from pipeline.nets.siglip_text import BUNDLED, TextEncoder, encode_texts, prompt
from pipeline.nets.weights import find_weights
from pipeline.store.artefacts import digest
from pipeline.store.hashes import content_hash
from pipeline.tagging.zero_shot import SIGLIP


def prompts():
    listing = (files("pipeline.heads") / "vocabulary.toml").read_text("utf-8")
    groups = tomllib.loads(listing)["groups"]
    return sorted(
        {prompt(term) for group in groups for term in group["entries"] + group["broader"]}
    )


if __name__ == "__main__":
    weights, texts = content_hash(find_weights(SIGLIP)), prompts()
    vectors = encode_texts(SIGLIP.arch, TextEncoder(SIGLIP).state(), texts).numpy()
    keys = [digest(weights, text) for text in texts]
    np.savez(BUNDLED, weights=weights, keys=keys, vectors=vectors.astype("<f4"))
    print(f"{BUNDLED}: {len(texts)} texts")
