"""Parquet image sets on the Hugging Face hub, written out as image files in the cache.

Their files and cards are read as the `datasets` library reads them.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from pipeline.datasets.readers.listing import (
    PART_NAMES,
    UNDIVIDED,
    Entry,
    Listing,
    class_name,
    is_unlabelled,
)
from pipeline.downloads.base import Download, Size
from pipeline.downloads.hub_client import ask_hub, hub_file
from pipeline.images.walk import is_image_name
from pipeline.runtime import locations
from pipeline.runtime.console import log, progress
from pipeline.runtime.errors import UserError, examples
from pipeline.store.cache import build_once

INDEX = "index"  # written last, so it marks a complete copy
ROWS = "rows.json"
TIMEOUT = 20
BATCH_ROWS = 32  # in memory at a time
Card = dict[str, Any]  # the metadata of a dataset's README
Names = Mapping[str, Mapping[int, str]]  # by column, the name of each class number
Row = tuple[str, bytes, str | None]  # an image's stored path, bytes and class; each may be empty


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
    """What `list_hub` would download for `repository`, found without the network."""
    root = _folder(repository)

    def probe() -> Size:
        shards = _by_folder(list_shards(repository))
        return size_of([shard for name, shard in shards.items() if not (root / name).is_dir()])

    if (root / INDEX).is_dir():
        return []
    name, option = f"the Parquet files of hf:{repository}", "DATASET=FOLDER (--dataset)"
    return [Download(name, probe, locations.cache(), option=option)]


def list_hub(repository: str) -> Listing:
    """The images of `repository`. The first call downloads them, and so fixes the revision."""
    root = build_once(_folder(repository) / INDEX, partial(_download, repository)).parent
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
    for name in progress(f"Fetching hf:{repository}", len(shards), "file", iterable=shards):
        build_once(index.with_name(name), partial(_write_images, shards[name]))
    (index / ROWS).write_text(json.dumps([(shard.part, name) for name, shard in shards.items()]))


def _write_images(shard: Shard, folder: Path) -> None:
    rows: list[tuple[str, str | None]] = []
    for path, data, label in shard.rows(folder):
        suffix = PurePosixPath(path).suffix.lower() if is_image_name(path) else ".jpg"
        rows.append((name := f"{len(rows):06}{suffix}", label))
        if data and label is not None:
            (folder / name).write_bytes(data)
    (folder / ROWS).write_text(json.dumps(rows))


def read_card(
    repository: str, paths: Sequence[str], card: Card
) -> tuple[list[tuple[str, str]], Names]:
    """Choose among the Parquet `paths` of `repository` by its `card`, or by the words in them.

    Returns:
        The part and path of each chosen file, and the class names for files that lack them.
    """
    configs = _as_list(card.get("configs"))
    defaults = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
    if len(configs) > 1 and not defaults:
        raise UserError(
            f"hf:{repository} has several subsets and no default: "
            f"{examples([c['config_name'] for c in configs])}. "
            "Download the images of one and pass their folder as --dataset."
        )
    subset: Card = next(iter(defaults or configs), {})
    base = "".join(f"{name}/" for name in PurePosixPath(subset.get("data_dir") or "").parts)
    inside = [path.removeprefix(base) for path in paths if path.startswith(base)]
    if groups := _as_list(subset.get("data_files")):
        chosen = list(_matching(repository, groups, inside))
    else:
        chosen = [(part, path) for path in inside if (part := _part_in_path(path))]
        chosen = chosen or [("train", path) for path in inside]
    if not any(part == "train" for part, _ in chosen):
        raise UserError(
            f"hf:{repository} has no Parquet files for training. "
            "Download its images and pass their folder as --dataset."
        )
    names = _names_in_card(card, subset.get("config_name", "default"))
    return [(part, base + path) for part, path in chosen], names


def _matching(repository: str, groups: list, paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    for group in (g if isinstance(g, dict) else {"split": "train", "path": g} for g in groups):
        if (part := PART_NAMES.get(group["split"])) is None:
            log(f"Of hf:{repository}, {group['split']} is no train, val or test split: left out.")
            continue
        for pattern in _as_list(group["path"]):
            try:  # unlike in fnmatch, * stops at a slash and **/ may stand for no folder
                regex = glob_translate(pattern.removeprefix("./"))
            except ValueError:
                raise UserError(
                    f"The card of hf:{repository} has the bad pattern {pattern!r}. Tell its owner."
                ) from None
            yield from ((part, path) for path in paths if re.match(regex, path))


def _part_in_path(path: str) -> str | None:
    words = reversed(re.split(r"[^a-z]+", path.lower()))
    return next((PART_NAMES[word] for word in words if word in PART_NAMES), None)


def _names_in_card(card: Card, subset: str) -> Names:
    infos = {info.get("config_name", subset): info for info in _as_list(card.get("dataset_info"))}
    names = {}
    for feature in _as_list(infos.get(subset, {}).get("features")):
        if isinstance(dtype := feature.get("dtype"), dict) and "class_label" in dtype:
            given = dtype["class_label"].get("names", [])
            pairs = given.items() if isinstance(given, dict) else enumerate(given)
            names[feature["name"]] = {int(number): str(name) for number, name in pairs}
    return names


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def read_images(file: Path, source: str, known_names: Names) -> Iterator[Row]:
    """The rows of the Parquet `file` of the dataset `source`. Its own names beat `known_names`."""
    from pyarrow import ArrowException  # slow to import, and not needed once cached
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file) as parquet:
            names = {**known_names, **_names_in_schema(parquet.schema_arrow)}
            image, label = _choose_columns(parquet.schema_arrow, names, source)
            for batch in parquet.iter_batches(BATCH_ROWS, columns=[image, label]):
                for row in batch.to_pylist():
                    cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
                    name = _class_of(row[label], names.get(label, {}), source)
                    yield cell.get("path") or "", cell.get("bytes") or b"", name
    except ArrowException as error:
        raise UserError(
            f"{file.name} of {source} is not a sound Parquet file. Try again, or tell its owner."
        ) from error


def _names_in_schema(schema: Any) -> Names:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _choose_columns(schema: Any, names: Names, source: str) -> tuple[str, str]:
    types = {column.name: str(column.type) for column in schema}
    images = [c for c in types if re.match(r"(large_)?binary$|struct<(.*, )?bytes:", types[c])]
    images = ["image"] if "image" in images else images
    plain = [column.name for column in schema if not column.type.num_fields]
    labels = [c for c in ("label", "labels") if c in plain][:1] or [c for c in plain if c in names]
    if len(images) != 1 or len(labels) != 1:
        raise UserError(
            f"{source} needs one image column and one label column, and has: "
            f"{', '.join(schema.names)}. Save its images with a CSV of path,label and use that."
        )
    return images[0], labels[0]


def _class_of(label: object, names: Mapping[int, str], source: str) -> str | None:
    if label in (None, "", -1):  # -1 is how the hub hides the labels of a test set
        return None
    if not names or not isinstance(label, int):
        return str(label)
    if label not in names:
        raise UserError(f"{source} uses class {label} and has no name for it. Tell its owner.")
    return names[label]
