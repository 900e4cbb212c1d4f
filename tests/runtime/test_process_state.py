"""Library calls leave the process as they found it. Compiling is checked with the engine."""

import pytest
import timm  # noqa: F401 (what other libraries set on import is not ours)
import torch
from data_fixtures import serving
from process_state import process_left_as_found
from sklearn.pipeline import make_pipeline

import pipeline
from pipeline.downloads.hub_client import contacting
from pipeline.estimators import FeatureExtractor, LinearSVM
from pipeline.runtime.device import seeded


@pytest.fixture(autouse=True)
def two_cores():
    """With one, a call that left one thread behind would pass."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_fine_tuning_extracting_fusing_and_evaluating(project):
    brief = ("--set=solver.max_iter=2", "--set=views.count=1")
    with process_left_as_found():
        project.ok("finetune", "--dataset", "photos", "--recipe", "tiny-stages.toml", *brief)
        for step in ("extract-features", "svm", "fuse", "evaluate"):
            project.ok(step)


def test_predicting_and_the_estimators(finished):
    finished("tiny-frozen")
    with process_left_as_found():
        test = pipeline.load_features("test")
        pipeline.Predictor.from_run().save("model.safetensors")
        batches = pipeline.Predictor.load("model.safetensors").predict_batches(test.paths)
        next(batches)  # a generator that is left waiting must hold nothing either
        extractor = FeatureExtractor("test_resnet", weights="scratch", views={"crop": 32})
        make_pipeline(extractor, LinearSVM(random_state=None)).fit(test.paths, test.labels)
    batches.close()


def test_a_request_to_the_hub(monkeypatch):
    with serving(monkeypatch) as server:
        with process_left_as_found(), pytest.raises(pipeline.UserError), contacting("a/b") as hub:
            hub.dataset_info("a/b")
        assert server.requests and all("a/b" in path for path in server.requests)


def test_a_seeded_block_draws_what_manual_seed_would():
    with process_left_as_found(), seeded(7):
        inside = torch.rand(3)
    assert inside.equal(torch.rand(3, generator=torch.Generator().manual_seed(7)))


def test_the_check_itself_can_fail(monkeypatch):
    with pytest.raises(AssertionError, match=r"generator.*A_SETTING"), process_left_as_found():
        torch.rand(1)
        monkeypatch.setenv("A_SETTING", "1")
