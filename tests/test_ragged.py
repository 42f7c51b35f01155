import numpy as np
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


@given(st.lists(st.tuples(ROW, ROW, ROW, st.booleans()), max_size=6))
def test_join_puts_rows_end_to_end(rows):
    first, second, third = (Ragged.from_lists([row[part] for row in rows], np.uint16) for part in range(3))
    joined = Ragged.join([first, second.only(np.array([row[3] for row in rows], bool)), third])
    assert lists(joined) == [a + b * keep + c for a, b, c, keep in rows]
