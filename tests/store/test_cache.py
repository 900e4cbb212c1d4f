import sqlite3
from contextlib import closing

from pipeline.store.cache import Table, read_only_cache

VALUES = {"sea": b"\1\2\3\4", "forest": b"\5\6\7\x08", "empty": b""}


def test_no_flipped_bit_gives_another_value():
    (table := Table("texts")).put(VALUES)
    whole = table.file.read_bytes()
    for at in (at for at in range(len(whole)) if any(whole[at : at + 2])):
        table.file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        assert table.get(VALUES).items() <= VALUES.items()


def test_a_value_under_another_key_is_named_and_made_again(capsys):
    (table := Table("texts")).put(VALUES)
    with closing(sqlite3.connect(table.file)) as database, database:
        database.execute("UPDATE checked SET key = ? WHERE key = ?", [b"sky", b"sea"])
    assert table.get(["sky"]) == {} and "texts.sqlite is damaged" in capsys.readouterr().err
    table.put(VALUES)
    assert table.get(VALUES) == VALUES


def test_what_may_not_be_written_stays_in_memory():
    with read_only_cache():
        Table("texts").put(VALUES)
        assert Table("texts").get(VALUES) == VALUES
    assert not Table("texts").file.exists()
