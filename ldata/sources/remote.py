"""Objects at a URL, through fsspec, and their copies in the cache.

fsspec's own caches are not used: they neither lock, nor keep a broken transfer from being taken for the file.
"""

import contextlib
import glob
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

from filelock import FileLock

from ldata.common.errors import UserError, first_line, warn
from ldata.common.files import digest_of, write_json
from ldata.common.urls import Url

Result = TypeVar("Result")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_SCHEMES = (*_EXTRAS, "http", "https")
# What each back end says of an object's version, the most telling first.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Last-Modified", "mtime", "created")
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|sig|signature|expires|(access_)?token|awsaccesskeyid|policy|key-pair-id|s[eptvr]|spr|sk(oid|tid|[tesv])",
    re.I,
)
_FIRST_PAUSE = 0.5  # seconds, doubled for each further retry
_DEEPEST_INDEX = 12  # an index page may link to itself


class Remote:
    """One URL, which may name an object, a folder or a glob."""

    def __init__(self, url: Url, option: str, cache: Path, options: Mapping[str, Any], retries: int) -> None:
        self.url = url
        self.option = option
        # As in fsspec, those under a scheme's name are for it alone.
        for_all = {name: value for name, value in options.items() if name not in _SCHEMES}
        self._options = options = for_all | dict(options.get(url.scheme) or {})
        self._retries = retries
        self._is_http = url.scheme in ("http", "https")
        # Two servers may have a bucket of one name, and a query may choose the object. A new signature does neither.
        endpoint = [
            options.get("endpoint_url"),
            isinstance(client := options.get("client_kwargs"), Mapping) and client.get("endpoint_url"),
        ]
        endpoint += [options.get("account_name"), os.environ.get("AWS_ENDPOINT_URL")]
        query = [pair for pair in parse_qsl(url.query, keep_blank_values=True) if not _SIGNATURE.fullmatch(pair[0])]
        self.cache = cache / digest_of([url.scheme, endpoint, query])

    def find(self, depth: int | None = None) -> list["RemoteObject"]:
        found = self.retrying(str(self.url), lambda: self._find(depth))
        return sorted(found, key=lambda item: item.name.parts)

    def check_writable(self) -> None:
        if self._is_http:
            raise UserError(f"{self.option}: {self.url} can only be read. Choose a folder or a bucket.")
        probe = f"{self._root}/.{uuid.uuid4().hex}.tmp"
        self.retrying(str(self.url), lambda: self.filesystem.pipe_file(probe, b""))
        with contextlib.suppress(OSError):  # a bucket may allow writing alone
            self.filesystem.rm_file(probe)

    def put(self, draft: Path, name: str) -> None:
        self.retrying(f"{self.url}/{name}", lambda: self.filesystem.put_file(str(draft), f"{self._root}/{name}"))

    def remove(self, name: str) -> None:
        self.retrying(f"{self.url}/{name}", lambda: self.filesystem.rm_file(f"{self._root}/{name}"))

    def info(self, key: str) -> dict[str, Any]:
        self.filesystem.invalidate_cache()
        try:
            return self.filesystem.info(key)
        except FileNotFoundError as error:
            raise error.__cause__ if self._is_http and error.__cause__ else error from None  # it says so of any fault

    def retrying(self, origin: str, action: Callable[[], Result]) -> Result:
        _ = self.filesystem
        for attempt in range(self._retries + 1):
            time.sleep(_FIRST_PAUSE * 2 ** (attempt - 1) if attempt else 0)
            try:
                return action()
            except UserError:
                raise
            except Exception as error:  # each back end has errors of its own
                status, fault = getattr(error, "status", None), self._without_secrets(first_line(error))
                if isinstance(error, TypeError | AttributeError) and self._options:
                    raise UserError(
                        f"{self.option}: {origin} does not open with data.source.storage_options ({fault}). Correct "
                        "them, or give one to a single back end, as in data.source.storage_options.s3.NAME=VALUE."
                    ) from None
                if isinstance(error, FileNotFoundError) or status in (404, 410):
                    raise UserError(f"{self.option}: nothing is at {origin}. Correct the URL.") from None
                if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
                    raise UserError(
                        f"{self.option}: access to {origin} is refused ({fault}). Give credentials in the environment "
                        "or in data.source.storage_options. A public bucket needs the option anon=true there."
                    ) from None
        raise UserError(
            f"{self.option}: {origin} failed {self._retries + 1} times ({fault}). Check the connection and the room in "
            "data.cache_dir, and run again; finished downloads are kept."
        )

    @cached_property
    def filesystem(self) -> Any:
        import fsspec

        scheme = self.url.scheme
        try:
            cls = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            fix = f"Install it with: pip install 'ldata[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else first_line(error)
            raise UserError(f"{self.option}: the back end for {scheme}:// is missing. {fix}") from None
        except ValueError:
            raise UserError(f"{self.option}: fsspec knows no {scheme}://. Use s3, gs, az or https.") from None
        try:
            options = cls._get_kwargs_from_urls(str(self.url)) | self._own_options() | dict(self._options)
            return cls(**options, skip_instance_cache=True)
        except (ValueError, TypeError, AttributeError, OSError) as error:
            fault = self._without_secrets(first_line(error))
            raise UserError(
                f"{self.option}: {self.url} does not open ({fault}). Check data.source.storage_options."
            ) from None

    def _own_options(self) -> dict[str, Any]:
        user, _, password = map(unquote, self.url.user.partition(":"))
        if self._is_http:
            import aiohttp

            # aiohttp's default ends any transfer after five minutes.
            client = {"timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=120), "trust_env": True}
            headers = {"Accept-Encoding": "identity"}
            if self.url.user:
                headers["Authorization"] = aiohttp.encode_basic_auth(user, password)
            signed = bool(self.url.query)  # and so not to be spelled in another way
            return {"client_kwargs": client | {"headers": headers}, "simple_links": False, "encoded": signed}
        kind = _EXTRAS.get(self.url.scheme)
        if self.url.query and kind != "azure":
            raise UserError(f"{self.option}: {self.url} takes no query. Use data.source.storage_options.")
        names = {"s3": ("key", "secret"), "azure": ("account_name", "account_key")}.get(kind or "")
        options = dict(zip(names or ("username", "password"), (user, password), strict=True)) if self.url.user else {}
        return options | ({"sas_token": self.url.query} if self.url.query else {})

    @property
    def _root(self) -> str:
        if self._is_http:
            return f"{self.url}?{self.url.query}".replace(" ", "%20") if self.url.query else str(self.url)
        return self.filesystem._strip_protocol(str(self.url)).rstrip("/")  # noqa: SLF001

    def _find(self, depth: int | None) -> list["RemoteObject"]:
        root, limit = self._root, depth or (_DEEPEST_INDEX if self._is_http else None)
        try:
            matches = {root: self.info(root)}
        except Exception as error:
            is_absent = isinstance(error, FileNotFoundError) or getattr(error, "status", None) == 404
            if not (is_absent and glob.has_magic(self.url.place)):
                raise
            matches = self.filesystem.glob(root, detail=True, maxdepth=limit)
        named = root in matches and matches[root]["type"] == "file"
        is_index = named and matches[root].get("mimetype") == "text/html" and not self.url.query
        is_index = is_index and (root.endswith("/") or not PurePosixPath(self.url.place.partition("/")[2]).suffix)
        is_marker = named and not self._is_http and not matches[root]["size"]  # an empty object may stand for a folder
        if not matches:
            raise FileNotFoundError

        found: dict[str, Any] = {}
        for match, info in matches.items():
            if is_index or is_marker or info["type"] == "directory":
                found |= self.filesystem.find(f"{match.rstrip('/')}/", maxdepth=limit, detail=True)
            else:
                found[match] = info
        if named and not is_index and not found.keys() - {root}:
            return [RemoteObject(self, root, matches[root], is_named=True)]
        given = len(root.rstrip("/") if root in matches else re.split(r"[*?\[]", root)[0].rpartition("/")[0])
        found = {key: info for key, info in found.items() if key != root and "/." not in key[given:]}
        if self._is_http:  # an index page says nothing of versions, and has links that sort it
            found = {key: self.info(key) for key in found if not re.search(r"[?#]|/$", key)}
        return [RemoteObject(self, key, info) for key, info in found.items() if not key.endswith("/")]

    def _without_secrets(self, text: str) -> str:
        values = [*self.url.user.split(":"), self.url.query, *(pair[1] for pair in parse_qsl(self.url.query))]
        for secret in sorted({form for value in values for form in (value, unquote(value))}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 5 else text
        return text


@dataclass
class RemoteObject:
    remote: Remote
    key: str
    info: Mapping[str, Any]
    is_named: bool = False

    @cached_property
    def origin(self) -> str:
        url = Url.parse(self.key)
        return f"{url.scheme}://{unquote(url.place)}" if url else f"{self.remote.url.scheme}://{self.key.lstrip('/')}"

    @cached_property
    def name(self) -> PurePosixPath:
        # A key is the server's word, and must not lead out of the cache.
        return PurePosixPath(
            "/", *("_" if part == ".." else part for part in self.origin.partition("://")[2].split("/"))
        )

    @property
    def path(self) -> Path:
        return self.remote.cache / "files" / self.name.relative_to("/")

    @property
    def size(self) -> int | None:
        return self.info.get("size")

    def is_cached(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            recorded = json.loads(self._record.read_bytes())
            return recorded == [_version(self.info), self.path.stat().st_size] and recorded[0][1] is not None
        return False

    def download(self, advance: Callable[[int], object]) -> None:
        if _version(self.info)[1] is None:
            warn(f"The server gives no version of {self.origin}, so it is downloaded for every run.")
        try:
            for folder in (self._record.parent, self.path.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._record.with_suffix(".lock")):
                if not self.is_cached():  # another process may have fetched it meanwhile
                    self._replace(advance)
        except OSError as error:
            raise UserError(
                f"Cannot keep {self.origin} in the cache ({error}). Set data.cache_dir to a writable folder."
            ) from None

    @property
    def _record(self) -> Path:
        return self.remote.cache / "versions" / f"{digest_of(self.origin)}.json"

    def _replace(self, advance: Callable[[int], object]) -> None:
        draft = self._record.with_suffix(".part")  # one name, so that a killed transfer leaves nothing for long
        try:
            self.remote.retrying(self.origin, lambda: self._transfer(draft, advance))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            self._record.unlink(missing_ok=True)
            draft.replace(self.path)
            write_json(self._record, [_version(self.info), self.path.stat().st_size])
        finally:
            draft.unlink(missing_ok=True)

    def _transfer(self, draft: Path, advance: Callable[[int], object]) -> None:
        from fsspec.callbacks import Callback

        progress = Callback()
        progress.relative_update = advance
        self.remote.filesystem.get_file(self.key, str(draft), callback=progress)
        before, self.info = self.info, self.remote.info(self.key)
        if _version(before) != _version(self.info):
            raise OSError("it changed during the transfer")
        if self.size not in (None, received := draft.stat().st_size):
            raise OSError(f"{received} of its {self.size} bytes arrived")


def _version(info: Mapping[str, Any]) -> list[Any]:
    return [info.get("size"), next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), None)]
