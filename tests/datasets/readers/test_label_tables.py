"""Tables of labels: among the images of a folder, with a column a class, and as --labels."""

import json
import shutil
from pathlib import Path

import pytest
from data_fixtures import named, write, write_classes, write_pictures
from support import Project

from pipeline.datasets.readers.folders import list_folder
from pipeline.datasets.readers.lists import read_labels
from pipeline.datasets.readers.manifest import first_with_several, list_manifest
from pipeline.datasets.readers.tables import read_table
from pipeline.datasets.sources import load_split, split_count
from pipeline.runtime.errors import UserError
from pipeline.tagging.inputs import expand

ROOT = Path("set")
BATCHED = {f"batch{n % 2}/{name}{n}.png": name for name in ("beach", "forest") for n in range(4)}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(header, rows):
    return "".join(f"{','.join(map(str, row))}\n" for row in [[header], *rows])


def json_lines(rows, label="label"):
    return "".join(json.dumps({"file_name": path, label: name}) + "\n" for path, name in rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", json_lines(BATCHED.items())),
        ("metadata.csv", table("file_name,label", BATCHED.items())),
    ],
)
def test_the_hubs_metadata_overrules_the_folders(name, text):
    for part in ("train", "test"):
        write_pictures(ROOT, *(f"{part}/{path}" for path in [*BATCHED, "batch0/other.png"]))
        write(ROOT / part / name, text)
    split = load_split("set")
    assert (split.classes, split_count("set")) == (("beach", "forest"), 1)
    assert named(split, "test") == [(f"test/{path}", label) for path, label in BATCHED.items()]
    assert set(split.unreadable) == {"train/batch0/other.png", "test/batch0/other.png"}


def test_the_rest_of_a_table_beside_a_test_folder_is_for_training():
    rows = [(f"{top}/{path}", c) for top in ("images", "test") for path, c in BATCHED.items()]
    write_pictures(ROOT, *dict(rows))
    write(ROOT / "metadata.csv", table("file_name,label", rows))
    split = load_split("set")
    assert (named(split, "train"), named(split, "test")) == (rows[:8], rows[8:])


def test_a_table_at_the_top_of_an_archive_is_used():
    write_pictures(ROOT / "images", *BATCHED)
    write(ROOT / "metadata.jsonl", json_lines((f"images/{p}", c) for p, c in BATCHED.items()))
    archive = shutil.make_archive("set", "zip", ".", "set")
    assert (load_split(archive).classes, split_count(archive)) == (("beach", "forest"), 10)


@pytest.mark.parametrize("parts", [[""], ["train/", "valid/", "test/"]])
def test_a_column_a_class_gives_plain_classes(parts):
    rows = [(f"{n}.png", f" {n % 2}", f" {1 - n % 2}", " 0") for n in range(10)]
    rows += [("10.png", 0, 0, 1), ("11.png", 0, 0, 0)]
    for part in parts:
        write_pictures(ROOT, *(part + row[0] for row in rows))
        file = write(
            ROOT / part / "_classes.csv", table("filename, Beach, forest, Unlabeled", rows)
        )
    split = load_split("set")
    assert (split.classes, len(split.all_rows)) == (("Beach", "forest"), 10 * len(parts))
    assert len(split.val) == (10 if len(parts) > 1 else 0)
    assert list_manifest(file).entries[:2] == [("0.png", "forest"), ("1.png", "Beach")]
    assert read_labels(file) == ["forest", "Beach"]


@pytest.mark.parametrize(
    ("text", "classes", "sea", "night"),
    [
        ("path,Sea,night\na,1,0\nb,1,1\nc,,1\nd,,\n", ["", "", ""], "11-", "011"),
        ("path,Sea,night\na,1,\nb,1,\nc,,1\n", ["", "", ""], "11-", "--1"),
        ("path,Sea,night\na,1,0\nb,0,1\nc,0,0\n", ["", "", ""], "100", "010"),
        ("path,label\na,Sea\nb,night|Sea\nc,unknown\nd,\n", ["", "", ""], "110", "010"),
        ("path,label,tags\na,x,Sea\nb,,night\nc,Unknown,\n", ["x", "", "unknown"], "10-", "01-"),
        ("path,label,Sea,night,note\na,x,1,,hi\nb,y,,0.0,\nc,,0,,\n", ["x", "y", ""], "1-0", "-0-"),
        (
            "path,label,confidence,error,tags,source,score:Sea,score:night\n"
            "a,x,1,,Sea,model,1,0\nb,unknown,1,,,model,0,0\nc,unknown,1,,Sea,abstained,1,1\n",
            ["x", "unknown", ""],
            "101",
            "00-",
        ),
    ],
)
def test_tables_of_tags(text, classes, sea, night):
    for name in "abcd":
        write(Path(name), "")
    listing = list_manifest(write(Path("tags.csv"), text))
    assert listing.entries == list(zip("abc", classes, strict=True))
    assert listing.tags == {
        tag: {path: cell == "1" for path, cell in zip("abc", cells, strict=True) if cell != "-"}
        for tag, cells in (("Sea", sea), ("night", night))
    }


def test_a_table_of_tags_is_also_a_list_of_paths():
    file = write(Path("tags.csv"), "path,sea,night\na.png,1,0\nb.png,1,1\n")
    assert "label" not in read_table(file, ["path"]).columns  # a review takes it as a list


@pytest.mark.parametrize("separator", [" ", ", ", ";"])
def test_tags_that_never_stand_alone_are_tags(separator):
    cells = ["clear beach", "hazy beach road", "clear forest road", "hazy forest"]
    write_pictures(ROOT / "train-jpg", *(f"chip_{n}.png" for n in range(4)))
    rows = [(f"chip_{n}", f'"{cell.replace(" ", separator)}"') for n, cell in enumerate(cells)]
    write(ROOT / "train.csv", table("image_name,tags", rows))
    for dataset in ("set", "set/train.csv"):
        split = load_split(dataset, for_tagger=True)
        assert (split.classes, split.tags) == ((), ("beach", "clear", "forest", "hazy", "road"))
        assert split.all_rows.tags.sum(0).tolist() == [2] * 5
        with pytest.raises(UserError, match="which need frozen-siglip"):
            load_split(dataset)


def test_names_that_share_words_are_classes():
    assert not first_with_several(["red car", "blue car", "red bus", "blue bus", "other"])
    assert not first_with_several(["living room", "dining room", "hotel dining room", "ski slope"])


def test_the_only_table_of_a_folder_without_class_folders_is_used():
    write_pictures(ROOT / "images", "1.png", "2.png")
    write(ROOT / "mine.csv", "id,label\n1,a\n2,b\n")
    assert list_folder(ROOT).parts == {"all": [("images/1.png", "a"), ("images/2.png", "b")]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", table("path,label", BATCHED.items())),
        ("batch0/notes.tsv", "path\tlabel\nbeach0.png\tbeach\nforest0.png\tforest\n"),
        ("unknown-column.csv", table("filename,species", BATCHED.items())),
        ("no-header.csv", table("", BATCHED.items())),
        ("latin.csv", table("path,label,légende", BATCHED.items()).encode("cp1252")),
        ("metadata.jsonl", json_lines(BATCHED.items(), "species")),
        ("metadata.jsonl", json_lines(BATCHED.items()) + "[1]\n"),
        ("Labels.xlsx", b"PK"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_table_that_may_overrule_the_folders_is_named_in_a_refusal(name, content):
    write(write_pictures(ROOT, *BATCHED) / name, content)
    with pytest.raises(UserError, match=f"^set/{name}"):
        list_folder(ROOT)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nsea_side/0.png,Sea side\nwood/0.png,wood\nwood/1.png,unknown\n",
        "path,label\nsea_side/0.png,0\nsea_side/1.png,0\nwood/0.png,1\n",
        "path,kind\nwood/0.png,wood\nwood/1.png,wood\nsea_side/0.png,sea_side\nsea_side/1.png,sea_side",
        "path,label,confidence,error\nwood/0.png,sea,0.6,\n",
        "path,score\nwood/0.png,0.3\nwood/1.png,0.2\n",
        "path,label\n/elsewhere/a.png,x\n",
        "class_index,class\n0,sea\n1,wood\n",
        "",
    ],
    ids=["same", "numbers", "other column", "predict", "search", "other images", "names", "empty"],
)
def test_other_tables_leave_the_class_folders_in_force(text):
    expected = list_folder(write_classes(ROOT, "sea_side", "wood")).parts
    write(ROOT / "metadata.csv", text)
    assert list_folder(ROOT).parts == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "path,label\na.jpg,beach\nb.jpg,forest\nc.jpg,beach\nd.jpg,unknown\n"),
        ("labels.csv", "id;Class Name\n0;beach\n1;forest\n"),
        ("column.csv", "label\nbeach\nforest\n"),
        ("titled.csv", "My classes\n\nLabel\nbeach\nforest\n"),
        ("plain.csv", "beach\nforest\n"),
        ("metadata.jsonl", json_lines(BATCHED.items())),
        ("categories.txt", "/b/beach 0\n/f/forest 1\n"),
        ("numbered.txt", "1: forest\n0: beach\n"),
        ("ClassName.txt", "/b/beach\n/f/forest\n"),
    ],
)
def test_labels_come_from_a_table_or_a_numbered_list(name, text):
    assert read_labels(write(Path(name), text)) == ["beach", "forest"]


@pytest.mark.parametrize("names", [["gate 1", "pier 2"], ["room 0", "room 1"], ["sea", "scene"]])
def test_plain_names_stay_whole(names):
    assert read_labels(write(Path("names.csv"), "\n".join(names))) == names


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels.txt", "path,label\n10016.jpg,sea\n", "lists images"),
        ("train.txt", "sea/1.jpg 0\nwood/2.jpg 1\n", "lists images"),
        ("labels.csv", "10016.jpg,sea\n", "no header that names 'label'"),
        ("labels.csv", "file,sea,wood\na.jpg,1,0\nb.jpg,0,yes\n", "line 3 has 'yes' in 'wood'"),
    ],
)
def test_lines_that_are_no_labels_are_refused(name, text, message):
    with pytest.raises(UserError, match=message):
        read_labels(write(Path(name), text))


def test_urls_are_refused_as_they_were_written():
    url = "https://example.invalid/a.jpg"
    write_pictures(Path(), "a.png")
    for name, text in {"list.txt": f"a.png\n{url}\n", "list.csv": f"path\n{url}\n"}.items():
        with pytest.raises(UserError, match=f"^{url} is a URL"):
            expand([write(Path(name), text)])
    with pytest.raises(UserError, match=f"^{url} is a URL"):
        expand([Path("a.png"), Path(url)])
    write(Path("urls.csv"), f"path,label\n{url},a\n")
    assert f"{url} is a URL" in Project(Path()).fails("run", "--dataset", "urls.csv")
