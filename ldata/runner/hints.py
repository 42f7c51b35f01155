"""Turns Hydra's complaints into messages that name the nearest valid key, group or choice."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any


def nearest(name: str, names: Iterable[str], otherwise: str) -> str:
    """A sentence. A key with the same last part counts as nearest, since the mistake is then its place."""
    names, last = list(names), name.rpartition(".")[2]
    found = [each for each in names if each.endswith(f".{last}")] or difflib.get_close_matches(name, names, 1)
    if not found and (by_last := difflib.get_close_matches(last, [each.rpartition(".")[2] for each in names], 1, 0.8)):
        found = [each for each in names if each.rpartition(".")[2] == by_last[0]]
    return f"Did you mean {found[0]}?" if found else otherwise


def arguments_of(target: Any) -> list[str]:
    """With those that a class passes on to its bases."""
    callables = [vars(cls)["__init__"] for cls in getattr(target, "__mro__", ())[:-1] if "__init__" in vars(cls)]
    return [name for each in callables or [target] for name in inspect.signature(each).parameters if name != "self"]


def choices_in(folders: Sequence[Path]) -> dict[str, list[str]]:
    """Returns the names of the configs in those folders, by config group."""
    groups: dict[str, set[str]] = {}
    for folder in folders:
        for file in folder.glob("*/**/*.yaml"):
            group = file.parent.relative_to(folder)
            if not file.name.startswith("_") and group.parts[0] != "hydra":  # Hydra's plug-ins have configs too
                groups.setdefault(group.as_posix(), set()).add(file.stem)
    return {group: sorted(names) for group, names in sorted(groups.items())}


def explain(error: Exception, folders: Sequence[Path], composed: Callable[[], Any]) -> str:
    """`composed` gives the plain config of the user's group choices alone."""
    message, groups = str(error).partition("Config search path:")[0].strip(), choices_in(folders)
    if missing := re.search(
        r"Could not (?:find|load) '?([\w/.-]+)/([\w.-]+)'|Could not override '(\w+/[\w/]+)'", message
    ):
        group = missing[1] or missing[3]
        if group not in groups:
            return f"{group} is no config group. {nearest(group, groups, '--help lists them.')}"
        if missing[2]:
            hint = nearest(missing[2], groups[group], "")
            return f"There is no {group}/{missing[2]}. {hint} The choices: {', '.join(groups[group])}.".replace(
                "  ", " "
            )
        return f"The chosen recipe has no {group}. Choose a recipe that has, with +data=NAME."
    if unknown := re.match(r"Could not override '([\w.]+)'", message):
        hint = nearest(unknown[1], [*_keys(composed()), *groups], "See all keys with --cfg job.")
        return f"{unknown[1]} is not an option of the chosen recipe and groups. {hint}"
    if "OverrideParse" in type(error).__name__:
        override = getattr(error, "override", "")
        return (
            f"{override!r} is not KEY=VALUE as Hydra reads it. Quote a value with special characters: 'KEY=\"VALUE\"'."
        )
    return message


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")
