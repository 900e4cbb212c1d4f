"""Decisions, classes and the labels file, with no server."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from pipeline.datasets.readers.manifest import list_manifest
from pipeline.experiments.dataset import stored_split
from pipeline.runtime.errors import UserError
from pipeline.tagging.review import labels as labels_module
from pipeline.tagging.review.labelling import Decision
from pipeline.tagging.review.start import Sources, open_review


def test_a_decision_is_on_disk_at_once_and_a_restart_goes_on_from_it(world, files):
    world.open()
    assert not Path("labels.csv").exists()
    world.label(files["beach"][:1], "forest")
    world.label(files["beach"][1:2], "unknown")
    first, second = files["beach"][:2]
    assert Path("labels.csv").read_text() == f"path,label\n{first},forest\n{second},unknown\n"
    assert list_manifest(Path("labels.csv")).labelled().parts == {"all": [(first, "forest")]}
    review = world.open(names=())
    assert review.group().labels == {first: "forest", second: "unknown"}
    assert review.now.record.classes == ("beach", "forest", "kitchen")


def test_a_write_that_is_cut_short_changes_neither_labels_nor_classes(world, files, monkeypatch):
    def full_disk(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    review = world.open()
    world.label(files["beach"][:1], "beach")
    with monkeypatch.context() as patch:
        patch.setattr(labels_module, "replacing", full_disk)  # the record is written before
        with pytest.raises(OSError, match="No space"):
            review.rename("beach", "coast")
    for now in (review.now, world.open().now):
        assert now.labels == {(files["beach"][0], "label"): "beach"}
        assert now.record.classes == ("beach", "forest", "kitchen")


def test_a_stale_page_does_not_overwrite_a_newer_label(world, files):
    review, (first, second) = world.open(), files["beach"][:2]
    world.label([first], "forest")
    stale = [Decision(world.number(file), "beach", was=None) for file in (first, second)]
    assert review.decide(stale)[1] == [world.number(first)]
    assert review.decide(stale[1:])[1] == []  # sent again, as after a lost answer
    assert world.saved() == {first: "forest", second: "beach"}


def test_undo_spares_what_was_decided_since(world, files):
    review, (first, second, third) = world.open(), files["beach"][:3]
    world.label([first], "kitchen")
    change = review.decide(
        [Decision(world.number(first), "beach", "kitchen")]
        + [Decision(world.number(file), "beach") for file in (second, third)]
    )[0]
    world.label([third], "forest", was="beach")
    review.undo(change)
    assert world.saved() == {first: "kitchen", third: "forest"}


def test_classes_are_added_renamed_merged_and_deleted_and_all_of_it_undone(world, files):
    review = world.open()
    for name, each in files.items():
        world.label(each[:1], name)
    before = world.saved()
    changes = [review.add(" living  room "), review.rename("beach", "Beach")]
    changes.append(review.merge("forest", "living room"))
    changes.append(review.merge("kitchen", None))
    assert review.now.record.classes == ("Beach", "living room")
    assert world.saved() == {files["beach"][0]: "Beach", files["forest"][0]: "living room"}
    with pytest.raises(UserError, match="have changed"):
        review.undo(changes[0])
    for change in reversed(changes):
        review.undo(change)
    assert world.saved() == before
    assert review.now.record.classes == ("beach", "forest", "kitchen")


def test_repeating_the_command_does_not_bring_back_a_class(world, files):
    review = world.open()
    review.rename("beach", "coast")
    review.merge("forest", None)
    names = ("beach", "forest", "kitchen", "attic")
    assert world.open(names=names).now.record.classes == ("coast", "kitchen", "attic")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (" _ ", "needs a name"),
        ("BEACH", "already"),
        ("beach_", "already"),
        ("Unknown", "none of the classes"),
        ("a|b", "several labels"),
        ("beach, forest", "several labels"),
        ("a\\b", "would not read"),
        ("['a']", "would not read"),
        ("a\0", "would not read"),
        ("a" * 201, "up to 200"),
    ],
)
def test_a_name_that_run_would_misread_is_refused(world, name, reason):
    world.add("beach", 1)
    with pytest.raises(UserError, match=reason):
        world.open(is_loaded=False).add(name)


def test_its_own_file_always_opens_again(world, files):
    names = ("forest", "road", "forest road", "beach", "kitchen")
    world.open(names=names, is_loaded=False)
    for name, file in zip(names[:3], files["forest"], strict=False):
        world.label([file], name)  # on their own, these three look like a list of labels
    assert tuple(world.open(names=(), is_loaded=False).group().labels.values()) == names[:3]


def test_odd_names_stay_text_and_read_back(world, files):
    odd = ["photos/=1+1.png", 'photos/a,"b"\n.png', os.fsdecode(b"photos/caf\xe9.png"), "@a.png"]
    for name in odd:
        shutil.copy(files["beach"][0], name)
    world.open("photos", "@a.png").add("=SUM(1)")
    world.label(odd, "=SUM(1)")
    assert {row["label"] for row in world.rows()} == {"'=SUM(1)"}
    assert "./@a.png" in world.saved()
    assert list_manifest(Path("labels.csv")).parts["all"] == [(name, "=SUM(1)") for name in odd]
    review = world.open()
    assert review.group().labels == dict.fromkeys(map(review.file.key, odd), "=SUM(1)")


def test_a_spreadsheets_edits_and_columns_are_kept_also_while_it_runs(world, files):
    review, (first, second, third) = world.open(), files["beach"][:3]
    world.label([first], "beach")
    edited = f"My labels\r\nPath;Label;Split;Lat\r\n{first};coast;test;-3.5\r\n{second};;val;7\r\n"
    Path("labels.csv").write_bytes(
        content := f"\ufeff{edited}away/a.png;forest;train;\r\n".encode()
    )
    world.label([third], "beach")
    assert Path("labels.csv").read_text().splitlines() == [
        "path,label,split,lat",
        f"{first},coast,test,-3.5",
        f"{second},,val,7",
        "away/a.png,forest,train,",
        f"{third},beach,train,",
    ]
    assert review.now.record.classes == ("beach", "forest", "kitchen", "coast")
    assert [path.read_bytes() for path in Path().glob(".labels.csv.*.bak")] == [content]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("name,price\na,1\n", "no header"),
        ("path,label,confidence,error\nphotos/beach-0.png,beach,1,\n", "a model's tags"),
        ("path,label\nphotos/beach-0.png,a\n./photos/beach-0.png,b\n", "line 3.*Remove one"),
        ("path,label\n,beach\n", "line 2: no path"),
    ],
)
def test_a_file_that_cannot_be_understood_is_never_replaced(world, text, reason):
    beach = world.add("beach", 2)
    world.open(is_loaded=False)
    Path("labels.csv").write_text(text)
    for attempt in (lambda: world.label(beach, "beach"), world.open):
        with pytest.raises(UserError, match=reason):
            attempt()
    assert Path("labels.csv").read_text() == text


def test_a_deleted_file_is_written_again(world, files):
    world.open()
    world.label(files["beach"][:1], "beach")
    Path("labels.csv").unlink()
    world.label(files["beach"][1:2], "beach")
    assert list(world.saved()) == files["beach"][:2]


def test_paths_start_from_the_labels_file_however_the_photos_are_named(world, files):
    world.open(out="work/a.csv")
    world.label(files["beach"][:1], "beach")
    assert world.rows("work/a.csv") == [{"path": f"../{files['beach'][0]}", "label": "beach"}]
    review = world.open(Path("photos").absolute(), out="work/a.csv")
    assert len(review.library) == 60 and len(review.group().latest) == 1


def test_a_second_review_of_one_file_is_turned_away(world, files):
    world.open(is_loaded=False)
    with pytest.raises(UserError, match=r"Another process is using labels\.csv"):
        open_review([Path("photos")], Path("labels.csv"), Sources()).__enter__()


def test_class_folders_give_labels_unless_they_are_dates_or_names_are_given(world):
    sorted_files = [world.add(name, 2, folder=f"sorted/{name}") for name in ("beach", "forest")]
    for year in ("2023", "2024"):
        world.add("beach", 2, folder=f"dated/{year}")
    expected = {file: file.split("/")[1] for each in sorted_files for file in each}
    assert world.open("sorted", names=()).group().labels == expected
    assert world.open("sorted").group().labels == {}
    assert world.open("dated", names=()).now.record.classes == ()
    review = world.open("dated", names=(), dataset="sorted")
    assert review.group().labels == expected and review.library.in_job.sum() == 4


def test_a_table_gives_its_labels_once_and_predictions_give_only_classes(world, files):
    first, second = files["beach"][:2]
    Path("old.csv").write_text(text := f"file,class\n{first},coast\n{second},unknown\n")
    assert world.open("old.csv", names=()).group().labels == {first: "coast", second: "unknown"}
    world.label([first], None, was="coast")
    assert world.open("old.csv", names=()).group().labels == {second: "unknown"}
    assert Path("old.csv").read_text() == text

    Path("tags.csv").write_text(f"path,label,confidence,error\n{first},dune,0.9,\n")
    tags = world.open("tags.csv", names=(), out="other.csv").now
    assert (tags.labels, tags.record.classes) == ({}, ("dune",))


def test_the_current_run_gives_its_labels(world, finished):
    finished("tiny-frozen")
    world.add("beach", 3, folder="new")
    review = world.open("new", names=())
    assert review.now.record.classes == ("beach", "church/indoor", "forest")
    assert review.group().labels["photos/train/church/indoor/00.jpg"] == "church/indoor"
    assert len(review.group().labels) == 66 and review.group().is_open.sum() == 3


def test_run_calibrates_on_no_label_that_was_picked(world, project):
    def calibrated_on():
        project.ok("run", "--dataset", "labels.csv", "--recipe", "tiny-frozen.toml")
        run = project.run
        return run.head_info("vit")["held_out"].get("rows", 0), stored_split(run)

    files = sorted(map(str, Path("photos/train").rglob("*.jpg")))
    review = world.open(names=("beach", "church", "forest"), is_loaded=False)
    review.decide([Decision(world.number(file), file.split("/")[2]) for file in files[::4]])
    assert calibrated_on()[0] == 0
    assert "spot-check" in project.fails("predict", "photos", "--precision", 0.5)

    typed = [file for file in files if file not in files[::4]]
    with Path("labels.csv").open("a") as table:
        table.writelines(f"{file},{file.split('/')[2]}\n" for file in typed)
    count, split = calibrated_on()
    assert list(split.picked) == files[::4]
    assert count == len(set(split.train.paths) & set(typed)) < len(split.train)
    copy = world.open(out="copy.csv", names=(), is_loaded=False, run=project.run.name)
    assert copy.now.record.at_random == dict.fromkeys(files[::4], False)


def test_tags_are_columns_that_run_takes_and_that_can_be_renamed_and_deleted(world, files, capsys):
    review, (first, second) = world.open(tags=("Night", "snow")), files["beach"][:2]
    world.label([first], "beach")
    world.label([first], "1", column="Night")
    world.label([second], "0", column="Night")
    text = f"path,label,Night,snow\n{first},beach,1,\n{second},,0,\n"
    assert Path("labels.csv").read_text() == text
    tags = {"Night": {first: True, second: False}, "snow": {}}
    assert list_manifest(Path("labels.csv")).tags == tags
    changes = [review.rename("Night", "dark"), review.merge("snow", None)]
    world.label([second], "1", was="0", column="Night")  # from a tab that knows the old name
    assert world.saved("dark") == {first: "1", second: "1"} and "snow" not in world.rows()[0]
    for change in (changes[1] + 1, *reversed(changes)):
        review.undo(change)
    assert Path("labels.csv").read_text() == text
    assert world.open(names=()).now.labels == review.now.labels
    assert not list(Path().glob(".*.bak"))
    for source in ({"dataset": "labels.csv"}, {}):
        copy = world.open("labels.csv", names=(), out="copy.csv", is_loaded=False, **source)
        assert copy.now.labels == review.now.labels

    Path("labels.csv").write_text(text.replace(",0,", ",no,"))
    with pytest.raises(UserError, match="line 3: write 1, 0 or nothing"):
        world.open()
    Path(".labels.csv.review.json").unlink()
    assert not world.open(is_loaded=False).now.record.tags
    assert "line 3 has 'no' in 'night'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Label", "split", "tags", "score:a", "a|b", "c++", "beach"])
def test_a_tag_that_run_would_misread_is_refused(world, name):
    world.add("beach", 1)
    with pytest.raises(UserError):
        world.open(is_loaded=False).add(name, is_tag=True)


def test_labels_follow_images_that_swap_their_names_and_keep_their_other_columns(world, files):
    first, second, third = (files[name][0] for name in files)
    Path("labels.csv").write_text(f"path,label,note\n{first},beach,a\n{second},forest,b\n")
    world.open(is_loaded=False)  # no decision is made, and the hashes are noted
    for old, new in [(first, "away"), (second, first), (third, second), ("away", third)]:
        Path(old).rename(new)
    world.open(is_loaded=False)
    assert Path("labels.csv").read_text() == f"path,label,note\n{third},beach,a\n{first},forest,b\n"


def test_a_replaced_image_is_named_once_and_its_label_is_no_longer_confirmed(world, files, capsys):
    (first, second, third), other = files["beach"][:3], files["forest"][0]
    review = world.open()
    review.decide([Decision(world.number(f), "beach") for f in (first, second, third)], keep=True)
    Path(other).replace(first)
    Path(second).rename(moved := "photos/moved.png")
    assert world.open(is_loaded=False).now.record.kept == {moved: "beach", third: "beach"}
    assert f"1 labelled image(s) were edited or replaced, and keep their labels: {first}." in (
        capsys.readouterr().err
    )
    world.open(is_loaded=False)
    assert "replaced" not in capsys.readouterr().err


def test_a_label_stays_with_an_image_that_is_edited_or_away(world, files):
    (first, second), other = files["beach"][:2], files["forest"][0]
    world.open()
    world.label([first, second], "beach")
    Path(other).replace(first)
    Path(second).rename("away.png")
    assert list(world.open(is_loaded=False).group().labels) == [first, second]
    Path("away.png").rename(moved := "photos/back.png")
    assert list(world.open(is_loaded=False).group().labels) == [first, moved]
