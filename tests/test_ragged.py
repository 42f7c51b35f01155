import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldata import Ragged

ROW = st.lists(st.integers(0, 99), max_size=5)


def lists(ragged):
    return [row.tolist() for row in ragged]


@given(st.lists(ROW, min_size=1, max_size=6), st.data())
def test_views_match_list_operations(rows, data):
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=8))
    skip, head = data.draw(st.integers(0, 6)), data.draw(st.integers(0, 6))
    view = Ragged.from_lists(rows, np.uint16).take(np.array(chosen, int)).skip(skip).head(head)
    expected = [rows[index][skip:][:head] for index in chosen]
    assert lists(view) == expected
    assert view.flat().tolist() == [item for row in expected for item in row]


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int64, np.float16, object])
@pytest.mark.parametrize("stride", [1, 2])
def test_long_rows_flatten_to_a_copy_of_their_type(dtype, stride):
    values = (np.arange(1000) % 7).astype(dtype)[::stride]
    flat = Ragged(values, np.array([300, 5, 0]), np.array([200, 0, 100])).flat()
    assert flat.tolist() == values[300:500].tolist() + values[:100].tolist()
    assert flat.dtype == dtype
    assert flat.flags.writeable
    assert not np.shares_memory(flat, values)


@given(st.lists(st.tuples(ROW, ROW, ROW, st.booleans()), max_size=6))
def test_join_puts_rows_end_to_end(rows):
    first, second, third = (Ragged.from_lists([row[part] for row in rows], np.uint16) for part in range(3))
    joined = Ragged.join([first, second.only(np.array([row[3] for row in rows], bool)), third])
    assert lists(joined) == [a + b * keep + c for a, b, c, keep in rows]
