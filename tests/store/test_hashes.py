import hashlib
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from data_fixtures import write

from pipeline.runtime import locations
from pipeline.runtime.errors import UserError
from pipeline.store import hashes
from pipeline.store.hashes import content_hash, content_hashes


def expected(data):
    return hashlib.sha256(data).hexdigest()[:32]


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(hashes, "SETTLING_NS", 0)


def test_hashes_keep_their_order_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(hashes, "BATCH", 3)
    monkeypatch.setattr(hashes, "LARGE_FILE", 4)
    files = [write(tmp_path / str(n), b"x" * n) for n in range(8)]
    assert content_hashes(files + files[:2]) == [expected(b"x" * n) for n in [*range(8), 0, 1]]


def test_an_unchanged_file_is_read_once(tmp_path, monkeypatch, settled):
    file = write(tmp_path / "a", b"one")
    content_hash(file)
    monkeypatch.setattr(hashes, "_digest", lambda *_: pytest.fail("read again"))
    assert content_hash(file) == expected(b"one")


def test_a_replacement_with_the_same_size_and_time_is_noticed(tmp_path, settled):
    file = write(tmp_path / "a", b"one")
    before = file.stat()
    content_hash(file)
    time.sleep(0.03)
    write(file, b"two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content_hash(file) == expected(b"two")


def test_changes_within_one_tick_of_the_clock_are_noticed(tmp_path):
    for data in (b"%03d" % n for n in range(30)):
        assert content_hash(write(tmp_path / "a", data)) == expected(data)


def test_a_name_that_is_not_utf8(tmp_path, settled):
    try:
        file = write(tmp_path / os.fsdecode(b"caf\xe9"), b"one")
    except OSError:
        pytest.skip("the file system takes UTF-8 names only")
    assert content_hashes([file]) == content_hashes([file]) == [expected(b"one")]


def test_processes_share_the_cache(tmp_path):
    files = [write(tmp_path / str(n), b"%d" % n) for n in range(200)]
    no_settling = {
        "initializer": exec,
        "initargs": [f"import {hashes.__name__} as h; h.SETTLING_NS = 0"],
    }
    with ProcessPoolExecutor(3, get_context("spawn"), **no_settling) as pool:
        results = list(pool.map(content_hashes, [files] * 3))
    assert results == [[expected(b"%d" % n) for n in range(200)]] * 3


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, os.mkfifo])
def test_what_is_not_a_file_is_named(tmp_path, make):
    make(tmp_path / "odd")
    with pytest.raises(UserError, match="odd"):
        content_hash(tmp_path / "odd")


def test_a_damaged_cache_is_named_and_made_again(tmp_path, capsys, settled):
    table = write(locations.cache() / "hashes.sqlite", b"not a database" * 100)
    for _ in range(2):
        assert content_hash(write(tmp_path / "a", b"one")) == "7692c3ad3540bb803c020b3aee66cd88"
    assert capsys.readouterr().err.count("hashes.sqlite is damaged") == 1
    assert table.read_bytes().startswith(b"SQLite") and table.stat().st_mode & 0o077 == 0
