"""A frozen net that computes each image's features once. `FeatureExtractor` is built on it."""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.config.registry import BACKBONES
from pipeline.config.schema import DType, NetSpec, Views
from pipeline.encoding.engine import Engine, batch_size_for, try_views
from pipeline.encoding.feature_cache import FolderCache, MemoryCache, Vectors, file_hash
from pipeline.encoding.streams import streamed
from pipeline.experiments.run import DECODING_VERSION
from pipeline.images.transforms import read_resized
from pipeline.nets.backbone import backbone_name
from pipeline.nets.factory import load_pretrained
from pipeline.nets.timm_weights import normalisation_key
from pipeline.nets.weights import find_weights
from pipeline.runtime.batches import batched
from pipeline.runtime.console import progress
from pipeline.runtime.device import best_device, best_dtype, seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import digest

_memory = MemoryCache()
_loading = threading.Lock()  # or each thread that needs a net would load its own


class CachedNet:
    """Making one is cheap: the net is loaded only once an image's features are missing.

    Args:
        spec: the architecture and its weights.
        views: how images are resized and cropped.
        float32: keep to float32 where the hardware has a faster number format.
        folder: where to cache features; None for this process's memory.

    Attributes:
        weights_hash: identifies the weights, and a Caffe net's other files, by their content.
    """

    def __init__(self, spec: NetSpec, views: Views, float32: bool, folder: Path | None) -> None:
        self._spec, self._views, self._weights = spec, views, find_weights(spec)
        self._device = best_device()
        self._dtype: DType = "float32" if float32 else best_dtype(self._device)
        self._cache = _memory if folder is None else FolderCache(folder)
        self.weights_hash = _weights_hash(self._weights) + spec.files_hash
        code = BACKBONES.code_id(backbone_name(spec.arch))
        # A Caffe net has more to it than a name.
        net = spec.stated("weights") if spec.stated("arch", "weights") else spec.arch_name
        settings = (net, code, views.stated(), self._dtype, DECODING_VERSION)
        self._id = digest(self.weights_hash, *settings, *normalisation_key(spec, self._weights))

    def widths(self) -> dict[str, int]:
        """The width of each of the net's outputs."""
        found: Vectors = {}
        blank = np.zeros((self._views.resize, self._views.resize, 3), np.uint8)
        self._cache.fetch(
            [digest(self._id, "blank")],
            lambda missing: [self._run([blank])[0] for _ in missing],
            lambda _, vectors: found.update(vectors),
        )
        return {name: len(vector) for name, vector in found.items()}

    def features(self, images: Sequence[Any], widths: Mapping[str, int]) -> np.ndarray:
        """float32 [len(images), sum of `widths`]: the outputs that `widths` names, side by side."""
        rows = defaultdict(list)
        for row, image in enumerate(images):
            rows[self._key(image)].append(row)
        result = np.empty((len(images), sum(widths.values())), np.float32)

        def load(key: str) -> np.ndarray:
            image = images[rows[key][0]]
            resized = read_resized(image, self._views)
            if _is_path(image) and self._key(image) != key:
                raise UserError(f"{image} changed while it was being read: try again.")
            return resized

        def compute(keys: list[str]) -> Iterator[Vectors]:
            if keys:
                batches = batched(keys, batch_size_for(self._views, self._device))
                for batch in streamed(load, self._run, batches, self._device):
                    yield from batch

        def take(key: str, vectors: Vectors) -> None:
            result[rows[key]] = np.concatenate([vectors[name] for name in widths])
            bar.update()

        with progress(f"Extracting {self._spec.arch_name}", len(rows), "image", leave=False) as bar:
            self._cache.fetch(rows, compute, take)
        return result

    def _key(self, image: Any) -> str:
        """A file is known by its bytes, and any other image by the pixels that the net is given."""
        if hasattr(image, "read"):
            raise UserError("An open file can be read only once: give its path or its bytes.")
        if _is_path(image) and os.path.isfile(image) and os.access(image, os.R_OK):  # noqa: PTH113
            content = file_hash(Path(image))
        else:  # for any other path, the decoder raises the error that says what is wrong
            content = hashlib.sha256(read_resized(image, self._views).tobytes()).hexdigest()
        return hashlib.sha256(f"{self._id} {content}".encode()).hexdigest()[:32]

    def _engine(self) -> Engine:
        settings = (
            self._spec.model_dump_json(),
            self._weights,
            self._views,
            self._dtype,
            self._device,
        )
        with _loading:
            return _load(self._id, *settings)

    def _run(self, images: list[np.ndarray]) -> list[Vectors]:
        means = {name: views.mean(1).numpy() for name, views in self._engine()(images).items()}
        return [{name: means[name][row] for name in means} for row in range(len(images))]


def clear_caches() -> None:
    """Free the features and the nets that are held in memory."""
    _memory.clear()
    _load.cache_clear()


@lru_cache(maxsize=4)  # a union of a few nets must not reload each for every call
def _load(
    _id: str, spec: str, weights: Path | None, views: Views, dtype: DType, device: torch.device
) -> Engine:
    """`_id` is there for the cache: it changes with the files' content. `spec` is JSON."""
    with seeded(0):
        net = load_pretrained(NetSpec.model_validate_json(spec), weights, views.crop, classes=())
    try_views(net.eval(), views)
    return Engine(net, views, dtype, device)


def _weights_hash(weights: Path | None) -> str:
    if weights is None:
        return "scratch"
    files = sorted(weights.rglob("*.caffemodel")) if weights.is_dir() else [weights]
    return digest([file_hash(file) for file in files if file.is_file()])


def _is_path(image: Any) -> bool:
    return isinstance(image, str | os.PathLike)
