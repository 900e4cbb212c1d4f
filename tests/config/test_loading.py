"""Recipes, overrides and Caffe's solver files."""

from pathlib import Path

import pytest

from pipeline.config.loading import load_recipe, recipe_names
from pipeline.experiments.evaluation.departures import recipe_departures
from pipeline.experiments.record import Request
from pipeline.runtime.errors import UserError

PROTOTXT = """# fine-tuning
net: "models/train_val.prototxt"
test_iter: 100 test_interval: 500
base_lr: 0.001
lr_policy: "multistep"
stepvalue: 10
stepvalue: 20
gamma: 0.1
max_iter: 30
iter_size: 2
momentum: 0.9
weight_decay: 5e-4
clip_gradients: -1
snapshot_prefix: "out"
solver_mode: GPU
"""


def solver(*sets, recipe="gms2f", dataset=""):
    return load_recipe(recipe, dataset, sets).nets["scene"].solver


@pytest.mark.parametrize("name", recipe_names())
@pytest.mark.parametrize("dataset", ["mit67", "sun397", "photos"])
def test_every_recipe_is_valid_on_every_dataset(name, dataset):
    assert load_recipe(name, dataset).description


def test_only_the_recipe_that_follows_caffe_ignores_colour_profiles():
    ignoring = [name for name in recipe_names() if not load_recipe(name).views.colour_profiles]
    assert ignoring == ["gms2f"]


@pytest.mark.parametrize("name", ["gms2f", "fosnet"])
@pytest.mark.parametrize("profiles", ["true", "false"])
def test_colour_profiles_are_no_departure_from_a_paper(name, profiles):
    def views(*sets):
        lines = recipe_departures(load_recipe(name, sets=sets), load_recipe(name), [])
        return [line for line in lines if line.startswith("views:")]

    assert views(f"views.colour_profiles={profiles}") == []
    assert len(views(f"views.colour_profiles={profiles}", "views.count=2")) == 1


def test_the_papers_schedule_depends_on_the_dataset_and_set_overrules_it():
    assert [solver(dataset=name).max_iter for name in ("scene15", "sun397")] == [20_000, 70_000]
    assert solver("solver.max_iter=20", dataset="sun397").max_iter == 20
    assert solver("solver.epochs=2").max_iter is None
    assert solver("solver.max_iter=5", recipe="gms2f-resnet18").epochs is None


@pytest.mark.parametrize("saved", [PROTOTXT, "\ufeff" + PROTOTXT.replace("\n", "\r\n")])
def test_a_solver_prototxt_takes_the_solvers_place(tmp_path, saved):
    (tmp_path / "solver.prototxt").write_text(saved, encoding="utf-8", newline="")
    (tmp_path / "mine.toml").write_text('extends = "gms2f"\nnets.scene.solver = "solver.prototxt"')
    found = solver(f"solver={tmp_path / 'solver.prototxt'}", recipe="gms2f-resnet18")
    assert found == solver(recipe=str(tmp_path / "mine.toml"))
    assert found.stated() == {
        "base_lr": 0.001,
        "lr_policy": "multistep",
        "gamma": 0.1,
        "stepvalue": [10, 20],
        "max_iter": 30,
        "momentum": 0.9,
        "weight_decay": 0.0005,
        "iter_size": 2,
        "batch_size": 20,
    }


@pytest.mark.parametrize(("line", "cause"), [('type: "Adam"', "only SGD"), ("bse_lr: 1", "bse_lr")])
def test_a_solver_that_cannot_be_followed_is_refused(tmp_path, line, cause):
    (tmp_path / "solver.prototxt").write_text(PROTOTXT + line)
    with pytest.raises(UserError, match=cause):
        solver(f"solver={tmp_path / 'solver.prototxt'}")


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("solver.max_itr=2", "nets.scene.solver.max_itr: unknown key"),
        ("solver.base_lr=fast", "base_lr"),
        ("solver.base_lr=nan", "finite"),
        ("views.count=3", "1, 2 or 10"),
        ("views.crop=300", "crop must not exceed"),
        ("default_head=best", "not among the heads"),
        ("folds=5", "use validation"),
        ("nets=3", "nets"),
        ("max_iter", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_named(assignment, cause):
    with pytest.raises(UserError, match=cause):
        solver(assignment)


@pytest.mark.parametrize(
    "text", ["datasets = 1", "nets = 1", "nets.a = 1", "extends = 'mine.toml'", "a ="]
)
def test_a_malformed_recipe_is_named(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError):
        load_recipe(str(tmp_path / "mine.toml"), sets=["solver.max_iter=1"], weights="scratch")


def test_a_recipe_as_windows_saves_it(tmp_path):
    text = (Path(__file__).parents[1] / "recipes/tiny-stages.toml").read_text()
    path = tmp_path / "mine.toml"
    path.write_text(text)
    clean = load_recipe(str(path))
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(str(path)) == clean
    path.write_text(text, encoding="utf-16")
    with pytest.raises(UserError, match="save it as UTF-8"):
        load_recipe(str(path))


def test_variants_get_names_of_their_own():
    variants = [{}, {"split": 2}, {"seed": 1}, {"weights": "a/w.pth"}, {"weights": "b/w.pth"}]
    variants += [
        {"sets": ["a.k=1"]},
        {"sets": ["b.k=1"]},
        {"sets": ["k=1", "k=2"]},
        {"sets": ["k=2", "k=1"]},
    ]
    names = [Request(dataset="d", recipe="gms2f", **variant).run_name("d") for variant in variants]
    assert names[0] == "d-split1-gms2f" and len(set(names)) == len(names)
