import os
import sys
from pathlib import Path

import pytest
from data_fixtures import dng_bytes, picture, write, write_classes, write_pictures
from PIL import Image

from pipeline.datasets.readers.folders import list_folder, unwrap
from pipeline.datasets.readers.paths import PathFinder
from pipeline.images import formats
from pipeline.images.walk import SORTED_LINKS, iter_images, map_name
from pipeline.runtime.errors import UserError
from pipeline.tagging.inputs import expand


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(folder):
    return [path.relative_to(folder).as_posix() for path in iter_images(folder)]


def test_the_walk_is_sorted_and_skips_litter(tmp_path):
    litter = ["._a.jpg", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.jpg", "Thumbs.db", "notes.txt"]
    write_pictures(tmp_path, "b.HEIC", "a/z.jfif", "a/b/c.png", *litter)
    assert found(tmp_path) == ["a/b/c.png", "a/z.jfif", "b.HEIC"]


def test_the_walk_follows_links_but_not_loops(tmp_path):
    write_pictures(tmp_path, "root/a/1.png", "elsewhere/2.png", "outside.png")
    root = tmp_path / "root"
    links = {"b": "../elsewhere", "a/up": "..", "a/top": "../..", "gone.jpg": "x", "disk": "x"}
    for name, target in (links | {"self.jpg": "self.jpg"}).items():
        (root / name).symlink_to(target)
    assert found(root) == ["a/1.png", "b/2.png", "disk", "gone.jpg", "self.jpg"]


def test_a_folder_that_cannot_be_listed_is_yielded(tmp_path, monkeypatch):
    write_pictures(tmp_path, "locked/1.png", "open/1.png")
    scandir = os.scandir

    def refuse_one(folder):
        if Path(folder).name == "locked":
            raise PermissionError
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refuse_one)
    assert found(tmp_path) == expand(["."]) == ["locked", "open/1.png"]


def test_each_file_comes_once_as_it_was_first_named(tmp_path):
    write_pictures(tmp_path, "p/a.png", "p/in/b.png")
    Path("alias").symlink_to("p")
    write(Path("lists/all.txt"), "../p/a.png\n../gone.png\n")
    given = ["./p/in", "lists/all.txt", "p/", "alias", tmp_path / "p/a.png", "p/in/../a.png"]
    assert expand(given) == ["./p/in/b.png", "p/a.png", "gone.png"]


def test_bins_snapshots_and_previews_are_passed_over_and_counted(capsys):
    copies = [
        *("#recycle", "#Recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "@Transcode"),
        *("@__thumb", "~snapshot", "$RECYCLE.BIN", "RECYCLER", "trashbox", "_NAS_Recycle_"),
        *("Network Recycle Bin 1", "Network Trash Folder", "Catalog Previews.lrdata"),
        *("CaptureOne", "iPod Photo Cache", "files_trashbin", "thumbs", "storage", "cache"),
    ]
    own = ["recycled", "recycle bin", "snapshot", "#1", "@home", "thumbnails"]
    write_classes(Path("nas"), *own, *copies, "@eaDir", ".snapshot", ".@__thumb", count=1)
    for mark in ("thumbs/.immich", "storage/.ppstorage", "cache/CACHEDIR.TAG"):
        write(Path("nas", mark), "")
    assert expand(["nas"]) == [f"nas/{name}/0.png" for name in sorted(own)]
    assert f"{len(copies)} bin, snapshot or preview folder(s): #Rec" in capsys.readouterr().err
    listing = list_folder(Path("nas"))
    assert ([name for _, name in listing.parts["all"]], listing.left_out) == (sorted(own), {})
    assert expand(["nas/#recycle"]) == ["nas/#recycle/0.png"]


@pytest.mark.parametrize(
    ("library", "originals", "previews"),
    [
        ("Photos Library.photoslibrary", "originals", "resources/derivatives"),
        ("Old.photolibrary", "Masters", "Thumbnails"),
        ("Old.aplibrary", "Masters", "Previews"),
    ],
)
def test_a_photo_library_gives_its_originals(library, originals, previews):
    write_pictures(Path("p", library), f"{originals}/A/1.jpeg", f"{previews}/A/1_105_c.jpeg")
    assert expand(["p"]) == expand([f"p/{library}"]) == [f"p/{library}/{originals}/A/1.jpeg"]


@pytest.mark.parametrize("has_extras", [False, True])
def test_other_files_are_counted_by_suffix(monkeypatch, capsys, has_extras):
    monkeypatch.setattr(formats, "find_spec", lambda module: has_extras or None)
    for name in ("a.NEF", "b.nef", "c.jxl", "d.MOV", "README", "e.jpg_original"):
        write(Path("p/x", name), bytes(64))
    write(Path("p/x/real.dng"), dng_bytes(Image.new("RGB", (8, 8))))
    write_pictures(Path("p/x"), "export", "scan 1.5.2024")
    os.mkfifo("p/x/pipe")
    names = [Path(path).name for path in expand(["p", "p/x"])]
    assert names == ["export", *["real.dng"] * has_extras, "scan 1.5.2024"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "2 .nef" in line
    assert "1 .jxl, 2 with no suffix, 1 .jpg_original, 1 .mov." in line
    assert ("1 .dng" in line) == ("RAW needs the raw extra" in line) == (not has_extras)
    assert list_folder(Path("p")).notes == [line]


def test_a_folder_without_images_says_what_it_holds():
    write(Path("p/a.mov"), "film")
    with pytest.raises(UserError, match=r"no images in p\. Passed over 1 file\(s\): 1 \.mov"):
        expand(["p"])


def test_the_products_own_output_is_not_read_again():
    root = write_pictures(Path("p"), "a/1.png", "b/trail-cam-20240131.png")
    for folder in ("cam", "a"):
        write(root / folder / map_name("1", picture("map")), picture("map"))
    write(root / "sorted" / SORTED_LINKS, "{}")
    (root / "sorted/x").mkdir()
    (root / "sorted/x/1.png").symlink_to("../../a/1.png")
    assert expand(["p"]) == ["p/a/1.png", "p/b/trail-cam-20240131.png"]
    listing = list_folder(root)
    assert ([name for _, name in listing.parts["all"]], listing.left_out) == (["a", "b"], {})
    assert listing.notes == ["Passed over 1 link(s) made by --sort-into; 2 map(s) drawn by cam."]
    assert expand(["p/sorted"]) == expand(["p/sorted/x"]) == ["p/sorted/x/1.png"]
    write_pictures(root, "sorted/x/own.png")
    assert "p/sorted/x/own.png" in expand(["p"])


def test_folders_that_all_link_to_one_another_are_listed_once(monkeypatch):
    names = [f"{n:02}" for n in range(30)]
    write_classes(Path("p"), *names, count=1)
    for name in names:
        for other in names:
            Path("p", name, f"to {other}").symlink_to(f"../{other}")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert expand(["p"]) == [f"p/{name}/0.png" for name in names]
    assert len(listed) == 31
    assert [name for _, name in list_folder(Path("p")).parts["all"]] == names


def test_a_very_deep_tree_is_walked():
    folders = ["d" + "/d" * depth for depth in range(300)]
    file = write(Path(folders[-1], "a.png"), picture(0))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(250)
    try:
        assert expand(["d"]) == [str(file)]
        assert len(list_folder(Path("d")).parts["all"]) == 1
        assert unwrap(Path("d")) == Path(folders[-2])
        assert PathFinder(Path()).find(f"{folders[-1]}/A.PNG") == str(file)
    finally:
        sys.setrecursionlimit(limit)
