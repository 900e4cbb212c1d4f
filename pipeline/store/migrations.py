"""Bringing the records of earlier formats up to date, in memory."""

import csv
import hashlib
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from pipeline.config.schema import FusionTraining
from pipeline.store.artefacts import DamagedFile, Info, check_header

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
    """Version 2 records what its heads' classes say, so that a run can be listed without them."""
    if "heads" in record:
        return record
    recipe, heads = record["recipe"], {}
    for name, spec in recipe["heads"].items():
        defaults = _UNTRAINED_HEADS.get(spec["kind"], {})
        stated = {key: value for key, value in spec.items() if value != defaults.get(key)}
        shared = None if defaults else FusionTraining(**recipe["fusion"]).stated()
        step = "svm" if spec["kind"] == "svm" else "fuse"
        if spec["kind"] == "product" and len(spec["inputs"]) == 1:
            step = "extract-features"
        heads[name] = {"settings": stated, "shared_settings": shared, "step": step}
    return record | {"heads": heads}


def head_from_version_1(info: Info) -> Info:
    """Version 2 lists every value that fitting chose, where version 1 had only an SVM's cost."""
    return {"chosen": {"cost": info["cost"]} if "cost" in info else {}} | info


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
