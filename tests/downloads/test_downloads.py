import io
import os
import random
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data_fixtures import disconnect, serving, sha256, tar_bytes, write
from safetensors.numpy import save

from pipeline.config.schema import NetSpec
from pipeline.downloads import archives, base
from pipeline.downloads.archives import is_archive, unpack
from pipeline.downloads.base import DownloadError
from pipeline.downloads.files import Remote
from pipeline.nets import weights
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError

DATA = bytes(range(256)) * 40
FILES = {"top/a.bin": DATA, "top/b.bin": DATA[::-1]}


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as running:
        yield running


def cached_files(kind):
    files = (locations.cache() / kind).rglob("*")
    return sorted(file.name for file in files if file.is_file() and file.suffix != ".lock")


def zip_bytes(files, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as zipped:
        for name, data in files.items():
            zipped.writestr(name, data)
    return buffer.getvalue()


def test_mirrors_are_tried_in_turn_and_only_once(server, capsys):
    urls = [server.url + "/gone", server.add("/wrong", b"other"), server.add("/good", DATA)]
    for _ in range(2):
        assert Remote("a.bin", urls, sha256(DATA)).fetch().read_bytes() == DATA
    assert server.requests == ["/gone", "/wrong", "/good"]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("body", "headers", "checksum", "cause"),
    [
        (DATA[:100], {"Content-Length": len(DATA)}, None, "cut short"),
        (b"\n<!DOCTYPE html><title>Moved</title>", {}, None, "a web page"),
        (b"", {}, None, "empty"),
        (DATA[:100], {}, sha256(DATA), "wrong checksum"),
    ],
    ids=["cut", "html", "empty", "checksum"],
)
def test_a_bad_download_is_refused_and_not_kept(server, body, headers, checksum, cause):
    with pytest.raises(DownloadError, match=cause) as caught:
        Remote("a.bin", [server.add("/a", body, headers)], checksum).fetch()
    assert "\n" not in str(caught.value)
    assert cached_files("downloads") == []


LARGE = random.Random(0).randbytes(5 << 16)


@pytest.mark.parametrize(
    ("first_bytes", "headers", "sent_again"),
    [
        (LARGE[: 2 << 16], {"Accept-Ranges": "bytes"}, 3 << 16),
        (LARGE, {"Accept-Ranges": "bytes"}, 0),
        (LARGE[: 2 << 16], {}, 5 << 16),
        (LARGE[1 << 16 : 3 << 16], {"Accept-Ranges": "bytes"}, 8 << 16),
    ],
    ids=["half", "whole", "host without ranges", "wrong beginning"],
)
def test_a_download_goes_on_where_it_stopped(server, first_bytes, headers, sent_again):
    urls = [server.add("/a", first_bytes, {"Content-Length": 2 * len(LARGE)})]
    with pytest.raises(DownloadError, match="cut short"):
        Remote("a.bin", urls, sha256(LARGE)).fetch()
    server.add("/a", b"<html>Log in")
    with pytest.raises(DownloadError, match="a web page"):
        Remote("a.bin", urls, sha256(LARGE)).fetch()
    server.add("/a", LARGE, headers)
    server.bytes_sent = 0
    assert Remote("a.bin", urls, sha256(LARGE)).fetch().read_bytes() == LARGE
    assert (server.bytes_sent, cached_files("downloads")) == (sent_again, ["a.bin"])


def test_a_busy_host_is_asked_again_after_ever_longer_waits(server):
    urls = [server.url + "/gone", server.add("/a", DATA)]
    server.faults["/a"] = [503, 429, 502]
    assert Remote("a.bin", urls).fetch().read_bytes() == DATA
    assert (server.waits, server.requests.count("/gone")) == ([1, 2, 4], 1)
    server.faults["/a"], server.waits[:] = [503] * 7, []
    with pytest.raises(DownloadError, match=r"HTTP 404.*HTTP 503"):
        Remote("b.bin", urls).fetch()
    assert server.waits == [1, 2, 4, 8, 16, 32]


def test_a_download_that_advances_outlasts_any_number_of_cuts(server):
    data = LARGE * 2
    urls = [server.add("/a", data, {"Accept-Ranges": "bytes"})]
    server.faults["/a"] = [slice(1 << 16)] * 9
    assert Remote("a.bin", urls, sha256(data)).fetch().read_bytes() == data
    assert (server.waits, server.bytes_sent) == ([1] * 9, len(data))


def test_a_connection_that_drops_is_waited_for_and_one_that_was_never_there_is_not(
    server, monkeypatch
):
    urls = [server.add("/a", LARGE, {"Accept-Ranges": "bytes"})]
    server.faults["/a"] = [slice(1 << 16)]
    with monkeypatch.context() as outage:
        moves = [lambda: disconnect(outage), lambda: None, outage.undo]
        with monkeypatch.context() as patch:
            patch.setattr(base, "sleep", lambda _: moves.pop(0)())
            assert Remote("a.bin", urls, sha256(LARGE)).fetch().read_bytes() == LARGE
    disconnect(monkeypatch)
    with pytest.raises(DownloadError, match="no answer"):
        Remote("b.bin", urls).fetch()
    assert moves == server.waits == []


def test_a_probe_counts_what_is_left_and_the_room_to_unpack_it(server):
    remote = Remote("a.tar", [server.add("/a", LARGE)], sha256(LARGE))
    assert remote.probe() == (5 << 16, 10 << 16)
    server.faults["/a"] = [slice(2 << 16), 404]
    with pytest.raises(DownloadError):
        remote.fetch()
    assert remote.probe() == (3 << 16, 8 << 16)
    with pytest.raises(DownloadError, match="a web page"):
        Remote("b.bin", [server.add("/b", b"<html>Log in")]).probe()


def test_what_a_killed_download_left_is_cleared(server):
    urls = [server.add("/a", DATA)]
    folder = Remote("a.bin", urls).path.parent
    write(folder.with_name(f".{folder.name}.partial") / "tmp123", b"half")
    Remote("a.bin", urls).fetch()
    assert cached_files("downloads") == ["a.bin"]


def test_a_deleted_download_is_fetched_again(server):
    urls = [server.add("/a", DATA)]
    Remote("a.bin", urls).fetch().unlink()
    assert Remote("a.bin", urls).fetch().read_bytes() == DATA


def test_simultaneous_requests_download_once(server):
    urls = [server.add("/a", DATA)]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: Remote("a.bin", urls).fetch().read_bytes(), range(4))) == {
            DATA
        }
    assert server.requests == ["/a"]


def test_an_unusable_cache_is_not_blamed_on_the_host(server):
    write(locations.cache(), b"a file in the folder's place")
    with pytest.raises(UserError, match="PIPELINE_CACHE") as caught:
        Remote("a.bin", [server.add("/a", DATA)]).fetch()
    assert not isinstance(caught.value, DownloadError)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tar", tar_bytes(FILES)),
        ("a.TGZ", tar_bytes(FILES, "w:gz")),
        ("a.tar.xz", tar_bytes(FILES, "w:xz")),
        ("a.zip", zip_bytes(FILES)),
        ("a.zip", zip_bytes({"top\\": b"", **{n.replace("/", "\\"): d for n, d in FILES.items()}})),
    ],
    ids=["tar", "gzip", "xz", "zip", "backslashes"],
)
def test_copies_of_an_archive_are_unpacked_once(tmp_path, name, data):
    archive = write(tmp_path / name, data)
    assert is_archive(archive)
    folder = unpack(archive)
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES
    write(folder / "mark", b"")
    assert (unpack(write(tmp_path / "copy" / name, data)) / "mark").exists()


def test_a_zips_names_are_utf8_even_without_its_flag(tmp_path):
    plain = zip_bytes({"caf__/1": DATA})
    folder = unpack(write(tmp_path / "a.zip", plain.replace(b"caf__", "café".encode())))
    assert [path.name for path in folder.iterdir()] == ["café"]
    with pytest.raises(UserError, match="not UTF-8"):
        unpack(write(tmp_path / "b.zip", plain.replace(b"caf__", "cafés".encode("cp850"))))


def test_weights_without_a_checksum_are_kept_only_if_they_can_be_read(server, monkeypatch):
    url = server.add("/a.safetensors", b'{"error": "busy"}')
    monkeypatch.setitem(weights.CATALOGUE, "some", [weights.Source(url)])
    spec = NetSpec(arch="test_resnet", weights="some")
    with pytest.raises(DownloadError, match=r"not kept: a\.safetensors is cut short"):
        weights.find_weights(spec)
    server.add("/a.safetensors", whole := save({"w": np.ones(3)}))
    assert weights.find_weights(spec).read_bytes() == whole


def test_a_checkpoint_is_not_an_archive(tmp_path):
    assert not is_archive(write(tmp_path / "weights.pth", zip_bytes(FILES)))


@pytest.mark.parametrize(("name", "pack"), [("a.tar", tar_bytes), ("a.zip", zip_bytes)])
@pytest.mark.parametrize("member", ["../escaped", "{tmp}/escaped", "top/../../escaped"])
def test_members_outside_the_folder_are_refused(tmp_path, name, pack, member):
    archive = write(tmp_path / name, pack({**FILES, member.format(tmp=tmp_path): b"x"}))
    with pytest.raises(UserError, match="outside"):
        unpack(archive)
    assert not list(tmp_path.rglob("escaped"))
    assert cached_files("unpacked") == []


@pytest.mark.parametrize(
    "files",
    [{"a": bytes(2 * 10**6)}, dict.fromkeys(map(str, range(3000)), b"")],
    ids=["one large file", "many empty files"],
)
def test_an_archive_that_would_unpack_to_far_more_than_its_size_is_refused(
    tmp_path, monkeypatch, files
):
    monkeypatch.setattr(archives, "SMALL_ENOUGH", 10**6)
    packed = {"a.tar.xz": tar_bytes(files, "w:xz")}
    if len(files) == 1:
        packed["a.zip"] = zip_bytes(files, zipfile.ZIP_DEFLATED)
    for name, data in packed.items():
        with pytest.raises(UserError, match="would unpack to more than 1 MB"):
            unpack(write(tmp_path / name, data))
    assert cached_files("unpacked") == []
    assert unpack(write(tmp_path / "plain.tar", tar_bytes({"a": bytes(2 * 10**6)})))


def test_links_out_of_the_folder_are_refused(tmp_path):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(link)
    with pytest.raises(UserError, match="outside"):
        unpack(tmp_path / "a.tar")


def test_hard_links_inside_the_folder_work(tmp_path):
    os.link(write(tmp_path / "top/a", DATA), tmp_path / "top/b")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(tmp_path / "top", "top")
    assert (unpack(tmp_path / "a.tar") / "top/b").read_bytes() == DATA


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tar", tar_bytes(FILES)[:5000]),
        ("a.tar", tar_bytes(FILES)[: 512 + len(DATA)]),
        ("a.tgz", tar_bytes(FILES, "w:gz")[:-4]),
        ("a.zip", zip_bytes(FILES)[:-30]),
        ("a.tar", b"<html>Not found</html>"),
        ("a.tar", tar_bytes(FILES).replace(b"top/b", b"top/c")),
        ("a.tar", tar_bytes(FILES)[:5000] + bytes(100_000)),
    ],
    ids=["in a member", "between members", "gzip", "zip", "html", "header", "zeros"],
)
def test_a_cut_archive_is_refused(tmp_path, name, data):
    with pytest.raises(UserError, match="cut short"):
        unpack(write(tmp_path / name, data))
    assert cached_files("unpacked") == []
