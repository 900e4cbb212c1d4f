"""A hub dataset's Parquet files and its card, read as the `datasets` library reads them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from pipeline.datasets.readers.listing import PART_NAMES
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples

BATCH = 32  # rows in memory at a time
Card = dict[str, Any]  # the metadata of a dataset's README
Names = Mapping[str, Mapping[int, str]]  # by column, the name of each class number
Row = tuple[str, bytes, str | None]  # an image's stored path, bytes and class; each may be empty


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
            for batch in parquet.iter_batches(BATCH, columns=[image, label]):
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
