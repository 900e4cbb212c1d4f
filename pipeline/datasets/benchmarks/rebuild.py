"""Rebuilding a benchmark's official folders from its Parquet copy on the hub."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path, PurePosixPath

from pipeline.datasets.benchmarks.catalogue import Benchmark, read_list
from pipeline.datasets.readers.hub import Shard, list_shards, size_of
from pipeline.datasets.readers.listing import Entry, without_initial
from pipeline.downloads.preflight import Size
from pipeline.downloads.retries import DownloadError
from pipeline.runtime import locations
from pipeline.runtime.console import log, progress
from pipeline.runtime.errors import examples
from pipeline.store.cache import build_once

WRITTEN = "written.json"  # the paths that a finished shard gave


class RebuiltTree:
    """The images that the official lists of `spec` name, taken from its copy on the hub.

    A row is kept only if its class and file name are those of a line in the lists, and is written
    to that line's path. The lists are pinned by their checksums, so the copy chooses no path.
    """

    def __init__(self, spec: Benchmark) -> None:
        self._spec, self._source = spec, f"hf:{spec.hub_copy}"
        home = locations.cache() / "rebuilt" / spec.name
        self._images, self._finished = home / "images", home / "shards"

    def has_split(self, number: int) -> bool:
        """Whether the cache has the lists and all images of split `number`."""
        names = self._spec.lists_of(number)
        has_lists = all(self._spec.lists[name].is_cached() for name in names)
        return has_lists and not self._missing(path for path, _ in self._entries(names))

    def probe(self) -> Size:
        """Ask the hub for the size of the shards that are still to come."""
        return size_of([s for s in list_shards(self._spec.hub_copy) if not self._is_finished(s)])

    def fetch(self, number: int) -> Path:
        """The folder of the images. If split `number` lacks any, those of all splits are fetched.

        It goes shard by shard, so an interrupted download keeps the finished ones.
        """
        if self.has_split(number):
            return self._images
        entries = self._entries(self._spec.lists)
        listed = {(name, path.rpartition("/")[2]): path for path, name in entries}
        shards = list_shards(self._spec.hub_copy)
        with progress(f"Fetching {self._source}", len(shards), "file") as bar:
            for shard in shards:
                record = self._finished / shard.file.blob_id
                if record.is_dir() and not self._is_finished(shard):  # images were deleted since
                    shutil.rmtree(record)
                build_once(record, partial(self._write, shard, listed))
                bar.update()
        self._verify(list(listed.values()), number)
        return self._images

    def _entries(self, lists: Iterable[str]) -> set[Entry]:
        return {entry for name in lists for entry in read_list(self._spec.lists[name].fetch())}

    def _missing(self, paths: Iterable[str]) -> list[str]:
        """Those `paths` that the cache lacks. A stat for each would be slow on a network disk."""

        @cache
        def names_in(folder: str) -> set[str]:
            place = self._images / folder
            return set(os.listdir(place)) if place.is_dir() else set()  # noqa: PTH208

        parts = ((path, *path.rpartition("/")) for path in paths)
        return sorted(path for path, folder, _, name in parts if name not in names_in(folder))

    def _is_finished(self, shard: Shard) -> bool:
        file = self._finished / shard.file.blob_id / WRITTEN
        return file.is_file() and not self._missing(json.loads(file.read_bytes()))

    def _write(self, shard: Shard, listed: Mapping[tuple[str, str], str], scratch: Path) -> None:
        written, unfinished = [], scratch / "image"
        for stored, data, label in shard.rows(scratch):
            if path := listed.get((without_initial(label or ""), PurePosixPath(stored).name)):
                unfinished.write_bytes(data)
                (self._images / path).parent.mkdir(parents=True, exist_ok=True)
                unfinished.replace(self._images / path)  # so a file in the tree is always whole
                written.append(path)
        if not written:  # no need to download all the others to learn the same
            raise DownloadError(
                f"No class and file name in {shard.file.path} of {self._source} is in the "
                f"official lists, so {self._spec.name} cannot be rebuilt from it",
                "Tell its owner.",
            )
        (scratch / WRITTEN).write_text(json.dumps(written))

    def _verify(self, paths: list[str], number: int) -> None:
        if not (missing := self._missing(paths)):
            log(f"All {len(paths):,} images of the official lists are in {self._images}.")
            return
        cause = (
            f"{self._source} lacks {len(missing):,} of the {len(paths):,} images in the official "
            f"lists of {self._spec.name}: {examples(missing)}"
        )
        if not self.has_split(number):
            raise DownloadError(cause, f"Put them under {self._images}.")
        log(f"{cause}. Split {number} needs none of them.")
