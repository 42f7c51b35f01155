"""Hooks whose names cannot collide with those of a subclass.

A subclass that was written before a hook existed may have a method or an attribute of the same name. So ldata calls
its hooks through `hooks_of`, which sees only the methods that are marked with `hook`.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any, TypeVar, cast

from ldata.common.errors import warn

Method = TypeVar("Method", bound=Callable[..., Any])
Owner = TypeVar("Owner")

_MARK = "is_ldata_hook"


def hook(method: Method) -> Method:
    """Marks a method as the override of one of ldata's hooks.

    Example:
        class Balanced(ldata.DataModule):
            @ldata.hook
            def row_costs(self, rows):
                return rows["ids"].lengths
    """
    setattr(method, _MARK, True)
    return method


def hooks_of(owner: Owner) -> Owner:
    """Returns a view of an object through which its hooks are called, as in `hooks_of(data).row_costs(rows)`.

    It passes over any attribute or unmarked method that only happens to have a hook's name.
    """
    return cast(Owner, _Hooks(owner))


def class_of_hook(cls: type, name: str) -> type | None:
    """Returns the class whose marked method of that name is in force for `cls`, or None if none is marked."""
    unmarked: list[type] = []
    for base in cls.__mro__:
        member = vars(base).get(name)
        if getattr(member, _MARK, False) is True:
            for subclass in unmarked:
                _warn_once(subclass.__qualname__, name)
            return base
        if inspect.isfunction(member):
            unmarked.append(base)
    return None


class _Hooks:
    """The view that `hooks_of` returns."""

    __slots__ = ("_owner",)

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        if cls := class_of_hook(type(self._owner), name):
            return MethodType(vars(cls)[name], self._owner)
        # An abstract hook is not marked, since its first implementation cannot have the name by chance.
        return getattr(self._owner, name)


@cache
def _warn_once(class_name: str, name: str) -> None:
    warn(
        f"{class_name}.{name} has the name of a hook, and is not marked as one, so ldata does not call it. To override "
        "the hook, put @ldata.hook above it. If it is a method of your own, it works as it is."
    )
