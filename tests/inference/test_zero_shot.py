"""Tags from the labels' words alone, on a tiny random SigLIP."""

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from sentencepiece import SentencePieceProcessor
from support import TINTS, draw_picture

from pipeline.inference.zero_shot import SIGLIP, zero_shot_predictor
from pipeline.models.siglip_text import text_vectors

pytest_plugins = ["tiny_siglip"]
REPOSITORY = SIGLIP.arch


def tokens_of(repository, texts):
    tokenizer = SentencePieceProcessor(model_file=str(repository / "tokenizer.model"))
    rows = [[*tokenizer.encode(text.lower())[:63], 1] for text in texts]
    return torch.tensor([row + [0] * (64 - len(row)) for row in rows])


def test_the_text_tower_gives_the_vectors_of_transformers(tiny_siglip):
    texts = ["a photo of a beach", "Küche", "", "long " * 100]
    reference = transformers.SiglipModel.from_pretrained(tiny_siglip).text_model
    expected = F.normalize(reference(tokens_of(tiny_siglip, texts)).pooler_output, dim=1)
    assert (expected @ expected.T).triu(1).max() < 0.99
    for _ in ("computed", "from the cache"):
        torch.testing.assert_close(text_vectors(REPOSITORY, texts), expected, atol=1e-5, rtol=0)


def test_the_answer_is_that_of_transformers(tiny_siglip, tmp_path):
    files = [draw_picture(tmp_path / f"{n}.png", tint, n) for n, tint in enumerate(TINTS.values())]
    predictor = zero_shot_predictor(["sea", "Old_Town", "wood"], float32=True, closed_set=True)
    rows = predictor.predict(files, top_k=3)

    texts = ["a photo of a sea", "a photo of an old town", "a photo of a wood"]
    pictures = [Image.open(file).resize((224, 224), Image.Resampling.BICUBIC) for file in files]
    pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1
    model = transformers.SiglipModel.from_pretrained(tiny_siglip)
    expected = model(tokens_of(tiny_siglip, texts), pixels).logits_per_image.softmax(1).detach()
    assert expected.std(0).min() > 0.01  # the pictures matter
    scores = [[dict(row.top)[label] for label in predictor.classes] for row in rows]
    np.testing.assert_allclose(scores, expected, atol=2e-3)
    assert [row.label for row in rows] == [predictor.classes[n] for n in expected.argmax(1)]
