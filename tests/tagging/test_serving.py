"""`pipeline serve`, on the exports that release 0.2 wrote."""

import io
import json
import re
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import Project

from pipeline.images import decode
from pipeline.tagging import serving

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/fixtures/stored-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decode, "MAX_PIXELS", decode.MAX_PIXELS)  # a server changes these two
    threads = torch.get_num_threads()
    yield Project(tmp_path)
    torch.set_num_threads(threads)


@contextmanager
def served(answer):
    server = serving.web_server(serving.application(answer, threads=1))
    with serving.listen("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def ask(port, body=None, **headers):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        route = ("GET", "/health") if body is None else ("POST", "/predict")
        connection.request(*route, body, {k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.parametrize("model", ["model.onnx", "model.safetensors"])
def test_the_answers_are_those_of_predict(project, model):
    project.ok("predict", "photos/test", "--model", model, "--top-k", 2, "--out", "rows.jsonl")
    with served(serving.load_answerer(Path(model), 2, None, False)) as port:
        for row in map(json.loads, Path("rows.jsonl").read_text().splitlines()):
            expected = pytest.approx(row | {"path": None}, abs=1e-4)
            assert ask(port, Path(row["path"]).read_bytes()) == (200, expected)
        status, columns = ask(port, b"<html>")
        assert (status, columns["error"]) == (422, "not an image in a supported format")


def test_bad_and_large_bodies_are_refused(project, monkeypatch):
    monkeypatch.setattr(serving, "MOST_BYTES", 100_000)
    monkeypatch.setattr(serving, "UPLOAD_SECONDS", 1)
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    with served(serving.load_answerer(Path("model.onnx"), 1, None, False)) as port:
        assert ask(port, b"")[0] == 422
        assert "65 megapixels" in ask(port, huge.getvalue())[1]["error"]
        assert ask(port, b"x", content_length=10**12)[0] == 413  # before the body has come
        assert ask(port, iter([bytes(60_000)] * 3))[0] == 413  # with no length
        assert ask(port, b"x", content_length=2)[0] == 408
        assert ask(port) == (200, {"status": "ok"})


def test_overload_gets_a_503_and_health_still_answers(monkeypatch):
    monkeypatch.setattr(serving, "MOST_WAITING", 2)
    go_on, refused = threading.Event(), threading.Semaphore(0)

    def status(_):
        code = ask(port, b"x")[0]
        refused.release()
        return code

    with (
        served(lambda _: go_on.wait(60) and {"error": None}) as port,
        ThreadPoolExecutor(5) as pool,
    ):
        statuses = pool.map(status, range(5))
        assert refused.acquire(timeout=30) and refused.acquire(timeout=30)
        assert ask(port)[0] == 200
        go_on.set()
        assert sorted(statuses) == [200, 200, 200, 503, 503]
        assert ask(port, b"x")[0] == 200


def test_an_onnx_server_needs_only_what_the_dockerfile_installs(project):
    light, full = (
        set(re.findall(r'"([\w-]+)(?:\[\w+\])?(>=[\d.]+)"', (ROOT / name).read_text()))
        for name in ("Dockerfile", "setup.py")
    )
    assert light < full
    with Path("imports").open("w") as log:
        options = {"launcher": ["-X", "importtime"], "stderr": log}
        with project.start("serve", "--model", "model.onnx", "--port", 0, **options) as server:
            try:
                address = server.stdout.readline()
                assert address.startswith("http://127.0.0.1:"), Path("imports").read_text()[-2000:]
                image = next(Path("photos/test").glob("*/*")).read_bytes()
                assert ask(int(address.rpartition(":")[2]), image)[0] == 200
            finally:
                server.terminate()
    modules = re.findall(r"\| +(\w+)$", Path("imports").read_text(), re.M)
    owners = packages_distributions()
    imported = {name.lower() for module in modules for name in owners.get(module, ())}
    assert "onnxruntime" in imported and not imported & {name for name, _ in full - light}


def test_a_model_that_cannot_be_used_is_refused(project):
    assert "no model file" in project.fails("predict", "photos", "--model", "gone.onnx")
    command = "predict", "photos", "--model", "model.onnx"
    assert "holds thresholds for" in project.fails(*command, "--precision", 0.999)
    assert ".safetensors" in project.fails("export", "again.onnx", "--model", "model.onnx")
    content = bytearray(Path("model.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    for damaged in (content, content[:1000]):
        Path("model.onnx").write_bytes(damaged)
        assert "is damaged" in project.fails(*command)
