"""The features of `FeatureExtractor`: kept for this process, or in the folder that it names."""

import hashlib
import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from pipeline.config.registry import BACKBONES
from pipeline.config.schema import NetSpec, Views
from pipeline.datasets.split import HASH_DTYPE
from pipeline.encoding.extraction import Encoder, fill
from pipeline.encoding.lazy_net import LazyNet, net_key, weights_hash
from pipeline.images.decode import UnreadableImage
from pipeline.images.identity import image_hashes
from pipeline.images.transforms import read_resized
from pipeline.nets.backbone import backbone_name
from pipeline.nets.timm_releases import normalisation_key
from pipeline.nets.weights import find_weights
from pipeline.runtime import DType
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import DamagedFile, digest, read_tensors
from pipeline.store.cache import read_only_cache
from pipeline.store.shared import SharedStore

CHUNK_ROWS = 512
_lock = threading.Lock()  # held while a net runs, so that no thread repeats another's work


class Memory:
    """The features that the net `spec` gives under `views` and in `dtype`, each computed once.

    They are stored in `folder`, or else in a nameless file that ends with the process.
    """

    def __init__(self, spec: NetSpec, views: Views, dtype: DType, folder: Path | None) -> None:
        self._spec, self._folder, self._weights = spec, folder, find_weights(spec)
        self.weights_hash = (content := weights_hash(self._weights)) + spec.files_hash
        key = net_key(spec, self._weights, content, views.crop)
        with _lock:
            self._encoder = _encoder(key, spec.model_dump_json(), views, dtype)

    def means(self, images: Sequence[Any], outputs: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """The `outputs` (by default all) of `images`, averaged over views: [images, dim] each."""
        hashes = self._hashes(images)
        with nullcontext() if self._folder else _lock:
            if self._folder:
                store = self._fill_folder(self._folder, images, hashes)
            else:
                store = _process_store(self._encoder.key)
            self._fill(store, images, hashes, np.arange(len(images)))
            parts = np.array_split(store.locate(hashes), len(hashes) // CHUNK_ROWS + 1)
            return {
                name: np.concatenate([store.read(name, part).mean(1) for part in parts])
                for name in outputs or store.shapes
            }

    def _hashes(self, images: Sequence[Any]) -> np.ndarray:
        """The key of each image: a file's image hash, or else a hash of the resized pixels."""
        if any(hasattr(image, "read") for image in images):
            raise UserError("An open file can be read only once: give its path or its bytes.")
        files = {n: os.fspath(x) for n, x in enumerate(images) if isinstance(x, str | os.PathLike)}
        found = dict(zip(files, image_hashes(list(files.values())), strict=True))
        hashes = np.empty(len(images), HASH_DTYPE)
        for n, image in enumerate(images):  # for a bad path, the decoder says what is wrong
            hashes[n] = found[n] if isinstance(found.get(n), str) else self._pixels_hash(image)
        return hashes

    def _pixels_hash(self, image: Any) -> str:
        return hashlib.sha256(read_resized(image, self._encoder.views).tobytes()).hexdigest()

    def _fill(
        self, store: SharedStore, images: Sequence[Any], hashes: np.ndarray, rows: np.ndarray
    ) -> None:
        name, wanted = "net", [images[n] for n in rows]
        with read_only_cache():  # or the cache would keep the images' signatures
            for chunk in fill({name: self._encoder}, {name: store}, wanted, hashes[rows]):
                for key, reason in chunk.failures.items():
                    row = int(np.argmax(hashes == key))
                    is_path = isinstance(images[row], str | os.PathLike)
                    raise UnreadableImage(images[row] if is_path else f"in row {row}", reason)

    def _fill_folder(self, folder: Path, images: Sequence[Any], hashes: np.ndarray) -> SharedStore:
        """Fill the store in `folder`. Processes divide the images by their hashes' first digit."""
        store = SharedStore(self._encoder.key, root=folder)
        if any(folder.glob("?/*.safetensors")):
            self._convert_version_2(folder, store, images, hashes)
        missing = np.flatnonzero(store.locate(hashes) < 0)
        digits = hashes[missing].astype("S1")
        turns = [(digit, 0) for digit in np.unique(digits)]
        for digit, timeout in turns:
            try:
                with FileLock(folder / f".{digit.decode()}.lock", timeout=timeout):
                    store = SharedStore(self._encoder.key, root=folder)  # with others' work
                    self._fill(store, images, hashes, missing[digits == digit])
            except Timeout:  # another process has this part, so wait for it at the end
                turns.append((digit, -1))
        return store

    def has_weights(self, fitted: str) -> bool:
        """Whether its weights are those of an extractor that noted the hash `fitted`."""
        return fitted == self.weights_hash or fitted == self._weights_hash_of_version_2()

    def _weights_hash_of_version_2(self) -> str:
        if (path := self._weights) is None:
            return "scratch" + self._spec.files_hash
        files = sorted(path.rglob("*.caffemodel")) if path.is_dir() else [path]
        return digest(list(map(_sha256, files))) + self._spec.files_hash

    def _convert_version_2(
        self, folder: Path, store: SharedStore, images: Sequence[Any], hashes: np.ndarray
    ) -> None:
        """Add to `store` the files that version 0.2 wrote for each image, of means over views."""
        spec, encoder, views = self._spec, self._encoder, self._encoder.views
        net = spec.stated("weights") if spec.stated("arch", "weights") else spec.arch_name
        settings = net, BACKBONES.code_id(backbone_name(spec.arch)), views.stated(), encoder.dtype
        normalisation = normalisation_key(spec, self._weights)
        prefix, found = digest(self._weights_hash_of_version_2(), *settings, 1, *normalisation), {}
        for n in np.flatnonzero(store.locate(hashes) < 0).tolist():
            is_path = isinstance(images[n], str | os.PathLike)
            content = _sha256(images[n]) if is_path else self._pixels_hash(images[n])
            key = hashlib.sha256(f"{prefix} {content}".encode()).hexdigest()[:32]
            with suppress(FileNotFoundError, DamagedFile):
                means = read_tensors(folder / key[0] / f"{key}.safetensors", "vectors")[0]
                found[hashes[n]] = {k: np.tile(v, (views.count, 1)) for k, v in means.items()}
        if rows := list(found.values()):
            outputs = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            store.add(encoder.info, np.array(list(found), HASH_DTYPE), outputs)


def clear() -> None:
    """Free the nets and the features that this process holds."""
    _encoder.cache_clear()
    _process_store.cache_clear()


@lru_cache(maxsize=4)  # a union of a few nets must not load each again for every call
def _encoder(_key: str, spec: str, views: Views, dtype: DType) -> Encoder:
    return Encoder(LazyNet.pretrained(NetSpec.model_validate_json(spec), views.crop), views, dtype)


@cache
def _process_store(key: str) -> SharedStore:
    with read_only_cache():
        return SharedStore(key)


def _sha256(path: Any) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
