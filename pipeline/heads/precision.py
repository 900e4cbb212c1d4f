"""Which answers to give, so that a job reaches a wanted precision."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pipeline.heads.base import Features


@dataclass(frozen=True)
class Rule:
    """The decision for one job.

    Attributes:
        accepts: from features to bool [batch], false where the answer becomes "unknown".
        message: what was estimated for the job, in sentences for the user.
    """

    accepts: Callable[[Features], Tensor]
    message: str
