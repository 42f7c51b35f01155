"""The clean-up of CNN and Daily Mail stories."""

import re
from collections.abc import Sequence

import ftfy

STYLES = ("sentences", "bullets")
HIGHLIGHT = "@highlight"

# A place or a byline has no full sentence in it; without a dash after it, not even a word in lower case.
_CNN_DATELINE = re.compile(
    r"\A(?:(?![a-z]{3}[.!?]\s)[^\n]){0,80}?\(CNN\)\s*(?:--|[\u2013\u2014])|\A(?:(?!\b[a-z]{3})[^\n]){0,80}?\(CNN\)"
)
_UPDATED_STAMP = re.compile(r"UPDATED:[\s.]*\d\d?:\d\d[^\n]{0,40}?\b(?:19|20)\d\d\b(?: \.)?")
_BYLINE = re.compile(r"\A\s*(?:By\b|\Z)|PUBLISHED:|[^.!?\n]\n+\Z")
_LONGEST_BYLINE = 300
_ADVERTS = ("READ: ", "for all the latest ")
_TRAILERS = re.compile("CLICK HERE |Click HERE |Click here |For confidential support call the Samaritans in the UK")
_ENDINGS = tuple("`.!?'\"\u2019\u201d)")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019", "''")


def split_story(story: str) -> tuple[str, list[str]]:
    """The article and the highlights of a `.story` file."""
    article, *highlights = re.split(rf"(?m)^{HIGHLIGHT}\s*$", story)
    return article, highlights


def clean_article(article: str) -> str:
    text = "\n\n".join(_lines(article))
    stamp = _UPDATED_STAMP.search(text, 0, _LONGEST_BYLINE + 60)
    if stamp and _BYLINE.search(text[: stamp.start()]):
        text = text[stamp.end() :]
    return _CNN_DATELINE.sub("", text).translate(_STRAIGHT_QUOTES).strip()


def join_highlights(highlights: Sequence[str], style: str) -> str:
    lines = (line.removeprefix("NEW: ") for highlight in highlights for line in _lines(highlight))
    kept = [cut for line in lines if not line.startswith(_ADVERTS) and (cut := _TRAILERS.split(line)[0].strip())]
    if style == "bullets":
        return "\n".join(f"- {line}" for line in kept)
    return " ".join(line if line.endswith(_ENDINGS) else f"{line}." for line in kept)


def _lines(text: str) -> list[str]:
    return [line for raw in ftfy.fix_text(text).replace("\xa0", " ").split("\n") if (line := raw.strip())]
