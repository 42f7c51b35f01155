import json

import pytest

from ldata.sources import inputs


@pytest.fixture
def small_parts(monkeypatch):
    return lambda: monkeypatch.setattr(inputs, "PART_BYTES", 500)


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    """The (process, text) of each row parsed since the last call."""
    log = tmp_path / "parsed.log"
    monkeypatch.setenv("PARSE_LOG", str(log))

    def take():
        lines = log.read_text().splitlines()
        log.unlink()
        return list(map(json.loads, lines))

    return take
