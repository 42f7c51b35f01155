import errno
import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback

import ldata
from ldata.objectives import schedules
from tests.promises.stock import Recorder
from tests.support import final_weights, metrics_of, quiet_trainer, toy_module, toy_rows, write_rows


class Shifting(Recorder):
    def on_train_epoch_end(self):
        self.weight.data += 1


class Signaller(Callback):
    """Signals at the start of the batch with that number, of training or validation, and notes whole validations."""

    def __init__(self, at, validations):
        self.at, self.validations, self.batches = at, validations, 0

    def count(self, *_):
        self.batches += 1
        if self.batches == self.at:
            signal.raise_signal(signal.SIGUSR1 if self.at % 2 else signal.SIGTERM)

    on_train_batch_start = on_validation_batch_end = count

    def on_validation_start(self, trainer, model):
        self.before = len(model.validated)

    def on_validation_end(self, trainer, model):
        self.validations.append((trainer.global_step, model.validated[self.before :]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val_check_interval": 2},
        {"val_check_interval": 3, "check_val_every_n_epoch": None, "max_epochs": -1, "max_steps": 13},
        {"limit_val_batches": 0},
        {"accumulate_grad_batches": 2},
    ],
)
def test_a_run_that_is_stopped_again_and_again_loses_and_repeats_no_step_and_no_validation(tmp_path, options):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(18))

    def run(every):
        trained, validations, last = [], [], tmp_path / str(every) / "checkpoints/last.ckpt"
        for starts in range(1, 50):
            callbacks = [Signaller(every, validations), ldata.Preemption(), ldata.LastCheckpoint(last.parent.parent)]
            trainer = quiet_trainer(callbacks=callbacks, num_sanity_val_steps=0, **{"max_epochs": 3} | options)
            model, data = Shifting(), toy_module(path, sampler=ldata.ShuffleSampler(3), split=ldata.CountSplit(4))
            try:
                trainer.fit(model, data, ckpt_path=last if last.exists() else None, weights_only=True)
                return trained + model.trained, validations, model.weight.tolist(), starts
            except SystemExit as stop:
                status = stop.code
                trained += model.trained
                ldata.Preemption.teardown(callbacks[1], trainer)
            assert status == 128 + (signal.SIGUSR1 if every % 2 else signal.SIGTERM)
        raise AssertionError("it never ends")

    *whole, _ = run(0)
    for every in range(2, 9):
        *stopped, starts = run(every)
        assert stopped == whole, every
        assert starts > 1


@pytest.mark.parametrize("stop", [4, 5])  # before a validation, and at an epoch's end, just after the rate fell
def test_the_runner_ends_with_the_same_bits_and_schedule_after_a_signal(train, tmp_path, monkeypatch, stop):
    settings = ["trainer.max_epochs=2", "trainer.val_check_interval=1", "monitor=val/loss", "optimizer.warmup=0"]
    settings += ["optimizer.schedule=plateau", "optimizer.patience=0", "model.lr=0.3"]
    monkeypatch.setattr(schedules, "_PLATEAU_THRESHOLD", 1)  # so that each validation lowers the rate
    train(*settings, "output_dir=whole")
    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", lambda number, handler: handlers.update({number: handler}) or signal.SIG_DFL)
        handlers = {}
        patch.setattr(
            ldata.EmbedObjective,
            "on_train_batch_start",
            lambda self, *_: handlers[signal.SIGTERM](signal.SIGTERM, None) if self.global_step == stop - 1 else None,
        )
        assert f"SIGTERM stopped the run after step {stop}. It is saved" in train(*settings, status=143)
    assert f"after step {stop}" in train(*settings, "resume=auto")
    torch.testing.assert_close(final_weights(tmp_path / "out"), final_weights(tmp_path / "whole"), rtol=0, atol=0)
    assert metrics_of(tmp_path / "out") == metrics_of(tmp_path / "whole")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: os.truncate(path, 1000), Path.unlink])
def test_resume_auto_takes_the_newest_whole_checkpoint(train, tmp_path, damage):
    train("callbacks.checkpoint.every_n_steps=2")
    whole, last = final_weights(tmp_path / "out"), tmp_path / "out/checkpoints/last.ckpt"
    damage(last)
    assert "holds a run" in train(status=2)
    if damage is Path.unlink:  # as after a kill between two renames
        assert "previous.ckpt, after step 4" in train("resume=auto")
    else:
        assert "last.ckpt" in train(f"resume={last}", status=2)
        with pytest.warns(ldata.DataWarning, match="passes over .*last.ckpt, which is damaged"):
            assert "previous.ckpt, after step 4" in train("resume=auto")
        damage(last), damage(last.with_name("previous.ckpt"))
        assert "only damaged checkpoints" in train("resume=auto", status=2)
        if damage is flip_a_byte:
            damage(last)
    if last.stat().st_size > 1000:
        torch.testing.assert_close(final_weights(tmp_path / "out"), whole, rtol=0, atol=0)


def test_a_full_disk_leaves_the_last_checkpoint_and_export_whole(train, tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("out/[ce][hx]*/**/*") if path.is_file()}

    def fill(*arguments):
        arguments[-1].write(b"half") if hasattr(arguments[-1], "write") else write_rows(arguments[-1] / "half", [])
        raise OSError(errno.ENOSPC, "No space left on device")

    train()
    before = files()
    for owner, name, more in ((torch, "save", ["trainer.max_epochs=2"]), (ldata.EmbedObjective, "export", [])):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fill)
            assert "No space left on device" in train("resume=auto", *more, status=2)
        assert files() == before
        assert not list(tmp_path.glob("out/.*"))
