"""Files that say what they are: a kind, a format version and a JSON description."""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pipeline.runtime.errors import UserError
from pipeline.store.atomic import write_bytes

if TYPE_CHECKING:
    import h5py
    from torch import Tensor

Info = dict[str, Any]
FORMAT_VERSIONS = {
    "current": 1,
    "run": 2,
    "split": 1,
    "net": 1,
    "snapshot": 1,
    "features": 1,
    "head": 1,
    "model": 1,
    "onnx": 1,
    "journal": 1,
    "links": 1,
}


def digest(*parts: Any) -> str:
    """A short id of JSON-like settings."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def header(kind: str) -> dict[str, str]:
    return {"format": f"scene-pipeline/{kind}", "version": str(FORMAT_VERSIONS[kind])}


def check_header(path: Path, found: Mapping[str, Any], kind: str) -> None:
    if found.get("format") != header(kind)["format"]:
        raise UserError(f"{path} is not a scene-pipeline {kind} file.")
    if int(found["version"]) > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{path} has {kind} format {found['version']}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}: upgrade scene-pipeline."
        )


def _damaged(path: Path, kind: str) -> UserError:
    return UserError(f"{path} is damaged, or is not a {kind} file: remove it and make it again.")


def save_json(path: Path, kind: str, info: Info) -> None:
    write_bytes(path, json.dumps(header(kind) | info, indent=1).encode())


def read_json(path: Path, kind: str) -> Info:
    try:
        found = json.loads(path.read_bytes())
    except ValueError:
        raise _damaged(path, kind) from None
    check_header(path, found, kind)
    return {key: value for key, value in found.items() if key not in header(kind)}


def save_tensors(path: Path, kind: str, tensors: Mapping[str, "Tensor"], info: Info) -> None:
    from safetensors.torch import save

    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(packed, header(kind) | {"info": json.dumps(info)}))


def read_info(path: Path, kind: str) -> Info:
    """A safetensors artefact's description, without its tensors or torch."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        raise _damaged(path, kind) from None
    check_header(path, metadata, kind)
    return json.loads(metadata["info"])


def read_tensors(path: Path, kind: str) -> tuple[dict[str, "Tensor"], Info]:
    from safetensors.torch import load_file

    info = read_info(path, kind)
    return load_file(path), info


@contextmanager
def creating_hdf5(path: Path, kind: str, info: Info) -> Iterator["h5py.File"]:
    """Built in memory, because HDF5 crashes the interpreter when the disk fills under it."""
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs.update(header(kind) | {"info": json.dumps(info)})
        yield file
    write_bytes(path, buffer.getvalue())


@contextmanager
def open_hdf5(path: Path, kind: str) -> Iterator[tuple["h5py.File", Info]]:
    import h5py

    try:
        file = h5py.File(path, "r", locking=False)  # finished files never change
    except OSError as error:
        raise (error if error.errno else _damaged(path, kind)) from None
    with file:
        check_header(path, file.attrs, kind)
        yield file, json.loads(file.attrs["info"])


def strip_prefix(prefix: str, tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """The tensors whose names begin with `prefix`, without it."""
    return {
        name[len(prefix) :]: value for name, value in tensors.items() if name.startswith(prefix)
    }
