"""Promises 2 to 4 with real processes: two ranks compute what one does, and take over from it."""

import json
import math
from functools import partial

import pytest
import torch

from tests.ranks import run_on_two_ranks
from tests.support import assert_same_export, final_weights, metrics_of, run_python

TWO_RANKS = ["trainer=ddp", "trainer.devices=2"]


@pytest.fixture
def settings(trained_recipe, tmp_path, tiny_model):
    """Odd batches, tails of one row, and fewer test rows than ranks."""
    return [
        *trained_recipe.overrides(tmp_path / "data", partial(tiny_model, layers=2)),
        *["data/split=count", "data.split.validation=11", "data.split.test=1", "data.sampler.batch_size=5"],
        *["model.dropout=0", "model.lr=0.03", "optimizer=sgd", "optimizer.schedule=constant", "optimizer.warmup=0"],
        *["trainer.max_epochs=2", "trainer.gradient_clip_val=null"],  # clipping would hide a scale
    ]


def comparable_metrics(run):
    """Perplexity on the scale of a loss: at 60,000, float32 has no fourth decimal."""
    return {name: math.log(value) if "perplexity" in name else value for name, value in metrics_of(run).items()}


def assert_same_run(one, other):
    torch.testing.assert_close(final_weights(one), final_weights(other), rtol=0, atol=1e-5)
    assert comparable_metrics(one) == pytest.approx(comparable_metrics(other), abs=1e-4)
    assert metrics_of(other)["val/rows"] == 11
    assert metrics_of(other)["test/rows"] == 1
    predictions = [[json.loads(file.read_text()) for file in run.glob("predictions.jsonl")] for run in (one, other)]
    assert predictions[0] == predictions[1]


def test_two_ranks_equal_one_also_in_micro_batches_and_sharded(command, trained_recipe, settings, tmp_path):
    assert command(*settings, f"output_dir={tmp_path}/one")[0] == 0
    only_first_weights = ["model.lr=0", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    only_first_weights += ["trainer.limit_test_batches=0"]
    assert command(*settings, f"output_dir={tmp_path}/untrained", *only_first_weights)[0] == 0
    trained, untrained = final_weights(tmp_path / "one"), final_weights(tmp_path / "untrained")
    assert max((trained[name] - untrained[name]).abs().max() for name in trained) > 1e-2

    # Some shares fit these budgets whole, and test_kills.py has two ranks without any.
    in_parts = [*trained_recipe.in_parts, "data.num_workers=1"]
    run_on_two_ranks("train", *settings, *in_parts, f"output_dir={tmp_path}/parts")
    assert_same_run(tmp_path / "one", tmp_path / "parts")
    run_on_two_ranks("train", *settings, *trained_recipe.in_parts, "trainer=fsdp", f"output_dir={tmp_path}/sharded")
    assert_same_run(tmp_path / "one", tmp_path / "sharded")
    assert_same_export(tmp_path / "one/export", tmp_path / "sharded/export")


@pytest.fixture
def resuming(command, settings, tmp_path):
    assert command(*settings, f"output_dir={tmp_path}/whole")[0] == 0
    assert command(*settings, f"output_dir={tmp_path}/resumed", "trainer.max_steps=3")[0] == 0
    return [*settings, f"output_dir={tmp_path}/resumed", "resume=auto"]


@pytest.mark.parametrize("trained_recipe", ["embed_same_task"], indirect=True)
def test_the_command_starts_its_own_ranks_and_speaks_once(resuming, tmp_path):
    # With a flag after the overrides, which Lightning's relaunch of the command must survive.
    output = run_python("-m", "ldata.train", *resuming, *TWO_RANKS, "--config-dir", tmp_path).stdout
    assert output.count("after step 3") == output.count("rows read") == 1
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("trained_recipe", ["embed_same_task"], indirect=True)
def test_local_negatives_give_a_lower_loss(command, settings, tmp_path):
    untrained = [*settings, "model.lr=0", "trainer.max_steps=1", "model.negatives_cross_device=false"]
    untrained += [f"data.source.path={tmp_path}/data/symmetric_sts.jsonl", "data.split.validation=4"]
    assert command(*untrained, f"output_dir={tmp_path}/one")[0] == 0
    run_on_two_ranks("train", *untrained, f"output_dir={tmp_path}/two")
    assert metrics_of(tmp_path / "two")["val/loss"] < metrics_of(tmp_path / "one")["val/loss"] - 0.1


@pytest.mark.parametrize("trained_recipe", ["embed_same_task"], indirect=True)
def test_a_mistake_under_ddp_is_reported_once(trained_recipe, settings, tmp_path):
    arguments = [*settings, *TWO_RANKS, f"output_dir={tmp_path}/out", trained_recipe.too_long]
    errors = run_python("-m", "ldata.train", *arguments, status=2).stderr
    assert errors.count(f"error: {trained_recipe.too_long}") == 1
    assert "Traceback" not in errors


def test_a_length_beyond_the_models_positions_is_refused(command, trained_recipe, settings):
    status, output = command(*settings, trained_recipe.too_long)
    assert (status, f"error: {trained_recipe.too_long} is beyond" in output) == (2, True)
