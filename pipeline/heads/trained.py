"""Heads that are trained by gradient descent, under a recipe's [fusion] table."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.schema import FusionTraining, Recipe
from pipeline.heads.base import Features, Head, log_mean_softmax
from pipeline.heads.table import FeatureTable, FitData
from pipeline.runtime.batches import load_batches
from pipeline.runtime.device import best_device, to_device, using_device
from pipeline.runtime.errors import UserError
from pipeline.training.loop import Training, train
from pipeline.training.losses import Metrics, classification
from pipeline.training.optimizers import parameter_groups
from pipeline.training.schedule import Sampler, Schedule

SAMPLE_ROWS = 2000  # enough for an input's typical size and mean


class TrainedHead(Head):
    """Scores each view with `classify`, and takes the mean of the views' softmax.

    Args:
        inputs: the features that it reads. Of two, the second is the scene's.

    Attributes:
        at_score_level: whether the last input is logits that the others correct. Those logits
            are then neither rescaled nor dropped in training.

    Example:
        >>> class Probe(TrainedHead):
        ...     def __init__(self, settings, widths, n_classes):
        ...         super().__init__(settings.inputs)
        ...         self.linear = torch.nn.Linear(sum(widths), n_classes)
        ...
        ...     def classify(self, *vectors):
        ...         return self.linear(torch.cat(vectors, 1))
    """

    scales: Tensor
    at_score_level = False

    def __init__(self, inputs: Sequence[str]) -> None:
        super().__init__(inputs)
        self.register_buffer("scales", torch.ones(len(inputs)))

    def classify(self, *vectors: Tensor) -> Tensor:
        """Logits [n, classes] from one [n, dim] tensor for each input."""
        raise UserError(f"{type(self).__name__} must define classify(self, *vectors).")

    def logits(self, vectors: Sequence[Tensor]) -> Tensor:
        """`classify` of the rescaled `vectors`."""
        return self.classify(*(vector * self.scales[i] for i, vector in enumerate(vectors)))

    def forward(self, features: Features) -> Tensor:
        """Log probabilities [batch, classes] from [batch, views, dim] tensors by name."""
        views = features[self.inputs[0]].shape[1]
        logits = self.logits([features[name].flatten(0, 1) for name in self.inputs])
        return log_mean_softmax(logits.unflatten(0, (-1, views)))

    @classmethod
    def shared_settings(cls, recipe: Recipe) -> dict[str, Any]:
        """The [fusion] table of `recipe`, which must have one."""
        if recipe.fusion is None:
            raise UserError("it needs a [fusion.solver] table")
        return recipe.fusion.stated()

    def fit(self, data: FitData) -> None:
        """Train on `data.train` in float32, on the chosen device. The head ends up on the CPU."""
        table, settings, seed = data.train, data.recipe.fusion, data.seed
        assert settings is not None
        table.hold(self.inputs)
        sample = table.read(self.inputs, np.arange(0, len(table), 1 + len(table) // SAMPLE_ROWS))
        if settings.rescale:
            for index, name in enumerate(self.inputs[:-1] if self.at_score_level else self.inputs):
                self.scales[index] = sample[name].square().mean().clamp(min=1e-12).rsqrt()
        sampler, device = Sampler(table.labels, seed, settings.solver.balanced), best_device()
        load = partial(_random_views, table, self.inputs, sampler, seed, device)
        objective = HeadObjective(self, settings, sample[self.inputs[-1]].mean((0, 1)))
        schedule = Schedule(settings.solver, len(table))
        with using_device(device):
            objective.to(device)
            train(Training("head", objective, parameter_groups(self), schedule, load, seed, device))
            self.cpu()


def _random_views(
    table: FeatureTable,
    names: Sequence[str],
    sampler: Sampler,
    seed: int,
    device: torch.device,
    batches: Iterable[list[int]],
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """For each list of the sampler's positions: [n, dim] of one view a row by input, and labels."""

    def read(task: tuple[int, np.ndarray]) -> tuple[list[Tensor], Tensor]:
        first_position, rows = task
        rng = np.random.default_rng([seed, 2, first_position])
        views = rng.integers(table.shape(names[0])[0], size=len(rows))
        vectors = [table.read_views(name, rows, views) for name in names]
        return vectors, torch.from_numpy(table.labels[rows])

    # A batch is one task, so that the next few are read from disk side by side.
    tasks = ([(at[0], np.array([sampler.row(position) for position in at]))] for at in batches)
    for [(vectors, labels)] in load_batches(read, tasks, device):
        yield [to_device(vector, device) for vector in vectors], to_device(labels, device)


class HeadObjective(nn.Module):
    """A head's cross-entropy on inputs with dropout.

    Args:
        head: the head to train.
        settings: the recipe's [fusion] table.
        mean_scene: [dim], which stands in for the scene vectors that `scene_dropout` hides.
    """

    mean_scene: Tensor

    def __init__(self, head: TrainedHead, settings: FusionTraining, mean_scene: Tensor) -> None:
        super().__init__()
        self.head, self.settings = head, settings
        self.register_buffer("mean_scene", mean_scene)

    def forward(self, vectors: list[Tensor], labels: Tensor) -> Metrics:
        """The loss and accuracy of one [n, dim] tensor an input, and `labels` [n]."""
        if len(vectors) == 2 and not self.head.at_score_level:
            # The scene net has memorised the training rows. With its vector always present, the
            # head would learn to ignore the objects.
            hidden = torch.rand(len(labels), 1, device=labels.device) < self.settings.scene_dropout
            vectors[1] = torch.where(hidden, self.mean_scene, vectors[1])
        droppable = len(vectors) - 1 if self.head.at_score_level else len(vectors)
        vectors[:droppable] = [F.dropout(v, self.settings.dropout) for v in vectors[:droppable]]
        smoothing = self.settings.solver.label_smoothing
        return classification(self.head.logits(vectors), labels, smoothing)
