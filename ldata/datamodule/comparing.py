"""Finds where two batches differ, without knowing their recipe."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ldata.common.ragged import Array
from ldata.sampling.rows import Rows


class _Placement(NamedTuple):
    """Where a rank's units, which are rows or packs, stand among those of the global batch."""

    global_count: int
    places: Array
    are_real: Array


def difference(one: Any, other: Any, place: str = "") -> str | None:
    """Returns the dotted key of the first value that differs, in quotes, or None if the two are equal.

    It looks into mappings, dataclasses, lists and tuples. `place` is the key of the two values themselves.
    """
    one = _dataclass_as_dict(one)
    other = _dataclass_as_dict(other)
    if isinstance(one, Mapping) and isinstance(other, Mapping) and one.keys() == other.keys():
        children = [(one[key], other[key], _dotted(place, key)) for key in one]
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        children = [(first, second, place) for first, second in zip(one, other, strict=True)]
    elif _are_equal(one, other):
        return None
    else:
        return repr(place or "value")

    for first, second, child_place in children:
        if differing_key := difference(first, second, child_place):
            return differing_key
    return None


def row_difference(whole: Mapping[str, Any], all_rows: Rows, share: Mapping[str, Any], rows: Rows) -> str | None:
    """Returns the first key under which a rank's real rows, or packs, differ from the same ones in the global batch.

    The key is in quotes, and None says that there is no difference.

    Args:
        whole: The global batch, which was made of `all_rows`.
        share: The rank's batch, which was made of `rows`.
    """
    # A packed batch may hold some values for each pack, and others for each row.
    all_places, _ = all_rows.units()
    placements = [_Placement(len(all_places), *rows.units()), _Placement(len(all_rows), rows.positions, rows.is_real)]
    expected = dict(_leaves(whole))
    actual = dict(_leaves(share))
    for key in expected | actual:
        if key not in expected or key not in actual:
            return repr(key)
        if _is_a_width(key, expected) and _is_a_width(key, actual):  # each rank pads to its own longest row
            continue
        if not _agree(expected[key], actual[key], placements):
            return repr(key)
    return None


def _agree(whole: Any, share: Any, placements: list[_Placement]) -> bool:
    """Returns whether a rank's value is its part of the global batch's, by the first placement that fits both sizes."""
    if not (isinstance(whole, list) and isinstance(share, list)):
        return not difference(whole, share)
    for placement in placements:
        per_unit, rest = divmod(len(whole), placement.global_count)
        if per_unit and not rest and len(share) == per_unit * len(placement.places):
            return _real_units_agree(whole, share, placement, per_unit)
    # The value does not go by rows. It can be judged only if it is a flat list of the same length in both.
    if len(whole) != len(share) or not difference(whole, share):
        return True
    return np.ndim(whole[0]) > 0


def _real_units_agree(whole: list[Any], share: list[Any], placement: _Placement, per_unit: int) -> bool:
    """Compares two lists that have `per_unit` consecutive entries for each unit, such as the passages of a query."""
    for unit in np.flatnonzero(placement.are_real):
        start_in_whole = placement.places[unit] * per_unit
        start_in_share = unit * per_unit
        for offset in range(per_unit):
            if not _same_but_for_padding(whole[start_in_whole + offset], share[start_in_share + offset]):
                return False
    return True


def _same_but_for_padding(whole: Any, share: Any) -> bool:
    """Returns whether the smaller of two arrays is the start or the end of the larger. Other values must be equal."""
    are_arrays = isinstance(whole, np.ndarray) and isinstance(share, np.ndarray)
    if not (are_arrays and whole.ndim == share.ndim and whole.ndim > 0):
        return not difference(whole, share)
    longer, shorter = (whole, share) if whole.size >= share.size else (share, whole)
    start = tuple(slice(size) for size in shorter.shape)
    end = tuple(slice(padded - size, None) for padded, size in zip(longer.shape, shorter.shape, strict=True))
    return _are_equal(longer[start], shorter) or _are_equal(longer[end], shorter)


def _is_a_width(key: str, leaves: Mapping[str, Any]) -> bool:
    """Returns whether the value under `key` is an integer that equals the width of one of the batch's arrays."""
    if type(leaves[key]) is not int:
        return False
    first_rows = [value[0] for value in leaves.values() if isinstance(value, list) and value]
    return leaves[key] in {len(row) for row in first_rows if isinstance(row, np.ndarray)}


def _leaves(node: Mapping[str, Any], place: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested batch under its dotted key.

    An array comes as the list of its rows, and so do the arrays of one name in a list of sub-batches.
    """
    for key, value in node.items():
        value = dict(enumerate(value)) if isinstance(value, tuple) else _dataclass_as_dict(value)
        if _is_list_of_sub_batches(value):
            value = _joined_sub_batches(value)
        if isinstance(value, Mapping):
            yield from _leaves(value, _dotted(place, key))
        elif getattr(value, "ndim", 0):
            yield _dotted(place, key), list(_as_array(value))
        else:
            yield _dotted(place, key), value


def _dataclass_as_dict(value: Any) -> Any:
    if not is_dataclass(value):
        return value
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _is_list_of_sub_batches(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        return False
    return all(isinstance(entry, torch.Tensor) and entry.ndim > 1 for entry in value[0].values())


def _joined_sub_batches(sub_batches: Any) -> dict[str, list[Any]]:
    rows: dict[str, list[Any]] = {name: [] for name in sub_batches[0]}
    for sub_batch in sub_batches:
        for name in rows:
            rows[name].extend(_as_array(sub_batch[name]))
    return rows


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return value


def _are_equal(one: Any, other: Any) -> bool:
    """Returns whether two arrays or plain values are equal. NaN, the one value unequal to itself, equals NaN here."""
    one = _as_array(one)
    other = _as_array(other)
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        if np.shape(one) != np.shape(other):
            return False
        are_both_nan = (one != one) & (other != other)
        return bool(np.all((one == other) | are_both_nan))
    return bool(one == other or (one != one and other != other))


def _dotted(place: str, key: Any) -> str:
    return f"{place}.{key}" if place else str(key)
