"""An S3 server and an HTTP server on loopback, which count transfers and can break them midway."""

import functools
import http.server
import logging
import threading
import uuid
from dataclasses import dataclass, field

import pytest

from ldata.sources import remote


@dataclass
class Traffic:
    transfers: list = field(default_factory=list)
    listings: int = 0
    to_break: int = 0
    during_transfer: object = None
    requests: list = field(default_factory=list)

    def body(self, name, content):
        self.transfers.append(name.rpartition("/")[2].partition("?")[0])
        if action := self.during_transfer:
            self.during_transfer = None
            action()
        is_broken, self.to_break = self.to_break > 0, max(self.to_break - 1, 0)
        return content[: len(content) // 2] if is_broken else content


@dataclass
class Bucket:
    url: str
    options: dict
    put: object
    delete: object
    traffic: Traffic


@pytest.fixture(autouse=True)
def _nothing_but_loopback(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": str(tmp_path / "no config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no credentials"),
        "MOTO_S3_DEFAULT_MAX_KEYS": "3",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


def serve(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}"


@pytest.fixture
def s3():
    import boto3
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    traffic, app = Traffic(), create_backend_app("s3")

    def watched(environment, start_response):
        answer = b"".join(app(environment, start_response))
        if "list-type" in environment["QUERY_STRING"]:
            traffic.listings += "continuation-token" in environment["QUERY_STRING"]
        elif environment["REQUEST_METHOD"] == "GET":
            answer = traffic.body(environment["PATH_INFO"], answer)
        return [answer]

    server = make_server("127.0.0.1", 0, watched, threaded=True)
    options = {"endpoint_url": serve(server)}
    client, name = boto3.client("s3", **options), uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    yield Bucket(
        f"s3://{name}",
        options,
        lambda key, content: client.put_object(Bucket=name, Key=key, Body=content),
        lambda key: client.delete_object(Bucket=name, Key=key),
        traffic,
    )
    server.shutdown()
    server.server_close()


@pytest.fixture
def web(tmp_path):
    traffic, root = Traffic(), tmp_path / "served"

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            traffic.requests.append((self.path, self.headers["Authorization"]))
            if status := {"forbidden": 403, "down": 503}.get(self.path.split("/")[1]):
                return self.send_error(status)
            return super().send_head()

        def copyfile(self, source, target):
            content = source.read()
            target.write(content if self.path.endswith("/") else traffic.body(self.path, content))

        def log_message(self, *arguments):
            pass

    def put(key, content):
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(content)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root))
    yield Bucket(serve(server), {}, put, lambda key: (root / key).unlink(), traffic)
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["s3", "web"])
def bucket(request):
    return request.getfixturevalue(request.param)
