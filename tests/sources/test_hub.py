"""Datasets, files and models of the Hub, against a stand-in for it on loopback."""

import hashlib
import http.server
import json
import re
import shutil
import socket
import threading
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest
from huggingface_hub import HfFileSystem, hf_api, hf_file_system

import ldata
from ldata.common.urls import Url
from ldata.sources import hf_datasets
from ldata.sources.remote import Remote
from tests.letter_models import letter_tokenizer

OLD, NEW, UNSEEN = "a" * 40, "b" * 40, "c" * 40
COMMITS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
CARD = b"""---
dataset_info:
  features:
  - {name: text, dtype: large_string}
---
"""


def files_at(commit):
    files = {"README.md": CARD}
    for split in ("train", "validation", "test"):
        files[f"{split}.jsonl"] = json.dumps({"text": f"{split} {commit[0]}"}).encode() + b"\n"
    return files


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the dataset `team/notes`, and notes in `server.fetched` which files are downloaded."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        parts = re.fullmatch(r"(?:/api)?/datasets/team/notes(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path)
        if not parts:
            return self.answer(404, error="RepoNotFound")
        kind, revision, name = parts.groups()
        commit = COMMITS.get(revision or "main")
        if commit is None:
            return self.answer(404, error="RevisionNotFound")
        files = files_at(commit)
        if kind in (None, "revision"):
            return self.answer(200, json.dumps({"id": "team/notes", "sha": commit}).encode())
        if kind == "tree" and not name:
            entries = [
                {"type": "file", "path": file, "size": len(content), "oid": commit, **self.server.file_details}
                for file, content in files.items()
            ]
            return self.answer(200, json.dumps(entries).encode())
        if name not in files:
            return self.answer(404, error="EntryNotFound", commit=commit)
        if self.command == "GET" and name != "README.md":
            self.server.fetched.add(name)
        return self.answer(200, files[name], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, content=b"", error="", commit=""):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched, server.file_details = set(), {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_address[1]}"
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was looked up")
        return look_up(host, *arguments, **options)

    def set_offline(is_offline=True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", is_offline)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name, value in {"HF_ENDPOINT": endpoint, "HF_TOKEN": "dummy", "HF_HUB_DISABLE_TELEMETRY": "1"}.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    for name, value in {
        "HF_ENDPOINT": endpoint,
        "HF_DATASETS_CACHE": tmp_path / "datasets",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "datasets/downloads",
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,
    }.items():
        monkeypatch.setattr(datasets.config, name, value)
    # Each library has one client, which keeps the endpoint that it was made with.
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    set_offline(False)
    HfFileSystem.clear_instance_cache()
    yield SimpleNamespace(fetched=server.fetched, file_details=server.file_details, set_offline=set_offline)
    HfFileSystem.clear_instance_cache()
    server.shutdown()
    server.server_close()


def texts(revision=None, **options):
    listing = ldata.HubSource("team/notes", revision=revision, **options).scan()
    return [row["text"] for item in listing.inputs for _, row in item.all_rows()]


def test_a_pinned_revision_is_that_one_offline_too_or_is_refused(hub):
    old, new = ["test a", "train a", "validation a"], ["test b", "train b", "validation b"]
    assert [texts("v1"), texts(OLD), texts()] == [old, old, new]
    hub.set_offline()
    assert [texts("v1"), texts(OLD), texts(NEW), texts()] == [old, old, new, new]
    with pytest.raises(ldata.UserError, match=f"revision={UNSEEN}.*cache has only.*{NEW}"):
        texts(UNSEEN)


def test_a_cache_that_datasets_itself_has_filled_serves_only_its_own_revision(hub):
    datasets.load_dataset("team/notes", revision="v1")
    hub.set_offline()
    assert texts("v1") == texts(OLD) == ["test a", "train a", "validation a"]
    for other in ("main", NEW):
        with pytest.raises(ldata.UserError, match=f"revision={other}"):
            texts(other)


def test_only_the_named_splits_are_fetched_and_they_are_those_of_the_whole(hub, tmp_path):
    def content(splits):
        return {name: [file.read_bytes() for file in hf_datasets.files_of(rows)] for name, rows in splits.items()}

    with pytest.raises(ldata.UserError, match=r"no 'dev'\. Choose from: train, validation, test"):
        hf_datasets.open_hub("team/notes", None, "v1", ["dev"])
    named = content(hf_datasets.open_hub("team/notes", None, "v1", ["test"]))
    assert hub.fetched == {"test.jsonl"}
    hub.set_offline()
    assert content(hf_datasets.open_hub("team/notes", None, "v1", ["test"])) == named
    hub.set_offline(False)
    shutil.rmtree(tmp_path / "datasets")
    # Equal files have equal digests, which stores and checkpoints go by.
    assert named == {"test": content(hf_datasets.open_hub("team/notes", None, "v1"))["test"]}


def test_a_source_fetches_only_its_splits(hub):
    assert texts(splits="validation") == ["validation b"]
    assert hub.fetched == {"validation.jsonl"}


def test_a_model_is_not_taken_from_another_commit_offline(hub, tmp_path):
    repository = tmp_path / "hub/models--team--model"
    letter_tokenizer().save_pretrained(repository / "snapshots" / NEW)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(NEW)
    hub.set_offline()
    assert ldata.Pretrained("team/model", NEW).find_file("tokenizer.json").parent.name == NEW
    assert ldata.Pretrained("team/model", OLD).find_file("tokenizer.json") is None
    with pytest.raises(ldata.UserError, match="Check its revision"):
        ldata.Tokenizer("team/model", revision=OLD).encode(["a"])


@pytest.mark.parametrize("has_xet", [True, False])
def test_a_file_of_the_hub_comes_through_xet_and_reports_its_progress(hub, tmp_path, monkeypatch, has_xet):
    content = files_at(NEW)["train.jsonl"]

    def xet_get(*, incomplete_path, _tqdm_bar, **options):
        incomplete_path.write_bytes(content)
        _tqdm_bar.update(len(content))

    hub.file_details["xetHash"] = "d" * 64
    monkeypatch.setattr(hf_file_system, "is_xet_available", lambda: has_xet)
    monkeypatch.setattr(hf_file_system, "xet_get", xet_get)
    [item] = Remote(Url.parse("hf://datasets/team/notes/train.jsonl"), "path", tmp_path, {}, 0).find()
    progress = []
    item.download(progress.append)
    assert (item.path.read_bytes(), sum(progress)) == (content, len(content))
    assert hub.fetched == (set() if has_xet else {"train.jsonl"})
