import ctypes
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from liblinear import liblinearutil
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from pipeline.heads.svm import (
    Hyperplanes,
    active_set,
    blas_threads,
    fit_one_vs_rest,
    gram_solver,
    liblinear_pool,
    out_of_fold_margins,
    primal,
    require_memory,
)
from pipeline.heads.svm.problem import Design
from pipeline.runtime.errors import UserError

SOLVERS = ["liblinear", "gram"]


def make_data(rows=120, dim=30, classes=4, kind="normalised", seed=0):
    """Overlapping classes of unequal size. Like a net's features, they share a large mean."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.r_[:classes, random.integers(classes, size=rows - classes)])
    x = 0.5 * random.normal(size=(classes, dim))[labels] + random.normal(size=(rows, dim))
    x = np.maximum(x + 1, 0) + 0.01
    x = 10 * x if "raw" in kind else x / np.linalg.norm(x, axis=1, keepdims=True)
    if "duplicated" in kind or "conflicting" in kind:
        copies = (labels[:10] + ("conflicting" in kind)) % classes
        x, labels = np.r_[x, x[:10]], np.r_[labels, copies]
    return x.astype(np.float32), labels


def fit(x, labels, solver="gram", **options):
    options = {"cost": 1, "bias": 1, "n_classes": labels.max(initial=1) + 1} | options
    return fit_one_vs_rest(x, labels, solver=solver, **options)


def stock_liblinear(x, labels, cost=1, bias=1, options=""):
    """LIBLINEAR's own multi-class training."""
    ctypes.CDLL(None).srand(1)
    model = liblinearutil.train(labels, csr_matrix(x), f"-q -c {cost} -B {bias} {options}")
    weights, intercepts = zip(
        *(model.get_decfun(index) for index in np.argsort(model.get_labels())), strict=True
    )
    return Hyperplanes(np.float32(weights), np.float32(intercepts))


def margins(planes, x):
    return x.astype(float) @ planes.weight.T + planes.intercept


def objectives(planes, x, labels, cost, bias):
    signs = np.where(labels[:, None] == np.arange(len(planes.weight)), 1, -1)
    loss = (np.maximum(1 - signs * margins(planes, x), 0) ** 2).sum(axis=0)
    w = np.c_[planes.weight, planes.intercept / bias].astype(float)
    return (w**2).sum(axis=1) / 2 + cost * loss


def assert_as_low_as_liblinear(x, labels, cost, bias=1):
    ours = objectives(fit(x, labels, cost=cost, bias=bias), x, labels, cost, bias)
    theirs = objectives(stock_liblinear(x, labels, cost, bias), x, labels, cost, bias)
    np.testing.assert_array_less(ours, theirs * (1 + 1e-6))


def force_gram(monkeypatch, form):
    if form != "stored":
        monkeypatch.setattr(active_set, "MAX_GRAM_BYTES", 0)
    if form == "none":
        monkeypatch.setattr(active_set, "MAX_ACTIVE", 0)


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))
    return calls


@pytest.mark.parametrize("cost", [0.01, 1, 100])
@pytest.mark.parametrize("kind", ["normalised", "raw", "raw duplicated", "raw conflicting"])
@pytest.mark.parametrize(("dim", "classes"), [(12, 2), (200, 7)])
@pytest.mark.parametrize("gram", ["none", "stored", "on demand"])
def test_objective_is_as_low_as_liblinears(monkeypatch, capsys, cost, kind, dim, classes, gram):
    force_gram(monkeypatch, gram)
    assert_as_low_as_liblinear(*make_data(120, dim, classes, kind), cost)
    assert "converge" not in capsys.readouterr().err


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    rows=st.integers(10, 200),
    dim=st.integers(1, 100),
    classes=st.integers(2, 8),
    kind=st.sampled_from(["normalised", "raw", "duplicated", "conflicting", "raw conflicting"]),
    log_cost=st.floats(-2, 2),
    bias=st.sampled_from([-1, 0.5, 1, 10]),
    seed=st.integers(0, 1000),
)
def test_any_problem_gets_as_low_as_liblinear(rows, dim, classes, kind, log_cost, bias, seed):
    assert_as_low_as_liblinear(*make_data(rows, dim, classes, kind, seed), 10**log_cost, bias)


@pytest.mark.parametrize(
    ("rows", "dim", "cost", "expected"),
    [
        (600, 300, 10, {"gram_matrix"}),
        (2000, 300, 0.01, {"gram_matrix", "_conjugate_gradients"}),
        (4000, 10, 1, {"_factorise"}),
        (4000, 300, 0.01, {"_conjugate_gradients"}),
    ],
    ids=["few active rows", "many active rows", "tall and narrow", "tall and wide"],
)
def test_the_shape_chooses_the_method(monkeypatch, rows, dim, cost, expected):
    calls = [
        record_calls(monkeypatch, Design, "gram_matrix"),
        record_calls(monkeypatch, primal, "_factorise"),
        record_calls(monkeypatch, primal, "_conjugate_gradients"),
    ]
    assert_as_low_as_liblinear(*make_data(rows, dim, 3), cost)
    assert {name for names in calls for name in names} == expected


@pytest.mark.parametrize(("rows", "dim", "cost"), [(20_000, 32, 1.2), (4000, 200, 100)])
def test_stiff_problems_converge_in_few_steps(monkeypatch, capsys, rows, dim, cost):
    """The first lies at the limit of float32, and the second is close to a hard margin."""
    monkeypatch.setattr(primal, "MAX_STEPS", 60)
    x, labels = make_data(rows, dim, 3, "raw conflicting")
    order = np.argsort(labels)
    x, labels = x[order], labels[order]
    ours = objectives(fit(x, labels, cost=cost), x, labels, cost, 1)
    assert "converge" not in capsys.readouterr().err
    # LIBLINEAR's dual solver would spend seconds here, and then turn to this one.
    theirs = objectives(stock_liblinear(x, labels, cost, options="-s 2"), x, labels, cost, 1)
    np.testing.assert_array_less(ours, theirs)


def test_many_classes_in_several_batches(monkeypatch):
    monkeypatch.setattr(gram_solver, "BATCH_BYTES", 40 * 700 * 4)
    assert_as_low_as_liblinear(*make_data(700, 64, 50), cost=3)


@pytest.mark.parametrize(("dtype", "cost", "rtol"), [("f", 1, 1e-5), ("d", 1e6, 1e-12)])
def test_products_in_blocks_equal_whole_ones(dtype, cost, rtol):
    x, _ = make_data(1100, 1030)
    rows, some = np.c_[x, np.full(1100, 2)], np.array([7, 3, 7])
    w, b = (np.random.default_rng(0).random((5, n), dtype) for n in (1031, 1100))
    with ThreadPoolExecutor(2) as pool:
        design = Design(x, 2, cost, pool)
        pairs = [
            (design.gram_matrix(), rows @ rows.T),
            (design.scores(w), w @ rows.T),
            (design.combine_rows(b), b @ rows),
            (design.weights((some, b[0, :3])), b[0, :3] @ rows[some]),
        ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=rtol)


def test_every_class_gets_its_turn_among_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(active_set, "CLASSES_TOGETHER", 5)
    widths, sums = [], active_set.Gram.sums
    monkeypatch.setattr(
        active_set.Gram, "sums", lambda *args: widths.append(len(args[1])) or sums(*args)
    )
    primal_calls = record_calls(monkeypatch, primal, "solve")
    assert_as_low_as_liblinear(*make_data(400, 100, 23), cost=10)
    assert max(widths) == 5
    assert not primal_calls


def test_many_small_classes_need_no_stored_gram_matrix_and_no_primal_steps(monkeypatch):
    monkeypatch.setattr(active_set, "MAX_GRAM_BYTES", 0)
    calls = [record_calls(monkeypatch, *of) for of in ((Design, "gram_matrix"), (primal, "solve"))]
    assert_as_low_as_liblinear(*make_data(700, 600, 70), cost=10)
    assert calls == [[], []]


def test_the_active_set_does_not_cycle(monkeypatch):
    primal_calls = record_calls(monkeypatch, primal, "solve")
    assert_as_low_as_liblinear(*make_data(400, 40, 8, "raw"), cost=10)
    assert not primal_calls


def test_a_wrong_gram_matrix_is_caught_and_mended(monkeypatch):
    exact = Design.gram_matrix
    monkeypatch.setattr(Design, "gram_matrix", lambda *args: exact(*args) * 1.2)
    assert_as_low_as_liblinear(*make_data(), cost=1)


def test_wrong_entries_computed_on_demand_are_caught_and_mended(monkeypatch):
    force_gram(monkeypatch, "on demand")
    exact, primal_calls = (
        active_set.Gram.new_rows,
        record_calls(monkeypatch, primal, "solve"),
    )
    monkeypatch.setattr(active_set.Gram, "new_rows", lambda *args: exact(*args) * 1.2)
    checks_made = record_calls(monkeypatch, gram_solver, "_duality_gap")
    assert_as_low_as_liblinear(*make_data(dim=200), cost=1)
    assert checks_made
    assert primal_calls


def test_non_convergence_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(active_set, "MAX_ROUNDS", 0)
    monkeypatch.setattr(primal, "MAX_STEPS", 1)
    fit(*make_data(), cost=100)
    assert "did not converge for 4 of 4 classes" in capsys.readouterr().err


def test_liblinears_iteration_limit_is_reported(capsys):
    fit(*make_data(kind="raw conflicting"), "liblinear", cost=100)
    assert "iteration limit" in capsys.readouterr().err


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("classes", "bias"), [(2, 3), (5, -1)])
def test_agrees_with_stock_training(solver, classes, bias):
    """Labels first appear in falling order, and the last columns are all zero."""
    x, labels = make_data(classes=classes)
    order = np.argsort(-labels)
    x, labels = np.pad(x[order], [(0, 0), (0, 3)]), labels[order]
    planes = fit(x, labels, solver, bias=bias)
    assert planes.weight.shape == (classes, 33)
    assert planes.weight.dtype == planes.intercept.dtype == np.float32
    assert planes.intercept.any() == (bias > 0)
    expected = margins(stock_liblinear(x, labels, bias=bias, options="-e 1e-6"), x)
    tolerance = 0.1 if solver == "liblinear" else 0.01
    np.testing.assert_allclose(margins(planes, x), expected, atol=tolerance)


def test_liblinear_depends_on_the_seed_and_not_on_the_cores():
    x, labels = make_data(classes=6)

    def weights(cores, seed):
        return fit(x, labels, "liblinear", seed=seed, threads=cores).weight.tobytes()

    assert weights(1, seed=5) == weights(3, seed=5) != weights(3, seed=6)


@pytest.mark.parametrize("rows", [300, 4000])
def test_gram_depends_on_neither_the_seed_nor_the_cores(rows):
    x, labels = make_data(rows, 600)
    one, three = fit(x, labels, threads=1), fit(x, labels, seed=1, threads=3)
    np.testing.assert_array_equal(one.weight, three.weight)


@pytest.mark.skipif(sys.platform == "darwin", reason="Accelerate has no thread limit")
@pytest.mark.parametrize("limit", [1, 3])
def test_a_limit_on_blas_limits_the_cores(limit):
    with threadpool_limits(limit, "blas"):
        assert blas_threads() == limit


def test_the_solvers_do_not_import_torch():
    code = "import sys, pipeline.heads.svm; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize("solver", SOLVERS)
def test_balancing_weighs_each_class_in_its_own_problem(solver):
    x, labels = make_data(classes=6)
    labels = np.minimum(labels, 2)
    weights = " ".join(f"-w{label} {40 / size}" for label, size in enumerate(np.bincount(labels)))
    expected = margins(stock_liblinear(x, labels, options=f"-e 1e-6 {weights}"), x)
    tolerance = 0.1 if solver == "liblinear" else 1e-3
    planes = fit(x, labels, solver, balanced=True)
    np.testing.assert_allclose(margins(planes, x), expected, atol=tolerance)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_class_without_rows_never_wins(solver):
    x, labels = make_data()
    scores = margins(fit(x, 2 * labels, solver, n_classes=8), x)
    assert np.isfinite(scores).all()
    assert set(scores.argmax(axis=1)) == {0, 2, 4, 6}


@pytest.mark.parametrize("gram", ["none", "stored", "on demand"])
@pytest.mark.parametrize("balanced", [False, True])
def test_folds_equal_separate_fits(monkeypatch, balanced, gram):
    force_gram(monkeypatch, gram)
    x, labels = make_data(150, 60)
    labels[0] = 4  # Its own fold trains without this class.
    folds, costs = np.arange(150) % 3 * 2, [1, 10, 0.3]
    result = out_of_fold_margins(x, labels, 5, folds, costs=costs, bias=1, balanced=balanced)
    assert result.dtype == np.float32
    for cost, found in zip(costs, result, strict=True):
        for held in (folds == fold for fold in (0, 2, 4)):
            planes = fit(x[~held], labels[~held], cost=cost, n_classes=5, balanced=balanced)
            np.testing.assert_allclose(found[held], margins(planes, x[held]), atol=1e-2)


def test_a_fold_may_train_on_one_class():
    x, _ = make_data(6)
    labels, folds = np.array([0, 0, 0, 0, 0, 1]), np.arange(6) % 2
    result = out_of_fold_margins(x, labels, 2, folds, costs=[1], bias=1)
    assert (result[0, folds == 1].argmax(axis=1) == 0).all()


@pytest.mark.parametrize("folds", [np.zeros(120), np.arange(7)])
def test_bad_folds_are_refused(folds):
    with pytest.raises(UserError, match="two folds"):
        out_of_fold_margins(*make_data(), 4, folds, costs=[1], bias=1)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("x", "labels", "options", "message"),
    [
        ([[1], [np.nan]], [0, 1], {}, "first in row 1"),
        ([[-np.inf], [1]], [0, 1], {}, "first in row 0"),
        (np.zeros((0, 3)), [], {}, "rows of numeric features"),
        ([1, 2], [0, 1], {}, "rows of numeric features"),
        ([[1], [2]], [1, 1], {}, "two classes"),
        ([[1], [2]], [0, 1, 1], {}, "one label for each"),
        ([[1], [2]], [-1, 1], {}, "from 0 to 1"),
        ([[1], [2]], [0, 1], {"cost": 0}, "positive"),
        ([[1], [2]], [0, 1], {"cost": np.nan}, "positive"),
        ([[1], [2]], [0, 1], {"bias": np.inf}, "bias"),
    ],
)
def test_bad_input_is_one_line(solver, x, labels, options, message):
    with pytest.raises(UserError, match=message) as error:
        fit(np.array(x), np.array(labels, int), solver, **options)
    assert "\n" not in str(error.value)


def test_too_little_memory_names_the_way_out(monkeypatch):
    monkeypatch.setattr("pipeline.heads.svm.available_memory", lambda: 15 * 10**9)
    require_memory(1_803_460, 2048, "gram")
    with pytest.raises(UserError, match="use --solver gram"):
        require_memory(1_803_460, 2048, "liblinear")
    with pytest.raises(UserError, match="fewer images"):
        require_memory(8_000_000, 2048, "gram")


def test_a_dead_worker_is_one_line(monkeypatch, tmp_path):
    (tmp_path / "worker.py").write_text("raise MemoryError")
    monkeypatch.setattr(liblinear_pool, "WORKER", tmp_path / "worker.py")
    with pytest.raises(UserError, match=r"stopped early \(MemoryError\)"):
        fit(*make_data(2000, 100), "liblinear")


# Its first class is fitted at once, and the others would take minutes.
ENDLESS_FIT = """
import signal, numpy as np
from functools import partial
from pipeline.heads.svm import liblinear_pool
import pickle
signal.signal(signal.SIGINT, signal.default_int_handler)
liblinear_pool.Popen = partial(liblinear_pool.Popen, pass_fds=[{pipe}])
random = np.random.default_rng(0)
x, labels = random.random((3000, 300), "f"), random.integers(2, size=3000)
jobs = [(0, "-s 1 -c 1e-6", 1)] + [(1, "-s 3 -c 1e6", 1)] * 1000
with liblinear_pool._worker((x, labels, -1, jobs, 2)) as replies:
    while pickle.load(replies):
        print("fitting", flush=True)
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_liblinear_process_outlives_its_caller(stop):
    """Every process inherits one end of a pipe, so the other end closes when all have gone."""
    ours, theirs = os.pipe()
    command = [sys.executable, "-c", ENDLESS_FIT.format(pipe=theirs)]
    root = Path(__file__).parents[3]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=[theirs], cwd=root) as caller:
        os.close(theirs)
        started = caller.stdout.readline()
        caller.send_signal(stop)
        closed, _, _ = select.select([ours], [], [], 30)
        caller.kill()
    os.close(ours)
    assert started == b"fitting\n"
    assert closed
