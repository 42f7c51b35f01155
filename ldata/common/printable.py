"""Users' text, made safe to show."""

import re

# Control codes, lone surrogates, line separators, and the marks that change the direction of what follows.
UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """With what a terminal or a browser would act on spelled as in Python, but for the characters in `keep`."""
    return UNPRINTABLE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
