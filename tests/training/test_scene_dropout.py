"""What a fusion is given in training, when `scene_dropout` hides scene vectors."""

import pytest
import torch

from pipeline.config.schema import FusionTraining, Solver
from pipeline.heads.trained import HeadObjective, TrainedHead
from pipeline.runtime.device import seeded

ROWS, MEAN_SCENE = 4000, torch.tensor([-1.0, -2.0, -3.0])


class Recording(TrainedHead):
    def classify(self, *vectors):
        self.given = vectors
        return vectors[-1]


def given(share, n_inputs=2, at_score_level=False):
    """The vectors as they were stored, and as the head got them."""
    head = Recording(["object.feature", "scene.feature"][-n_inputs:])
    head.at_score_level = at_score_level
    solver = Solver(base_lr=1, max_iter=1, batch_size=ROWS)
    objective = HeadObjective(head, FusionTraining(solver=solver, scene_dropout=share), MEAN_SCENE)
    with seeded(0):
        stored = [torch.rand(ROWS, 3) for _ in head.inputs]
        objective([vector.clone() for vector in stored], torch.zeros(ROWS, dtype=torch.long))
    return stored, head.given


@pytest.mark.parametrize("share", [0, 0.3, 0.9])
def test_that_share_of_rows_gets_the_mean_scene_and_keeps_its_objects(share):
    (objects, scenes), (seen_objects, seen_scenes) = given(share)
    hidden = (seen_scenes == MEAN_SCENE).all(1)
    standard_error = (share * (1 - share) / ROWS) ** 0.5
    assert hidden.double().mean().item() == pytest.approx(share, abs=4 * standard_error)
    assert seen_scenes[~hidden].equal(scenes[~hidden]) and seen_objects.equal(objects)


@pytest.mark.parametrize("head", [{"n_inputs": 1}, {"at_score_level": True}])
def test_a_single_stream_and_the_scene_nets_scores_are_never_hidden(head):
    stored, seen = given(0.9, **head)
    assert all(map(torch.equal, stored, seen))
