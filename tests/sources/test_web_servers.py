"""Servers whose URLs expire, whose versions never stand still, or that ask for a pause or refuse."""

import http.server
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import pytest

import ldata
from ldata.sources import remote

CONTENT = b'{"text": "a"}\n'


@pytest.fixture
def site(monkeypatch):
    """A server with one file. `site.answer()` gives each request's status and headers, and `site.pauses` the waits."""
    site = SimpleNamespace(transfers=0, requests=0, pauses=[], answer=None, content=CONTENT)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests += 1
            status, headers = site.answer()
            self.send_response(status)
            for name, value in ({"Content-Length": len(site.content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                site.transfers += status == 200
                self.wfile.write(site.content)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=site.pauses.append, time=lambda: 1000))
    site.url = f"http://127.0.0.1:{server.server_address[1]}/a.jsonl?sig=dummy"
    yield site
    server.shutdown()
    server.server_close()


def read(url, **options):
    return [row for item in ldata.Source(url, **options).scan().inputs for _, row in item.all_rows()]


@pytest.mark.parametrize("refusal", [400, 403, 404])
def test_a_url_that_expires_during_its_transfer_is_downloaded_once(site, refusal):
    site.answer = lambda: (refusal if site.transfers else 200, {"ETag": "1"})
    assert (read(site.url), site.transfers) == ([{"text": "a"}], 1)
    site.answer = lambda: (200, {"ETag": "1"})
    assert (read(site.url.replace("dummy", "renewed")), site.transfers) == ([{"text": "a"}], 1)


@pytest.mark.parametrize("header", ["Last-Modified", "ETag"])
def test_a_version_that_is_new_in_every_answer_counts_as_none(site, header):
    site.answer = lambda: (200, {header: formatdate(site.requests, usegmt=True)})
    with pytest.warns(ldata.DataWarning, match="downloaded for every run"):
        assert (read(site.url), site.transfers) == ([{"text": "a"}], 1)
    site.content = CONTENT.replace(b"a", b"b")
    assert (read(site.url), site.transfers) == ([{"text": "b"}], 2)


def test_a_real_change_of_the_date_alone_is_still_fetched_again(site):
    def answer():
        site.content = CONTENT.replace(b"a", b"b") if site.transfers else CONTENT
        return 200, {"Last-Modified": formatdate(min(site.transfers, 1), usegmt=True)}

    site.answer = answer
    assert (read(site.url), site.transfers) == ([{"text": "b"}], 2)


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("status", "value", "pause"),
    [
        (429, "7", 7),
        (503, formatdate(1030, usegmt=True), 30),
        (503, time.asctime(time.gmtime(1030)), 30),
        (429, "?", 0),
    ],
)
def test_a_server_gets_the_pause_that_it_asks_for(site, status, value, pause, is_listed):
    def answer():
        is_served = site.pauses or (is_listed and site.requests == 1)
        return (200, {"ETag": "1"}) if is_served else (status, {"Retry-After": value})

    site.answer = answer
    assert (read(site.url), site.pauses) == ([{"text": "a"}], [pause])


def test_a_pause_of_hours_is_reported_rather_than_waited_for(site):
    site.answer = lambda: (429, {"Retry-After": "7200"})
    with pytest.raises(ldata.UserError, match="asks to wait 7,200 seconds"):
        read(site.url)
    assert not site.pauses


class HttpError(Exception):
    """As gcsfs raises it."""

    code = 401


@pytest.mark.parametrize(
    ("scheme", "error", "advice"),
    [
        ("gs", HttpError("Anonymous caller, 401"), "token=anon"),
        ("gs", OSError("Forbidden: b/bucket/o"), "token=anon"),
        ("s3", PermissionError("Access Denied"), "anon=true"),
        ("az", PermissionError("Access Denied"), "anon=true"),
    ],
)
def test_a_refusal_names_the_back_ends_own_option_for_a_public_bucket(monkeypatch, site, scheme, error, advice):
    class Refusing(fsspec.AbstractFileSystem):
        def info(self, path):
            raise error

    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda scheme: Refusing)
    with pytest.raises(ldata.UserError, match=f"is refused.*{advice}"):
        read(f"{scheme}://bucket/a.jsonl", storage_options={"endpoint_url": site.url})
    assert not site.pauses
