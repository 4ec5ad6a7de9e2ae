import contextlib
import sqlite3

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bcn_keras.common.cache_table import TABLE_FILE, CacheTable, holds_table

VALUES = {b"%d" % number: bytes([number]) * 100 * number for number in range(60)}


@example([(1.0, 1)])  # Two rows then share a page.
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 255)), min_size=1, max_size=30))
def test_damage_anywhere_gives_no_wrong_value_and_is_mended(tmp_path_factory, flips):
    table = CacheTable(tmp_path_factory.mktemp("entry"))
    table.put(VALUES)
    contents = bytearray(table.file.read_bytes())
    for place, bits in flips:
        contents[int(place * (len(contents) - 1))] ^= bits
    table.file.write_bytes(contents)
    assert table.get(list(VALUES)).items() <= VALUES.items()
    table.put(VALUES)
    table.get(list(VALUES))  # Only a read may come upon the damage.
    table.put(VALUES)
    assert table.get(list(VALUES)) == VALUES


@pytest.mark.parametrize("damaged", [b"CREATE TABLE", b"checksum INTEGER", b"\1\1\0@  "])
def test_a_damaged_schema_or_header_is_mended(tmp_path, damaged):
    table = CacheTable(tmp_path)
    table.put(VALUES)
    contents = table.file.read_bytes()
    assert damaged in contents
    table.file.write_bytes(contents.replace(damaged, b"\xff" + damaged[1:], 1))
    holds_table(tmp_path)
    assert table.get(list(VALUES)).items() <= VALUES.items()
    table.put(VALUES)
    assert table.get(list(VALUES)) == VALUES


def test_a_users_database_of_the_same_name_is_told_apart(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / TABLE_FILE)) as database:
        database.execute("CREATE TABLE mine (a)")
    CacheTable(tmp_path / "an entry?").put(VALUES)
    assert (holds_table(tmp_path), holds_table(tmp_path / "an entry?")) == (False, True)
