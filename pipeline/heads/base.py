"""The base class of heads, which classify a net's stored features."""

import copy
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import ValidationError
from torch import Tensor, nn

from pipeline.config.registry import HEADS, is_built_in
from pipeline.config.schema import HeadSettings, HeadSpec, Recipe
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError

if TYPE_CHECKING:
    from pipeline.heads.table import FitData

Features = Mapping[str, Tensor]  # "net.output": [batch, views, dim]


class Head(nn.Module):
    """Named [batch, views, dim] tensors to class scores [batch, classes], ready for a softmax.

    A head that recipes can name is decorated with `register_head`, is built as
    `cls(settings, widths, n_classes)`, and learns in `fit`. Its `state_dict` is what is saved.

    Args:
        inputs: the features that it reads, each written "net.output".

    Attributes:
        Settings: the keys of its table in a recipe, as a pydantic model.
        chosen: values that fitting picked, such as an SVM's cost. `evaluate --json` lists them.

    Example:
        >>> class MeanLogits(Head):
        ...     def forward(self, features):
        ...         return features["scene.logits"].mean(1)
        >>> head = MeanLogits(["scene.logits"])
    """

    Settings: ClassVar[Any] = HeadSettings
    trained: ClassVar[str] = "on stored features"

    def __init__(self, inputs: Sequence[str]) -> None:
        super().__init__()
        self.inputs = tuple(inputs)
        self.chosen: dict[str, Any] = {}

    def forward(self, features: Features) -> Tensor:
        """Class scores [batch, classes] from [batch, views, dim] tensors by name."""
        raise UserError(f"{type(self).__name__} must define forward(self, features).")

    def fit(self, data: "FitData") -> None:
        """Learn from `data.train`. A head with nothing to learn leaves this as it is."""

    @classmethod
    def build(cls, settings: Any, widths: Sequence[int], n_classes: int) -> Self:
        """An unfitted head for inputs of these `widths`."""
        try:
            inspect.signature(cls).bind(settings, widths, n_classes)
        except TypeError:
            raise UserError(
                f"{cls.__name__} must define __init__(self, settings, widths, n_classes)."
            ) from None
        return cls(settings, widths, n_classes)  # type: ignore[call-arg]

    @classmethod
    def fitted(cls, settings: Any, data: "FitData") -> Self:
        """A new head, fitted on `data.train` under the run's seed."""
        with seeded(data.seed):
            head = cls.build(settings, data.widths(settings.inputs), len(data.classes))
            head.fit(data)
            if not is_built_in(cls):
                _check_fitted(head.eval(), settings, data)
        return head.eval()

    @classmethod
    def cross_fit(cls, settings: Any, data: "FitData") -> tuple[Self, Tensor]:
        """The fitted head, and the held-out rows' scores [rows, classes] to calibrate it on.

        A head that picks a setting on the held-out rows, or shares work between folds, overrides
        this.
        """
        head = cls.fitted(settings, data)
        return head, data.held_out_scores(head, lambda fold: cls.fitted(settings, fold))

    @classmethod
    def restore(
        cls, settings: Any, widths: Sequence[int], n_classes: int, state: Mapping[str, Tensor]
    ) -> Self:
        """The head whose `state_dict` was `state`. Override it if `fit` decides a shape."""
        head = cls.build(settings, widths, n_classes)
        head.load_state_dict(state)
        return head.eval()

    @classmethod
    def step(cls, settings: Any) -> str:
        """The name of the command that fits this head."""
        return "fuse"

    @classmethod
    def shared_settings(cls, recipe: Recipe) -> dict[str, Any] | None:
        """Settings outside the head's own table that it depends on. A change refits the head."""
        return None


@torch.no_grad()
def _check_fitted(head: Head, settings: Any, data: "FitData") -> None:
    """Try a plug-in's head on a few rows, as it is and as it will be after saving and loading."""
    name, n_classes = type(head).__name__, len(data.classes)
    rows = np.arange(0, len(data.train), 1 + len(data.train) // 8)
    scores, wanted = head(data.train.read(head.inputs, rows)), [len(rows), n_classes]
    found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
    if found != wanted or scores.dtype != torch.float32:
        raise UserError(
            f"{name}.forward must return a float32 tensor [batch, classes], here {wanted}. "
            f"It returned {found} of {getattr(scores, 'dtype', 'another type')}."
        )
    state = copy.deepcopy(head.state_dict())
    try:
        restored = head.restore(settings, data.widths(settings.inputs), n_classes, state)
    except RuntimeError as error:
        raise UserError(
            f"{name} cannot load its own state_dict: make each parameter and buffer in __init__ "
            f"with its final shape, or override restore. {' '.join(str(error).split())}"
        ) from None
    try:
        again = restored(data.train.read(head.inputs, rows))
        is_same = torch.allclose(again, scores, rtol=1e-3, atol=1e-4, equal_nan=True)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # it lacks what `fit` had set
        is_same = False
    if not is_same:
        raise UserError(
            f"{name} gives other scores after saving and loading. Only its state_dict is saved: "
            "keep all that it learns in parameters or buffers (register_buffer)."
        )
    try:
        json.dumps(head.chosen)
    except TypeError as error:
        raise UserError(f"{name}.chosen must hold plain numbers and strings: {error}.") from None


def resolve_head(spec: HeadSpec) -> tuple[type[Head], Any]:
    """The registered class of a recipe's head, and its table as that class's `Settings`."""
    cls = HEADS[spec.kind]
    try:
        return cls, cls.Settings.model_validate(spec.model_dump())
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"The head {spec.kind!r} does not take the settings that were stored for it "
            f"({': '.join(map(str, (*first['loc'], first['msg'])))}): load the plug-in as it "
            "was then, or repeat `pipeline run`, which reads the recipe again."
        ) from None


def unit_vectors(features: Features, names: Sequence[str]) -> Tensor:
    """The views' mean of each of `names` at unit length, side by side: [batch, sum of dims]."""
    return torch.cat([F.normalize(features[name].mean(1), dim=1) for name in names], dim=1)


def log_mean_softmax(logits: Tensor) -> Tensor:
    """The log of the views' mean softmax: [batch, views, classes] to [batch, classes]."""
    logs = logits.log_softmax(2)
    peak = logs.amax(1)  # taken out, so that nothing underflows
    return peak + (logs - peak[:, None]).exp().sum(1).log() - math.log(logits.shape[1])
