"""Time whole commands on a library whose features are stored: tagging it again, and searching.

The files are tiny JPEGs and their vectors are synthetic. The nets, the store and the commands are
the real ones, so SigLIP 2 is downloaded if need be.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

CLASSES, LABELS_A_CLASS, FOLDER_FILES, WIDTH = 100, 10, 500, 768
SHARD_ROWS = 270  # a minute's work on two cores with AVX2
TAGS = ",".join(f"scene {n}" for n in range(CLASSES))
COMMANDS = {
    "predict, a new model": ["predict", "photos", "--model", "new.safetensors", "--out", "a.csv"],
    "The same with --precision": ["predict", "photos", "--precision", "0.9", "--out", "a.csv"],
    "predict, 100 tags": ["predict", "photos", "--tags", TAGS, "--out", "a.csv"],
    "Vectors to Parquet": ["extract-features", "photos", "--out", "a.parquet"],
    "search, a new phrase": ["search", "photos", "--text"],
}


def write_photos(first: int, last: int) -> list[Path]:
    """Files that all differ in their quantisation tables. The labelled ones differ throughout."""
    files = [Path(f"photos/{n // FOLDER_FILES:04}/IMG_{n:06}.jpg") for n in range(first, last)]
    encoded = b""
    for n, file in enumerate(files, first):
        if n < CLASSES * LABELS_A_CLASS or not encoded:
            pixels = np.random.default_rng(n).integers(0, 256, (24, 24, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
            encoded = buffer.getvalue()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            encoded[:85] + bytes(1 + (n >> at & 127) for at in (0, 7, 14)) + encoded[88:]
        )
    return files


def add_photos(first: int, last: int) -> None:
    """Write photos `first` to `last`, and store a vector near its class's centre for each."""
    from pipeline.store.hashes import SETTLING_NS, content_hashes
    from pipeline.store.shared import SharedStore
    from pipeline.tagging.zero_shot import DualEncoder

    files = write_photos(first, last)
    time.sleep(SETTLING_NS / 1e9)  # the hashes of younger files are not remembered
    hashes, encoder = np.array(content_hashes(files), "S32"), DualEncoder().image_encoder()
    store, rng = SharedStore(encoder.key), np.random.default_rng(first)
    centres = np.random.default_rng(0).standard_normal((CLASSES, WIDTH), np.float32)
    for rows in np.array_split(np.arange(len(files)), 1 + len(files) // SHARD_ROWS):
        noise = 4 * rng.standard_normal((len(rows), WIDTH), np.float32)
        vectors = centres[(first + rows) % CLASSES] + noise
        store.add(encoder.info, hashes[rows], {"feature": vectors[:, None]})
    if first == 0:
        labelled = enumerate(files[: CLASSES * LABELS_A_CLASS])
        lines = [f"{file},scene {n % CLASSES}\n" for n, file in labelled]
        Path("labels.csv").write_text("".join(["path,label\n", *lines]))


def measure(*words: str) -> tuple[float, float]:
    """The seconds and peak gigabytes of `python` with the arguments `words`."""
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{' '.join(words)} failed.")
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9


@click.command(help=__doc__)
@click.option("--sizes", default="20000,200000", help="Numbers of pictures, rising.")
def main(sizes: str) -> None:
    """Print one row for each command and each of `sizes`."""
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(PIPELINE_CACHE="cache", PIPELINE_WORKSPACE="features")
        print("| Command | Pictures | Seconds | Peak GB |\n| --- | --- | --- | --- |")
        stored = 0
        for size in map(int, sizes.split(",")):
            # In a process of its own, as a child's peak memory includes its parent's.
            measure("-c", f"import benchmarks.library as b; b.add_photos({stored}, {size})")
            if not stored:
                measure("-m", "pipeline", "run", "--dataset", "labels.csv")
                measure("-m", "pipeline", "export", "new.safetensors")
            measure("-m", "pipeline", "predict", "photos", "--tags", TAGS, "--out", "a.csv")
            for name, words in COMMANDS.items():
                phrase = [f"{size} red barns"] if words[0] == "search" else []
                seconds, peak = measure("-m", "pipeline", *words, *phrase)
                print(f"| {name} | {size:,} | {seconds:.1f} | {peak:.2f} |", flush=True)
            stored = size


if __name__ == "__main__":
    main()
