"""The pass through the nets on a Dask cluster. The scheduler imports this file, but not torch."""

import os
import pickle
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.runtime.addresses import is_address
from pipeline.runtime.console import log, quiet_loggers
from pipeline.runtime.errors import UserError
from pipeline.runtime.threads import keep_freed_memory

if TYPE_CHECKING:
    from pipeline.encoding.extraction import Encoded, Encoder

LARGEST_CHUNK = 64  # images in a task: some seconds of a core, against milliseconds of scheduling
CHUNKS_A_THREAD = 3  # that are handed out at a time
CONNECT_SECONDS = 10
_loaded: dict[str, dict[str, "Encoder"]] = {}  # on a worker: the nets of the latest job
_loading = threading.Lock()


@dataclass(repr=False)  # Dask may log a task's arguments, and an address may hold credentials
class _Task:
    key: str  # of the features
    releases: str  # of the caller's code
    nets: bytes  # the encoders without their weights, pickled
    share: int  # about how many images each thread will get
    sign: bool
    images: Sequence[str] = ()


class _NoWeights(Exception):
    """A worker needs the weights, which are sent only then: it may have the net prepared."""


def spread(
    address: str, encoders: Mapping[str, "Encoder"], images: Sequence[str], sign: bool
) -> Iterator[tuple[Sequence[int], list["Encoded"]]]:
    """`encode` on the cluster at `address`: positions in `images` and their results, in any order.

    Workers compute in the dtype of `encoders`, whatever suits their own processors best.
    """
    from pipeline.encoding.extraction import Encoded

    try:
        from distributed import Client
    except ImportError:
        raise UserError("--cluster needs the cluster extra: pip install distributed") from None
    images = [image if is_address(image) else str(Path(image).absolute()) for image in images]
    try:
        with (
            quiet_loggers("distributed.client", level="CRITICAL"),  # tracebacks of a lost scheduler
            Client(address, timeout=CONNECT_SECONDS, set_as_default=False) as client,
        ):
            job, suspects = _Job(client, encoders, images, sign), list[int]()
            if next(job.run([()], alone=True))[1] is None:
                raise UserError("Workers die while they load the nets: give them more memory.")
            size = min(LARGEST_CHUNK, 4 * (job.task.share // 64 + 1))  # a short job ends evenly
            chunks = (range(len(images))[n : n + size] for n in range(0, len(images), size))
            for rows, results in job.run(chunks):
                if results is None:
                    suspects += rows
                else:
                    yield rows, results
            # Dask blames every task that a worker held, so only one that ran alone is guilty.
            for rows, results in job.run(([n] for n in suspects), alone=True):
                yield rows, results or [Encoded(error="it crashed a worker")]
    except (OSError, ValueError, RuntimeError, CancelledError) as error:
        raise UserError(
            f"The cluster at {address} does not answer ({type(error).__name__}). Check that a "
            "scheduler runs there, with scene-pipeline installed; the same command then goes on."
        ) from None


class _Job:
    """One pass of `images` through `encoders`, on the workers of `client`."""

    def __init__(
        self, client: Any, encoders: Mapping[str, "Encoder"], images: Sequence[str], sign: bool
    ) -> None:
        self._client, self._encoders, self._images = client, encoders, images
        self._weights: Any = None
        if not client.nthreads():
            log("Waiting for a worker to join the cluster.")
            client.wait_for_workers(1)
        nets = {n: (type(e), e.net.arch, e.net.id, e.views, e.dtype) for n, e in encoders.items()}
        key = repr({name: encoder.key for name, encoder in encoders.items()})
        share = len(images) // self._threads()
        self.task = _Task(key, _releases(), pickle.dumps(nets), share, sign)

    def run(
        self, chunks: Iterable[Sequence[int]], alone: bool = False
    ) -> Iterator[tuple[Sequence[int], list["Encoded"] | None]]:
        """Each of `chunks` as it ends, with its results, or None if Dask gave it up for crashes."""
        from distributed import KilledWorker, as_completed

        waiting, running, finished = iter(chunks), {}, as_completed(loop=self._client.loop)

        def submit(rows: Sequence[int], *weights: Any, **where: Any) -> None:
            task = replace(self.task, images=[self._images[n] for n in rows])
            future = self._client.submit(_work, task, *weights, pure=False, **where)
            running[future] = rows
            finished.add(future)

        while True:
            most = 1 if alone else CHUNKS_A_THREAD * self._threads()  # workers come and go
            for rows in islice(waiting, max(0, most - len(running))):
                submit(rows)
            if not running:
                return
            rows = running.pop(future := next(finished))
            try:
                result = future.result()
            except (KilledWorker, MemoryError):
                result = None
            if isinstance(result, UserError):
                raise result
            if isinstance(result, str):
                submit(rows, self._sent_weights(), workers=[result], allow_other_workers=True)
            else:
                yield rows, result

    def _threads(self) -> int:
        return sum(self._client.nthreads().values()) or 1

    def _sent_weights(self) -> Any:
        """As a task, so that workers pass them on and the scheduler can replace a lost copy."""
        if self._weights is None or self._weights.status == "error":
            packed = pickle.dumps({name: each.pack() for name, each in self._encoders.items()})
            with warnings.catch_warnings(action="ignore"):  # of a large task
                self._weights = self._client.submit(bytes, packed, pure=False)
        return self._weights


@cache
def _releases() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("scene-pipeline", "timm"))


def _work(task: _Task, weights: bytes = b"") -> "list[Encoded] | UserError | str":
    """On a worker: the results of `task`, or its error, or else this worker's address."""
    from distributed import get_worker

    try:
        if (own := _releases()) != task.releases:
            raise UserError(f"it has {own}. Install {task.releases} there, as here.")
        return _encode(task, weights)
    except _NoWeights:
        return get_worker().address
    except MemoryError:
        raise
    except Exception as error:
        return UserError(f"The worker {get_worker().address} failed: {error}")


def _encode(task: _Task, weights: bytes) -> list["Encoded"]:
    from pipeline.encoding.extraction import encode
    from pipeline.encoding.lazy_net import LazyNet
    from pipeline.images.identity import hashes_of

    def load(kind: type["Encoder"], name: str) -> Any:
        if not weights:
            raise _NoWeights
        return kind.unpack(pickle.loads(weights)[name])

    with _loading:
        if not (encoders := _loaded.get(task.key, {})):
            _loaded.clear()
            keep_freed_memory()
            for name, (kind, arch, net_id, views, dtype) in pickle.loads(task.nets).items():
                net = LazyNet(partial(load, kind, name), arch, dtype == "int8", net_id=net_id)
                encoders[name] = kind(net, views, dtype)
                _ = encoders[name].engine
                encoders[name].expect(task.share)
            _loaded[task.key], weights = encoders, b""  # `load` must not keep them in memory
    batches = encode(encoders, iter(task.images), sign=task.sign)
    results = [each for batch in batches for each in batch]
    for image, each in zip(task.images, results, strict=True):
        if not is_address(image) and not os.access(image, os.R_OK):
            each.error = "a worker cannot see it; share the disk, or give addresses"
        elif not is_address(image) and not each.error:  # it may see another file at that path
            each.hash = hashes_of(Path(image).read_bytes()).image
    return results
