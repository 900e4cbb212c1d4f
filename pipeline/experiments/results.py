"""A run's stored features and fitted heads, opened for use."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.datasets.split import Split
from pipeline.experiments.run import MissingFeatures, Run
from pipeline.heads.classifier import load_classifier
from pipeline.heads.table import FeatureTable
from pipeline.store.features import FeatureStore


@dataclass
class Results:
    """The stored features and heads of `run`, for the rows of `split`."""

    run: Run
    split: Split

    @cached_property
    def stores(self) -> dict[str, FeatureStore]:
        """Each net's features, by its name."""
        self.run.require_features()
        return {net: FeatureStore(self.run.features_folder(net)) for net in self.run.recipe.nets}

    def table(self, part: str) -> FeatureTable:
        """The features of the `part` "train", "val" or "test"."""
        table = FeatureTable(self.stores, self.split.parts[part])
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
