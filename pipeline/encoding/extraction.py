"""The one way from images to features.

`encode` takes images through nets, and knows nothing of files' hashes or of stores. `extract`
gathers its results into checked chunks, and `fill` adds those to the stores that lack them.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import torch as tensors

from pipeline.config.schema import Views
from pipeline.datasets.split import HASH_DTYPE
from pipeline.downloads.base import DownloadError
from pipeline.encoding import DECODING_VERSION, features_key
from pipeline.encoding.cluster import spread
from pipeline.encoding.engine import Engine, batch_size_for, try_views
from pipeline.encoding.int8 import int8_pays
from pipeline.encoding.int8.engine import Int8Engine
from pipeline.encoding.lazy_net import LazyNet
from pipeline.images.decode import ImageSource, UnreadableImage
from pipeline.images.identity import image_hashes
from pipeline.images.remote import UNFETCHED, fetching_ahead, remember_objects
from pipeline.images.signatures import SIGNATURE_SIZE, remember_signatures, signature
from pipeline.images.transforms import decode_for, resize
from pipeline.nets.factory import restore_net
from pipeline.runtime import FeatureDType
from pipeline.runtime.addresses import is_address
from pipeline.runtime.batches import batched, load_batches
from pipeline.runtime.console import progress
from pipeline.runtime.device import best_device, best_dtype
from pipeline.runtime.errors import UserError
from pipeline.runtime.threads import thread_per_core
from pipeline.store.artefacts import Info
from pipeline.store.cache import may_write
from pipeline.store.features import SHARD_BYTES, Arrays
from pipeline.store.hashes import as_image_hashes
from pipeline.store.shared import SharedStore

# The most work that a kill can cost. The wait starts short and doubles up to a minute.
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 4.0, 60.0
HOPELESS = 8  # so many images in a row without finite features mean that the net is at fault
Item = TypeVar("Item")
Loaded = TypeVar("Loaded")
Result = TypeVar("Result")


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
        """The description that is stored with its features."""
        return {
            "net": self.net.id,
            "arch": self.net.arch,
            "views": self.views.model_dump(mode="json"),
            "decoding": DECODING_VERSION,
            "precision": self.dtype,
        }

    @property
    def key(self) -> str:
        """The key of its features."""
        return features_key(self.net.id, self.views, self.dtype)

    @property
    def engine(self) -> Engine | Int8Engine:
        """The net, made ready for inference."""
        with self._lock:
            if self._engine is None:
                self._engine = self._start()
        return self._engine

    def _start(self) -> Engine | Int8Engine:
        if self.dtype == "int8":
            return Int8Engine(self.net, self.views)
        net = self.net.load()
        if self.views.dense:
            try_views(net, self.views)
        return Engine(net, self.views, self.dtype, best_device())

    def expect(self, n_images: int) -> None:
        """Compile the net if a job of `n_images` repays that. For 100 or fewer it is not loaded."""
        if n_images > 100 and isinstance(engine := self.engine, Engine):
            engine.expect(n_images)

    def pack(self) -> Any:
        """Its net as plain data, for another machine to `unpack`."""
        net = self.net.load()
        state = {name: value.contiguous().clone() for name, value in net.state_dict().items()}
        return net.config.model_dump(mode="json"), tensors.save(state)

    @staticmethod
    def unpack(packed: Any) -> Any:
        """The net that `pack` gave as `packed`."""
        return restore_net(packed[0], tensors.load(packed[1]))


@dataclass
class Encoded:
    """One image's features, each float32 [views, dim] by "net.output"; or else the `error`."""

    features: dict[str, np.ndarray] = field(default_factory=dict)
    error: str | None = None
    signature: bytes = b""
    hash: str = ""  # of the bytes that were read, if they were fetched or read by a worker
    version: str = ""  # of the object that was fetched


def encode(
    encoders: Mapping[str, Encoder],
    images: Iterable[ImageSource],
    strict: bool = True,
    sign: bool = False,
) -> Iterator[list[Encoded]]:
    """Take `images` through the nets, a batch at a time, in order and in constant memory.

    Args:
        encoders: nets of the same views, by name. An image is decoded once for all of them.
        images: paths, addresses, files' bytes, or anything else that the decoder takes.
        strict: count a JPEG with corrupt data as an error.
        sign: also compute each image's signature, by which near-duplicates are found.
    """
    views, device = next(iter(encoders.values())).views, best_device()

    def load(source: Any) -> tuple[Encoded, np.ndarray | None]:
        each = Encoded()
        try:
            if isinstance(source, Future):
                source = source.result()
                each.hash, each.version = source.hash, source.version
            image = decode_for(source, views, strict)
        except UnreadableImage as error:
            return Encoded(error=error.reason), None
        except DownloadError as error:
            return Encoded(error=error.cause), None
        each.signature = signature(image) if sign else b""
        return each, resize(image, views)

    def compute(loaded: list[tuple[Encoded, np.ndarray | None]]) -> list[Encoded]:
        readable = [each for each, _ in loaded if not each.error]
        pixels = [resized for _, resized in loaded if resized is not None]
        for name, encoder in encoders.items() if pixels else ():
            for output, values in encoder.engine(pixels).items():
                for each, row in zip(readable, np.asarray(values), strict=True):
                    each.features[f"{name}.{output}"] = row
        return [each for each, _ in loaded]

    size = batch_size_for(views, device)
    if isinstance(images, Sized) and 0 < len(images) <= size:  # a lone batch gets every core
        return iter([compute(list(map(load, fetching_ahead(images))))])
    return streamed(load, compute, batched(fetching_ahead(images), size), device)


def streamed(
    load: Callable[[Item], Loaded],
    compute: Callable[[list[Loaded]], Result],
    batches: Iterable[list[Item]],
    device: torch.device,
) -> Iterator[Result]:
    """`load` each item of `batches`, and yield `compute` of each loaded batch, in order.

    On a CPU each core takes whole batches, so several threads call `compute` at once. Cores that
    share a batch wait for each other at every layer, and stand idle in all that is not parallel.
    """
    if device.type != "cpu":
        yield from map(compute, load_batches(load, batches, device))
        return
    running: deque[Future[Result]] = deque()
    with thread_per_core() as pool:
        for batch in batches:
            # A worker may load a net, and must know whether the cache is read-only.
            run = copy_context().run
            running.append(pool.submit(run, lambda items: compute(list(map(load, items))), batch))
            if len(running) > 2 * torch.get_num_threads():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@dataclass
class Chunk:
    """Some images of an extraction.

    Attributes:
        hashes: those that have features.
        outputs: these features by net, each output as float32 [hashes, views, dim].
        failures: the reason for each of the others, by hash.
        fetched: the hash of each image that was fetched, by its stand-in.
    """

    hashes: np.ndarray
    outputs: dict[str, Arrays]
    failures: dict[bytes, str]
    fetched: dict[bytes, bytes]


def extract(
    encoders: Mapping[str, Encoder],
    images: Sequence[Any],
    hashes: np.ndarray,
    strict: bool = True,
    cluster: str | None = None,
) -> Iterator[Chunk]:
    """`encode` the `images` of these `hashes`, a shard's worth or a minute's work at a time.

    With the address of a Dask `cluster`, its workers do that, and the order is lost.
    """
    views, numbers = next(iter(encoders.values())).views, iter(range(len(images)))
    # Where this is the decode that a dataset's check or a search makes, it spares them their own.
    sign = strict and views.colour_profiles and views.filter != "caffe"
    sign &= views.resize == SIGNATURE_SIZE and (may_write() or any(map(is_address, images)))
    if cluster:
        batches = spread(cluster, encoders, images, sign)
    else:
        here = encode(encoders, iter(images), strict, sign)
        batches = ((list(islice(numbers, len(batch))), batch) for batch in here)
    pending: dict[int, Encoded] = {}
    done, size, wait, since = 0, 0, FIRST_WAIT_SECONDS, time.monotonic()
    with progress(f"Extracting {', '.join(encoders)}", len(images), "image") as bar:
        for rows, batch in batches:
            for each in batch:  # copied, as small blocks kept in the workers' heaps fragment them
                each.features = {name: row.copy() for name, row in each.features.items()}
                size += sum(row.nbytes for row in each.features.values())
            pending.update(zip(rows, batch, strict=True))
            done += len(batch)
            if size >= SHARD_BYTES or time.monotonic() - since >= wait or done == len(images):
                yield _checked(
                    [*pending.values()], [images[n] for n in pending], hashes[[*pending]]
                )
                pending, size, since = {}, 0, time.monotonic()
                wait = min(2 * wait, LONGEST_WAIT_SECONDS)
            bar.update(len(batch))


def _checked(results: list[Encoded], images: Sequence[Any], hashes: np.ndarray) -> Chunk:
    """Features are stored for good, so each must be finite, and its file must be unchanged."""
    readable = [each for each in results if not each.error]
    for each in readable:
        if bad := [name for name, row in each.features.items() if not np.isfinite(row).all()]:
            each.error = f"{bad[-1]} is not finite; check the weights, or use float32"
    if len(readable) >= HOPELESS and all(each.error for each in readable):
        raise UserError(f"For every image, {readable[0].error}.")
    paths = {n: os.fspath(x) for n, x in enumerate(images) if isinstance(x, str | os.PathLike)}
    files = {n: path for n, path in paths.items() if not results[n].hash and not results[n].error}
    now = dict(zip(files, image_hashes(list(files.values())), strict=True))
    keys, before = hashes.tolist(), as_image_hashes(hashes).astype(str).tolist()
    fetched = {}
    for n, each in enumerate(results):
        if each.hash and before[n].startswith(UNFETCHED):
            fetched[keys[n]] = each.hash.encode()
        elif now.get(n, each.hash or before[n]) != before[n] and not each.error:
            each.error = "it changed during extraction; run the command again"
    remember_objects((x, each.version, each.hash) for x, each in zip(images, results, strict=True))
    by_hash = {fetched.get(key, key): each for key, each in zip(keys, results, strict=True)}
    sound = {key: each for key, each in by_hash.items() if not each.error}
    if signed := {key.decode(): each.signature for key, each in sound.items() if each.signature}:
        remember_signatures(signed)
    outputs: dict = {}
    for name in readable[0].features if sound else ():
        net, _, output = name.partition(".")
        outputs.setdefault(net, {})[output] = np.stack([e.features[name] for e in sound.values()])
    failures = {key: each.error for key, each in by_hash.items() if each.error}
    return Chunk(np.array(list(sound), HASH_DTYPE), outputs, failures, fetched)


def fill(
    encoders: Mapping[str, Encoder],
    stores: Mapping[str, SharedStore],
    images: Sequence[ImageSource],
    hashes: np.ndarray,
    cluster: str | None = None,
) -> Iterator[Chunk]:
    """Add to each net's store the `images` that it lacks. Yield each chunk once it is stored."""
    firsts = np.sort(np.unique(hashes, return_index=True)[1])
    lacking = np.stack([stores[name].locate(hashes[firsts]) < 0 for name in encoders], axis=1)
    for pattern in np.unique(lacking[lacking.any(1)], axis=0):
        todo = firsts[(lacking == pattern).all(1)]
        needed = dict(compress(encoders.items(), pattern))
        for encoder in () if cluster else needed.values():
            encoder.expect(len(todo))
        for chunk in extract(needed, [images[n] for n in todo], hashes[todo], cluster=cluster):
            for name, outputs in chunk.outputs.items():
                # Only its fetch can show that an image is stored already.
                new = stores[name].locate(chunk.hashes) < 0 if chunk.fetched else slice(None)
                if len(added := chunk.hashes[new]):
                    arrays = {output: values[new] for output, values in outputs.items()}
                    stores[name].add(encoders[name].info, added, arrays)
            yield chunk
