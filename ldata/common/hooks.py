"""Hooks whose names cannot collide with those of a subclass.

A subclass that was written before a hook existed may have a method or an attribute of the same name. So ldata calls
its hooks through `hooks_of`, which sees only the methods that are marked with `hook`.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast, overload

from ldata.common.errors import warn

Method = TypeVar("Method", bound=Callable[..., Any])
Owner = TypeVar("Owner")

_MARK = "is_ldata_hook"


@overload
def hook(method: Method) -> Method: ...
@overload
def hook(*, new: bool) -> Callable[[Method], Method]: ...
def hook(method: Any = None, *, new: bool = False) -> Any:
    """Marks a method as the override of one of ldata's hooks. `@hook(new=True)` declares a hook of your own.

    Example:
        class Balanced(ldata.DataModule):
            @ldata.hook
            def row_costs(self, rows):
                return rows["ids"].lengths
    """
    if method is None:
        return partial(hook, new=new)
    setattr(_function_of(method), _MARK, "new" if new else "override")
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
        if _mark_of(member):
            for subclass in unmarked:
                _warn_once(subclass.__qualname__, name)
            return base
        if inspect.isfunction(member):
            unmarked.append(base)
    return None


def is_part_of_ldata(cls: type) -> bool:
    """Returns whether a class is ldata's own. That code changes only with a release, which keeps what was stored."""
    return cls.__module__.partition(".")[0] == "ldata"


class _Hooks:
    """The view that `hooks_of` returns."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        _warn_about_stray_marks(owner.__class__)

    def __getattr__(self, name: str) -> Any:
        if cls := class_of_hook(type(self._owner), name):
            return vars(cls)[name].__get__(self._owner, type(self._owner))
        # An abstract hook is not marked, since its first implementation cannot have the name by chance.
        return getattr(self._owner, name)


def _function_of(member: Any) -> Any:
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _mark_of(member: Any) -> str | None:
    function = _function_of(member)
    return vars(function).get(_MARK) if inspect.isfunction(function) else None


@cache
def _warn_about_stray_marks(cls: Any) -> None:
    """A misspelt hook, or one in the wrong class, would leave the shipped behaviour in place without a word."""
    for index, base in enumerate(cls.__mro__):
        if is_part_of_ldata(base):  # its own hooks are declared, and tested, there
            continue
        inherited = {name for further_base in cls.__mro__[index + 1 :] for name in vars(further_base)}
        for name, member in vars(base).items():
            if _mark_of(member) == "override" and name not in inherited:
                hooks = [name for name in inherited if class_of_hook(cls, name)]
                warn(
                    f"{base.__qualname__}.{name} is marked as a hook, and ldata calls none of that name there. Those "
                    f"of {cls.__name__} are: {', '.join(sorted(hooks))}."
                )


@cache
def _warn_once(class_name: str, name: str) -> None:
    warn(
        f"{class_name}.{name} has the name of a hook, and is not marked as one, so ldata does not call it. To override "
        "the hook, put @ldata.hook above it. If it is a method of your own, it works as it is."
    )
