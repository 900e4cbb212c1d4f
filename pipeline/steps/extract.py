"""`pipeline extract-features`: every net's features and logits for every image, into HDF5."""

from itertools import tee
from pathlib import Path

import numpy as np

from pipeline.config.schema import Views
from pipeline.data.loading import batched
from pipeline.data.split import Samples, Split
from pipeline.data.transforms import read_resized
from pipeline.inference.engine import Engine, batch_size_for
from pipeline.inference.streams import streamed
from pipeline.methods.nets import load_net
from pipeline.runtime.console import log, progress
from pipeline.runtime.device import best_device
from pipeline.runtime.errors import UserError
from pipeline.steps.dataset import current_split
from pipeline.steps.head_fitting import fit_heads
from pipeline.steps.locks import net_lock, run_lock
from pipeline.steps.results import Results
from pipeline.store.artefacts import digest, read_info
from pipeline.store.features import FeatureStore, ShardWriter
from pipeline.store.hashes import content_hashes
from pipeline.store.run import DECODING_VERSION, Run
from pipeline.training.distributed import SINGLE_PROCESS, DistContext


def extract_features(run: Run, dist: DistContext = SINGLE_PROCESS) -> None:
    with run_lock(run, dist):
        dist.run_on_main(run.require_nets)
        split = dist.run_on_main(lambda: current_split(run, needs_images=True))
        rows = split.all_rows
        for name in run.recipe.nets:
            with net_lock(run, name, dist):
                folder = run.features_folder(name)
                new = extract_missing(run, name, run.net_path(name), folder, split, rows, dist)
            log(f"Net {name}: {len(rows)} rows, {new} newly computed.")
        if dist.is_main:
            run.update(extracted=run.extraction_key)
            own = {name: run.recipe.heads[name] for name in run.heads_of("extract-features")}
            fit_heads(Results(run, split), own)


def extract_missing(
    run: Run,
    name: str,
    net_path: Path,
    folder: Path,
    split: Split,
    rows: Samples,
    dist: DistContext,
) -> int:
    """Give every row its features in `folder`, and return how many images that took."""
    job = digest(split.fingerprint(), len(rows))
    missing, choices = dist.run_on_main(lambda: _plan(folder, rows, job))
    if len(missing) == 0:
        return 0
    views, device = run.recipe.views, best_device()
    mine = rows.take(np.array_split(missing, dist.size)[dist.rank])
    engine = Engine(load_net(net_path), views, run.record.precision, device)
    choices = choices or {
        "batch_size": batch_size_for(views, device),
        "compiled": engine.should_compile(len(mine)),
    }
    if choices["compiled"]:
        engine.compile(choices["batch_size"])
    info = {
        "net": read_info(net_path, "net")["id"],
        "views": views.model_dump(mode="json"),
        "decoding": DECODING_VERSION,
        "precision": run.record.precision,
        "job": job,
        "choices": choices,
    }
    writer = ShardWriter(folder, info)
    extract_rows(name, engine, views, split, mine, choices["batch_size"], writer)
    dist.wait()
    return len(missing)


def _plan(folder: Path, rows: Samples, job: str) -> tuple[np.ndarray, dict | None]:
    """The first row of each image without features, and what this job chose if it began before."""
    store = FeatureStore(folder)
    firsts = np.sort(np.unique(rows.hashes, return_index=True)[1])
    choices = next((info["choices"] for info in store.infos if info["job"] == job), None)
    return firsts[store.locate(rows.hashes[firsts]) < 0], choices


def extract_rows(
    name: str,
    engine: Engine,
    views: Views,
    split: Split,
    rows: Samples,
    batch_size: int,
    writer: ShardWriter,
) -> None:
    def load(row: int) -> np.ndarray:
        return read_resized(split.root / rows.paths[row], views)

    batches, again = tee(batched(range(len(rows)), batch_size))
    results, written = streamed(load, engine, batches, best_device()), 0
    with progress(f"Extracting {name}", len(rows), "image") as bar:
        for computed, numbers in zip(results, map(np.array, again), strict=True):
            # Copied, as small blocks kept in the workers' heaps would fragment them.
            outputs = {output: value.numpy().copy() for output, value in computed.items()}
            _require_finite(name, outputs, rows.take(numbers))
            writer.add(rows.hashes[numbers], outputs)
            if writer.is_due or numbers[-1] + 1 == len(rows):
                _require_unchanged(split, rows.take(np.arange(written, numbers[-1] + 1)))
                writer.flush()
                written = numbers[-1] + 1
            bar.update(len(numbers))


def _require_finite(net: str, outputs: dict[str, np.ndarray], rows: Samples) -> None:
    for output, values in outputs.items():
        if not (finite := np.isfinite(values).all((1, 2))).all():
            raise UserError(
                f"{net}.{output} is not finite for {rows.paths[finite.argmin()]}: check the "
                "weights, or fine-tune with --set precision=float32."
            )


def _require_unchanged(split: Split, rows: Samples) -> None:
    """A row is filed under its image's hash for good, so the file must still be that image."""
    files = split.files(rows)
    for file, now, then in zip(files, content_hashes(files), rows.hashes, strict=True):
        if now.encode() != then:
            raise UserError(f"{file} changed during extraction. Run finetune again.")
