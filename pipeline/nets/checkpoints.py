"""Weights files of every kind, read without running any code from them."""

import argparse
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from pipeline.downloads.archives import unpack
from pipeline.nets.caffe.formats import as_state, read_caffemodel
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_info, strip_prefix

STATE_KEYS = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Checkpoint:
    """The tensors (`state`) of the weights file at `path`, and what it says about them."""

    path: Path
    state: dict[str, Tensor]
    arch: str = ""  # as the file states it
    own: Info | None = None  # the description of a net that this toolkit saved


def read_checkpoint(path: Path) -> Checkpoint:
    """Read `path`: a safetensors, PyTorch or Caffe file, or a folder or archive of the last."""
    if path.is_dir():
        return read_checkpoint(_only_weights_in(path))
    if path.name.lower().endswith((".tar.gz", ".tgz", ".zip")):
        return read_checkpoint(_only_weights_in(unpack(path)))
    if path.suffix.lower() == ".caffemodel":
        return Checkpoint(path, as_state(read_caffemodel(path)))
    if path.suffix == ".safetensors":
        own = own_info(path)
        return Checkpoint(path, _unwrapped(load_file(path)), own=own)
    return _read_torch(path)


def _only_weights_in(folder: Path) -> Path:
    found = [path for path in folder.rglob("[!.]*.caffemodel") if path.is_file()]
    if len(found) != 1:
        raise UserError(f"{folder} holds {len(found)} .caffemodel files: name the one to load.")
    return found[0]


def own_info(path: Path) -> Info | None:
    """The description in the file at `path`, if it is a net that this toolkit saved."""
    if path.suffix != ".safetensors":
        return None
    try:
        with safe_open(path, "pt") as file:
            is_own = (file.metadata() or {}).get("format", "").startswith("scene-pipeline")
    except SafetensorError:
        raise UserError(f"{path} is cut short, or is not a safetensors file.") from None
    return read_info(path, "net", verified=True) if is_own else None


def _read_torch(path: Path) -> Checkpoint:
    try:
        # timm's training script stores its arguments; latin1 reads Python 2's strings.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")
    except Exception as error:  # torch's unpickler fails on damaged bytes in many ways
        if "GLOBAL" in str(error):  # pickle's instruction to import something
            raise UserError(
                f"{path} is not a checkpoint of plain tensors, and loading it could run code: "
                "save its state_dict alone, or as safetensors."
            ) from None
        raise UserError(f"{path} is cut short, or is not a PyTorch checkpoint.") from None
    outer = loaded if isinstance(loaded, dict) else {}
    state = next((outer[key] for key in STATE_KEYS if key in outer), outer)
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        raise UserError(f"{path} holds no state_dict.")
    return Checkpoint(
        path, _unwrapped({str(k): v for k, v in state.items()}), arch=str(outer.get("arch", ""))
    )


def _unwrapped(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` without the prefix that DataParallel adds to its names."""
    is_wrapped = all(name.startswith("module.") for name in state)
    return strip_prefix("module.", state) if is_wrapped else state
