import gc
import logging
import sys
import warnings
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

import ldata
from ldata import train
from ldata.runner import cli
from ldata.text.tokenizer import Tokenizer
from tests import tiny_models
from tests.support import shared_tokenizer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
_UNCHANGING = set()
# All at once, so that no recipe is first imported while `command` has replaced `ldata.Tokenizer`.
_PUBLIC = [getattr(ldata, name) for name in ldata.__all__]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks the million objects of the imports


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LDATA_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model with random weights and a real tokenizer; with `head`, of a language model."""

    @cache
    def make(architecture="bert", head=False, layers=None):
        folder = tiny_models.write(tmp_path_factory.mktemp(architecture), architecture, head, layers)
        _UNCHANGING.add(str(folder))
        return folder

    return make


def _tokenizer(name, **options):
    """Setting one up is half the time of a small run, so runs share those of the tiny models."""
    return shared_tokenizer(name) if name in _UNCHANGING and not any(options.values()) else Tokenizer(name, **options)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, which spares its imports. Returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setitem(vars(ldata), "Tokenizer", _tokenizer)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(logging.getLogger("ldata"), "handlers", [])

    def run(*arguments, main=train.main, choices=None, **options):
        monkeypatch.setattr(sys, "argv", ["ldata", *map(str, arguments)])
        try:
            cli.run(main, choices, **options)
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run
