import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline.tagging.presence import Presence

PHOTOS = ["lib/a.jpg", "lib/2019/b.jpg", "lib/2019/may/c.jpg", "lib/usb/DCIM/d.jpg"]


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for photo in [*PHOTOS, "other/e.jpg"]:
        Path(photo).parent.mkdir(parents=True, exist_ok=True)
        Path(photo).touch()


@pytest.fixture
def mounts(monkeypatch):
    """The mount points and their disks' ids. Really mounting takes privileges."""
    table = {os.path.realpath("lib/usb"): 1}
    monkeypatch.setattr(os.path, "ismount", lambda path: path in table)
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_fsid=table[path]))
    return table


def command(named, seen, recorded=None, earlier=()):
    presence = Presence([Path(path) for path in named], recorded)
    for photo in seen:
        presence.saw(photo)
    deleted = [photo for photo in earlier if presence.is_deleted(photo)]
    return deleted, json.loads(json.dumps(presence.record))


def deleted_after(change, named=("lib",)):
    """The photos that count as deleted, which must not depend on how many commands follow."""
    _, record = command(named, PHOTOS)
    change()
    deleted, record = command(["other"], ["other/e.jpg"], record, PHOTOS)
    kept = [photo for photo in PHOTOS if photo not in deleted]
    assert command(["other"], ["other/e.jpg"], record, kept) == ([], record)
    return deleted


def test_a_deleted_file_goes_even_as_the_last_of_its_folder():
    assert deleted_after(Path(PHOTOS[2]).unlink) == [PHOTOS[2]]


@pytest.mark.parametrize("named", ["lib", "lib/", ".", "other/../lib"])
def test_a_deleted_sub_folder_goes(named):
    assert deleted_after(lambda: shutil.rmtree("lib/2019"), [named]) == PHOTOS[1:3]


def test_a_renamed_library_stays():
    assert deleted_after(lambda: Path("lib").rename("away")) == []


def test_an_emptied_library_stays_whatever_else_lies_in_it():
    def empty():
        for photo in PHOTOS:
            Path(photo).unlink()
        Path("lib/tags.csv").touch()

    assert deleted_after(empty) == []


def test_a_sub_folder_that_was_also_named_belongs_to_its_library():
    _, record = command(["lib"], PHOTOS)
    _, record = command(["lib/2019"], PHOTOS[1:3], record, PHOTOS)
    shutil.rmtree("lib/2019")
    assert command([], [], record, PHOTOS)[0] == PHOTOS[1:3]


@pytest.mark.parametrize("state", ["empty", "vanished", "stray photo", "another disk"])
def test_an_unmounted_disk_inside_a_library_stays(mounts, state):
    def unmount():
        point, _ = mounts.popitem()
        shutil.rmtree("lib/usb" if state == "vanished" else "lib/usb/DCIM")
        if state in ("stray photo", "another disk"):
            Path("lib/usb/x.jpg").touch()
        if state == "another disk":
            mounts[point] = 2

    assert deleted_after(unmount) == []


def test_a_folder_deleted_from_a_mounted_disk_goes(mounts):
    assert deleted_after(lambda: shutil.rmtree("lib/usb/DCIM")) == [PHOTOS[3]]


@pytest.mark.parametrize("emptied", [False, True])
def test_a_link_to_a_missing_disk_stays(emptied):
    Path("lib/usb").rename("disk")
    Path("lib/usb").symlink_to("../disk")
    assert deleted_after(lambda: shutil.rmtree("disk/DCIM" if emptied else "disk")) == []


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EACCES, errno.EIO])
def test_a_stale_or_forbidden_mount_stays(monkeypatch, code):
    lstat = os.lstat

    def failing(path, **options):
        if "usb" in str(path):
            raise OSError(code, os.strerror(code))
        return lstat(path, **options)

    assert deleted_after(lambda: monkeypatch.setattr(os, "lstat", failing)) == []


def test_without_a_record_only_a_folder_that_is_there_tells():
    Path(PHOTOS[0]).unlink()
    shutil.rmtree("lib/usb")
    assert command([], [], None, PHOTOS)[0] == PHOTOS[:1]
