"""The benchmarks of `pipeline review`. SigLIP 2 is downloaded if need be."""

import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import click
import numpy as np

from benchmarks.library import CLASSES, measure

REPEATS, CONNECTIONS = 5, 6  # a browser opens six connections to a host
OPENER = build_opener(ProxyHandler({}))


@click.group(help=__doc__)
def main() -> None:
    pass


def fetch(address: str, fields: dict | None = None) -> bytes:
    """The answer to a GET, or with `fields` to a POST."""
    with OPENER.open(address, None if fields is None else json.dumps(fields).encode()) as answer:
        return answer.read()


class Client:
    """Asks the server at `address` as the page does."""

    def __init__(self, address: str) -> None:
        self.address = address

    def call(self, name: str, /, **fields: object) -> dict:
        return json.loads(fetch(f"{self.address}api/{name}", fields))

    def settle(self, pause: float) -> None:
        """Wait until the library is loaded and the model knows every label."""
        while (status := self.call("status", ids=[]))["is_learning"] or status["stage"] != "done":
            if status["problems"]:
                raise click.ClickException(status["problems"][0])
            time.sleep(pause)

    def page(self, view: dict) -> list[dict]:
        """The cards of `view`, after fetching their thumbnails."""
        cards = self.call("page", view=view)["cards"]
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(fetch, [f"{self.address}pictures/{card['id']}/small" for card in cards]))
        return cards


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def time_server(client: Client, clock: Callable[[], float]) -> dict[str, list[float]]:
    """The seconds by `clock` of each thing that a person waits for, several times over."""
    views = {"Up next": {"kind": "next"}, "A class": {"kind": "class", "name": "scene 0"}}
    views |= {"More like this": {"kind": "like", "like": 0}}
    seconds: dict[str, list[float]] = {}
    pause = 0.05 if clock is time.monotonic else 1  # asking for the status takes CPU time too

    def note(name: str, work) -> None:
        began = clock()
        work()
        seconds.setdefault(name, []).append(clock() - began)

    for repeat in range(REPEATS):
        for name, view in views.items():
            client.page(view)  # fills the cache of thumbnails
            note(f"A page: {name}", lambda view=view: client.page(view))
        cards = client.page(views["Up next"])
        decisions = [{"id": card["id"], "label": card["guess"]} for card in cards]
        note("Saving a page", lambda d=decisions: client.call("decide", decisions=d))
        note("Refit and rescore", lambda: client.settle(pause))
        client.call("classes", action="add", name=f"place {repeat}")
        note("The same after adding a class", lambda: client.settle(pause))
    return seconds


@main.command()
@click.option("--pictures", default=200_000, show_default=True)
@click.option("--labels", default=2000, show_default=True)
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to keep the library in.")
@click.option("--cpu", is_flag=True, help="Count the server's CPU time, for a busy machine.")
def speed(pictures: int, labels: int, keep: Path | None, cpu: bool) -> None:
    """Time the real server on stored, synthetic vectors of 100 classes. Linux only."""
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder:
        (keep or Path(folder)).mkdir(exist_ok=True)
        os.chdir(keep or folder)
        os.environ.update(PIPELINE_CACHE="cache", PIPELINE_WORKSPACE="features")
        if not Path("start.csv").exists():
            measure("-c", f"import benchmarks.review as b; b.write_library({pictures}, {labels})")
        command = [sys.executable, "-m", "pipeline", "review", "photos", "--no-browser"]
        command += ["--out", shutil.copy("start.csv", f"labels-{os.getpid()}.csv")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            clock = (lambda: cpu_seconds(server.pid)) if cpu else time.monotonic
            began = clock()
            try:
                client = Client(server.stdout.readline().strip())
                while not client.call("page", view={})["cards"]:
                    time.sleep(0.5)
                seconds = {"From the command to the first page": [clock() - began]}
                while client.call("status", ids=[])["scored"] < pictures:
                    time.sleep(1)
                seconds["Until every picture has a guess"] = [clock() - began]
                client.settle(1)
                seconds |= time_server(client, clock)
                memory = Path(f"/proc/{server.pid}/status").read_text()
            finally:
                server.kill()
    print("| Seconds | Median | Most |\n| --- | --- | --- |")
    for name, values in seconds.items():
        print(f"| {name} | {statistics.median(values):.2f} | {max(values):.2f} |")
    print(f"Peak memory: {int(memory.partition('VmHWM:')[2].split()[0]) * 1024 / 1e9:.2f} GB")


def write_library(pictures: int, labels: int) -> None:
    """The library of `benchmarks.library`, with blank signatures, which are of no burst."""
    from benchmarks.library import add_photos
    from pipeline.images.identity import image_hashes
    from pipeline.images.signatures import SIGNATURE_BYTES, remember_signatures
    from pipeline.tagging.zero_shot import zero_shot_predictor

    add_photos(0, pictures)
    files = sorted(Path("photos").rglob("*.jpg"))
    remember_signatures(dict.fromkeys(image_hashes(files), bytes(SIGNATURE_BYTES)))
    lines = [f"{file},scene {n % CLASSES}\n" for n, file in enumerate(files[:labels])]
    Path("start.csv").write_text("".join(["path,label\n", *lines]))
    zero_shot_predictor([f"scene {n}" for n in range(CLASSES)])  # caches the texts' vectors


def labelled_library(table: Path, part: str | None, float32: bool):
    """The loaded library of the rows of `table` in `part`, and their classes by key."""
    from pipeline.datasets.readers.manifest import list_manifest
    from pipeline.tagging.review.library import Library
    from pipeline.tagging.zero_shot import DualEncoder

    listing = list_manifest(table)
    truth = dict(
        row for name, rows in listing.parts.items() if part in (None, name) for row in rows
    )
    library = Library(
        {path: str(listing.root / path) for path in truth}, {}, DualEncoder(float32=float32)
    )
    library.load([], lambda: None)
    return library, truth


def simulate(library, truth: dict[str, str], decisions: int, seed: int | None) -> list[float]:
    """Answer pages of "Up next" from `truth`, or with a `seed` random pages. Refit after each.

    Returns the wrong tags at the start, the decisions that changed a tag, and the wrong tags left.
    """
    from pipeline.tagging.review.labelling import Decision, Review
    from pipeline.tagging.review.labels import LabelsFile, Record
    from pipeline.tagging.review.views import PAGE_SIZE, View, page

    classes, rng = tuple(sorted(set(truth.values()))), np.random.default_rng(seed)
    labels = np.array([classes.index(truth[key]) for key in library.keys])
    with tempfile.TemporaryDirectory() as folder:
        review = Review(library, LabelsFile(Path(folder, "a.csv")), {}, Record(classes=classes))

        def wrong_tags() -> np.ndarray:
            review.refit()
            return review.group().is_open & (review.group().guesses != labels)

        is_wrong = wrong_tags()
        at_start, corrected = is_wrong.sum(), 0
        for done in range(0, decisions, PAGE_SIZE):
            if seed is None:
                shown = [card["id"] for card in page(review, View())["cards"]]
            else:
                shown = rng.permutation(np.flatnonzero(review.group().is_open))[:PAGE_SIZE].tolist()
            shown = shown[: decisions - done]
            review.decide([Decision(n, classes[labels[n]]) for n in shown])
            corrected += is_wrong[shown].sum()
            is_wrong = wrong_tags()
    return [at_start, corrected, is_wrong.sum()]


@main.command()
@click.argument("table", type=click.Path(exists=True, path_type=Path))
@click.option("--part", help="Only the rows of this split, such as train.")
@click.option("--decisions", default=1000, show_default=True)
@click.option("--seeds", default=3, show_default=True, help="Random orders to average.")
@click.option("--float32", is_flag=True)
def order(table: Path, part: str | None, decisions: int, seeds: int, float32: bool) -> None:
    """Simulate a person who knows the labels of TABLE, in the page's order and in random ones."""
    library, truth = labelled_library(table, part, float32)
    library.find_bursts()
    results = {"Up next": simulate(library, truth, decisions, None)}
    results["Random"] = np.mean([simulate(library, truth, decisions, n) for n in range(seeds)], 0)
    print("| Order | Wrong at the start | Corrected by the person | Wrong at the end | Fewer by |")
    print("| --- | --- | --- | --- | --- |")
    for name, (start, corrected, end) in results.items():
        print(f"| {name} | {start:.0f} | {corrected:.0f} | {end:.0f} | {start - end:.0f} |")


def spot_check_once(whole, truth: dict[str, str], size: int, rng, folder: str) -> dict[str, tuple]:
    """Review a random part of the library `whole`, of five of its classes and one tag.

    Returns for each the spot check's result, and the precision of the guesses that Finish writes.
    """
    from pipeline.tagging.review.finish import Finish
    from pipeline.tagging.review.labelling import Decision, Review
    from pipeline.tagging.review.labels import CLASSES, LabelsFile, Record
    from pipeline.tagging.review.library import Library
    from pipeline.tagging.review.views import View, page

    *classes, tag = rng.permutation(sorted(set(truth.values())))[:6].tolist()
    # The images of the six names are the likelier, so that small libraries have some of each.
    weights = np.array([1 + 9 * (truth[key] in (*classes, tag)) for key in whole.keys])
    keys = rng.choice(whole.keys, size, replace=False, p=weights / weights.sum()).tolist()
    library = Library({key: key for key in keys}, {}, whole.siglip)
    library.hashes = whole.hashes[numbers := whole.numbers(library.keys)]
    library.add(np.arange(size), whole.take(numbers).numpy())
    record = Record(classes=tuple(classes), tags=(tag,))
    review = Review(library, LabelsFile(Path(folder, "a.csv")), {}, record)

    def answer(kind: str, column: str) -> None:
        if review.is_learning:
            review.refit()
        decisions = []
        for card in page(review, View(kind, column=column))["cards"]:
            name = truth[card["path"]]
            label = (
                str(int(name == tag)) if column == tag else name if name in classes else "unknown"
            )
            decisions.append(Decision(card["id"], label, column=column))
        review.decide(decisions)

    if rng.random() < 0.5:  # an earlier check, which more labels then outdate
        answer("check", CLASSES)
        answer("next", CLASSES)
    for column in [CLASSES] * rng.integers(1, 4) + [tag]:
        answer("check", column)
    Finish(review).write_tags()
    with Path(folder, "a-tags.csv").open() as file:
        rows = [(truth[os.path.relpath(Path(folder, r["path"]))], r) for r in csv.DictReader(file)]
    guessed = [name == row["label"] for name, row in rows if row["confidence"]]
    tagged = [name == tag for name, row in rows if row["tags"] and "." in row[f"score:{tag}"]]
    found = {
        "Classes": (review.group().precision, guessed),
        "A tag": (review.group(tag).precision, tagged),
    }
    return {
        kind: (p, 100 * np.mean(right))
        for kind, (p, right) in found.items()
        if p and p["is_current"]
    }


@main.command()
@click.argument("table", type=click.Path(exists=True, path_type=Path))
@click.option("--sizes", default="200,1000", show_default=True, help="Images in a library.")
@click.option("--reviews", default=150, show_default=True, help="Of each size.")
def coverage(table: Path, sizes: str, reviews: int) -> None:
    """Simulate spot checks from the labels of TABLE, and count the intervals that hold."""
    (whole, truth), rng = labelled_library(table, None, False), np.random.default_rng(0)
    print("| Images | Checked | Reviews | Covered | Mean figure | Mean truth | Mean width |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for size in map(int, sizes.split(",")):
        results: dict[str, list] = {}
        for _ in range(reviews):
            with tempfile.TemporaryDirectory() as folder:
                for kind, (p, real) in spot_check_once(whole, truth, size, rng, folder).items():
                    low, high = p["interval"]
                    is_covered = low - 1e-9 <= real <= high + 1e-9
                    row = 100 * is_covered, 100 * p["right"] / p["total"], real, high - low
                    results.setdefault(kind, []).append(row)
        for kind, rows in results.items():
            means = " | ".join(f"{mean:.1f}%" for mean in np.mean(rows, 0))
            print(f"| {size:,} | {kind} | {len(rows)} | {means} |", flush=True)


if __name__ == "__main__":
    main()
