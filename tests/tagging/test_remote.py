"""Addresses and tables in, Parquet and vectors out."""

import csv
import datetime
import io
import itertools
import json
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DualEncoder, Predictor, UserError
from pipeline.encoding import extraction
from pipeline.images import remote
from pipeline.runtime import locations
from pipeline.runtime.addresses import without_credentials
from pipeline.tagging import output

pytest_plugins = ["tiny_siglip", "remote_fixtures"]
BEACH, FOREST = Path("photos/test/beach/16.jpg"), Path("photos/test/forest/16.jpg")


@pytest.fixture
def project(finished):
    return finished("tiny-frozen")


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def answers(rows):
    return [(row["label"], pytest.approx(float(row["confidence"]), abs=1e-5)) for row in rows]


def test_an_unchanged_object_is_fetched_once(project, web):
    a, b, untagged = web.put("a.jpg", BEACH), web.put("b", FOREST), web.put("untagged.jpg", BEACH)
    first = project.predict(f"{a}?X-Amz-Signature=1", b, untagged)
    assert answers(first[:2]) == answers(project.predict(BEACH, FOREST))
    assert project.predict(f"{a}?X-Amz-Signature=2", b, untagged) == first
    assert web.fetched == {"a.jpg": 1, "b": 1, "untagged.jpg": 2}
    web.put("a.jpg", FOREST), web.put("untagged.jpg", FOREST)
    assert [row["label"] for row in project.predict(a, untagged)] == ["forest", "forest"]
    assert Predictor.from_run().predict(b)[0].label == "forest"
    assert "local files" in project.fails("predict", a, "--xmp")


@pytest.mark.parametrize(
    "words",
    [
        "predict photos --out {}/a.csv",
        "predict photos --sort-into {}",
        "export {}/a.safetensors",
        "cam photos --out {}",
        "report --out {}/a.html",
        "review photos --no-browser --out {}/a.csv",
        "audit --dataset photos --out {}/a.csv",
    ],
)
def test_an_address_is_no_place_to_write(project, words):
    said = project.fails(*words.format("nosuch://me:SECRET@bucket").split())
    assert "local file" in said and "SECRET" not in said and not Path("nosuch:").exists()


def test_a_failed_fetch_is_an_error_row(project, web, monkeypatch):
    monkeypatch.setattr(remote, "MOST_BYTES", 100_000)
    monkeypatch.setattr(remote, "MOST_SECONDS", 2)
    monkeypatch.setattr(remote, "WAITS", (0,))
    web.faults = {"flaky": [503], "down": [503] * 2, "private": [403]}
    bodies = dict.fromkeys(web.faults, BEACH) | {"large": bytes(100_001), "page": b"<html>"}
    bodies["endless"] = lambda: itertools.repeat(bytes(1000))
    bodies["slow"] = lambda: (time.sleep(0.2) or b"x" for _ in range(1000))
    rows = project.predict(*itertools.starmap(web.put, bodies.items()), f"{web.url}/gone")
    assert {row["path"].rpartition("/")[2]: row["error"] or row["label"] for row in rows} == {
        "flaky": "beach",
        "down": "the server answered 503",
        "private": "the server answered 403",
        "large": "larger than the limit of 0.1 MB",
        "page": "not an image in a supported format",
        "endless": "larger than the limit of 0.1 MB",
        "slow": "the fetch took too long",
        "gone": "the server answered 404",
    }
    assert not web.fetched["large"]


def test_fetches_overlap_with_the_nets(project, web, monkeypatch):
    """The first image is not decoded until the server has seen a request of a later batch."""
    asked, decode = threading.Event(), extraction.decode_for
    addresses = [web.put(f"{n}.jpg", BEACH) for n in range(40)]
    web.put("16.jpg", lambda: [asked.set() or BEACH.read_bytes()])
    monkeypatch.setattr(extraction, "decode_for", lambda *a: asked.wait(30) and decode(*a))
    assert {row["label"] for row in project.predict(*addresses)} == {"beach"}


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("https://me:p@ss@host/a.jpg", "https://host/a.jpg"),
        ("https://TOKEN@host/a.jpg", "https://host/a.jpg"),
        ("s3://KEY:se/cr+et@bucket/a.jpg", "s3://bucket/a.jpg"),
        ("https://host/a?w=3&api_key=x#token=y", "https://host/a?w=3&api_key=hidden"),
        ("https://host/a?s=0123456789abcdef0123&w=3", "https://host/a?s=hidden&w=3"),
        ("https://host/a?0123456789abcdef0123", "https://host/a?hidden"),
        ("zip://a.jpg::https://me:pw@host/b.zip", "zip://a.jpg::https://host/b.zip"),
        ("https://host:8080/a@2x.jpg?photo_id=0123456789abcdef0123", None),
        ("abfs://photos@account.example/a.jpg", None),
        ("photos/what?key=1.jpg", None),
    ],
)
def test_what_is_hidden_of_an_address(address, shown):
    assert without_credentials(address) == (shown or address)


def test_credentials_reach_no_output_log_or_cache(project, web, tiny_siglip):
    def secret(address):
        return f"{address.replace('://', '://me:SECRET@')}?token=SECRET"

    good, gone = secret(web.put("a.jpg", BEACH)), secret(f"{web.url}/gone.jpg")
    Path("in.csv").write_text(f"path,page\n{good},{gone}\n{gone},\n")
    said = [
        project.ok("predict", good, gone, "--out", "out/plain.jsonl").output,
        project.ok("predict", "in.csv", "--out", "out/table.csv").output,
        project.ok("extract-features", "in.csv", "--out", "out/vectors.npy").output,
        project.ok("search", "in.csv", "--like", good, "--float32").stdout,
        project.fails("predict", gone),
        project.fails("predict", secret(f"{web.url}/gone.csv")),
        project.fails("predict", "photos/test", "--model", good),
        project.fails("search", "photos/test", "--like", gone, "--float32"),
        project.fails("cam", good),
        project.fails("predict", "nosuch://me:SECRET@host/folder"),
    ]
    assert f"{web.url}/a.jpg?token=hidden,1.0," in said[3]
    assert not [text for text in said if "SECRET" in text]
    files = [*Path("out").iterdir(), *locations.cache().glob("*.sqlite")]
    assert not [file for file in files if b"SECRET" in file.read_bytes()]


def test_each_row_of_a_table_comes_through(project, web):
    url = web.put("a.jpg", FOREST)
    lines = [
        f"007,{BEACH},-122.40,=1+1",
        f"8,{url},1,",
        f"9,./{BEACH},2,",
        "10,,3,",
        "11,no.jpg,4,",
    ]
    Path("in.csv").write_text("\n".join(["listing_id,path,Lon,label", *lines]))
    project.ok("predict", FOREST, "--out", "out/tags.csv")
    for _ in range(2):
        project.ok("predict", "in.csv", "--out", "out/tags.csv")
        rows = rows_of("out/tags.csv")
        assert [(r["listing_id"], r["path"], r["label"] or r["error"]) for r in rows] == [
            ("", f"../{FOREST}", "forest"),
            ("007", f"../{BEACH}", "beach"),
            ("8", url, "forest"),
            ("9", f"../{BEACH}", "beach"),
            ("10", "", "no path"),
            ("11", "../no.jpg", "no such file"),
        ]
    assert (rows[1]["Lon"], rows[1]["input_label"]) == ("-122.40", "'=1+1")
    assert list(project.predict("out/tags.csv")[0]) == list(rows[0])

    table = web.put("lists/in.csv", b"listing_id,url\n1,b.jpg\n")
    web.put("lists/b.jpg", BEACH)
    (row,) = project.predict(table)
    assert (row["path"], row["label"]) == (f"{web.url}/lists/b.jpg", "beach")


def test_ids_beside_addresses_come_through(project, web):
    url = web.put("a.jpg", FOREST)
    pq.write_table(pa.table({"id": [0], "image_url": [url]}), "in.parquet")
    project.ok("predict", "in.parquet", "--out", "tags.parquet")
    (row,) = pq.read_table("tags.parquet").to_pylist()
    assert (row["id"], row["path"], row["label"]) == (0, url, "forest")
    (row,) = project.predict(web.put("in.csv", f"photo_id,url\n7,{url}\n".encode()))
    assert (row["photo_id"], row["path"], row["label"]) == ("7", url, "forest")


def test_no_column_of_a_table_is_lost(project):
    Path("in.csv").write_text(f"#,path,label,input_label\n1,{BEACH},a,b\n")
    (row,) = project.predict("in.csv")
    assert (row["#"], row["input_input_label"], row["input_label"]) == ("1", "a", "b")
    pq.write_table(pa.table({"path": [str(BEACH)], "Size": [1], "size": [2]}), "in.parquet")
    assert "two columns named 'size'" in project.fails("predict", "in.parquet")


def test_credentials_within_a_cell_are_hidden(project):
    def cells(address):
        return {"note": f"see {address} ?key=1", "all": [None, address], "page": {"at": address}}

    given = {"path": str(BEACH)} | cells("https://me:SECRET@host/a?token=SECRET")
    pq.write_table(pa.Table.from_pylist([given]), "in.parquet")
    project.ok("predict", "in.parquet", "--out", "tags.parquet")
    found = pq.read_table("tags.parquet").select(["note", "all", "page"]).to_pylist()
    assert found == [cells("https://host/a?token=hidden")]


def test_parquet_keeps_its_types(project, monkeypatch):
    monkeypatch.setattr(output, "ROW_GROUP", 2)
    own = {"listing_id": [2**60, None, 3], "seen": [datetime.date(2020, 1, 2)] * 3}
    given = pa.table({"Image": [str(BEACH), None, str(BEACH)], **own, "rooms": [[1], [], None]})
    pq.write_table(given, "in.parquet")
    for suffix in ("parquet", "jsonl"):
        project.ok("predict", "in.parquet", "--out", f"tags.{suffix}", "--top-k", 2)
    found = pq.read_table("tags.parquet")
    assert found.select(given.column_names[1:]).equals(given.drop_columns("Image"))
    assert found["label"].to_pylist() == ["beach", None, "beach"]
    as_json = list(map(json.loads, Path("tags.jsonl").read_text().splitlines()))
    assert as_json == [row | {"seen": "2020-01-02"} for row in found.to_pylist()]
    Path("bad.parquet").write_text("path\n")
    assert "as Parquet" in project.fails("predict", "bad.parquet")


def test_the_vectors_answer_a_phrase_as_search_does(project, tiny_siglip):
    Path("in.csv").write_text(f"path,listing_id\n{BEACH},a\ngone.jpg,b\n{FOREST},c\n")
    siglip = "--siglip", "google/siglip2-base-patch16-224", "--float32"
    project.ok("extract-features", "in.csv", "--out", "vectors.parquet", *siglip)
    rows = pq.read_table("vectors.parquet").to_pylist()
    assert list(rows[0]) == ["path", "embedding", "error", "listing_id"]
    assert (rows[1]["embedding"], rows[1]["error"]) == (None, "no such file")
    vectors = np.array([rows[0]["embedding"], rows[2]["embedding"]])

    model = DualEncoder(float32=True)
    np.testing.assert_allclose(model.embed_images([BEACH, FOREST]), vectors, atol=1e-5)
    found = project.ok("search", "in.csv", "--text", "Red  barn", "--float32").stdout
    scores = {row["listing_id"]: float(row["score"]) for row in csv.DictReader(io.StringIO(found))}
    products = vectors @ model.embed_texts("Red barn")[0]
    np.testing.assert_allclose(products, [scores["a"], scores["c"]], atol=1e-5)
    with pytest.raises(UserError, match="image 1, counted from 0: no such file"):
        model.embed_images([BEACH, "gone.jpg"])

    listed = project.ok("extract-features", "in.csv", "--out", "vectors.npy").stdout  # the run's
    assert listed.splitlines()[2] == "gone.jpg,no such file,b"
    np.testing.assert_allclose(np.linalg.norm(np.load("vectors.npy"), axis=1), [1, np.nan, 1], 1e-5)


def test_torchrun_is_refused(project, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for command in ("extract-features", "predict"):
        assert "--cluster" in project.fails(command, "photos")


def test_a_folder_in_s3(project, bucket, monkeypatch):
    system, top = bucket
    beach, forest = BEACH.read_bytes(), FOREST.read_bytes()
    objects = {"a/1 é.jpg": beach, "a/b/2": forest, "a/empty.png": b"", "a/notes.txt": b"x"}
    objects |= {"a/.hidden/3.jpg": beach, "ab/4.jpg": forest}
    system.pipe({f"{top}/{key}": body for key, body in objects.items()})
    gets = []
    monkeypatch.setattr(remote, "fetch", lambda a, *r, f=remote.fetch: gets.append(a) or f(a, *r))

    def tags(*paths):
        said = project.ok("predict", *paths, "--out", "tags.csv").stderr
        rows = rows_of("tags.csv")
        return {row["path"].removeprefix(top): row["label"] or row["error"] for row in rows}, said

    found, said = tags(f"{top}/a")
    assert found == {"/a/1 é.jpg": "beach", "/a/b/2": "forest", "/a/empty.png": "empty file"}
    assert "Passed over 1 file(s): 1 .txt" in said
    gets.clear()
    found, _ = tags(f"{top}/ab/", f"{top}/a/1 é.jpg", f"{top}/gone.jpg")
    assert found["/a/b/2"] == found["/ab/4.jpg"] == "forest"
    assert found["/gone.jpg"] == "no such file" and f"{top}/a/1 é.jpg" not in gets
    system.rm([f"{top}/a/b/2", f"{top}/a/empty.png"])
    system.pipe(f"{top}/a/1 é.jpg", forest)
    assert tags(f"{top}/a")[0] == {"/a/1 é.jpg": "forest", "/ab/4.jpg": "forest"}

    with system.open(f"{top}/in.parquet", "wb") as file:
        pq.write_table(pa.table({"path": ["ab/4.jpg"], "listing_id": [5]}), file)
    (row,) = project.predict(f"{top}/in.parquet")
    assert (row["label"], row["listing_id"]) == ("forest", "5")

    signer = type(system)(config_kwargs={"signature_version": "s3v4"})
    (row,) = project.predict(signed := signer.url(f"{top}/a/1 é.jpg"))
    assert row["label"] == "forest" and "test-key" in signed and "test-key" not in row["path"]

    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        system.clear_instance_cache()
        assert "access denied" in project.fails("predict", f"{top}/a")
