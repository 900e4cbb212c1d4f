"""What real darktable shows before and after `--xmp`."""

import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from xmp_support import RELEASED, SIDECAR, exiftool, packet, run, subject, tag, values

from pipeline.runtime.errors import UserError
from pipeline.tagging.xmp.packet import NAMESPACES

EXPOSURE = struct.pack("<i4fi", 0, 0, 1.5, 50, -4, 0).hex()
EDITED = packet(
    '<darktable:history><rdf:Seq><rdf:li darktable:num="0" darktable:operation="exposure" '
    f'darktable:enabled="1" darktable:modversion="6" darktable:params="{EXPOSURE}" '
    'darktable:multi_name="" darktable:multi_priority="0"/></rdf:Seq></darktable:history>'
    "<darktable:colorlabels><rdf:Seq><rdf:li>1</rdf:li><rdf:li>2</rdf:li></rdf:Seq>"
    "</darktable:colorlabels>",
    f'xmlns:darktable="{NAMESPACES["darktable"]}" darktable:xmp_version="5" xmp:Rating="3" '
    'darktable:auto_presets_applied="1" darktable:history_end="1" darktable:iop_order_version="2"',
)
QUERIES = {
    "stars": "SELECT flags & 15 FROM images WHERE id = ?",
    "colours": "SELECT color FROM color_labels WHERE imgid = ?",
    "texts": "SELECT key || ' ' || value FROM meta_data WHERE id = ?",
    "edits": "SELECT op_params FROM history WHERE imgid = ? AND operation = 'exposure'",
    "tags": "SELECT name FROM tagged_images JOIN tags ON tags.id = tagid "
    "WHERE imgid = ? AND name NOT LIKE 'darktable|%'",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    monkeypatch.chdir(tmp_path / "photos")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    draw("../other.jpg")


def draw(name, xmp="", **options):
    Image.new("RGB", (64, 64), "grey").save(name, xmp=xmp.encode(), **options)


def darktable(imported=".", library="config", writes="on import", lua=None):
    """Import a folder or file, which reads its sidecars. Returns what each image shows."""
    config = Path("..", library, "darktable").resolve()
    config.mkdir(parents=True, exist_ok=True)
    core = ["--configdir", config, "--cachedir", config, "--library", config / "library.db"]
    core += ["--disable-opencl", "--conf", f"write_sidecar_files={writes}"]
    core += ["--luacmd", f'dt = require "darktable"; {lua}'] if lua else []
    run("darktable-cli", imported, f"{config}/$(FILE_NAME).jpg", "--width", "8", "--core", *core)
    with closing(sqlite3.connect(config / "library.db")) as database:
        database.execute("ATTACH ? AS data", [str(config / "data.db")])
        return {
            f"{name}{version or ''}": {
                key: {row[0] for row in database.execute(query, [n])}
                for key, query in QUERIES.items()
            }
            for n, name, version in database.execute("SELECT id, filename, version FROM images")
        }


def work_on(*changes):
    """Change the library's first images with no sidecar read, so that darktable writes them."""
    lua = "; ".join(f"image = dt.database[{n + 1}]; {text}" for n, text in enumerate(changes))
    return darktable("../other.jpg", lua=lua)


def test_everything_shown_before_is_shown_afterwards():
    for name in ("xmp.jpg", "xmp.png", "xmp.tif", "xmp.webp", "iptc.jpg", "iptc.tif", "exif.jpg"):
        draw(name)
    fields = "Rating=4", "Label=Red", "Title=A title", "Creator=Me", "Rights=Mine", "Subject=trip"
    exiftool(*(f"-XMP:{field}" for field in fields), *Path().glob("xmp.*"))
    fields = "Caption-Abstract=A caption", "By-line=Me", "CopyrightNotice=Mine", "Keywords=trip"
    exiftool(*(f"-IPTC:{field}" for field in fields), *Path().glob("iptc.*"))
    exiftool("-IPTC:Keywords+=Doe, Jo", "iptc.jpg")
    fields = "Rating=5", "Artist=Zoë", "Copyright=Mine", "UserComment=A comment"
    exiftool(*(f"-EXIF:{field}" for field in fields), "exif.jpg")
    draw_canon("canon.jpg", b"An owner")
    draw("rejected.jpg", packet(attributes='xmp:Rating="-1"'))
    draw("exported.jpg", EDITED)  # its edits are in its pixels, and must not be applied again
    for name, sidecars in {
        "upper": ["upper.XMP"],
        "two": ["two.jpg.xmp", "two_01.jpg.xmp"],
    }.items():
        draw(f"{name}.jpg")
        for sidecar in sidecars:
            Path(sidecar).write_text(packet(subject("trip"), 'xmp:Rating="5"'))
    before = darktable(library="before", writes="never")
    assert before["xmp.png"]["stars"] == {4} and before["exported.jpg"]["colours"] == {1, 2}
    assert before["upper.jpg"]["stars"] == {5} and before["two.jpg1"]["tags"] == {"trip"}
    assert all(before[name]["texts"] for name in ("canon.jpg", "exif.jpg", "iptc.tif"))
    for name in before.keys() - {"two.jpg1"}:
        tag("beach, sandy", name)
    after = darktable()
    for name, shown in before.items():
        shown["tags"] = {keyword.replace(",", "\u201a") for keyword in shown["tags"]}
        assert all(shown[key] <= after[name][key] for key in QUERIES), name
        assert "beach\u201a sandy" in after[name]["tags"] and not after[name]["edits"], name
    tag("forest", "xmp.jpg", scope=["beach, sandy", "forest"])
    assert values("lr:hierarchicalSubject", "xmp.jpg.xmp") == ["trip", "forest"]


def draw_canon(name, owner):
    """The maker note's one entry points at the name, from the start of the EXIF block."""
    (exif := Image.Exif())[Tag.Make], offset = "Canon", 0
    exif.endian = "<"
    for _ in range(2):
        note = struct.pack("<HHHIII32s", 1, 9, 2, 32, offset, 0, owner)
        exif.get_ifd(IFD.Exif)[Tag.MakerNote] = note
        offset = exif.tobytes()[6:].index(owner)
    draw(name, exif=exif)


def test_edits_survive_and_only_a_keyword_that_darktable_has_read_can_be_taken_off():
    draw("a.jpg")
    SIDECAR.write_text(EDITED)
    darktable()
    before = work_on("image.rating = 4")["a.jpg"]
    assert before["edits"] == {bytes.fromhex(EXPOSURE)}
    tag("beach")
    work_on("image.rating = 5")
    assert not values("dc:subject")
    assert tag("beach") == {"written": 1}
    assert darktable()["a.jpg"] == before | {"tags": {"beach"}, "stars": {5}}
    tag("lake")
    work_on("image.rating = 4")  # which writes "beach" back
    tag("lake")
    assert darktable()["a.jpg"] == before | {"tags": {"lake"}}
    work_on('dt.tags.detach(dt.tags.find("lake"), image); image.rating = 2')
    for _ in range(2):
        tag("lake")
        assert not values("dc:subject")


def test_sidecars_that_came_before_or_after_the_import():
    for name in ("a.jpg", "b.jpg"):
        draw(name)
    tag("beach")
    darktable(writes="never")
    tag("beach", "b.jpg")
    work_on('dt.tags.detach(dt.tags.find("beach"), image); image.rating = 2', "image.rating = 2")
    for name in ("a.jpg", "b.jpg"):
        assert not values("dc:subject", f"{name}.xmp")
        tag("beach", name)
    assert (values("dc:subject"), values("dc:subject", "b.jpg.xmp")) == ([], ["beach"])


def test_edits_that_are_only_in_the_database_get_no_sidecar():
    draw("a.jpg"), draw("b.jpg")
    SIDECAR.write_text(EDITED)
    darktable(writes="never")
    SIDECAR.unlink()
    with pytest.raises(UserError, match="write sidecar files"):
        tag("beach")
    assert not SIDECAR.exists() and tag("beach", "b.jpg") == {"written": 1}


def test_a_released_sidecar_is_mended_after_darktable_rewrote_it():
    for name in ("a.jpg", "b.jpg"):
        draw(name, packet(subject("holiday"), 'xmp:Rating="4" xmp:Label="Red" dc:title="Mine"'))
        Path(f"{name}.xmp").write_text(RELEASED)
    assert darktable()["a.jpg"]["stars"] == {1}
    work_on('dt.tags.attach(dt.tags.create("later"), image); image.rating = 1', "image.rating = 2")
    tag("sea"), tag("sea", "b.jpg")
    shown = darktable()
    assert [shown[name]["stars"] for name in ("a.jpg", "b.jpg")] == [{4}, {2}]
    assert shown["a.jpg"]["colours"] == {0} and shown["a.jpg"]["texts"] == {"2 Mine"}
    assert shown["a.jpg"]["tags"] == {"holiday", "sea", "later"}
    assert not values("digiKam:TagsList")
