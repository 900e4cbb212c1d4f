"""What every head is: the classifier that sits on a net's stored features."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn

from pipeline.config.registry import HEADS
from pipeline.config.schema import HeadSettings, HeadSpec, Recipe
from pipeline.runtime.device import seeded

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
    """

    Settings: ClassVar[Any] = HeadSettings
    trained: ClassVar[str] = "on stored features"

    def __init__(self, inputs: Sequence[str]) -> None:
        super().__init__()
        self.inputs = tuple(inputs)
        self.chosen: dict[str, Any] = {}

    def forward(self, features: Features) -> Tensor:
        """Class scores [batch, classes] from [batch, views, dim] tensors by name."""
        raise NotImplementedError

    def fit(self, data: "FitData") -> None:
        """Learn from `data.train`. A head with nothing to learn leaves this as it is."""

    @classmethod
    def build(cls, settings: Any, widths: Sequence[int], n_classes: int) -> Self:
        """An unfitted head for inputs of these `widths`."""
        return cls(settings, widths, n_classes)  # type: ignore[call-arg]

    @classmethod
    def fitted(cls, settings: Any, data: "FitData") -> Self:
        """A new head, fitted on `data.train` under the run's seed."""
        with seeded(data.seed):
            head = cls.build(settings, data.widths(settings.inputs), len(data.classes))
            head.fit(data)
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
        """The command that fits it."""
        return "fuse"

    @classmethod
    def shared_settings(cls, recipe: Recipe) -> dict[str, Any] | None:
        """What else in `recipe` shapes it. A change there outdates the fitted head."""
        return None


def resolve_head(spec: HeadSpec) -> tuple[type[Head], Any]:
    """The registered class of a recipe's head, and its table as that class's `Settings`."""
    cls = HEADS[spec.kind]
    return cls, cls.Settings.model_validate(spec.model_dump())


def build_head(spec: HeadSpec, widths: Sequence[int], n_classes: int) -> Head:
    """The unfitted head that `spec` names, for inputs of these `widths`."""
    cls, settings = resolve_head(spec)
    return cls.build(settings, widths, n_classes)


def log_mean_softmax(logits: Tensor) -> Tensor:
    """The log of the views' mean softmax: [batch, views, classes] to [batch, classes]."""
    logs = logits.log_softmax(2)
    peak = logs.amax(1)  # taken out, so that nothing underflows
    return peak + (logs - peak[:, None]).exp().sum(1).log() - math.log(logits.shape[1])
