"""Kill each step at random moments, run it again, and compare with an unbroken run."""

import hashlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import click
import h5py
import timm
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from safetensors.torch import save

from pipeline.datasets.sources import load_split
from pipeline.downloads.hub_client import REVISIONS
from tests.tiny_siglip import REPOSITORY, write_repository

RECIPE = """
extends = "fosnet-cpu"
views = { resize = 128, crop = 96, count = 10 }
fusion.solver.max_iter = 30
nets.object = { arch = "test_resnet", weights = "trial-weights" }
nets.scene = { arch = "test_resnet", weights = "trial-weights", solver.max_iter = 60 }
heads.concat-svm = { solver = "liblinear" }
"""
FINETUNE = ["finetune", "--dataset", "../photos", "--recipe", "../recipe.toml"]
# Each starts from where the one before it ended, but for the download, which starts with no cache.
STEPS = {
    "download": [*FINETUNE, "--set", "solver.max_iter=1"],
    "finetune": FINETUNE,
    "extraction": ["extract-features"],
    "svm": ["svm"],
    "fusion": ["fuse"],
    "photos": ["extract-features", "new/half"],
    "prediction": ["predict", "new", "--out", "tags.csv", "--xmp", "--sort-into", "sorted"],
    "search": ["search", "new", "--text", "a red barn", "--out", "found.csv"],
    "audit": ["audit", "--dataset", "../photos", "--out", "audit.csv"],
    "pruning": ["store", "prune", "new/half"],
    "export": ["export", "model.safetensors"],
}


def serve_slowly(content: bytes) -> str:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            first = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
            self.send_response(416 if first >= len(content) else 206 if first else 200)
            self.send_header("Content-Length", str(len(content) - first))
            self.end_headers()
            for start in range(first, len(content), 50_000):
                self.wfile.write(content[start : start + 50_000])
                time.sleep(0.1)

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # killed clients are the point
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/weights.safetensors"


def start(step: str, folder: Path) -> subprocess.Popen:
    """Returns once the slow imports are done, which is when the work begins."""
    places = {"PIPELINE_WORKSPACE": "workspace", "PIPELINE_CACHE": "cache"}
    places["HF_HUB_CACHE"] = str(folder.with_name("hub"))
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.impatient", *STEPS[step]],
        cwd=folder,
        env=os.environ | places | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    process.stderr.readline()
    return process


def complete(step: str, folder: Path) -> float:
    process, began = start(step, folder), time.monotonic()
    errors = process.communicate()[1]
    if process.returncode:
        raise click.ClickException(f"{step} failed: {errors}")
    return time.monotonic() - began


def outcome(folder: Path) -> dict:
    """Every tensor, feature row and prediction, in whatever shards; and any litter."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.suffix == ".safetensors":
            found[name] = {
                k: hashlib.sha256(v.tobytes()).digest() for k, v in load_file(path).items()
            }
        elif path.is_symlink() and path.suffix != ".h5":  # shards end wherever the clock says
            found[name] = path.readlink()
        elif path.suffix == ".h5" and path.name != "split.h5":
            with h5py.File(path) as shard:
                for output, rows in shard["outputs"].items():
                    for key, row in zip(shard["hash"][:], rows[:], strict=True):
                        found.setdefault((name.parent, output, key), []).append(row.tobytes())
        elif path.suffix == ".xmp":  # without the time of writing
            found[name] = re.sub(rb">\d{16}<", b"><", path.read_bytes())
        elif path.suffix in (".csv", ".tmp", ".bytes"):
            found[name] = path.read_bytes()
    return found


def interrupt(step: str, folder: Path, after: float, how: signal.Signals) -> float | None:
    """The seconds that it took to stop, or None if it had already finished."""
    process = start(step, folder)
    time.sleep(after)
    sent = time.monotonic()
    if process.poll() is None:
        # A terminal sends Ctrl-C to the whole group; a kill hits the command alone.
        (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    errors = process.communicate()[1]  # waits for children too, as they hold the pipe
    if "Traceback" in errors:
        raise click.ClickException(f"{step} ended with a traceback: {errors}")
    return time.monotonic() - sent if process.returncode else None


def run_trials(step: str, base: Path, trials: int, rng: random.Random) -> bool:
    folder, before, after = base / "project", base / "before", base / "after"
    shutil.copytree(folder, before, symlinks=True)
    duration, expected = complete(step, folder), outcome(folder)
    folder.rename(after)
    same, stops = 0, []
    while len(stops) < trials:
        shutil.copytree(before, folder, symlinks=True)
        how = (signal.SIGKILL, signal.SIGINT)[len(stops) % 2]
        moment = rng.uniform(0, duration)
        if (seconds := interrupt(step, folder, moment, how)) is None:
            duration = moment
        else:
            complete(step, folder)
            same += outcome(folder) == expected
            stops.append(seconds)
        shutil.rmtree(folder)
    print(f"| {step} | {trials} | {same} | {max(stops):.2f} |", flush=True)
    (before if step == "download" else after).rename(folder)
    shutil.rmtree(after if step == "download" else before)
    return same == trials


def prepare(base: Path) -> None:
    """The labelled sample, its mirror images as new photos, and a tiny SigLIP in a hub cache."""
    shutil.copytree(load_split("sample").root, base / "photos")
    (base / "recipe.toml").write_text(RECIPE)
    for n, file in enumerate(sorted(base.glob("photos/**/*.jpg"))):
        target = base / "project/new" / ("half" if n % 2 else "rest") / f"{n}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        ImageOps.mirror(Image.open(file)).save(target)
    cached = base / "hub" / f"models--{REPOSITORY.replace('/', '--')}"
    write_repository(cached / "snapshots" / REVISIONS[REPOSITORY])


@click.command(help=__doc__)
@click.option("--trials", type=click.IntRange(1), default=6, help="For each step.")
@click.option("--step", "steps", multiple=True, type=click.Choice(STEPS), help="Only these.")
@click.option("--seed", default=0)
def main(trials: int, steps: tuple[str, ...], seed: int) -> None:
    weights = save(timm.create_model("test_resnet").state_dict())
    checksum = f"sha256:{hashlib.sha256(weights).hexdigest()}"
    os.environ["TRIAL_WEIGHTS"] = f"{serve_slowly(weights)} {checksum}"
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        prepare(base := Path(scratch))
        print("| Step | Trials | Same result | Slowest stop, s |\n| --- | --- | --- | --- |")
        passed = []
        last = max(map(list(STEPS).index, steps or STEPS))
        for step in list(STEPS)[: last + 1]:
            if step in (steps or STEPS):
                passed.append(run_trials(step, base, trials, rng))
            elif step != "download":
                complete(step, base / "project")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
