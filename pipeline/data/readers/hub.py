"""Parquet image sets on the Hugging Face hub, written out as image files in the cache."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

from pipeline.data.downloads.hub_client import contacting
from pipeline.data.readers.hub_card import choose_files, class_names
from pipeline.data.readers.labels import class_name, is_unlabelled
from pipeline.data.readers.listing import UNDIVIDED, Entry, Listing
from pipeline.data.readers.parquet import write_images
from pipeline.runtime import locations
from pipeline.runtime.console import progress
from pipeline.runtime.errors import UserError
from pipeline.store.cache import build_once

INDEX = "index"  # written last, so it marks a complete copy
ROWS = "rows.json"
TIMEOUT = 30


def folder(repository: str) -> Path:
    """Where the cache keeps `repository`, which is OWNER/NAME."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(f"hf:{repository} is not a dataset on the hub. Write hf:OWNER/NAME.")
    return locations.cache() / "hub" / repository.replace("/", "--")


def is_cached(repository: str) -> bool:
    """Whether the cache has a complete copy of `repository`."""
    return (folder(repository) / INDEX).is_dir()


def list_hub(repository: str) -> Listing:
    """The images of `repository`. The first call fixes the revision; later ones work offline."""
    root = folder(repository)
    index = build_once(root / INDEX, partial(_download, repository))
    parts: dict[str, list[Entry]] = {}
    left_out = {}
    for part, shard in json.loads((index / ROWS).read_bytes()):
        for name, label in json.loads((root / shard / ROWS).read_bytes()):
            if label is None or is_unlabelled(label):
                left_out[f"{shard}/{name}"] = "no label"
            else:
                parts.setdefault(part, []).append((f"{shard}/{name}", class_name(label)))
    if set(parts) == {"train"}:  # the hub's name for a set that nobody has divided
        parts = {UNDIVIDED: parts["train"]}
    return Listing(root, parts, f"as given by hf:{repository}", left_out=left_out)


def _download(repository: str, index: Path) -> None:
    """Shard by shard, so that an interrupted download keeps the finished ones."""
    with contacting(repository) as hub:
        info = hub.dataset_info(repository, timeout=TIMEOUT)
        at = {"repo_id": repository, "repo_type": "dataset", "revision": info.sha}
        paths = sorted(entry.path for entry in hub.list_repo_tree(recursive=True, **at))
    card = info.card_data.to_dict() if info.card_data else {}
    chosen = choose_files(repository, [path for path in paths if path.endswith(".parquet")], card)

    def write_shard(path: str, shard: Path) -> None:
        with contacting(repository) as hub:
            file = Path(hub.hf_hub_download(filename=path, local_dir=shard / "download", **at))
        rows = write_images(file, shard, f"hf:{repository}", class_names(repository, card))
        shutil.rmtree(shard / "download")
        (shard / ROWS).write_text(json.dumps(rows))

    shards: list[tuple[str, str]] = []
    with progress(f"Fetching hf:{repository}", len(chosen), "file") as bar:
        for part, path in chosen:
            shard = f"{part}-{len(shards):05}-{str(info.sha)[:12]}"
            build_once(index.with_name(shard), partial(write_shard, path))
            shards.append((part, shard))
            bar.update()
    (index / ROWS).write_text(json.dumps(shards))
