"""Taking image files through nets once, and keeping what comes out."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import tee
from pathlib import Path

import numpy as np

from pipeline.config.schema import Views
from pipeline.datasets.split import HASH_DTYPE, Samples
from pipeline.encoding.engine import Engine, batch_size_for
from pipeline.encoding.int8 import int8_pays
from pipeline.encoding.int8.engine import Int8Engine
from pipeline.encoding.lazy_net import LazyNet
from pipeline.encoding.streams import streamed
from pipeline.experiments.run import DECODING_VERSION, features_key
from pipeline.heads.table import FeatureTable
from pipeline.images.decode import UnreadableImage, failure_reason
from pipeline.images.identity import image_hashes
from pipeline.images.signatures import SIGNATURE_SIZE, signature
from pipeline.images.transforms import decode_for, resize
from pipeline.images.verify import remember_signatures
from pipeline.runtime import FeatureDType
from pipeline.runtime.batches import batched
from pipeline.runtime.console import progress
from pipeline.runtime.device import best_device, best_dtype
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.store.features import SHARD_BYTES, Arrays
from pipeline.store.hashes import as_image_hashes
from pipeline.store.shared import SharedStore

# The most work that a kill can cost. The wait starts short and doubles up to a minute.
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 4.0, 60.0
HOPELESS = 8  # so many images in a row without finite features mean that the net is at fault


class Encoder:
    """A `net` with its `views` and the `dtype` that it computes in. It is loaded only if needed.

    Attributes:
        run_folders: folders outside the shared store that hold features of this very encoder.
    """

    def __init__(self, net: LazyNet, views: Views, dtype: FeatureDType) -> None:
        self.net, self.views, self.dtype = net, views, dtype
        self.run_folders: tuple[Path, ...] = ()
        self._engine: Engine | Int8Engine | None = None
        self._lock = threading.Lock()

    @classmethod
    def fastest(cls, net: LazyNet, views: Views, float32: bool = False) -> "Encoder":
        """`net` under `views`, in this machine's fastest dtype for it, or else in `float32`."""
        if float32:
            return cls(net, views, "float32")
        in_int8 = net.has_int8 and int8_pays(best_device())
        return cls(net, views, "int8" if in_int8 else best_dtype(best_device()))

    @cached_property
    def info(self) -> Info:
        """The description of its shards."""
        return {
            "net": self.net.id,
            "arch": self.net.arch,
            "views": self.views.model_dump(mode="json"),
            "decoding": DECODING_VERSION,
            "precision": self.dtype,
        }

    @property
    def key(self) -> str:
        """Equal for two encoders only if they give the same features."""
        return features_key(self.net.id, self.views, self.dtype)

    @property
    def engine(self) -> Engine | Int8Engine:
        """The net, made ready for inference."""
        with self._lock:
            if self._engine is None:
                self._engine = (
                    Int8Engine(self.net, self.views)
                    if self.dtype == "int8"
                    else Engine(self.net.load(), self.views, self.dtype, best_device())
                )
        return self._engine

    def should_compile(self, n_images: int) -> bool:
        """Whether a job of `n_images` repays compiling the net."""
        return isinstance(engine := self.engine, Engine) and engine.should_compile(n_images)

    def compile(self, batch_size: int) -> None:
        """Have the net compiled for batches of up to `batch_size`. An int8 graph needs none."""
        if isinstance(engine := self.engine, Engine):
            engine.compile(batch_size)

    def expect(self, n_images: int) -> None:
        """Compile the net if a job of `n_images` repays that."""
        if n_images > 100 and self.should_compile(n_images):  # fewer are not worth asking
            self.compile(batch_size_for(self.views, best_device()))


@dataclass
class Chunk:
    """Some consecutive images of an extraction.

    Attributes:
        rows: the positions of those that have features.
        outputs: those features by net, each output as float32 [rows, views, dim].
        failures: the reason for each of the others, by position.
    """

    rows: np.ndarray
    outputs: dict[str, Arrays]
    failures: dict[int, str] = field(default_factory=dict)


def extract(
    encoders: Mapping[str, Encoder],
    files: Sequence[str],
    hashes: np.ndarray,
    batch_size: int,
    strict: bool = True,
) -> Iterator[Chunk]:
    """The features of `files`, a shard's worth or a minute's work at a time.

    Args:
        encoders: nets of the same views, by name. An image is decoded once for all of them.
        files: the images.
        hashes: their content hashes, under which the features will be filed.
        batch_size: images a forward pass.
        strict: count a JPEG with corrupt data as a failure.
    """
    views = next(iter(encoders.values())).views
    # Where this is the decode that a dataset's check makes, it spares the check its own.
    signs = strict and views.colour_profiles and views.filter != "caffe"
    signs &= views.resize == SIGNATURE_SIZE
    signatures: dict[int, bytes] = {}

    def load(row: int) -> np.ndarray | str:
        try:
            image = decode_for(files[row], views, strict)
        except UnreadableImage as error:
            return error.reason
        if signs:
            signatures[row] = signature(image)
        return resize(image, views)

    def compute(loaded: list[np.ndarray | str]) -> tuple[list[str | None], dict]:
        images = [image for image in loaded if not isinstance(image, str)]
        outputs = {name: encoder.engine(images) for name, encoder in encoders.items() if images}
        return [image if isinstance(image, str) else None for image in loaded], outputs

    batches, again = tee(batched(range(len(files)), batch_size))
    pending, wait, since = _Pending(), FIRST_WAIT_SECONDS, time.monotonic()
    results = streamed(load, compute, batches, best_device())
    with progress(f"Extracting {', '.join(encoders)}", len(files), "image") as bar:
        for (reasons, outputs), rows in zip(results, again, strict=True):
            pending.add(rows, reasons, outputs)
            is_due = pending.size >= SHARD_BYTES or time.monotonic() - since >= wait
            if is_due or rows[-1] + 1 == len(files):
                chunk = pending.checked(files, hashes)
                yield chunk
                if signs:
                    done = chunk.rows.tolist()
                    remember_signatures({hashes[n].decode(): signatures.pop(n) for n in done})
                pending, since = _Pending(), time.monotonic()
                wait = min(2 * wait, LONGEST_WAIT_SECONDS)
            bar.update(len(rows))


class _Pending:
    def __init__(self) -> None:
        self.size = 0
        self._rows: list[int] = []
        self._failures: dict[int, str] = {}
        self._arrays: dict[tuple[str, str], list[np.ndarray]] = {}

    def add(self, rows: list[int], reasons: list[str | None], outputs: dict) -> None:
        self._rows += [row for row, reason in zip(rows, reasons, strict=True) if not reason]
        self._failures |= {row: reason for row, reason in zip(rows, reasons, strict=True) if reason}
        for net, tensors in outputs.items():
            for output, tensor in tensors.items():
                # Copied, as small blocks kept in the workers' heaps would fragment them.
                self._arrays.setdefault((net, output), []).append(tensor.numpy().copy())
                self.size += tensor.nbytes

    def checked(self, files: Sequence[str], hashes: np.ndarray) -> Chunk:
        """Rows are filed for good, so each must be finite and its file must still be that image."""
        rows, failures = np.array(self._rows, dtype=int), self._failures
        arrays = {name: np.concatenate(batches) for name, batches in self._arrays.items()}
        hashes_now = image_hashes([files[row] for row in rows])
        for row, then, now in zip(
            self._rows, as_image_hashes(hashes[rows]), hashes_now, strict=True
        ):
            if now != then.decode():
                failures[row] = "it changed during extraction; run the command again"
        for (net, output), values in arrays.items():
            reason = f"{net}.{output} is not finite; check the weights, or use float32"
            finite = np.isfinite(values).all((1, 2))
            if len(finite) >= HOPELESS and not finite.any():
                raise UserError(f"For every image, {reason}.")
            failures |= dict.fromkeys(rows[~finite].tolist(), reason)
        sound = ~np.isin(rows, list(failures))
        outputs: dict = {}
        for (net, output), values in arrays.items():
            outputs.setdefault(net, {})[output] = values[sound]
        return Chunk(rows[sound], outputs if sound.any() else {}, failures)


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
) -> StoredImages:
    """Add the features of those `files` that the shared store lacks, and open them all.

    Args:
        encoders: nets of the same views, by name.
        files: the images.
        earlier: each file's hash from before, or "". It stands in if the file cannot be read now.
    """
    stores = {name: SharedStore(each.key, *each.run_folders) for name, each in encoders.items()}
    found = image_hashes(files)
    errors = {
        n: failure_reason(error) for n, error in enumerate(found) if not isinstance(error, str)
    }
    earlier = earlier or [""] * len(files)
    hashes = np.array([earlier[n] if n in errors else h for n, h in enumerate(found)], HASH_DTYPE)
    hashes[list(errors)] = as_image_hashes(hashes[list(errors)])
    readable = np.delete(np.arange(len(files)), list(errors))
    firsts = readable[np.sort(np.unique(hashes[readable], return_index=True)[1])]
    lacking = np.stack([store.locate(hashes[firsts]) < 0 for store in stores.values()], axis=1)
    reasons: dict[bytes, str] = {}
    for pattern in np.unique(lacking[lacking.any(1)], axis=0):
        todo = firsts[(lacking == pattern).all(1)]
        needed = {
            name: encoders[name] for name, lacks in zip(stores, pattern, strict=True) if lacks
        }
        reasons |= _fill(needed, stores, [files[n] for n in todo], hashes[todo])

    distinct, positions = np.unique(hashes, return_inverse=True)
    places = np.stack([store.locate(distinct) for store in stores.values()])
    complete = np.flatnonzero((places >= 0).all(0))
    ordered = complete[np.argsort(places[0, complete])]  # so that each shard is read in one pass
    row_of = np.full(len(distinct), -1)
    row_of[ordered] = np.arange(len(ordered))
    rows = row_of[positions]
    failures = {n: errors.get(n) or reasons[hashes[n]] for n in np.flatnonzero(rows < 0).tolist()}
    unlabelled = Samples([""] * len(ordered), np.zeros(len(ordered), np.int64), distinct[ordered])
    computed = int(lacking.any(1).sum()) - len(reasons)
    table, is_kept = FeatureTable(stores, unlabelled), all(s.is_kept for s in stores.values())
    return StoredImages(table, rows, hashes, failures, set(errors), computed, is_kept)


def _fill(
    encoders: Mapping[str, Encoder],
    stores: Mapping[str, SharedStore],
    files: Sequence[str],
    hashes: np.ndarray,
) -> dict[bytes, str]:
    """Store the features of `files`, and return the reason for each hash that has none."""
    for encoder in encoders.values():
        encoder.expect(len(files))
    batch_size = batch_size_for(encoder.views, best_device())
    reasons: dict[bytes, str] = {}
    for chunk in extract(encoders, files, hashes, batch_size):
        reasons |= {hashes[row]: reason for row, reason in chunk.failures.items()}
        for name, outputs in chunk.outputs.items():
            stores[name].add(encoders[name].info, hashes[chunk.rows], outputs)
    return reasons
