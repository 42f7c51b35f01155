"""Makes users' text safe to show."""

import re

# Control codes, lone surrogates, line separators, and the marks that change the direction of what follows.
UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Returns the text with Python's escapes in place of the characters that a terminal or a browser would act on.

    The characters in `keep` are left as they are.
    """

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        if character in keep:
            return character
        return ascii(character)[1:-1]  # without the quotes

    return UNPRINTABLE.sub(escape, text)
