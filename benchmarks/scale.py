"""The cluster and the server beside one process, and what a row costs the caller of a cluster.

Everything is on loopback. The first two need a quiet machine; `caller` counts CPU time.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import click
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from distributed import Client

from benchmarks import inputs
from pipeline import zero_shot_predictor
from pipeline.encoding import cluster, extraction
from pipeline.images.signatures import SIGNATURE_BYTES
from pipeline.runtime import locations
from pipeline.runtime.threads import keep_freed_memory
from pipeline.store.cache import read_only_cache
from pipeline.store.hashes import sha256
from pipeline.tagging.onnx_predictor import OnnxPredictor
from pipeline.tagging.photo_features import store_images

LABELS, CORES, FEW_ROWS = "kitchen,bedroom,forest,street", 2, 1000
PIPELINE = [sys.executable, "-m", "pipeline"]


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def two_workers(folder: Path):
    """A client, and the scheduler's process."""
    dask, file = [sys.executable, "-m", "dask"], folder / "scheduler.json"
    options = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard"]
    options += ["--dashboard-address", "127.0.0.1:0"]
    quiet = {"stderr": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    with (
        running(*dask, "scheduler", "--port", 0, *options, **quiet) as scheduler,
        running(*dask, "worker", "--nworkers", CORES, "--nthreads", 1, *options, **quiet),
        Client(scheduler_file=str(file), timeout=60, set_as_default=False) as client,
    ):
        client.wait_for_workers(CORES)
        yield client, psutil.Process(scheduler.pid)


def images_a_second(predictor, files: list[str], address: str | None = None) -> float:
    """Files to answers as in `predict`, once the nets are loaded. Nothing is kept in the store."""
    with read_only_cache():
        for job in (files[: 12 * CORES], files):
            start = time.perf_counter()
            stored = store_images(predictor.encoders, job, cluster=address)
            assert not any(answer.error for answer in predictor.predict_stored(stored))
    assert stored.computed == len(files)
    return len(files) / (time.perf_counter() - start)


def stub_the_net() -> None:
    """On a worker: answer with random features of SigLIP 2's size, and fetch nothing."""

    def encode(task, _weights):
        random = np.random.default_rng()
        return [
            extraction.Encoded(
                {"siglip.feature": random.random((1, 768), np.float32)},
                signature=random.bytes(SIGNATURE_BYTES),
                hash=sha256([address.encode()]),
                version=f"100000,{random.bytes(16).hex()}",
            )
            for address in task.images
        ]

    cluster._encode = encode


def caller_cost(address: str, scheduler: psutil.Process, folder: Path, rows: int) -> np.ndarray:
    """The caller's CPU seconds and peak bytes, the scheduler's seconds, and the bytes stored."""
    paths = [f"http://127.0.0.1:9/photos/{rows}/{n:032}.jpg" for n in range(rows)]
    pq.write_table(
        pa.table({"path": paths, "listing_id": range(rows)}), table := folder / "in.parquet"
    )
    command = ["--cluster", address, "predict", table, "--labels", LABELS]
    out, before = folder / f"{rows}.parquet", sum(scheduler.cpu_times()[:2])
    process = subprocess.Popen([*PIPELINE, *command, "--out", out], stderr=subprocess.DEVNULL)
    watched, peak = psutil.Process(process.pid), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        time.sleep(0.05)
        peak = max(peak, watched.memory_info().rss)  # ru_maxrss would start from this process's
    _, status, usage = ended
    assert status == 0 and pq.read_table(out)["error"].null_count == rows
    size = sum(file.stat().st_size for file in locations.cache().rglob("*") if file.is_file())
    spent = sum(scheduler.cpu_times()[:2]) - before
    return np.array([usage.ru_utime + usage.ru_stime, peak, spent, size])


def served(port: int, bodies: list[bytes], clients: int) -> tuple[float, str]:
    """Images a second, and the latencies, when each client waits for its answer."""

    def client(mine: list[bytes]) -> list[float]:
        connection, latencies = HTTPConnection("127.0.0.1", port), []
        for body in mine:
            start = time.perf_counter()
            connection.request("POST", "/predict", body)
            assert not json.load(connection.getresponse())["error"]
            latencies.append(1000 * (time.perf_counter() - start))
        return latencies

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        shares = pool.map(client, [bodies[n::clients] for n in range(clients)])
        times = [latency for share in shares for latency in share]
    shown = f"median {statistics.median(times):.0f} ms, 95% {np.percentile(times, 95):.0f} ms"
    return len(bodies) / (time.perf_counter() - start), shown


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["workers", "caller", "server"]))
@click.option("--model", type=Path, help="A zero-shot ONNX export. By default one is made.")
@click.option("--images", default=240, show_default=True, help="For each rate.")
@click.option("--rows", default=50_000, show_default=True, help="For the caller.")
def main(parts: tuple[str, ...], model: Path | None, images: int, rows: int) -> None:
    parts, kept = parts or ("workers", "caller", "server"), locations.cache() / "benchmarks"
    files = sorted(map(str, inputs.photos(kept / f"photos-{images}", images).rglob("*.jpg")))
    keep_freed_memory()
    torch.set_num_threads(CORES)
    predictor = zero_shot_predictor(LABELS.split(","))
    predictor.predict(files[0])  # the cache now has the prepared net and the labels' vectors
    if "server" in parts and not (model := model or kept / "scale.onnx").exists():
        subprocess.run([*PIPELINE, "export", model, "--labels", LABELS], check=True)

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as dask:
        (cache := (folder := Path(scratch)) / "cache").mkdir()  # with no features
        for name in ("hashes", "nets", "texts"):
            shutil.copy(locations.cache() / f"{name}.sqlite", cache)
        (cache / "int8").symlink_to(locations.cache() / "int8")
        os.environ["PIPELINE_CACHE"] = str(cache)
        click.echo("| Measured | Result |\n| --- | --- |")
        if "workers" in parts:
            alone = images_a_second(predictor, files)
            click.echo(f"| One process on two cores | {alone:.1f} images a second |")
        if {"workers", "caller"} & set(parts):
            client, scheduler = dask.enter_context(two_workers(folder))
            address = client.scheduler.address
        if "workers" in parts:
            rate = images_a_second(predictor, files, address)
            click.echo(f"| Two one-thread workers | {rate:.1f} ({rate / alone:.0%}) |")
        if "caller" in parts:
            client.run(stub_the_net)
            few, many = (caller_cost(address, scheduler, folder, n) for n in (FEW_ROWS, rows))
            seconds, memory, scheduling, disk = (many - few) / (rows - FEW_ROWS)
            click.echo(
                f"| The caller, {rows:,} rows with a stub net | {1 / seconds:,.0f} rows a CPU "
                f"second; {memory / 1e3:.1f} KB of memory and {disk / 1e3:.1f} KB of disk a row; "
                f"{few[0]:.0f} s and {few[1] / 1e9:.1f} GB to start |\n"
                f"| The scheduler, in that job | {1 / scheduling:,.0f} rows a CPU second |"
            )
        dask.close()
        if "server" in parts:
            alone = images_a_second(OnnxPredictor(model), files)
            click.echo(f"| `predict` with the ONNX export | {alone:.1f} images a second |")
            command = "serve", "--model", model, "--port", 0, "--threads", CORES
            with running(*PIPELINE, *command, stdout=subprocess.PIPE) as server:
                port = int(server.stdout.readline().rpartition(b":")[2])
                bodies = [Path(file).read_bytes() for file in files]
                for clients, some in ((1, bodies[: 1 + images // 6]), (8, bodies)):
                    rate, shown = served(port, some, clients)
                    result = f"{rate:.1f} ({rate / alone:.0%}); {shown}"
                    click.echo(f"| `serve`, {clients} client(s) | {result} |")


if __name__ == "__main__":
    main()
