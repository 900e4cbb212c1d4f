"""A run's stored features and fitted heads, opened for use."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.data.split import Split
from pipeline.heads.classifier import load_classifier
from pipeline.heads.table import FeatureTable
from pipeline.runtime.errors import UserError
from pipeline.store.features import FeatureStore
from pipeline.store.run import Run


@dataclass
class Results:
    run: Run
    split: Split

    @cached_property
    def stores(self) -> dict[str, FeatureStore]:
        self.run.require_features()
        return {net: FeatureStore(self.run.features_folder(net)) for net in self.run.recipe.nets}

    def table(self, part: str) -> FeatureTable:
        table = FeatureTable(self.stores, self.split.parts[part])
        if not table.is_complete:
            raise UserError(f"Some features are gone. Run: {self.run.command('extract-features')}")
        return table

    def log_probabilities(self, head: str, part: str = "test") -> np.ndarray:
        """[rows, classes], calibrated if the head is."""
        classifier = load_classifier(self.run.head_path(self.run.require_head(head)))
        logs = self.table(part).apply(classifier.log_probabilities, classifier.head.inputs)
        return logs.numpy().reshape(-1, len(self.split.classes))
