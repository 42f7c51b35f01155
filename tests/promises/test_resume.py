"""Promise 2: resuming is exact, and a checkpoint of another run is refused.

The loader reads loop counters that Lightning does not document. This matrix is what lets its version range be widened.
"""

import pytest
import torch
from pytorch_lightning import Callback

import ldata
from tests.promises.stock import Recorder
from tests.support import ToyDataModule, quiet_trainer, toy_module, toy_rows, write_rows

EPOCHS = 3
MATRIX = {
    "plain": {},
    "no validation": {"limit_val_batches": 0},
    "validation within epochs": {"val_check_interval": 2},
    "validation across epochs": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "accumulation 2": {"accumulate_grad_batches": 2},
    "accumulation 4": {"accumulate_grad_batches": 4},
    "limit_train_batches": {"limit_train_batches": 3},
    "max_steps": {"max_epochs": -1, "max_steps": 13},
    "both limits": {"max_steps": 99, "limit_val_batches": 0},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
}


class SaveEverywhere(Callback):
    """Saves at each batch end, validation end and epoch end, outside accumulation windows."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, model, moment):
        if moment == "epoch" or not trainer.fit_loop._should_accumulate():
            path = self.folder / f"{len(self.saved)}-{moment}.ckpt"
            trainer.save_checkpoint(path, weights_only=False)
            self.saved.append((path, len(model.trained)))

    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")


def fit(module, folder=None, checkpoint=None, estimates_steps=False, **options):
    model, saver = Recorder(estimates_steps), SaveEverywhere(folder)
    trainer = quiet_trainer(callbacks=[saver] if folder else [], **{"max_epochs": EPOCHS} | options)
    trainer.fit(model, module, ckpt_path=checkpoint, weights_only=True)
    return model, saver.saved


@pytest.fixture
def toy(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(16))  # five steps an epoch, the last one short
    defaults = {"sampler": ldata.ShuffleSampler(3), "split": ldata.CountSplit(2)}
    return lambda **options: toy_module(path, **defaults | options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "plain" else pytest.mark.slow) for name in MATRIX]
)
def test_every_checkpoint_resumes_exactly(toy, tmp_path, name):
    options = MATRIX[name]
    whole, saved = fit(toy(num_workers=2), tmp_path, **options)
    assert len(saved) > EPOCHS
    # Workers would prefetch from step 0 if asking for the run's length started them. Forking one is slow, so that is
    # tried at every fifth checkpoint, over the whole matrix.
    cases = [(checkpoint, 0) for checkpoint in saved] + [(checkpoint, 1) for checkpoint in saved[1::5]]
    for (path, done), workers in cases:
        resumed, _ = fit(toy(num_workers=workers), None, path, estimates_steps=workers > 0, **options)
        assert resumed.trained == whole.trained[done:], path.name
        assert torch.equal(resumed.weight, whole.weight), path.name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "no validation", "accumulation 2", "max_steps"])
def test_resuming_twice(toy, tmp_path, name):
    whole, saved = fit(toy(), tmp_path, **MATRIX[name])
    for first, done in (item for item in saved if item[1] in (4, 5)):  # around an epoch's end, where Lightning slips
        _, saved_again = fit(toy(), tmp_path / first.stem, first, **MATRIX[name])
        for second, done_since in saved_again:
            resumed, _ = fit(toy(), None, second, **MATRIX[name])
            assert resumed.trained == whole.trained[done + done_since :], (first.name, second.name)
            assert torch.equal(resumed.weight, whole.weight)


def test_each_recipe_resumes_without_building_an_earlier_batch(recipe, source, tmp_path):
    whole, saved = fit(recipe.module(source), tmp_path, max_epochs=2)
    path, done = saved[-5]
    module, built = recipe.module(source), []
    collate = module.collate
    module.collate = lambda rows, rng: built.append(rows) or collate(rows, rng)
    resumed, _ = fit(module, None, path, max_epochs=2)
    assert resumed.trained == whole.trained[done:]
    assert len(built) == len(resumed.trained) > 0


class Renamed(ToyDataModule):
    pass


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed: was 42, is now 1"),
        ({"sampler": ldata.ShuffleSampler(4)}, "data.sampler.batch_size: was 3, is now 4"),
        ({"sampler": ldata.SequentialSampler(3)}, 'data.sampler: was "ShuffleSampler"'),
        ({"split": ldata.CountSplit(2, seed=5)}, "data.split.seed: was 0, is now 5"),
        ({"max_example_num_per_dataset": 9}, "data.max_example_num_per_dataset: was null"),
        ({"cls": Renamed}, "another data module class than Renamed"),
    ],
)
def test_other_settings_are_refused_by_name(toy, tmp_path, change, named):
    _, saved = fit(toy(), tmp_path, max_epochs=1)
    with pytest.raises(ldata.UserError, match="init_from") as refusal:
        fit(toy(**change), None, saved[1][0])
    assert named in str(refusal.value)


def test_other_data_is_refused_for_training_but_can_be_evaluated(toy, tmp_path):
    _, saved = fit(toy(), tmp_path, max_epochs=1)
    write_rows(tmp_path / "a.jsonl", toy_rows(16)[::-1])
    with pytest.raises(ldata.UserError, match=r"data.source\[a\]: was"):
        fit(toy(), None, saved[1][0])
    model = Recorder()
    quiet_trainer().validate(model, toy(), ckpt_path=saved[1][0])
    assert len(model.validated) == 2


def test_a_newer_checkpoint_format_is_refused(toy):
    with pytest.raises(ldata.UserError, match=r"format 2.*Upgrade"):
        toy().load_state_dict(toy().state_dict() | {"format": 2})
