"""What a subclass gets beside the data module's first seven hooks."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from pytorch_lightning import LightningModule
from transformers import AutoModel

import ldata
from tests import kills
from tests.ranks import run_on_two_ranks
from tests.support import (
    WORDPIECE,
    ToyDataModule,
    embed_module,
    embed_module_over,
    embed_rows,
    epoch_of,
    final_weights,
    own_terms,
    quiet_trainer,
    shared_tokenizer,
    toy_rows,
    write_embed_mix,
    write_rows,
)


def toy(cls, tmp_path, rows=None, **options):
    options = {"split": ldata.HashSplit(validation=0.3), "sampler": ldata.ShuffleSampler(4)} | options
    return cls(write_rows(tmp_path / "rows.jsonl", rows or toy_rows(30)), shared_tokenizer(WORDPIECE), **options)


def test_a_collator_knows_its_epoch_and_step_also_in_a_worker_after_a_resume(tmp_path):
    class Clocked(ToyDataModule):
        def collate(self, rows, rng):
            return {"at": (rows.epoch, rows.step, rows.global_step)}

    data = toy(Clocked, tmp_path, num_workers=1)
    steps = data.steps_per_epoch()
    loader = data.train_dataloader(start_step=2 * steps - 2)
    seen = [tuple(batch["at"]) for batch in [*loader, *loader][:3]]
    assert seen == [(1, steps - 2, 2 * steps - 2), (1, steps - 1, 2 * steps - 1), (2, 0, 2 * steps)]
    assert data.batch_at(1, split="validation", epoch=3)["at"] == (0, 1, 0)


def test_row_costs_balance_the_ranks_of_a_users_recipe(tmp_path):
    class Balanced(ToyDataModule):
        @ldata.hook
        def row_costs(self, rows):
            return rows["ids"].lengths

    def heaviest_over_mean(cls):
        rows = [{"text": f"{index} " + "word " * (index * index % 61)} for index in range(64)]
        data = toy(cls, tmp_path, rows, split=ldata.NoSplit(), sampler=ldata.ShuffleSampler(64))
        shares = [data.batch_at(0, rank=rank, world_size=4)["row_ids"].numpy() for rank in range(4)]
        assert sorted(np.concatenate(shares)) == list(range(64))
        tokens = np.array([ldata.pipeline_of(data).prepared.read("ids", share).lengths.sum() for share in shares])
        return tokens.max() / tokens.mean()

    assert heaviest_over_mean(Balanced) < 1.02 < heaviest_over_mean(ToyDataModule)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rows, count: np.full((len(rows), count), 3), "an index outside a row's negatives"),
        (lambda rows, count: np.full((len(rows), count), -1), "an index outside a row's negatives"),
        (lambda rows, count: np.zeros(len(rows), int), r"int64 \[4\], rather than signed integers \[4, 7\]"),
        (lambda rows, count: np.zeros((len(rows), count)), r"float64 \[4, 7\]"),
    ],
)
def test_negatives_that_a_row_does_not_have_are_refused(tmp_path, draw, message):
    @dataclass(frozen=True)
    class Careless(ldata.ContrastiveCollator):
        @ldata.hook
        def draw_negatives(self, rows, rng, count):
            return draw(rows, count)

    with pytest.raises(ldata.UserError, match=f"Careless.draw_negatives gave {message}"):
        embed_module_over(tmp_path, embed_rows(4, negatives=3), collator=Careless()).batch_at(0)


def test_a_loss_that_is_not_for_each_query_is_refused(tmp_path, tiny_model):
    class Averaged(ldata.EmbedObjective):
        @ldata.hook
        def loss_per_query(self, embedded):
            return embedded.scores.loss.mean()

    data = embed_module_over(tmp_path, embed_rows(4))
    with pytest.raises(ldata.UserError, match=r"Averaged.loss_per_query gave the shape \[\] for 4 queries"):
        list(own_terms(Averaged(tiny_model(), data), data.batch_at(0)))


class OwnEmbedder(LightningModule):
    def __init__(self, name, data):
        super().__init__()
        self.model = AutoModel.from_pretrained(name).train()
        self.evaluator = ldata.RetrievalEvaluator(data)

    def embed(self, inputs):
        hidden = self.model(**inputs).last_hidden_state
        return torch.nn.functional.normalize((hidden * inputs["attention_mask"][..., None]).sum(dim=1))

    def validation_step(self, batch, index):
        pass

    def on_validation_epoch_end(self):
        self.log_dict(self.evaluator.score(self, self.embed))


def test_a_users_lightning_module_gets_the_retrieval_metrics_of_the_shipped_objective(tmp_path, tiny_model):
    sets = {"other": write_rows(tmp_path / "other.jsonl", embed_rows(12, tag="other", prompt=None))}
    source = write_rows(tmp_path / "task.jsonl", embed_rows(60, prompt=None))
    data = embed_module(source, split=ldata.HashSplit(validation=0.4), eval=sets, use_special_tokens=False)
    module = OwnEmbedder(tiny_model(), data)
    [own] = quiet_trainer().validate(module, datamodule=data, verbose=False)
    [shipped] = quiet_trainer().validate(ldata.EmbedObjective(tiny_model(), data), datamodule=data, verbose=False)
    assert list(own) != []
    assert sorted(own) == sorted(module.evaluator.metric_names())
    assert own == pytest.approx({name: shipped[f"val/{name}"] for name in own})
    assert 0 < own["task/ndcg@10"] < 1
    assert own["other/ndcg@10"] != own["task/ndcg@10"]
    assert module.evaluator.score(module.model, module.embed) == pytest.approx(own)  # with no trainer, and dropout off

    with pytest.raises(ldata.UserError, match=r"gave \[\d+, \d+, 16\] for \d+ texts"):
        module.evaluator.score(module, lambda inputs: module.model(**inputs).last_hidden_state)


def test_the_preview_takes_a_numpy_mask(tmp_path):
    data = toy(ToyDataModule, tmp_path)
    batch, rows = data.batch_at(0), ldata.pipeline_of(data).rows_at("train", 0, 0)
    batch["inputs"]["attention_mask"] = batch["inputs"]["attention_mask"].numpy()
    assert [len(view.texts[0].ids) for view in data.view_batch(batch, rows)] == rows["ids"].lengths.tolist()


class LearnedTemperature(ldata.EmbedObjective):
    def __init__(self, name, data, **options):
        super().__init__(name, data, **options)
        self.temperature = torch.nn.Parameter(torch.tensor(self.temperature))

    @ldata.hook
    def loss_per_query(self, embedded):
        logits = embedded.queries @ embedded.candidates.T / self.temperature
        logits = logits.masked_fill(~embedded.is_candidate, -torch.inf)
        losses = torch.nn.functional.cross_entropy(logits, embedded.targets, reduction="none")
        torch.testing.assert_close(logits.argmax(dim=1) == embedded.targets, embedded.scores.solved)
        # This would be 0 / 0 for filler.
        return losses * embedded.groups.present.sum(dim=1) / embedded.groups.present.sum(dim=1)


def test_infonce_over_the_candidates_is_the_shipped_loss_in_every_type_of_task(tmp_path, tiny_model):
    data = embed_module(write_embed_mix(tmp_path / "mix", rows=5), train_group_size=4)
    own, shipped = (
        cls(tiny_model(), data, dropout=0, temperature=0.2) for cls in (LearnedTemperature, ldata.EmbedObjective)
    )
    own.encoder.load_state_dict(shipped.encoder.state_dict())
    for batch in epoch_of(data):
        assert sum(own_terms(own, batch)).item() == pytest.approx(sum(own_terms(shipped, batch)).item(), abs=1e-5)


@pytest.mark.slow
def test_a_learned_temperature_resumes_on_two_ranks_with_filler(tmp_path, tiny_model, command):
    path = write_rows(tmp_path / "rows.jsonl", embed_rows(8, prompt=None))  # batches of 7 and 1
    settings = ["+data=embed_same_task", f"data.source.path={path}", f"model.name={tiny_model()}", "data/split=none"]
    settings += [f"model._target_={__name__}.LearnedTemperature", "model.temperature=0.5", "data.sampler.batch_size=7"]
    settings += [*kills.EXACT, "optimizer.schedule=constant", "optimizer.warmup=0", "model.lr=0.05"]
    assert command(*settings, "output_dir=one", "trainer.max_steps=4")[0] == 0
    assert command(*settings, "output_dir=two", "trainer.max_steps=1")[0] == 0
    run_on_two_ranks("train", *settings, "output_dir=two", "trainer.max_steps=4", "resume=auto")
    assert kills.largest_difference("one", "two") < 1e-5
    assert abs(final_weights("one")["temperature"] - 0.5) > 1e-4
