"""Temperatures, and the threshold for pictures like the held-out ones."""

import numpy as np
import pytest
import torch

from pipeline.heads.calibration import fit_temperature, precision_bounds
from pipeline.heads.classifier import Classifier
from pipeline.methods.gms2f import ProductRule


def simulated(rows, seed):
    """Scores three times too sharp, and labels drawn from the true probabilities."""
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(rows, 6, generator=generator)
    return 3 * logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def test_calibration_finds_the_temperature_and_promises_no_certainty():
    assert fit_temperature(*simulated(5000, 0))[0] == pytest.approx(3, rel=0.06)
    scores, labels = torch.eye(2).repeat(5, 1), torch.tensor([0, 1] * 5)
    assert 0.9 < (scores / fit_temperature(scores, labels)[0]).softmax(1).max() < 0.97


def test_the_threshold_delivers_its_precision_on_new_rows():
    delivered = []
    new_scores, new_labels = simulated(20_000, 99)
    settings = ProductRule.Settings(kind="product", inputs=["a.logits"])
    for seed in range(10):
        classifier = Classifier(ProductRule(settings, [6], 6))
        scores, labels = simulated(1500, seed)
        classifier.calibrate(scores, torch.ones_like(scores), labels)
        threshold = classifier.threshold_for(0.95)
        confidence, answers = classifier({"a.logits": new_scores[:, None]})[0].max(1)
        kept = confidence >= threshold
        delivered.append((answers == new_labels)[kept].float().mean())
    assert sum(precision >= 0.95 for precision in delivered) >= 9 and np.mean(delivered) < 0.975


CURVES = {  # the true chance of being right, by confidence
    "flat just under the target": lambda confidence: np.full_like(confidence, 0.899),
    "flat below a sure top": lambda confidence: np.where(confidence > 0.99, 0.93, 0.895),
    "calibrated": lambda confidence: confidence,
}


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("rows", [100, 600])
def test_the_bound_holds_its_level(curve, rows):
    random, trials, failures = np.random.default_rng(0), 600, 0
    population = np.sort(random.beta(2, 0.5, 100_000))[::-1]
    precision_above = CURVES[curve](population).cumsum() / np.arange(1, len(population) + 1)
    for _ in range(trials):
        drawn = random.integers(len(population), size=rows)
        correct = random.random(rows) < CURVES[curve](population[drawn])
        thresholds, bounds = precision_bounds(population[drawn], correct)
        if bounds[0] >= 0.9:
            last_kept = np.count_nonzero(population >= thresholds[bounds >= 0.9][-1]) - 1
            failures += precision_above[last_kept] < 0.9
    assert failures / trials <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / trials)


def test_29_right_answers_support_a_precision_of_90():
    best = [precision_bounds(np.linspace(0.99, 1, n), np.ones(n, bool))[1][0] for n in (28, 29)]
    assert best[0] < 0.9 <= best[1]
