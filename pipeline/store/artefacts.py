"""Files that say what they are: a kind, a format version, a JSON description and a checksum."""

import glob
import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pipeline.runtime.errors import UserError
from pipeline.store import checksums
from pipeline.store.atomic import sweep, write_bytes

if TYPE_CHECKING:
    import h5py
    from torch import Tensor

Info = dict[str, Any]
FORMAT_VERSIONS = {
    "current": 1,
    "run": 2,
    "split": 2,
    "net": 2,
    "snapshot": 2,
    "features": 2,
    "head": 2,
    "model": 2,
    "onnx": 2,
    "vectors": 2,
    "output": 1,
    "journal": 1,  # no longer written
    "links": 1,
    "review": 1,
    "score": 1,
    "progress": 1,
}
_WAYS_OUT = {
    "output": "remove it and the file that it describes",
    "journal": "remove it and the file that it describes",
    "review": "remove it, which keeps the labels and forgets the spot checks",
    "model": "export or copy it again",
    "onnx": "export or copy it again",
    "net": "copy it again, or make it again with `finetune --force`",
}


class DamagedFile(UserError):
    """The stored file `path`, of the format `kind`, is not as it was written."""

    def __init__(self, path: Path, kind: str) -> None:
        way_out = _WAYS_OUT.get(kind, "remove it and make it again")
        super().__init__(f"{path} is damaged, or is not a scene-pipeline {kind} file: {way_out}.")
        self.path, self.kind = path, kind


def digest(*parts: Any) -> str:
    """A short id of the JSON-like settings `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def header(kind: str) -> dict[str, str]:
    """The `format` and `version` that a new file of this `kind` states."""
    return {"format": f"scene-pipeline/{kind}", "version": str(FORMAT_VERSIONS[kind])}


def check_header(path: Path, found: Mapping[str, Any], kind: str) -> None:
    """Refuse the file `path`, whose metadata is `found`, unless it is a `kind` that we can read."""
    if found.get("format") != header(kind)["format"] or not str(found.get("version")).isdecimal():
        raise DamagedFile(path, kind)
    if int(found["version"]) > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{path} has {kind} format {found['version']}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}: upgrade scene-pipeline."
        )


def _info(path: Path, found: Mapping[str, Any], kind: str) -> Info:
    check_header(path, found, kind)
    try:
        return json.loads(found["info"])
    except (KeyError, ValueError):
        raise DamagedFile(path, kind) from None


def save_json(path: Path, kind: str, info: Info, indent: int | None = 1) -> None:
    """Write `info` to `path`, as a JSON file of this `kind`. No `indent` is far faster."""
    write_bytes(path, json.dumps(header(kind) | info, indent=indent).encode())


def read_json(path: Path, kind: str) -> Info:
    """What `save_json` wrote to `path` as this `kind`."""
    try:
        found = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise DamagedFile(path, kind) from None
    check_header(path, found, kind)
    return {key: value for key, value in found.items() if key not in header(kind)}


def save_tensors(path: Path, kind: str, tensors: Mapping[str, "Tensor"], info: Info) -> None:
    """Write `tensors` and their description `info` to `path`, as safetensors of this `kind`."""
    from safetensors.torch import save

    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = header(kind) | {"checksum": checksums.PLACEHOLDER, "info": json.dumps(info)}
    write_bytes(path, checksums.seal(save(packed, metadata)))


def read_info(path: Path, kind: str, verified: bool = False) -> Info:
    """The description in the safetensors file `path`. Only `verified` reads the whole file."""
    try:
        with safe_open(path, "numpy") as file:
            found = file.metadata() or {}
    except SafetensorError:
        raise DamagedFile(path, kind) from None
    info = _info(path, found, kind)
    is_version_1 = found["version"] == "1" and "checksum" not in found  # it has none
    if verified and not is_version_1 and not checksums.matches(path, found.get("checksum", "")):
        raise DamagedFile(path, kind)
    return info


def read_tensors(path: Path, kind: str) -> tuple[dict[str, "Tensor"], Info]:
    """The tensors and description that `save_tensors` wrote to `path` as this `kind`."""
    from safetensors.torch import load_file

    info = read_info(path, kind, verified=True)
    return load_file(path), info


@contextmanager
def creating_hdf5(path: Path, kind: str, info: Info) -> Iterator["h5py.File"]:
    """A new HDF5 file of this `kind`, described by `info`, that is written to `path` at the end.

    It is built in memory, because HDF5 crashes the interpreter when the disk fills under it.
    """
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w", userblock_size=checksums.USER_BLOCK) as file:
        file.attrs.update(header(kind) | {"info": json.dumps(info)})
        yield file
    write_bytes(path, checksums.seal_hdf5(buffer.getbuffer()))


@contextmanager
def open_hdf5(path: Path, kind: str, whole: bool = True) -> Iterator[tuple["h5py.File", Info]]:
    """The HDF5 file `path` of this `kind`, and its description.

    Its checksum is verified: of the `whole` file, or else only of the part that lays it out.
    """
    import h5py

    # Given a path, HDF5 refuses a file that the user has open with other flags.
    with path.open("rb") as stream:
        is_version_1 = stream.read(4) == checksums.HDF5_SIGNATURE  # it has no user block
        if not is_version_1 and not checksums.hdf5_matches(path, whole):
            raise DamagedFile(path, kind)
        try:
            file = h5py.File(stream, "r")
        except OSError as error:
            raise (error if error.errno else DamagedFile(path, kind)) from None
        with file:
            yield file, _info(path, file.attrs, kind)


def claim_for_export(path: Path, kind: str) -> None:
    """Refuse to write over `path` unless it is empty or an earlier export of this `kind`."""
    is_ours = path.is_file()
    if is_ours and path.stat().st_size:
        with checksums.mapped(path) as content:
            is_ours = content.find(header(kind)["format"].encode()) >= 0
    if path.exists() and not is_ours:
        raise UserError(f"{path} exists and is not an exported model: choose another name.")
    sweep(path.parent, f".{glob.escape(path.name)}.*.tmp")


def strip_prefix(prefix: str, tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """The `tensors` whose names begin with `prefix`, without it."""
    return {
        name[len(prefix) :]: value for name, value in tensors.items() if name.startswith(prefix)
    }
