import ast
import importlib.util
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from data_fixtures import (
    encoded,
    named,
    picture,
    serving,
    sha256,
    tar_bytes,
    write,
    write_pictures,
)
from PIL import Image

from pipeline.datasets import assembly, sources
from pipeline.datasets.benchmarks import catalogue
from pipeline.datasets.benchmarks.catalogue import BENCHMARKS, benchmark, list_by_partition
from pipeline.datasets.duplicates import duplicate_groups
from pipeline.datasets.sources import load_split, planned_downloads, split_count, training_size
from pipeline.datasets.split import NO_SAMPLES
from pipeline.downloads.base import describe_downloads
from pipeline.downloads.files import Remote
from pipeline.runtime.errors import UserError

MIT_LISTS = {"TrainImages.txt": b"bar/a 1.jpg\ngym/1.jpg", "TestImages.txt": b"gym/2.jpg"}
MIT_IMAGES = ["Images/bar/a 1.jpg", "Images/gym/1.jpg", "Images/gym/2.jpg"]
PLACES_LISTS = {
    "categories_places365.txt": b"/c/church/indoor 0\n/c/church/outdoor 1\n",
    "places365_train_standard.txt": b"/c/church/outdoor/1.jpg 1\n/c/church/indoor/1.jpg 0\n",
    "places365_val.txt": b"v1.jpg 1\nv2.jpg 0\n",
}
PLACES_IMAGES = {  # in the layout with lists: in the one with class folders
    "data_256/c/church/indoor/1.jpg": "train/church-indoor/1.jpg",
    "data_256/c/church/outdoor/1.jpg": "train/church-outdoor/1.jpg",
    "val_256/v1.jpg": "val/church-outdoor/v1.jpg",
    "val_256/v2.jpg": "val/church-indoor/v2.jpg",
}


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as running:
        yield running


@pytest.fixture
def miniature(server, monkeypatch):
    """Stands a small benchmark on the local server in the place of a real one."""

    def remote(name, data):
        return Remote(name, [server.add(f"/{name}", data)], sha256(data))

    def install(name, archives, lists, packed=(), **fields):
        tars = [tar_bytes({path: picture(path) for path in paths}) for paths in archives]
        remotes = {file: remote(file, data) for file, data in lists.items()}
        spec = replace(
            benchmark(name),
            archives=[remote(f"images{n}.tar", tar) for n, tar in enumerate(tars)],
            lists=remotes | {file: remotes[file]._replace(urls=[]) for file in packed},
            list_archive=remote("lists.tar", tar_bytes({file: lists[file] for file in packed})),
            **fields,
        )
        for module in (sources, catalogue):
            monkeypatch.setattr(module, "benchmark", lambda _: spec)

    return install


def test_what_is_known_without_any_data():
    assert [split_count(name) for name in BENCHMARKS] == [10, 1, 10, 1, 1]
    sizes = [training_size(name) for name in (*BENCHMARKS, "sample")]
    assert sizes == [1500, 5360, 19850, 1803460, 8026628, None]
    plans = [describe_downloads(planned_downloads(name, None)) for name in ("scene15", "sun397")]
    assert plans == [
        "To download: scene_categories.zip, 92 MB.",
        "To download: the images of sun397 from hf:1aurent/SUN397, 39.5 GB; "
        "the lists of sun397, 16 MB.",
    ]


def test_a_download_gives_the_split_of_a_local_copy(miniature, server, tmp_path):
    miniature("mit67", [MIT_IMAGES], MIT_LISTS)
    assert len(planned_downloads("mit67", None)) == 2
    split = load_split("mit67")
    assert (named(split, "test"), split.official) == ([("gym/2.jpg", "gym")], True)
    server.requests.clear()
    local = write_pictures(tmp_path / "copy/indoorCVPR_09", *MIT_IMAGES)
    archive = write(tmp_path / "mit.tar", server.pages["/images0.tar"][0])
    for root in (None, local, local.parent, local / "Images", archive):
        assert load_split("mit67", root).fingerprint() == split.fingerprint()
    assert server.requests == planned_downloads("mit67", None) == []


def test_local_lists_are_official_unless_their_lines_differ(miniature, server, tmp_path):
    miniature("mit67", [], MIT_LISTS)
    root = write_pictures(tmp_path / "copy", *MIT_IMAGES)
    for name, data in MIT_LISTS.items():
        write(root / name, data.replace(b"\n", b"\r\n").replace(b"/", b"\\") + b"\r\n")
    assert load_split("mit67", root).official
    write(root / "TestImages.txt", "./gym/1.jpg")
    split = load_split("mit67", root)
    assert not split.official
    assert "TestImages.txt" in split.protocol
    assert server.requests == []


def test_missing_images_stop_a_benchmark(miniature, tmp_path):
    miniature("mit67", [], MIT_LISTS)
    with pytest.raises(UserError, match=r"1 of the 3 images .*gym/2\.jpg"):
        load_split("mit67", write_pictures(tmp_path / "copy", *MIT_IMAGES[:2]))


def test_a_failed_download_points_to_root(miniature, server):
    miniature("mit67", [MIT_IMAGES], MIT_LISTS)
    server.pages.clear()
    with pytest.raises(UserError, match=r"HTTP 404.*--root"):
        load_split("mit67")


def test_images_that_do_not_decode_are_named_and_left_out(miniature, tmp_path):
    paths = [f"{name}/{n}.jpg" for n in range(60) for name in ("bar", "gym")]
    lists = dict(zip(MIT_LISTS, (paths[:100], paths[100:]), strict=True))
    miniature("mit67", [], {name: "\n".join(lines).encode() for name, lines in lists.items()})
    root = write_pictures(tmp_path / "copy", *paths)
    jpeg = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    write(root / "bar/0.jpg", jpeg[: len(jpeg) // 2])
    write(root / "gym/59.jpg", b"no picture")
    split = load_split("mit67", root)
    assert (len(split.train), len(split.test), split.official) == (100, 19, True)
    assert split.unreadable == {"gym/59.jpg": "not an image in a supported format"}
    assert split.protocol == "official split, less 1 undecodable image(s)"
    assert split.notes == ("1 image(s) have corrupt data and are used as they are: bar/0.jpg.",)
    assert load_split("mit67", root, known=split.all_rows).fingerprint() == split.fingerprint()
    write(root / "gym/58.jpg", b"")
    with pytest.raises(UserError, match=r"2 of the 120 images .* do not decode: gym/58\.jpg"):
        load_split("mit67", root)


def test_both_layouts_of_places365_give_one_split(miniature, tmp_path):
    paths = list(PLACES_IMAGES)
    packed = list(PLACES_LISTS)[1:]
    miniature("places365", [paths[:2], paths[2:]], PLACES_LISTS, packed, train_size=2, test_size=2)
    for listed, in_class in PLACES_IMAGES.items():
        write(tmp_path / "lists" / listed.replace("data_256", "data_256_standard"), picture(listed))
        write(tmp_path / "folders/places365_standard" / in_class, picture(listed))
    splits = [
        load_split("places365", root) for root in (None, tmp_path / "lists", tmp_path / "folders")
    ]
    assert splits[0].classes == ("church/indoor", "church/outdoor")
    assert named(splits[1], "test")[0] == ("val_256/v2.jpg", "church/indoor")
    assert {(split.fingerprint(), split.official) for split in splits} == {
        (splits[0].fingerprint(), True)
    }
    (tmp_path / "folders/places365_standard/val/church-indoor/v2.jpg").unlink()
    with pytest.raises(UserError, match="has 1 images, and Places365 has 2"):
        load_split("places365", tmp_path / "folders")


@pytest.mark.parametrize("name", ["places365", "places365-challenge"])
def test_places365_addresses_are_torchvisions(name):
    package = Path(importlib.util.find_spec("torchvision").origin).parent
    nodes = list(ast.walk(ast.parse((package / "datasets/places365.py").read_text())))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    pairs = {ast.unparse(node) for node in nodes if isinstance(node, ast.Tuple)}
    spec = benchmark(name)
    lists = [spec.lists[spec.train_list], spec.lists[spec.test_list]]
    for remote in (*spec.archives, spec.list_archive, *lists):
        assert repr((remote.name, remote.checksum.removeprefix("md5:"))) in pairs
        assert {url.removesuffix(remote.name) for url in remote.urls} <= texts


def test_the_real_places_categories(shared, miniature):
    data = (shared / "data/places" / catalogue.INDOOR_OUTDOOR).read_bytes()
    assert benchmark("places365").lists[catalogue.INDOOR_OUTDOOR].checksum == sha256(data)
    miniature("places365", [], {catalogue.INDOOR_OUTDOOR: data})
    categories = catalogue.places_categories()
    assert len(categories) == 365
    assert (categories["church/indoor"], categories["airfield"]) == ("indoor", "outdoor")


@pytest.mark.parametrize(
    ("name", "number", "classes"), [("mit67", 1, 67), ("sun397", 1, 397), ("sun397", 10, 397)]
)
def test_the_real_lists(shared, name, number, classes):
    spec = benchmark(name)
    listing = list_by_partition(spec, shared / "data" / name, number)
    assert listing.official
    assert [len(rows) for rows in listing.parts.values()] == [spec.train_size, spec.test_size]
    assert [len({label for _, label in rows}) for rows in listing.parts.values()] == [classes] * 2


def test_scene15_is_drawn_alike_everywhere_and_under_any_names(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "undecodable", lambda *_, **__: {})  # it takes seconds
    original = shared / "data/scene15"
    split = load_split("scene15", original, known=NO_SAMPLES)
    assert np.bincount(split.train.labels).tolist() == [100] * 15
    assert (len(split.test), len(duplicate_groups(split)), split.official) == (2985, 18, True)
    assert split.fingerprint() == "940ed0fcc8c8784c"
    assert load_split("scene15", original, 2, known=NO_SAMPLES).fingerprint() == "bde60da5b81ac49c"
    for name, known in benchmark("scene15").classes.items():
        folder, number = known["folders"]
        halves = [tmp_path / "train" / number, tmp_path / "test" / name.title()]
        for half in halves:
            half.mkdir(parents=True)
        for n, file in enumerate(sorted((original / folder).iterdir(), reverse=True)):
            (halves[n % 2] / f"{n}.jpg").symlink_to(file)
    assert load_split("scene15", tmp_path, known=NO_SAMPLES).fingerprint() == split.fingerprint()


def test_an_incomplete_scene15_is_refused(tmp_path):
    with pytest.raises(UserError, match="bedroom has 1 images instead of 216"):
        load_split("scene15", write_pictures(tmp_path, "Bedroom/1.jpg"))
