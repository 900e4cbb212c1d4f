import csv
import io
import re
import statistics
from pathlib import Path

import pytest
from support import TINTS, draw_picture

from pipeline.config.loading import load_recipe
from pipeline.experiments.evaluation.departures import recipe_departures
from pipeline.experiments.evaluation.papers import TABLES, paper_figures
from pipeline.experiments.reproduce.table import Overrides, lay_out, runs_needed
from pipeline.experiments.reproduce.table import our_figures as figures_of
from pipeline.experiments.workspace import Workspace, recipe_of
from pipeline.nets.caffe.definition import published_definition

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
    assert "needs 21 run(s)" in plan and "hf:1aurent/SUN397, 39.5 GB" in plan
    assert "googlenet-places205" in plan and "70,000 steps of 20" in plan
    assert not Workspace().folder.exists()
    # 920,000 steps of 20 and 449,000 images of ten views, at 3.4 GFLOP a pass (0.25 for LRN).
    tflop = float(re.search(r"([\d,.]+) TFLOP", plan)[1].replace(",", ""))
    assert tflop == pytest.approx((3 * 920_000 * 20 + 449_000 * 10) * 3.4e-3, rel=0.05)


@pytest.mark.parametrize(
    ("weights", "cause"), [("gone.pth", "No weights gone.pth"), ("object.safetensors", "not fit")]
)
def test_a_dry_run_refuses_weights_that_are_missing_or_of_another_net(project, weights, cause):
    assert cause in project.fails("reproduce", *STAGES, "--weights", weights, "--dry-run")


def test_departures_name_what_a_scene_net_lacks_and_a_prototxts_dropout(tmp_path):
    sets = ["nets.scene.scl_gamma=0", "nets.scene.partial_conv=false"]
    paper = load_recipe("fosnet")
    assert list(recipe_departures(load_recipe("fosnet", sets=sets), paper, ["scene"]))[:2] == [
        "method: scene has no scene coherence loss",
        "method: scene has no partial convolution",
    ]
    assert not any("method" in line for line in recipe_departures(paper, paper, ["scene"]))
    for ratio, expected in ((0.5, []), (0.7, ["dropout [0.7, 0.7, 0.7]"])):
        definition = published_definition("googlenet")
        text = re.sub(r"dropout_ratio: [\d.]+", f"dropout_ratio: {ratio}", definition.text)
        (file := tmp_path / f"{ratio}.prototxt").write_text(text)
        ours = load_recipe("gms2f", sets=[f"nets.scene.arch={file}"])
        lines = " ".join(recipe_departures(ours, load_recipe("gms2f"), ["s1"]))
        assert re.findall(r"dropout \[.*?\]", lines) == expected


def test_two_processes_make_a_tables_runs_together(project):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    words = ("reproduce", *STAGES, "--seeds", "0-1", "--set=solver.max_iter=1", "--format", "csv")
    job = project.start(*words, "--set=heads.model-f.solver=gram", launcher=launcher.split())
    table, errors = job.communicate()
    assert job.returncode == 0, errors
    rows = list(csv.DictReader(io.StringIO(table)))
    assert len(rows) == 15 and {(row["status"], row["runs"]) for row in rows} == {("done", "2")}
    assert errors.count("The table needs") == 1


def printed_rows(shared, number):
    """The rows of a table in FOSNet's text: their words, and their figures from left to right."""
    text = (shared / "papers" / "fosnet.txt").read_text(encoding="utf-8")
    table = re.split(r"^TABLE ", text, flags=re.M)[number].split("\n\n")[1]
    rows = [re.split(r"\t(?=\d\d\.\d)", line) for line in table.splitlines()]
    return [(words, [float(x.split("\t")[0]) for x in rest]) for words, *rest in rows if rest]


def our_figures(number, key):
    entries = TABLES[f"fosnet-{number}"].entries
    figures = {key(e): [e.top1] if e.top5 is None else [e.top1, e.top5] for e in entries}
    assert len(figures) == len(entries)
    return figures


def head_named(words, score_level):
    """Our name for a fusion as the paper prints it, such as "CCM-BN with ReLU [9]"."""
    name = re.search(r"Sum|Concat|CC[MG](-CCG)?(-BN)?", words)[0].lower()
    return f"score-{name}" if score_level else name


@pytest.mark.parametrize("number", [1, 2, 3])
def test_each_row_of_the_comparisons_is_the_papers(shared, number):
    printed = {}
    for words, figures in printed_rows(shared, number):
        if words.startswith("SE-ResNeXt-101"):
            printed["scene", "SCL" in words] = figures
        elif "FOSNet" in words:
            head = head_named(words, words.startswith("score"))
            printed[f"{head}-bn" if "ccg" in head else head, True] = figures
    ours = our_figures(number, lambda entry: (entry.head, entry.variant.scl_gamma > 0))
    assert list(ours.items()) == list(printed.items())


@pytest.mark.parametrize(
    ("number", "gammas"), [(4, [(0, 10, 1), (0.1, 0.01, 0.001)]), (5, [(0, 1)])]
)
def test_each_cell_of_the_scl_ablations_is_the_papers(shared, number, gammas):
    printed = {
        (gamma, "Partial" in words): figures[2 * column : 2 * column + 2]
        for row, (words, figures) in enumerate(printed_rows(shared, number))
        for column, gamma in enumerate(gammas[row // 2])
    }
    assert our_figures(number, lambda e: (e.variant.scl_gamma, e.variant.partial_conv)) == printed


def test_each_cell_of_the_fusion_ablation_is_the_papers(shared):
    columns = [("resnet18", 0), ("resnet18", 1), ("resnet50", 0), ("resnet50", 1)]
    printed, score_level = {}, False
    for words, figures in printed_rows(shared, 6):
        score_level |= words.startswith("Score")
        head = "scene" if "Baseline" in words else head_named(words, score_level)
        printed |= {(head, *where): figures[2 * n : 2 * n + 2] for n, where in enumerate(columns)}
    assert our_figures(6, lambda e: (e.head, e.backbone, e.variant.scl_gamma)) == printed


def test_gms2fs_stated_figures_belong_to_their_datasets():
    """The abstract gives Model-S as 92.90%, 79.63% and 64.06%, in this order."""
    datasets = ("scene15", "mit67", "sun397")
    assert [paper_figures("gms2f", name)["model-s"] for name in datasets] == [92.90, 79.63, 64.06]


def test_a_run_is_shown_beside_the_full_method_on_its_own_dataset():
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
    overrides = Overrides("sample", recipe="fosnet-cpu")
    blocks = lay_out("fosnet-6", overrides)
    assert [request.sets for request in runs_needed(blocks)] == [
        ("nets.scene.scl_gamma=0",),
        ("nets.scene.scl_gamma=1",),
    ]
    assert [bool(runs_needed([block])) for block in blocks] == [True, True, False, False]


@pytest.mark.parametrize("name", ["gms2f", "fosnet"])
def test_a_linear_probe_is_a_departure(name):
    paper = load_recipe(name)
    for probe in ("true", "false"):
        ours = load_recipe(name, sets=[f"nets.scene.linear_probe={probe}"])
        lines = " ".join(recipe_departures(ours, paper, ours.heads))
        assert lines.count("linear_probe") == (probe == "true")


def test_departures_are_from_each_tables_own_protocol(project):
    crops = "augmentation: scene has random crops of the resized image, not of the original"
    assert departures(project, "fosnet-4") == [crops]
    subjects = {line.split()[1] for line in departures(project, "fosnet-6")}
    assert subjects == {"object", "scene", "ccm-ccg-bn"}
    lines = departures(project, "fosnet-6", "--dataset", "photos", "--recipe", "fosnet-cpu")
    assert "net: object is resnet50, not resnet18" in lines
    assert not any(re.search("end to end|scl_gamma|partial_conv|net: scene", x) for x in lines)
    assert departures(project, "gms2f", "--dataset", "scene15", "--splits", "1,4")[0].startswith(
        "split: number 1, 4 alone"
    )


def test_a_gap_needs_the_papers_dataset_and_every_run():
    row = lay_out("gms2f", Overrides("scene15", splits=[1, 2]))[0].rows["Model-S"]
    scores = [{"top1": 91.0, "top5": 99.0}, {"top1": 92.0, "top5": 99.0}]
    assert figures_of(row, scores, "scene15")["gap"] == pytest.approx(-1.4)
    assert "gap" not in figures_of(row, scores, "photos")
    assert figures_of(row, scores[:1], "scene15") == {}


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
    run = Workspace().runs()[0]
    fitted = len(set(run.heads_of("fuse")) & set(run.fitted_heads()))
    assert f"fuse has fitted {fitted} of {len(run.heads_of('fuse'))}" in project.ok("status").stdout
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
