"""A run's stored features as NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.experiments.dataset import current_split
from pipeline.experiments.results import Results
from pipeline.experiments.workspace import Workspace
from pipeline.runtime.errors import UserError


@dataclass(frozen=True)
class StoredFeatures:
    """The rows of one part of a run's split.

    Attributes:
        arrays: float32 [rows, views, dim] for each feature, named "net.output".
        labels: int64 [rows], positions in `classes`.
        paths: each row's image file, as an absolute path.
        classes: the class names.
    """

    arrays: dict[str, np.ndarray]
    labels: np.ndarray
    paths: list[str]
    classes: tuple[str, ...]


def load_features(
    part: str = "train", run: str | None = None, names: Sequence[str] | None = None
) -> StoredFeatures:
    """The stored features of a run.

    Args:
        part: "train", "val" or "test".
        run: a run's name; by default the current run.
        names: the features to load, such as "scene.feature"; by default all.
    """
    opened = Workspace().open(run)
    results = Results(opened, current_split(opened))
    if part not in results.split.parts:
        raise UserError(f"There is no part {part!r}: choose train, val or test.")
    table, rows = results.table(part), results.split.parts[part]
    names = [names] if isinstance(names, str) else names
    every = [f"{net}.{output}" for net, store in results.stores.items() for output in store.shapes]
    if unknown := set(names or ()) - set(every):
        raise UserError(f"There is no feature {unknown.pop()}: choose from {', '.join(every)}.")
    tensors = table.read(names or every, np.arange(len(rows)))
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    paths = [str(file.absolute()) for file in results.split.files(rows)]
    return StoredFeatures(arrays, rows.labels, paths, results.split.classes)
