"""A run's stored features and fitted heads, opened for use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.datasets.split import Samples, Split
from pipeline.experiments.dataset import current_split
from pipeline.experiments.run import MissingFeatures, Run
from pipeline.experiments.workspace import Workspace
from pipeline.heads.classifier import load_classifier
from pipeline.heads.table import FeatureTable
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore


class Results:
    """The stored features and heads of `run`, for the rows of `whole`.

    Attributes:
        split: the rows that have a class, on which top-1 is measured.
    """

    def __init__(self, run: Run, whole: Split) -> None:
        self.run, self.whole, self.split = run, whole, whole.with_classes_only()

    @cached_property
    def stores(self) -> dict[str, FeatureStore]:
        """Each net's features, by its name."""
        self.run.require_features()
        return {net: FeatureStore(self.run.features_folder(net)) for net in self.run.recipe.nets}

    def table(self, part: str) -> FeatureTable:
        """The features of the `part` "train", "val" or "test", or of "all"."""
        return self.table_of(self.split.all_rows if part == "all" else self.split.parts[part])

    def table_of(self, rows: Samples) -> FeatureTable:
        """The features of `rows`."""
        table = FeatureTable(self.stores, rows)
        if not table.is_complete:
            raise MissingFeatures(self.run)
        return table

    def note_top1(self, head: str) -> None:
        """Keep the test accuracy of the fitted `head` for `status`, unless that is done."""
        if (test := self.split.test) and self.run.noted_top1(head) is None:
            correct = self.log_probabilities(head).argmax(1) == test.labels
            self.run.note_top1(head, 100 * float(correct.mean()))

    def log_probabilities(self, head: str, part: str = "test") -> np.ndarray:
        """[rows, classes] of `head` on `part`, calibrated if the head is."""
        classifier = load_classifier(self.run.head_path(self.run.require_head(head)))
        logs = self.table(part).apply(classifier.log_probabilities, classifier.head.inputs)
        return logs.numpy().reshape(-1, len(self.split.classes))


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

    Example:
        >>> shapes = {name: array.shape for name, array in load_features("test").arrays.items()}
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
