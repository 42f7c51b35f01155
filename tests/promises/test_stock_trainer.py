"""The promises under a Trainer with nothing set for ldata's sake."""

import json

import pytest
from pytorch_lightning import Trainer

import ldata
from tests.promises.stock import Recorder
from tests.support import contents, epoch_of, quiet_trainer, row_ids, run_python, toy_module, toy_rows, write_rows


def stream(module, epochs):
    return [
        (step, contents(batch)) for epoch in range(epochs) for step, batch in enumerate(epoch_of(module, epoch=epoch))
    ]


@pytest.mark.parametrize("held_out", [0, 5])
def test_one_process(recipe, source, tmp_path, held_out):
    module, model = recipe.module(source, split=ldata.CountSplit(held_out)), Recorder()
    Trainer(max_epochs=2, default_root_dir=tmp_path).fit(model, module)
    assert model.trained == stream(module, 2)
    assert {row["row_ids"][0] for row in model.validated} == set(row_ids(epoch_of(module, "validation")))
    assert module.report()["rows"]["validation"] == held_out


def test_two_processes_with_fewer_validation_rows_than_ranks(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(17))
    run_python("-m", "tests.promises.stock", path, tmp_path)
    (first, first_validated), (second, second_validated) = (
        json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)
    )
    module = toy_module(path, sampler=ldata.ShuffleSampler(5), split=ldata.CountSplit(1))
    assert [(step, one + other) for (step, one), (_, other) in zip(first, second, strict=True)] == stream(module, 2)
    assert first_validated + second_validated == contents(module.batch_at(0, split="validation")) * 2


def test_overfit_batches_repeats_the_first_batches(recipe, source):
    module, model = recipe.module(source), Recorder()
    quiet_trainer(max_epochs=2, overfit_batches=2).fit(model, module)
    assert model.trained == stream(module, 1)[:2] * 2


def test_a_loader_passed_without_its_data_module_reshuffles(recipe, source):
    module, model = recipe.module(source), Recorder()
    quiet_trainer(max_epochs=2).fit(model, module.train_dataloader())
    assert model.trained == stream(module, 2)
