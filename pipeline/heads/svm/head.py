"""A one-vs-rest linear SVM as a head."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from pipeline.config.schema import HeadSettings, Positive, one_or_several
from pipeline.heads.base import Features, Head
from pipeline.heads.calibration import fit_temperature
from pipeline.heads.svm import fit_one_vs_rest, out_of_fold_margins, require_memory
from pipeline.heads.table import FitData
from pipeline.runtime.console import log
from pipeline.runtime.device import seeded

Costs = Annotated[tuple[Positive, ...], Field(min_length=1), BeforeValidator(one_or_several)]


class SVMHead(Head):
    """Linear margins [batch, classes] of the vectors that a subclass makes of its inputs.

    Args:
        settings: its table in the recipe.
        widths: the length of each input.
        n_classes: the number of classes.
    """

    class Settings(HeadSettings):
        """The SVM's keys in a recipe. Of several costs, one is chosen on held-out rows."""

        solver: Literal["liblinear", "gram"] = "gram"
        cost: Costs = (1.0,)
        bias: float = 1
        balanced: bool = False

    def __init__(self, settings: Any, widths: Sequence[int], n_classes: int) -> None:
        super().__init__(settings.inputs)
        self.settings = settings
        with seeded(0):  # its random starting values must not advance the caller's generator
            self.margins = nn.Linear(sum(widths), n_classes)

    def vectors(self, features: Features) -> Tensor:
        """What the SVM sees: [batch, sum of the widths]."""
        raise NotImplementedError

    def forward(self, features: Features) -> Tensor:
        """Margins [batch, classes] from [batch, views, dim] tensors by name."""
        return self.margins(self.vectors(features))

    @classmethod
    def step(cls, settings: Any) -> str:
        """`pipeline svm` fits it, whatever its `settings`."""
        return "svm"

    @classmethod
    def cross_fit(cls, settings: Any, data: FitData) -> tuple[Self, Tensor]:
        """Of several costs, the one with the least held-out log loss is taken."""
        widths, n_classes = data.widths(settings.inputs), len(data.classes)
        require_memory(len(data.train), sum(widths), settings.solver)
        x = data.train.apply(cls(settings, widths, n_classes).vectors, settings.inputs).numpy()
        problem = (x, data.train.labels, n_classes)
        threads = torch.get_num_threads()  # under torchrun, BLAS is left with one
        options = {"bias": settings.bias, "balanced": settings.balanced, "threads": threads}

        @cache
        def fit(cost: float) -> Any:
            planes = fit_one_vs_rest(
                *problem, cost=cost, solver=settings.solver, seed=data.seed, **options
            )
            head = cls(settings, widths, n_classes)
            weight, bias = torch.from_numpy(planes.weight), torch.from_numpy(planes.intercept)
            head.margins.load_state_dict({"weight": weight, "bias": bias})
            head.chosen["cost"] = cost
            return head.eval()

        costs, labels = settings.cost, data.held_out_labels
        if not len(labels):
            if len(costs) > 1:
                log(f"No rows are held out to choose the cost on; taking {costs[0]:g}.")
            return fit(costs[0]), torch.empty(0)
        if data.uses_folds:
            by_cost = out_of_fold_margins(*problem, np.asarray(data.folds), costs=costs, **options)
            margins = list(torch.from_numpy(by_cost[:, data.testable]))
        else:
            margins = [data.val.apply(fit(cost), settings.inputs) for cost in costs]
        best = int(np.argmin([fit_temperature(scores, labels)[1] for scores in margins]))
        return fit(costs[best]), margins[best]
