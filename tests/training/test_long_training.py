"""Resuming, several processes, pretraining and end-to-end training."""

import copy

import pytest
import torch
from support import draw_picture

import pipeline
from pipeline.experiments.steps import finetune
from pipeline.store.artefacts import read_info, read_tensors
from pipeline.store.features import FeatureStore
from pipeline.training import checkpoints

STAGES = ("--dataset", "photos", "--recipe", "tiny-stages.toml")
FOSNET = ("--dataset", "photos", "--recipe", "tiny-fosnet.toml")
END_TO_END = (
    *FOSNET,
    "--set=end_to_end=true",
    "--set=default_head=ccg-bn",
    "--set=solver.max_iter=4",
)
END_TO_END += ("--set=joint_solver={max_iter=6, batch_size=4, iter_size=2, base_lr=0.01}",)
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


class Killed(BaseException):
    pass


def interrupt(project, monkeypatch, words, after):
    """Stop `finetune` just after it has saved that many snapshots."""
    save, saved = checkpoints.Checkpoints.save, []

    def save_then_die(*arguments):
        saved.append(save(*arguments))
        if len(saved) == after:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
        patch.setattr(checkpoints.Checkpoints, "save", save_then_die)
        project.ok("finetune", *words)


def weights(run, net="scene"):
    return read_tensors(run.net_path(net), "net")[0]


@pytest.mark.parametrize("setting", ["solver.type=AdamW", "solver.type=SGD", "precision=float16"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(project, monkeypatch, setting):
    words = (*STAGES, "--set", setting, "--set", "solver.max_iter=9")
    interrupt(project, monkeypatch, words, after=7)
    assert "did not finish" in project.fails("extract-features")
    assert "at step 7 of 9" in project.ok("finetune", *words).stderr
    resumed = project.run
    project.ok("finetune", *words, "--name", "unbroken", "--force")
    assert read_info(resumed.net_path("scene"), "net") == read_info(
        project.run.net_path("scene"), "net"
    )


def test_two_processes_take_up_one_process_s_run_and_reach_its_weights(project, monkeypatch):
    settings = ("solver.type=SGD", "solver.max_iter=6", "solver.batch_size=4", "solver.iter_size=2")
    words = (*STAGES, *(f"--set={setting}" for setting in settings))
    project.ok("finetune", *words, "--name", "alone")
    alone = weights(project.run)
    interrupt(project, monkeypatch, (*words, "--force"), after=2)
    _, errors = project.start("run", *words, "--force", launcher=TORCHRUN).communicate()
    assert "at step 2 of 6" in errors and "Traceback" not in errors, errors
    for name, value in weights(project.run).items():
        # Each process keeps batch norm's running figures from its own passes.
        if "running" not in name and "tracked" not in name:
            torch.testing.assert_close(value, alone[name], atol=1e-4, rtol=1e-3)
    folder = project.run.features_folder("scene")
    assert len(list(folder.glob("*.h5"))) >= 2
    assert sum(len(shard.hashes) for shard in FeatureStore(folder)._shards) == 66
    live = pipeline.Predictor.from_run().predict(pipeline.load_features("test").paths)
    assert all(row.error is None for row in live) and project.evaluate()["n_test"] == 18


def test_end_to_end_training_changes_both_nets_and_the_head(project, monkeypatch):
    before, train = {}, finetune._train_on_images

    def watched(run, net, objective, *rest):
        before.update({name: p.detach().clone() for name, p in objective.named_parameters()})
        return train(run, net, objective, *rest)

    monkeypatch.setattr(finetune, "_train_on_images", watched)
    project.ok("run", *END_TO_END, "--set=validation=0")  # so it cannot be undone
    run = project.run
    head = read_tensors(run.head_path("ccg-bn"), "head")[0]
    gate = "head.combine.convert.0.weight"
    assert not torch.equal(before[gate], head[gate])
    assert not torch.equal(
        before["nets.0.trunk.conv_stem.weight"], weights(run, "object")["trunk.conv_stem.weight"]
    )
    assert not torch.equal(
        before["nets.1.trunk.conv1.0.weight"], weights(run)["trunk.conv1.0.weight"]
    )
    trained = {name: head["trained"] for name, head in project.evaluate()["heads"].items()}
    assert (trained["ccg-bn"], trained["ccg"]) == ("end to end", "on stored features")
    variant = project.ok(
        "finetune", *END_TO_END, "--set=validation=0", "--set=heads.scene-svm.cost=3"
    )
    assert "Training" not in variant.stderr and project.run.joint_head_path.exists()


def test_end_to_end_training_keeps_global_statistics_and_is_undone_if_it_harms(
    project, monkeypatch
):
    before, train = {}, finetune.train

    def ruinous(job):
        if job.name != "end-to-end":
            return train(job)
        before.update(copy.deepcopy(job.objective.state_dict()))
        history, after = train(job), job.objective.state_dict()
        statistics = [name for name in before if name.endswith("running_var")]
        assert {name.split(".")[0] for name in statistics} == {"nets", "head"}
        assert all(torch.equal(before[name], after[name]) for name in statistics)
        after["head.classifier.bias"][0] = 1e4
        return history

    monkeypatch.setattr(finetune, "train", ruinous)
    result = project.ok("finetune", *END_TO_END, "--set=nets.scene.use_global_stats=true")
    assert "end-to-end keeps its starting weights" in result.stderr
    head = read_tensors(project.run.joint_head_path, "head")[0]
    assert torch.equal(head["classifier.bias"], before["head.classifier.bias"])


def test_end_to_end_training_resumes_exactly_and_runs_on_two_processes(project, monkeypatch):
    interrupt(project, monkeypatch, END_TO_END, after=4 + 3)
    assert "end-to-end at step 3 of 6" in project.ok("finetune", *END_TO_END).stderr
    resumed = project.run.record.nets
    project.ok("finetune", *END_TO_END, "--force")
    assert project.run.record.nets == resumed
    job = project.start("finetune", *END_TO_END, "--force", launcher=TORCHRUN)
    assert "Traceback" not in job.communicate()[1] and job.returncode == 0


def test_a_pretrained_net_feeds_fine_tuning_and_scl_is_logged_at_gamma_0(project):
    tiny = ("nets.scene.arch=test_resnet", "views={resize=72, crop=64}", "nets.scene.scl_gamma=0")
    tiny += ("solver={max_iter=2, batch_size=4, iter_size=2}",)
    output = project.ok("pretrain", "--dataset", "photos", *(f"--set={s}" for s in tiny)).stdout
    pretrained, info = read_tensors(project.run.net_path("scene"), "net")
    assert info["history"][-1]["scl"] > 0
    assert info["history"][-1]["loss"] == info["history"][-1]["cross_entropy"]
    path = output.removeprefix("scene: ").strip()
    words = (*FOSNET, "--weights", path, "--set=solver={max_iter=1, base_lr=1e-9}")
    assert "trained on this run's validation images" in project.fails("finetune", *words)
    project.ok("finetune", *words, "--set=validation=0")
    name = "trunk.layer4.0.conv1.weight"
    torch.testing.assert_close(weights(project.run)[name], pretrained[name])


def test_weights_that_have_seen_the_test_images_are_refused(project):
    words = ("--dataset", "photos/train", "--recipe", "tiny-stages.toml", "--set=solver.max_iter=1")
    project.ok("finetune", *words)
    first = project.run.net_path("scene")
    assert "this run's test images" in project.fails(
        "finetune", *words, "--split", 2, "--weights", first
    )


def test_a_start_with_other_data_keeps_the_snapshot(project, monkeypatch):
    interrupt(project, monkeypatch, STAGES, after=5)
    extra = draw_picture(project.folder / "photos/train/beach/extra.jpg", (1, 2, 3), 0)
    interrupt(project, monkeypatch, STAGES, after=2)
    extra.unlink()
    assert "at step 5 of 30" in project.ok("finetune", *STAGES).stderr


def test_repeating_an_interrupted_forced_run_keeps_its_fine_tune(project, monkeypatch):
    def killed(*_):
        raise Killed

    words = ("run", *STAGES, "--force", "--set=solver.max_iter=2")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("pipeline.experiments.steps.fit.fit_step", killed)
        project.ok(*words)
    assert "already fine-tuned" in project.ok(*words).stderr
    assert "Training scene" in project.ok(*words).stderr


def test_statistics_are_those_of_centre_crops_unless_the_published_ones_are_kept(project):
    words = (*STAGES, "--set=solver.max_iter=2", "--set=solver.batch_size=36")
    project.ok("finetune", *words, "--set=nets.scene.use_global_stats=true")
    state = weights(project.run)
    assert all(
        not v.any() for k, v in state.items() if k.startswith("trunk") and "running_mean" in k
    )
    project.ok("extract-features")
    centres = pipeline.load_features("train").arrays["scene.feature3"][:, 4]
    torch.testing.assert_close(
        state["standardisers.2.running_mean"], torch.from_numpy(centres.mean(0))
    )


def test_a_diverging_loss_stops_training_and_says_where(project):
    message = project.fails("finetune", *STAGES, "--set=solver={type='SGD', base_lr=1e30}")
    assert "diverged at step" in message and "base_lr" in message
