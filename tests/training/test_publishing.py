"""The model card, as the Hub's own library reads it, and pushing to a stand-in for the Hub on loopback."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import yaml

from ldata import export
from tests.support import metrics_of


class Hub(BaseHTTPRequestHandler):
    """Asks for every file within the commit itself."""

    def do_GET(self):
        self.answer([{"type": "file", "path": path, "size": 1, "oid": "0" * 40} for path in self.server.files])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Bearer hf_dummy" and "validate" not in self.path:
            self.answer({"error": "Invalid token"}, 401)
        elif self.path == "/api/repos/create":
            self.server.created.append(json.loads(body))
            self.answer({"url": f"{self.server.url}/lab/model"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        elif "/commit/" in self.path:
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    self.server.files[entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                elif entry["key"] == "deletedFile":
                    del self.server.files[entry["value"]["path"]]
            self.answer({"commitUrl": f"{self.server.url}/lab/model/commit/{'1' * 40}", "commitOid": "1" * 40})
        else:
            self.answer({})

    def answer(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tiny_model):
    tiny_model()  # its tokenizer comes from the real cache
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.created = f"http://127.0.0.1:{server.server_port}", []
        server.files = {"model-00001-of-00002.safetensors": b"old", "LICENSE": b"kept"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setattr(huggingface_hub.constants, name, True)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        yield server
        server.shutdown()


def test_the_card_has_data_metrics_and_settings_without_credentials(train, command, tmp_path):
    train("trainer.max_steps=1", "data.source.storage_options.secret=hunter22")
    card = huggingface_hub.ModelCard.load(tmp_path / "out/export/README.md")
    assert (card.data.library_name, card.data.base_model) == ("sentence-transformers", None)  # a folder is no Hub id
    assert "| task | 20 | 4 | 0 |" in card.text
    assert f"| val/loss | {metrics_of(tmp_path / 'out')['val/loss']} |" in card.text
    assert yaml.safe_load(re.search(r"(?s)````yaml(.*)````", card.text)[1])["model"]["lr"] == 0.01
    assert "hunter22" not in card.content

    exporting = ["init_from=out/checkpoints/last.ckpt", "output_dir=again", "data.source.storage_options.secret=x"]
    status, output = command(*exporting, main=export.main, run_from="init_from")
    assert status == 0, output
    assert "lr: 0.01" in (tmp_path / "again/export/README.md").read_text()


def test_the_export_is_pushed_on_request_to_a_private_repository(train, hub, tmp_path, monkeypatch):
    train("trainer.max_steps=1", "output_dir=unasked")
    assert not hub.created
    train("trainer.max_steps=1", "push_to_hub=lab/model")
    assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
    folder = tmp_path / "out/export"
    exported = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert hub.files == exported | {"LICENSE": b"kept"}
    assert b"val/loss" in hub.files["README.md"]

    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "set HF_TOKEN" in train("push_to_hub=lab/model", "output_dir=refused", status=2)
    assert not (tmp_path / "refused/checkpoints").exists()
