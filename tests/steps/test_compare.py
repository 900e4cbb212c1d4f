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
