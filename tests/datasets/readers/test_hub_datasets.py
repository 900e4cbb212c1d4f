import pytest
from data_fixtures import REVISION, named, parquet_bytes, picture, serving

from pipeline.datasets.readers.hub import read_card
from pipeline.datasets.sources import load_split, planned_downloads
from pipeline.runtime.errors import UserError

NAMES = ["zoo", "church/indoor"]
SHARDS = {
    "README.md": b"# Scenes",
    "data/test-00000-of-00001.parquet": parquet_bytes("test", [1, 0], NAMES),
    "data/train-00000-of-00002.parquet": parquet_bytes("first", [0, 0, 0], NAMES),
    "data/train-00001-of-00002.parquet": parquet_bytes("second", [1, 1], NAMES),
}


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as running:
        yield running


def load(server, files, card=None):
    server.add_hub_dataset("owner/scenes", files, card)
    return load_split("hf:owner/scenes")


def test_every_page_is_read_and_the_copy_then_works_offline(server):
    assert planned_downloads("hf:owner/scenes", None)
    split = load(server, SHARDS)
    assert [name for _, name in named(split, "train")] == ["zoo"] * 3 + ["church/indoor"] * 2
    assert split.files(split.test)[1].read_bytes() == picture(("test", 1))
    assert not list(split.root.rglob("*.parquet"))
    server.requests.clear()
    assert load_split("hf:owner/scenes").fingerprint() == split.fingerprint()
    assert server.requests == planned_downloads("hf:owner/scenes", None) == []


def test_an_interrupted_download_keeps_its_finished_shards(server):
    last = "data/train-00001-of-00002.parquet"
    with pytest.raises(UserError, match="not a sound Parquet file"):
        load(server, SHARDS | {last: b"PAR1 cut"})
    server.requests.clear()
    assert len(load(server, SHARDS).train) == 5
    files = {path.partition(f"/resolve/{REVISION}/")[2] for path in server.requests}
    assert files == {"", last}


def test_a_shard_is_asked_for_again_and_must_have_the_hubs_checksum(server):
    page = f"/datasets/owner/scenes/resolve/{REVISION}/data/test-00000-of-00001.parquet"
    server.faults[page] = [503, slice(None, None, -1)]
    assert len(load(server, SHARDS).test) == 2
    assert server.waits == [1, 2]


def test_a_set_that_is_not_divided_is_drawn(server):
    split = load(server, {"scenes.parquet": parquet_bytes("all", ["a", "b"] * 5)})
    assert (split.classes, len(split.train), len(split.test)) == (("a", "b"), 8, 2)


def test_hidden_test_labels_give_way_to_validation(server):
    labels = {"train": [0, 1], "validation": [1], "test": [-1, -1]}
    files = {f"{part}.parquet": parquet_bytes(part, rows, NAMES) for part, rows in labels.items()}
    split = load(server, files)
    assert [name for _, name in named(split, "test")] == ["church/indoor"]
    assert list(split.unreadable.values()) == ["no label"] * 2


def test_the_card_gives_files_and_names(server):
    card = {
        "configs": [
            {"config_name": "big", "data_files": [{"split": "train", "path": "big/*"}]},
            {"config_name": "default", "data_files": [{"split": "train", "path": ["small/*"]}]},
        ],
        "dataset_info": {
            "features": [
                {"name": "scene", "dtype": {"class_label": {"names": {"0": "a", "1": "b"}}}}
            ]
        },
    }
    files = {
        "big/train.parquet": b"unused",
        "small/x.parquet": parquet_bytes(0, [0, 1], None, "scene"),
    }
    assert load(server, files, card).classes == ("a", "b")


@pytest.mark.parametrize(
    ("subset", "expected"),
    [
        ({"data_files": "a/*.parquet"}, ["a/0.parquet"]),
        ({"data_files": "a/**/*.parquet"}, ["a/0.parquet", "a/more/1.parquet"]),
        ({"data_dir": "./b/"}, ["b/2.parquet"]),
        ({"data_dir": "a", "data_files": "more/*"}, ["a/more/1.parquet"]),
    ],
)
def test_the_cards_patterns_and_folder_choose_the_files(subset, expected):
    paths = ["a/0.parquet", "a/more/1.parquet", "b/2.parquet"]
    assert read_card("a/b", paths, {"configs": [subset]})[0] == [("train", p) for p in expected]


def test_class_names_are_those_of_the_chosen_subset():
    def info(subset, name):
        label = {"name": "label", "dtype": {"class_label": {"names": [name]}}}
        return {"config_name": subset, "features": [label]}

    card = {
        "configs": [{"config_name": "coarse"}, {"config_name": "fine", "default": True}],
        "dataset_info": [info("coarse", "indoor"), info("fine", "kitchen")],
    }
    assert read_card("a/b", ["0.parquet"], card)[1] == {"label": {0: "kitchen"}}


def test_the_hub_gets_no_telemetry(server):
    load(server, SHARDS)
    assert all("owner/scenes" in path for path in server.requests)
    assert "torch" not in server.user_agent


def test_parts_are_found_by_whole_words():
    paths = ["latest/train/0.parquet", "data/dev_1.parquet", "contest.parquet"]
    assert read_card("a/b", paths, {})[0] == [("train", paths[0]), ("val", paths[1])]


@pytest.mark.parametrize(
    ("files", "card", "message"),
    [
        ({"images.zip": b"PK"}, None, "no Parquet files"),
        ({"train.parquet": parquet_bytes(0, ["x"], None, "caption")}, None, "has: image, caption"),
        (SHARDS, {"configs": [{"config_name": "a"}, {"config_name": "b"}]}, "subsets.*a, b"),
    ],
)
def test_an_unusable_set_gets_its_cause(server, files, card, message):
    with pytest.raises(UserError, match=message):
        load(server, files, card)


def test_mistaken_names(server):
    with pytest.raises(UserError, match="does not exist"):
        load_split("hf:owner/absent")
    with pytest.raises(UserError, match="hf:OWNER/NAME"):
        load_split("hf:scenes")
