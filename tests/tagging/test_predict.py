"""Bulk prediction: the output file, and the store behind it."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import TINTS, draw_picture
from xmp_support import values

from pipeline import Predictor
from pipeline.encoding import extraction
from pipeline.encoding.engine import Engine
from pipeline.images import decode, signatures
from pipeline.store import hashes
from pipeline.store.shared import store_folder
from pipeline.tagging.output import claim

pytest_plugins = ["tiny_siglip"]
TAG = ("predict", "photos/test", "--out", "tags.csv")


@pytest.fixture
def project(finished):
    return finished("tiny-frozen")


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_file_gets_exactly_one_row(project):
    Path("photos/test/broken.jpg").write_text("<html>")
    Path("list.txt").write_text(
        "photos\\test\\beach\\16.jpg\r\n\r\nphotos/train/forest/00.jpg\r\ngone.jpg"
    )
    rows = project.predict("photos/test", "photos/test/../test/beach", "list.txt", "--top-k", 9)
    assert len(rows) == 18 + 3
    assert {row["path"] for row in rows if row["error"]} == {"photos/test/broken.jpg", "gone.jpg"}
    assert all(bool(row["label"]) != bool(row["error"]) for row in rows)
    answered = [row for row in rows if row["label"]]
    assert sum(f"/{row['label']}/" in row["path"] for row in answered) >= 17
    assert all(
        sum(float(r[f"confidence_{k}"]) for k in (1, 2, 3)) == pytest.approx(1, abs=1e-4)
        for r in answered
    )
    assert "no file or folder" in project.fails("predict", "nowhere")


def labels_of(path):
    return {row["path"]: row["label"] for row in rows_of(path)}


def draw_new(count=4, folder="new", tint="forest"):
    return [draw_picture(Path(folder, f"{n}.jpg"), TINTS[tint], [7, n]) for n in range(count)]


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded from now on."""
    names = []

    def counting(function):
        return lambda source, *rest, **options: (
            names.append(Path(source).name),
            function(source, *rest, **options),
        )[1]

    monkeypatch.setattr(extraction, "decode_for", counting(extraction.decode_for))
    monkeypatch.setattr(signatures, "open_image", counting(decode.open_image))
    return names


def test_a_picture_is_decoded_once_wherever_it_moves(project, decoded, monkeypatch):
    draw_new()
    project.ok("export", "model.safetensors", "--head", "both")
    assert "4 newly computed" in project.ok("extract-features", "new", "--head", "both").stdout
    assert sorted(decoded) == ["0.jpg", "1.jpg", "2.jpg", "3.jpg"]  # once for both nets
    first = project.predict("new", "photos/test", "--head", "both")
    assert [row["label"] for row in first[:4]] == ["forest"] * 4
    Path("elsewhere").mkdir()
    Path("new").rename("elsewhere/renamed")
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("PIPELINE_WORKSPACE", "features")
    again = project.predict("renamed", "--model", "../model.safetensors")
    confidences = [[float(row["confidence"]) for row in rows] for rows in (again, first[:4])]
    assert confidences[0] == pytest.approx(confidences[1], abs=2e-6)  # batches of other sizes
    assert len(decoded) == 4


def test_stored_features_give_the_answers_of_the_live_nets(project):
    files = draw_new() + draw_new(2, "sand", "beach")
    predictor = Predictor.from_run()
    live = predictor.predict(files, top_k=3)
    assert not store_folder().exists()
    for ours, theirs in zip(predictor.predict(files, top_k=3, store=True), live, strict=True):
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-5)
    assert "0 went through the nets" in project.ok("predict", "new", "sand").stderr


def test_zero_shot_search_and_the_default_recipe_share_their_features(
    project, tiny_siglip, decoded
):
    project.ok("predict", "photos", "--labels", "sea,wood")
    assert len(decoded) == 66
    project.ok("search", "photos", "--text", "a wood")
    assert "66 rows, 0 newly computed" in project.ok("run", "--dataset", "photos").stderr
    project.ok("export", "model.safetensors")
    rows = project.predict("photos/test", "--model", "model.safetensors")
    assert len(decoded) == 66
    assert sum(f"/{row['label']}/" in row["path"] for row in rows) >= 16


def test_a_runs_frozen_features_outlive_its_workspace(project, decoded):
    project.ok("extract-features")
    project.ok("export", "model.safetensors")
    shutil.rmtree("workspace")
    decoded.clear()
    project.ok("predict", "photos", "--model", "model.safetensors")
    assert not decoded


def test_the_output_lists_what_is_there_now(project):
    Path("photos/test/late.jpg").write_bytes(b"")
    assert "18 labelled, 1 failed" in project.ok(*TAG).stderr
    first = Path("tags.csv").read_bytes()
    project.ok(*TAG)
    assert Path("tags.csv").read_bytes() == first
    for name in ("beach/16.jpg", "late.jpg"):
        draw_picture(Path("photos/test", name), TINTS["forest"], len(name))
    Path("photos/test/beach/17.jpg").unlink()
    shutil.rmtree("photos/test/church")
    draw_new(1)
    errors = project.ok("predict", "new", "--out", "tags.csv").stderr
    assert "7 deleted" in errors and "3 went through the nets" in errors
    labels = labels_of("tags.csv")
    assert len(labels) == 13 and all(map(os.path.exists, labels))
    assert labels["photos/test/beach/16.jpg"] == labels["photos/test/late.jpg"] == "forest"


@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_pictures_of_an_unmounted_disk_stay_under_any_model(project, mount_point_stays):
    draw_new(3, "disk")
    project.ok("predict", "disk", "--out", "tags.csv", "--head", "vit")
    Path("disk").rename("unmounted")
    if mount_point_stays:
        Path("disk").mkdir()
    project.ok(*TAG, "--head", "vit", "--top-k", 2)
    assert [(r["label_1"], r["error"]) for r in rows_of("tags.csv")[:3]] == [("forest", "")] * 3
    # This head needs a net that never saw them.
    assert "3 kept from before" in project.ok(*TAG, "--head", "both").stderr
    assert all(r["label"] == "forest" and "earlier" in r["error"] for r in rows_of("tags.csv")[:3])
    Path("unmounted").replace("disk")
    assert "21 labelled" in project.ok(*TAG, "--head", "both").stderr


def test_paths_read_back_from_wherever_the_output_lies(project, monkeypatch):
    Path("deep/down").mkdir(parents=True)
    Path("linked").symlink_to("deep/down")
    for out in ("out/tags.csv", "photos/tags.csv", "linked/tags.csv"):
        project.ok("predict", "photos/test", "--out", out)
        assert all((Path(out).parent / path).is_file() for path in labels_of(out))
        assert not any(row["error"] for row in project.predict(out))
    assert "test/beach/16.jpg" in labels_of("photos/tags.csv")
    # The same relative name, given from another folder, is another file.
    draw_picture(Path("other/photos/test/beach/16.jpg"), TINTS["forest"], 1)
    monkeypatch.chdir("other")
    project.ok("predict", "photos", "../photos/test", "--out", "../out/tags.csv")
    labels = labels_of("../out/tags.csv")
    assert len(labels) == len(rows_of("../out/tags.csv")) == 19
    assert labels["../other/photos/test/beach/16.jpg"] == "forest"
    made = project.ok(
        "finetune",
        "--dataset",
        "../out/tags.csv",
        "--recipe",
        "../tiny-frozen.toml",
        "--set",
        "nets.cnn.weights=scratch",
    )
    assert "3 classes" in made.stderr
    Path("photos/test/beach/16.jpg.xmp").touch()  # a table's dataset is only its rows
    assert "stale" not in project.ok("status").stdout


def test_a_renamed_library_is_listed_once_and_a_cd_reads_no_file_again(project, monkeypatch):
    monkeypatch.setattr(hashes, "SETTLING_NS", 0)
    draw_new()
    project.ok("predict", "new", "--out", "out/tags.csv")
    Path("new").rename("renamed")
    assert (
        "4 file(s) have moved" in project.ok("predict", "renamed", "--out", "out/tags.csv").stderr
    )
    assert list(labels_of("out/tags.csv")) == [f"../renamed/{n}.jpg" for n in range(4)]
    Path("renamed/0.jpg").unlink()
    monkeypatch.setattr(hashes, "_digest", lambda *_: pytest.fail("read again"))
    monkeypatch.chdir("out")
    assert "1 deleted" in project.ok("predict", "tags.csv", "--out", "tags.csv").stderr
    assert len(rows_of("tags.csv")) == 3


def test_a_library_can_move_along_with_its_tags(project):
    draw_new(folder="library")
    project.ok("predict", Path("library").absolute(), "--out", "library/tags.csv")
    Path("library").rename("moved")
    project.ok("predict", Path("moved").absolute(), "--out", "moved/tags.csv")
    assert list(labels_of("moved/tags.csv")) == [f"{Path.cwd()}/moved/{n}.jpg" for n in range(4)]


def test_a_killed_job_goes_on_where_it_stopped(project, monkeypatch):
    draw_new(12)
    add = extraction.SharedStore.add

    def dying(store, *arguments):
        add(store, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "FIRST_WAIT_SECONDS", 0)
        patch.setattr(extraction.SharedStore, "add", dying)
        with pytest.raises(KeyboardInterrupt):
            Predictor.from_run(head="vit").predict(sorted(Path("new").iterdir()), store=True)
    assert "8 went through the nets" in project.ok("predict", "new", "--head", "vit").stderr


def test_only_an_unedited_output_is_replaced(project, monkeypatch):
    Path("mine.csv").write_text("path,label\na.jpg,cat\n")
    assert "not written by" in project.fails("predict", "photos", "--out", "mine.csv")
    assert Path("mine.csv").read_text() == "path,label\na.jpg,cat\n"
    project.ok(*TAG, "--head", "vit")
    project.ok(*TAG, "--head", "both", "--top-k", 2)
    written = Path("tags.csv").read_text()
    assert "label_2" in written
    for edited in (written + "my note\n", written.replace(",beach,", ",shore,"), written[:-99]):
        Path("tags.csv").write_text(edited)
        assert "edited" in project.fails(*TAG)
        assert Path("tags.csv").read_text() == edited
    Path("tags.csv").write_text(written)
    with monkeypatch.context() as patch:  # the edit comes while the job runs
        compute = Engine.__call__
        patch.setattr(
            Engine, "__call__", lambda *x: (Path("tags.csv").write_text("mine"), compute(*x))[1]
        )
        assert "edited" in project.fails("predict", draw_new(1)[0], "--out", "tags.csv")
    assert Path("tags.csv").read_text() == "mine"
    with claim(Path("other.csv"), "predict"):
        assert "Another process" in project.fails("predict", "photos", "--out", "other.csv")


def test_names_stay_text_and_read_back(project):
    names = [
        "=1+1.jpg",
        "'=1+1.jpg",
        'a,"b"\r\n.jpg',
        os.fsdecode(b"caf\xe9.jpg"),
        "caf\\udce9.jpg",
    ]
    for name in names:
        shutil.copy("photos/test/beach/16.jpg", name)
    for out in ("tags.csv", "tags.jsonl"):
        project.ok("predict", *names, "--out", out)
    written = list(labels_of("tags.csv"))
    assert len(written) == 5 and not any(path.startswith("=") for path in written)
    project.ok("predict", "tags.csv", "--out", "again.jsonl")
    for out in ("tags.jsonl", "again.jsonl"):
        rows = map(json.loads, Path(out).read_text().splitlines())
        assert [os.path.normpath(row["path"]) for row in rows if row["label"]] == names


def test_pictures_of_no_class_are_unknown_and_get_no_keyword_or_link(project):
    for index in range(5):
        draw_picture(Path(f"red/{index}.jpg"), (250, 10, 10), index)
    project.ok("predict", "red", "photos/test", "--precision", 0.8, "--out", "tags.csv")
    labels = [row["label"] for row in rows_of("tags.csv")]
    assert labels[:5] == ["unknown"] * 5 and labels[5:].count("unknown") <= 6
    rows = project.predict("red", "photos/test", "--xmp", "--sort-into", "sorted")
    tagged = {row["path"]: row["label"] for row in rows if row["familiar"] == "true"}
    assert len(tagged) >= 14 and not any(path.startswith("red") for path in tagged)
    assert {str(path.with_suffix("")) for path in Path().rglob("*.xmp")} == set(tagged)
    links = {
        str(link.resolve().relative_to(Path.cwd())): str(link.parent.relative_to("sorted"))
        for link in Path("sorted").rglob("*.jpg")
    }
    assert links == tagged


def test_a_second_label_set_keeps_the_first(project, tiny_siglip):
    def tag(labels, *options):
        words = ("--labels", labels, "--closed-set", "--xmp", "--sort-into", "sorted", *options)
        errors = project.ok("predict", "new", *words).stderr
        linked = {link.parent.name for link in Path("sorted").rglob("0.jpg")}
        assert set(values("dc:subject", "new/0.jpg.xmp")) == linked
        return len(linked), errors.count("1 of other classes kept (--replace-keywords")

    draw_new(1)
    assert [tag("sea,forest"), tag("cat,dog")] == [(1, 0), (2, 2)]
    assert tag("cat,dog", "--replace-keywords") == (1, 0)
    assert "needs --xmp" in project.fails("predict", "new", "--replace-keywords")
    Path("new/0.jpg.xmp").write_text("<html/>")
    assert "No sidecar could be written" in project.fails("predict", "new", "--xmp")


def test_search_takes_several_examples_and_lists_no_copy_or_blank(project, tiny_siglip):
    def found(*words):
        rows = csv.DictReader(project.ok("search", "new", *words).stdout.splitlines())
        return {row["path"]: float(row["score"]) for row in rows}

    files = [str(file) for file in draw_new(3)]
    shutil.copy("new/0.jpg", "new/copy.jpg")
    Image.new("RGB", (60, 60)).save("new/black.jpg")
    Path("examples").mkdir()
    first, second = (shutil.copy(file, "examples") for file in files[:2])
    scores = found("--like", first, "--like", second)
    assert sorted(scores) == files and scores == found("--like", "examples")
    assert scores[files[0]] == pytest.approx(scores[files[1]], abs=1e-5) and scores[files[0]] < 1
    assert next(iter(found("--like", "new/black.jpg"))) == "new/black.jpg"
    as_blank = found("--text", "blank")["new/black.jpg"]
    listed = [found("--text", text).get("new/black.jpg") for text in ("barn", "a sea", "xyz", "q")]
    assert None in listed and all(score >= as_blank for score in listed if score is not None)


def test_a_command_replaces_only_its_own_output(project, tiny_siglip):
    Path("in.csv").write_text("path,id\nphotos/test/forest/16.jpg,7\n")
    tag, search = ("predict", "in.csv", "--tags", "sea"), ("search", "in.csv", "--text", "sea")
    extract = "extract-features", "in.csv"
    for first, second, name in [
        (tag, search, "a.csv"),
        (search, tag, "b.csv"),
        (tag, extract, "a.parquet"),
        (extract, tag, "b.parquet"),
    ]:
        project.ok(*first, "--out", name)
        written = Path(name).read_bytes()
        assert "not written by this command" in project.fails(*second, "--out", name)
        assert Path(name).read_bytes() == written
        project.ok(*first, "--out", name)


def test_sidecars_are_not_counted_as_passed_over(project):
    project.ok("predict", "photos/test", "--xmp")
    Path("photos/test/notes.txt").touch()
    assert "Passed over 1 file(s): 1 .txt." in project.ok("predict", "photos/test").stderr


def test_a_persons_unknown_stands_in_a_model_of_tags_alone(project, tiny_siglip):
    rows = [f"{file},unknown,{n % 2}\n" for n, file in enumerate(draw_new(4))]
    Path("labels.csv").write_text("path,label,night\n" + "".join(rows))
    project.ok("run", "--dataset", "labels.csv")
    found = [(row["label"], row["tags"], row["source"]) for row in project.predict("new")]
    assert found == [("unknown", "", "person"), ("unknown", "night", "person")] * 2


def test_a_job_that_labels_nothing_fails_and_writes_nothing(project, monkeypatch):
    Path("broken.jpg").write_text("<html>")
    assert "broken.jpg" in project.fails("predict", "broken.jpg", "--out", "tags.csv")
    assert "48" in project.fails("predict", "photos", "--precision", 0.999, "--out", "a/b.csv")
    compute = Engine.__call__
    monkeypatch.setattr(Engine, "__call__", lambda *x: {k: v / 0 for k, v in compute(*x).items()})
    for count in (2, 9):
        draw_new(count)
        assert "not finite" in project.fails("predict", "new", "--out", "tags.csv")
    assert not Path("tags.csv").exists() and not Path("a").exists()


def test_tagging_works_with_no_store(project, monkeypatch):
    draw_new()
    expected = project.predict("new", "photos/test", "--no-store")
    assert not Path("cache").exists()
    Path("file").touch()
    monkeypatch.setenv("PIPELINE_CACHE", "file/cache")
    assert project.predict("new", "photos/test") == expected
    assert "Nothing was stored" in project.ok("predict", "new").stderr
    assert "could not be stored" in project.fails("extract-features", "new")


def test_the_store_is_listed_pruned_and_cleared(project):
    draw_new(3), draw_new(5, "sand", "beach")
    project.ok("extract-features", "new", "sand", "--head", "vit")
    where, _, row = project.ok("store").stdout.splitlines()
    assert str(store_folder()) in where and row.split()[1:4] == ["test_vit", "float32", "8"]
    Path("unmounted").mkdir()
    assert "no images" in project.fails("store", "prune", "new", "unmounted")
    assert project.ok("store", "prune", "new").stdout.split()[-2] == "3"
    assert "5 went through" in project.ok("predict", "new", "sand", "--head", "vit").stderr
    assert "no net" in project.fails("store", "clear", "--net", "..")
    project.ok("extract-features")
    project.ok("store", "clear")
    assert not list(Path("cache").glob("*.sqlite"))
    assert not list(store_folder().rglob("*.h5")) and project.evaluate()["n_test"] == 18


def test_search_ranks_by_cosine(project, tiny_siglip, monkeypatch):
    def found(*words):
        return list(csv.DictReader(project.ok("search", "photos", *words).stdout.splitlines()))

    Path("photos/broken.jpg").write_text("<html>")
    example = shutil.copy("photos/test/forest/16.jpg", "example.jpg")
    rows = found("--like", example, "--top", 5)
    assert (rows[0]["path"], float(rows[0]["score"])) == (
        "photos/test/forest/16.jpg",
        pytest.approx(1),
    )
    assert len(rows) == 5 and all("/forest/" in row["path"] for row in rows)

    import torch
    import transformers

    from pipeline.images.transforms import read_resized
    from pipeline.nets.base import to_rgb
    from pipeline.tagging.zero_shot import VIEWS, DualEncoder

    monkeypatch.setattr(extraction.Encoder, "engine", None)  # stored pictures need no net
    rows = found("--text", "Red barn", "--top", 99)
    scores = [float(row["score"]) for row in rows]
    assert len(rows) == 66 and scores == sorted(scores, reverse=True)
    pixels = to_rgb(torch.tensor(read_resized(rows[0]["path"], VIEWS))[None]) * 2 - 1
    vector = transformers.SiglipVisionModel.from_pretrained(tiny_siglip)(pixels).pooler_output
    phrase = DualEncoder().text(["red barn"])
    assert scores[0] == pytest.approx(torch.cosine_similarity(vector, phrase).item(), abs=0.02)

    project.ok("search", "photos", "--like", example, "--out", "out/found.csv")
    project.ok("search", "photos", "--like", example, "--out", "out/found.csv", "--top", 1)
    assert rows_of("out/found.csv")[0]["path"] == "../photos/test/forest/16.jpg"
    assert "either" in project.fails("search", "photos")
    assert "Cannot read" in project.fails("search", "photos", "--like", "photos/broken.jpg")
