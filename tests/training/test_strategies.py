"""Strategies that would change the result, weights without a gradient, and ranks that fail."""

import os
import signal

import pytest
import torch
import transformers
from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import ldata
from ldata.objectives.strategies import check_strategy
from ldata.runner import checkpoints
from tests import support
from tests.ranks import Job, run_on_two_ranks
from tests.support import final_weights, quiet_trainer, write_rows
from tests.tiny_models import SIZE, WINDOWED

DDP = "pytorch_lightning.strategies.DDPStrategy"


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: DDPStrategy(static_graph=True), "static_graph"),
        (lambda: DDPStrategy(ddp_comm_hook=powerSGD_hook.powerSGD_hook), "ddp_comm_hook"),
        (lambda: DDPStrategy(model_averaging_period=4), "model_averaging_period"),
        (ModelParallelStrategy, "ModelParallelStrategy"),
    ],
)
def test_a_strategy_that_changes_the_result_is_refused(make, named):
    with pytest.raises(ldata.UserError, match=named):
        check_strategy(make())


def test_it_is_refused_as_an_object_in_the_config_and_in_a_users_own_trainer(train, tmp_path, tiny_model):
    assert "static_graph" in train(f"++trainer.strategy={{_target_: {DDP}, static_graph: true}}", status=2)
    data = support.embed_module(tmp_path / "task.jsonl")
    objective = ldata.EmbedObjective(tiny_model(), data)
    exact = DDPStrategy(gradient_as_bucket_view=True, ddp_comm_hook=default_hooks.allreduce_hook)
    objective.check_trainer(quiet_trainer(strategy=exact))
    with pytest.raises(ldata.UserError, match="static_graph"):
        objective.check_trainer(quiet_trainer(strategy=DDPStrategy(static_graph=True)))


def test_a_multimodal_model_trains_on_text_under_ddp_as_on_one_rank(command, tmp_path):
    tokenizer = support.hf_tokenizer(support.CHAT)
    text = WINDOWED | {"vocab_size": len(tokenizer), "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(text_config=text, vision_config=SIZE | {"image_size": 32})
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    settings = ["+data=instruct", f"data.source.path={write_rows(tmp_path / 'a.jsonl', support.instruct_rows(12))}"]
    settings += ["model.name=model", "data/split=none", "data.sampler.batch_size=4", "data.max_length=120"]
    settings += ["optimizer=sgd", "model.lr=0.1"]
    assert command(*settings, "output_dir=one")[0] == 0
    run_on_two_ranks("train", *settings, "output_dir=two")
    torch.testing.assert_close(final_weights("two"), final_weights("one"), atol=1e-5, rtol=1e-4)


class OneFailsAndOneWaits(Callback):
    """Rank 0 waits as it would in an NCCL collective, which unlike gloo's does not notice that a peer has gone."""

    def __init__(self, how):
        self.how = how

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step < 2:
            return
        while trainer.global_rank == 0:
            signal.pause()
        if self.how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("The test's own failure.")


@pytest.mark.parametrize(("how", "status"), [("raises", 1), ("killed", -signal.SIGKILL)])
def test_a_failing_rank_ends_one_that_would_wait_for_it(tmp_path, tiny_model, how, status):
    settings = ["+data=bert_corpus", f"data.source.path={write_rows(tmp_path / 'a.jsonl', support.corpus_rows(40))}"]
    settings += [f"model.name={tiny_model(head=True)}", "data.sampler.batch_size=4", f"output_dir={tmp_path}/out"]
    settings.append(f"+callbacks.fail={{_target_: tests.training.test_strategies.OneFailsAndOneWaits, how: {how}}}")
    with Job("train", [settings] * 2, tmp_path / "log") as job:
        assert job.statuses() == [1, status]
    log = (tmp_path / "log").read_text()
    assert "rank 0 stops, since another rank has failed" in log
    assert ("The test's own failure." in log) == (how == "raises")


def test_a_checkpoint_that_the_first_rank_has_verified_is_not_read_again(train, tmp_path, monkeypatch):
    train("trainer.max_steps=1")
    found = checkpoints.find_resume("auto", tmp_path / "out")
    monkeypatch.delattr(checkpoints, "is_whole")
    assert checkpoints.find_resume("auto", tmp_path / "out", is_verified=True) == found
    assert checkpoints.find_resume(str(found), tmp_path / "out", is_verified=True) == found
