"""A digest of the code with which a user's subclass encodes rows, so that editing it never serves stale tokens."""

import contextlib
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ldata.common.files import digest_of

_FRAMEWORK = ("ldata", "pytorch_lightning", "lightning_fabric", "lightning", "builtins", "abc", "typing")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def user_code_digest(module: object, hooks: Iterable[str]) -> str | None:
    """Returns a digest of the hooks that a data module overrides, or None if it overrides none of them.

    It covers their code and, in turn, the user's functions, classes and plain values that they name. ldata's own code
    is left out, so that an upgrade does not prepare data again.
    """
    walk = _Walk(module)
    descriptions = []
    for hook in hooks:
        descriptions += walk.methods(hook)
    if not descriptions:
        return None
    return digest_of(descriptions)


class _Walk:
    """Follows the names in a data module's methods, and describes what it reaches as JSON values.

    The descriptions go into the keys of stores. An object is described in full only the first time that it is
    reached, so the order of the walk is part of those keys too.
    """

    def __init__(self, module: object) -> None:
        self._module = module
        self._classes = [cls for cls in type(module).__mro__ if _package(cls) not in _FRAMEWORK]
        self._seen: set[int] = set()

    def methods(self, name: str) -> list[Any]:
        """Describes the member of that name in each of the user's classes that has one."""
        return [self._describe(vars(cls)[name]) for cls in self._classes if name in vars(cls)]

    def _describe(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, Mapping):
            return [[self._describe(key), self._describe(item)] for key, item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._describe(item)) for item in value)
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return self._describe(value.tolist())
        if isinstance(value, MethodType | BuiltinMethodType):
            return self._describe([value.__name__, value.__self__, getattr(value, "__func__", None)])
        if isinstance(value, partial):
            return self._describe([value.func, value.args, value.keywords])
        if isinstance(value, property):
            return self._describe(value.fget)
        if isinstance(value, cached_property):
            return self._describe(value.func)
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        """Describes a function, class or instance: in full if it is the user's and new to the walk, else by name."""
        if isinstance(value, staticmethod | classmethod) or callable(value):
            value = inspect.unwrap(value)
        if id(value) in self._seen or value is self._module or not self._is_users(value):
            return getattr(value, "__name__", None)
        self._seen.add(id(value))
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, type):
            return self._describe_class(value)
        return self._describe([type(value), _state(value)])

    def _describe_class(self, cls: type) -> list[Any]:
        if cls in self._classes:  # of the data module's own classes, only the members that are named count
            return []
        return [[name, self._describe(member)] for name, member in vars(cls).items() if not _is_housekeeping(name)]

    def _describe_function(self, function: FunctionType) -> Any:
        """Describes a function's code, the values that it can reach, and the data module's methods that it names."""
        names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
        reached: list[Any] = [function.__defaults__, function.__kwdefaults__]
        if function.__closure__:
            for cell in function.__closure__:
                with contextlib.suppress(ValueError):  # an empty cell
                    reached.append(cell.cell_contents)
        # The code does not say whose attribute a name is, so each is looked up wherever it could be.
        namespaces = self._namespaces(function, names)
        for name in names:
            reached += [namespace[name] for namespace in namespaces if name in namespace]
        return [_code(function), self._describe(reached), [self.methods(name) for name in names]]

    def _namespaces(self, function: FunctionType, names: Iterable[str]) -> list[dict[str, Any]]:
        """Returns the function's globals, the data module's attributes, and those of the user's modules it names."""
        namespaces = [function.__globals__, _state(self._module)]
        for name in names:
            value = function.__globals__.get(name)
            if isinstance(value, ModuleType) and self._is_users_module(value):
                namespaces.append(vars(value))
        return namespaces

    def _is_users(self, value: Any) -> bool:
        if isinstance(value, ModuleType):
            return False
        owner = value if isinstance(value, type | FunctionType) else type(value)
        module = sys.modules.get(owner.__module__)
        return module is None or self._is_users_module(module)

    def _is_users_module(self, module: ModuleType) -> bool:
        package = module.__name__.partition(".")[0]
        if package == "__main__" or package in map(_package, self._classes):
            return True
        file = getattr(module, "__file__", None)
        return package != "ldata" and file is not None and not file.startswith(_LIBRARIES)


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _state(value: object) -> dict[str, Any]:
    """Returns an object's attributes, less those that only say what it has computed so far."""
    attributes = getattr(value, "__dict__", {}).items()
    return {
        name: item for name, item in attributes if not isinstance(getattr(type(value), name, None), cached_property)
    }


def _is_housekeeping(name: str) -> bool:
    return name.startswith(("__", "_abc")) and name not in ("__init__", "__post_init__", "__call__")


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yields a code object, and those of all functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _code(function: FunctionType) -> list[str]:
    """Describes a function's compiled form.

    The source would not do: a notebook has no source file, and a file on disk may have been edited since the import.
    """
    parts = []
    for code in _nested(function.__code__):
        constants = [item for item in code.co_consts if not isinstance(item, CodeType)]
        stable = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in constants]
        parts.append(repr((code.co_code, code.co_names, stable)))
    return parts
