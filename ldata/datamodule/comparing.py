"""Finds where two batches differ, without knowing their recipe."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from ldata.sampling.rows import Rows


def difference(one: Any, other: Any, place: str = "") -> str | None:
    """The key of the first value that differs."""
    one, other = _unwrapped(one), _unwrapped(other)
    if isinstance(one, Mapping) and isinstance(other, Mapping) and one.keys() == other.keys():
        pairs = [(one[key], other[key], _within(place, key)) for key in one]
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        pairs = [(first, second, place) for first, second in zip(one, other, strict=True)]
    else:
        return None if _are_equal(one, other) else repr(place or "value")
    return next(filter(None, (difference(*pair) for pair in pairs)), None)


def row_difference(whole: Mapping[str, Any], all_rows: Rows, share: Mapping[str, Any], rows: Rows) -> str | None:
    """The first key under which a rank's real rows, or packs, differ from the same ones in the global batch."""
    layouts = [(len(all_rows.units()[0]), *rows.units()), (len(all_rows), rows.positions, rows.is_real)]
    expected, actual = dict(_leaves(whole)), dict(_leaves(share))
    for key in expected | actual:
        if key not in expected or key not in actual:
            return repr(key)
        is_a_width = all(type(each[key]) is int and each[key] in _widths(each) for each in (expected, actual))
        if not is_a_width and not _agree(expected[key], actual[key], layouts):
            return repr(key)
    return None


def _agree(whole: Any, share: Any, layouts: list[tuple[int, Any, Any]]) -> bool:
    if not (isinstance(whole, list) and isinstance(share, list)):
        return not difference(whole, share)
    for count, places, are_real in layouts:
        each, rest = divmod(len(whole), count)
        if each and not rest and len(share) == each * len(places):
            own = ((places[row] * each + at, row * each + at) for row in np.flatnonzero(are_real) for at in range(each))
            return all(_same_but_for_padding(whole[there], share[here]) for there, here in own)
    return len(whole) != len(share) or not difference(whole, share) or np.ndim(whole[0]) > 0  # it has no rows


def _same_but_for_padding(whole: Any, share: Any) -> bool:
    if not (isinstance(whole, np.ndarray) and isinstance(share, np.ndarray) and whole.ndim == share.ndim > 0):
        return not difference(whole, share)
    longer, shorter = (whole, share) if whole.size >= share.size else (share, whole)
    ends = tuple(slice(most - size, None) for most, size in zip(longer.shape, shorter.shape, strict=True))
    return _are_equal(longer[tuple(map(slice, shorter.shape))], shorter) or _are_equal(longer[ends], shorter)


def _widths(leaves: Mapping[str, Any]) -> set[int]:
    firsts = (value[0] for value in leaves.values() if isinstance(value, list) and value)
    return {len(row) for row in firsts if isinstance(row, np.ndarray)}


def _leaves(node: Mapping[str, Any], place: str = "") -> Iterator[tuple[str, Any]]:
    """An array comes as the list of its rows, and so do the arrays of one name in a list of sub-batches."""
    for key, value in node.items():
        value = dict(enumerate(value)) if isinstance(value, tuple) else _unwrapped(value)
        if isinstance(value, list) and value and isinstance(value[0], Mapping) and _holds_tensors(value[0]):
            value = {name: [row for part in value for row in _as_array(part[name])] for name in value[0]}
        if isinstance(value, Mapping):
            yield from _leaves(value, _within(place, key))
        else:
            yield _within(place, key), list(_as_array(value)) if getattr(value, "ndim", 0) else value


def _unwrapped(value: Any) -> Any:
    return {each.name: getattr(value, each.name) for each in fields(value)} if is_dataclass(value) else value


def _holds_tensors(node: Mapping[str, Any]) -> bool:
    return all(isinstance(value, torch.Tensor) and value.ndim > 1 for value in node.values())


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return value


def _are_equal(one: Any, other: Any) -> bool:
    one, other = _as_array(one), _as_array(other)
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.shape(one) == np.shape(other) and bool(np.all((one == other) | (one != one) & (other != other)))
    return bool(one == other or (one != one and other != other))  # NaN equals itself here


def _within(place: str, key: Any) -> str:
    return f"{place}.{key}" if place else str(key)
