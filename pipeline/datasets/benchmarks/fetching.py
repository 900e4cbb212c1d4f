"""Getting a benchmark's split, from a local copy, its archives or its Parquet copy on the hub."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from pipeline.datasets.assembly import benchmark_split
from pipeline.datasets.benchmarks import catalogue
from pipeline.datasets.benchmarks.catalogue import Benchmark, read_list
from pipeline.datasets.readers.hub import Shard, list_shards, size_of
from pipeline.datasets.readers.listing import Entry, without_initial
from pipeline.datasets.split import Samples, Split
from pipeline.datasets.splitting import draw_per_class
from pipeline.downloads.archives import is_archive, unpack
from pipeline.downloads.base import Download, DownloadError, Size
from pipeline.downloads.files import Remote
from pipeline.runtime import locations
from pipeline.runtime.console import log, progress
from pipeline.runtime.errors import UserError, examples
from pipeline.store.cache import build_once

WRITTEN = "written.json"  # the paths that a finished shard gave


class BenchmarkSource:
    """Split `number` of the benchmark `spec`, from the local copy `root` or else downloaded."""

    def __init__(self, spec: Benchmark, root: Path | None, number: int) -> None:
        if root and not (root.is_dir() or is_archive(root)):
            problem = "is not a folder, tar or zip file" if root.exists() else "does not exist"
            raise UserError(f"--root {root} {problem}. Correct it, or leave it out to download.")
        self.spec, self.root, self.number = spec, root, number
        self._option = "ROOT=DIR (--root)" + (" that holds the lists too" if root else "")
        is_rebuilt = spec.hub_copy and not root and _uncached(spec.archives)
        self._tree = RebuiltTree(spec) if is_rebuilt else None

    def downloads(self) -> list[Download]:
        """What `fetch` would download. It makes no request."""
        spec, root, tree = self.spec, self.root, self._tree
        if root and is_archive(root):  # which lists it holds shows only once it is unpacked
            return []
        archives = [] if root or tree else _uncached(spec.archives)
        wanted = [(each.name, each.probe, each.size) for each in archives]
        names = self._list_names(root)
        if tree and not tree.has_split(self.number):
            name = f"the images of {spec.name} from hf:{spec.hub_copy}"
            wanted, names = [(name, tree.probe, spec.hub_size)], list(spec.lists)
        sources = [spec.list_source(name) for name in names if not spec.local_list(root, name)]
        if lists := _uncached(sources):
            size = sum(each.size for each in lists)
            wanted.append((f"the lists of {spec.name}", partial(_probe_lists, lists), size))
        return [Download(n, ask, locations.cache(), size, self._option) for n, ask, size in wanted]

    def fetch(self) -> list[Path]:
        """Download what is missing, the lists first, and return the folders of the images."""
        local = unpack(self.root) if self.root and is_archive(self.root) else self.root
        try:
            for name in self._list_names(local):
                self.spec.find_list(local, name)
            if self._tree:
                return [self._tree.fetch(self.number)]
            return [local] if local else [unpack(each.fetch()) for each in self.spec.archives]
        except DownloadError as error:
            raise error.with_advice(f"Or pass a local copy with {self._option}.") from error

    def load(self, known: Samples | None) -> Split:
        """The split, with no groups yet. The images of the rows `known` are not decoded again."""
        spec, number, folders = self.spec, self.number, self.fetch()
        if spec.classes:
            listing = catalogue.list_scene15(spec, folders[0], number)
        elif catalogue.CATEGORIES in spec.lists:
            listing = catalogue.list_places(spec, folders)
        else:
            listing = catalogue.list_by_partition(spec, folders[0], number)
        if self._tree:
            note = f"The images come from hf:{spec.hub_copy}, matched by class and file name."
            listing = replace(listing, notes=[note])
        split = benchmark_split(listing, spec.name, number, known)
        if spec.classes:  # it has no lists, so its splits are drawn
            train, test = draw_per_class(split.train, spec.train_size // len(spec.classes), number)
            split = replace(split, train=train, test=test)
        return split

    def _list_names(self, local: Path | None) -> list[str]:
        has_class_folders = local and catalogue.class_folder_layout(self.spec, local)
        names = [] if has_class_folders else self.spec.lists_of(self.number)
        return [catalogue.CATEGORIES, *names] if catalogue.CATEGORIES in self.spec.lists else names


def _uncached(remotes: Iterable[Remote]) -> list[Remote]:
    return list({each.name: each for each in remotes if not each.path.is_file()}.values())


def _probe_lists(lists: list[Remote]) -> Size:
    """Ask each host for only one of the `lists`, and go by their known sizes."""
    for remote in {urlsplit(each.urls[0]).netloc: each for each in lists}.values():
        remote.probe()
    return Size(size := sum(each.size for each in lists), size)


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
        has_lists = not _uncached(self._spec.lists[name] for name in names)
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
        for shard in progress(f"Fetching {self._source}", len(shards), "file", iterable=shards):
            record = self._finished / shard.file.blob_id
            if record.is_dir() and not self._is_finished(shard):  # images were deleted since
                shutil.rmtree(record)
            build_once(record, partial(self._write, shard, listed))
        self._verify(list(listed.values()), number)
        return self._images

    def _entries(self, lists: Iterable[str]) -> set[Entry]:
        return {entry for name in lists for entry in read_list(self._spec.lists[name].fetch())}

    def _missing(self, paths: Iterable[str]) -> list[str]:
        """Those `paths` that the cache lacks. A stat for each would be slow on a network disk."""
        names_in = cache(lambda folder: {file.name for file in (self._images / folder).glob("*")})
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
