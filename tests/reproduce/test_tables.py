import csv
import io
import re
import statistics
from pathlib import Path

import pytest
from support import TINTS, draw_picture

from pipeline.evaluation.papers.figures import TABLES, paper_figures
from pipeline.reproduce.aggregate import Cell
from pipeline.reproduce.layout import Overrides, lay_out, runs_needed
from pipeline.steps.requests import recipe_of
from pipeline.store.workspace import Workspace

STAGES = ("gms2f", "--dataset", "photos", "--recipe", "tiny-stages.toml")
FUSIONS = ("fosnet-6", "--dataset", "photos", "--recipe", "tiny-fosnet.toml")


def rows_of(project, *words):
    text = project.ok("reproduce", *words, "--format", "csv").stdout
    return list(csv.DictReader(io.StringIO(text)))


def statuses(project, *words):
    return {row["status"] for row in rows_of(project, *words, "--no-run")}


def departures(project, *words):
    return list(filter(None, rows_of(project, *words, "--no-run")[0]["departures"].split(" | ")))


def test_tables_are_listed_and_a_dry_run_only_plans(project):
    listed = project.ok("reproduce").stdout.splitlines()
    assert [line.split()[0] for line in listed] == ["gms2f", *(f"fosnet-{n}" for n in range(1, 7))]
    plan = project.ok("reproduce", "gms2f", "--dry-run").stdout
    assert "needs 21 run(s)" in plan and "SUN397.tar.gz, 39 GB" in plan
    assert "googlenet-places205" in plan and "70,000 steps of 20" in plan
    assert not Workspace().folder.exists()


def test_the_figures_are_the_papers(shared):
    text = (shared / "papers" / "fosnet.txt").read_text(encoding="utf-8")
    for number, part in enumerate(re.split(r"^TABLE ", text, flags=re.M)[1:], 1):
        printed = [float(word) for word in re.findall(r"\t(\d\d\.\d+)", part)]
        entries = TABLES[f"fosnet-{number}"].entries
        ours = [figure for e in entries for figure in (e.top1, e.top5) if figure]
        assert sorted(ours) == sorted(printed[-len(ours) :])
    assert paper_figures("fosnet", "places365-challenge")["scene"] == 59.80
    assert paper_figures("fosnet", "places365") == {}


def test_the_ablations_follow_the_paper_and_share_their_nets():
    def scene_nets(table):
        recipes = list(map(recipe_of, runs_needed(lay_out(table, Overrides()))))
        assert all(recipe.views.count == 1 and not recipe.end_to_end for recipe in recipes)
        return [recipe.nets["scene"] for recipe in recipes]

    fourth, fifth, sixth = (scene_nets(f"fosnet-{number}") for number in (4, 5, 6))
    assert (len(fourth), len(fifth), len(sixth)) == (12, 4, 4)
    assert {net.weights for net in fourth + fifth} == {"scratch"}
    assert all(net in fourth + fifth and not net.partial_conv for net in sixth)


def test_a_swapped_recipe_changes_only_in_the_tables_variables():
    overrides = Overrides("sample", recipe="fosnet-cpu", sets=("views.count=2",))
    blocks = lay_out("fosnet-6", overrides)
    assert [request.sets for request in runs_needed(blocks)] == [
        ("nets.scene.scl_gamma=0", "nets.scene.partial_conv=false"),
        ("nets.scene.partial_conv=false",),
    ]
    assert [bool(runs_needed([block])) for block in blocks] == [True, True, False, False]


def test_departures_are_from_each_tables_own_protocol(project):
    assert departures(project, "fosnet-4") == []
    assert {line.split()[1] for line in departures(project, "fosnet-6")} == {"object"}
    lines = departures(project, "fosnet-6", "--dataset", "photos", "--recipe", "fosnet-cpu")
    assert "net: object is resnet50, not resnet18" in lines
    assert not any(re.search("end to end|scl_gamma|partial_conv|net: scene", x) for x in lines)
    assert departures(project, "gms2f", "--dataset", "scene15", "--splits", "1,4")[0].startswith(
        "split: number 1, 4 alone"
    )


def test_a_gap_needs_the_papers_dataset_and_every_run():
    row = lay_out("gms2f", Overrides("scene15", splits=[1, 2]))[0].rows["Model-S"]
    scores = [{"top1": 91.0}, {"top1": 92.0}]
    assert Cell(row, scores).gap("scene15") == pytest.approx(-1.4)
    assert Cell(row, scores).gap("photos") is None
    assert Cell(row, scores[:1]).gap("scene15") is None


def test_missing_runs_are_made_and_finished_ones_are_left_alone(finished):
    project = finished("tiny-stages")
    first, written = project.run, project.run.record_path.stat().st_mtime_ns
    assert statuses(project, *STAGES, "--seeds", "0-1") == {"not run"}
    row = next(r for r in rows_of(project, *STAGES, "--seeds", "0-1") if r["head"] == "s1")
    both = [project.evaluate("--run", run.name)["heads"]["s1"] for run in Workspace().runs()]
    top1 = [head["top1"] for head in both]
    assert (row["runs"], row["gap"], row["paper_dataset"]) == ("2", "", "scene15")
    assert float(row["top1"]) == pytest.approx(statistics.mean(top1), abs=1e-3)
    assert float(row["top1_sd"]) == pytest.approx(statistics.stdev(top1), abs=1e-3)
    assert project.run.name == first.name and first.record_path.stat().st_mtime_ns == written
    assert "Run:" not in project.ok("reproduce", *STAGES, "--seeds", "0,1").stderr


def test_a_run_is_known_by_content_and_not_after_a_change(finished):
    project = finished("tiny-stages")
    Path("alias").symlink_to("photos")
    assert statuses(project, "gms2f", "--dataset", "./alias/", *STAGES[3:]) == {"done"}

    recipe = Path("tiny-stages.toml")
    stated = recipe.read_text()
    recipe.write_text(stated.replace("max_iter = 30", "max_iter = 2"))
    assert statuses(project, *STAGES) == {"not run"}
    assert "--force" in project.fails("reproduce", *STAGES)
    assert {row["status"] for row in rows_of(project, *STAGES, "--force")} == {"done"}

    project.ok("svm", "--cost", 5)
    assert statuses(project, *STAGES) == {"not run"}
    project.ok("svm")
    assert statuses(project, *STAGES) == {"done"}
    draw_picture(Path("photos/test/beach/new.jpg"), TINTS["beach"], 7)
    assert statuses(project, *STAGES) == {"not run"}


def test_another_backbone_gets_its_own_blocks_and_only_the_tables_heads(project):
    brief = ("--set", "solver.max_iter=2", "--set", "fusion.solver.max_iter=2")
    rows = rows_of(project, *FUSIONS, *brief)
    done = [row for row in rows if row["status"] == "done"]
    assert (len(rows), len(done)) == (72, 24)
    assert all(row["block"].startswith("test_resnet") and not row["paper_top1"] for row in done)
    assert done[0]["departures"].count("orthogonal") == 1
    assert [len(run.fitted_heads()) for run in Workspace().runs()] == [12, 12]
    assert Workspace().current() == (None, None)


def test_names_stay_text(project):
    name = "=a_b&c|<i>%"
    Path("photos").rename(name)
    words = ("reproduce", "gms2f", "--dataset", name, *STAGES[3:], "--no-run", "--format")
    assert rows_of(project, *words[1:-1])[0]["dataset"] == f"'{name}"
    assert r"(=a\_b\&c\|\<i\>%)" in project.ok(*words, "markdown").stdout
    assert r"(=a\_b\&c\textbar{}\textless{}i\textgreater{}\%)" in project.ok(*words, "latex").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("fosnet-7",), "Choose from: gms2f"),
        (("gms2f", "--root", "."), "--dataset"),
        (("gms2f", "--splits", "3-1"), "1-3"),
        ((*STAGES, "--splits", "2"), "no split 2"),
        (("gms2f", "--recipe", "tiny-frozen.toml"), "none of this table's heads"),
        (("fosnet-4", "--recipe", "tiny-stages.toml"), "fosnet-cpu"),
        ((*FUSIONS, "--set", "nets.scene.scl_gamma=3"), "itself sets"),
    ],
)
def test_mistakes_are_named(project, words, cause):
    assert cause in project.fails("reproduce", *words, "--no-run")
