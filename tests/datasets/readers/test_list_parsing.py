import csv
import io
import tempfile
import unicodedata
from pathlib import Path

import pytest
from data_fixtures import named, write, write_pictures
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pipeline.datasets.readers.lists import find_paths, read_labels, read_numbered
from pipeline.datasets.readers.manifest import first_with_several, list_manifest
from pipeline.datasets.sources import load_split, split_count
from pipeline.runtime.errors import UserError
from pipeline.tagging.inputs import expand

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
words = st.lists(st.text("abé07,;'#-", min_size=1, max_size=5), min_size=1, max_size=3).map(
    " ".join
)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
marks = st.sampled_from(["", "\ufeff"])


def parse(reader, name, text):
    with tempfile.TemporaryDirectory() as folder:
        return reader(write(Path(folder, name), text))


@seeded
@given(
    rows=st.lists(st.tuples(words, words | st.sampled_from(["007", 'a "b"'])), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    end=line_ends,
    mark=marks,
    title=st.sampled_from([[], [["Holiday photos", ""], []]]),
    header=st.sampled_from([["path", "label"], ["Path", " LABEL "]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    slash=st.sampled_from("/\\"),
)
def test_a_manifest_reads_the_same_however_it_was_saved(
    rows, delimiter, end, mark, title, header, quoting, slash
):
    assume(not first_with_several({label for _, label in rows}))  # such a manifest is refused
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting)
    body = [[f"in{slash}{name}.jpg", label] for name, label in rows]
    writer.writerows([*title, header, ["", ""], *body, []])
    listing = parse(list_manifest, "m.csv", mark + text.getvalue())
    assert listing.parts == {"all": [(f"in/{name}.jpg", label) for name, label in rows]}


@seeded
@given(st.lists(st.tuples(words, st.integers(0, 999))), line_ends, marks, st.sampled_from(" \t"))
def test_a_caffe_list_reads_the_same_however_it_was_saved(entries, end, mark, gap):
    text = mark + (end * 2).join(f"{path}{gap}{number} " for path, number in entries)
    assert parse(read_numbered, "train.txt", text) == entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\na.png,x\n", "column 'file' of .* names no image"),
        ("a.png,x\n", "no header that names 'path' and 'label'"),
        ("path,label,Label\na.png,x,y\n", "two columns named 'label'"),
        ("path,label\na.png,x\n,y\n", "line 3: no path"),
        ("path,label\na, b.png,x\n", "line 2: more cells"),
        ('path,label\n"a.png,x\nb.png,y\n', "line 2: .*quotation marks"),
        ("path,label,split\na.png,x,holdout\n", "line 2: the split is 'holdout'"),
        ("path,label\na.png,Beach\nb.png,beach\n", "line 3: .*one spelling"),
        ("path,label\na.png,x\nb.png,y\n", r"a\.png \(no such file\)"),
        ("path,label\na.png,café\n".encode("cp1252"), "Save it as UTF-8"),
        ("path,label\n".encode("utf-16"), "Save it as UTF-8"),
        ("path,label\n".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_manifest_gets_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_split(str(write(tmp_path / "m.csv", text)))


def test_a_manifest_keeps_odd_names_and_lists_missing_files(tmp_path):
    write_pictures(tmp_path, "a.png", "b.png", "c.png", "d.png")
    rows = "a.png,007,train\nb.png,NA,Train\nc.png,None,train\nd.png,NA,test\ne.png,007,test\n"
    file = str(write(tmp_path / "m.csv", "path,label,split\n" + rows))
    split = load_split(file)
    assert (split.dataset, split.classes, split_count(file)) == ("m", ("007", "NA", "None"), 1)
    assert named(split, "test") == [("d.png", "NA")]
    assert split.unreadable == {"e.png": "no such file"}


def test_paths_are_found_as_the_disk_spells_them(tmp_path):
    on_disk = tmp_path / unicodedata.normalize("NFD", "café/été 1.jpg")
    write(on_disk, b"")
    lines = [
        "café/été 1.jpg",
        '"café\\été 1.JPG"',
        "",
        "./café/été 1.jpg ",
        str(on_disk),
        "gone.jpg",
    ]
    *found, gone = find_paths(tmp_path / "list.txt", [line.strip() for line in lines if line])
    assert [on_disk.samefile(path) for path in found] == [True] * 4
    assert gone == str(tmp_path / "gone.jpg")


def test_paths_come_from_a_tables_path_column(tmp_path):
    file = write(tmp_path / "list.CSV", "Survey\nid;Path\n1;a, b.jpg\n;\n2;c.jpg\n")
    assert expand([file]) == [str(tmp_path / "a, b.jpg"), str(tmp_path / "c.jpg")]


def test_labels(tmp_path):
    assert read_labels(write(tmp_path / "l", "\ufeffbeach, sandy \r\n\r\n007")) == [
        "beach, sandy",
        "007",
    ]
    with pytest.raises(UserError, match="lines 1 and 3"):
        read_labels(write(tmp_path / "l", "a\nb\na\n"))
    with pytest.raises(UserError, match="empty"):
        read_labels(write(tmp_path / "l", "\n"))


def test_caffe_classes_keep_their_numbers_order(tmp_path):
    write_pictures(tmp_path, "train/a 1.png", "train/b.png", "c.png")
    write(tmp_path / "train.txt", "a 1.png 10\nb.png 2\n")
    write(tmp_path / "test.txt", "/c.png 10\n")
    split = load_split(str(tmp_path))
    assert split.classes == ("2", "10")
    assert named(split, "train") == [("train/a 1.png", "10"), ("train/b.png", "2")]
    assert named(split, "test") == [("c.png", "10")]


@pytest.mark.parametrize(
    ("first", "names", "expected"),
    [
        (0, "label\nanimals\ndrinks", None),
        (1, "animals\ndrinks\nspare", None),
        (1, "background\nzoo\nbar", ("zoo", "bar")),
        (0, "drinks 1\nanimals 0", ("animals", "drinks")),
        (1, "2: soft drinks\n1: animals\n0: none", ("animals", "soft drinks")),
        (0, "room 1\nroom 0", ("room 1", "room 0")),
    ],
)
def test_a_file_of_names_never_shifts_them(tmp_path, first, names, expected):
    write_pictures(tmp_path, "zoo/1.png", "bar/1.png")
    write(tmp_path / "train.txt", f"zoo/1.png {first}\nbar/1.png {first + 1}\n")
    write(tmp_path / "Labels.TXT", names)
    if expected:
        assert load_split(str(tmp_path)).classes == expected
    else:
        with pytest.raises(UserError, match="shifted by one"):
            load_split(str(tmp_path))


def test_caffe_classes_are_named_by_a_file_or_their_folders(tmp_path):
    write_pictures(tmp_path, "all/zoo/1.png", "all/bar/1.png")
    write(tmp_path / "train.txt", "all\\zoo\\1.png 0\nall\\bar\\1.png 1\n")
    assert load_split(str(tmp_path)).classes == ("zoo", "bar")
    write(tmp_path / "labels.txt", "animals\ndrinks\n")
    assert load_split(str(tmp_path)).classes == ("animals", "drinks")
    write(tmp_path / "labels.txt", "animals\n")
    with pytest.raises(UserError, match="no name for class 1"):
        load_split(str(tmp_path))


def test_a_caffe_line_without_a_number_is_named(tmp_path):
    write(tmp_path / "train.txt", "a.png 0\n\nb.png\n")
    with pytest.raises(UserError, match=r"train\.txt, line 3"):
        load_split(str(tmp_path))
