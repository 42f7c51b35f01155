"""Keeps credentials out of the overrides that Hydra prints, and out of the config that a run saves."""

import os
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ldata.common.urls import Url, redact_location

_STORAGE_OPTIONS = "storage_options"
_HARMLESS_OPTIONS = {"endpoint_url", "anon", "region_name", "account_name", "project", "profile"}
_WAYS_TO_SIGN_IN = ("anon", "google_default", "cache", "cloud", "browser")  # which gcsfs takes as its `token`
# A flag, null, a short number or an interpolation.
_NO_SECRET = re.compile(r"true|false|null|[\d.]{1,6}|\$\{.*\}", re.IGNORECASE)
_AMOUNT = re.compile(r".*(size|timeout|bytes|limit)")  # the name of an option that must stay a number
# A quoted URL runs to its quote. A bare one runs to the closing brackets, or to a comma that starts the next entry.
_URL_IN_A_LIST = re.compile(r"""(?<=["'])\w+://[^"']+|\w+://(?:(?![\]}]*$|[\]}]*,\s*(?:\w+:|["']))[^"'])+""")


def hide_credentials(override: str) -> str:
    """Returns the override with its credentials moved to the environment, since Hydra prints and saves overrides.

    `data.source.storage_options.key=abc` becomes `data.source.storage_options.key=${oc.env:LDATA_HIDDEN_0}`.
    """
    key, equals, value = override.partition("=")
    names = key.lstrip("+~").split(".")
    if value.lstrip().startswith(("[", "{")):
        if key.endswith("path"):  # first, since a signed URL has characters that Hydra would not read
            value = _URL_IN_A_LIST.sub(lambda url: _hidden(url[0], names), value)
        return f"{key}={_hide_within(value, names)}"
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    unquoted = value[1:-1] if is_quoted else value
    shown = _hidden(unquoted, names)
    return override if shown == unquoted else f"{key}{equals}{shown}"


def as_shown(override: str) -> str:
    """Returns an override that Hydra cannot read as a message may show it, which is without any storage options."""
    before, name, rest = override.partition(_STORAGE_OPTIONS)
    return before + name + re.sub(r"([=:]).*", r"\1***", rest, flags=re.DOTALL)


def without_credentials(node: Any, names: tuple[str, ...] = ()) -> Any:
    """Returns a copy of a plain config, with stars for the credentials in URLs and in storage options.

    Args:
        names: The keys that lead to `node`.
    """
    if isinstance(node, dict):
        return {name: without_credentials(value, (*names, name)) for name, value in node.items()}
    if isinstance(node, list):
        return [without_credentials(value, names) for value in node]
    if _may_be_secret(node, list(names)) and not isinstance(node, bool | None):
        return "***"
    return redact_location(node) if isinstance(node, str) else node


def _may_be_secret(value: Any, names: list[str]) -> bool:
    """Returns whether a value under those keys is a storage option that is not known to be harmless."""
    if _STORAGE_OPTIONS not in names or names[-1] in _HARMLESS_OPTIONS or _AMOUNT.fullmatch(str(names[-1])):
        return False
    return not (names[-1] == "token" and value in _WAYS_TO_SIGN_IN)


def _hide_within(text: str, names: list[str]) -> str:
    """Returns a list, a mapping or a sweep over such, with interpolations in place of the credentials in it."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:  # Hydra will refuse it too
        return text
    choices = list(parsed.sweep_iterator()) if parsed.is_sweep_override() else [parsed.value()]
    hidden = [_hidden(choice, names) for choice in choices]
    return text if hidden == choices else ",".join(map(_spelled, hidden))


def _hidden(value: Any, names: list[str]) -> Any:
    """Returns a value with an interpolation in place of each secret option, and of each URL with a user or a query."""
    if isinstance(value, dict):
        return {name: _hidden(item, [*names, name]) for name, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item, names) for item in value]
    text = value.text if isinstance(value, QuotedString) else _spelled(value, quoted=False)
    url = Url.parse(text)
    is_secret_url = url is not None and bool(url.user or url.query) and "${" not in text
    if is_secret_url or (_may_be_secret(text, names) and not _NO_SECRET.fullmatch(text)):
        return _move_to_environment(text)
    return value


def _spelled(value: Any, *, quoted: bool = True) -> str:
    """Returns a value as Hydra's grammar has it."""
    if isinstance(value, dict):
        keys = (re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", str(name)) for name in value)
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if isinstance(value, str) and quoted:
        value = QuotedString(value, Quote.single)
    if isinstance(value, QuotedString):
        return value.with_quotes()
    return "null" if value is None else str(value)


def _move_to_environment(secret: str) -> str:
    """Puts the secret in a new environment variable, and returns the interpolation that reads it."""
    number = 0
    while f"LDATA_HIDDEN_{number}" in os.environ:
        number += 1
    name = f"LDATA_HIDDEN_{number}"
    os.environ[name] = secret
    return f"${{oc.env:{name}}}"
