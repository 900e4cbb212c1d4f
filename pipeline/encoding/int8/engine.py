"""Running a net in int8, and the cache of prepared nets: ONNX graphs, checked and bounded."""

import os
import shutil
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.config.schema import Views
from pipeline.encoding.lazy_net import LazyNet
from pipeline.encoding.onnx_graph import open_session
from pipeline.nets.base import Outputs, cut_views
from pipeline.runtime import locations
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

GRAPH, CHECKSUM = "net.onnx", "crc32"
LIMIT_BYTES = 2_000_000_000  # of all prepared nets; SigLIP 2 takes 100 MB


def prepared_nets() -> Path:
    """The cache's folder of prepared nets."""
    return locations.cache() / "int8"


class Int8Engine:
    """The frozen transformer `net` on these `views`. Several threads may call it at once.

    Attributes:
        graph: the ONNX file, as `int8_graph` describes it.
    """

    def __init__(self, net: LazyNet, views: Views) -> None:
        if views.dense:
            raise UserError(f"views.dense needs a CNN, and {net.arch} is not one.")
        # Another release may write a better graph of the same arithmetic.
        name = f"{net.id}-{version('scene-pipeline')}"
        folder = prepared_nets() / name
        if folder.is_dir() and not _is_whole(folder):
            log(f"{folder} is damaged. It is prepared again.")
            shutil.rmtree(folder, ignore_errors=True)  # it may be another user's, and stay
            is_usable = not folder.is_dir()
        else:
            is_usable = folder.is_dir() or _can_write(folder.parent)
        if not is_usable:
            self._scratch = TemporaryDirectory()  # it goes with the engine
            folder = Path(self._scratch.name, name)
        self.graph, self._views = build_once(folder, partial(_prepare, net)) / GRAPH, views
        _evict_others(folder)
        self._sessions: dict[int, InferenceSession] = {}
        self._lock = threading.Lock()

    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        """`images`, each uint8 [side, side, 3], to float32 [n, views, dim] outputs."""
        threads = torch.get_num_threads()  # one in a worker, or else every core
        with self._lock:
            if threads not in self._sessions:
                self._sessions[threads] = open_session(self.graph, threads)
        session = self._sessions[threads]
        # One at a time is as fast as a batch, and no image can affect another.
        crops = (cut_views(torch.tensor(image[None]), self._views).numpy() for image in images)
        rows = [session.run(None, {"crops": each}) for each in crops]
        return {
            output.name: torch.from_numpy(np.stack([row[n] for row in rows]))
            for n, output in enumerate(session.get_outputs())
        }


def _prepare(net: LazyNet, folder: Path) -> None:
    from pipeline.encoding.int8.transformer import int8_graph

    log(f"Preparing {net.arch} for int8, once.")
    (folder / GRAPH).write_bytes(int8_graph(net.load()).SerializeToString())
    (folder / CHECKSUM).write_bytes(_checksum(folder))


def _evict_others(used: Path) -> None:
    """Mark the net in `used` as the latest, and delete those used longest ago, to the limit."""
    with suppress(OSError):  # the cache may be read-only, or another process may be evicting
        os.utime(used)
        size = 0
        for folder in sorted(used.parent.glob("[!.]*/"), key=os.path.getmtime, reverse=True):
            size += sum(map(os.path.getsize, folder.iterdir()))
            if size > LIMIT_BYTES and folder != used:
                shutil.rmtree(folder)


def _checksum(folder: Path) -> bytes:
    return b"%08x" % zlib.crc32((folder / GRAPH).read_bytes())


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:  # also while another process removes it
        return False


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)
