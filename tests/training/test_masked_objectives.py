"""The losses against their plain forms: one text at a time, with the logits of every position."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

import ldata
from ldata.modeling import vocabulary_loss
from ldata.recipes.retromae.model import _decoder_inputs
from tests.support import (
    WORDPIECE,
    corpus_rows,
    embed_rows,
    final_weights,
    hf_tokenizer,
    loss_and_gradients,
    metrics_of,
    own_terms,
    quiet_trainer,
    write_rows,
)

RECIPES = {
    "bert_corpus": (ldata.BertCorpusDataModule, ldata.MaskedLMObjective),
    "retromae": (ldata.RetroMAEDataModule, ldata.RetroMAEObjective),
}
ROWS = corpus_rows(5, sentences=5)


@pytest.fixture
def make(tmp_path, tiny_model):
    def make(recipe, architecture="bert", rows=ROWS, data=None, **options):
        name, (module_class, objective_class) = tiny_model(architecture, head=True), RECIPES[recipe]
        data = {"split": ldata.NoSplit(), "sampler": ldata.SequentialSampler()} | (data or {})
        module = module_class(write_rows(tmp_path / "a.jsonl", rows), name, **data)
        torch.manual_seed(0)
        return module, objective_class(name, module, dropout=0, **options)

    return make


def plain_decoder(objective, sentence, ids, visible):
    """Logits [length, vocabulary] for one text, step by step as the paper has them."""
    model, layer = objective.model, objective.decoder
    block, family = model.base_model.embeddings, model.config.model_type
    if family == "modernbert":
        norm, words, place = block.norm, block.tok_embeddings, torch.zeros(len(ids), 1)
    else:
        positions = torch.arange(len(ids)) + (0 if family == "bert" else model.config.pad_token_id + 1)
        norm, words = block.LayerNorm, block.word_embeddings
        place = block.position_embeddings.weight[positions] + block.token_type_embeddings.weight[0]
    content = torch.cat([sentence[None], norm(words.weight[ids] + place)[1:]])
    queries = norm(sentence + place)
    heads = []
    projected = layer.query(queries), layer.key(content), layer.value(content)
    for query, key, value in zip(
        *(each.chunk(model.config.num_attention_heads, dim=1) for each in projected), strict=True
    ):
        if family == "modernbert":
            theta = model.config.rope_parameters["full_attention"]["rope_theta"]
            query, key = rotated(query, theta), rotated(key, theta)
        scores = query @ key.T / math.sqrt(query.shape[1]) + ~visible * torch.finfo(torch.float32).min
        heads.append(scores.softmax(dim=1) @ value)
    attended = layer.attention_norm(queries + layer.output(torch.cat(heads, dim=1)))
    up, _, down = layer.feed_forward
    states = layer.output_norm(attended + down(F.gelu(up(attended))))
    if family == "modernbert":
        return model.decoder(model.head(states))
    return (model.cls if family == "bert" else model.lm_head)(states)


def rotated(states, theta):
    """Rotary positions: the two halves of a head are complex numbers, each turned at a rate of its own."""
    length, half = len(states), states.shape[1] // 2
    angles = torch.arange(length)[:, None] / theta ** (torch.arange(half) / half)
    turned = torch.complex(*states.chunk(2, dim=1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=1)


def plain_retromae(objective, batch):
    """The logits and labels of the encoder, and of the decoder."""
    encoder, decoder = [], []
    for row, length in enumerate(batch["encoder_attention_mask"].sum(dim=1)):
        output = objective.model(input_ids=batch["encoder_input_ids"][row, None, :length], output_hidden_states=True)
        encoder.append(output.logits[0])
        ids, visible = batch["decoder_input_ids"][row, :length], batch["decoder_attention_mask"][row, :length, :length]
        decoder.append(plain_decoder(objective, output.hidden_states[-1][0, 0], ids, visible))
    is_token = batch["encoder_attention_mask"].bool()
    return {
        "encoder": (torch.cat(encoder), batch["encoder_labels"][is_token]),
        "decoder": (torch.cat(decoder), batch["decoder_labels"][is_token]),
    }


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "albert", "modernbert", "esm"])
@pytest.mark.parametrize("budget", ["auto", 50])
def test_the_masked_lm_loss_and_gradient_are_those_of_transformers(make, architecture, budget):
    module, objective = make("bert_corpus", architecture, micro_batch_tokens=budget)
    batch = module.batch_at(0)
    assert (len(list(objective.loss_terms(batch))) > 1) == (budget == 50)
    expected = loss_and_gradients(objective, [objective.model(**batch).loss])
    torch.testing.assert_close(
        loss_and_gradients(objective, own_terms(objective, batch)), expected, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("architecture", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize(("budget", "compact"), [("auto", False), (50, True)])
def test_the_retromae_loss_gradient_and_metrics_are_those_of_the_plain_form(make, architecture, budget, compact):
    data = {"collator": ldata.RetroMAECollator(compact=compact)}
    module, objective = make("retromae", architecture, data=data, micro_batch_tokens=budget)
    batch = module.batch_at(0)
    plain = plain_retromae(objective, batch | {"decoder_attention_mask": ldata.decoder_attention_mask(batch)})
    losses = {side: F.cross_entropy(*pair) for side, pair in plain.items()}
    expected = loss_and_gradients(objective, [sum(losses.values())])
    torch.testing.assert_close(
        loss_and_gradients(objective, own_terms(objective, batch)), expected, rtol=1e-4, atol=1e-5
    )
    metrics = objective.evaluate(batch)
    for side, (_, labels) in plain.items():
        total, count = metrics[f"{side}_loss"]
        assert count == (labels >= 0).sum()
        assert (total / count).item() == pytest.approx(losses[side].item(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "modernbert"])
def test_the_decoder_sees_neither_its_own_token_nor_a_hidden_one(make, architecture):
    module, objective = make("retromae", architecture, rows=[{"text": "Otters hold hands while they sleep at sea."}])
    batch = module.batch_at(0)
    ids, visible = batch["decoder_input_ids"], batch["decoder_attention_mask"]
    [micro_batch] = objective.token_model().micro_batches(objective.aligned_batch(batch), None)
    sentence, part = torch.randn(1, 16), _decoder_inputs(batch, micro_batch, objective.device)

    def states(ids, sentence=sentence):
        return objective.decoder(
            objective.model.base_model,
            sentence,
            **part | {"ids": ids[0], "wanted": torch.arange(1, ids.shape[1])},
        )

    for column in range(1, ids.shape[1]):
        changed = (states(ids.index_fill(1, torch.tensor(column), 2000)) != states(ids)).any(dim=1)
        assert changed.tolist() == visible[0, 1:, column].tolist()
        assert not changed[column - 1]
    assert (states(ids, -sentence) != states(ids)).any(dim=1).all()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_head_runs_only_at_labels(make, recipe):
    module, objective = make(recipe)
    batch, seen = module.batch_at(0), []
    objective.model.cls.register_forward_hook(
        lambda _, inputs, logits: seen.append((inputs[0].shape[1], logits.numel()))
    )
    list(objective.loss_terms(batch))
    assert seen == [(sum(int((batch[key] >= 0).sum()) for key in batch if key.endswith("labels")), 0)]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("text", "rank"), [("🙂", 0), ("only filler", 1)])
def test_a_batch_without_labels_has_loss_0_and_a_gradient_for_every_weight(make, recipe, text, rank):
    module, objective = make(recipe, rows=[{"text": text}])
    batch = module.batch_at(0, rank=rank, world_size=2)
    loss, gradients = loss_and_gradients(objective, own_terms(objective, batch))
    assert loss == 0
    assert len(gradients) == len(list(objective.parameters()))
    assert not any(gradient.any() for gradient in gradients.values())
    assert all((total, count) == (0, 0) for total, count in objective.evaluate(batch).values())


def test_metrics_are_weighted_by_tokens(make):
    rows = [{"text": "the " * size} for size in (3, 40, 9, 90, 5)]
    data = {"split": ldata.CountSplit(4), "sampler": ldata.SequentialSampler(4, eval_batch_size=1)}
    module, objective = make("bert_corpus", rows=[*rows, *ROWS[:1]], data=data)
    objective.model.cls.predictions.bias.data[hf_tokenizer(WORDPIECE).vocab["the"]] = 4.5  # right about half the time
    batches = list(module.val_dataloader())
    logits = torch.cat([objective.model(**batch).logits[0] for batch in batches])
    labels = torch.cat([batch["labels"][0] for batch in batches])
    ordinary = sum(int((~torch.isin(b["input_ids"], torch.tensor([100, 101, 102]))).sum()) for b in batches)
    expected = {
        "val/loss": F.cross_entropy(logits, labels).item(),
        "val/accuracy": (logits.argmax(dim=1) == labels)[labels >= 0].float().mean().item(),
        "val/mask_share": int((labels >= 0).sum()) / ordinary,
        "val/rows": 4,
    }
    assert 0 < expected["val/accuracy"] < 1
    assert quiet_trainer().validate(objective, module, verbose=False) == [pytest.approx(expected, abs=1e-4)]


def test_a_collator_of_transformers_trains_and_its_filler_has_no_weight(make):
    collator = DataCollatorForLanguageModeling(hf_tokenizer(WORDPIECE), mlm_probability=1.0)
    module, objective = make("bert_corpus", data={"collator": collator})
    batch = module.batch_at(0, rank=1, world_size=2)
    assert (batch["row_ids"] >= 0).tolist() == [True, True, False]
    expected = objective.model(**{key: value[:2] for key, value in batch.items()}).loss
    assert sum(own_terms(objective, batch)).item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 0.02)])
def test_the_chunked_loss_is_cross_entropy(monkeypatch, bias, compiled, dtype, tolerance):
    monkeypatch.setattr(vocabulary_loss, "_CPU_ROWS", 7)
    torch.manual_seed(0)
    projection, features, labels = (
        torch.nn.Linear(8, 11, bias),
        torch.randn(300, 8, requires_grad=True),
        torch.randint(11, (300,)),
    )
    inputs = [features, *projection.parameters()]
    with torch.autocast("cpu", enabled=bool(dtype)), torch.compiler.set_stance(force_backend="aot_eager"):
        ours = vocabulary_loss.summed_loss(features, projection, labels, compiled) / 30
    plain = F.cross_entropy(projection(features), labels, reduction="sum") / 30
    assert ours.dtype == torch.float32
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, inputs)), (plain, *torch.autograd.grad(plain, inputs)), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize(
    ("recipe", "architecture", "overrides", "message"),
    [
        (
            "retromae",
            "distilbert",
            [],
            "is a distilbert model, and RetroMAE's decoder is built for these: bert, roberta",
        ),
        ("bert_corpus", "llama", [f"data.tokenizer.name={WORDPIECE}"], "no masked language model"),
        ("bert_corpus", "llama", [], "has no mask token"),
        ("bert_corpus", "roberta", ["data.max_length=513"], "data.max_length=513 is beyond the 512 positions"),
        ("bert_corpus", "bert", ["data/collator=retromae"], "Use data/collator=token, whole_word or ngram"),
        ("retromae", "bert", ["data/collator=token"], "data.collator.encoder_masking"),
        ("retromae", "bert", ["data.max_length=64"], "data.max_seq_length"),
    ],
)
def test_mistakes_end_with_status_2(command, tiny_model, recipe, architecture, overrides, message):
    status, output = command(f"+data={recipe}", f"model.name={tiny_model(architecture)}", *overrides)
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("bert_corpus", lambda batch: {key: value.numpy() for key, value in batch.items()}, "no tensor 'input_ids'"),
        ("bert_corpus", lambda batch: {key: value[:1] for key, value in batch.items()}, "made 1 rows of 5"),
        ("retromae", lambda batch: batch | {"decoder_attention_mask": None}, "no tensor 'decoder_attention_mask'"),
    ],
)
def test_batches_of_ones_own_are_checked(make, recipe, change, message):
    module, objective = make(recipe)
    collator = module.collator
    module.collator = lambda rows, rng: change(collator(rows, rng))
    with pytest.raises(ldata.UserError, match=message):
        objective.check_trainer(quiet_trainer())


def test_a_wrong_length_is_refused_before_preparing_and_a_foreign_tokenizer_warns(command, tiny_model, tmp_path):
    settings = ["+data=bert_corpus", f"model.name={tiny_model('roberta', head=True)}", "data.cache_dir=cache"]
    with pytest.warns(ldata.DataWarning, match="max_length=600 is beyond the 512 tokens"):
        assert command(*settings, "data.max_length=600")[0] == 2
    assert not (tmp_path / "cache").exists()
    with pytest.warns(ldata.DataWarning, match="probably not the model's own"):
        assert command(*settings, f"data.tokenizer.name={WORDPIECE}", "trainer.max_steps=1")[0] == 0


@pytest.mark.parametrize(("recipe", "precision"), [("bert_corpus", "32-true"), ("retromae", "bf16-mixed")])
def test_random_weights_learn_and_their_export_trains_as_an_embedder(command, tiny_model, tmp_path, recipe, precision):
    # A folder with nothing but a config, whose vocabulary is not the tokenizer's.
    AutoModel.from_pretrained(tiny_model("roberta")).config.save_pretrained(tmp_path / "config")
    write_rows(tmp_path / "a.jsonl", corpus_rows(60, sentences=3))
    settings = [f"+data={recipe}", "data.source.path=a.jsonl", "model.name=config", "model.from_scratch=true"]
    settings += [f"data.tokenizer.name={WORDPIECE}", "data.sampler.batch_size=5", "data.split.validation=0.2"]
    assert command(*settings, "output_dir=before", "model.lr=0", "trainer.max_steps=1")[0] == 0
    assert command(*settings, "output_dir=out", "model.lr=0.1", f"trainer.precision={precision}")[0] == 0
    before, after = metrics_of(tmp_path / "before"), metrics_of(tmp_path / "out")
    assert all(after[name] < before[name] - 2 for name in after if name.endswith("loss"))
    assert after["val/mask_share"] == before["val/mask_share"]
    if recipe == "retromae":
        for stage in ("train", "val"):
            both = after[f"{stage}/encoder_loss"] + after[f"{stage}/decoder_loss"]
            assert after[f"{stage}/loss"] == pytest.approx(both, abs=1e-4)

    export, weights = tmp_path / "out" / "export", final_weights(tmp_path / "out")
    loaded = AutoModelForMaskedLM.from_pretrained(export).state_dict()
    assert all(torch.equal(weight, weights[f"model.{name}"]) for name, weight in loaded.items())
    table = AutoModel.from_pretrained(export).get_input_embeddings().weight
    assert torch.equal(table, weights["model.roberta.embeddings.word_embeddings.weight"])
    assert AutoModel.from_pretrained(export).config.eos_token_id is None  # as in the tokenizer
    assert len(table) == len(AutoTokenizer.from_pretrained(export))
    with pytest.raises(ldata.UserError, match=rf"an export of \+data={recipe}"):
        ldata.Embedder.load(export)

    write_rows(tmp_path / "task.jsonl", embed_rows(8))
    tuning = ["+data=embed_same_task", "data.source.path=task.jsonl", f"model.name={export}", "output_dir=tuned"]
    status, output = command(*tuning, "data/split=none")
    assert (status, "start at random" in output) == (0, False)
    pooling = ldata.Embedder.load(tmp_path / "tuned" / "export")._encoder.pooling
    assert pooling == ("cls" if recipe == "retromae" else "mean")


@pytest.mark.parametrize("experiment", ["fengshen_bert", "bge_retromae"])
def test_the_published_settings_run_with_a_tiny_model(command, tiny_model, tmp_path, experiment):
    write_rows(tmp_path / "a.jsonl", corpus_rows(800))
    settings = ["data.source.path=a.jsonl", f"model.name={tiny_model(head=True)}", "trainer.max_steps=1"]
    assert command(f"+experiment={experiment}", *settings, "output_dir=out")[0] == 0
    assert metrics_of(tmp_path / "out")["train/loss"] > 0
