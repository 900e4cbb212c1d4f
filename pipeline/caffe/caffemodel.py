"""Caffe's weights files, in the current format and that of 2014, read without Caffe."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from pipeline.caffe.schema import net_message
from pipeline.runtime.errors import UserError

_LEGACY_AXES = ("num", "channels", "height", "width")


def read_caffemodel(path: Path) -> dict[str, list[Tensor]]:
    """The blobs in the file at `path` by layer name, shaped as the file states."""
    try:
        net = net_message().FromString(path.read_bytes())
        layers = {
            layer.name: [_tensor(blob) for blob in layer.blobs]
            for layer in (*net.layers, *net.layer)
            if layer.blobs
        }
    except (DecodeError, ValueError):
        layers = {}
    if not layers:
        raise UserError(f"{path} is cut short, or is not a .caffemodel: fetch it again.")
    return layers


def _tensor(blob: Any) -> Tensor:
    legacy = any(blob.HasField(axis) for axis in _LEGACY_AXES)
    shape = [getattr(blob, axis) for axis in _LEGACY_AXES] if legacy else list(blob.shape.dim)
    return torch.from_numpy(np.array(blob.double_data or blob.data, np.float32).reshape(shape))


def as_state(layers: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    """The blobs of `layers` as a state_dict, without the ones that pad legacy shapes to 4-D."""
    state = {}
    for layer, blobs in layers.items():
        for index, blob in enumerate(blobs):
            if index == 1:
                blob = blob.flatten()
            elif blob.ndim == 4 and blob.shape[:2] == (1, 1):
                blob = blob[0, 0]
            role = ("weight", "bias")[index] if index < 2 else f"blob{index}"
            state[f"{str(layer).replace('/', '.')}.{role}"] = blob
    return state
