"""Divides a large input that can only be read from its start, such as a table, a JSON array or a join.

One process reads it and hands its rows on in parts. Reading is a small share of the work, so the parts are still
prepared side by side, and a run that goes on after a kill passes over those that are finished.
"""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from ldata.common.files import digest_of
from ldata.sources import inputs
from ldata.sources.columns import ColumnMap
from ldata.sources.derived import DerivedInput
from ldata.sources.inputs import Advance, Input, NumberedRows, Part

USUAL_EXPANSION = 3  # how many times larger a compressed input is taken to be once it is read

_PICKLES_IN_A_PART = 16  # only one of them is held as Python objects at a time


@dataclass(frozen=True)
class RelayedPart(Part):
    """Rows that have been read and mapped already. Its `content` is a series of pickles, which is never stored.

    Attributes:
        columns_seen: The `seen` of the column map, up to the end of this part.
    """

    columns_seen: frozenset[str] = frozenset()


def expected_size(item: Input) -> int:
    """Returns about how many bytes an input has once it is read, those of the tables that it is joined to included."""
    size = item.size * USUAL_EXPANSION if item.is_compressed else item.size
    if isinstance(item, DerivedInput):
        return max(size, expected_size(item.inner)) + sum(map(expected_size, item.others))
    return size


def parts_of(item: Input, digest: str, columns: ColumnMap) -> Iterator[Part]:
    """Yields the input's own parts or, if that is one large part, relayed ones."""
    own_parts = item.parts(digest)
    first_parts = list(islice(own_parts, 2))
    is_small = expected_size(item) <= inputs.PART_BYTES
    divides_itself = len(first_parts) > 1 or first_parts[0].stop > 1  # a Parquet file with one row group does not
    # Rows in memory have no files, and may hold anything, whether it pickles or not.
    if divides_itself or is_small or not item.files:
        return chain(first_parts, own_parts)
    return _relayed(item, first_parts[0], columns)


def rows_of(item: Input, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
    """Yields the numbered rows of a part that `parts_of` gave, with the column map applied."""
    if not isinstance(part, RelayedPart):
        yield from item.mapped_rows(part, advance, columns)
        return
    columns.seen.update(part.columns_seen)
    content = part.content or b""
    file = io.BytesIO(content)
    while file.tell() < len(content):
        size, rows = pickle.load(file)
        advance(size)
        yield from rows


def _relayed(item: Input, whole: Part, columns: ColumnMap) -> Iterator[RelayedPart]:
    sizes: list[int] = []  # the bytes of input that were read for the next pickle
    rows = item.mapped_rows(whole, sizes.append, columns)
    start = stop = size = 0  # the first two count rows
    content = bytearray()
    rows_at_once = 1
    while True:
        next_rows = list(islice(rows, rows_at_once))
        if len(content) >= inputs.PART_BYTES or not next_rows:
            digest = digest_of([whole.digest, "rows", start, stop])
            yield RelayedPart(digest, size, start, stop, content=bytes(content), columns_seen=frozenset(columns.seen))
            start = stop
            size = 0
            content.clear()
        if not next_rows:
            return
        pickled = pickle.dumps((sum(sizes), next_rows))
        content += pickled
        fitting_rows = len(next_rows) * inputs.PART_BYTES // _PICKLES_IN_A_PART // len(pickled)
        rows_at_once = max(min(fitting_rows, 2 * rows_at_once), 1)
        stop += len(next_rows)
        size += sum(sizes)
        sizes.clear()
