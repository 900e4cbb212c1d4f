import csv
import json
from pathlib import Path

import pytest
from support import TINTS, draw_picture

FROZEN = ("--recipe", "tiny-frozen.toml")


def compared(project, *words):
    return json.loads(project.ok("compare", "--json", *words).stdout)


def test_heads_and_runs_are_compared_with_evaluates_figures(finished):
    project = finished("tiny-stages")
    heads, name = project.evaluate()["heads"], project.run.name
    result = compared(project, "s1", name)
    assert result["b"]["head"] == "model-s"
    assert result["a"]["top1_interval"] == heads["s1"]["top1_interval"]
    assert result["difference"] == pytest.approx(heads["model-s"]["top1"] - heads["s1"]["top1"])
    assert compared(project, f"{name}:model-s", "s1")["only_a_right"] == result["only_b_right"]
    assert "p = 1\n" in project.ok("compare", "s2", "s2").stdout
    assert "{:.1f} to {:.1f}".format(*heads["s1"]["top1_interval"]) in project.ok("evaluate").stdout
    assert "neither a run" in project.fails("compare", "s1", "s9")
    assert "no run other" in project.fails("compare", "s1", "other:s1")


def test_rows_are_paired_by_content_and_other_test_sets_are_refused(project):
    draw_picture(Path("photos/test/beach/odd.jpg"), TINTS["forest"], 99)
    files = sorted(Path("photos").rglob("*.jpg"), reverse=True)
    rows = [[str(file), "/".join(file.parts[2:-1]), file.parts[1]] for file in files]

    def run_listed(name):
        lines = ["path,label,split", *map(",".join, rows)]
        Path(f"{name}.csv").write_text("\n".join(lines))
        project.ok("run", "--dataset", f"{name}.csv", *FROZEN, "--name", name)

    project.ok("run", "--dataset", "photos", *FROZEN, "--name", "folders")
    run_listed("reversed")
    result = compared(project, "folders:both", "reversed:both")
    assert result["a"]["top1"] < 100
    assert (result["n_test"], result["only_a_right"], result["only_b_right"]) == (19, 0, 0)

    rows[-1][1] = "forest"
    run_listed("relabelled")
    assert "different test sets (19 and 19 images, 18 in common)" in project.fails(
        "compare", "folders", "relabelled"
    )


def test_a_sweep_is_one_table_with_a_row_for_each_variant(finished):
    project = finished("tiny-stages")
    base, brief = project.run.name, ("--set", "solver.max_iter=2")
    stages = ("--dataset", "photos", "--recipe", "tiny-stages.toml", *brief)
    for name, words in {"b0": (), "b1": ("--seed", 1)}.items():
        project.ok("finetune", *stages, "--name", name, *words)
        project.ok("extract-features")
    top1 = {n: project.evaluate("--run", n)["heads"]["s3"]["top1"] for n in (base, "b0", "b1")}

    result = compared(project, f"{base}:s3", "b?:s3", "b0:s3")
    first, second = result["rows"]
    assert result["settings"] == ["nets.scene.solver.max_iter"]
    assert [run["run"] for run in second["runs"]] == ["b0", "b1"]
    assert second["top1"] == pytest.approx((top1["b0"] + top1["b1"]) / 2)
    assert second["top1_sd"] == pytest.approx(abs(top1["b0"] - top1["b1"]) / 2**0.5)
    assert second["against_first"]["difference"] == pytest.approx(second["top1"] - top1[base])
    assert first["against_first"] is None

    words = ("compare", f"{base}:s3", "b?:s3", "--format")
    rows = list(csv.DictReader(project.ok(*words, "csv").stdout.splitlines()))
    assert [row["nets.scene.solver.max_iter"] for row in rows] == ["30", "2"]
    assert "| 2: s3 | 2 | 2 |" in project.ok(*words, "markdown").stdout
    assert r"max\_iter" in project.ok(*words, "latex").stdout
    assert "2: b0, b1" in project.ok(*words, "text").stdout

    pair, table = compared(project, "s1", "s3"), compared(project, "s1", "s3", "s2")
    for key in ("difference", "difference_interval", "p_value"):
        assert table["rows"][1]["against_first"][key] == pytest.approx(pair[key])
    assert "no run z*" in project.fails("compare", "z*:s3")
    assert "Head model-f is missing" in project.fails("compare", "s1", "s2", "model-f")
