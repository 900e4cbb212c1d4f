"""A fitted head, with what held-out rows taught about its confidence."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from pipeline.config.registry import HEADS
from pipeline.config.schema import HeadSpec
from pipeline.heads.base import Features, Head, resolve_head
from pipeline.heads.calibration import fit_temperature, precision_bounds
from pipeline.heads.ood import OODScore, embedding_inputs, fit_ood_score
from pipeline.heads.precision import Rule
from pipeline.heads.table import FitData
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_tensors, strip_prefix

UNFAMILIAR_SHARE = 0.05  # of held-out pictures of the known classes


@dataclass(frozen=True)
class Threshold:
    confidence: float  # answers below it become "unknown"
    coverage: float  # the share of held-out pictures that it keeps


class Classifier(nn.Module):
    """Features to probabilities [batch, classes], and whether each picture looks familiar."""

    rejects_unfamiliar = False  # whether an unfamiliar picture is always "unknown"
    temperature: Tensor
    familiarity_floor: Tensor
    held_out_confidence: Tensor  # 0 for a row that looked unfamiliar
    held_out_correct: Tensor

    def __init__(self, head: Head, familiarity: Head | None = None, held_out: int = 0) -> None:
        super().__init__()
        self.head, self.familiarity = head, familiarity
        self.info: Info = {}
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("familiarity_floor", torch.tensor(-2.0))
        self.register_buffer("held_out_confidence", torch.zeros(held_out))
        self.register_buffer("held_out_correct", torch.zeros(held_out, dtype=torch.bool))

    @property
    def inputs(self) -> list[str]:
        resembling = self.familiarity.inputs if self.familiarity else []
        return list(dict.fromkeys([*self.head.inputs, *resembling]))

    @property
    def is_calibrated(self) -> bool:
        return len(self.held_out_correct) > 0

    @property
    def judges_familiarity(self) -> bool:
        """Whether the second result of `forward` means anything."""
        return self.familiarity is not None

    def log_probabilities(self, features: Features) -> Tensor:
        return (self.head(features) / self.temperature).log_softmax(1)

    def forward(self, features: Features) -> tuple[Tensor, Tensor]:
        logs = self.log_probabilities(features)
        if self.familiarity is None:
            return logs.exp(), torch.ones_like(logs[:, 0], dtype=torch.bool)
        resemblance = self.familiarity(features).gather(1, logs.argmax(1, keepdim=True))[:, 0]
        return logs.exp(), resemblance >= self.familiarity_floor

    def calibrate(self, scores: Tensor, resemblances: Tensor, labels: Tensor) -> Info:
        """Learn from rows that neither the head nor its nets were trained on."""
        temperature, log_loss = fit_temperature(scores, labels)
        confidence, answers = (scores / temperature).softmax(1).max(1)
        resemblance = resemblances.gather(1, answers[:, None])[:, 0]
        self.temperature = torch.tensor(temperature)
        self.familiarity_floor = resemblance.quantile(UNFAMILIAR_SHARE, interpolation="lower")
        self.held_out_confidence = confidence * (resemblance >= self.familiarity_floor)
        self.held_out_correct = answers == labels
        top1 = 100 * self.held_out_correct.double().mean().item()
        return {"rows": len(labels), "top1": top1, "log_loss": log_loss}

    def check_precision(self, precision: float) -> None:
        """Raise a UserError if the held-out rows cannot support `precision` on any job."""
        self.threshold_for(precision)

    def rule_for(self, precision: float, job: Features) -> Rule:
        """The rule that reaches `precision` on a job, given its features or a random sample."""
        threshold = self.threshold_for(precision)

        @torch.no_grad()
        def accepts(features: Features) -> Tensor:
            probabilities, familiar = self(features)
            return familiar & (probabilities.amax(1) >= threshold.confidence)

        return Rule(accepts, f"Precision {precision:g}: keeps {threshold.coverage:.0%}.")

    def threshold_for(self, precision: float) -> Threshold:
        """The lowest confidence at which the held-out rows vouch for `precision`."""
        if not self.is_calibrated:
            raise UserError(
                "This model is uncalibrated, so it can promise no precision: use a recipe that "
                "holds pictures out (validation or folds), such as frozen-fast."
            )
        familiar = self.held_out_confidence > 0
        thresholds, kept, bounds = precision_bounds(
            self.held_out_confidence[familiar], self.held_out_correct[familiar]
        )
        if not (reaching := (bounds >= precision).nonzero()[0]).size:
            raise UserError(
                f"The {len(familiar)} held-out pictures vouch for a precision of "
                f"{int(1000 * bounds.max()) / 1000} at most: ask for less, or label more pictures."
            )
        return Threshold(float(thresholds[reaching[-1]]), float(kept[reaching[-1]] / len(familiar)))


def fit_classifier(spec: HeadSpec, data: FitData) -> Classifier:
    """Fit the head `spec` on `data`, and calibrate it on the held-out rows if there are any."""
    cls, settings = resolve_head(spec)
    head, scores = cls.cross_fit(settings, data)
    return calibrated(settings, head, data, scores)


def calibrated(settings: HeadSpec, head: Head, data: FitData, scores: Tensor) -> Classifier:
    """`head` as a classifier, given its `scores` [held-out rows, classes] of `data`."""

    def fit_ood(rows: FitData) -> OODScore:
        return fit_ood_score(settings.inputs, rows.train, len(rows.classes))

    classifier = Classifier(head)
    held_out: Info = {}
    if len(scores):
        classifier.familiarity = fit_ood(data)
        resemblances = data.held_out_scores(classifier.familiarity, fit_ood)
        held_out = classifier.calibrate(scores, resemblances, data.held_out_labels)
    classifier.info = {
        "spec": settings.model_dump(mode="json"),
        "plugin": HEADS.code_id(settings.kind),
        "widths": data.widths(settings.inputs),
        "n_classes": len(data.classes),
        "held_out": held_out,
        "chosen": head.chosen,
    }
    return classifier.eval()


def restore_classifier(state: Mapping[str, Tensor], info: Info) -> Classifier:
    """The classifier whose `state_dict()` and `info` these are."""
    cls, settings = resolve_head(HeadSpec(**info["spec"]))
    with seeded(0):  # the layers' random starting values must not advance the caller's generator
        try:
            head_state = strip_prefix("head.", state)
            head = cls.restore(settings, info["widths"], info["n_classes"], head_state)
        except RuntimeError:
            raise UserError(
                f"The stored head does not fit {settings.kind} as it is defined now: use the "
                "plug-in that it was made with, or fit it again."
            ) from None
    familiarity = None
    if (centre := state.get("familiarity.centre")) is not None:
        familiarity = OODScore(embedding_inputs(settings.inputs), len(centre), info["n_classes"])
    classifier = Classifier(head, familiarity, len(state["held_out_correct"]))
    classifier.load_state_dict(state)
    classifier.info = info
    return classifier.eval()


def load_classifier(path: Path) -> Classifier:
    """The classifier in a run's head file at `path`."""
    return restore_classifier(*read_tensors(path, "head"))
