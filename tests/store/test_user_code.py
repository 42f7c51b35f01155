"""What a subclass's store key follows, what it warns of, and how a checkpoint outlives a change of that key."""

import importlib
import multiprocessing
import sys
import warnings
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import singledispatch
from operator import itemgetter
from string import Template

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import ldata
from ldata.pipeline import pipeline
from ldata.store import processes
from tests.letter_models import letter_tokenizer
from tests.support import ToyDataModule, contents, toy_module, toy_rows, write_rows

CODE = "code of parse, split_key and encode"


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.jsonl", toy_rows(4))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into a folder, and imports `Mine` from its `own.recipe` as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("own", "helpers")]:
            del sys.modules[name]

    def load(files, folder="project"):
        forget()
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module("own.recipe").Mine

    yield load
    forget()


def recipe(body, top="", members=""):
    return f"""
import ldata
from tests.support import ToyDataModule
{top}
class Mine(ToyDataModule):
    def parse(self, row):
        {body}(row["text"])
{members}
"""


def cleaner(word):
    return f"def clean(text):\n    return '{word} ' + text\n"


def naming(value):
    class Mine(ToyDataModule):
        def parse(self, row):
            return row["text"] if self.table is not None else ""

    Mine.table = value
    return Mine


def store_of(module):
    return ldata.pipeline_of(module).store.folder


@pytest.mark.parametrize(
    ("helper", "top", "body"),
    [
        ("helpers.py", "", "from helpers import clean; return clean"),
        ("helpers.py", "", "import helpers as tools; return tools.clean"),
        ("helpers/text.py", "", "import helpers.text; return helpers.text.clean"),
        ("helpers/text.py", "", "from helpers import text; return text.clean"),
        ("helpers/text.py", "import helpers.text", "return helpers.text.clean"),
        ("own/text.py", "", "from .text import clean; return clean"),
        ("own/text.py", "", "from . import text; return text.clean"),
    ],
)
def test_editing_an_imported_helper_prepares_the_data_again(project, path, helper, top, body):
    def first_batch(word):
        module = toy_module(path, project({"own/recipe.py": recipe(body, top), helper: cleaner(word)}))
        return contents(module.batch_at(0)), store_of(module)

    red, stone, red_again = first_batch("red"), first_batch("stone"), first_batch("red")
    assert red[0] != stone[0]
    assert red == red_again


@dataclass(slots=True)
class Slotted:
    word: str


def inheriting(word):
    class Base:
        def clean(self):
            return word

    return type("Cleaner", (Base,), {})()


def with_method(base, name="clean"):
    def make(word):
        namespace = {"base": base, "__name__": __name__}
        exec(f"class Own(base):\n    def {name}(self, text):\n        return '{word}'", namespace)
        return namespace["Own"]()

    return make


def dispatching(word):
    clean = singledispatch(lambda text: text)
    clean.register(str, lambda text: word)
    return clean


@pytest.mark.parametrize(
    "make",
    [
        *[with_method(dict), with_method(tuple), with_method(str), with_method(object, "__getitem__"), dispatching],
        lambda word: defaultdict(lambda: word),
        lambda word: np.vectorize(lambda text: word),
        lambda word: pd.DataFrame({"word": ["a", word], "tags": [["x"], []]}),
        lambda word: pd.DataFrame({word: [1]}),
        lambda word: pd.Series([1], index=[word]),
        lambda word: pd.Index([word]),
        lambda word: pa.table({"word": [word]}),
        lambda word: torch.tensor(list(word.encode())),
        lambda word: {"nested": deque([word])},
        lambda word: Namespace(word=word),
        lambda word: range(ord(word[1])),
        lambda word: ldata.Tokenizer(letter_tokenizer(f"<{word}>")),
        itemgetter,
        Template,
        Slotted,
        inheriting,
    ],
)
def test_the_content_of_a_named_object_is_part_of_the_key(path, make):
    with warnings.catch_warnings(action="error", category=ldata.DataWarning):
        red, row, red_again = (store_of(toy_module(path, naming(make(word)))) for word in ("red", "row", "red"))
    assert red == red_again != row


def test_an_object_that_cannot_be_followed_is_warned_of_until_a_setting_stands_for_it(path):
    cls = naming([torch.nn.Linear(1, 1)])
    with pytest.warns(ldata.DataWarning, match=r"Mine .*`table`.*Linear.*encoding_settings"):
        store_of(toy_module(path, cls))
    cls.encoding_settings = lambda self: {"table": "weights of May"}
    with warnings.catch_warnings(action="error", category=ldata.DataWarning):
        store_of(toy_module(path, cls))


def test_libraries_and_loggers_are_neither_imported_nor_warned_of_nor_part_of_the_key(project, path, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    body = "\n        ".join(
        ["if row is None:", "    import wave, absent", "log.debug(np.log, self.split)", "return str.strip"]
    )
    cls = project({"own/recipe.py": recipe(body, "import logging, numpy as np; log = logging.getLogger('own')")})
    with warnings.catch_warnings(action="error", category=ldata.DataWarning):
        settings = toy_module(path, cls).state_dict()["settings"]
    assert "wave" not in sys.modules
    assert [name for name in settings if "parse" in name] == [CODE]


def test_what_was_stored_before_imports_were_followed_still_serves(project, path, monkeypatch):
    cls = project({"own/recipe.py": recipe("from helpers import clean; return clean"), "helpers.py": cleaner("red")})
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "code_settings", lambda *_, new=pipeline.code_settings: {CODE: new(*_)[CODE]})
        earlier = toy_module(path, cls)
        state = earlier.state_dict()
    path.rename(aside := path.with_name("aside"))
    with pytest.warns(ldata.DataWarning, match="cannot tell whether"):
        assert store_of(toy_module(path, cls)) == store_of(earlier)
    aside.rename(path)
    later = toy_module(path, cls)
    later.load_state_dict(state)
    assert store_of(later) != store_of(earlier)


def test_a_stated_version_carries_a_checkpoint_over_a_move_and_never_serves_stale_tokens(project, path):
    def module(folder, version=None, word="red"):
        members = f"    @ldata.hook\n    def code_version(self):\n        return {version!r}"
        text = recipe("assert __file__; from helpers import clean; return clean", members=members)
        return toy_module(path, project({"own/recipe.py": text, "helpers.py": cleaner(word)}, folder))

    unversioned = module("here").state_dict()
    digest = unversioned["settings"][CODE]
    with pytest.raises(ldata.UserError, match=f'(?s)moved.*def code_version.*return "{digest}"'):
        module("there").load_state_dict(unversioned)
    module("there", digest).load_state_dict(unversioned)

    versioned = module("here", 1).state_dict()
    module("there", 1).load_state_dict(versioned)
    for other in (2, None):
        with pytest.raises(ldata.UserError, match=f'{CODE}: was "1"'):
            module("here", other).load_state_dict(versioned)
    assert contents(module("here", 1).batch_at(0)) != contents(module("here", 1, "stone").batch_at(0))


@pytest.fixture
def spawning(monkeypatch):
    """Processes are spawned, from a main module that has no file, as in a notebook on macOS."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    yield main
    multiprocessing.set_start_method(before, force=True)


def test_a_class_that_spawned_processes_cannot_import_is_named(spawning, path):
    spawning.Mine = type("Mine", (ToyDataModule,), {"__module__": "__main__"})
    for cls, cause in ((spawning.Mine, "Mine is defined in a notebook"), (naming(1), "local object")):
        with pytest.raises(ldata.UserError, match=f"{cause}.*data.num_proc=1"):
            toy_module(path, cls, num_proc=2).prepare_data()
        with pytest.raises(ldata.UserError, match=f"{cause}.*data.num_workers=0"):
            next(iter(toy_module(path, cls, num_workers=1).train_dataloader()))


def test_a_spawned_process_that_fails_to_start_is_not_taken_for_one_without_memory(spawning, tmp_path):
    spawning.__file__ = str(tmp_path / "script.py")
    (tmp_path / "script.py").write_text("raise SystemExit(1)")
    with pytest.raises(ldata.UserError, match=r"could not start.*__main__"):
        list(processes.in_order(max, [1], 2, lambda count: None))
