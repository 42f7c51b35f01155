"""Reads a task and a split from the name of a file, or of a dataset's split."""

import re
from itertools import pairwise

_SPLIT_WORDS = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
_ANY_SPLIT_WORD = "|".join(_SPLIT_WORDS)
# The places of a split's word in a name, in the order in which they are tried.
_SPLIT_PATTERNS = (
    re.compile(rf"(?:^split=|^|[-_. ])({_ANY_SPLIT_WORD})$", re.IGNORECASE),  # at the end
    re.compile(rf"^({_ANY_SPLIT_WORD})[-_. ]", re.IGNORECASE),  # at the start
    re.compile(rf"[-_. ]({_ANY_SPLIT_WORD})(?=[-_. ])", re.IGNORECASE),  # within
)
# What may follow a split's word without naming a task, as in "train-00001-of-00004" and "wiki.train.raw".
_SHARD_SUFFIX = re.compile(r"^[-_. ]?(\d+(-of-\d+(-[0-9a-f]+)?)?|raw|tokens)$")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HELD_OUT_WORD = re.compile(
    r"(test|testing|dev|development|val|valid|validation|validate|eval|evaluation|hold ?out|held ?out)(sets?|data)?"
)


def sounds_held_out(name: str) -> bool:
    """Returns whether a name has a word for held-out data in any spelling, as "X-TestSet-1" and "eval" have."""
    words = [word.lower() for word in _WORD.findall(name)]
    return any(map(_HELD_OUT_WORD.fullmatch, [*words, *map(" ".join, pairwise(words))]))


def split_named(word: str) -> str | None:
    """Returns the split that a word stands for, or None if it names none: "Dev" gives "validation"."""
    return _SPLIT_WORDS.get(word.lower())


def task_and_split(name: str) -> tuple[str, str | None]:
    """Returns a path without the last word that names a split, and that split, or None if it names none.

    `nq/dev`, `dev/nq` and `nq_dev-01` all give ("nq", "validation"). `dev` and `dev-0001` leave no task name.
    """
    segments = name.split("/")
    for index in reversed(range(len(segments))):
        segment = segments[index]
        for pattern in _SPLIT_PATTERNS:
            if match := pattern.search(segment):
                before = segment[: match.start()]
                after = _SHARD_SUFFIX.sub("", segment[match.end() :])
                segments[index] = before + after
                return "/".join(filter(None, segments)), split_named(match[1])
    return name, None
