"""Turns Hydra's complaints into messages that name the nearest valid key, group or choice."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ldata.runner.credentials import as_shown


def nearest(name: str, names: Iterable[str], otherwise: str) -> str:
    """Returns "Did you mean ...?" with the nearest of `names`, or the sentence `otherwise` if none is near."""
    suggestion = _nearest_name(name, list(names))
    return otherwise if suggestion is None else f"Did you mean {suggestion}?"


def _nearest_name(name: str, names: list[str]) -> str | None:
    last_part = name.rpartition(".")[2]
    # A key with the same last part counts as nearest, since the mistake is then its place.
    for candidate in names:
        if candidate.endswith(f".{last_part}"):
            return candidate
    if similar := difflib.get_close_matches(name, names, n=1):
        return similar[0]
    last_parts = [candidate.rpartition(".")[2] for candidate in names]
    if similar := difflib.get_close_matches(last_part, last_parts, n=1, cutoff=0.8):
        return names[last_parts.index(similar[0])]
    return None


def arguments_of(target: Any) -> list[str]:
    """Returns the names of the parameters of a function, or of a class's constructor and those of its bases."""
    classes = getattr(target, "__mro__", ())[:-1]  # without `object`
    constructors = [vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)]
    names: list[str] = []
    for function in constructors or [target]:
        names += [name for name in inspect.signature(function).parameters if name != "self"]
    return names


def choices_in(folders: Sequence[Path]) -> dict[str, list[str]]:
    """Returns the names of the configs in those folders, by config group."""
    groups: dict[str, set[str]] = {}
    for folder in folders:
        for file in folder.glob("*/**/*.yaml"):
            group = file.parent.relative_to(folder)
            if not file.name.startswith("_") and group.parts[0] != "hydra":  # Hydra's plug-ins have configs too
                groups.setdefault(group.as_posix(), set()).add(file.stem)
    return {group: sorted(names) for group, names in sorted(groups.items())}


def explain(error: Exception, folders: Sequence[Path], compose_group_choices: Callable[[], Any]) -> str:
    """Returns a message for an error of Hydra's, which is Hydra's own if the kind of mistake is not known.

    Args:
        folders: The config folders, in which to look for a near group or choice.
        compose_group_choices: Returns the plain config of the user's group choices alone, to look for a near key in.
    """
    message = str(error).partition("Config search path:")[0].strip()
    groups = choices_in(folders)
    missing = re.search(r"Could not (?:find|load) '?([\w/.-]+)/([\w.-]+)'|Could not override '(\w+/[\w/]+)'", message)
    if missing:
        return _explain_missing_config(group=missing[1] or missing[3], choice=missing[2], groups=groups)
    unknown = re.match(r"Could not override '([\w.]+)'", message)
    if unknown:
        key = unknown[1]
        hint = nearest(key, [*_dotted_keys(compose_group_choices()), *groups], "See all keys with --cfg job.")
        return f"{key} is not an option of the chosen recipe and groups. {hint}"
    if "OverrideParse" in type(error).__name__:
        override = as_shown(getattr(error, "override", ""))
        return (
            f"{override!r} is not KEY=VALUE as Hydra reads it. Quote a value with special characters: 'KEY=\"VALUE\"'."
        )
    return message


def _explain_missing_config(group: str, choice: str | None, groups: dict[str, list[str]]) -> str:
    if group not in groups:
        return f"{group} is no config group. {nearest(group, groups, '--help lists them.')}"
    if not choice:
        return f"The chosen recipe has no {group}. Choose a recipe that has, with +data=NAME."
    hint = nearest(choice, groups[group], "")
    message = f"There is no {group}/{choice}. {hint} The choices: {', '.join(groups[group])}."
    return message.replace("  ", " ")  # an empty hint leaves two spaces


def _dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    """Yields the keys at every depth: {"a": {"b": 1}} gives "a" and "a.b"."""
    for name, value in node.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{name}.")
