"""SUN397 with no --root, against a local server that stands in for the hub and the lists' host."""

import shutil
from dataclasses import replace

import pytest
from data_fixtures import (
    REVISION,
    named,
    parquet_bytes,
    picture,
    serving,
    sha256,
    tar_bytes,
    write,
)

from pipeline.datasets import sources
from pipeline.datasets.benchmarks.catalogue import benchmark
from pipeline.datasets.sources import load_split, planned_downloads
from pipeline.downloads.files import Remote
from pipeline.runtime import locations
from pipeline.runtime.errors import UserError

REPOSITORY = "1aurent/SUN397"
CLASSES = ["/a/abbey", "/c/church/indoor", "/c/church/outdoor"]
RUN = ("--dataset", "sun397", "--recipe", "tiny-stages.toml", "--set", "solver.max_iter=1")


def shard_name(label):
    return f"data/train-{label:05}-of-00003.parquet"


def shard(label, numbers=range(12), name="sun_{}.jpg"):
    """All classes use the same file names. No list has the last one."""
    images = [
        {"bytes": picture(f"{CLASSES[label]}/sun_{n}.jpg"), "path": name.format(n)} for n in numbers
    ]
    return parquet_bytes(None, [label] * len(images), CLASSES, images=images)


def publish(server, **changed):
    shards = {shard_name(label): changed.get(f"shard{label}", shard(label)) for label in range(3)}
    server.add_hub_dataset(REPOSITORY, shards)
    server.requests.clear()


def shards_fetched(server):
    return sorted({path.partition(f"/resolve/{REVISION}/")[2] for path in server.requests} - {""})


@pytest.fixture
def server(monkeypatch):
    """Partition n trains on image n - 1 of each class, and tests on image n."""
    with serving(monkeypatch) as running:
        lists = {}
        for number in range(1, 11):
            for name, n in (("Training", number - 1), ("Testing", number)):
                file = f"{name}_{number:02}.txt"
                data = "".join(f"{folder}/sun_{n}.jpg\n" for folder in CLASSES).encode()
                lists[file] = Remote(file, [running.add(f"/{file}", data)], sha256(data))
        tar = tar_bytes({f"SUN397{c}/sun_{n}.jpg": picture(c * n) for c in CLASSES for n in (0, 1)})
        archive = Remote("SUN397.tar", [running.add("/SUN397.tar", tar)], sha256(tar))
        spec = replace(benchmark("sun397"), lists=lists, archives=[archive])
        monkeypatch.setattr(sources, "benchmark", lambda _: spec)
        publish(running)
        yield running


def test_one_download_gives_all_ten_partitions(server, capsys):
    load_split("sun397")
    assert "All 33 images of the official lists" in capsys.readouterr().err
    assert "/SUN397.tar" not in server.requests
    server.requests.clear()
    for number in range(1, 11):
        split = load_split("sun397", number=number)
        assert (split.official, split.protocol) == (True, f"official partition {number}")
        assert named(split, "test") == [(f"{c[1:]}/sun_{number}.jpg", c[3:]) for c in CLASSES]
        for path, file in zip(split.train.paths, split.files(split.train), strict=True):
            assert file.read_bytes() == picture(f"/{path}")
    assert server.requests == []
    assert not list(locations.cache().rglob("*.parquet"))


def test_a_failure_changes_no_source_and_keeps_the_finished_shards(server):
    server.faults[f"/datasets/{REPOSITORY}/resolve/{REVISION}/{shard_name(2)}"] = [403]
    with pytest.raises(UserError, match=r"HTTP 403.*ROOT=DIR"):
        load_split("sun397")
    assert not any("tanganke" in path for path in server.requests)
    assert planned_downloads("sun397", None)[0].probe().transfer == len(shard(2))
    server.requests.clear()
    assert load_split("sun397").official
    assert shards_fetched(server) == [shard_name(2)]


def test_deleted_images_come_again_from_their_own_shard(server):
    split = load_split("sun397")
    shutil.rmtree(split.root / "c/church/indoor")
    server.requests.clear()
    assert load_split("sun397").fingerprint() == split.fingerprint()
    assert shards_fetched(server) == [shard_name(1)]


def test_a_copy_that_lacks_an_image_serves_only_the_partitions_without_it(server, capsys):
    publish(server, shard1=shard(1, range(10)))
    assert load_split("sun397").official
    assert "lacks 1 of the 33 images" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"lacks 1 of .*c/church/indoor/sun_10\.jpg"):
        load_split("sun397", number=10)


@pytest.mark.parametrize("name", ["", "image_{}.jpg", "../../{}.jpg"])
def test_a_copy_without_the_official_names_is_refused_at_its_first_shard(server, name):
    publish(server, shard0=shard(0, name=name))
    with pytest.raises(UserError, match=r"cannot be rebuilt.*ROOT=DIR"):
        load_split("sun397")
    assert shards_fetched(server) == [shard_name(0)]
    assert not list(locations.cache().rglob("*.jpg"))


def test_a_changed_list_is_refused_before_any_image_is_fetched(server):
    server.add("/Testing_10.txt", b"/a/abbey/sun_0.jpg\n")
    with pytest.raises(UserError, match=r"Testing_10\.txt \(wrong checksum\)"):
        load_split("sun397")
    assert shards_fetched(server) == []


def test_the_official_archive_is_used_if_the_cache_has_it(server):
    sources.benchmark("sun397").archives[0].fetch()
    assert load_split("sun397").official
    assert not any(REPOSITORY in path for path in server.requests)


def test_a_table_checks_its_last_split_before_it_trains_the_first(server, project):
    publish(server, shard1=shard(1, range(10)))
    assert "sun_10.jpg" in project.fails("reproduce", "gms2f", *RUN, "--splits", "1,10")
    assert not list(project.folder.rglob("run.json"))


def test_a_run_from_the_former_mirror_stays_on_it_and_is_no_partition(server, project, monkeypatch):
    names = ["abbey", "church indoor"]
    files = {f"{part}.parquet": parquet_bytes(part, [0, 1], names) for part in ("train", "test")}
    server.add_hub_dataset("tanganke/sun397", files)
    with monkeypatch.context() as release:  # release 0.1 fell back on it
        release.setattr(sources, "load_split", lambda *_: load_split("hf:tanganke/sun397"))
        release.setattr("pipeline.experiments.preflight.planned_downloads", lambda *_: [])
        project.ok("finetune", *RUN)
    project.ok("extract-features")
    write(project.run.split_path, b"damaged")
    assert "stays on it" in project.ok("run", *RUN).stderr
    assert project.run.record.fingerprint == load_split("hf:tanganke/sun397").fingerprint()
    assert not project.evaluate()["official"]
    assert "--force" in project.fails("reproduce", "gms2f", *RUN, "--splits", "1")
    assert not any(REPOSITORY in path for path in server.requests)
    project.ok("reproduce", "gms2f", *RUN, "--splits", "1", "--force")
    assert project.evaluate()["official"]
