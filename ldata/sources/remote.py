"""Objects at a URL, through fsspec, and their copies in the cache.

fsspec's own caches are not used: they neither lock, nor keep a broken transfer from being taken for the file.
"""

import contextlib
import glob
import json
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

from ldata.common import cache_layout
from ldata.common.errors import UserError, first_line, warn
from ldata.common.files import atomic_write, digest_of, flush_to_disk, write_json
from ldata.common.urls import Url

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# By scheme, the extra of the ldata package that installs its back end.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_SCHEMES = (*_EXTRAS, "http", "https")
# What each back end says of an object's version, the most telling first.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Last-Modified", "mtime", "created")
# The parameters of a query that sign it, rather than choose an object.
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|sig|signature|expires|(access_)?token|awsaccesskeyid|policy|key-pair-id|s[eptvr]|spr|sk(oid|tid|[tesv])",
    re.I,
)
_FIRST_PAUSE = 0.5  # seconds, doubled for each further retry
_LONGEST_PAUSE = 600  # seconds that a server may ask for
_CLOCK_TICK = 1.1  # seconds after which an HTTP date has certainly moved on
# By back end, the storage option with which it reads a bucket without credentials.
_ANONYMOUS = {"s3": "anon=true", "azure": "anon=true", "gcs": "token=anon"}
_DEEPEST_INDEX = 12  # an index page may link to itself


class Remote:
    """One URL, which may name an object, a folder or a glob.

    Args:
        url: The URL.
        option: The setting that gave it, for messages.
        cache: The folder of all downloads.
        options: The options for fsspec's file system.
        retries: How often a failed request is repeated.
    """

    def __init__(self, url: Url, option: str, cache: Path, options: Mapping[str, Any], retries: int) -> None:
        self.url = url
        self.option = option
        # As in fsspec, those under a scheme's name are for it alone.
        common_options = {name: value for name, value in options.items() if name not in _SCHEMES}
        self._options = common_options | dict(options.get(url.scheme) or {})
        self._retries = retries
        self.is_http = url.scheme in ("http", "https")
        self.cache = cache / _endpoint_key(url, self._options)

    def find(self, depth: int | None = None) -> list["RemoteObject"]:
        """Returns the objects that the URL reaches, at most `depth` folders deep, sorted and without hidden ones."""
        objects = self.retrying(str(self.url), lambda: self._find(depth))
        return sorted(objects, key=lambda item: item.name.parts)

    def check_writable(self) -> None:
        """Raises `UserError` unless an object can be written under the URL."""
        if self.is_http:
            raise UserError(f"{self.option}: {self.url} can only be read. Choose a folder or a bucket.")
        probe = f"{self._root}/.{uuid.uuid4().hex}.tmp"
        self.retrying(str(self.url), lambda: self.filesystem.pipe_file(probe, b""))
        with contextlib.suppress(OSError):  # a bucket may allow writing alone
            self.filesystem.rm_file(probe)

    def put(self, draft: Path, name: str) -> None:
        """Uploads a local file as the object `name` under the URL."""
        self.retrying(f"{self.url}/{name}", lambda: self.filesystem.put_file(str(draft), f"{self._root}/{name}"))

    def remove(self, name: str) -> None:
        """Removes the object `name` under the URL."""
        self.retrying(f"{self.url}/{name}", lambda: self.filesystem.rm_file(f"{self._root}/{name}"))

    def info(self, key: str) -> dict[str, Any]:
        """Returns the back end's current details of an object, such as its type, size and version."""
        self.filesystem.invalidate_cache()
        try:
            return self.filesystem.info(key)
        except FileNotFoundError as error:
            if self.is_http and error.__cause__:  # that back end reports any fault as a missing file
                raise error.__cause__ from None
            raise error from None

    def retrying(self, origin: str, action: Callable[[], Result]) -> Result:
        """Returns the result of `action`, which is tried again after a growing pause whenever it fails.

        The pause is at least as long as the server has asked for.

        Raises `UserError`, naming `origin`, when the retries are used up, or at once if no retry can help.
        """
        _ = self.filesystem  # opened first, so that a failure to open it is not retried
        for attempt in range(self._retries + 1):
            try:
                return action()
            except UserError:
                raise
            except Exception as error:  # each back end has errors of its own
                fault = self._without_secrets(first_line(error))
                self._refuse_if_no_retry_can_help(origin, error, fault)
                if attempt < self._retries:
                    self._pause(origin, _FIRST_PAUSE * 2**attempt, _seconds_asked_for(error))
        raise UserError(
            f"{self.option}: {origin} failed {self._retries + 1} times ({fault}). Check the connection and the room in "
            "data.cache_dir, and run again; finished downloads are kept."
        )

    @cached_property
    def filesystem(self) -> Any:
        """The fsspec file system for the URL. Raises `UserError` if its back end is missing or refuses the options."""
        import fsspec

        scheme = self.url.scheme
        try:
            cls = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            extra = _EXTRAS.get(scheme)
            fix = f"Install it with: pip install 'ldata[{extra}]'" if extra else first_line(error)
            raise UserError(f"{self.option}: the back end for {scheme}:// is missing. {fix}") from None
        except ValueError:
            raise UserError(f"{self.option}: fsspec knows no {scheme}://. Use s3, gs, az or https.") from None
        try:
            options = cls._get_kwargs_from_urls(str(self.url)) | self._options_from_url() | dict(self._options)
            return cls(**options, skip_instance_cache=True)
        except (ValueError, TypeError, AttributeError, OSError) as error:
            fault = self._without_secrets(first_line(error))
            raise UserError(
                f"{self.option}: {self.url} does not open ({fault}). Check data.source.storage_options."
            ) from None

    def _pause(self, origin: str, seconds: float, asked_for: float) -> None:
        if asked_for > _LONGEST_PAUSE:
            raise UserError(
                f"{self.option}: the server of {origin} asks to wait {asked_for:,.0f} seconds. Run again then; "
                "finished downloads are kept."
            ) from None
        if asked_for > seconds:
            log.info("The server of %s asks to wait %.0f seconds", origin, asked_for)
        time.sleep(max(seconds, asked_for))

    def _refuse_if_no_retry_can_help(self, origin: str, error: Exception, fault: str) -> None:
        status = getattr(error, "status", None) or getattr(error, "code", None)  # the latter is gcsfs's
        if isinstance(error, TypeError | AttributeError) and self._options:
            raise UserError(
                f"{self.option}: {origin} does not open with data.source.storage_options ({fault}). Correct "
                "them, or give one to a single back end, as in data.source.storage_options.s3.NAME=VALUE."
            ) from None
        if isinstance(error, FileNotFoundError) or status in (404, 410):
            raise UserError(f"{self.option}: nothing is at {origin}. Correct the URL.") from None
        is_forbidden = isinstance(error, PermissionError) or fault.startswith("Forbidden")  # as gcsfs puts it
        if is_forbidden or status in (401, 403) or "Credentials" in type(error).__name__:
            raise UserError(f"{self.option}: access to {origin} is refused ({fault}). {self._way_in()}") from None

    def _way_in(self) -> str:
        """Returns the advice for a request that was refused."""
        if self.is_http:
            return "Give USER:PASSWORD@ in the URL, or sign it anew if its signature has expired."
        advice = "Give credentials in the environment or in data.source.storage_options."
        if option := _ANONYMOUS.get(_EXTRAS.get(self.url.scheme, "")):
            advice += f" A public bucket needs the option {option} there."
        return advice

    def _options_from_url(self) -> dict[str, Any]:
        """Returns the back end's options for the credentials and the query that the URL holds."""
        user, _, password = map(unquote, self.url.user.partition(":"))
        if self.is_http:
            return self._http_options(user, password)
        back_end = _EXTRAS.get(self.url.scheme)
        if self.url.query and back_end != "azure":
            raise UserError(f"{self.option}: {self.url} takes no query. Use data.source.storage_options.")
        options = {}
        if self.url.user:
            if back_end == "s3":
                options = {"key": user, "secret": password}
            elif back_end == "azure":
                options = {"account_name": user, "account_key": password}
            else:
                options = {"username": user, "password": password}
        if self.url.query:
            options["sas_token"] = self.url.query
        return options

    def _http_options(self, user: str, password: str) -> dict[str, Any]:
        import aiohttp

        # aiohttp's default ends any transfer after five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=120)
        headers = {"Accept-Encoding": "identity"}
        if self.url.user:
            headers["Authorization"] = aiohttp.encode_basic_auth(user, password)
        return {
            "client_kwargs": {"timeout": timeout, "trust_env": True, "headers": headers},
            "simple_links": False,
            "encoded": bool(self.url.query),  # a signed URL must not be spelled in another way
        }

    @property
    def _root(self) -> str:
        """The URL as the back end's key for it."""
        if not self.is_http:
            return self.filesystem._strip_protocol(str(self.url)).rstrip("/")  # noqa: SLF001
        if self.url.query:
            return f"{self.url}?{self.url.query}".replace(" ", "%20")
        return str(self.url)

    def _find(self, depth: int | None) -> list["RemoteObject"]:
        root = self._root
        max_depth = depth or (_DEEPEST_INDEX if self.is_http else None)
        matches = self._matches(root, max_depth)
        names_an_object = root in matches and matches[root]["type"] == "file"
        is_index = names_an_object and self._is_index_page(root, matches[root])
        # In a bucket, an empty object may stand for a folder.
        may_be_folder = names_an_object and not self.is_http and not matches[root]["size"]

        infos: dict[str, Any] = {}
        for key, info in matches.items():
            if is_index or may_be_folder or info["type"] == "directory":
                infos |= self.filesystem.find(f"{key.rstrip('/')}/", maxdepth=max_depth, detail=True)
            else:
                infos[key] = info
        if names_an_object and not is_index and all(key == root for key in infos):
            return [RemoteObject(self, root, matches[root], is_named=True)]

        # A name that starts with a dot is hidden only below the folder that the user has spelled out.
        folder = root.rstrip("/") if root in matches else _folder_of_glob(root)
        infos = {key: info for key, info in infos.items() if key != root and "/." not in key[len(folder) :]}
        if self.is_http:  # an index page says nothing of versions, and has links that sort it
            infos = {key: self.info(key) for key in infos if not re.search(r"[?#]|/$", key)}
        return [RemoteObject(self, key, info) for key, info in infos.items() if not key.endswith("/")]

    def _matches(self, root: str, max_depth: int | None) -> dict[str, Any]:
        """Returns the details of what is at `root`, or else of what it matches as a glob, by key."""
        try:
            matches = {root: self.info(root)}
        except Exception as error:
            is_absent = isinstance(error, FileNotFoundError) or getattr(error, "status", None) == 404
            if not (is_absent and glob.has_magic(self.url.place)):
                raise
            matches = self.filesystem.glob(root, detail=True, maxdepth=max_depth)
        if not matches:
            raise FileNotFoundError
        return matches

    def _is_index_page(self, root: str, info: Mapping[str, Any]) -> bool:
        """Returns whether the object at `root` is a web server's listing of a folder."""
        if info.get("mimetype") != "text/html" or self.url.query:
            return False
        path_on_host = PurePosixPath(self.url.place.partition("/")[2])
        return root.endswith("/") or not path_on_host.suffix

    def _without_secrets(self, text: str) -> str:
        query_values = [value for _, value in parse_qsl(self.url.query)]
        secrets = {*self.url.user.split(":"), self.url.query, *query_values}
        secrets |= {unquote(secret) for secret in secrets}
        for secret in sorted(secrets, key=len, reverse=True):  # the longest first, since it may contain another
            if len(secret) > 5:
                text = text.replace(secret, "***")
        return text


@dataclass
class RemoteObject:
    """One object at a URL, and its copy in the cache.

    Attributes:
        remote: The URL through which it was found.
        key: The back end's name for it.
        info: The back end's details of it.
        is_named: Whether the URL is this very object, rather than a folder or a glob that holds it.
    """

    remote: Remote
    key: str
    info: Mapping[str, Any]
    is_named: bool = False

    @cached_property
    def origin(self) -> str:
        """The object's URL without credentials, for messages."""
        url = Url.parse(self.key)
        if url:
            return f"{url.scheme}://{unquote(url.place)}"
        return f"{self.remote.url.scheme}://{self.key.lstrip('/')}"

    @cached_property
    def name(self) -> PurePosixPath:
        """The host or bucket and the path, as `/HOST/PATH`."""
        parts = self.origin.partition("://")[2].split("/")
        # A key is the server's word, and must not lead out of the cache.
        return PurePosixPath("/", *("_" if part == ".." else part for part in parts))

    @property
    def path(self) -> Path:
        """Where its copy is, once it is downloaded."""
        return cache_layout.download_path(self.remote.cache, self.name)

    @property
    def size(self) -> int | None:
        """Its size in bytes, or None if the server does not say."""
        return self.info.get("size")

    def is_cached(self) -> bool:
        """Returns whether the cache has a whole copy of the current version. If the server names none, it never has."""
        with contextlib.suppress(OSError, ValueError):
            recorded = json.loads(self._record.read_bytes())
            return recorded == self._state_of_copy() and _version_tag(self.info) is not None
        return False

    def download(self, advance: Callable[[int], object]) -> None:
        """Copies the object into the cache unless it is there, and reports the bytes received to `advance`."""
        if _version_tag(self.info) is None:
            self._warn_of_no_version()
        try:
            for folder in (self._record.parent, self.path.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with cache_layout.download_lock(self._record):
                if not self.is_cached():  # another process may have fetched it meanwhile
                    self._replace(advance)
        except OSError as error:
            raise UserError(
                f"Cannot keep {self.origin} in the cache ({error}). Set data.cache_dir to a writable folder."
            ) from None

    def _warn_of_no_version(self) -> None:
        warn(f"The server gives no lasting version of {self.origin}, so it is downloaded for every run.")

    @property
    def _record(self) -> Path:
        return cache_layout.download_record(self.remote.cache, digest_of(self.origin))

    def _state_of_copy(self) -> list[Any]:
        """Returns what the record holds if the copy is current: the object's version, and the copy's size."""
        return [_version(self.info), self.path.stat().st_size]

    def _replace(self, advance: Callable[[int], object]) -> None:
        draft = cache_layout.download_draft(self._record)
        with atomic_write(self.path, draft):
            self.remote.retrying(self.origin, lambda: self._transfer(draft, advance))
            flush_to_disk(draft)
            self._record.unlink(missing_ok=True)  # so that a kill cannot leave the old record with the new copy
        write_json(self._record, self._state_of_copy())

    def _transfer(self, draft: Path, advance: Callable[[int], object]) -> None:
        self.remote.filesystem.get_file(self.key, str(draft), callback=self._progress(advance))
        self._check_unchanged()
        received = draft.stat().st_size
        if self.size is not None and self.size != received:
            raise OSError(f"{received} of its {self.size} bytes arrived")

    def _progress(self, advance: Callable[[int], object]) -> Any:
        """Returns the callback through which the back end reports the bytes received to `advance`."""
        from fsspec.callbacks import Callback, TqdmCallback

        if self.remote.url.scheme == "hf":
            # With any other class, huggingface_hub does without Xet. It reports to the bar rather than to the callback.
            progress = TqdmCallback({"disable": True})
            progress.set_size(self.size)  # which makes the bar
            progress.tqdm.update = advance
        else:
            progress = Callback()
        progress.relative_update = advance
        return progress

    def _check_unchanged(self) -> None:
        """Raises `OSError` if the object now has another version than before its transfer."""
        before = self.info
        try:
            self.info = self.remote.info(self.key)
        except Exception:
            # A signed URL may have expired meanwhile. The copy came in one answer, and is recorded under the version
            # from before, so the next run sees any change.
            if self.remote.is_http:
                return
            raise
        if _version(before) == _version(self.info):
            return
        if self.remote.is_http and before.get("size") == self.size and self._version_keeps_moving():
            self.info = {name: value for name, value in self.info.items() if name not in _VERSIONS}
            self._warn_of_no_version()
        else:
            raise OSError("it changed during the transfer")

    def _version_keeps_moving(self) -> bool:
        """Returns whether the server makes up a version for each answer, as when `Last-Modified` is always now."""
        time.sleep(_CLOCK_TICK)
        later = self.remote.info(self.key)
        return later.get("size") == self.size and _version_tag(later) != _version_tag(self.info)


def _endpoint_key(url: Url, options: Mapping[str, Any]) -> str:
    """Returns a digest of what decides, beside its name, which object a URL leads to.

    Two servers may have a bucket of one name, and a query may choose the object. A new signature does neither.
    """
    client_options = options.get("client_kwargs")
    # False and None give different digests, and the digest names a folder in existing caches.
    client_endpoint = client_options.get("endpoint_url") if isinstance(client_options, Mapping) else False
    endpoint = [
        options.get("endpoint_url"),
        client_endpoint,
        options.get("account_name"),
        os.environ.get("AWS_ENDPOINT_URL"),
    ]
    parameters = parse_qsl(url.query, keep_blank_values=True)
    unsigned_query = [(name, value) for name, value in parameters if not _SIGNATURE.fullmatch(name)]
    return digest_of([url.scheme, endpoint, unsigned_query])


def _seconds_asked_for(error: Exception) -> float:
    """Returns the pause that a failed request's `Retry-After` asks for, in seconds or by a date, and else 0."""
    # aiohttp's errors have the headers themselves, and those of huggingface_hub have the response.
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date else 0


def _folder_of_glob(pattern: str) -> str:
    """Returns the folder above the first wildcard: "bucket/data/part-*/a.jsonl" gives "bucket/data"."""
    before_wildcard = re.split(r"[*?\[]", pattern)[0]
    return before_wildcard.rpartition("/")[0]


def _version(info: Mapping[str, Any]) -> list[Any]:
    return [info.get("size"), _version_tag(info)]


def _version_tag(info: Mapping[str, Any]) -> str | None:
    for name in _VERSIONS:
        if info.get(name):
            return str(info[name]).strip('"')
    return None
