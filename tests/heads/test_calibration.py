"""Temperatures, and the threshold for pictures like the held-out ones."""

import numpy as np
import pytest
import torch

from pipeline.heads.calibration import fit_temperature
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
        kept = confidence >= threshold.confidence
        assert kept.float().mean() == pytest.approx(threshold.coverage, abs=0.04)
        delivered.append((answers == new_labels)[kept].float().mean())
    assert sum(precision >= 0.95 for precision in delivered) >= 9 and np.mean(delivered) < 0.975
