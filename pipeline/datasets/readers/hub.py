"""Parquet image sets on the Hugging Face hub, written out as image files in the cache."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.datasets.readers.listing import UNDIVIDED, Entry, Listing, class_name, is_unlabelled
from pipeline.datasets.readers.parquet import Names, Row, read_card, read_images
from pipeline.downloads.hub_client import ask_hub, hub_file
from pipeline.downloads.preflight import Download, Size
from pipeline.images.walk import is_image_name
from pipeline.runtime import locations
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once

INDEX = "index"  # written last, so it marks a complete copy
ROWS = "rows.json"
TIMEOUT = 20


@dataclass(frozen=True)
class Shard:
    """One Parquet file of a dataset on the hub."""

    repository: str
    revision: str  # the commit that it was listed at
    part: str  # "train", "val" or "test"
    file: Any  # the hub's RepoFile, with its path, size and hashes
    names: Names  # the class names in the dataset's card

    def rows(self, scratch: Path) -> Iterator[Row]:
        """Its rows. The file is downloaded into the folder `scratch`, and removed at the end."""
        at = {"repo_type": "dataset", "revision": self.revision, "local_dir": scratch / "download"}
        checksum = f"sha256:{self.file.lfs.sha256}" if self.file.lfs else None
        file = hub_file(self.repository, self.file.path, checksum, **at)
        yield from read_images(file, f"hf:{self.repository}", self.names)
        shutil.rmtree(scratch / "download")


def list_shards(repository: str) -> list[Shard]:
    """The Parquet files that hold the images of `repository`, at its newest revision."""

    def question(hub: Any) -> tuple[Any, dict[str, Any]]:
        info = hub.dataset_info(repository, timeout=TIMEOUT)
        tree = hub.list_repo_tree(
            repository, recursive=True, repo_type="dataset", revision=info.sha
        )
        return info, {entry.path: entry for entry in tree if hasattr(entry, "blob_id")}

    info, files = ask_hub(repository, question)
    card = info.card_data.to_dict() if info.card_data else {}
    paths = sorted(path for path in files if path.endswith(".parquet"))
    chosen, names = read_card(repository, paths, card)
    return [Shard(repository, info.sha, part, files[path], names) for part, path in chosen]


def size_of(shards: Sequence[Shard]) -> Size:
    """The download and disk space for `shards`. One Parquet file is on the disk at a time."""
    sizes = [shard.file.size for shard in shards]
    return Size(sum(sizes), sum(sizes) + max(sizes, default=0))


def _folder(repository: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(f"hf:{repository} is not a dataset on the hub. Write hf:OWNER/NAME.")
    return locations.cache() / "hub" / repository.replace("/", "--")


def hub_downloads(repository: str) -> list[Download]:
    """What `fetch_hub` would download for `repository`, found without the network."""
    root = _folder(repository)

    def probe() -> Size:
        shards = _by_folder(list_shards(repository))
        return size_of([shard for name, shard in shards.items() if not (root / name).is_dir()])

    if (root / INDEX).is_dir():
        return []
    name, option = f"the Parquet files of hf:{repository}", "DATASET=FOLDER (--dataset)"
    return [Download(name, probe, locations.cache(), option=option)]


def fetch_hub(repository: str) -> Path:
    """The folder of `repository`. The first call fixes the revision; later ones work offline."""
    return build_once(_folder(repository) / INDEX, partial(_download, repository)).parent


def list_hub(repository: str) -> Listing:
    """The images of `repository`, downloaded if need be."""
    root = fetch_hub(repository)
    parts: dict[str, list[Entry]] = {}
    left_out = {}
    for part, shard in json.loads((root / INDEX / ROWS).read_bytes()):
        for name, label in json.loads((root / shard / ROWS).read_bytes()):
            if label is None or is_unlabelled(label):
                left_out[f"{shard}/{name}"] = "no label"
            else:
                parts.setdefault(part, []).append((f"{shard}/{name}", class_name(label)))
    if set(parts) == {"train"}:  # the hub's name for a set that nobody has divided
        parts = {UNDIVIDED: parts["train"]}
    return Listing(root, parts, f"as given by hf:{repository}", left_out=left_out)


def _by_folder(shards: Sequence[Shard]) -> dict[str, Shard]:
    return {f"{each.part}-{n:05}-{each.revision[:12]}": each for n, each in enumerate(shards)}


def _download(repository: str, index: Path) -> None:
    """Fetch one shard after another, so that an interrupted download keeps the finished ones."""
    shards = _by_folder(list_shards(repository))
    with progress(f"Fetching hf:{repository}", len(shards), "file") as bar:
        for name, shard in shards.items():
            build_once(index.with_name(name), partial(_write_images, shard))
            bar.update()
    (index / ROWS).write_text(json.dumps([(shard.part, name) for name, shard in shards.items()]))


def _write_images(shard: Shard, folder: Path) -> None:
    rows: list[tuple[str, str | None]] = []
    for path, data, label in shard.rows(folder):
        suffix = PurePosixPath(path).suffix.lower() if is_image_name(path) else ".jpg"
        rows.append((name := f"{len(rows):06}{suffix}", label))
        if data and label is not None:
            (folder / name).write_bytes(data)
    (folder / ROWS).write_text(json.dumps(rows))
