"""Running a net in int8. It is prepared once a machine, and kept in the cache as an ONNX graph."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.config.schema import Views
from pipeline.inference.engine import MultiCrop
from pipeline.inference.lazy_net import LazyNet
from pipeline.inference.onnx_graph import open_session, trace
from pipeline.models.base import Outputs
from pipeline.runtime import locations
from pipeline.runtime.console import log
from pipeline.store import checksums
from pipeline.store.atomic import sweep, write_bytes
from pipeline.store.locks import wait_lock
from pipeline.store.run import features_key

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class Int8Engine:
    """The frozen transformer `net` on these `views`. Several threads may call it at once."""

    def __init__(self, net: LazyNet, views: Views) -> None:
        self._graph = _cached_graph(net, views)
        self._sessions: dict[int, InferenceSession] = {}
        self._lock = threading.Lock()

    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        """`images`, each uint8 [side, side, 3], to float32 [n, views, dim] outputs."""
        threads = torch.get_num_threads()  # one in a worker, or else every core
        with self._lock:
            if threads not in self._sessions:
                self._sessions[threads] = open_session(self._graph, threads)
        session = self._sessions[threads]
        # One at a time is as fast as a batch, and no picture can affect another.
        rows = [session.run(None, {"pixels": image[None]}) for image in images]
        return {
            output.name: torch.from_numpy(np.concatenate([row[n] for row in rows]))
            for n, output in enumerate(session.get_outputs())
        }


def _cached_graph(net: LazyNet, views: Views) -> Path | bytes:
    """The graph's file or, where the cache cannot be written, its content."""
    path = locations.cache() / "int8" / f"{features_key(net.id, views, 'int8')}.onnx"
    if checksums.onnx_matches(path):
        return path
    content = None
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with wait_lock(path.with_name(f".{path.name}.lock"), f"preparing {net.arch}"):
            if not checksums.onnx_matches(path):
                sweep(path.parent, f".{path.name}.*.tmp")
                write_bytes(path, content := _prepare(net, views))
        return path
    return bytes(content or _prepare(net, views))


def _prepare(net: LazyNet, views: Views) -> bytearray:
    from pipeline.inference.int8.transformer import converted

    log(f"Preparing {net.arch} for int8. This takes half a minute, once.")
    transformer = converted(net.load())
    pixels = torch.zeros(1, views.resize, views.resize, 3, dtype=torch.uint8)
    return trace(MultiCrop(transformer, views), pixels, transformer.outputs, {}, any_batch=False)
