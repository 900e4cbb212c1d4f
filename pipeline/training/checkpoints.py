"""The whole state of a training, saved often enough that a kill costs little."""

import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn

from pipeline.runtime.console import log
from pipeline.store.artefacts import Info, read_tensors, save_tensors, strip_prefix

SECONDS_BETWEEN = 30.0


class Checkpoints:
    """One training's snapshot file.

    Args:
        folder: where it lies.
        name: what is trained.
        key: identifies the data and settings. It is in the file's name, so that a start with
            other data overwrites no progress.
    """

    def __init__(self, folder: Path, name: str, key: str) -> None:
        self._path, self._name = folder / f"{name}.{key}.safetensors", name
        self._key, self._saved_at = key, time.monotonic()

    @property
    def due(self) -> bool:
        """Whether it is time to save again."""
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN

    def save(self, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Info) -> None:
        """Replace the snapshot with the states of `model` and `optimizer`, and `progress`."""
        tensors = {f"model.{name}": value for name, value in model.state_dict().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"solver.{index}.{name}": value for name, value in state.items()}
        save_tensors(self._path, "snapshot", tensors, {"key": self._key, "progress": progress})
        self._saved_at = time.monotonic()

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Info | None:
        """Load `model` and `optimizer`, and return the saved progress; None with no snapshot."""
        if not self._path.exists():
            if any(self._path.parent.glob(f"{self._name}.*.safetensors")):
                log("Starting anew: the snapshot is of other data or settings. It is kept for now.")
            return None
        tensors, info = read_tensors(self._path, "snapshot")
        model.load_state_dict(strip_prefix("model.", tensors))
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in strip_prefix("solver.", tensors).items():
            index, name = key.split(".")
            # Fused optimizers take for granted that a state is laid out like its parameter.
            like = parameters[int(index)] if value.ndim else value
            states[int(index)][name] = torch.empty_like(like).copy_(value)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        return info["progress"]
