"""`RowObjective` and `TokenObjective` against the plain padded pass of transformers."""

import copy
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from pytorch_lightning.strategies import DDPStrategy
from torch.nn.functional import cross_entropy

import ldata
from ldata.datamodule.lightning_internals import ddp_options
from ldata.objectives.strategies import allow_unused_weights
from tests import kills
from tests.ranks import run_on_two_ranks
from tests.support import (
    corpus_module,
    corpus_rows,
    final_weights,
    instruct_module,
    instruct_rows,
    loss_and_gradients,
    own_terms,
    quiet_trainer,
    shared_tokenizer,
    write_rows,
)


class Sides(ldata.DataModule):
    fields = ("text",)

    def parse(self, row):
        return row["text"]

    def split_key(self, record):
        return record

    def encode(self, records):
        ids = self.tokenizer.framed(self.tokenizer.encode(records), 60)
        return {"ids": ids, "label": [len(text) % 2 for text in records]}

    @ldata.hook
    def row_costs(self, rows):
        return rows["ids"].lengths

    def collate(self, rows, rng):
        return {"inputs": ldata.pad(rows["ids"], self.tokenizer.pad_id), "label": torch.tensor(rows["label"])}


class Classifier(ldata.RowObjective):
    def load_model(self, config):
        config.pad_token_id = self.data.tokenizer.pad_id
        return transformers.AutoModelForSequenceClassification.from_pretrained(config.name_or_path, config=config)

    def measure(self, batch):
        return {"loss": cross_entropy(self.model(**batch["inputs"]).logits, batch["label"], reduction="none")}


@pytest.fixture
def texts(tmp_path):
    return write_rows(tmp_path / "texts.jsonl", corpus_rows(14, sentences=4))


def sides(texts, model):
    return Sides(texts, shared_tokenizer(str(model)), split=ldata.NoSplit(), sampler=ldata.ShuffleSampler(7))


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "modernbert", "chat", "mistral"])
def test_an_unpadded_row_objective_computes_no_padding_and_the_same_gradient(texts, tiny_model, architecture):
    data = sides(texts, model := tiny_model(architecture))
    objective = Classifier(model, data, dropout=0, unpadded=True, micro_batch_tokens=150)
    batch, seen = data.batch_at(0), []
    expected = loss_and_gradients(objective, [objective.measure(batch)["loss"].mean()])
    objective.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    torch.testing.assert_close(
        loss_and_gradients(objective, own_terms(objective, batch)), expected, rtol=1e-3, atol=1e-5
    )
    tokens, mask = objective.backbone().tokens, batch["inputs"]["attention_mask"]
    assert sum(seen) == tokens.computed == tokens.real == mask.sum() < mask.numel()
    assert len(seen) > 1


def test_calls_that_cannot_be_unpadded_run_as_they_are(texts, tiny_model):
    class LeftPadded(Classifier):
        def measure(self, batch):
            batch["inputs"]["attention_mask"][0, 0] = 0 if self.hides_first else 1
            more = {} if self.hides_first else {"position_ids": torch.zeros_like(batch["inputs"]["input_ids"])}
            return super().measure(batch | {"inputs": batch["inputs"] | more})

    data = sides(texts, tiny_model())
    for hides_first in (False, True):
        losses = []
        for unpadded in (False, True):
            torch.manual_seed(0)
            objective = LeftPadded(tiny_model(), data, dropout=0, unpadded=unpadded)
            objective.hides_first = hides_first
            with pytest.warns(ldata.DataWarning, match="runs with its padding") if unpadded else nullcontext():
                losses.append(sum(own_terms(objective, data.batch_at(0))).item())
        assert losses[1] == pytest.approx(losses[0], abs=1e-5)


@pytest.mark.parametrize("architecture", ["albert", "bloom", "bart"])
def test_a_model_that_cannot_run_unpadded_is_refused(texts, tiny_model, architecture):
    with pytest.raises(ldata.UserError, match=r"model.unpadded: \w+ForSequenceClassification gives another result"):
        Classifier(tiny_model(architecture), sides(texts, tiny_model(architecture)), unpadded=True)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("bert", "float32"), ("bert", "bfloat16"), ("chat", "float32"), ("modernbert", "float32")],
)
def test_lora_trains_the_new_head_too_and_the_export_is_the_trained_model(
    texts, tiny_model, tmp_path, architecture, dtype
):
    data = sides(texts, model := tiny_model(architecture))
    options = {"lr": 0.1, "optimizer": ldata.SGD(warmup=0), "unpadded": True}
    objective = Classifier(model, data, lora=ldata.LoRA(frozen_dtype=dtype), **options)
    before = {name: weight.detach().clone() for name, weight in objective.named_parameters()}
    quiet_trainer(max_epochs=2).fit(objective, datamodule=data)
    moved = {name for name, weight in objective.named_parameters() if not torch.equal(weight, before[name])}
    assert moved == {name for name, weight in objective.named_parameters() if weight.requires_grad}
    assert {"lora_" in name for name in moved} == {True, False}
    assert not [name for name in moved if "embed" in name or "base_layer" in name]
    assert {weight.dtype for weight in objective.parameters() if weight.requires_grad} == {torch.float32}
    assert objective.model.get_input_embeddings().weight.dtype == getattr(torch, dtype)

    objective.export(tmp_path / "export")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "export", dtype="float32")
    inputs = data.batch_at(0)["inputs"]
    tolerance = 1e-4 if dtype == "float32" else 0.1
    torch.testing.assert_close(
        exported(**inputs).logits, objective.eval().model(**inputs).logits, rtol=0, atol=tolerance
    )


@pytest.mark.slow
def test_a_row_objective_with_lora_unpadded_and_balanced_resumes_on_two_ranks(texts, tiny_model, command, tmp_path):
    recipe = tmp_path / "configs/data/sides.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text(
        f"# @package _global_\ndefaults:\n  - _base@data\ndata: {{_target_: {__name__}.Sides}}\n"
        f'model: {{_target_: {__name__}.Classifier, name: {tiny_model()}, lr: 0.2, optimizer: "${{optimizer}}"}}\n'
    )
    settings = ["--config-dir", "configs", "+data=sides", f"data.source.path={texts}", "data.sampler.batch_size=5"]
    settings += [
        "model/lora=default",
        "model.unpadded=true",
        *kills.EXACT,
        "optimizer.schedule=constant",
        "optimizer.warmup=0",
    ]
    settings.append("data.tokenizer.cache_dir=hub")  # the tests' shared tokenizer would count as code of the recipe
    status, output = command(*settings, "output_dir=one", "trainer.max_steps=4")
    assert (status, "0.0% padding" in output) == (0, True), output
    assert command(*settings, "output_dir=two", "trainer.max_steps=2")[0] == 0
    assert kills.largest_difference("one", "two") > 1e-3
    run_on_two_ranks("train", *settings, "output_dir=two", "trainer.max_steps=4", "resume=auto")
    assert kills.largest_difference("one", "two") < 1e-5
    assert not [name for name in final_weights("two") if "word_embeddings" in name]


class MaskedObjective(ldata.TokenObjective):
    @ldata.hook
    def load_pretrained(self, config):
        class Renamed(transformers.BertForMaskedLM):
            pass

        return Renamed.from_pretrained(config.name_or_path, config=config, dtype="bfloat16")


@pytest.mark.parametrize("architecture", ["chat", "bloom", "t5", "bert"])
def test_a_token_objective_has_the_loss_and_the_log_probabilities_of_its_model(
    texts, tmp_path, tiny_model, architecture
):
    model = tiny_model(architecture, head=True)
    if architecture == "bert":
        data = corpus_module(texts, str(model))
        objective = MaskedObjective(model, data, micro_batch_tokens=100, dropout=0)
        assert (objective.model.training, objective.model.dtype) == (True, torch.float32)
    else:
        data = instruct_module(write_rows(tmp_path / "rows.jsonl", instruct_rows(6)), str(model), max_length=256)
        objective = ldata.TokenObjective(model, data, micro_batch_tokens=200, dropout=0)
    batch = data.batch_at(0)
    output = objective.model(**{key: value for key, value in batch.items() if key != "row_ids"})
    expected = loss_and_gradients(objective, [output.loss])
    torch.testing.assert_close(
        loss_and_gradients(objective, own_terms(objective, batch)), expected, rtol=1e-3, atol=2e-5
    )

    token_model = objective.token_model()
    with pytest.raises(ldata.UserError, match="align_labels"):
        token_model.micro_batches(batch, None)
    aligned = token_model.align_labels(batch)
    logprobs = -cross_entropy(output.logits.detach().transpose(1, 2), aligned["labels"], reduction="none")
    torch.testing.assert_close(token_model.label_logprobs(aligned, 100), logprobs, rtol=1e-4, atol=1e-4)


def test_the_docs_own_token_loss_is_label_smoothing(tmp_path, tiny_model):
    page = (Path(__file__).parents[2] / "docs/subclassing.md").read_text()
    (tmp_path / "smoothed.py").write_text(page.partition("# smoothed.py")[2].partition("```")[0])
    model = tiny_model("chat", head=True)
    data = instruct_module(write_rows(tmp_path / "rows.jsonl", instruct_rows(4)), str(model), max_length=256)
    objective = runpy.run_path(str(tmp_path / "smoothed.py"))["Smoothed"](model, data, micro_batch_tokens=100)
    batch = data.batch_at(0)
    logits = objective.model(batch["input_ids"], batch["attention_mask"]).logits
    expected = cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), label_smoothing=0.1)
    assert sum(own_terms(objective, batch)).item() == pytest.approx(expected.item(), abs=1e-4)


def test_a_token_objective_takes_batches_under_other_names(texts, tiny_model):
    class NextToken(ldata.TokenObjective):
        @ldata.hook
        def model_batch(self, batch):
            inputs = batch["inputs"]
            return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}

    data = sides(texts, model := tiny_model("chat", head=True))
    objective, trainer = NextToken(model, data), quiet_trainer(max_steps=1)
    trainer.fit(objective, data)
    assert trainer.global_step == 1
    with_filler = data.batch_at(0, rank=1, world_size=2)
    has_label = (objective.aligned_batch(with_filler)["labels"] >= 0).any(dim=1)
    assert has_label.tolist() == (with_filler["row_ids"] >= 0).tolist() == [True, True, True, False]


class Late(Classifier):
    """It logs, and needs what hooks set up just before the first step."""

    def on_train_start(self):
        super().on_train_start()
        self.factor = 2

    def measure(self, batch):
        losses = super().measure(batch)["loss"] * self.factor
        self.log("train/own", losses.mean(), batch_size=1)
        return {"loss": losses}


def test_measure_may_log_and_use_what_later_hooks_set(texts, tiny_model):
    data = sides(texts, tiny_model())
    objective, trainer = Late(tiny_model(), data), quiet_trainer(max_steps=1)
    trainer.fit(objective, data)
    assert trainer.callback_metrics["train/own"] > 0

    strategy = DDPStrategy()
    allow_unused_weights(strategy, objective, lambda: Late(tiny_model(), data).trial_pass(1, 4)[0])
    assert ddp_options(strategy)["find_unused_parameters"]


def test_under_lora_a_checkpoint_keeps_a_subclasss_frozen_weights(texts, tiny_model, tmp_path):
    data = sides(texts, tiny_model())
    objective, trainer = Classifier(tiny_model(), data, lora=ldata.LoRA()), quiet_trainer(max_steps=1)
    objective.average = copy.deepcopy(objective.model.classifier).requires_grad_(False)
    trainer.fit(objective, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]
    assert {f"average.{name}" for name in objective.average.state_dict()} <= saved.keys()
    assert not [name for name in saved if "embeddings" in name]
