"""The server: who gets in, what it serves, and the whole command with a tiny SigLIP."""

import csv
import http.client
import io
import json
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image

from pipeline.runtime.errors import UserError
from pipeline.tagging.review.server import Server

pytest_plugins = ["tiny_siglip"]


def ask(address, path="", fields=None, **headers):
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.netloc, timeout=120)
    method, body = ("GET", None) if fields is None else ("POST", json.dumps(fields))
    connection.request(method, parts.path + path, body, headers)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def call(address, name, /, **fields):
    response = ask(address, f"api/{name}", fields)
    assert response.status == 200, response.body
    return json.loads(response.body)


def settled(address):
    deadline = time.monotonic() + 300
    while (status := call(address, "status", ids=[]))["is_learning"] or status["stage"] != "done":
        assert not status["problems"] and time.monotonic() < deadline
        time.sleep(0.2)
    return status


@pytest.fixture
def server(world, files):
    world.open()
    return world.serve()


def test_only_the_printed_address_gets_in(world, server):
    address, parts = server.address, urlsplit(server.address)
    root, decide = f"http://{parts.netloc}/", {"decisions": [{"id": 0, "label": "beach"}]}
    assert parts.hostname == "127.0.0.1" and len(parts.path) > 32
    for path, fields in [("", None), ("pictures/0/small", None), ("api/decide", decide)]:
        for wrong in (root, f"{address[:-2]}/", f"{address[:-1]}x/", f"{root}%C3%A9/"):
            assert ask(wrong, path, fields).status == 403
        for host in ("example.test", f"localhost.example.test:{parts.port}", ""):
            assert ask(address, path, fields, Host=host).status == 403
        for origin in ("http://example.test", "null", "http://127.0.0.1"):
            assert ask(address, path, fields, Origin=origin).status == 403
    assert not Path("labels.csv").exists()
    forwarded = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert ask(address, "api/decide", decide, **forwarded).status == 200
    assert "default-src 'self'" in ask(address).headers["content-security-policy"]


def test_the_address_for_the_browsers_command_line_works_once(server):
    assert server.address.endswith(ask(server.launch_address).headers["location"])
    assert ask(server.launch_address).status == 403


def test_it_serves_the_jobs_pictures_by_number_and_no_other_file(world, files, server):
    Image.new("RGB", (900, 600)).save(files["beach"][0], "JPEG", comment="private")
    number = world.number(files["beach"][0])
    for size, expected in [("small", (400, 267)), ("large", (900, 600))]:
        body = ask(server.address, f"pictures/{number}/{size}").body
        assert Image.open(io.BytesIO(body)).size == expected and b"private" not in body
    for path in ("pictures/60/small", "pictures/-1/small", "pictures/0/huge"):
        assert ask(server.address, path).status == 404
    for path in (files["beach"][0], f"pictures/../{files['beach'][0]}", "../server.py"):
        assert ask(server.address, path).status == 404

    Path(files["beach"][1]).write_text("no picture")
    assert ask(server.address, f"pictures/{world.number(files['beach'][1])}/small").status == 404
    assert settled(server.address)["examples"] == [
        [files["beach"][1], "not an image in a supported format"]
    ]


def test_a_bad_request_gets_a_reason_and_changes_nothing(server):
    good = {"id": 0, "label": "beach"}
    for name, fields, reason in [
        ("decide", {"decisions": [good, {"id": 60, "label": "beach"}]}, "no image 60"),
        ("decide", {"decisions": [good, {"id": -1, "label": "beach"}]}, "no image -1"),
        ("page", {"view": {"column": "attic"}}, "no tag 'attic'"),
        ("classes", {"action": "merge", "name": "beach", "to": "attic"}, "another class"),
        ("decide", {"decisions": 3}, "list"),
        ("decide", [1], "JSON object"),
        ("page", {"view": {"kind": "class", "name": "attic"}}, "no class 'attic'"),
        ("scores", {"id": 99}, "no image 99"),
        ("classes", {"action": "add", "name": "a\ud800"}, "JSON object"),
        ("undo", {"change": 0}, "nothing to undo"),
    ]:
        response = ask(server.address, f"api/{name}", fields)
        assert response.status == 400 and reason in json.loads(response.body)["error"]
    assert not Path("labels.csv").exists()


def test_a_change_of_a_class_answers_with_the_name_as_it_is_stored(server):
    for action, name, to, expected in [
        ("rename", "beach", " beach ", "beach"),
        ("rename", "beach", "sandy  beach", "sandy beach"),
        ("merge", "forest", "kitchen", "kitchen"),
    ]:
        assert call(server.address, "classes", action=action, name=name, to=to)["name"] == expected


def test_a_port_in_use_is_one_line(world, server):
    with pytest.raises(UserError, match=r"already in use.*Choose another --port"):
        Server(world.review, urlsplit(server.address).port)


def test_from_a_folder_to_a_model_with_a_kill_on_the_way(project, tiny_siglip):
    from pipeline.tagging.review.finish import Finish
    from pipeline.tagging.review.labelling import Decision
    from pipeline.tagging.review.start import Sources, open_review
    from pipeline.tagging.zero_shot import DualEncoder

    def truth(path):
        return "unknown" if "church" in path else path.split("/")[2]

    Path("photos/train/beach/broken.jpg").write_text("no picture")
    Path("photos/train/beach/copy.jpg").write_bytes(Path("photos/train/beach/00.jpg").read_bytes())
    photos = {path: path.read_bytes() for path in Path("photos").rglob("*.*")}
    words = "review", "photos", "--labels", "beach,forest", "--no-browser", "--float32"
    with project.start(*words) as process:
        try:
            address = process.stdout.readline().strip()
            status = settled(address)
            cards = call(address, "page", view={})["cards"]
            decisions = [{"id": card["id"], "label": truth(card["path"])} for card in cards]
            call(address, "decide", decisions=decisions)
        finally:
            process.kill()
    assert (status["ready"], status["unreadable"]) == (67, 1)

    with open_review(
        [Path("photos")], Path("labels.csv"), Sources(), DualEncoder(float32=True)
    ) as review:
        library = review.library
        assert review.group().labels == {card["path"]: truth(card["path"]) for card in cards}
        library.load([], review.library_changed)
        library.find_bursts()
        assert len(set(library.bursts)) == len(library) - 1
        Finish(review).write_tags()
        assert not Finish(review).export_model().is_calibrated
        model = "--model", "labels-model.safetensors"
        assert "an estimate" in project.ok("predict", "photos", *model, "--precision", 0.5).stderr
        predicted = {row["path"]: row for row in project.predict("photos", *model)}
        rows = csv.DictReader(Path("labels-tags.csv").read_text().splitlines())
        guessed = [row for row in rows if row["source"] == "model"]
        assert len(guessed) > 40 and any(row["confidence"] for row in guessed)
        for row in guessed:
            theirs = predicted[row["path"]]
            assert row["label"] == theirs["label"]
            assert float(row["confidence"] or theirs["confidence"]) == pytest.approx(
                float(theirs["confidence"]), abs=0.02
            )

        review.decide([Decision(n, truth(file)) for n, file in enumerate(library.files)])
        assert Finish(review).export_model().is_calibrated
    rows = project.predict("photos", *model, "--precision", 0.6)
    assert {row["calibrated"] for row in rows} == {"true", ""}
    assert photos == {path: path.read_bytes() for path in Path("photos").rglob("*.*")}
