"""Tags from the labels' words alone, on a tiny random SigLIP."""

import json
import logging
import shutil
from collections import defaultdict

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from support import TINTS, draw_picture

from pipeline import UserError, export_onnx
from pipeline.config.schema import NetSpec
from pipeline.datasets.split import names_only
from pipeline.heads.names import Vocabulary
from pipeline.heads.tagger import fit_tagger
from pipeline.images.transforms import read_resized
from pipeline.nets import siglip_text
from pipeline.nets.siglip_text import TextEncoder, prompt
from pipeline.tagging.zero_shot import SIGLIP, zero_shot_predictor

pytest_plugins = ["tiny_siglip"]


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
        torch.testing.assert_close(TextEncoder(SIGLIP)(texts), expected, atol=1e-5, rtol=0)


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


def test_own_weights_bring_their_own_text_tower(tiny_siglip, project):
    state = load_file(tiny_siglip / "model.safetensors")
    flipped = {f"text_model.head.{n}": -state[f"text_model.head.{n}"] for n in ("weight", "bias")}
    save_file(state | flipped | {"logit_scale": torch.zeros(1)}, "own.safetensors")
    own = TextEncoder(NetSpec(arch=SIGLIP.arch, weights="own.safetensors"))
    torch.testing.assert_close(own(["sea"]), -TextEncoder(SIGLIP)(["sea"]))
    assert own.logit_scale == 1

    save_file({k: v for k, v in state.items() if k.startswith("vision")}, "half.safetensors")
    error = project.fails(
        "run", "--dataset", "photos", "--set", "nets.siglip.weights=half.safetensors"
    )
    assert "half.safetensors has no text tower" in error
    assert not list(project.folder.rglob("features-*"))


def test_one_option_chooses_another_siglip(tiny_siglip, project):
    other = tiny_siglip.parents[2] / "models--acme--siglip2-280"
    snapshot = shutil.copytree(tiny_siglip.parents[1], other) / "snapshots" / tiny_siglip.name
    config = json.loads((snapshot / "config.json").read_text())
    config["vision_config"]["image_size"] = 280
    (snapshot / "config.json").write_text(json.dumps(config))
    state = load_file(tiny_siglip / "model.safetensors")
    state["vision_model.embeddings.position_embedding.weight"] = torch.zeros(25, 32)
    state["logit_scale"] = torch.tensor([-20.0])
    save_file(state, snapshot / "model.safetensors")

    words = "photos/test/beach", "--siglip", "acme/siglip2-280"
    rows = project.predict(*words, "--labels", "sea,wood", "--closed-set")
    assert [float(row["confidence"]) for row in rows] == [0.5] * 6
    assert "0 newly computed" in project.ok("extract-features", *words).stdout
    found = project.ok("search", *words, "--text", "sea")
    assert "Extracting" not in found.stderr
    assert len(found.stdout.splitlines()) == 7
    assert "only one of" in project.fails("predict", *words, "--model", "m.safetensors")
    assert "OWNER/NAME" in project.fails("search", "photos", "--text", "a", "--siglip", "large")


def test_labels_become_prompts():
    assert prompt("tennis_court/indoor") == "a photo of an indoor tennis court"
    assert prompt("living-room") == prompt(" Living Room") == "a photo of a living room"


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        (["living_room", "Living room"], "given twice"),
        ([], "from 1 to 5000"),
        (["sofa=couch", "Couch"], "given twice"),
        (["kitchen", " _"], "has no words"),
        (["kitchen", "Unknown"], "get that answer anyway"),
    ],
)
def test_bad_labels_are_refused_before_any_download(labels, complaint):
    with pytest.raises(UserError, match=complaint):
        zero_shot_predictor(labels)


@pytest.fixture
def answer(monkeypatch):
    """answer(labels, glacier=13) labels a picture with these logits, and 0 for all other terms.

    Each term has an axis of its own, but for two German words that lean towards their translations.
    """
    axes = defaultdict(lambda: torch.eye(400)[len(axes)])
    translations = {prompt("Küche"): prompt("kitchen"), prompt("Tiere"): prompt("animal")}

    def vector(text):
        return F.normalize(axes[text] + axes[translations.get(text, text)], dim=0)

    monkeypatch.setattr(TextEncoder, "__call__", lambda _, ts: torch.stack([*map(vector, ts)]))
    monkeypatch.setattr(TextEncoder, "logit_scale", 100)

    def answer(labels, closed_set=False, **logits):
        picture = sum(logit / 100 * axes[prompt(term)] for term, logit in logits.items())
        picture = picture + (1 - picture.square().sum()).sqrt() * axes["the rest"]
        classifier = fit_tagger(
            TextEncoder(SIGLIP), names_only(labels, ()), {}, closed_set=closed_set
        ).classifier
        assert classifier.rejects_unfamiliar == classifier.judges_familiarity == (not closed_set)
        probabilities, familiar = classifier({"siglip.feature": picture[None, None]})
        assert probabilities.shape == (1, len(labels))
        return labels[probabilities.argmax()] if familiar else "unknown"

    return answer


def test_a_picture_that_fits_no_label_is_unknown(answer):
    glacier = {"glacier": 14, "mountain": 10, "valley": 9, "garden": 3}
    assert answer(["kitchen", "garden"], **glacier) == "unknown"
    assert answer(["kitchen", "garden"], closed_set=True, **glacier) == "garden"
    assert answer(["kitchen", "mountain"], **glacier) == "mountain"
    assert answer(["kitchen", "garden"], black_screen=12, blur=9, garden=2) == "unknown"


def test_what_stands_in_a_scene_weighs_less_than_another_scene(answer):
    assert answer(["kitchen", "garden"], kitchen=7, child=12, family=12, cake=11) == "kitchen"
    assert answer(["kitchen", "garden"], kitchen=7, cafe=12, bar=12, bakery=11) == "unknown"


def test_entries_that_a_label_covers_do_not_count_against_it(answer):
    assert answer(["Küche", "garden"], kitchen=15, cafe=14, bar=14) == "Küche"
    rooms = {"bedroom": 14, "nursery": 12, "attic": 11}
    assert answer(["indoor", "outdoor"], indoor=6, **rooms) == "indoor"
    assert answer(["Tiere", "garden"], animal=5, dog=15, cat=12, bear=11) == "Tiere"
    assert answer(["Tiere", "garden"], animal=5, **rooms) == "unknown"


def test_onnx_rejects_the_same_pictures(tiny_siglip, tmp_path):
    predictor = zero_shot_predictor(["indoor", "wood"], float32=True)
    files = [draw_picture(tmp_path / f"{n}.png", tint, n) for n, tint in enumerate(TINTS.values())]
    pixels = torch.from_numpy(np.stack([read_resized(file, predictor.views) for file in files]))
    features = {"siglip.feature": predictor.encoders["siglip"].engine(pixels.numpy())["feature"]}
    margins = predictor.classifier.rejector(features)
    predictor.classifier.rejector.bias.sub_(margins.mean())  # so that both answers occur
    level = logging.getLogger("torch.onnx").level
    export_onnx(predictor, tmp_path / "model.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    familiar = session.run(None, {"pixels": pixels.numpy()})[1]
    assert familiar.tolist() == (margins > margins.mean()).tolist()
    assert session.get_modelmeta().custom_metadata_map["rejects_unfamiliar"] == "true"
    assert logging.getLogger("torch.onnx").level == level


def test_the_bundled_vectors_cover_the_vocabulary(monkeypatch):
    with np.load(siglip_text.BUNDLED) as bundled:
        monkeypatch.setattr(siglip_text, "content_hash", lambda _, h=str(bundled["weights"]): h)
    text = siglip_text.TextEncoder(SIGLIP)
    text._weights = None  # so a missing vector cannot be computed
    vocabulary = Vocabulary(text, ["beach"])
    nearest = (vocabulary.entries @ text([prompt("beach")])[0]).topk(3).indices
    assert "beach" in vocabulary.words[nearest[0]]
    torch.testing.assert_close(vocabulary.entries.norm(dim=1), torch.ones(len(vocabulary.words)))
