import errno
import json
import os
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import pytest
from PIL import Image, ImageFile, TiffImagePlugin

from pipeline.tagging.xmp import sidecars as xmp
from pipeline.tagging.xmp.keywords import HIERARCHY, SUBJECT, TAGS_LIST
from pipeline.tagging.xmp.packet import RDF, Packet
from pipeline.tagging.xmp.sidecars import write_sidecars

SIDECAR = Path("a.jpg.xmp")
FIELDS = ("XMP-dc:Subject", "XMP-lr:HierarchicalSubject", "XMP-digiKam:TagsList")
EDITED = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="{RDF}">
<!-- a comment -->
<r:Description r:about="uuid:1" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating='4'
  xmlns:lr="urn:not-lightroom/" lr:Note="two&#xA;lines &gt; é"/>
<r:Description r:about="uuid:1" xmlns:darktable="http://darktable.sf.net/"
  xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/"
  xmlns:d="{SUBJECT.namespace}" xmlns:l="{HIERARCHY.namespace}" xmlns:k="{TAGS_LIST.namespace}">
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


def exiftool(*arguments):
    if not shutil.which("exiftool"):
        pytest.skip("needs exiftool")
    return subprocess.run(["exiftool", *arguments], capture_output=True, check=True).stdout


def exiftool_reads(*paths):
    found = json.loads(exiftool("-json", "-G1", "-struct", "-xmp:all", "-warning", *paths))
    assert not any("ExifTool:Warning" in tags for tags in found)
    return found


def keywords(path=SIDECAR):
    packet = Packet(Path(path).read_bytes())
    return [packet.values(field) for field in (SUBJECT, HIERARCHY, TAGS_LIST)]


def tag(label, photo="a.jpg"):
    return write_sidecars([(photo, label)])


def packet(body="", attributes=""):
    return (
        f'<rdf:RDF xmlns:rdf="{RDF}"><rdf:Description rdf:about="" '
        f'xmlns:dc="{SUBJECT.namespace}" {attributes}>{body}</rdf:Description></rdf:RDF>'
    )


def subject(word):
    return f"<dc:subject><rdf:Bag><rdf:li>{word}</rdf:li></rdf:Bag></dc:subject>"


def test_exiftool_reads_each_field_in_its_notation():
    expected = {
        "church/indoor": [["church", "indoor"], ["church|indoor"], ["church/indoor"]],
        "/a// b": [["a", "b"], ["a|b"], ["a/b"]],
        "bar|pub": [["bar|pub"], ["bar/pub"], ["bar|pub"]],
        '<海> & "x"\0y\udce9': [['<海> & "x" y\ufffd']] * 3,
    }
    tags = [(shutil.copy("a.jpg", f"{n}.jpg"), label) for n, label in enumerate(expected)]
    assert write_sidecars(tags) == {"written": 4}
    found = exiftool_reads(*(f"{photo}.xmp" for photo, _ in tags))
    assert [[read[field] for field in FIELDS] for read in found] == list(expected.values())
    assert write_sidecars(tags) == {"unchanged": 4}


def test_a_keyword_is_kept_replaced_and_withdrawn():
    photo = Path("a.jpg").stat()
    assert tag(None) == {}
    tag("beach")
    first = SIDECAR.stat()
    assert tag("beach") == {"unchanged": 1}
    assert (SIDECAR.stat().st_ino, SIDECAR.stat().st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    assert tag("lake") == {"written": 1}
    assert keywords() == [["lake"]] * 3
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
def test_every_other_byte_of_a_sidecar_stays(original):
    SIDECAR.write_bytes(original)
    tag("beach")
    tag("海")
    assert keywords() == [["Zoë", "海"], ["people|Zoë", "海"], ["people/Zoë", "海"]]
    tag(None)
    assert SIDECAR.read_bytes() == original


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
    assert keywords() == [["mine", "beach"]] * 3
    tag(None)
    assert keywords() == [["mine"]] * 3


@pytest.mark.parametrize(
    "text",
    [f'<rdf:RDF xmlns:rdf="{RDF}"/>', packet("<dc:subject><rdf:Bag/></dc:subject>"), packet()],
)
def test_empty_elements_are_filled(text):
    SIDECAR.write_text(text)
    tag("beach")
    assert keywords() == [["beach"]] * 3


def test_a_keyword_that_the_user_had_stays():
    SIDECAR.write_text(packet(subject("beach")))
    tag("beach")
    assert keywords() == [["beach"]] * 3
    tag("lake")
    assert keywords() == [["beach", "lake"]] * 3


def test_ours_are_still_known_after_another_program_rewrote_the_sidecar():
    tag("church/indoor")
    exiftool("-overwrite_original", "-Rating=3", "-HierarchicalSubject+=church|gothic", SIDECAR)
    assert tag("church/indoor") == {"unchanged": 1}
    tag("hall")
    assert keywords()[:2] == [["church", "hall"], ["church|gothic", "hall"]]
    assert "church/indoor" not in keywords()[2]


def test_a_keyword_that_the_user_took_off_stays_off():
    tag("beach")
    SIDECAR.write_text(SIDECAR.read_text().replace(">beach<", ">lake<", 3))
    tag("beach")
    assert keywords() == [["lake"]] * 3
    SIDECAR.write_text(SIDECAR.read_text().replace(">lake<", ">beach<", 3))
    tag(None)
    assert keywords() == [["beach"]] * 3


def test_embedded_keywords_are_carried_over_without_decoding(monkeypatch):
    photos = ["b.jpg", "b.png", "b.tif", "b.webp"]
    for photo in photos:
        Image.new("RGB", (8, 8)).save(photo)
    exiftool("-XMP:Subject=Zoë", "-XMP:HierarchicalSubject=people|Zoë", *photos)
    exiftool("-IPTC:Keywords=café", "-IPTC:Keywords=Zoë", "b.jpg", "b.tif")
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    for label in ("beach", "lake"):
        write_sidecars((photo, label) for photo in photos)
    with_iptc, without = ["people/Zoë", "café", "lake"], ["people/Zoë", "lake"]
    assert [keywords(f"{photo}.xmp")[2] for photo in photos] == [with_iptc, without] * 2


def test_xmp_after_the_pixels_of_a_png_is_found():
    Image.new("RGB", (8, 8)).save("b.png")
    data = Path("b.png").read_bytes()
    chunk = b"iTXtXML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(packet(subject("mine")).encode())
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("b.png").write_bytes(data[:-12] + chunk + data[-12:])
    tag("beach", "b.png")
    assert keywords("b.png.xmp") == [["mine", "beach"]] * 3


@pytest.mark.parametrize("tag_type", [1, 7], ids=["byte", "undefined"])
def test_xmp_in_a_raw_file_is_found(tag_type):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype[TiffImagePlugin.XMP] = tag_type
    tags[TiffImagePlugin.XMP] = packet(subject("mine")).encode()
    with Path("b.dng").open("wb") as file:
        tags.save(file)
    tag("beach", "b.dng")
    assert keywords("b.dng.xmp") == [["mine", "beach"]] * 3


def test_a_sidecar_without_keywords_gets_the_embedded_ones_too():
    Image.new("RGB", (8, 8)).save("a.jpg", xmp=packet(subject("mine")).encode())
    SIDECAR.write_text(packet())
    tag("beach")
    assert keywords() == [["mine", "beach"]] * 3


def test_our_keyword_embedded_by_another_program_is_not_the_users():
    tag("beach")
    Image.new("RGB", (8, 8)).save("export.jpg", xmp=SIDECAR.read_bytes())
    Image.new("RGB", (8, 8)).save("damaged.jpg", xmp=b"<x")
    write_sidecars([("export.jpg", "lake"), ("damaged.jpg", "lake")])
    assert keywords("export.jpg.xmp") == keywords("damaged.jpg.xmp") == [["lake"]] * 3


@pytest.mark.parametrize("owner", ["JPG", "CR2"])
def test_a_lightroom_sidecar_is_not_hidden(owner):
    attributes = f'xmlns:p="{xmp.SIDECAR_FOR.namespace}" p:SidecarForExtension="{owner}"'
    Path("a.xmp").write_text(text := packet(subject("mine"), attributes))
    tag("beach")
    assert keywords() == [["mine", "beach"]] * 3
    assert (attributes in SIDECAR.read_text()) == (owner == "JPG")
    assert Path("a.xmp").read_text() == text


def test_permissions_and_a_link_stay():
    target = Path("../elsewhere.xmp")
    target.write_text(packet())
    target.chmod(0o640)
    os.utime(target, (0, 0))
    SIDECAR.symlink_to(target)
    tag("beach")
    assert SIDECAR.is_symlink()
    assert keywords(target) == [["beach"]] * 3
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
def test_a_bad_sidecar_is_left_alone(text, reason, capsys, monkeypatch):
    monkeypatch.setattr(xmp, "MAX_XMP_BYTES", 4000)
    SIDECAR.write_text(text)
    assert tag("beach") == {"left alone": 1}
    assert SIDECAR.read_text() == text
    assert reason in capsys.readouterr().err


def test_odd_files_are_counted_and_the_rest_goes_on(capsys):
    longest, too_long = "x" * 247 + ".jpg", "x" * 248 + ".jpg"
    photos = ["pipe.jpg", "folder.jpg", "lost.jpg", "loop.jpg", "self.jpg", too_long, longest]
    for photo in photos:
        shutil.copy("a.jpg", photo)
    os.mkfifo("pipe.jpg.xmp")
    Path("folder.jpg.xmp").mkdir()
    for name, target in [("lost", "nowhere"), ("loop", "loop.jpg.xmp"), ("self", "self.jpg")]:
        Path(f"{name}.jpg.xmp").symlink_to(target)
    counts = write_sidecars((photo, "beach") for photo in photos)
    assert counts == {"left alone": 5, "not written": 1, "written": 1}
    assert capsys.readouterr().err.count(".xmp: ") == 5
    assert Path("self.jpg").read_bytes() == Path("a.jpg").read_bytes()
    assert not list(Path().glob(".*"))


def test_a_read_only_disk_is_counted_and_a_full_one_stops(monkeypatch):
    tag("beach")

    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    code = errno.EROFS
    assert tag("lake") == {"not written": 1}
    code = errno.ENOSPC
    with pytest.raises(OSError, match=r"a\.jpg\.xmp"):
        tag("lake")
    assert keywords() == [["beach"]] * 3


def test_a_change_made_meanwhile_is_not_overwritten(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: SIDECAR.write_text(packet(subject("mine"))))
    assert tag("beach") == {"left alone": 1}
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
    assert tag("lake") == tag(None) == {"left alone": 1}
    assert keywords() == [["beach"]] * 3


def test_more_photos_than_writers_under_two_spellings_of_a_folder():
    photos = [shutil.copy("a.jpg", f"{'./' * (n % 2)}{n}.jpg") for n in range(3 * xmp.WRITERS)]
    assert write_sidecars((photo, Path(photo).stem) for photo in photos) == {"written": len(photos)}
    assert all(keywords(f"{photo}.xmp")[0] == [Path(photo).stem] for photo in photos)
