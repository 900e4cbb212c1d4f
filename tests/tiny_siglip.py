"""A tiny SigLIP 2 with random weights, in a hub cache of its own, so that tests need no network.

A test module gets the fixture `tiny_siglip` with:

    pytest_plugins = ["tiny_siglip"]

Its vectors mean nothing, but they differ from picture to picture and from text to text.
"""

import io
import json
import string
from pathlib import Path

import pytest

from pipeline.downloads.hub_client import REVISIONS

REPOSITORY = "google/siglip2-base-patch16-224"
WIDTH = 32
TOWER = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture
def tiny_siglip(tmp_path_factory, monkeypatch):
    """The repository's folder. This process and its children find it in place of the real one."""
    from huggingface_hub import constants

    hub = tmp_path_factory.getbasetemp() / "tiny-siglip-hub"
    cached = hub / f"models--{REPOSITORY.replace('/', '--')}"
    snapshot = cached / "snapshots" / REVISIONS[REPOSITORY]
    if not (cached / "refs").is_dir():
        write_repository(snapshot)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(snapshot.name)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub))
    return snapshot


def write_repository(folder: Path):
    import torch
    import transformers
    from safetensors.torch import save_file
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    folder.mkdir(parents=True, exist_ok=True)
    sentences = ["a photo of a beach", "a photo of an indoor church", string.ascii_lowercase]
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=(tokenizer := io.BytesIO()),
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
    )
    (folder / "tokenizer.model").write_bytes(tokenizer.getvalue())
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    tokens["vocab_size"] = len(SentencePieceProcessor(model_proto=tokenizer.getvalue()))
    towers = {
        "text_config": TOWER | tokens,
        "vision_config": TOWER | {"image_size": 224, "patch_size": 56},
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "siglip"} | towers))
    statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.SiglipModel(transformers.SiglipConfig(**towers))
        # Padding and positions are kept small, or they would make all texts alike.
        embeddings = model.text_model.embeddings
        embeddings.token_embedding.weight.normal_()[0] = 0
        embeddings.position_embedding.weight.mul_(1e-4)
        model.logit_scale.fill_(3)
    save_file(model.state_dict(), folder / "model.safetensors")
