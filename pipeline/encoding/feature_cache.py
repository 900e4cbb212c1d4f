"""Where `FeatureExtractor` keeps what a net has computed: in memory, or in a folder."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from filelock import FileLock, Timeout

from pipeline.runtime.console import log
from pipeline.store.artefacts import DamagedFile, read_tensors, save_tensors
from pipeline.store.hashes import SETTLING_NS

MEMORY_BYTES = 1 << 30
Vectors = dict[str, np.ndarray]  # one image's outputs by name, each float32 [dim]
Compute = Callable[[list[str]], Iterable[Vectors]]  # the vectors of some keys, in their order
Take = Callable[[str, Vectors], None]  # receives a key and its vectors


class MemoryCache:
    """Vectors by key, up to `MEMORY_BYTES`. The least recently used go first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes, self._has_overflowed = 0, False
        self._lock = threading.Lock()  # held while a net runs, so that no thread repeats its work

    def fetch(self, keys: Iterable[str], compute: Compute, take: Take) -> None:
        """Hand the vectors of each of `keys` to `take`, in any order. Missing ones are computed."""
        with self._lock:
            missing = []
            for key in keys:
                if key in self._entries:
                    self._entries.move_to_end(key)
                    take(key, safetensors.numpy.load(self._entries[key]))
                else:
                    missing.append(key)
            for key, vectors in zip(missing, compute(missing), strict=True):
                self._keep(key, safetensors.numpy.save(vectors))
                take(key, vectors)

    def _keep(self, key: str, entry: bytes) -> None:
        self._entries[key] = entry
        self._bytes += len(entry)
        while self._bytes > MEMORY_BYTES:
            self._bytes -= len(self._entries.popitem(last=False)[1])
            if not self._has_overflowed:
                self._has_overflowed = True
                log(
                    f"Features now fill {MEMORY_BYTES >> 20:,} MiB of memory, so the oldest are "
                    "dropped. To keep them all, pass FeatureExtractor(memory=FOLDER)."
                )

    def clear(self) -> None:
        """Drop every entry."""
        with self._lock:
            self._entries.clear()
            self._bytes, self._has_overflowed = 0, False


class FolderCache:
    """Vectors by key, a file each in `folder`. Processes that share it also share out the work."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def fetch(self, keys: Iterable[str], compute: Compute, take: Take) -> None:
        """Hand the vectors of each of `keys` to `take`, in any order. Missing ones are computed."""

        def fill(part: str, wanted: list[str], timeout: float) -> None:
            with FileLock(self._folder / part / ".lock", timeout=timeout):
                missing = self._take_stored(wanted, take)  # another process may have been first
                for key, vectors in zip(missing, compute(missing), strict=True):
                    tensors = {name: torch.tensor(vector) for name, vector in vectors.items()}
                    save_tensors(self._path(key), "vectors", tensors, {})
                    take(key, vectors)

        # Keys are hexadecimal, and their first digit divides them into 16 parts with a lock each.
        # A process passes over the parts that others are computing, and waits for them at the end.
        busy = []
        for part, group in groupby(sorted(self._take_stored(keys, take)), lambda key: key[0]):
            wanted = list(group)
            try:
                fill(part, wanted, timeout=0)
            except Timeout:
                busy.append((part, wanted))
        for part, wanted in busy:
            fill(part, wanted, timeout=-1)

    def _take_stored(self, keys: Iterable[str], take: Take) -> list[str]:
        """Returns the keys that have no whole file."""
        missing = []
        for key in keys:
            try:
                tensors = read_tensors(self._path(key), "vectors")[0]
            except FileNotFoundError:
                missing.append(key)
            except DamagedFile as error:
                log(f"{error.path} is damaged: computing it again.")
                missing.append(key)
            else:
                take(key, {name: tensor.numpy().copy() for name, tensor in tensors.items()})
        return missing

    def _path(self, key: str) -> Path:
        return self._folder / key[0] / f"{key}.safetensors"


def file_hash(path: Path) -> str:
    """The SHA-256 of the regular file `path`. Unlike `store.hashes`, it writes nothing to disk."""
    status = path.stat()
    if abs(time.time_ns() - status.st_ctime_ns) < SETTLING_NS:
        return _remembered_hash.__wrapped__(str(path))
    stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _remembered_hash(str(path), hash(stamp))


@lru_cache(maxsize=1 << 18)
def _remembered_hash(path: str, _stamp: int = 0) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
