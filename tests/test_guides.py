"""The commands of the two guides, read from their pages and run on tiny nets."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from review_client import Page, review
from support import TINTS, draw_picture

pytest_plugins = ["tiny_siglip"]

ROOT = Path(__file__).parents[1]
TINY = [
    "precision=float32",
    "views={resize=64, crop=64, count=1, dense=false}",
    "solver={max_iter=2, batch_size=4, iter_size=1}",
]
TINY_NET = ["nets.scene.arch=test_resnet", "nets.scene.weights=scratch"]
SETTINGS = {
    "short.toml": TINY_NET + TINY,
    "caffe.toml": ["nets.scene.weights=scratch", *TINY],
    "placesnet-short": TINY_NET + TINY,
    "fosnet": [
        *("nets.scene.arch=test_resnet", "nets.scene.weights=required", *TINY),
        *("nets.object.arch=test_efficientnet", "nets.object.weights=object.safetensors"),
        *("fusion.solver.max_iter=2", "joint_solver={max_iter=1, batch_size=4, iter_size=1}"),
    ],
}
DEPLOY = 'input: "0" input_dim: [1, 3, 64, 64]' + "".join(
    f"""layer {{ name: "{n + 1}" type: "Convolution" bottom: "{n}" top: "{n + 1}"
    convolution_param {{ num_output: 4 kernel_size: {size} stride: {size} }} }}"""
    for n, size in enumerate([2, 2, 2, 2, 4])
)


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def commands(page):
    """The words of each command. A line of make gives the commands that it would run."""
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[0] == "make":
            plan = subprocess.check_output([*words, "--dry-run"], cwd=ROOT, text=True)
            for arguments in re.findall(r"^\S*/bin/pipeline (.*)", plan, re.M):
                yield ["pipeline", *shlex.split(arguments)]
        else:
            yield words


def test_the_papers_guide_runs_from_top_to_bottom(project):
    for name, text in zip(
        ("short.toml", "caffe.toml"), blocks("guide-papers.md", "toml"), strict=True
    ):
        Path(name).write_text(text)
    Path("deploy.prototxt").write_text(DEPLOY)
    for index in range(6):
        draw_picture(Path(f"places/train/{index % 2}/{index}.jpg"), (90, 90, 90), [9, index])

    printed = ""
    for _, *words in commands("guide-papers.md"):
        if "--dry-run" not in words:
            words = [re.sub("sample|sun397", "photos", word) for word in words]
        if "--recipe" in words:
            words += [f"--set={each}" for each in SETTINGS[words[words.index("--recipe") + 1]]]
        if words[0] == "pretrain":
            words += ["--dataset", "places"]
        printed += project.ok(*words).output

    assert "The table needs 2 run(s); 1 finished." in printed
    assert re.findall(r"^\d: model-s +(\S+) +2 ", printed, re.M) == ["0.0002", "0.002"]
    assert re.findall(r"^\d: model-f@cost=(\S+)", printed, re.M) == ["1", "10"]
    assert "The table needs 10 run(s); 0 finished." in printed
    assert "Net scene starts from run places" in printed
    assert "ccm-ccg-bn" in project.evaluate()["heads"]


def test_the_photos_guide_runs_from_top_to_bottom(project, tiny_siglip):
    classes = dict(zip(TINTS, ("desert", "mountain", "ocean"), strict=True))
    rows = [
        f"{file},{name}"
        for folder, name in classes.items()
        for file in Path("photos/train", folder).iterdir()
    ]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    draw_picture(Path("photos/31.jpg"), TINTS["forest"], 0)

    *steps, serve, curl = commands("guide-photos.md")
    for _, command, *words in steps:
        if command == "review":
            review(project, words, Page.settled)
        else:
            project.ok(command, *words)
    assert any(Path("sorted").glob("*/*.jpg")) and any(Path("photos").rglob("*.jpg.xmp"))

    port, (*_, image, url) = serve[-1], curl
    with project.start(*serve[1:-1], 0) as server:
        try:
            address = server.stdout.readline().strip()
            url = url.replace(f"http://127.0.0.1:{port}", address)
            answer = json.load(
                build_opener(ProxyHandler({})).open(url, Path(image[1:]).read_bytes())
            )
        finally:
            server.kill()
    assert answer["label_1"] == classes["forest"]
