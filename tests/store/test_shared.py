import errno
import resource
import stat

import numpy as np
import pytest
from data_fixtures import tar_bytes, write

from pipeline.downloads.archives import unpack
from pipeline.runtime import locations
from pipeline.store import shared
from pipeline.store.features import write_shard
from pipeline.store.shared import SharedStore, prune


def hashes(*numbers):
    return np.array([b"%032d" % n for n in numbers])


def outputs(*numbers):
    values = np.array(numbers, "f4").reshape(-1, 1, 1).repeat(4, 2)
    return {"logits": -values, "feature": values}


def add(*numbers):
    (store := SharedStore("net")).add({}, hashes(*numbers), outputs(*numbers))
    return store


def keep(*numbers):
    prune([], hashes(*numbers).astype(str).tolist())


def read(store, *numbers):
    places = store.locate(hashes(*numbers))
    return store.read("feature", places[places >= 0])[:, 0, 0].tolist()


def test_shards_that_are_merged_while_a_store_opens_are_found(monkeypatch):
    add(1)
    folder, add_shard = add(2).folder, SharedStore.add_shard

    def merged_first(store, path):
        shared._merge_small_shards(folder)
        add_shard(store, path)

    monkeypatch.setattr(shared, "SMALL_SHARDS", 2)
    monkeypatch.setattr(SharedStore, "add_shard", merged_first)
    assert read(SharedStore("net"), 1, 2) == [1, 2]


@pytest.mark.parametrize("kept", [(), (1, 2), (1, 3)])
def test_a_running_command_outlasts_pruning(kept):
    add(1, 2)
    running, idle = add(3, 4), SharedStore("net")
    places = running.locate(hashes(1, 2, 3, 4))
    keep(*kept)
    running.add({}, hashes(5), outputs(5))
    assert running.read("logits", places)[:, 0, 0].tolist() == [-1, -2, -3, -4]
    assert running.read_views("feature", places, 0 * places)[:, 0].tolist() == [1, 2, 3, 4]
    assert read(idle, 1, 2, 3, 4) == list(kept)


def test_a_name_never_gets_other_bytes(tmp_path):
    rows = outputs(1, 2)
    variants = [
        ({}, rows),
        ({}, dict(reversed(rows.items()))),
        ({"a": 1}, rows),
        ({}, outputs(2, 1)),
    ]
    paths = [
        write_shard(tmp_path / str(n), i, hashes(1, 2), o) for n, (i, o) in enumerate(variants)
    ]
    assert len({p.name for p in paths}) == len({(p.name, p.read_bytes()) for p in paths}) == 3


def test_single_images_do_not_leave_a_shard_each(monkeypatch):
    monkeypatch.setattr(shared, "SMALL_SHARDS", 4)
    stores = [add(n) for n in range(12)]
    assert len(list(stores[0].folder.iterdir())) <= 4
    for n, store in enumerate(stores):
        assert read(store, *range(n + 1)) == list(range(n + 1))


def test_more_shards_than_the_limit_on_open_files():
    for n in range(80):
        write_shard(shared.store_folder() / "net", {}, hashes(n), outputs(n))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    try:
        assert read(SharedStore("net"), *range(80)) == list(range(80))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("kept", [(1, 3, 5), (1, 2, 3)])
def test_pruning_needs_no_free_space(monkeypatch, kept):
    for numbers in ((1, 2), (3, 4), (5, 6)):
        folder = add(*numbers).folder

    def write_if_there_is_room(*arguments):
        if len(list(folder.iterdir())) >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_shard(*arguments)

    monkeypatch.setattr(shared, "write_shard", write_if_there_is_room)
    keep(*kept)
    assert read(SharedStore("net"), *range(7)) == list(kept)


def test_unpacked_copies_are_private(tmp_path):
    unpack(write(tmp_path / "photos.tar", tar_bytes({"a.jpg": b"x"})))
    folder = locations.cache() / "unpacked"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o755)
    keep()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
