"""Curves and `status` while a net trains, and across a resume."""

import csv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline.experiments.workspace import Workspace
from pipeline.runtime.console import duration
from pipeline.store.artefacts import read_info
from pipeline.training import checkpoints, loop, monitor

WORDS = ("finetune", "--dataset", "photos", "--recipe", "tiny-stages.toml", "--name", "a")
WORDS += ("--set", "solver.max_iter=10")


class Killed(BaseException):
    pass


def curve():
    with (Workspace().run("a").curves_folder / "scene.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def test_a_live_run_shows_its_step_and_a_resumed_one_has_each_point_once(project, monkeypatch):
    update, seen = loop._update, {}
    events = EventAccumulator(str(Workspace().run("a").curves_folder / "scene"))

    def watched(job, optimizer, scaler, step):
        patch.setattr(checkpoints, "SECONDS_BETWEEN", 0 if step < 3 else 1e9)
        if step == 6:
            seen["curve"], seen["status"] = curve(), project.ok("status").stdout
            seen["events"] = [event.step for event in events.Reload().Scalars("loss")]
            seen["refusals"] = project.fails("evaluate"), project.fails("svm", "--run", "a")
            raise Killed
        update(job, optimizer, scaler, step)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(monitor, "SECONDS_BETWEEN_REPORTS", 0)
        patch.setattr(loop, "_update", watched)
        project.ok(*WORDS)
    assert [point["step"] for point in seen["curve"]] == seen["events"] == [1, 2, 3, 4, 5, 6]
    assert "finetune running" in seen["status"] and "step 6 of 10, about" in seen["status"]
    assert "did not finish" not in seen["status"] and "pipeline finetune" not in seen["status"]
    assert all("wait for it" in refusal for refusal in seen["refusals"])
    stopped = project.ok("status").stdout
    assert "did not finish" in stopped and "step" not in stopped

    assert "at step 3 of 10" in project.ok(*WORDS).stderr
    history = read_info(project.run.net_path("scene"), "net")["history"]
    assert curve() == history and len(history) == 10 and "val_accuracy" in history[-1]
    for reader in (events, EventAccumulator(events.path)):  # one left open, and a new one
        losses = reader.Reload().Scalars("loss")
        assert [event.step for event in losses] == list(range(1, 11))
        assert [event.value for event in losses] == pytest.approx([p["loss"] for p in history])


def test_a_run_is_live_before_it_has_a_record(project):
    workspace = Workspace()
    run = workspace.run("early")
    with workspace.claiming(run), workspace.making(run, "pipeline finetune"):
        assert project.ok("status").stdout == "Run early is under way: wait for it.\n"


def test_time_left_is_rounded():
    shown = [duration(seconds) for seconds in (0.2, 100, 3590, 7500)]
    assert shown == ["about 1 s", "about 2 min", "about 1 h 0 min", "about 2 h 5 min"]
