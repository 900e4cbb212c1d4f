"""Getting a benchmark's split, from a local copy, its archives or its copy on the hub."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.datasets.assembly import benchmark_split
from pipeline.datasets.benchmarks import layouts
from pipeline.datasets.benchmarks.catalogue import Benchmark, Remote
from pipeline.datasets.benchmarks.rebuild import RebuiltTree
from pipeline.datasets.split import Samples, Split
from pipeline.datasets.splitting import draw_per_class
from pipeline.downloads.archives import is_archive, unpack
from pipeline.downloads.files import probe
from pipeline.downloads.preflight import Download, Size
from pipeline.downloads.retries import DownloadError
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError


class BenchmarkSource:
    """Split `number` of the benchmark `spec`, from the local copy `root` or else downloaded."""

    def __init__(self, spec: Benchmark, root: Path | None, number: int) -> None:
        if root and not (root.is_dir() or is_archive(root)):
            problem = "is not a folder, tar or zip file" if root.exists() else "does not exist"
            raise UserError(f"--root {root} {problem}. Correct it, or leave it out to download.")
        self.spec, self.root, self.number = spec, root, number
        self._option = "ROOT=DIR (--root)" + (" that holds the lists too" if root else "")
        is_rebuilt = spec.hub_copy and not root and not all(map(Remote.is_cached, spec.archives))
        self._tree = RebuiltTree(spec) if is_rebuilt else None

    def downloads(self) -> list[Download]:
        """What `fetch` would download. It makes no request."""
        spec, root, tree = self.spec, self.root, self._tree
        if root and is_archive(root):  # which lists it holds shows only once it is unpacked
            return []
        archives = [] if root or tree else [each for each in spec.archives if not each.is_cached()]
        wanted = [(each.name, partial(_probe, each), each.size) for each in archives]
        names = self._list_names(root)
        if tree and not tree.has_split(self.number):
            name = f"the images of {spec.name} from hf:{spec.hub_copy}"
            wanted, names = [(name, partial(tree.probe), spec.hub_size)], list(spec.lists)
        sources = [spec.list_source(name) for name in names if not spec.local_list(root, name)]
        if lists := list({each.name: each for each in sources if not each.is_cached()}.values()):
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
            listing = layouts.list_scene15(spec, folders[0], number)
        elif layouts.CATEGORIES in spec.lists:
            listing = layouts.list_places(spec, folders)
        else:
            listing = layouts.list_by_partition(spec, folders[0], number)
        if self._tree:
            note = f"The images come from hf:{spec.hub_copy}, matched by class and file name."
            listing = replace(listing, notes=[note])
        split = benchmark_split(listing, spec.name, number, known)
        if spec.classes:  # it has no lists, so its splits are drawn
            train, test = draw_per_class(split.train, spec.train_size // len(spec.classes), number)
            split = replace(split, train=train, test=test)
        return split

    def _list_names(self, local: Path | None) -> list[str]:
        has_class_folders = local and layouts.class_folder_layout(self.spec, local)
        names = [] if has_class_folders else self.spec.lists_of(self.number)
        return [layouts.CATEGORIES, *names] if layouts.CATEGORIES in self.spec.lists else names


def _probe(remote: Remote) -> Size:
    return probe(remote.urls, remote.name, remote.checksum, remote.size)


def _probe_lists(lists: list[Remote]) -> Size:
    """Ask each host for only one of the `lists`, and go by their known sizes."""
    for remote in {urlsplit(each.urls[0]).netloc: each for each in lists}.values():
        _probe(remote)
    return Size(size := sum(each.size for each in lists), size)
