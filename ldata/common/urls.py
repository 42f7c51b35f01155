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
    """A URL in the parts `scheme://user@place?query`. Its `str` and `repr` leave out the user and the query.

    Attributes:
        scheme: The scheme, in lower case.
        place: The host or bucket, and the path.
        user: The user name with any password, or "".
        query: The query, which may hold a signature, or "".
    """

    scheme: str
    place: str
    user: str = field(repr=False)
    query: str = field(repr=False)

    @staticmethod
    def parse(location: str) -> "Url | None":
        """Returns the parts of a location, or None if it is no URL."""
        match = _WHOLE.fullmatch(location)
        return Url.from_match(match) if match else None

    @staticmethod
    def from_match(match: re.Match[str]) -> "Url":
        """Returns the URL that one of this module's patterns has matched."""
        scheme, user, place, query = (match[name] or "" for name in ("scheme", "user", "place", "query"))
        scheme = scheme.lower()
        if scheme in _NAMES_A_CONTAINER and user and ":" not in user:
            place = f"{user}@{place}"
            user = ""
        if query and "=" not in query and not scheme.startswith("http"):  # a glob
            place = f"{place}?{query}"
            query = ""
        return Url(scheme, place, user, query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.place}"

    @property
    def redacted(self) -> str:
        """The URL with stars in place of its user, password and query."""
        user = "***@" if self.user else ""
        query = "?***" if self.query else ""
        return f"{self.scheme}://{user}{self.place}{query}"


def redact(text: str) -> str:
    """Returns a message with the credentials of its URLs hidden. Each URL is taken to end at a space or a quote."""
    if "://" not in text:
        return text
    return _IN_TEXT.sub(lambda match: Url.from_match(match).redacted, text)


def redact_location(location: str) -> str:
    """Returns a URL with its credentials hidden, and a local path as it is."""
    url = Url.parse(location)
    return url.redacted if url else location
