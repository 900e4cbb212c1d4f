"""The images of a review and their vectors, which arrive while the review goes on."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.datasets.duplicates import MAX_SEARCHED, with_groups
from pipeline.datasets.split import HASH_DTYPE, NO_SAMPLES, Samples, Split
from pipeline.encoding.extraction import Encoder, fill
from pipeline.images.decode import UnreadableImage, failure_reason, open_image
from pipeline.images.identity import image_hashes
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import digest
from pipeline.store.shared import SharedStore
from pipeline.tagging.search import NET
from pipeline.tagging.zero_shot import DualEncoder

CHUNK_ROWS = 2048
# Files are looked up in the store in parts that double in size, as each part reads every shard.
FIRST_PART, LARGEST_PART = 256, 16_384
EARLY_IMAGES = 48  # computed after each part, so that a new library is usable at once


class Library:
    """Images, numbered in a random order that depends on their keys alone.

    Features are computed in that order, so those that are ready are a random sample. Arrays are
    [images] unless stated.

    Args:
        files: the images to tag, by key.
        examples: further images, which are only learnt from.
        siglip: the model that gives images and class names their vectors, if not the default.

    Attributes:
        in_job: bool, true for the images to tag.
        job_id: changes with the net, and the number of images to tag.
        ready: bool, true once an image has its vector.
        vectors: float16 [images, dim] at unit length.
        hashes: each file's content hash, once it is known.
        bursts: int, the first image among each one's near-duplicates.
        errors: why an image cannot be read, by number.
        stage: "checking", "computing", "grouping" or "done".
        n_checked: how many files have been looked up in the store.
        seconds_left: an estimate for the computing, or None.
    """

    def __init__(
        self,
        files: Mapping[str, str],
        examples: Mapping[str, str],
        siglip: DualEncoder | None = None,
    ) -> None:
        self.siglip = siglip or DualEncoder()
        everything = {**examples, **files}
        if len(everything) > MAX_SEARCHED:
            raise UserError(
                f"These are {len(everything):,} images, and a review takes {MAX_SEARCHED:,} at "
                "most: review a part, and tag the rest with the exported model."
            )
        self.keys = sorted(everything, key=lambda key: hashlib.sha256(os.fsencode(key)).digest())
        self.files = [everything[key] for key in self.keys]
        self.number_of = {key: n for n, key in enumerate(self.keys)}
        self.job_order = [self.number_of[key] for key in files]
        self.in_job = np.array([key in files for key in self.keys])
        self.job_id = digest(len(files), self.siglip.spec.arch, self.siglip.float32)
        self.ready = np.zeros(len(self), bool)
        self.vectors = torch.empty(len(self), 0, dtype=torch.float16)
        self.hashes, self.bursts = np.zeros(len(self), HASH_DTYPE), np.arange(len(self))
        self.errors: dict[int, str] = {}
        self.stage, self.n_checked = "checking", 0
        self.seconds_left: float | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def unreadable(self) -> np.ndarray:
        """bool [images], true for those in `errors`."""
        mask = np.zeros(len(self), bool)
        mask[list(self.errors)] = True
        return mask

    def numbers(self, keys: Iterable[str]) -> np.ndarray:
        """The numbers of those `keys` that are in the library."""
        return np.array([self.number_of[key] for key in keys if key in self.number_of], int)

    def mask(self, keys: Iterable[str]) -> np.ndarray:
        """bool [images], true for the `keys`."""
        return np.bincount(self.numbers(keys), minlength=len(self)) > 0

    def checked(self, number: int) -> int:
        """`number`, if it is that of an image."""
        if not 0 <= number < len(self):
            raise UserError(f"There is no image {number}.")
        return number

    def find(self, number: int, image: str) -> str:
        """The key of the image `number`, or else of one with the hash `image`, or ""."""
        if not image or image.encode() in self.hashes[number : number + 1]:
            return self.keys[self.checked(number)]
        found = np.flatnonzero(self.hashes == image.encode())
        if not len(found) and self.stage == "checking":
            raise UserError("The files are still being checked.")
        return self.keys[found[0]] if len(found) else ""

    def recover(self, among: np.ndarray | None = None) -> bool:
        """Try the unreadable images (`among` a mask) again. Returns whether any can be read now."""
        before = list(self.errors)
        for n in (n for n in before if among is None or among[n]):
            with suppress(UnreadableImage):
                open_image(self.files[n], at_least=1)
                self.errors.pop(n, None)
        return len(self.errors) < len(before)

    def add(self, numbers: np.ndarray, features: np.ndarray) -> None:
        """Give the images `numbers` their `features`, float32 [len(numbers), dim]."""
        if not self.vectors.shape[1]:
            self.vectors = torch.zeros(len(self), features.shape[1], dtype=torch.float16)
        self.vectors[numbers] = F.normalize(torch.from_numpy(features), dim=1).half()
        self.ready[numbers] = True

    def chunks(self, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield the images `numbers` in parts, each with its float32 vectors [part, dim]."""
        for start in range(0, len(numbers), CHUNK_ROWS):
            part = numbers[start : start + CHUNK_ROWS]
            yield part, self.take(part)

    def take(self, numbers: np.ndarray) -> Tensor:
        """The float32 vectors [len(numbers), dim] of the images `numbers`."""
        return self.vectors.index_select(0, torch.from_numpy(numbers)).float()

    def load(self, first: Iterable[str], notify: Callable[[], None]) -> None:
        """Read the stored vectors, and compute and store the others.

        The images of the keys `first` come first. `notify` is called when more are ready.
        """
        encoder = self.siglip.image_encoder()
        store = SharedStore(encoder.key)
        order = np.argsort(~self.mask(first), kind="stable")
        order, done, size = order[~(self.ready | self.unreadable)[order]], 0, FIRST_PART
        self.n_checked = len(self) - len(order)
        while done < len(order):
            self._check(order[done : done + size])
            done += size
            missing = self._take_stored(store, order[:done])
            self.stage = "checking" if self.n_checked < len(self) else "computing"
            notify()
            self._compute(encoder, store, missing[:EARLY_IMAGES], notify)
            size = min(2 * size, LARGEST_PART)
        self._compute(encoder, store, self._take_stored(store, order), notify)
        notify()

    def _check(self, numbers: np.ndarray) -> None:
        for start in range(0, len(numbers), CHUNK_ROWS):
            part = numbers[start : start + CHUNK_ROWS].tolist()
            for n, found in zip(part, image_hashes([self.files[n] for n in part]), strict=True):
                if isinstance(found, str):
                    self.hashes[n] = found
                else:
                    self.errors[n] = failure_reason(found)
            self.n_checked += len(part)

    def _take_stored(self, store: SharedStore, numbers: np.ndarray) -> np.ndarray:
        """Add the vectors that `store` has of the images `numbers`, and return the others."""
        numbers = numbers[~(self.ready | self.unreadable)[numbers]]
        places = store.locate(self.hashes[numbers])
        by_shard = np.argsort(places)[(places < 0).sum() :]
        for start in range(0, len(by_shard), CHUNK_ROWS):
            part = by_shard[start : start + CHUNK_ROWS]
            self.add(numbers[part], store.read("feature", places[part]).mean(1))
        return numbers[places < 0]

    def _compute(
        self, encoder: Encoder, store: SharedStore, missing: np.ndarray, notify: Callable[[], None]
    ) -> None:
        files, began, done = [self.files[n] for n in missing], time.monotonic(), 0
        for chunk in fill({NET: encoder}, {NET: store}, files, self.hashes[missing]):
            for key, reason in chunk.failures.items():
                self.errors |= dict.fromkeys(missing[self.hashes[missing] == key].tolist(), reason)
            missing = self._take_stored(store, missing)
            done += len(chunk.hashes) + len(chunk.failures)
            left = (~self.ready).sum() - len(self.errors)
            self.seconds_left = float((time.monotonic() - began) / done * max(left, 0))
            notify()

    def find_bursts(self) -> None:
        """Group the near-duplicates among the images that are ready, into `bursts`."""
        self.stage, ready = "grouping", np.flatnonzero(self.ready)
        if len(ready):
            rows = Samples([self.files[n] for n in ready], np.zeros_like(ready), self.hashes[ready])
            split = with_groups(Split("", 1, Path(), (), rows, NO_SAMPLES, NO_SAMPLES, ""))
            groups = split.train.groups
            _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
            bursts = np.arange(len(self))
            bursts[ready] = ready[firsts[places]]
            self.bursts = bursts
        self.stage = "done"
