"""A digest of the code with which a user's subclass encodes rows, so that editing it never serves stale tokens."""

import argparse
import contextlib
import datetime
import dis
import importlib.util
import inspect
import operator
import os
import re
import string
import sys
import sysconfig
import textwrap
from collections import defaultdict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, partial, partialmethod
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ldata.common.errors import warn
from ldata.common.files import digest_of
from ldata.text.tokenizer import Tokenizer

# The names of the two digests in the keys of stores and in checkpoints.
CODE = "code of parse, split_key and encode"
IMPORTS_AND_OBJECTS = "imports and objects of parse, split_key and encode"

_FRAMEWORK = ("ldata", "pytorch_lightning", "lightning_fabric", "lightning", "builtins", "abc", "typing")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# The packages whose objects do not shape text, or are in a store's key by other means.
_WITHOUT_EFFECT = {*_FRAMEWORK, "logging", "tqdm", "types", "dataclasses", "threading", "_thread", "multiprocessing"}
_TOLD_BY_REPR = (
    *(bytearray, complex, range, slice, Decimal, Fraction, Enum, np.dtype),
    *(datetime.date, datetime.time, datetime.timedelta),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
_TOLD_BY_ATTRIBUTES = (SimpleNamespace, argparse.Namespace, string.Template, textwrap.TextWrapper)


def code_settings(module: Any, hooks: Sequence[str]) -> dict[str, str | None]:
    """Returns the digests of the hooks that a data module overrides. `CODE` is None if it overrides none of them.

    `CODE` covers their code and, in turn, the user's functions, classes and plain values that they name. ldata's own
    code is left out, so that an upgrade does not prepare data again. Existing stores and checkpoints hold that digest,
    so it cannot cover more. `IMPORTS_AND_OBJECTS` does, and is there only if the hooks reach anything more.

    It warns of each object whose content it cannot read, unless `encoding_settings` has an entry of that name.
    """
    plain_digest = _Walk(module, is_thorough=False).digest(hooks)
    thorough_walk = _Walk(module, is_thorough=True)
    thorough_digest = thorough_walk.digest(hooks)
    for name, kind in thorough_walk.unreadable.items():
        if name not in module.encoding_settings():
            warn(
                f"{type(module).__name__} encodes its rows with `{name}` ({kind}). ldata cannot see a change in that, "
                f'and would use the old tokens. Have encoding_settings() return its version under "{name}".'
            )
    if thorough_digest == plain_digest:
        return {CODE: plain_digest}
    return {CODE: plain_digest, IMPORTS_AND_OBJECTS: thorough_digest}


class _Walk:
    """Follows the names in a data module's methods, and describes what it reaches as JSON values.

    The descriptions go into the keys of stores. An object is described in full only the first time that it is
    reached, so the order of the walk is part of those keys too.

    Args:
        is_thorough: Whether it also follows imports within functions, modules within modules, base classes, slots, and
            the content of libraries' objects, such as tables. Where there are none, both walks give the same digest.

    Attributes:
        unreadable: After a thorough walk, what each name leads to that could not be described.
    """

    def __init__(self, module: Any, *, is_thorough: bool) -> None:
        self._module = module
        self._is_thorough = is_thorough
        self._classes = [cls for cls in type(module).__mro__ if _package(cls) not in _FRAMEWORK]
        self._seen: set[int] = set()
        self._names_followed: list[str] = []
        self.unreadable: dict[str, str] = {}

    def digest(self, hooks: Iterable[str]) -> str | None:
        """Returns a digest of the user's methods of those names, or None if there are none."""
        descriptions = [description for hook in hooks for description in self._methods(hook)]
        return digest_of(descriptions) if descriptions else None

    def _methods(self, name: str) -> list[Any]:
        """Describes the member of that name in each of the user's classes that has one."""
        return [self._describe_named(name, vars(cls)[name]) for cls in self._classes if name in vars(cls)]

    def _describe_named(self, name: str, value: Any) -> Any:
        self._names_followed.append(name)
        description = self._describe(value)
        self._names_followed.pop()
        return description

    def _describe(self, value: Any) -> Any:
        description = self._describe_value(value)
        further = self._further_parts(value) if self._is_thorough else []
        return [description, self._describe(further)] if further else description

    def _further_parts(self, value: Any) -> list[Any]:
        """Returns the code that comes with a value and that its plain description leaves out."""
        if isinstance(value, str | int | float | Mapping | set | list | tuple) and self._is_users(value):
            return [type(value)]  # such as a NamedTuple or an Enum with methods
        if isinstance(value, defaultdict) and isinstance(value.default_factory, FunctionType):
            return [value.default_factory]
        if isinstance(value, partialmethod):
            return [value.func, value.args, value.keywords]
        if isinstance(value, np.vectorize):
            return [value.pyfunc]
        if isinstance(value, FunctionType) and hasattr(value, "registry") and hasattr(value, "dispatch"):
            return list(value.registry.values())  # of `singledispatch`
        return []

    def _describe_value(self, value: Any) -> Any:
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
        name = getattr(value, "__name__", None)
        if id(value) in self._seen or value is self._module:
            return name
        if not self._is_users(value):
            # A library's functions, classes and modules have a name, and its other objects have a content.
            return self._describe_content(value) if self._is_thorough and name is None else name
        self._seen.add(id(value))
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, type):
            return self._describe_class(value)
        if self._is_thorough and isinstance(value, Tokenizer) and (digest := self._describe_content(value)):
            return self._describe([type(value), _state(value), digest])
        return self._describe([type(value), _state(value) | (_slots(value) if self._is_thorough else {})])

    def _describe_content(self, value: Any) -> Any:
        """Describes an instance of a library's class, or notes that it cannot and returns None."""
        package = _package(type(value))
        if isinstance(value, _TOLD_BY_REPR):
            return repr(value)
        if isinstance(value, _TOLD_BY_ATTRIBUTES):
            self._seen.add(id(value))
            return self._describe(vars(value))
        if isinstance(value, Sequence | KeysView | ValuesView | ItemsView):
            return self._describe(list(value))
        if isinstance(value, Tokenizer):
            # The data module's own is in the key already. A recipe may serve another form of it than it was given.
            is_own = value is vars(self._module).get("tokenizer") or value is self._module.tokenizer
            return None if is_own else value.digest
        if package == "pandas" and hasattr(value, "to_dict"):
            return self._describe((value if value.ndim == 2 else value.to_frame()).to_dict("split"))
        for method in ("tolist", "to_pylist", "to_dicts"):  # of tensors, and of Arrow's and Polars' tables
            if hasattr(type(value), method):
                with contextlib.suppress(RuntimeError):  # a sparse tensor has no list
                    return self._describe(getattr(value, method)())
        if package not in _WITHOUT_EFFECT and not hasattr(type(value), "__get__"):  # that would be a field of a class
            self.unreadable.setdefault(self._names_followed[-1], f"a {type(value).__name__} of {package}")
        return None

    def _describe_class(self, cls: type) -> list[Any]:
        if cls in self._classes:  # of the data module's own classes, only the members that are named count
            return []
        members = [[name, self._describe(member)] for name, member in vars(cls).items() if not _is_housekeeping(name)]
        if self._is_thorough:
            members += [self._describe(base) for base in cls.__bases__ if self._is_users(base)]
            members += [self._describe(member) for member in _special_methods(cls)]
        return members

    def _describe_function(self, function: FunctionType) -> Any:
        """Describes a function's code, the values that it can reach, and the data module's methods that it names."""
        names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
        reached = [(function.__name__, function.__defaults__), (function.__name__, function.__kwdefaults__)]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                reached.append((name, cell.cell_contents))
        # The code does not say whose attribute a name is, so each is looked up wherever it could be.
        namespaces = self._namespaces(function, names)
        if self._is_thorough:
            of_classes = [vars(cls).get(name) for cls in self._classes for name in names]
            self._add_further_modules(
                namespaces, [*self._imported_by(function), *of_classes, *(item for _, item in reached)], names
            )
        for name in names:
            reached += [(name, namespace[name]) for namespace in namespaces if name in namespace]
        values = [self._describe_named(name, value) for name, value in reached]
        return [_code(function), values, [self._methods(name) for name in names]]

    def _namespaces(self, function: FunctionType, names: Iterable[str]) -> list[dict[str, Any]]:
        """Returns the function's globals, the data module's attributes, and those of the user's modules it names."""
        namespaces = [function.__globals__, _state(self._module)]
        for name in names:
            value = function.__globals__.get(name)
            if isinstance(value, ModuleType) and self._is_users_module(value):
                namespaces.append(vars(value))
        return namespaces

    def _add_further_modules(self, namespaces: list[dict[str, Any]], values: list[Any], names: Sequence[str]) -> None:
        """Adds the namespaces of the user's modules among `values`, and of those to which the names lead in turn."""
        waiting = [*values, *(namespace.get(name) for namespace in namespaces for name in names)]
        while waiting:
            value = waiting.pop(0)
            is_users_module = isinstance(value, ModuleType) and self._is_users_package(value.__name__)
            if is_users_module and not any(vars(value) is namespace for namespace in namespaces):
                namespaces.append(vars(value))
                waiting += map(vars(value).get, names)

    def _imported_by(self, function: FunctionType) -> Iterator[ModuleType]:
        """Runs those imports within a function that are of the user's own modules, and yields the modules."""
        for name, members, level in _import_statements(function):
            if level > 0 or self._is_users_package(name):
                try:
                    yield __import__(name, function.__globals__, None, members, level)
                except Exception as error:  # the function may never come to that line, or may catch the error
                    self.unreadable.setdefault(name, f"a module whose import raises {type(error).__name__}")

    def _is_users_package(self, module_name: str) -> bool:
        """Returns whether a module's package is the user's. It imports nothing, since a library may take long."""
        package = module_name.partition(".")[0]
        if package == "__main__" or package in map(_package, self._classes):
            return True
        try:
            spec = importlib.util.find_spec(package)
        except ValueError:  # a module that was made at run time
            return False
        if spec is None or package == "ldata":
            return False
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
        return any(not str(place).startswith(_LIBRARIES) for place in places)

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
    state = {
        name: item for name, item in attributes if not isinstance(getattr(type(value), name, None), cached_property)
    }
    if isinstance(value, Tokenizer):  # a user's subclass. The rest of its base's state shows in its `digest`.
        of_base = vars(Tokenizer("")).keys() - {"name", "markers", "cache_dir"}
        return {name: item for name, item in state.items() if name not in of_base and "_Tokenizer__" not in name}
    return state


def _slots(value: object) -> dict[str, Any]:
    """Returns the attributes that an object keeps in slots, and so not in its `__dict__`."""
    members = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
    return {name: getattr(value, name, None) for name, _ in members if not name.startswith("__")}


def _import_statements(function: FunctionType) -> Iterator[tuple[str, Any, int]]:
    """Yields the module, the members and the number of leading dots of each import within a function."""
    for code in _nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":  # the two steps before it load its arguments
                yield step.argval, steps[index - 1].argval, steps[index - 2].argval


def _is_housekeeping(name: str) -> bool:
    return name.startswith(("__", "_abc")) and name not in ("__init__", "__post_init__", "__call__")


def _special_methods(cls: type) -> list[FunctionType]:
    """Returns those such as `__getitem__` that are written in the class, and not made by a dataclass or the like."""
    functions = [item for name, item in vars(cls).items() if _is_housekeeping(name) and isinstance(item, FunctionType)]
    return [function for function in functions if function.__code__.co_qualname.startswith(f"{cls.__qualname__}.")]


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
