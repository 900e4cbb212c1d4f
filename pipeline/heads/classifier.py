"""A fitted head with its temperature, out-of-distribution score and precision thresholds."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.registry import HEADS
from pipeline.config.schema import HeadSpec
from pipeline.heads.base import Features, Head, resolve_head
from pipeline.heads.calibration import (
    FEWEST_RANDOM,
    OODScore,
    embedding_inputs,
    fit_ood_score,
    fit_temperature,
    least_score,
    precision_bounds,
)
from pipeline.heads.detectors import Detector, Rejector, TagHead
from pipeline.heads.precision import Guesses, JobModel, describe, lowest_chance
from pipeline.heads.table import FeatureTable, FitData
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError, examples
from pipeline.store.artefacts import Info, read_tensors, strip_prefix
from pipeline.store.migrations import (
    classifier_from_version_1,
    classifier_from_version_2,
    head_from_version_1,
)

UNFAMILIAR_SHARE = 0.05  # of held-out images of the known classes
SHIPPED = "shipped"
# What `rule_for` compares a job with.
SAMPLE_BUFFERS = ("sample_rows", "sample_answer", "sample_resemblance", "sample_embedding")
HELD_OUT_BUFFERS = ("held_out_confidence", "held_out_correct", "embedding_basis", *SAMPLE_BUFFERS)
TAG_BUFFERS = ("tag_scores", "tag_answers")
SAMPLE_ROWS, EMBEDDING_WIDTH = 3000, 64
FEWEST_SURE = 10  # for a tag, whose name alone can be far too sure of itself
LEFT_OUT = "are left out: label more images, or ask for less"
TOO_FEW = (
    "have too few held-out images for a bound, so an answer is kept if its own probability reaches "
    "that. This is an estimate: label more images, or check a sample"
)


class Rule(NamedTuple):
    """Which answers of one job are kept, and a `message` on its estimates for the user."""

    accepts: Callable[[Features], Tensor]  # bool [batch], false for "unknown"
    message: str


class Classifier(nn.Module):
    """Features to probabilities [batch, classes], and whether each image looks familiar.

    Args:
        head: gives the class scores.
        familiarity: gives [batch, classes]. An image is familiar if the value of its best class
            reaches `familiarity_floor`.

    Attributes:
        info: the description that is stored beside its tensors.
        rejector: if set, it says which images are familiar instead.
        tags: if set, it scores the free-standing tags that `info` names.
        rejects_unfamiliar: whether an unfamiliar image is "unknown" with no precision asked for.
    """

    temperature: Tensor
    familiarity_floor: Tensor
    held_out_confidence: Tensor  # 0 for a row that looked unfamiliar
    held_out_correct: Tensor
    sample_rows: Tensor  # which of the held-out rows the next three describe
    sample_answer: Tensor
    sample_resemblance: Tensor
    sample_embedding: Tensor  # int8 [rows, EMBEDDING_WIDTH]
    embedding_basis: Tensor  # [the features' width, EMBEDDING_WIDTH]
    tag_scores: Tensor  # [held-out rows, tags]
    tag_answers: Tensor  # their labels: 1, 0, or -1 for undecided

    def __init__(self, head: Head, familiarity: OODScore | None = None) -> None:
        super().__init__()
        self.head, self.familiarity, self.rejects_unfamiliar = head, familiarity, False
        self.rejector: Detector | None = None
        self.tags: TagHead | None = None
        self.info: Info = {}
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("familiarity_floor", torch.tensor(-2.0))
        for name in (*HELD_OUT_BUFFERS, *TAG_BUFFERS):
            self.register_buffer(name, torch.zeros(0))

    @property
    def inputs(self) -> list[str]:
        """The features that it reads, each written "net.output"."""
        resembling = self.familiarity.inputs if self.familiarity else []
        return list(dict.fromkeys([*self.head.inputs, *resembling]))

    @property
    def is_calibrated(self) -> bool:
        """Whether its probabilities were fitted to held-out rows."""
        has_classes = self.info.get("has_classes", True)
        return len(self.held_out_correct if has_classes else self.tag_scores) > 0

    @property
    def judges_familiarity(self) -> bool:
        """Whether `forward` can call an image unfamiliar."""
        return self.familiarity is not None or self.rejector is not None

    def log_probabilities(self, features: Features) -> Tensor:
        """[batch, classes] from [batch, views, dim] tensors by name."""
        return (self.head(features) / self.temperature).log_softmax(1)

    def forward(self, features: Features) -> tuple[Tensor, Tensor]:
        """Probabilities [batch, classes] and bool [batch], from [batch, views, dim] by name."""
        logs = self.log_probabilities(features)
        if self.rejector is not None:
            odds = self.rejector(features).reshape(-1, 1)
            return logs.exp() if logs.shape[1] > 1 else odds.sigmoid(), odds[:, 0] >= 0
        if self.familiarity is None:
            return logs.exp(), torch.ones_like(logs[:, 0], dtype=torch.bool)
        return logs.exp(), self._resemblance(features, logs.argmax(1)) >= self.familiarity_floor

    def outputs(self, features: Features) -> dict[str, Tensor]:
        """`forward` as "probabilities" and "familiar" if it has classes, and any "tag_scores"."""
        found = {}
        if self.info.get("has_classes", True):
            found["probabilities"], found["familiar"] = self(features)
        return found | ({"tag_scores": self.tags(features).sigmoid()} if self.tags else {})

    def calibrate(self, scores: Tensor, resemblances: Tensor, labels: Tensor) -> Info:
        """Fit the temperature and thresholds on rows that no net or head was trained on.

        Args:
            scores: the head's, [rows, classes].
            resemblances: those of `familiarity`, [rows, classes].
            labels: int64 [rows].
        """
        temperature, log_loss = fit_temperature(scores, labels)
        confidence, answers = (scores / temperature).softmax(1).max(1)
        resemblance = resemblances.gather(1, answers[:, None])[:, 0]
        self.temperature = torch.tensor(temperature)
        self.familiarity_floor = resemblance.quantile(UNFAMILIAR_SHARE, interpolation="lower")
        self.held_out_confidence = confidence * (resemblance >= self.familiarity_floor)
        self.held_out_correct = answers == labels
        rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:SAMPLE_ROWS]
        self.sample_rows, self.sample_answer = rows.int(), answers[rows].int()
        self.sample_resemblance = resemblance[rows]
        top1 = 100 * self.held_out_correct.double().mean().item()
        return {"rows": len(labels), "top1": top1, "log_loss": log_loss}

    def embed_sample(self, held_out: FeatureTable) -> None:
        """After `calibrate`: keep the leading principal components of some `held_out` rows."""
        assert self.familiarity is not None
        sample = held_out.take(self.sample_rows.numpy())
        vectors = sample.apply(self.familiarity.directions, self.familiarity.inputs).nan_to_num()
        width = min(EMBEDDING_WIDTH, *vectors.shape)
        with seeded(0):
            self.embedding_basis = torch.svd_lowrank(vectors, width, niter=4)[2]
        embedding = F.normalize(vectors @ self.embedding_basis, p=torch.inf, dim=1)
        self.sample_embedding = (127 * embedding).round().to(torch.int8)

    def threshold_for(self, precision: float) -> float:
        """The lowest confidence at which the held-out rows support `precision`, or a UserError."""
        if not len(self.held_out_correct):
            raise UserError(
                f"This model is uncalibrated, so it can promise no precision: {self._remedy()}."
            )
        familiar = self.held_out_confidence > 0
        thresholds, bounds = precision_bounds(
            self.held_out_confidence[familiar].numpy(), self.held_out_correct[familiar].numpy()
        )
        if bounds[0] < precision:
            advice = f"; {self._remedy()}" if self.info.get("small_classes") else ""
            raise UserError(
                f"{len(familiar)} held-out images support a precision of "
                f"{int(1000 * bounds[0]) / 1000} at most: ask for less, or label more "
                f"images{advice}."
            )
        return float(thresholds[bounds >= precision][-1])

    def tag_thresholds(self, precision: float | None) -> tuple[np.ndarray, str]:
        """Each tag's least score, and a message on the tags with no bound on `precision`."""
        names = self.info.get("tags", [])
        if not (precision and names):
            return np.full(len(names), 0.5), ""
        if not self.info["n_labels"]:
            raise UserError(f"These tags can promise no precision: {self._remedy()}.")
        thresholds, message = np.zeros(len(names)), ""
        scores = self.tag_scores.numpy().reshape(-1, len(names))
        answers, unbounded = self.tag_answers.numpy().reshape(scores.shape), defaultdict(list)
        for n, name in enumerate(names):
            given = (answers[:, n] >= 0) & (scores[:, n] >= 0.5)
            held_out = scores[given, n], answers[given, n] == 1
            thresholds[n], is_bounded = least_score(*held_out, precision, FEWEST_SURE)
            if not is_bounded:
                unbounded[TOO_FEW if thresholds[n] <= 1 else LEFT_OUT].append(name)
        for what, listed in unbounded.items():
            message += f" The tags {examples(listed)} {what}."
        return thresholds.clip(0.5), message and f"Precision {precision:g}:{message}"

    def rule_for(self, precision: float, job: Features | None) -> Rule:
        """The rule that is estimated to reach `precision` on one job.

        It starts from `threshold_for`, and also drops the answers least likely to be right in this
        job, until the rest reach `precision`.

        Args:
            precision: the share of the accepted answers that should be right.
            job: [images, views, dim] by name, for the job or a random sample of it. With none,
                the rule is that threshold alone.
        """
        held_out = self.held_out_confidence.numpy(), self.held_out_correct.numpy()
        if self.info.get("n_labels") and least_score(*held_out, precision) == (precision, False):
            message = f"Precision {precision:g}: the classes {TOO_FEW}."
            return Rule(lambda features: self._chance_right(features) >= precision, message)
        threshold = self.threshold_for(precision)
        if self.familiarity is None:  # a single class
            return Rule(lambda features: self._chance_right(features) >= threshold, "")
        if job is None:
            return Rule(lambda x: torch.from_numpy(self._answers(x).confidence >= threshold), "")
        sample = self._answers(job)
        model = JobModel(*self._held_out_answers(), sample, self.info["n_classes"])
        cut = lowest_chance(model.chance_right(sample)[sample.confidence >= threshold], precision)

        def kept(answers: Guesses) -> np.ndarray:
            return (answers.confidence >= threshold) & (model.chance_right(answers) >= cut)

        with torch.no_grad():
            fits = self(job)[1].numpy() if self.rejects_unfamiliar else True
        message = describe(precision, sample, kept(sample) & fits, model)
        if small := self.info.get("small_classes"):
            message += f" This does not cover {_named(small)}, of which none was held out."
        if not self.embedding_basis.numel():
            message += " This model stores only confidences; that of a new run estimates better."
        return Rule(lambda features: torch.from_numpy(kept(self._answers(features))), message)

    def _chance_right(self, features: Features) -> Tensor:
        """[batch]: the probability of being of any class, times that of the best one."""
        assert self.rejector is not None
        of_any = self.rejector(features).flatten().sigmoid()
        return of_any * self.log_probabilities(features).amax(1).exp()

    def _resemblance(self, features: Features, classes: Tensor) -> Tensor:
        assert self.familiarity is not None
        return self.familiarity(features).gather(1, classes[:, None])[:, 0]

    @torch.no_grad()
    def _answers(self, features: Features) -> Guesses:
        confidence, classes = self.log_probabilities(features).exp().max(1)
        resemblance = self._resemblance(features, classes)
        confidence = confidence * (resemblance >= self.familiarity_floor)
        assert self.familiarity is not None
        embedding = F.normalize(self.familiarity.directions(features) @ self.embedding_basis)
        resemblance = resemblance * self.sample_resemblance.any()  # only if it can be compared
        # An image whose scores are not finite counts as unfamiliar.
        columns = classes, confidence, resemblance, embedding
        return Guesses(*(column.nan_to_num().numpy() for column in columns))

    def _held_out_answers(self) -> tuple[Guesses, np.ndarray]:
        """The answers for held-out rows, and whether each is right."""
        rows = self.sample_rows.long()
        embedding = F.normalize(self.sample_embedding.float())
        columns = self.sample_answer, self.held_out_confidence[rows], self.sample_resemblance
        answers = Guesses(*(column.numpy() for column in (*columns, embedding)))
        return answers, self.held_out_correct[rows].numpy()

    def _remedy(self) -> str:
        """Advice on how to get held-out rows of every class."""
        if "spec" not in self.info or self.info.get("n_labels") == 0:
            return "train one on labelled images with `pipeline run`"
        if self.info.get("reviewed"):
            return "spot-check more tags in `pipeline review`, and export or run again"
        if small := self.info.get("small_classes"):
            return f"label more images of {_named(small)}, as none could be held out"
        return (
            "use a recipe that holds images out (folds or validation), such as frozen-siglip, "
            "with at least five images of each class"
        )


def _named(counts: Mapping[str, int]) -> str:
    """Such as "'attic' (1 for training), 'barn' (1 for training)"."""
    return examples([f"{name!r} ({count} for training)" for name, count in counts.items()])


def fit_classifier(spec: HeadSpec, data: FitData) -> Classifier:
    """Fit the head `spec` on `data`, and calibrate it."""
    cls, settings = resolve_head(spec)
    head, scores = cls.cross_fit(settings, data)
    return calibrated(settings, head, data, scores)


def calibrated(settings: HeadSpec, head: Head, data: FitData, scores: Tensor) -> Classifier:
    """`head` as a classifier, which is calibrated on the held-out rows that are not `data.picked`.

    Args:
        settings: its table in the recipe.
        head: fitted on `data`.
        data: the training and held-out rows.
        scores: the head's, [held-out rows, classes].
    """
    classifier, fit_ood = Classifier(head), partial(fit_ood_score, settings.inputs)
    held_out: Info = {}
    used = np.arange(len(scores)) if data.picked is None else np.flatnonzero(~data.picked)
    is_reviewed = len(used) < len(scores)
    if is_reviewed and len(used) < FEWEST_RANDOM:
        used = used[:0]
    labels = data.held_out_labels[used]
    if len(used):
        classifier.familiarity = fit_ood(data)
        resemblances = data.held_out_scores(classifier.familiarity, fit_ood)
        held_out = classifier.calibrate(scores[used], resemblances[used], labels)
        rows = data.train.take(np.flatnonzero(data.testable)) if data.uses_folds else data.val
        classifier.embed_sample(rows.take(used))
    classifier.info = describe_head(settings, head, data.widths(settings.inputs), len(data.classes))
    classifier.info |= {"held_out": held_out, "small_classes": _small_classes(data, labels)}
    if is_reviewed:
        classifier.info["reviewed"] = True
    return classifier.eval()


def describe_head(settings: HeadSpec, head: Head, widths: list[int], n_classes: int) -> Info:
    """The `info` of an uncalibrated classifier, which `restore_classifier` builds its head from."""
    info = {"spec": settings.model_dump(mode="json"), "plugin": HEADS.code_id(settings.kind)}
    return info | {"widths": widths, "n_classes": n_classes, "held_out": {}, "chosen": head.chosen}


def _small_classes(data: FitData, held_out_labels: Tensor) -> dict[str, int]:
    """The classes too small to have held-out rows, with their numbers of training rows."""
    if not (data.recipe.folds or data.recipe.validation):
        return {}
    counts = np.bincount(data.train.labels, minlength=len(data.classes))
    small = np.setdiff1d(np.arange(len(counts)), held_out_labels.numpy())
    if len(small) == len(counts):  # nothing was held out, and the smallest classes are why
        small = np.flatnonzero(counts == counts.min())
    return {data.classes[label]: int(counts[label]) for label in small}


def restore_classifier(state: Mapping[str, Tensor], info: Info) -> Classifier:
    """The classifier whose `state_dict()` and `info` these are."""
    state = classifier_from_version_2(classifier_from_version_1(state))
    info = head_from_version_1(info)
    HEADS.require_unchanged(info["spec"]["kind"], info.get("plugin", ""), "run `pipeline fuse`")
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
    classifier, name = Classifier(head, familiarity), settings.inputs[0]
    if rejector := strip_prefix("rejector.", state):
        classifier.rejector = (TagHead if "rivalry" in rejector else Rejector)(name, rejector)
        classifier.rejects_unfamiliar = True
    if tags := strip_prefix("tags.", state):
        classifier.tags = TagHead(name, tags)
    for name in (*HELD_OUT_BUFFERS, *TAG_BUFFERS):  # their shapes depend on the data
        classifier.register_buffer(name, state[name])
    classifier.load_state_dict(state)
    classifier.info = info
    return classifier.eval()


def load_classifier(path: Path, shipped: bool = False) -> Classifier:
    """The classifier in a run's head file at `path`, which has not seen the test rows.

    If the run drew those itself, the file also holds one that learnt from them: the `shipped` one.
    """
    state, info = read_tensors(path, "head")
    if shipped and SHIPPED in info:
        return restore_classifier(strip_prefix(f"{SHIPPED}.", state), info[SHIPPED])
    return restore_classifier({k: v for k, v in state.items() if not k.startswith(SHIPPED)}, info)
