"""What a hub dataset's card says about its files and classes, read as `datasets` reads it."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from pipeline.datasets.readers.listing import PART_NAMES
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples

Card = dict[str, Any]


def choose_files(repository: str, paths: Sequence[str], card: Card) -> list[tuple[str, str]]:
    """(part, path) of each file: by the card's patterns, else by the words in the paths.

    Args:
        repository: OWNER/NAME, for messages.
        paths: its Parquet files.
        card: the metadata of its README.
    """
    subset = _subset(repository, card)
    base = "".join(f"{name}/" for name in PurePosixPath(subset.get("data_dir") or "").parts)
    inside = [path.removeprefix(base) for path in paths if path.startswith(base)]
    if patterns := _patterns(subset):
        if others := sorted({split for split, _ in patterns} - PART_NAMES.keys()):
            log(f"Of hf:{repository}, {examples(others)} is no train, val or test split: left out.")
        chosen = [
            (PART_NAMES[split], path)
            for split, pattern in patterns
            for path in inside
            if split in PART_NAMES and _matches(repository, pattern, path)
        ]
    else:
        chosen = [(part, path) for path in inside if (part := _part_in_path(path))]
        chosen = chosen or [("train", path) for path in inside]
    if not any(part == "train" for part, _ in chosen):
        raise UserError(
            f"hf:{repository} has no Parquet files for training. "
            "Download its images and pass their folder as --dataset."
        )
    return [(part, base + path) for part, path in chosen]


def class_names(repository: str, card: Card) -> dict[str, dict[int, str]]:
    """The class names in the `card` of `repository`, by column, for files that lack them."""
    wanted = _subset(repository, card).get("config_name", "default")
    infos = {info.get("config_name", wanted): info for info in _as_list(card.get("dataset_info"))}
    names = {}
    for feature in _as_list(infos.get(wanted, {}).get("features")):
        if isinstance(dtype := feature.get("dtype"), dict) and "class_label" in dtype:
            given = dtype["class_label"].get("names", [])
            pairs = given.items() if isinstance(given, dict) else enumerate(given)
            names[feature["name"]] = {int(number): str(name) for number, name in pairs}
    return names


def _subset(repository: str, card: Card) -> Card:
    configs = _as_list(card.get("configs"))
    defaults = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
    if len(configs) > 1 and not defaults:
        raise UserError(
            f"hf:{repository} has several subsets and no default: "
            f"{examples([c['config_name'] for c in configs])}. "
            "Download the images of one and pass their folder as --dataset."
        )
    return next(iter(defaults or configs), {})


def _patterns(subset: Card) -> list[tuple[str, str]]:
    groups = [
        group if isinstance(group, dict) else {"split": "train", "path": group}
        for group in _as_list(subset.get("data_files"))
    ]
    return [(group["split"], pattern) for group in groups for pattern in _as_list(group["path"])]


def _matches(repository: str, pattern: str, path: str) -> bool:
    """Unlike in fnmatch, * stops at a slash and **/ may stand for no folder."""
    try:
        return bool(re.match(glob_translate(pattern.removeprefix("./")), path))
    except ValueError:
        raise UserError(
            f"The card of hf:{repository} has the invalid pattern {pattern!r}. Tell its owner."
        ) from None


def _part_in_path(path: str) -> str | None:
    words = reversed(re.split(r"[^a-z]+", path.lower()))
    return next((PART_NAMES[word] for word in words if word in PART_NAMES), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
