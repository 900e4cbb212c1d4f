"""Caffe's files as the messages of schema.toml: prototxts, solvers, weights and mean images."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from torch import Tensor

from pipeline.runtime.errors import UserError

SCHEMA = tomllib.loads(Path(__file__).with_name("schema.toml").read_text(encoding="utf-8"))
PARAMETERS = SCHEMA["parameters"]
MAX_BYTES = 4_000_000  # the definition of ResNet-152 has 120 kB
_SOLVER_TYPES = {"SGD": "SGD", "Nesterov": "Nesterov", "NESTEROV": "Nesterov"}
_LEGACY_AXES = ("num", "channels", "height", "width")
_FIELD = re.compile(r"(\*?)(\w+):([\w|]+)(?:=([^@]+))?(?:@(\d+))?")


def message(name: str) -> Any:
    """A new, empty message: "Net" or "Solver" for text, "StoredNet" or "Blob" for binary files."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))()


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    messages = PARAMETERS | SCHEMA["messages"]
    shared = SCHEMA["shared"] | {"parameters": " ".join(f"{name}:{name}" for name in PARAMETERS)}
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    for message_name, fields in messages.items():
        described = file.message_type.add(name=message_name)
        for position, text in enumerate(fields.format_map(shared).split(), 1):
            repeated, name, kind, default, number = _FIELD.findall(text)[0]
            field = described.field.add(name=name, number=int(number or position))
            field.label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            if default:
                field.default_value = default
            if "|" in kind:
                enum = described.enum_type.add(name=f"{name}_values")
                for value, label in enumerate(kind.split("|")):
                    enum.value.add(name=label, number=value)
                field.type, field.type_name = kinds.TYPE_ENUM, f".{message_name}.{enum.name}"
            elif kind in messages:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def enum_name(parent: Any, field: str) -> str:
    """The value of the enum `field` of the message `parent`, such as "MAX"."""
    values = parent.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return values[getattr(parent, field)].name


# Text files


def read_text(path: Path) -> str:
    """The content of the prototxt file at `path`."""
    if not path.is_file():
        raise UserError(f"There is no prototxt file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB: give Caffe's text file.")
    # Caffe reads bytes, so published files have comments in every encoding.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.")
    return text


def parse(text: str, kind: str, source: str) -> Any:
    """`text` as a message of this `kind`, "Net" or "Solver". `source` names it in errors."""
    parsed = message(kind)
    try:
        return text_format.Parse(text, parsed)
    except text_format.ParseError as error:
        cause = str(error).partition(" : ")[2] or str(error)
        if unknown := re.search(r'has no field named "(.*)"', cause):
            cause = f"{unknown[1]} is not supported"
        elif repeated := re.search(r'should not have multiple "(.*)" fields', cause):
            cause = f"{repeated[1]} is given twice"
        elif unknown := re.search(r'Enum type "\w+\.(\w+)_values" has no value \w+ (\S+)\.', cause):
            cause = f"{unknown[1]}: {unknown[2]} is not supported"
        place = f"{source}, line {error.GetLine()}" if error.GetLine() else source
        # The parser fills the message as it goes, so the last layer is the one at fault or before.
        layers = [*parsed.layer, *parsed.layers] if kind == "Net" else []
        if layers and layers[-1].name:
            place += f" (at the {layer_type(layers[-1])} layer {layers[-1].name!r})"
        cause = cause if len(cause) < 200 else f"{cause[:60]} ... {cause[-120:]}"
        raise UserError(f"{place}: {' '.join(cause.split()).rstrip('.')}.") from None


def layer_type(layer: Any) -> str:
    """The type of a `layer` in any of the three formats, as its file spells it."""
    return layer.type if isinstance(layer.type, str) else enum_name(layer, "type")


def read_solver(path: Path) -> dict[str, Any]:
    """The solver file at `path` as the keys of `Solver`, but for `batch_size`."""
    solver = parse(read_text(path), "Solver", str(path))
    kind = solver.type or enum_name(solver, "solver_type")
    if kind not in _SOLVER_TYPES:
        raise UserError(f"{path}: only SGD and Nesterov are supported, not {kind}.")
    if solver.regularization_type != "L2":
        raise UserError(f"{path}: {solver.regularization_type} decay is not supported: use L2.")
    keys = re.findall(r"(\w+):", SCHEMA["shared"]["solver_rule"])
    table = {field.name: value for field, value in solver.ListFields() if field.name in keys}
    if table.get("clip_gradients", 0) < 0:  # Caffe's way to say "off"
        del table["clip_gradients"]
    return table | {"type": _SOLVER_TYPES[kind], "stepvalue": list(solver.stepvalue)}


def solver_net(path: Path) -> str:
    """The file of the net that the solver file at `path` trains, as it is written there."""
    solver = parse(read_text(path), "Solver", str(path))
    return solver.train_net or solver.net


# Binary files


def read_caffemodel(path: Path) -> dict[str, list[Tensor]]:
    """The blobs in the file at `path` by layer name, shaped as the file states."""
    try:
        net = message("StoredNet").FromString(path.read_bytes())
        layers = {
            layer.name: [torch.from_numpy(_array(blob)) for blob in layer.blobs]
            for layer in (*(v1.layer for v1 in net.layers), *net.layers, *net.layer)
            if layer.blobs
        }
    except (DecodeError, ValueError):
        layers = {}
    if not layers:
        raise UserError(f"{path} is cut short, or is not a .caffemodel: fetch it again.")
    return layers


def read_mean_image(path: Path) -> np.ndarray:
    """The .binaryproto or .npy file at `path`: float32 [1 or 3, height, width], as B, G, R."""
    if not path.is_file():
        raise UserError(f"There is no mean file {path}: give its path, or mean = [B, G, R].")
    try:
        if path.suffix.lower() == ".npy":
            image = np.load(path).astype(np.float32)
        else:
            image = _array(message("Blob").FromString(path.read_bytes()))
    except (DecodeError, ValueError, EOFError):
        image = np.empty(0)
    image = image[0] if image.ndim == 4 and len(image) == 1 else image
    if (
        image.ndim != 3
        or len(image) not in (1, 3)
        or not image.size
        or not np.isfinite(image).all()
    ):
        raise UserError(f"{path} is cut short, or is not a mean image [channels, height, width].")
    return image


def _array(blob: Any) -> np.ndarray:
    legacy = any(blob.HasField(axis) for axis in _LEGACY_AXES)
    shape = [getattr(blob, axis) for axis in _LEGACY_AXES] if legacy else list(blob.shape.dim)
    return np.array(blob.double_data or blob.data, np.float32).reshape(shape)


def as_state(layers: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    """The blobs of `layers` as a state_dict, without the ones that pad legacy shapes to 4-D."""
    state = {}
    for layer, blobs in layers.items():
        for index, blob in enumerate(blobs):
            if index == 1:
                blob = blob.flatten()
            elif blob.ndim == 4 and blob.shape[:2] == (1, 1):
                blob = blob[0, 0]
            state[blob_key(str(layer), index)] = blob
    return state


def blob_key(layer: str, index: int) -> str:
    """The key in `as_state` of the blob at `index` of `layer`."""
    role = ("weight", "bias")[index] if index < 2 else f"blob{index}"
    return f"{layer.replace('/', '.')}.{role}"
