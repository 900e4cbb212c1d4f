import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest
from support import TINTS, draw_picture

from pipeline.evaluation.metrics import mcnemar, paired_interval, wilson_interval

FROZEN = ("--recipe", "tiny-frozen.toml")


@pytest.mark.parametrize(("right", "total"), [(0, 7), (1, 1), (18, 18), (9, 18), (1211, 1340)])
def test_wilson_interval_is_scipys(right, total):
    expected = binomtest(right, total).proportion_ci(method="wilson")
    assert wilson_interval(right, total) == pytest.approx(100 * np.array(expected))


@pytest.mark.parametrize(("gained", "lost"), [(0, 6), (5, 5), (40, 23), (900, 1000)])
def test_mcnemar_is_the_binomial_test_of_the_rows_that_differ(gained, lost):
    assert mcnemar(gained, lost) == pytest.approx(binomtest(gained, gained + lost).pvalue)


@pytest.mark.parametrize(
    ("total", "gain", "loss"), [(30, 0.1, 0), (72, 0.02, 0.01), (1340, 0.03, 0.017)]
)
def test_paired_interval_holds_the_truth_in_95_of_100(total, gain, loss):
    draws = np.random.default_rng(0).multinomial(total, [gain, loss, 1 - gain - loss], 4000)
    ends = np.array([paired_interval(gained, lost, total) for gained, lost, _ in draws])
    truth = 100 * (gain - loss)
    assert np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) > 0.94
    assert np.ptp(ends, axis=1).mean() < 100 * 6 * np.sqrt((gain + loss + 2 / total) / total)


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
