import errno
import os
import shutil
import threading
from itertools import count
from pathlib import Path

import pytest

from pipeline.images.walk import SORTED_LINKS
from pipeline.runtime.errors import UserError
from pipeline.store.locks import wait_lock
from pipeline.tagging.links import LOCK, check_sort_folder, sort_into
from pipeline.tagging.output import Outcomes

A, B, NAMESAKE = "lib/a.jpg", "lib/2019/b.jpg", "lib/2020/a.jpg"
OUT = Path("sorted")


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for photo in (A, B, NAMESAKE, "other/c.jpg"):
        Path(photo).parent.mkdir(parents=True, exist_ok=True)
        Path(photo).write_text(photo)


def sort(tags, named="lib", scope=None):
    names = [(image, [] if name is None else [name]) for image, name in tags.items()]
    return sort_into(OUT, names, scope, [Path(named)])


def links():
    found = (path for path in OUT.rglob("*") if path.is_symlink())
    return {str(path.relative_to(OUT)): os.path.relpath(path.readlink()) for path in found}


def test_links_follow_the_labels():
    assert sort({A: "beach", B: "church/indoor", NAMESAKE: None}) == {"made": 2}
    assert links() == {"beach/a.jpg": A, "church/indoor/b.jpg": B}
    assert sort({A: "lake", B: None}) == {"removed": 2, "made": 1}
    assert links() == {"lake/a.jpg": A}
    assert [path.name for path in OUT.glob("[!.]*")] == ["lake"]
    assert Path(B).read_text() == B


def test_a_command_changes_only_the_links_in_its_scope():
    assert sort_into(OUT, [(A, ["sea", "night"])], ["sea", "forest", "night"], []) == {"made": 2}
    assert sort({A: "cat"}, scope=["cat", "dog"]) == {"made": 1, Outcomes.OTHERS: 2}
    sort({A: None}, scope=["sea", "forest"])
    assert links() == {"night/a.jpg": A, "cat/a.jpg": A}


def test_a_rerun_from_elsewhere_writes_nothing(monkeypatch, tmp_path):
    sort({A: "beach"})
    files = [tmp_path / OUT / name for name in ("beach", "beach/a.jpg", SORTED_LINKS)]
    before = [(path.lstat().st_ino, path.lstat().st_mtime_ns) for path in files]
    Path("alias").symlink_to("lib")
    monkeypatch.chdir("other")
    counts = sort_into(tmp_path / OUT, [("../alias/a.jpg", ["beach"])], None, [Path("../alias")])
    assert counts == {"unchanged": 1}
    assert [(path.lstat().st_ino, path.lstat().st_mtime_ns) for path in files] == before


def test_namesakes_keep_their_names():
    sort({A: "beach", NAMESAKE: "beach"})
    first = links()
    assert sorted(first.values()) == [NAMESAKE, A]
    shutil.rmtree(OUT)
    sort({NAMESAKE: "beach", A: "beach"})
    assert links() == first
    sort({first["beach/a.jpg"]: None})
    assert links() == {name: photo for name, photo in first.items() if name != "beach/a.jpg"}


def test_every_class_gets_a_folder_of_its_own_inside(tmp_path):
    labels = ["..", "../up", str(tmp_path / "abs"), "a//b", "", ".", "Beach", "beach", "n\0l"]
    labels += ["é" * 300, "é" * 301, SORTED_LINKS, "\ud800", "beach/0.jpg"]
    tags = {f"lib/{number}.jpg": label for number, label in enumerate(labels)}
    for photo in tags:
        Path(photo).touch()
    before = set(tmp_path.iterdir())
    assert sort(tags) == {"made": len(labels)}
    assert set(tmp_path.iterdir()) - before == {tmp_path / OUT}
    assert len({str(Path(name).parent).casefold() for name in links()}) == len(labels)
    assert not any(part.startswith(".") for name in links() for part in Path(name).parts)
    assert sort(tags) == {"unchanged": len(labels)}


def test_long_and_undecodable_file_names():
    names = ["x" * 251 + ".jpg", os.fsdecode(b"caf\xe9.jpg")]
    tags = {f"lib/{year}/{name}": "beach" for year in (2019, 2020) for name in names}
    for photo in tags:
        Path(photo).touch()
    assert sort(tags) == {"made": 4}
    assert set(links().values()) == set(tags)
    assert all(name.endswith(".jpg") for name in links())
    assert sort(tags) == {"unchanged": 4}


def test_nothing_is_made_or_removed_through_a_linked_class_folder():
    sort({A: "beach"})
    (OUT / "beach").rename("moved")
    (OUT / "beach").symlink_to("../moved")
    sort({A: None, B: "beach"})
    assert [path.name for path in Path("moved").iterdir()] == ["a.jpg"]
    assert B in links().values()


def test_the_users_files_links_and_folders_stay():
    (OUT / "lake").mkdir(parents=True)
    (OUT / "beach").mkdir()
    (OUT / "beach/b.jpg").symlink_to(Path(B).resolve())
    (OUT / "beach/c.jpg").write_text("mine")
    tags = {A: "lake", B: "beach", NAMESAKE: "forest", "other/c.jpg": "beach"}
    assert sort(tags) == {"made": 3, "unchanged": 1}
    (OUT / "lake/a.jpg").rename(OUT / "beach/moved.jpg")
    (OUT / "forest/a.jpg").unlink()
    (OUT / "forest/a.jpg").symlink_to(Path(B).resolve())
    assert sort(dict.fromkeys(tags)) == {"removed": 1}
    assert links() == {"beach/b.jpg": B, "beach/moved.jpg": A, "forest/a.jpg": B}
    assert (OUT / "beach/c.jpg").read_text() == "mine"
    assert (OUT / "lake").is_dir()


def test_one_of_our_links_stands_for_its_photo():
    sort({A: "beach"})
    sort({"sorted/beach/a.jpg": "lake"}, named="sorted")
    assert links() == {"lake/a.jpg": A}


def test_earlier_links_stay_until_the_photo_is_deleted():
    sort({A: "beach", B: "beach"})
    Path("lib").rename("unmounted")
    assert sort({"other/c.jpg": "lake"}, "other") == {"made": 1, "kept from earlier": 2}
    Path("unmounted").rename("lib")
    shutil.rmtree("lib/2019")
    assert sort({"other/c.jpg": "lake"}, "other")["removed"] == 1
    assert links() == {"beach/a.jpg": A, "lake/c.jpg": "other/c.jpg"}


def test_killed_at_any_write_a_rerun_ends_alike(monkeypatch):
    class Killed(BaseException):
        pass

    def dying(call, calls, limit):
        def wrapped(*args, **options):
            if next(calls) >= limit and LOCK not in str(args):
                raise Killed  # and so does every later write, so nothing is cleaned up
            return call(*args, **options)

        return wrapped

    tags = {A: "Lake/x", B: "lake", NAMESAKE: "Lake/x", "other/c.jpg": None}
    states = []
    for limit in count():
        shutil.rmtree(OUT, ignore_errors=True)
        sort({A: "beach", B: "lake/old", "other/c.jpg": "forest"})
        calls, was_killed = count(), False
        with monkeypatch.context() as patch:
            for name in ("symlink", "unlink", "mkdir", "rmdir", "replace"):
                patch.setattr(os, name, dying(getattr(os, name), calls, limit))
            try:
                sort(tags)
            except Killed:
                was_killed = True
        sort(tags)
        states.append((links(), sorted(OUT.rglob("*")), (OUT / SORTED_LINKS).read_text()))
        if not was_killed:
            break
    assert len(states) > 10
    assert all(state == states[-1] for state in states)


def test_a_second_process_waits():
    OUT.mkdir()
    second = threading.Thread(target=sort, args=[{A: "beach"}])
    with wait_lock(OUT / LOCK, "testing"):
        second.start()
        second.join(0.2)
        assert links() == {}
    second.join()
    assert links() == {"beach/a.jpg": A}


def refuse_links(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "symlink", refuse)


def test_a_file_system_without_links_is_named(monkeypatch):
    refuse_links(monkeypatch, errno.EPERM)
    with pytest.raises(UserError, match="no symbolic links"):
        sort({A: "beach"})


def test_a_link_that_cannot_be_made_is_counted(monkeypatch, capsys):
    sort({B: "lake"})
    with monkeypatch.context() as patch:
        refuse_links(patch, errno.EACCES)
        assert sort({A: "beach", B: "lake"}) == {"not made": 1, "unchanged": 1}
    assert "beach/a.jpg: permission denied" in capsys.readouterr().err
    assert sort({A: "beach", B: "lake"}) == {"made": 1, "unchanged": 1}


def test_a_bad_folder_is_refused_and_nothing_is_written(monkeypatch, tmp_path):
    Path("dangling").symlink_to("nowhere")
    Path("other", SORTED_LINKS).write_text("{")
    before = sorted(tmp_path.rglob("*"))
    check_sort_folder(Path("new/deeper"))
    for folder, reason in [
        (A, "not a folder"),
        (f"{A}/x", "not a folder"),
        ("dangling/x", "leads nowhere"),
        ("x" * 256, "too long"),
        ("other", "damaged"),
    ]:
        with pytest.raises(UserError, match=reason):
            check_sort_folder(Path(folder))
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(UserError, match="cannot be written to"):
        check_sort_folder(OUT)
    assert sorted(tmp_path.rglob("*")) == before
