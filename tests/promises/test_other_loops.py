"""The promises hold in a user's own code, whichever way it runs the loader."""

import multiprocessing
import warnings

import lightning
import pytest
import torch

import ldata
from tests.support import contents, epoch_of, row_ids, toy_module, toy_rows, write_rows


def test_every_recipe_passes_the_check_for_subclasses(recipe, source):
    with warnings.catch_warnings(action="error"):
        assert ldata.testing.check_datamodule(recipe.module(source, split=ldata.CountSplit(5, 3))) is None


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("embed_same_task", ["data.collator.padding_side=left", "data.collator.shuffle_ratio=0.5"]),
        ("retromae", ["data.collator.compact=true"]),
        ("instruct", ["data/collator=stream", "data.max_length=128"]),
        ("instruct", ["model.name=google-t5/t5-small"]),
        ("summarize", ["data/task=tldr", "data.all_fields=true"]),
    ],
)
def test_so_do_their_other_forms(name, overrides):
    assert ldata.testing.check_datamodule(ldata.from_config(name, [*overrides, "data.sampler.batch_size=5"])) is None


@pytest.fixture
def toy(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(16))
    return lambda **options: toy_module(path, sampler=ldata.ShuffleSampler(3), split=ldata.CountSplit(2), **options)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.zeros(())), [], []

    def on_after_batch_transfer(self, batch, index):
        return batch | {"mine": batch["row_ids"].tolist()}

    def training_step(self, batch):
        self.trained += batch["mine"]
        return self.weight**2

    def validation_step(self, batch):
        self.validated += batch["mine"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_the_trainer_of_the_lightning_package_fits_and_resumes(toy, tmp_path):
    def fit(checkpoint=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=7)
        lightning.Trainer(callbacks=[saver], max_epochs=3, **quiet).fit(
            model := Model(), toy(**options), ckpt_path=checkpoint
        )
        return model

    batches = [batch for epoch in range(3) for batch in epoch_of(toy(), epoch=epoch)]
    assert (fit().trained, fit(tmp_path / "step=7.ckpt").trained) == (row_ids(batches), row_ids(batches[7:]))
    assert fit().validated == row_ids(epoch_of(toy(), "validation")) * 3
    with pytest.raises(ldata.UserError, match="seed: was 42"):
        fit(tmp_path / "step=7.ckpt", seed=1)


@pytest.mark.parametrize("start", [0, 3, 5, 12])
def test_fabric_goes_on_from_a_start_step(toy, start):
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(toy().train_dataloader(start_step=start))
    batches = [batch for epoch in range(start // 5 + 2) for batch in epoch_of(toy(), epoch=epoch)]
    assert row_ids([*loader, *loader]) == row_ids(batches[start:])


def test_a_spawned_worker_gives_the_same_batches(toy):
    loader = toy(num_workers=1).train_dataloader(start_step=2)
    loader.multiprocessing_context = multiprocessing.get_context("spawn")
    assert list(map(contents, loader)) == list(map(contents, epoch_of(toy())[2:]))


def test_a_loader_that_is_made_before_the_trainer_can_be_remade_by_it(toy):
    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
    lightning.Trainer(max_epochs=2, overfit_batches=1, limit_val_batches=0, **quiet).fit(
        model, toy().train_dataloader()
    )
    assert model.trained == 2 * toy().batch_at(0)["row_ids"].tolist()
