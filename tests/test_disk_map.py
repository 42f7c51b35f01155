from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.common import DiskMap, disk_map

KEYS = st.sampled_from(["7", "007", 7, b"7", "", "a\0b", "a\0c", "é"])


@given(entries=st.lists(st.tuples(KEYS, st.text() | st.integers(-(2**63), 2**63 - 1))), asked=st.lists(KEYS))
def test_it_is_a_dict_of_lists(entries, asked):
    expected = defaultdict(list)
    for key, value in entries:
        expected[key].append(value)
    with DiskMap() as held:
        held.add(entries)
        assert held.look_up(asked).keys() == expected.keys() & set(asked)
        for key in asked:
            assert (key in held) == bool(expected[key])
            assert held.all(key) == expected[key]
            assert held.first(key) == next(iter(expected[key]), None)


def test_it_holds_more_than_its_memory(monkeypatch):
    monkeypatch.setattr(disk_map, "_CACHE_KIB", 16)
    entries = {f"key {number}": number for number in range(20_000)}
    with DiskMap() as held:
        held.add(entries.items())
        assert held.look_up(["absent", *entries]) == entries


def test_a_full_disk_is_named():
    with DiskMap() as held:
        held._database.execute("PRAGMA max_page_count = 5")
        with pytest.raises(ldata.UserError, match=r"disk is full.*TMPDIR"):
            held.add((number, "text" * 100) for number in range(1000))
