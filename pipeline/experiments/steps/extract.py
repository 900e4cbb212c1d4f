"""`pipeline extract-features`: every net's features and logits for every image, into HDF5."""

from pathlib import Path

import numpy as np

from pipeline.datasets.split import Samples, Split
from pipeline.encoding.extraction import Encoder, extract
from pipeline.encoding.lazy_net import LazyNet
from pipeline.experiments.dataset import current_split
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.experiments.steps.fit import fit_heads
from pipeline.experiments.workspace import net_lock, run_lock
from pipeline.nets.factory import load_net
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import digest, read_info
from pipeline.store.features import FeatureStore, write_shard
from pipeline.store.shared import SharedStore, share
from pipeline.training.distributed import SINGLE_PROCESS, DistContext


def extract_features(run: Run, dist: DistContext = SINGLE_PROCESS) -> None:
    """Give every image of `run` its features. The processes of `dist` share the work."""
    with run_lock(run, dist):
        dist.run_on_main(run.require_nets)
        split = dist.run_on_main(lambda: current_split(run, needs_images=True))
        rows = split.all_rows
        for name in run.recipe.nets:
            with net_lock(run, name, dist):
                folder = run.features_folder(name)
                new = extract_missing(run, name, run.net_path(name), folder, split, rows, dist)
                if dist.is_main:
                    share(folder, run.features_key(name), lasting=not run.recipe.is_tuned(name))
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
    """Give each of `rows` its features, and return how many images had to go through the net.

    Args:
        run: gives the views and the dtype.
        name: the net's name in the recipe.
        net_path: its file.
        folder: where its shards go.
        split: the dataset that `rows` belong to.
        rows: the images.
        dist: the processes that share the work.
    """
    # Only loading verifies the file. A damaged id finds nothing stored, and so leads to that.
    net_id, arch = read_info(net_path, "net").get("id", ""), run.recipe.nets[name].arch_name
    net = LazyNet(lambda: load_net(net_path), arch, run.record.nets[name].int8, net_id=net_id)
    encoder = Encoder(net, run.recipe.views, run.record.dtype_of(name))
    job = digest(split.fingerprint(), len(rows))
    missing, job_size = dist.run_on_main(lambda: _plan(encoder, folder, rows, job))
    if len(missing) == 0:
        return 0
    mine = rows.take(np.array_split(missing, dist.size)[dist.rank])
    # Compiling changes the last digits, so a resumed job decides by the size that it began with.
    encoder.expect(job_size := job_size or len(mine))
    info = encoder.info | {"job": job, "job_size": job_size}
    # A benchmark is used whole, even where one of its JPEGs has some corrupt data.
    for chunk in extract({name: encoder}, split.files(mine), mine.hashes, strict=False):
        if chunk.outputs:
            write_shard(folder, info, chunk.hashes, chunk.outputs[name])
        for key, reason in chunk.failures.items():
            path = mine.paths[mine.hashes.tolist().index(key)]
            raise UserError(f"Cannot extract {path}: {reason}.")
    dist.wait()
    return len(missing)


def _plan(encoder: Encoder, folder: Path, rows: Samples, job: str) -> tuple[np.ndarray, int]:
    """Copy what the shared store has. Return the rows left, and the size of `job` if it began."""
    store = FeatureStore(folder)
    missing = np.sort(np.unique(rows.hashes, return_index=True)[1])
    missing = missing[store.locate(rows.hashes[missing]) < 0]
    if len(missing):
        for hashes, outputs in SharedStore(encoder.key).rows_of(rows.hashes[missing]):
            store.add_shard(write_shard(folder, encoder.info, hashes, outputs))
    sizes = [info.get("job_size", 0) for info in store.infos if info.get("job") == job]
    return missing[store.locate(rows.hashes[missing]) < 0], max(sizes, default=0)
