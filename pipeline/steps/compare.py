"""Whether one head or run is better than another, judged image by image."""

from dataclasses import dataclass

import numpy as np

from pipeline.evaluation.metrics import mcnemar, paired_interval, wilson_interval
from pipeline.runtime.errors import UserError
from pipeline.steps.dataset import current_split
from pipeline.steps.results import Results
from pipeline.store.artefacts import Info
from pipeline.store.run import Run
from pipeline.store.workspace import Workspace


@dataclass(frozen=True)
class _Answers:
    run: str
    head: str
    images: list[tuple[bytes, str]]  # content hash and class name, sorted
    correct: np.ndarray  # in that order

    def summary(self) -> Info:
        right, total = int(self.correct.sum()), len(self.correct)
        return {
            "run": self.run,
            "head": self.head,
            "top1": 100 * right / total,
            "top1_interval": wilson_interval(right, total),
        }


def compare(first: str, second: str, run_name: str | None = None) -> Info:
    """Two heads' accuracies on one test set, their difference, its interval and McNemar's p.

    Args:
        first, second: each is HEAD, RUN or RUN:HEAD. The difference is second minus first.
        run_name: the run of a bare HEAD; by default the current run.
    """
    sides = [_resolve(text, Workspace(), run_name) for text in (first, second)]
    a, b = (_answers(*side) for side in sides)
    if a.images != b.images:
        raise UserError(
            f"Runs {a.run} and {b.run} have different test sets ({len(a.images)} and "
            f"{len(b.images)} images, {len(set(a.images) & set(b.images))} in common): "
            "compare runs of one dataset and split."
        )
    gained, lost = int((b.correct & ~a.correct).sum()), int((a.correct & ~b.correct).sum())
    return {
        "a": a.summary(),
        "b": b.summary(),
        "n_test": len(a.images),
        "only_a_right": lost,
        "only_b_right": gained,
        "difference": 100 * (gained - lost) / len(a.images),
        "difference_interval": paired_interval(gained, lost, len(a.images)),
        "p_value": mcnemar(gained, lost),
    }


def _resolve(text: str, workspace: Workspace, run_name: str | None) -> tuple[Run, str]:
    name, colon, head = text.partition(":")
    if colon or name in (run.name for run in workspace.runs()):
        run = workspace.open(name)
        return run, run.require_head(head)
    run = workspace.open(run_name)
    if text not in run.recipe.heads:
        raise UserError(
            f"{text} is neither a run (see: pipeline status) nor a head of {run.name}: "
            f"{', '.join(run.recipe.heads)}."
        )
    return run, run.require_head(text)


def _answers(run: Run, head: str) -> _Answers:
    split = current_split(run)
    if not (test := split.test):
        raise UserError(f"Run {run.name} has no test images: give its dataset a test part.")
    correct = Results(run, split).log_probabilities(head).argmax(1) == test.labels
    names = [split.classes[label] for label in test.labels]
    images = list(zip(test.hashes.tolist(), names, strict=True))
    order = sorted(range(len(images)), key=images.__getitem__)
    return _Answers(run.name, head, [images[row] for row in order], correct[order])
