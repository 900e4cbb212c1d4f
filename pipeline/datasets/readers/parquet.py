"""The images and labels in one Parquet file, as the `datasets` library writes them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.runtime.errors import UserError

BATCH = 32  # rows in memory at a time
LABEL_COLUMNS = ("label", "labels")
Names = Mapping[str, Mapping[int, str]]  # by column, the name of each class number


class Row(NamedTuple):
    """An image's stored `path` and `data`, and its class (`label`). Each may be empty."""

    path: str
    data: bytes
    label: str | None


def read_images(file: Path, source: str, known_names: Names) -> Iterator[Row]:
    """The rows of a Parquet file, with each image's bytes unchanged.

    Args:
        file: the Parquet file.
        source: the dataset's name, for messages.
        known_names: class names to use where the file has none.
    """
    from pyarrow import ArrowException  # slow to import, and not needed once cached

    try:
        for image, label in _read_rows(file, source, known_names):
            yield Row(image.get("path") or "", image.get("bytes") or b"", label)
    except ArrowException as error:
        raise UserError(
            f"{file.name} of {source} is not a sound Parquet file. Try again, or tell its owner."
        ) from error


def _read_rows(
    file: Path, source: str, known_names: Names
) -> Iterator[tuple[dict[str, Any], str | None]]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file) as parquet:
        names = {**known_names, **_names_in_schema(parquet.schema_arrow)}
        image, label = _choose_columns(parquet.schema_arrow, names, source)
        for batch in parquet.iter_batches(BATCH, columns=[image, label]):
            for row in batch.to_pylist():
                cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
                yield cell, _class_of(row[label], names.get(label, {}), source)


def _names_in_schema(schema: Any) -> Names:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _choose_columns(schema: Any, names: Names, source: str) -> tuple[str, str]:
    from pyarrow import types

    images = [
        column.name
        for column in schema
        if types.is_binary(column.type)
        or types.is_large_binary(column.type)
        or (types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0)
    ]
    plain = [column.name for column in schema if not types.is_nested(column.type)]
    images = ["image"] if "image" in images else images
    labels = [name for name in LABEL_COLUMNS if name in plain][:1]
    labels = labels or [name for name in plain if name in names]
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
