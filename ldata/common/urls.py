"""URLs, and keeping their credentials out of all that is shown or saved."""

import re
from dataclasses import dataclass, field

_SCHEME = r"(?P<scheme>(?P<has_no_port>s3a?|gc?s|az|abfss?)|[a-z][a-z0-9+.-]+)://"
# A secret key may hold a slash, but on a server what follows the host's colon is a port.
_USER = r"(?:(?P<user>[^/\s?]*|[^/\s?:]*:(?(has_no_port)|(?!\d+(?:[/?\s]|$)))[^@\s]*)@)?"
_WHOLE = re.compile(rf"{_SCHEME}{_USER}(?P<place>[^?\n]*)(?:\?(?P<query>\S*))?", re.IGNORECASE)
_IN_TEXT = re.compile(rf"""{_SCHEME}{_USER}(?P<place>[^?\s'"]*)(?:\?(?P<query>[^\s'"]+))?""", re.IGNORECASE)
_NAMES_A_CONTAINER = ("abfs", "abfss", "az")  # as in abfs://container@account


@dataclass(frozen=True)
class Url:
    scheme: str
    place: str
    user: str = field(repr=False)
    query: str = field(repr=False)

    @staticmethod
    def parse(location: str) -> "Url | None":
        return Url.from_match(match) if (match := _WHOLE.fullmatch(location)) else None

    @staticmethod
    def from_match(match: re.Match[str]) -> "Url":
        scheme, user, place, query = (match[name] or "" for name in ("scheme", "user", "place", "query"))
        scheme = scheme.lower()
        if scheme in _NAMES_A_CONTAINER and user and ":" not in user:
            user, place = "", f"{user}@{place}"
        if query and "=" not in query and not scheme.startswith("http"):  # a glob
            place, query = f"{place}?{query}", ""
        return Url(scheme, place, user, query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.place}"

    @property
    def redacted(self) -> str:
        """With stars for its user, password and query."""
        return f"{self.scheme}://{'***@' * bool(self.user)}{self.place}{'?***' * bool(self.query)}"


def redact(text: str) -> str:
    """For a message, in which each URL ends at a space or a quote."""
    return _IN_TEXT.sub(lambda match: Url.from_match(match).redacted, text) if "://" in text else text


def redact_location(location: str) -> str:
    return url.redacted if (url := Url.parse(location)) else location
