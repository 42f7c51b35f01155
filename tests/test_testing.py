"""Subclasses that are broken on purpose fail the check, which says why."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ldata
from ldata.sampling.splits import Split
from ldata.testing import check_datamodule
from tests.support import ToyDataModule, toy_module, toy_rows, write_rows


def collating(extra):
    def collate(self, rows, rng):
        return ToyDataModule.collate(self, rows, rng) | {"extra": torch.as_tensor(extra(self, rows))}

    return {"collate": collate}


def encoding(extra):
    return {"encode": lambda self, records: ToyDataModule.encode(self, records) | {"extra": extra(self, records)}}


def planning(split, change):
    class Changed:
        def __init__(self, plan):
            self.plan = plan

        def __len__(self):
            return len(self.plan)

        def row_ids(self, epoch, step):
            return change(self.plan.row_ids(epoch, step))

    def plan(self, name, tasks):
        return (Changed if name == split else lambda own: own)(ToyDataModule.plan(self, name, tasks))

    return {"plan": plan}


def counting(self, rows):
    self.calls = getattr(self, "calls", 0) + 1
    return [self.calls] * len(rows)


def with_vocabulary(self, *arguments, **options):
    ToyDataModule.__init__(self, *arguments, **options)
    self.vocabulary = {}


def numbered(self, texts):
    return [self.vocabulary.setdefault(text, len(self.vocabulary)) for text in texts]


class ByTurns(Split):
    def assign(self, keys, published):
        return np.arange(len(keys)) % 2


BROKEN = [
    (collating(lambda _, rows: torch.rand(len(rows))), "PyTorch's global generator.*draw from rng"),
    (collating(lambda _, rows: np.random.rand(len(rows))), "NumPy's global generator"),  # noqa: NPY002
    (collating(lambda _, rows: [random.random() for _ in rows]), "Python's global generator"),
    (collating(lambda _, rows: np.random.default_rng().random(len(rows))), "generator or clock of its own"),
    (collating(counting), "another 'extra' the second time"),
    (collating(lambda _, rows: np.arange(len(rows))), "rank 1 of 2, 'extra'.*rows.positions"),
    (collating(lambda _, rows: np.roll(rows["ids"].lengths + rows.ids, 1)), "'extra'.*rows.global_batch"),
    (collating(lambda _, rows: len(rows)), "rank 0 of 2, 'extra'"),
    (encoding(lambda _, texts: [hash((text, 1)) % 99 for text in texts]), r"its 'extra' from .*hash\(\)"),
    (encoding(lambda _, texts: [random.random() for _ in texts]), "Preparing rows draws.*draw at random in collate"),
    (encoding(lambda _, texts: [sorted(texts).index(text) for text in texts]), "'extra' depends on the records"),
    (encoding(lambda self, texts: self.tokenizer.pretrained(texts)["input_ids"]), r"\[MASK\] in a row's 'text'"),
    (planning("train", lambda ids: np.random.permutation(ids)), "train plan draws from NumPy's"),  # noqa: NPY002
    (planning("train", lambda ids: np.arange(40)), "train plan has .* rows of other splits"),
    (planning("validation", lambda ids: ids[:3]), "validation plan leaves out 4 of 10 rows"),
    (collating(lambda _, rows: [random.random() < 1e-9] * len(rows)), "batch at step 0 draws from Python's"),
    ({"unpack": lambda _, row: random.sample([row], 1)}, "Preparing rows draws from Python's"),
    ({"__init__": with_vocabulary} | encoding(numbered), "'extra' depends on the records that are prepared"),
    ({"val_dataloader": ToyDataModule.train_dataloader}, "val_dataloader does not yield the validation batches"),
    ({"train_dataloader": lambda self: DataLoader(range(3))}, "cannot resume"),
    ({"state_dict": lambda self: ToyDataModule.state_dict(self) | {"own": np.int64(3)}}, "state_dict does not load"),
]


@pytest.fixture
def make(tmp_path):
    path, defaults = write_rows(tmp_path / "a.jsonl", toy_rows(40)), {"sampler": ldata.ShuffleSampler(5)}
    return lambda cls=ToyDataModule, **more: toy_module(path, cls, **defaults | {"split": ldata.CountSplit(10)} | more)


@pytest.mark.parametrize(("hooks", "explanation"), BROKEN, ids=[explanation for _, explanation in BROKEN])
def test_a_fault_is_explained(make, hooks, explanation):
    with pytest.raises(AssertionError, match=f"(?s)^Mine breaks.*{explanation}") as failure:
        check_datamodule(make(type("Mine", (ToyDataModule,), hooks)))
    assert str(failure.value).count("\n- ") == 1


def test_a_split_that_leaks_is_found(tmp_path):
    with pytest.raises(AssertionError, match="3 keys are in both the train and the validation split"):
        check_datamodule(toy_module(toy_rows(3) * 2, split=ByTurns()))


def test_looking_across_rows_in_the_right_way_passes_and_leaves_the_generators_alone(make):
    def neighbours(_, rows):
        return np.roll(rows.global_batch["ids"].lengths, 1)[rows.positions]

    state = torch.get_rng_state(), random.getstate()
    with pytest.warns(UserWarning, match="Spawned workers"):
        check_datamodule(make(type("Mine", (ToyDataModule,), collating(neighbours))))
    assert (torch.equal(torch.get_rng_state(), state[0]), random.getstate()) == (True, state[1])


@dataclass
class Padded:
    ids: torch.Tensor


class Unusual(ToyDataModule):
    def collate(self, rows, rng):
        ids = ldata.pad(rows["ids"], 0)["input_ids"]
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        return {"positions": positions, "pair": (ids, ids > 0), "width": ids.shape[1], "own": Padded(ids)}


def test_what_follows_from_padding_alone_is_no_fault(make):
    assert check_datamodule(make(Unusual)) is None
