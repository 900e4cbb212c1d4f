"""The commands of docs/variants.md, read from the page."""

import re
import shlex
from pathlib import Path
from string import Template

from pipeline.experiments.workspace import Workspace

PAGE = (Path(__file__).parents[1] / "docs/variants.md").read_text(encoding="utf-8")
VARIABLES, *BLOCKS = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
TINY = {"DATA": "photos", "RECIPE": "brief.toml", "NET": "test_efficientnet"}
BRIEF = """extends = "gms2f-resnet18"
precision = "float32"
views = { resize = 32, crop = 32, count = 1, dense = false }
[nets.scene]
arch = "test_resnet"
weights = "scratch"
solver = { max_iter = 2, batch_size = 8 }
"""


def test_the_page_runs_from_top_to_bottom(project):
    assert re.findall(r"^(\w+)=", VARIABLES, re.M) == list(TINY)
    Path("brief.toml").write_text(BRIEF)
    lines = Template("".join(BLOCKS)).substitute(TINY).splitlines()
    results = [project.ok(*shlex.split(line.removeprefix("pipeline "))) for line in lines]
    _, _, status, repeated, table, _, _, _, costs, _, _ = results

    assert status.stdout.count("top-1 of model-s: ") == 3
    assert repeated.stderr.count("Run: ") == 1 and len(Workspace().runs()) == 4
    rows = [line.split()[:7] for line in table.stdout.splitlines() if ": model-s " in line]
    assert [(row[2], row[6]) for row in rows] == [("test_resnet", "2"), (TINY["NET"], "2")]
    assert re.findall(r"model-f@cost=(\S+)", costs.stdout) == ["0.1", "1", "10"]
    assert Path("vectors/train.libsvm").exists()
    assert (project.run.curves_folder / "scene.csv").exists()
