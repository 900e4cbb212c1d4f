import json
import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
from data_fixtures import encoded, write, write_pictures
from PIL import Image

from pipeline.data import decode
from pipeline.data.datasets.sample.scenes import draw_scene
from pipeline.data.decode import UnreadableImage, open_image
from pipeline.data.readers.walk import iter_images


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image, "JPEG", exif=exif)


def jpeg_claiming(width, height):
    data = bytearray(encoded(Image.new("L", (16, 16)), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return bytes(data)


def test_every_variant(shared, tmp_path):
    draw_scene("city", "variants").save(tmp_path / "photo.png")
    folder = tmp_path / "variants"
    script = shared / "images/make_variants.py"
    subprocess.run([sys.executable, script, tmp_path / "photo.png", folder], check=True)
    cases = json.loads((folder / "expected.json").read_text())
    wanted = {name for name, case in cases.items() if case["expect"] != "ignore"}
    assert {path.name for path in iter_images(folder)} == wanted
    for name, case in cases.items():
        if case["expect"] != "load":
            with pytest.raises(UnreadableImage):
                open_image(folder / name)
            continue
        image = open_image(folder / name)
        assert (image.mode, list(image.size)) == ("RGB", case["size"]), name
        assert np.array_equal(open_image(image), image), name
        if "looks_like" in case:
            with Image.open(folder / case["looks_like"]) as like:
                difference = np.asarray(image, float) - np.asarray(like.convert("RGB"))
            assert np.abs(difference).mean() <= case["tolerance"], name


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    deep = Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))
    assert open_image(deep).getpixel((0, 0)) == (100, 100, 100)
    assert open_image(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)


def test_a_draft_is_upright_and_large_enough(tmp_path):
    file = write(tmp_path / "a.jpg", turned(Image.new("RGB", (1600, 1200))))
    assert open_image(file, at_least=256).size == (300, 400)
    assert open_image(file).size == (1200, 1600)


def test_an_image_passed_in_is_turned_once_and_not_changed(tmp_path):
    with Image.open(write(tmp_path / "a.jpg", turned(Image.new("RGB", (40, 20))))) as given:
        assert open_image(open_image(given)).size == (20, 40)
        assert given.size == (40, 20)


@pytest.mark.parametrize("size", [(16382, 3794), (16320, 12240)])
def test_very_large_photographs_load(tmp_path, size):
    Image.new("L", size, 90).save(tmp_path / "a.jpg")
    image = open_image(tmp_path / "a.jpg", at_least=256)
    assert image.width == -(-size[0] // 8)
    assert image.getpixel((5, 5)) == (90, 90, 90)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16000, 65000])
def test_the_pixel_limit_is_judged_from_the_header(tmp_path, side):
    with pytest.raises(UnreadableImage, match="250 megapixels"):
        open_image(write(tmp_path / "a.jpg", jpeg_claiming(side, side)))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "no such file"),
        (os.mkdir, "a folder"),
        (os.mkfifo, "not a regular file"),
        (lambda path: write(path, b""), "empty"),
        (lambda path: write(path, encoded(Image.new("RGB", (4, 4)), "EPS")), "supported format"),
        (lambda path: write(path, encoded(draw_scene("city", ""), "JPEG")[:3000]), "truncated"),
    ],
)
def test_failures_name_the_file_and_the_reason(tmp_path, make, reason):
    make(tmp_path / "odd.jpg")
    with pytest.raises(UnreadableImage, match=r"odd\.jpg") as caught:
        open_image(tmp_path / "odd.jpg")
    error = pickle.loads(pickle.dumps(caught.value))
    assert reason in error.reason
    assert "odd" not in error.reason


def test_heic_loads_with_the_extra(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), "red")).save(tmp_path / "a.heic")
    image = open_image(tmp_path / "a.heic", at_least=16)
    assert image.size == (64, 48)
    assert np.allclose(image.getpixel((9, 9)), (255, 0, 0), atol=8)


def test_heic_names_the_extra_without_it(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "_installed_formats", lambda: ("JPEG",))
    with pytest.raises(UnreadableImage, match="heic extra: pip install pillow-heif"):
        open_image(write(tmp_path / "a.heic", b"\0\0\0\x18ftypheic" + bytes(64)))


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
        if folder == str(tmp_path / "locked"):
            raise PermissionError
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refuse_one)
    assert found(tmp_path) == ["locked", "open/1.png"]
