"""Plug-ins, as docs/extending.md shows them. Its examples are read from the page."""

import csv
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from support import Project

from pipeline import Predictor, UserError, load_features
from pipeline.config.loading import load_recipe
from pipeline.config.registry import BACKBONES, HEADS, LOSSES, load_plugin
from pipeline.experiments.workspace import Workspace
from pipeline.images.transforms import read_resized
from pipeline.nets.factory import load_net, load_pretrained
from pipeline.store.artefacts import read_info, read_tensors, save_tensors
from pipeline.store.shared import store_entries
from pipeline.tagging.onnx_export import WholeModel

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


BACKBONE, LOSS, HEAD = blocks("python")
*RECIPE, HEAD_ONLY_RECIPE = blocks("toml")
(COMMANDS,) = blocks("sh")
PLUGIN = ("--plugin", "mine.py")
RUN = ("run", "--dataset", "photos", "--recipe", "mine.toml")
FINETUNE = ("finetune", *RUN[1:])


def forget_plugins():
    for table in (HEADS, LOSSES, BACKBONES):
        for name in [name for name in table if table.code_id(name)]:
            del table.entries[name]


class Shell(Project):
    """Each command starts with no plug-in loaded, as a process of its own would."""

    def ok(self, *words):
        forget_plugins()
        return super().ok(*words)

    def fails(self, *words):
        forget_plugins()
        return super().fails(*words)

    def heads(self):
        return json.loads(self.ok(*PLUGIN, "evaluate", "--json").stdout)["heads"]


def edit(old, new, file="mine.py"):
    text = Path(file).read_text()
    assert text.count(old) == 1
    Path(file).write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def page_folder(template, tmp_path_factory):
    """The folder in which the page's commands have run."""
    folder = tmp_path_factory.mktemp("page")
    shutil.copytree(template / "photos", folder / "photos")
    (folder / "mine.py").write_text("\n\n".join(blocks("python")))
    (folder / "mine.toml").write_text("\n".join(RECIPE))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PIPELINE_WORKSPACE", str(folder / "workspace"))
        patch.setenv("PIPELINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for program, *words in map(shlex.split, COMMANDS.splitlines()):
            if program == "export":
                patch.setenv(*words[0].split("="))
            else:
                Shell(folder).ok(*words)
    return folder.rename(folder.with_name("page-moved"))


@pytest.fixture
def mine(page_folder, tmp_path, monkeypatch):
    shutil.copytree(page_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    forget_plugins()
    yield Shell(tmp_path)
    forget_plugins()


def test_the_head_is_calibrated_evaluated_compared_and_reported(mine):
    train, test = (load_features(part) for part in ("train", "test"))
    x, queries = (part.arrays["scene.feature"].mean(1) for part in (train, test))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    means = np.stack([x[train.labels == label].mean(0) for label in range(3)])
    answers = (queries @ means.T / np.linalg.norm(means, axis=1)).argmax(1)
    head = mine.heads()["nearest"]
    assert x.shape[1] == 4 * 16  # the recipe's width, not the default
    assert head["top1"] == pytest.approx(100 * np.mean(answers == test.labels))
    assert head["top1"] > 80 and head["calibrated"] and head["held_out"]["rows"] == 12
    compared = json.loads(mine.ok(*PLUGIN, "compare", "own", "nearest", "--json").stdout)
    assert compared["b"]["top1"] == pytest.approx(head["top1"])
    assert "nearest" in mine.run.report_path.read_text(encoding="utf-8")


def test_the_run_and_both_exports_agree(mine, monkeypatch):
    rows = list(csv.DictReader(Path("labels.csv").read_text(encoding="utf-8").splitlines()))
    files = [row["path"] for row in rows]
    monkeypatch.syspath_prepend(mine.folder)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    __import__("mine")  # as the page says for Python
    live = Predictor.from_run(head="nearest", float32=True)
    pixels = np.stack([read_resized(Path(file), live.views) for file in files])
    with torch.no_grad():
        expected = WholeModel(live)(torch.from_numpy(pixels))[0].numpy()
        loaded = WholeModel(Predictor.load("model.safetensors"))(torch.from_numpy(pixels))[
            0
        ].numpy()
    from_onnx = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})[0]
    np.testing.assert_allclose(loaded, expected, atol=1e-4)
    np.testing.assert_allclose(from_onnx, expected, atol=1e-4)
    assert len(rows) == 66
    assert [row["label"] for row in rows] == [live.classes[i] for i in expected.argmax(1)]


def test_the_loss_is_added_with_its_weight(mine):
    for step in read_info(mine.run.net_path("scene"), "net")["history"]:
        assert step["confidence-penalty"] < 0
        total = step["cross_entropy"] + 0.1 * step["confidence-penalty"]
        assert step["loss"] == pytest.approx(total, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "output", "width"), [("stages", "logits2", 3), ("frozen", "feature1", 16)]
)
def test_the_backbone_serves_every_kind_of_net_and_loads_its_weights(mine, kind, output, width):
    load_plugin(Path("mine.py"))
    tuned = load_net(mine.run.net_path("scene"))
    save_file(tuned.trunk.state_dict(), "trunk.safetensors")
    spec = mine.run.recipe.nets["scene"].model_copy(update={"kind": kind})
    net = load_pretrained(spec, Path("trunk.safetensors"), 64, "abc").eval()
    rgb = torch.rand(2, 3, 64, 64)
    assert net(rgb)[output].shape == (2, width)
    last = net(rgb)["feature3" if kind == "stages" else "feature"]
    torch.testing.assert_close(last, tuned(rgb)["feature"])


def test_the_head_alone_goes_on_a_bundled_recipe(mine):
    Path("head.py").write_text(HEAD)
    Path("head.toml").write_text(HEAD_ONLY_RECIPE)
    load_plugin(Path("head.py"))
    recipe = load_recipe("head.toml")
    assert recipe.candidates == ("nearest",) and recipe.heads["nearest"].scale == 20


GATE = """
from pipeline import TrainedHead

@register_head("gate")
class Gate(TrainedHead):
    def __init__(self, settings, widths, n_classes):
        super().__init__(settings.inputs)
        self.linear = nn.Linear(widths[0], n_classes)

    def classify(self, vectors):
        return self.linear(vectors.tanh())
"""


def test_a_trained_head_goes_end_to_end(mine):
    Path("mine.py").write_text(Path("mine.py").read_text() + GATE)
    sets = [
        "heads.gate={kind='gate', inputs=['scene.feature']}",
        "default_head=gate",
        "end_to_end=true",
        "fusion.solver={base_lr=0.3, batch_size=8, max_iter=30}",
        "joint_solver={base_lr=0.001, batch_size=8, max_iter=2}",
    ]
    mine.ok(*PLUGIN, *RUN, *(word for each in sets for word in ("--set", each)))
    head = mine.heads()["gate"]
    assert head["trained"] == "end to end" and head["top1"] > 80


def test_what_needs_a_missing_plugin_is_refused_by_name(mine, monkeypatch):
    monkeypatch.syspath_prepend(mine.folder)  # it could be found, and is still not loaded
    for name, words in [
        ("nearest-mean", ("evaluate",)),
        ("nearest-mean", ("fuse",)),
        ("nearest-mean", ("export", "again.safetensors", "--head", "nearest")),
        ("plain-cnn", ("predict", "photos", "--head", "own")),
        ("plain-cnn", ("predict", "photos", "--model", "model.safetensors")),
        ("nearest-mean", RUN),
    ]:
        message = mine.fails(*words)
        assert name in message and "--plugin FILE.py" in message
    Path("some.py").write_text(HEAD)
    assert "no loss 'confidence-penalty'" in mine.fails("--plugin", "some.py", *RUN)
    Path("some.py").write_text(HEAD + LOSS)
    assert "plain-cnn takes none. If a plug-in" in mine.fails("--plugin", "some.py", *RUN)
    assert "fuse done" in mine.ok("status").stdout


TINY_SIGLIP = {"image_size": 64, "hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("part", "changes"),
    [
        ("head", {"kind": "xielu"}),
        ("head", {"kind": "xielu.ops:Head"}),
        ("net", {"arch": "xielu"}),
        ("net", {"arch": "xielu", "plugin": ""}),
        ("net", {"plugin": "xielu/ops.py"}),
        ("net", {"module": "xielu"}),
        ("net", {"arch": "timm"}),
        ("net", {"arch": "local-dir:xielu", "plugin": "", "options": {}}),
        ("net", {"arch": "hf-hub:xielu", "plugin": "", "options": {}}),
        ("siglip", {"hidden_act": "xielu"}),  # transformers imports a package of this name
        ("siglip", {"auto_map": {"AutoModel": "xielu.Net"}, "_attn_implementation": "xielu/ops"}),
    ],
)
def test_no_name_in_a_model_file_is_imported(mine, monkeypatch, part, changes):
    Path("xielu").mkdir()
    for file in ("__init__.py", "ops.py"):
        Path("xielu", file).write_text("open('imported', 'w').close()")
    Path("xielu/config.json").write_text('{"architecture": "test_resnet"}')
    monkeypatch.syspath_prepend(mine.folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    state, info = read_tensors(Path("model.safetensors"), "model")
    if part == "siglip":
        net = {"kind": "frozen", "arch": "hf-hub:xielu/net", "plugin": "", "options": {}}
        changes = net | {"siglip": TINY_SIGLIP | changes}
    (info["head"]["spec"] if part == "head" else info["nets"]["scene"]).update(changes)
    save_tensors(Path("changed.safetensors"), "model", state, info)
    load_plugin(Path("mine.py"))
    with pytest.raises(UserError):
        Predictor.load("changed.safetensors")
    assert not Path("imported").exists()


def test_a_plugin_cannot_stand_in_for_a_stored_timm_net(mine):
    state, info = read_tensors(mine.run.net_path("scene"), "net")
    info["blueprint"] |= {"arch": "resnet18", "plugin": ""}
    save_tensors(Path("timm.safetensors"), "net", state, info)
    edit('"plain-cnn"', '"resnet18"')
    load_plugin(Path("mine.py"))
    with pytest.raises(UserError, match="built-in backbone 'resnet18'"):
        load_net(Path("timm.safetensors"))


def test_editing_the_head_refits_it_and_nothing_else(mine):
    edit("# to [batch, classes], ready for a softmax", "# scores")
    assert "Fitting" not in mine.ok(*PLUGIN, "fuse").stderr
    edit("return self.scale *", "return -self.scale *")
    assert "fuse stale" in mine.ok(*PLUGIN, "status").stdout
    for words in (("evaluate",), ("predict", "photos", "--model", "model.safetensors")):
        assert "'nearest-mean' has been edited" in mine.fails(*PLUGIN, *words)
    result = mine.ok(*PLUGIN, *RUN)
    assert re.findall(r"Fitting (\S+)\.", result.stderr) == ["nearest"]
    assert "already fine-tuned" in result.stderr and "0 newly computed" in result.stderr
    assert mine.heads()["nearest"]["top1"] < 20
    assert "fuse done" in mine.ok(*PLUGIN, "status").stdout


def test_a_renamed_setting_is_named(mine):
    edit("scale: float", "factor: float")
    assert "(scale: " in mine.fails(*PLUGIN, "fuse")


@pytest.mark.parametrize(("old", "new"), [("ReLU", "Tanh"), ("(logs.exp", "(-logs.exp")])
def test_editing_the_backbone_or_the_loss_outdates_the_fine_tune(mine, old, new):
    before = mine.run.record.nets["scene"].id
    edit(old, new)
    assert "--force" in mine.fails(*PLUGIN, *FINETUNE)
    mine.ok(*PLUGIN, *FINETUNE, "--force")
    assert mine.run.record.nets["scene"].id != before


def test_weights_do_not_run_under_an_edited_backbone(mine):
    edit("nn.ReLU()", "nn.Tanh()")
    for source in (("--model", "model.safetensors"), ("--head", "own")):
        assert "'plain-cnn' has been edited" in mine.fails(*PLUGIN, "predict", "photos", *source)


BUFFER = 'self.register_buffer("means", torch.zeros(n_classes, sum(widths)))'
LEARNING = "self.means.index_add_(0, torch.from_numpy(data.train.labels), vectors)"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("NearestMean(Head)", "NearestMean(nn.Module)", "subclass of pipeline.Head"),
        ("Settings(Head.Settings)", "Settings", "subclass of Head.Settings"),
        (
            "settings, widths, n_classes)",
            "settings)",
            "__init__(self, settings, widths, n_",
        ),
        ("def forward", "def predict", "must define forward"),
        ("F.normalize(self.means).T", "F.normalize(self.means)[0]", "[batch, classes]"),
        (BUFFER, "self.means = torch.zeros(n_classes, sum(widths))", "register_buffer"),
        (LEARNING, f"{LEARNING}; self.scale = 3", "register_buffer"),
        (LEARNING, f"{LEARNING}; self.register_buffer('rows', vectors)", "override restore"),
        (LEARNING, f"{LEARNING}; self.chosen['k'] = vectors", "plain numbers"),
        ("PlainCNN(Backbone)", "PlainCNN(nn.Module)", "subclass of pipeline.Backbone"),
        ("width: int", "depth: int", "options.width: unknown key"),
    ],
    ids=lambda text: text[:16],
)
def test_a_faulty_head_or_setting_is_explained(mine, old, new, cause):
    edit(old, new)
    assert cause in mine.fails(*PLUGIN, *RUN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("self.trunk = ", "self.layers = ", "self.trunk"),
        ("self.trunk = ", "self.stem = nn.Linear(1, 1)\n        self.trunk = ", "stem.weight"),
        ("def maps", "def features", "must define maps"),
        ("return maps[1:]", "return maps[-1]", "a list of tensors"),
    ],
)
def test_a_faulty_backbone_is_explained_and_the_fine_tune_is_kept(mine, old, new, cause):
    edit(old, new)
    assert cause in mine.fails(*PLUGIN, *FINETUNE, "--force")
    assert Workspace().open("photos-split1-mine").is_ready


def test_a_loss_must_be_a_scalar(mine):
    edit(".sum(1).mean()", ".sum(1)")
    assert "confidence-penalty must return a scalar" in mine.fails(*PLUGIN, *FINETUNE, "--force")


def test_a_backbone_is_not_left_random_unasked(mine):
    edit('weights = "scratch"\n', "", "mine.toml")
    assert 'weights = "FILE"' in mine.fails(*PLUGIN, *FINETUNE)


def test_a_head_that_onnx_cannot_hold_is_explained(mine, monkeypatch):
    def untraceable(*_, **__):  # a real failure takes the exporter seconds
        raise torch.onnx.OnnxExporterError("Failed") from RuntimeError(".numpy() is not supported")

    monkeypatch.setattr(torch.onnx, "export", untraceable)
    message = mine.fails(*PLUGIN, "export", "new.onnx")
    assert ".numpy() is not supported" in message and ".safetensors" in message


def test_audit_computes_anew_after_a_backbone_is_edited(project):
    Path("mine.py").write_text(BACKBONE)
    Path("mine.toml").write_text(
        "views = { resize = 32, crop = 32 }\n"
        'nets.own = { arch = "plain-cnn", weights = "scratch" }\n'
        'heads.svm = { kind = "svm", inputs = ["own.feature"] }'
    )
    try:
        for activation in ("nn.ReLU()", "nn.Tanh()"):
            edit("nn.ReLU()", activation)
            Shell(project.folder).ok(*PLUGIN, "audit", *RUN[1:])
    finally:
        forget_plugins()
    assert [entry.images for entry in store_entries()] == [66, 66]
