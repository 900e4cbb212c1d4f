"""Tables that other programs, or this one, wrote."""

import csv
import io
import os
from pathlib import Path

import pytest
from data_fixtures import write, write_pictures

from pipeline.datasets.readers.manifest import list_manifest
from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.runtime.errors import UserError
from pipeline.tagging.inputs import expand

PREDICTED = "path,label,confidence,error,calibrated\n"
ODD_NAMES = [
    *("a.png", " a.png", "a.png ", "'a.png", '"a.png"', "=a.png", "'=a.png", "-a.png", "@a.png"),
    *("a\nb.png", "a \nb.png", "a\r\nb.png", "a\rb.png", "\ta.png", "\ufeffa.png", "a,b;c.png"),
    *("in/a.png", "in\\a.png", "caf\udce9.png", "caf\\udce9.png", "caf%E9.png", "café.png"),
    *("file:caf%E9.png", "file:a.png", "A.png", "path"),
]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(text, name="labels.csv"):
    return list_manifest(write(Path(name), text))


@pytest.mark.parametrize("folder", ["", "../photos/"])
def test_any_path_and_label_read_back_exactly(folder):
    write_pictures(Path("out", folder).resolve(), *ODD_NAMES)
    labels = ["=sum", "'=sum", "'tis", "-5", "@home", "+x"]
    rows = [(folder + name, labels[n % len(labels)]) for n, name in enumerate(ODD_NAMES)]
    text = "path,label\n" + "".join(csv_line([path_cell(path), label]) for path, label in rows)
    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert listed(text, "out/tags.csv").parts == {"all": rows}
    place = "photos/" if folder else "out/"
    assert expand(["out/tags.csv"]) == [place + name for name in ODD_NAMES]


def test_an_ordinary_path_is_written_as_it_is():
    for path in ("photos/a b.jpg", "../=a.jpg", "/p/été, 1.jpg", "C:\\p\\a.jpg"):
        assert path_cell(path) == path


def test_rows_without_a_label_are_counted():
    write_pictures(Path(), *(f"{n}.png" for n in range(6)))
    rows = "0.png,a,.9,\n1.png,unknown,.2,\n2.png,,,empty file\n3.png,b,,cut\n4.png,No_Label,,\n"
    listing = listed(PREDICTED + rows + "5.png,b,.8,\n")
    assert listing.parts == {"all": [("0.png", "a"), ("5.png", "b")]}
    assert listing.notes == ["Left out 2 image(s) with no label (blank, 'No_Label')."]
    assert listed("path,label,split\n0.png,a,train\n1.png,,\n").parts == {"train": [("0.png", "a")]}


@pytest.mark.parametrize("start", [".", "elsewhere"])
def test_predictions_of_the_first_release_read(monkeypatch, tmp_path, start):
    """It wrote paths from the working folder, guarded with ' and with odd bytes escaped."""
    names = ["p/a.png", "=b.png", "p/caf\udce9.png"]
    write_pictures(Path(), *names, "elsewhere/other.png")
    rows = "p/a.png,x,1,,true\n'=b.png,'-y,1,,true\np/caf\\udce9.png,x,1,,true\n"
    file = write(tmp_path / "out/deep/tags.csv", PREDICTED + rows)
    monkeypatch.chdir(start)
    paths = [str(tmp_path / name) for name in names]
    assert list_manifest(file).parts == {"all": list(zip(paths, ["x", "-y", "x"], strict=True))}
    assert expand([file]) == paths


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("id,label", "{}"),
        ("image_id,target", "{}.png"),
        ("Image Name,Class", "{}.PNG"),
        ("file_name,labels", "set/{}.png"),
        ("image,choice", "/data/upload/3/0a1b2c3d-{}.png"),
        ("image,choice", "http://localhost:8080/data/local-files/?d=train%20images/set/{}.png"),
    ],
)
def test_other_programs_tables_find_their_files(header, cell):
    write_pictures(Path("train images/set"), "1.png", "2.png")
    listing = listed(f"{header}\n{cell.format(1)},a\n{cell.format(2)},b\n")
    assert listing.parts == {"all": [(f"train images/set/{n}.png", c) for n, c in ("1a", "2b")]}
    assert "labels.csv" in listing.notes[0]


def test_a_label_studio_export():
    write_pictures(Path(), "p/1.png", "p/2.png", "p/3.png")
    rows = '7,beach,1,p/2.png\n7,"{""choices"": [""wood""]}",2,p/3.png\n,,3,p/1.png\n'
    listing = listed("annotator,choice,id,image\n" + rows)
    assert listing.parts == {"all": [("p/2.png", "beach"), ("p/3.png", "wood")]}
    assert "took 'image' as the path and 'choice' as the label" in listing.notes[0]


def test_ids_that_fit_two_folders_are_not_guessed():
    write_pictures(Path(), "train/1.png", "train/2.png", "test/1.png", "test/2.png")
    text = "id,label\n1,a\n2,b\n"
    assert listed(text, "train.csv").parts == {"all": [("train/1.png", "a"), ("train/2.png", "b")]}
    with pytest.raises(UserError, match="fit images in both test and train"):
        listed(text)
    write_pictures(Path(), "train/1.jpg")
    with pytest.raises(UserError, match=r"'1' may be train/1\.jpg or train/1\.png"):
        listed(text, "train.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n17,a\n", "column 'id' of labels.csv names no image .* such as '17'"),
        ("\n", "is empty"),
        ("path,label\n1.png,\n2.png,unknown\n", "All 2 row.* have no label"),
        ("id,breed\n1,a\n", "columns are: id, breed. Rename .* label to label"),
        ("path;class;category\n1.png;a;b\n", "columns are: path, class, category. Rename"),
        ("image,choice\ns3://bucket/1.png,a\n", "s3://bucket/1.png is a URL"),
    ],
)
def test_a_table_that_cannot_be_used_says_what_to_change(text, message):
    with pytest.raises(UserError, match=message):
        listed(text)


def labelled(*labels):
    return listed("path,label\n" + "".join(csv_line([os.devnull, label]) for label in labels))


@pytest.mark.parametrize(
    "cell",
    [
        *("beach;sunset", "beach, forest", "beach forest", "Beach+forest"),
        "beach/forest",
    ],
)
def test_several_labels_in_a_cell_are_refused(cell):
    with pytest.raises(UserError, match=r"line 4: .* Join tags with"):
        labelled("beach", "forest", cell)


@pytest.mark.parametrize("cell", ["sea|sky", "['sea', 'sky']", '{"choices": ["sea", "sky"]}'])
def test_lists_in_a_cell_are_tags(cell):
    assert list(labelled("beach", cell).tags) == ["beach", "sea", "sky"]


def test_names_of_several_words_are_one_label():
    names = ["forest", "road", "forest road", "Paris, France", "Nice, France", "bed & breakfast"]
    assert [name for _, name in labelled(*names, "[new]").parts["all"]] == [*names, "[new]"]


def test_label_studios_document_root_may_be_above_the_table():
    write_pictures(Path(), "photos/a b/1.png")
    listing = listed("image,choice\n/data/local-files/?d=photos/a%20b/1.png,x\n", "photos/l.csv")
    assert listing.parts == {"all": [(str(Path("photos/a b/1.png").resolve()), "x")]}
