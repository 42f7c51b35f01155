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
_SPLIT_AT_AN_END = re.compile(rf"(?:^|[-_. ])({_WORD})$|^({_WORD})[-_. ]", re.IGNORECASE)
_AFTER_A_SPLIT = re.compile(rf"(?<=[-_. ])({_WORD})[-_. ](?:\d+(?:-of-\d+)?|raw|tokens)$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"\d+(-of-\d+)?")


def split_named(word: str) -> str | None:
    return _SPLIT_WORDS.get(word.lower())


def task_and_split(name: str) -> tuple[str, str | None]:
    """`nq/dev`, `dev/nq` and `nq_dev-01` all give ("nq", "validation"). `dev` and `dev-0001` leave no task name."""
    parts = name.split("/")
    for index in reversed(range(len(parts))):
        part = _AFTER_A_SPLIT.sub(r"\1", parts[index])
        if match := _SPLIT_AT_AN_END.search(part):
            rest = part[: match.start()] + part[match.end() :]
            parts[index] = "" if _SHARD_NUMBER.fullmatch(rest) else rest
            return "/".join(filter(None, parts)), split_named(match[1] or match[2])
    return name, None
