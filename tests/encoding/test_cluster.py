"""`--cluster`, with real worker processes that have a cache of their own, and no weights."""

import os
import socket
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from remote_fixtures import s3_environment, without_aws
from support import TINTS, draw_picture

from pipeline.encoding import cluster as clusters
from pipeline.encoding import extraction
from pipeline.store.shared import store_entries

pytest.importorskip("distributed")
pytest_plugins = ["tiny_siglip", "remote_fixtures"]
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("cluster"), tmp_path_factory.getbasetemp()
    prepared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "int8"
    environment = without_aws(os.environ) | s3_environment() | {"OMP_NUM_THREADS": "1"}
    environment |= {"PIPELINE_CACHE": str(folder), "HF_HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    environment["ONEDNN_MAX_CPU_ISA"] = "SSE41"  # left to themselves, they would not choose int8
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, TESTS / "loopback_cluster.py", folder, prepared],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment,
            cwd=folder,
        ) as process,
    ):
        address = process.stdout.readline().strip()
        assert address, (folder / "log").read_text()
        yield SimpleNamespace(address=address, folder=folder)


@pytest.fixture
def project(finished, workers, monkeypatch):
    monkeypatch.setenv("PIPELINE_CLUSTER", workers.address)
    (workers.folder / "decoded").write_text("")
    return finished("tiny-frozen")


def decoded(workers):
    """How often each image was decoded on a worker."""
    return Counter((workers.folder / "decoded").read_text().split()[1::2])


def draw(*names):
    tints = list(TINTS.values())
    return [draw_picture(Path(f"new/{x}.jpg"), tints[n % 3], [8, n]) for n, x in enumerate(names)]


def alone(monkeypatch, tmp_path):
    monkeypatch.delenv("PIPELINE_CLUSTER")
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "other-cache"))


def assert_same(rows, expected):
    assert [row["label"] for row in rows] == [row["label"] for row in expected]
    scores = [[float(row["confidence"]) for row in each] for each in (rows, expected)]
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_answers_equal_one_process(project, workers, web, monkeypatch, tmp_path):
    files = draw(*range(24))
    paths = [*(web.put(file.name, file) for file in files[:16]), *files[16:]]
    with monkeypatch.context() as patch:
        patch.setattr(extraction.Encoder, "engine", None)  # the caller runs no net
        rows = project.predict(*paths)
    assert decoded(workers) == {str(n): 1 for n in range(24)}
    assert "0 went through the nets" in project.ok("predict", *paths, *files).stderr
    assert set(web.fetched.values()) == {1}
    alone(monkeypatch, tmp_path)
    assert_same(rows, project.predict(*files))


def test_workers_keep_to_the_callers_format(project, tiny_siglip, monkeypatch, tmp_path):
    monkeypatch.setattr(extraction, "int8_pays", lambda _: True)
    files = draw(*range(8))
    command = "extract-features", "new", "--siglip", "google/siglip2-base-patch16-224", "--out"
    with monkeypatch.context() as patch:
        alone(patch, tmp_path)
        project.ok(*command, "alone.npy")
    found = project.ok("search", "new", "--like", files[3], "--top", 1).stdout
    assert found.splitlines()[1] == "new/3.jpg,1.0"
    project.ok(*command, "spread.npy")
    np.testing.assert_array_equal(np.load("spread.npy"), np.load("alone.npy"))
    assert [entry.dtype for entry in store_entries()] == ["int8"]


def test_an_onnx_model(project, monkeypatch, tmp_path):
    with tarfile.open(TESTS / "fixtures/stored-2.tar.xz") as archive:
        archive.extractall("old", filter="data")
    command = *draw(*range(6)), "--model", "old/model.onnx"
    rows = project.predict(*command)
    alone(monkeypatch, tmp_path)
    assert_same(rows, project.predict(*command))


def test_a_killed_worker_costs_no_row_and_a_crash_one(project, workers, web):
    draw(*range(20), "unlucky")
    assert all(row["label"] for row in project.predict("new", "--head", "vit"))
    assert (workers.folder / "died").exists() and decoded(workers).total() <= 21 + 12
    files = draw("a", "poison", "b", "c", "d", "e")
    addresses = [f"{web.put(file.name, file)}?token=SECRET" for file in files]
    errors = [row["error"] for row in project.predict(*addresses, "--head", "vit")]
    assert errors == ["", "it crashed a worker", "", "", "", ""]
    assert "SECRET" not in (workers.folder / "log").read_text()


def test_a_killed_caller_goes_on(project, web, monkeypatch):
    addresses, add = [web.put(f.name, f) for f in draw(*range(12))], extraction.SharedStore.add

    def dying(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "FIRST_WAIT_SECONDS", 0)
        patch.setattr(extraction.SharedStore, "add", dying)
        with pytest.raises(AssertionError, match="Aborted"):
            project.ok("predict", *addresses, "--head", "vit")
    assert "8 went through the nets" in project.ok("predict", *addresses, "--head", "vit").stderr


def test_mistakes(project, monkeypatch):
    draw("a")
    assert "is for predict" in project.fails("--cluster", "tcp://127.0.0.1:1", "svm")
    assert "is for predict" in project.fails("--cluster", "tcp://127.0.0.1:1", "extract-features")
    with monkeypatch.context() as patch:
        patch.setattr(clusters, "_releases", lambda: "scene-pipeline 0.0")
        assert "Install scene-pipeline 0.0" in project.fails("predict", "new")
    monkeypatch.setattr(clusters, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert "does not answer" in project.fails("--cluster", address, "predict", "new")


def test_a_folder_in_s3(project, bucket, workers, monkeypatch, tmp_path):
    system, top = bucket
    files = draw(*range(8))
    system.pipe({f"{top}/photos/{file.name}": file.read_bytes() for file in files})
    rows = project.predict(f"{top}/photos")
    assert decoded(workers).total() == 8
    alone(monkeypatch, tmp_path)
    assert_same(rows, project.predict(*files))
