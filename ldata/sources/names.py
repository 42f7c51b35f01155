"""What the name of a file or dataset split says about its task and its split."""

import re

_SPLIT_WORDS = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
_WORD = "|".join(_SPLIT_WORDS)
# At the end, else at the start, else within.
_SPLIT_WORD = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (rf"(?:^split=|^|[-_. ])({_WORD})$", rf"^({_WORD})[-_. ]", rf"[-_. ]({_WORD})(?=[-_. ])")
]
_SHARD_NUMBER = re.compile(r"^[-_. ]?(\d+(-of-\d+(-[0-9a-f]+)?)?|raw|tokens)$")


def split_named(word: str) -> str | None:
    return _SPLIT_WORDS.get(word.lower())


def task_and_split(name: str) -> tuple[str, str | None]:
    """`nq/dev`, `dev/nq` and `nq_dev-01` all give ("nq", "validation"). `dev` and `dev-0001` leave no task name."""
    parts = name.split("/")
    for index in reversed(range(len(parts))):
        if match := next(filter(None, (word.search(parts[index]) for word in _SPLIT_WORD)), None):
            parts[index] = parts[index][: match.start()] + _SHARD_NUMBER.sub("", parts[index][match.end() :])
            return "/".join(filter(None, parts)), split_named(match[1])
    return name, None
