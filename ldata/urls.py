"""URLs, and keeping their credentials out of all that is shown or saved."""

import re
from dataclasses import dataclass, field

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"
# A secret key may hold a slash, but what follows a host's colon is a port.
_USER = r"(?:(?P<user>[^/\s?]*|[^/\s?:]*:(?!\d+(?:[/?\s]|$))[^@\s]*)@)?"
_WHOLE = re.compile(rf"(?P<scheme>{_SCHEME})://{_USER}(?P<place>[^?]*)(?:\?(?P<query>.*))?", re.DOTALL)
_IN_TEXT = re.compile(rf"(?P<scheme>{_SCHEME})://{_USER}(?P<place>[^?\s'\"]*)(?:\?(?P<query>[^\s'\"]*=[^\s'\"]*))?")
_NAMES_A_CONTAINER = ("abfs", "abfss", "az")  # as in abfs://container@account


@dataclass(frozen=True)
class Url:
    scheme: str
    place: str
    user: str = field(repr=False)
    query: str = field(repr=False)

    @staticmethod
    def parse(location: str) -> "Url | None":
        return Url._of(match) if (match := _WHOLE.fullmatch(location)) else None

    @staticmethod
    def _of(match: re.Match[str]) -> "Url":
        scheme, user, place, query = (match[name] or "" for name in ("scheme", "user", "place", "query"))
        scheme = scheme.lower()
        if scheme in _NAMES_A_CONTAINER and user and ":" not in user:
            user, place = "", f"{user}@{place}"
        if query and "=" not in query and not scheme.startswith("http"):  # a glob
            place, query = f"{place}?{query}", ""
        return Url(scheme, place, user, query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.place}"


def redact(text: str) -> str:
    """With stars for the user, password and query of each URL in it."""

    def hidden(match: re.Match[str]) -> str:
        url = Url._of(match)
        return f"{match['scheme']}://{'***@' * bool(url.user)}{url.place}{'?***' * bool(url.query)}"

    return _IN_TEXT.sub(hidden, text) if "://" in text else text
