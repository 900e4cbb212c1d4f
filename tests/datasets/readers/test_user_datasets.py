import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data_fixtures import named, picture, write, write_classes, write_pictures
from PIL import Image
from support import Project

from pipeline.datasets.duplicates import duplicate_groups, shared_with_test
from pipeline.datasets.readers.folders import list_folder
from pipeline.datasets.sources import dataset_name, is_local, load_split, split_count
from pipeline.images import signatures
from pipeline.runtime.errors import UserError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


def sizes(split):
    return tuple(len(rows) for rows in split.parts.values())


def test_nested_classes_stay_distinct(root):
    classes = ("007", "church/indoor", "church/outdoor", "market/indoor")
    split = load_split(str(write_classes(root, *classes)))
    assert (split.classes, sizes(split), split.official) == (classes, (16, 0, 4), False)
    assert all(path.startswith(name) for path, name in named(split, "test"))
    assert split_count(str(root)) == 10


def test_initials_are_no_part_of_a_name(root):
    write_classes(root, "a/abbey", "c/church/indoor")
    assert load_split(str(root)).classes == ("abbey", "church/indoor")


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["train"], (10, 0, 0)),
        (["train", "val"], (10, 0, 10)),
        (["Training", "Testing"], (10, 0, 10)),
        (["train", "valid", "test"], (10, 10, 10)),
    ],
)
def test_part_folders(root, parts, expected):
    write_classes(root, *(f"{part}/{name}" for part in parts for name in "ab"))
    write(root / "train.txt", "train/a/0.png\n")
    split = load_split(str(root))
    assert (split.classes, sizes(split)) == (("a", "b"), expected)
    with pytest.raises(UserError, match="no split 2"):
        load_split(str(root), number=2)


def test_train_may_be_a_class(root):
    assert load_split(str(write_classes(root, "bus", "train"))).classes == ("bus", "train")
    write_classes(root, "train_station", "bus_station", "test_track")
    assert len(load_split(str(root)).classes) == 5


def test_links_between_classes_make_no_class_but_links_to_elsewhere_do(root, tmp_path):
    write_classes(root, "b", "c")
    write_classes(tmp_path, "elsewhere")
    for link, target in {"a": "b", "b/x": "../c", "c/y": "../b", "d": "../elsewhere"}.items():
        (root / link).symlink_to(target)
    split = load_split(str(root))
    assert (split.classes, sizes(split)) == (("b", "c", "d"), (12, 0, 3))
    assert split.unreadable["a"] == "a second way to b"


def test_a_class_folder_without_images_is_listed(root):
    write(write_classes(root, "a", "b") / "raw/1.CR2", b"raw")
    assert load_split(str(root)).unreadable == {"raw": "no image of a known format"}


def test_years_may_be_the_classes(root):
    assert load_split(str(write_classes(root, "1950", "1960"))).classes == ("1950", "1960")


@pytest.mark.parametrize("top", ["", "train/"])
def test_folders_of_unlabelled_pictures_are_no_class(root, top):
    names = ("a", "b", "unknown", "no_label", "Unlabeled/2023", "unknown_soldier")
    listing = list_folder(write_classes(root, *(top + name for name in names)))
    (entries,) = listing.parts.values()
    assert {name for _, name in entries} == {"a", "b", "unknown_soldier"}
    assert listing.notes[0].startswith("Left out 15 image(s) with no label")


def test_val_may_be_a_link_to_test(root):
    write_classes(root, "train/a", "train/b", "test/a")
    (root / "val").symlink_to("test")
    assert [len(entries) for entries in list_folder(root).parts.values()] == [5, 10, 5]


def test_labels_do_not_shift_when_test_lacks_a_class(root):
    write_classes(root, "train/a", "train/b", "train/c", "test/c")
    (root / "test/a").mkdir()
    assert load_split(str(root)).test.labels.tolist() == [2] * 5


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/a", "train/b", "test/B"], "test images but no training image for 'B'"),
        (["only"], "two classes or more.*'only'"),
        (["."], "two classes or more.*not inside a class folder"),
        (["test/a", "test/b"], "no train/"),
        (["train/a", "train/b", "holdout/a"], "holdout/ beside train/"),
        (["x/train/a", "x/train/b", "x/test/a"], "x/test/a and x/train/a look like parts"),
        (["a/Train", "a/val", "b/Train"], "a/Train and a/val look like parts"),
        (["seg_train/a", "seg_train/b", "seg_test/b"], "look like parts"),
        (["a", "a/2023", "b"], "a/2023 may be a class of its own or more images of a. For a"),
        (["train/a", "train/b", "test/a/more"], "a/more may be a class"),
        (["a/2023-05 Rome", "b/x"], "may be a class"),
        (["a/DCIM/100APPLE", "b"], "may be a class"),
        (["Beach", "beach", "wood"], "Beach and beach differ only in letter case"),
    ],
)
def test_an_unusable_folder_gets_its_cause(root, folders, message):
    with pytest.raises(UserError, match=message):
        load_split(str(write_classes(root, *folders)))


def test_unusable_files_are_left_out_and_listed(root):
    write_classes(root, "train/a", "train/b", "test/a")
    write_pictures(root, "loose.png", "train/loose.png", "extra/1.png", "__MACOSX/a/1.png")
    write(root / "test/a/0.png", picture("cut")[:45])
    (root / "train/b/link.png").symlink_to("nowhere")
    split = load_split(str(root))
    assert sizes(split) == (10, 0, 4)
    assert set(split.unreadable) == {
        *("loose.png", "train/loose.png", "extra/1.png"),
        *("test/a/0.png", "train/b/link.png"),
    }


def test_only_failures_are_decoded_again(root, monkeypatch):
    bad = write(write_classes(root, "a", "b") / "a/bad.heic", b"not yet")
    load_split(str(root))
    decoded = []

    def open_image(file, at_least):
        decoded.append(file)
        return Image.new("RGB", (2, 2))

    monkeypatch.setattr(signatures, "open_image", open_image)
    assert not load_split(str(root)).unreadable
    assert decoded == [bad]


def test_copies_stay_on_one_side(root):
    shutil.copytree(write_classes(root, "a", "b", count=10) / "a", root / "copy")
    for number in range(1, 11):
        split = load_split(str(root), number=number)
        assert (len(duplicate_groups(split)), shared_with_test(split)) == (10, [])


def test_the_fingerprint_follows_content_and_not_place(root, tmp_path):
    before = load_split(str(write_classes(root, "a", "b"))).fingerprint()
    moved = root.rename(tmp_path / "moved")
    assert load_split(str(moved)).fingerprint() == before
    write(moved / "a/0.png", picture("another"))
    assert load_split(str(moved)).fingerprint() != before


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_gives_its_folders_split(root, tmp_path, kind):
    write_classes(root, "a", "b")
    archive = shutil.make_archive(tmp_path / "my.photos", kind, tmp_path, "photos")
    split = load_split(archive)
    assert (split.dataset, split.fingerprint()) == (
        "my.photos",
        load_split(str(root)).fingerprint(),
    )


def test_names():
    given = ["scene15", "sample", "hf:owner/name", "./sample", "data/photos/", "data/m.csv"]
    names = ["scene15", "sample", "owner-name", "sample", "photos", "m"]
    assert [dataset_name(dataset) for dataset in given] == names
    assert [is_local(dataset) for dataset in given] == [False] * 3 + [True] * 3


def test_mistaken_arguments(tmp_path):
    with pytest.raises(UserError, match=r"no dataset 'scene16'.*scene15"):
        load_split("scene16")
    with pytest.raises(UserError, match="Save a table as CSV"):
        load_split(str(write(tmp_path / "m.xlsx", b"PK")))
    with pytest.raises(UserError, match="--root is for"):
        load_split("sample", tmp_path)
    with pytest.raises(UserError, match="no split 0"):
        load_split("scene15", tmp_path, 0)
    with pytest.raises(UserError, match="does not exist"):
        load_split("scene15", tmp_path / "absent")


def test_a_folder_that_may_not_be_read_is_named(root, monkeypatch):
    def refuse(folder):
        raise PermissionError(13, "Permission denied", str(folder))

    write_classes(root, "a", "b")
    with monkeypatch.context() as patch:
        scandir = os.scandir
        patch.setattr(os, "scandir", lambda f: (refuse if str(f) == str(root) else scandir)(f))
        assert f"Permission denied: {root}" in Project(root).fails("audit", "--dataset", root)


def test_the_sample_is_that_of_stored_runs():
    split = load_split("sample")
    assert (split.root.name, split.fingerprint()) == ("sample-1", "889e23d698df002a")
    assert np.bincount(split.train.labels).tolist() == [24] * 6
    assert np.bincount(split.test.labels).tolist() == [12] * 6
    assert duplicate_groups(split) == []
    shutil.rmtree(split.root)
    assert load_split("sample").fingerprint() == split.fingerprint()


def test_loading_imports_nothing_heavy():
    heavy = {"torch", "sklearn", "pyarrow", "huggingface_hub", "requests"}
    code = f"import sys, pipeline.datasets.sources; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_sun22_manifest(shared):
    split = load_split(str(shared / "data/sun397/sun22.csv"))
    assert (len(split.classes), sizes(split), split.unreadable) == (22, (774, 0, 761), {})
