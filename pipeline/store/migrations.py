"""Converting what earlier releases stored to today's form, in memory, as it is loaded."""

import csv
import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config.schema import FusionTraining
from pipeline.store.artefacts import DamagedFile, Info, check_header

if TYPE_CHECKING:
    from torch import Tensor

# The heads of version 1 that `fuse` did not train, with their settings' defaults then.
_UNTRAINED_HEADS: dict[str, Info] = {
    "product": {"powers": []},
    "svm": {
        "solver": "gram",
        "cost": [1.0],
        "bias": 1,
        "view": "mean",
        "scaling": "unit",
        "balanced": False,
    },
}


def run_from_version_1(record: Info) -> Info:
    """The content of a `run.json` in today's form. Release 0.2 may have saved it again since."""
    record = record | {"heads": record.get("heads") or _head_records(record["recipe"])}
    # Release 0.1 took this mirror for SUN397 when the official host failed.
    if record["source"] == "sun397" and Path(record["images"]).name == "tanganke--sun397":
        record["source"] = "hf:tanganke/sun397"
    # Early runs of format 2 state this release too, but they apply colour profiles.
    is_first_release = record["versions"].get("scene-pipeline") == "0.1.0"
    if is_first_release and not record["recipe"]["views"].get("colour_profiles"):
        record["keeps_rows"] = True  # it listed folders by other rules
        if record["source"].lower().endswith((".csv", ".tsv")):
            record["stamp"] = ""  # it also covered the folders of a table's images
    return record


def _head_records(recipe: Info) -> Info:
    """What each head's class says about it, which version 1 did not record."""
    heads = {}
    for name, spec in recipe["heads"].items():
        defaults = _UNTRAINED_HEADS.get(spec["kind"], {})
        stated = {key: value for key, value in spec.items() if value != defaults.get(key)}
        shared = None if defaults else FusionTraining(**recipe["fusion"]).stated()
        step = "svm" if spec["kind"] == "svm" else "fuse"
        if spec["kind"] == "product" and len(spec["inputs"]) == 1:
            step = "extract-features"
        heads[name] = {"settings": stated, "shared_settings": shared, "step": step}
    return heads


def head_from_version_1(info: Info) -> Info:
    """A head's description in today's form. Of the chosen values, version 1 had only a cost."""
    chosen = {"cost": info["cost"]} if "cost" in info else {}
    return {"chosen": chosen, "small_classes": {}} | info


def classifier_from_version_1(state: Mapping[str, "Tensor"]) -> Mapping[str, "Tensor"]:
    """A classifier's tensors, with the sample of held-out images that version 1 did not store.

    The sample is all held-out images, as one class with one out-of-distribution score and an empty
    embedding. It then tells only what a confidence is worth.
    """
    import torch

    if len(state.get("sample_rows", ())):
        return state
    rows, width = len(state["held_out_correct"]), len(state.get("familiarity.centre", ()))
    return {
        **state,
        "sample_rows": torch.arange(rows, dtype=torch.int32),
        "sample_answer": torch.zeros(rows, dtype=torch.int32),
        "sample_resemblance": torch.zeros(rows),
        "sample_embedding": torch.zeros(rows, 0, dtype=torch.int8),
        "embedding_basis": torch.zeros(width, 0),
    }


def classifier_from_version_2(state: Mapping[str, "Tensor"]) -> Mapping[str, "Tensor"]:
    """A classifier's tensors, with no held-out tags and no lifts where release 0.2 had neither."""
    import torch

    added = {"tag_scores": torch.zeros(0), "tag_answers": torch.zeros(0)}
    if "rejector.shares" in state:
        added["rejector.lifts"] = torch.zeros(len(state["rejector.texts"]))
    return added | dict(state)


def path_from_version_1(cell: str) -> str:
    """The path in a `cell` of version 1's CSV, which escaped formulas and bytes not in UTF-8."""
    unguarded = re.sub(r"^'(?='*\s*[=+\-@])", "", cell)
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), unguarded)


def output_from_journal(journal: Path, out: Path) -> Info:
    """The record of the file `out`, which version 1 wrote line by line behind an SQLite `journal`.

    A killed job left the beginning of the journal's lines. Anything else has been edited, and the
    record then allows no content.
    """
    try:
        with closing(sqlite3.connect(journal)) as database:
            check_header(journal, dict(database.execute("SELECT key, value FROM about")), "journal")
            query = "SELECT file, line, withdrawn FROM lines ORDER BY number"
            stored = database.execute(query).fetchall()
    except sqlite3.DatabaseError:
        raise DamagedFile(journal, "journal") from None
    content, is_json = out.read_bytes(), out.suffix.lower() == ".jsonl"
    body = content if is_json else content.partition(b"\n")[2]
    standing = [(file, line) for file, line, withdrawn in stored if not withdrawn]
    written = (b"".join(row[1] for row in rows) for rows in (stored, standing))
    is_unedited = any(lines.startswith(body) for lines in written)
    rows = []
    for file, line in standing:
        cells = list(json.loads(line).values()) if is_json else next(csv.reader([line.decode()]))
        label, confidence = cells[1:3]
        rows.append((os.fsdecode(file), "", label or None, float(confidence) if label else None))
    return {"digests": [hashlib.sha256(content).hexdigest()] if is_unedited else [], "rows": rows}
