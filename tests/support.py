"""Small datasets and a way to call the command, for tests."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from pipeline.cli import cli
from pipeline.experiments.workspace import Workspace

TINTS = {"beach": (200, 170, 90), "church/indoor": (90, 70, 180), "forest": (50, 160, 70)}


def draw_picture(path, tint, seed):
    rng = np.random.default_rng(seed)
    blotches = rng.normal(tint, 35, (5, 6, 3)) + rng.normal(0, 12, 3)
    picture = Image.fromarray(blotches.clip(0, 255).astype("u1"))
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.resize((int(rng.integers(60, 90)), 56), Image.Resampling.BICUBIC).save(path)
    return path


def draw_dataset(folder, train=16, test=6):
    for number, (name, tint) in enumerate(TINTS.items()):
        for index in range(train + test):
            part = "train" if index < train else "test"
            draw_picture(folder / part / name / f"{index:02}.jpg", tint, [number, index])


def write_object_weights(path):
    """A random net whose batch norms have seen pictures, so that its features tell them apart."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    net = timm.create_model("test_efficientnet", num_classes=20, bn_momentum=1.0)
    net(torch.randn(32, 3, 1, 1) + 0.3 * torch.randn(32, 3, 64, 64))
    save_file(net.state_dict(), path)


@dataclass
class Project:
    folder: Path

    @property
    def run(self):
        return Workspace().open()

    def ok(self, *words):
        result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def fails(self, *words):
        """The one line that says why."""
        result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code != 0, result.output
        last = result.stderr.splitlines()[-1]
        assert last.startswith("Error: "), result.stderr
        return last

    def evaluate(self, *words):
        return json.loads(self.ok("evaluate", "--json", *words).stdout)

    def predict(self, *words):
        return list(csv.DictReader(io.StringIO(self.ok("predict", *words).stdout)))

    def start(self, *words, launcher=(), **options):
        """The real command in a process of its own."""
        command = [sys.executable, *launcher, "-m", "pipeline", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, **pipes | options)
