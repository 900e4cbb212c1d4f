"""The features of a user's image files, computed once and kept in the shared store."""

import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.datasets.split import HASH_DTYPE, Samples
from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.encoding.extraction import Encoder, fill
from pipeline.heads.base import unit_vectors
from pipeline.heads.table import CHUNK_ROWS, FeatureTable
from pipeline.images.decode import failure_reason
from pipeline.images.identity import image_hashes
from pipeline.images.remote import UNFETCHED, known_hashes
from pipeline.runtime.addresses import is_address, without_credentials
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples
from pipeline.store.hashes import as_image_hashes
from pipeline.store.shared import SharedStore, store_size
from pipeline.tagging.inputs import Inputs, gather
from pipeline.tagging.output import OutputPaths, claim, csv_tail, parquet_parts


@dataclass(frozen=True)
class StoredImages:
    """Some image files' features in the shared store.

    Attributes:
        table: one row for each distinct image that has features, in the order of the store.
        rows: int [files], each file's row in `table`, or -1.
        hashes: [files], each file's content hash; empty where it is not known.
        errors: the reason for each file without a row, by position.
        absent: the positions of the files that could not be opened now, with a row or without.
        computed: how many images went through a net just now.
        is_kept: whether their features outlast the process.
    """

    table: FeatureTable
    rows: np.ndarray
    hashes: np.ndarray
    errors: dict[int, str]
    absent: set[int]
    computed: int
    is_kept: bool


def store_images(
    encoders: Mapping[str, Encoder],
    files: Sequence[str],
    earlier: Sequence[str] = (),
    cluster: str | None = None,
) -> StoredImages:
    """Add the features of those `files` that the shared store lacks, and open them all.

    `earlier` has each file's hash from before, or "". It stands in if the file cannot be read now.
    With the address of a Dask `cluster`, its workers run the nets.
    """
    stores = {name: SharedStore(each.key, *each.run_folders) for name, each in encoders.items()}
    local = iter(image_hashes([file for file in files if file and not is_address(file)]))
    remote = iter(known_hashes(list(filter(is_address, files))))
    blank = ValueError("no path")
    found = [next(remote if is_address(file) else local) if file else blank for file in files]
    errors = {
        n: failure_reason(error) for n, error in enumerate(found) if not isinstance(error, str)
    }
    earlier = earlier or [""] * len(files)
    hashes = np.array([earlier[n] if n in errors else h for n, h in enumerate(found)], HASH_DTYPE)
    hashes[list(errors)] = as_image_hashes(hashes[list(errors)])
    readable = [n for n in range(len(files)) if n not in errors]
    reasons: dict[bytes, str] = {}
    computed, fetched = 0, dict[bytes, bytes]()
    for chunk in fill(encoders, stores, [files[n] for n in readable], hashes[readable], cluster):
        reasons |= chunk.failures
        fetched |= chunk.fetched
        computed += len(chunk.hashes)
    if fetched:
        hashes = np.array([fetched.get(key, key) for key in hashes.tolist()], HASH_DTYPE)

    distinct, positions = np.unique(hashes, return_inverse=True)
    places = np.stack([store.locate(distinct) for store in stores.values()])
    complete = np.flatnonzero((places >= 0).all(0))
    ordered = complete[np.argsort(places[0, complete])]  # so that each shard is read in one pass
    row_of = np.full(len(distinct), -1)
    row_of[ordered] = np.arange(len(ordered))
    rows = row_of[positions]
    failures = {n: errors.get(n) or reasons[hashes[n]] for n in np.flatnonzero(rows < 0).tolist()}
    hashes[np.char.startswith(hashes, UNFETCHED.encode())] = ""
    unlabelled = Samples([""] * len(ordered), np.zeros(len(ordered), np.int64), distinct[ordered])
    table, is_kept = FeatureTable(stores, unlabelled), all(s.is_kept for s in stores.values())
    return StoredImages(table, rows, hashes, failures, set(errors), computed, is_kept)


def extract_photos(
    encoders: Mapping[str, Encoder],
    paths: Sequence[str | Path],
    names: Sequence[str],
    out: Path | None = None,
    cluster: str | None = None,
) -> str:
    """Store what `encoders` make of the images under `paths`, and return a summary.

    The features `names` go to the .parquet or .npy file `out`. The latter's rows go to stdout.
    """
    inputs = gather(paths)
    with claim(out, "extract-features") as output:
        stored = store_images(encoders, inputs.files, cluster=cluster)
        if not (stored.is_kept or out):
            raise UserError("Features could not be stored: set PIPELINE_CACHE to another folder.")
        report_unreadable(stored, inputs.files)
        if out:
            output.write(_vector_file(out, inputs, stored, names))
    return f"{len(inputs.files)} file(s), {stored.computed} newly computed, in {store_size()}"


def _vector_file(
    out: Path, inputs: Inputs, stored: StoredImages, names: Sequence[str]
) -> Iterator[bytes]:
    """The content of `out`: a unit vector for each row, and for a failed one null or NaN."""
    parts = np.split(stored.rows.clip(0), range(CHUNK_ROWS, len(stored.rows), CHUNK_ROWS))
    chunks = (unit_vectors(stored.table.read(names, rows), names) for rows in parts)
    vectors = (vector for chunk in chunks for vector in chunk.numpy() / len(names) ** 0.5)
    rows = enumerate(zip(inputs.files, vectors, inputs.cells, strict=True))
    errors = stored.errors
    if out.suffix.lower() == ".parquet":
        import pyarrow

        types = {"path": "string", "embedding": pyarrow.list_(pyarrow.float32()), "error": "string"}
        written = OutputPaths(out).written
        records = (
            {"path": path_cell(written(file)), "error": errors.get(n), **own}
            | {"embedding": None if n in errors else vector}
            for n, (file, vector, own) in rows
        )
        yield from parquet_parts(records, types | inputs.columns)
        return
    shape = len(inputs.files), sum(stored.table.shape(name)[1] for name in names)
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
    yield start.getvalue()
    sys.stdout.buffer.write(csv_line(["path", "error", *inputs.columns]).encode())
    for n, (file, vector, own) in rows:
        line = csv_line([path_cell(without_credentials(file)), errors.get(n)])[:-1]
        sys.stdout.buffer.write(f"{line}{csv_tail(own, inputs.columns)}".encode())
        yield (vector * np.nan if n in errors else vector).astype("<f4").tobytes()


def report_unreadable(stored: StoredImages, files: Sequence[str]) -> None:
    """Count those of `files` that have no features in `stored`. If that is all of them, fail."""
    if stored.errors:
        named = examples(
            [f"{without_credentials(files[n])} ({why})" for n, why in stored.errors.items()]
        )
        if len(stored.errors) == len(files):
            raise UserError(f"No file could be read: {named}.")
        log(f"{len(stored.errors)} file(s) could not be read: {named}.")
