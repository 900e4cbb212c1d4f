import errno
import json
import os
import shutil
import struct
import zlib
from pathlib import Path

import pytest
from lxml import etree
from PIL import Image, ImageFile, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from xmp_support import RELEASED, SIDECAR, exiftool, keywords, packet, subject, tag, values

from pipeline.runtime.errors import UserError
from pipeline.tagging.output import Outcomes
from pipeline.tagging.xmp import sidecars as xmp
from pipeline.tagging.xmp.packet import NAMESPACES, RDF
from pipeline.tagging.xmp.sidecars import write_sidecars

FIELDS = ("XMP-dc:Subject", "XMP-lr:HierarchicalSubject", "XMP-digiKam:TagsList")
EDITED = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="{RDF}">
<!-- a comment -->
<r:Description r:about="uuid:1" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating='4'
  xmlns:lr="urn:not-lightroom/" lr:Note="two&#xA;lines &gt; é"/>
<r:Description r:about="uuid:1" xmlns:darktable="http://darktable.sf.net/"
  xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/"
  xmlns:d="{NAMESPACES["dc"]}" xmlns:l="{NAMESPACES["lr"]}" xmlns:k="{NAMESPACES["digiKam"]}">
 <darktable:history><r:Seq><r:li darktable:operation="exposure"/></r:Seq></darktable:history>
 <mwg-rs:Regions r:parseType="Resource"><mwg-rs:RegionList><r:Bag><r:li r:parseType="Resource">
  <mwg-rs:Name><![CDATA[Zoë]]></mwg-rs:Name></r:li></r:Bag></mwg-rs:RegionList></mwg-rs:Regions>
 <d:subject><r:Bag><r:li>Zoë</r:li></r:Bag></d:subject>
 <l:hierarchicalSubject><r:Bag><r:li>people|Zoë</r:li></r:Bag></l:hierarchicalSubject>
 <k:TagsList><r:Seq><r:li>people/Zoë</r:li></r:Seq></k:TagsList>
</r:Description>
</r:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    monkeypatch.chdir(tmp_path / "photos")
    Image.new("RGB", (8, 8)).save("a.jpg")


def exiftool_reads(*paths):
    found = json.loads(exiftool("-json", "-G1", "-struct", "-xmp:all", "-warning", *paths))
    assert not any("ExifTool:Warning" in tags for tags in found)
    return found


def flat(*words):
    """The three fields of a sidecar that has these keywords, and no TagsList."""
    return [list(words), list(words), []]


def test_exiftool_reads_each_field_in_its_notation():
    expected = {
        "church/indoor": [["church", "indoor"], ["church|indoor"], ["church/indoor"]],
        "/a// b": [["a", "b"], ["a|b"], ["a/b"]],
        "bar|pub": [["bar/pub"], ["bar/pub"], ["bar|pub"]],
        '<海> & "x"\0y\udce9': [['<海> & "x" y\ufffd']] * 3,
    }
    tags = [(shutil.copy("a.jpg", f"{n}.jpg"), [label]) for n, label in enumerate(expected)]
    for image, _ in tags:
        Path(f"{image}.xmp").write_text(packet(subject("mine", "digiKam:TagsList")))
    assert write_sidecars(tags, None) == {"written": 4}
    found = exiftool_reads(*(f"{photo}.xmp" for photo, _ in tags))
    assert [[read[field][1:] for field in FIELDS] for read in found] == list(expected.values())
    assert write_sidecars(tags, None) == {"unchanged": 4}


def test_a_command_changes_only_the_keywords_in_its_scope():
    write_sidecars([("a.jpg", ["sea/calm", "night"])], ["sea/calm", "forest", "night"])
    assert tag("sea/rough", scope=["sea/rough", "dog"]) == {"written": 1, Outcomes.OTHERS: 2}
    assert tag(None, scope=["sea/calm", "forest"]) == {"withdrawn": 1, Outcomes.OTHERS: 2}
    assert keywords() == [["sea", "night", "rough"], ["night", "sea|rough"], []]
    assert tag("dog") == {"written": 1}
    assert keywords() == flat("dog")


def test_a_keyword_is_kept_replaced_and_withdrawn():
    photo = Path("a.jpg").stat()
    assert tag(None) == {}
    tag("beach")
    first = SIDECAR.stat()
    assert tag("beach") == {"unchanged": 1}
    assert (SIDECAR.stat().st_ino, SIDECAR.stat().st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    assert tag("lake") == {"written": 1}
    assert keywords() == flat("lake")
    assert tag(None) == {"withdrawn": 1}
    assert list(Path().iterdir()) == [Path("a.jpg")]
    assert Path("a.jpg").stat().st_ctime_ns == photo.st_ctime_ns


@pytest.mark.parametrize(
    "original",
    [
        EDITED.encode(),
        EDITED.replace("\n", "\r\n").encode("utf-8-sig") + b"\0",
        EDITED.encode("utf-16"),
        EDITED.encode("utf-16-be"),
        EDITED.encode("utf-32"),
        b'<?xml version="1.0" encoding="ISO-8859-1"?>' + EDITED.encode("latin-1", "ignore"),
    ],
    ids=["plain", "bom", "utf-16", "utf-16-be", "utf-32", "latin-1"],
)
def test_the_rest_of_a_sidecar_stays(original):
    SIDECAR.write_bytes(original)
    tag("beach")
    tag("海")
    assert keywords() == [["Zoë", "海"], ["people|Zoë", "海"], ["people/Zoë", "海"]]
    tag(None)
    before, after = (
        etree.canonicalize(
            etree.fromstring(data).getroottree(), with_comments=True, strip_text=True
        )
        for data in (original.replace(b'"w"?>\0', b'"w"?>'), SIDECAR.read_bytes())
    )
    assert after == before


def test_exiftool_finds_the_rest_of_a_sidecar_unchanged():
    for path in (SIDECAR, Path("before.xmp")):
        path.write_bytes(EDITED.encode())
    tag("beach")
    before, after = exiftool_reads("before.xmp", SIDECAR)
    assert len(before) >= 8
    for name, value in before.items():
        if name != "SourceFile":
            assert after[name] == ([*value, "beach"] if name in FIELDS else value)


@pytest.mark.parametrize(
    "text",
    [
        packet(subject("mine")),
        packet("<dc:subject>mine</dc:subject>"),
        packet(attributes='dc:format="/> dc:subject=\'x\'" dc:subject="mine"'),
        packet(subject("mine"))
        .replace("rdf:about", "about")
        .replace("rdf:", "")
        .replace(":rdf", ""),
    ],
    ids=["array", "text", "attribute", "default namespace"],
)
def test_a_new_field_does_not_hide_the_keywords_of_another(text):
    SIDECAR.write_text(text)
    tag("beach")
    assert keywords() == flat("mine", "beach")
    tag(None)
    assert keywords() == flat("mine")


@pytest.mark.parametrize(
    "text",
    [f'<rdf:RDF xmlns:rdf="{RDF}"/>', packet("<dc:subject><rdf:Bag/></dc:subject>"), packet()],
)
def test_empty_elements_are_filled(text):
    SIDECAR.write_text(text)
    tag("beach")
    assert keywords() == flat("beach")


def test_a_keyword_that_the_user_had_stays():
    SIDECAR.write_text(packet(subject("beach")))
    tag("beach")
    assert keywords() == flat("beach")
    tag("lake")
    assert keywords() == flat("beach", "lake")


def test_ours_are_still_known_after_another_program_rewrote_the_sidecar():
    tag("church/indoor")
    exiftool("-Rating=3", "-HierarchicalSubject+=church|gothic", SIDECAR)
    assert tag("church/indoor") == {"unchanged": 1}
    tag("hall")
    assert keywords()[:2] == [["church", "hall"], ["church|gothic", "hall"]]


def test_a_keyword_that_the_user_took_off_stays_off():
    tag("beach")
    SIDECAR.write_text(SIDECAR.read_text().replace(">beach<", ">lake<", 2))
    tag("beach")
    assert keywords() == flat("lake")
    SIDECAR.write_text(SIDECAR.read_text().replace(">lake<", ">beach<", 2))
    tag(None)
    assert keywords() == flat("beach")


def test_embedded_metadata_is_carried_over_without_decoding(monkeypatch):
    images = ["b.jpg", "b.tif", "b.png", "b.webp", "b.avif"]
    for image in images:
        Image.new("RGB", (8, 8)).save(image)
    fields = ["-XMP:Subject=Zoë", "-XMP:HierarchicalSubject=people|Zoë", "-XMP:Rating=4"]
    exiftool(*fields, "-EXIF:Artist=Zoë", "-EXIF:UserComment=海", *images)
    exiftool("-IPTC:Keywords=café", "-IPTC:Keywords=Zoë", "-IPTC:City=Köln", *images[:3])
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    for label in ("beach", "lake"):
        write_sidecars([(image, [label]) for image in images], None)
    names = "lr:hierarchicalSubject", "xmp:Rating", "dc:creator", "dc:description", "photoshop:City"
    found = [[values(name, f"{image}.xmp") for name in names] for image in images]
    with_iptc = [["people|Zoë", "café", "lake"], ["4"], ["Zoë"], ["海"], ["Köln"]]
    assert found == [with_iptc] * 3 + [[["people|Zoë", "lake"], *with_iptc[1:4], []]] * 2


def test_extended_xmp_is_read():
    title = "long " * 14_000 + "title"
    exiftool(f"-XMP:Title={title}", "-XMP:Rating=2", "a.jpg")
    tag("beach")
    assert (values("dc:title"), values("xmp:Rating")) == ([title], ["2"])
    assert "HasExtendedXMP" not in SIDECAR.read_text()


@pytest.mark.parametrize("kind", ["heic", "cr3", "raf", "orf", "jxl"])
def test_metadata_of_other_containers_is_found(kind):
    (exif := Image.Exif())[Tag.Artist] = "Me"
    rated, tiff = packet(attributes='xmp:Rating="3"').encode(), exif.tobytes()[6:]
    image = Path(f"b.{kind}")
    if kind == "heic":
        heif = pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64)))
        heif.save(image, xmp=rated, exif=exif.tobytes())
    elif kind == "jxl":
        packed = b"brobxml " + pytest.importorskip("imagecodecs").brotli_encode(rated)
        boxes = (len(packed) + 4).to_bytes(4) + packed + b"....Exif\0\0\0\0" + tiff
        image.write_bytes(b"\0\0\0\x0cJXL \r\n\x87\n" + boxes)
    else:
        little = b"IIRO" + struct.pack("<IHHHI4sI", 8, 1, Tag.Artist, 2, 3, b"Me", 0)
        heads = {"cr3": b"....ftypcrx CMT1" + tiff, "raf": b"FUJIFILMExif\0\0" + tiff}
        image.write_bytes(heads.get(kind, little) + rated + bytes(99))
    tag("beach", str(image))
    found = [values(name, f"{image}.xmp") for name in ("xmp:Rating", "dc:creator")]
    assert found == [["3"], ["Me"]]


def test_xmp_that_exif_outranks_is_not_copied():
    exiftool("-XMP:Orientation#=6", "-XMP:CreateDate=2020:01:01 10:00:00", "a.jpg")
    shutil.copy("a.jpg", "b.jpg")
    exiftool("-EXIF:Orientation#=1", "-EXIF:DateTimeOriginal=2019:01:01 10:00:00", "b.jpg")
    write_sidecars([("a.jpg", ["beach"]), ("b.jpg", ["beach"])], None)
    names = {"XMP-tiff:Orientation", "XMP-xmp:CreateDate"}
    assert [names & set(read) for read in exiftool_reads(SIDECAR, "b.jpg.xmp")] == [names, set()]


def test_later_keywords_in_the_image_are_copied_once():
    exiftool("-IPTC:Keywords=old", "a.jpg")
    tag("beach")
    exiftool("-Subject-=old", "-HierarchicalSubject-=old", SIDECAR)
    exiftool("-IPTC:Keywords+=later", "a.jpg")
    tag("beach")
    assert keywords() == flat("beach", "later")


def test_a_tags_list_is_kept_up_to_date_only_where_immich_would_read_one():
    tag("beach")
    exiftool("-TagsList=beach", "-TagsList=mine", SIDECAR)  # as Immich does
    tag("lake")
    assert keywords()[2] == ["mine", "lake"]
    Image.new("RGB", (8, 8)).save("b.jpg", xmp=packet(subject("a/b", "digiKam:TagsList")).encode())
    tag("lake", "b.jpg")
    assert keywords("b.jpg.xmp") == [["a", "b", "lake"], ["a|b", "lake"], ["a/b", "lake"]]


def test_a_released_sidecar_is_mended_where_the_user_has_set_nothing():
    exiftool("-XMP:Subject=holiday", "-XMP:Rating=4", "-XMP:Title=Old", "-XMP:Label=Red", "a.jpg")
    Path("a.XMP").write_text(packet(subject("upper")))
    SIDECAR.write_text(RELEASED)
    exiftool("-Title=New", SIDECAR)
    assert tag("sea") == {"written": 1}
    assert keywords() == flat("holiday", "sea", "upper")
    assert (values("dc:title"), values("xmp:Rating")) == (["New"], ["4"])
    exiftool("-Label=", SIDECAR)
    tag("lake")
    assert keywords() == flat("holiday", "upper", "lake") and not values("xmp:Label")


def test_mending_keeps_the_tags_that_immich_added():
    SIDECAR.write_text(RELEASED)
    exiftool("-TagsList+=immich", "-HierarchicalSubject+=darktable", SIDECAR)
    tag("lake")
    assert keywords()[2] == ["holiday", "immich", "darktable", "lake"]


def test_xmp_after_the_pixels_of_a_png_is_found():
    Image.new("RGB", (8, 8)).save("b.png")
    data = Path("b.png").read_bytes()
    chunk = b"iTXtXML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(packet(subject("mine")).encode())
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("b.png").write_bytes(data[:-12] + chunk + data[-12:])
    tag("beach", "b.png")
    assert keywords("b.png.xmp") == flat("mine", "beach")


@pytest.mark.parametrize("tag_type", [1, 7], ids=["byte", "undefined"])
def test_xmp_in_a_raw_file_is_found(tag_type):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype[TiffImagePlugin.XMP] = tag_type
    tags[TiffImagePlugin.XMP] = packet(subject("mine")).encode()
    with Path("b.dng").open("wb") as file:
        tags.save(file)
    tag("beach", "b.dng")
    assert keywords("b.dng.xmp") == flat("mine", "beach")


def test_a_sidecar_without_keywords_gets_the_embedded_ones_too():
    Image.new("RGB", (8, 8)).save("a.jpg", xmp=packet(subject("mine")).encode())
    SIDECAR.write_text(packet())
    tag("beach")
    assert keywords() == flat("mine", "beach")


def test_our_keyword_embedded_by_another_program_is_not_the_users():
    tag("beach")
    Image.new("RGB", (8, 8)).save("export.jpg", xmp=SIDECAR.read_bytes())
    Image.new("RGB", (8, 8)).save("damaged.jpg", xmp=b"<x")
    write_sidecars([("export.jpg", ["lake"]), ("damaged.jpg", ["lake"])], None)
    assert keywords("export.jpg.xmp") == keywords("damaged.jpg.xmp") == flat("lake")


@pytest.mark.parametrize("name", ["a.xmp", "a.XMP", "a.jpg.XMP"])
def test_a_sidecar_of_another_spelling_is_not_hidden(name):
    own = packet(subject("inside"), 'xmp:Rating="1" xmp:Label="Red"')
    Image.new("RGB", (8, 8)).save("a.jpg", xmp=own.encode())
    Path(name).write_text(text := packet(subject("mine"), 'xmp:Rating="5"'))
    tag("beach")
    assert keywords() == flat("mine", "inside", "beach")
    assert (values("xmp:Rating"), values("xmp:Label")) == (["5"], ["Red"])
    assert Path(name).read_text() == text


def test_darktables_versions_are_tagged_but_not_another_images_sidecar():
    shutil.copy("a.jpg", "a_02.jpg")
    for name in ("a_01.jpg.xmp", "a_02.jpg.xmp"):
        Path(name).write_text(packet())
    assert tag("beach") == {"written": 2}
    assert (keywords("a_01.jpg.xmp"), keywords("a_02.jpg.xmp")) == (flat("beach"), flat())


def test_permissions_and_a_link_stay():
    target = Path("../elsewhere.xmp")
    target.write_text(packet())
    target.chmod(0o640)
    os.utime(target, (0, 0))
    SIDECAR.symlink_to(target)
    tag("beach")
    assert SIDECAR.is_symlink()
    assert keywords(target) == flat("beach")
    assert target.stat().st_mode & 0o777 == 0o640
    assert target.stat().st_mtime > 0  # photo programs reread a sidecar by its date


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "cannot be parsed"),
        (packet()[:-3], "cannot be parsed"),
        ('<?xml version="1.0" encoding="none"?>' + packet(), "cannot be parsed"),
        ("<html/>", "not XMP"),
        ('<!DOCTYPE x [<!ENTITY a "b">]>' + packet(), "DOCTYPE"),
        (packet('<dc:subject rdf:resource="urn:x"/>'), "not a list of text"),
        (packet(" " * 5000), "larger than"),
    ],
    ids=["empty", "cut short", "encoding", "html", "doctype", "resource", "large"],
)
def test_a_bad_sidecar_is_left_alone(text, reason, monkeypatch):
    monkeypatch.setattr(xmp, "MAX_BYTES", 4000)
    SIDECAR.write_text(text)
    with pytest.raises(UserError, match=f"No sidecar could be written.*{reason}"):
        tag("beach")
    assert SIDECAR.read_text() == text


def test_odd_files_are_counted_and_the_rest_goes_on(capsys):
    longest, too_long = "x" * 230 + ".jpg", "x" * 248 + ".jpg"
    photos = ["pipe.jpg", "folder.jpg", "lost.jpg", "loop.jpg", "self.jpg", too_long, longest]
    for photo in photos:
        shutil.copy("a.jpg", photo)
    os.mkfifo("pipe.jpg.xmp")
    Path("folder.jpg.xmp").mkdir()
    for name, target in [("lost", "nowhere"), ("loop", "loop.jpg.xmp"), ("self", "self.jpg")]:
        Path(f"{name}.jpg.xmp").symlink_to(target)
    counts = write_sidecars([(photo, ["beach"]) for photo in photos], None)
    assert counts == {"left alone": 5, "not written": 1, "written": 1}
    assert capsys.readouterr().err.count(".xmp: ") == 5
    assert Path("self.jpg").read_bytes() == Path("a.jpg").read_bytes()
    assert not list(Path().glob(".*"))


def test_a_read_only_disk_or_a_full_one_fails(monkeypatch):
    tag("beach")

    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    code = errno.EROFS
    with pytest.raises(UserError, match="read-only file system"):
        tag("lake")
    code = errno.ENOSPC
    with pytest.raises(OSError, match=r"a\.jpg\.xmp"):
        tag("lake")
    assert keywords() == flat("beach")


def test_a_change_made_meanwhile_is_not_overwritten(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: SIDECAR.write_text(packet(subject("mine"))))
    with pytest.raises(UserError, match="just changed"):
        tag("beach")
    assert keywords()[0] == ["mine"]


def test_a_rerun_removes_the_scratch_file_of_a_killed_run(monkeypatch):
    tag("beach")
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, lambda *_: None)
        tag("lake")
    assert len(list(Path().glob(".*"))) == 1
    assert tag("beach") == {"unchanged": 1}
    assert not list(Path().glob(".*"))


def test_a_read_only_sidecar_is_left_alone(monkeypatch):
    tag("beach")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    assert tag("beach") == {"unchanged": 1}
    for name in ("lake", None):
        with pytest.raises(UserError, match="read-only"):
            tag(name)
    assert keywords() == flat("beach")


def test_more_photos_than_writers_under_two_spellings_of_a_folder():
    photos = [shutil.copy("a.jpg", f"{'./' * (n % 2)}{n}.jpg") for n in range(3 * xmp.WRITERS)]
    assert write_sidecars([(p, [Path(p).stem]) for p in photos], None) == {"written": len(photos)}
    assert all(keywords(f"{photo}.xmp")[0] == [Path(photo).stem] for photo in photos)
