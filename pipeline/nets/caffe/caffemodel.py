"""Caffe's weights files, in all three of its formats, and its mean images."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from pipeline.nets.caffe.schema import message
from pipeline.runtime.errors import UserError

_LEGACY_AXES = ("num", "channels", "height", "width")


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
