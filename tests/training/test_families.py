"""Promise 9 across model families: the loss is the model's own, and the export is the trained model."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ldata
from ldata.modeling import Backbone, CausalLM, Seq2SeqLM, check_length, load_language_model
from ldata.modeling.probes import check_is_causal
from tests.ranks import run_on_two_ranks
from tests.support import loss_and_gradients, own_terms, quiet_trainer, write_rows

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
from family_census import EQUAL, EQUAL_ALONE, TEXTS, verdicts
from tiny_families import TOKENS, byte_tokenizer, write_tiny_model

AUXILIARY = ", with an auxiliary loss"
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in TEXTS]
NO_PACKS = "refused"
IS_OLDEST = transformers.__version__.startswith("5.17.")
# The oldest transformers that ldata supports has other code for these families.
IN_OLDEST = {
    "causal/gpt_oss": [EQUAL + AUXILIARY, NO_PACKS],
    "causal/afmoe": [EQUAL, NO_PACKS],
    "causal/deepseek_v32": [EQUAL] * 2,
    "seq2seq/switch_transformers": [EQUAL],  # its own loss does not heed output_router_logits in the config
}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    write_tiny_model("causal", "mixtral", folder, num_hidden_layers=2, router_aux_loss_coef=1.0)
    return folder


def objective_for(folder, **options):
    data = ldata.InstructDataModule(
        ROWS, folder, split=ldata.NoSplit(), sampler=ldata.SequentialSampler(), max_length=48, max_new_tokens=3
    )
    return ldata.InstructObjective(folder, data, **{"dropout": 0, "micro_batch_tokens": 40} | options)


def own_loss(objective, batch):
    return objective.model(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss


def assert_same(objective, terms, expected_terms):
    actual, expected = (loss_and_gradients(objective, each) for each in (terms, expected_terms))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("causal/qwen3_moe", [EQUAL + AUXILIARY] * 2),  # unpadded
        ("causal/gpt_oss", [EQUAL + AUXILIARY] * 2),  # padded, for its attention sinks
        ("causal/bamba", [EQUAL_ALONE + AUXILIARY, NO_PACKS]),  # a z-loss, which its own takes over padding too
        ("causal/gemma3", [EQUAL] * 2),  # multimodal
        ("multimodal/mistral3", [EQUAL] * 2),  # and without a causal class
        ("causal/afmoe", [EQUAL] * 2),  # names the arguments of its attention
        ("causal/deepseek_v32", [EQUAL, NO_PACKS]),  # sparse attention
        ("causal/bart", [EQUAL, NO_PACKS]),  # does not shift its labels, and reads left padding as positions
        ("seq2seq/m2m_100", [EQUAL]),  # has no prepare_decoder_input_ids_from_labels
        ("seq2seq/marian", [EQUAL]),  # would not save its trained positions
        ("seq2seq/nllb-moe", [EQUAL + AUXILIARY]),
        ("seq2seq/switch_transformers", [EQUAL_ALONE + AUXILIARY]),
        ("seq2seq/prophetnet", [EQUAL_ALONE + AUXILIARY]),  # n-grams
        ("masked/fnet", [EQUAL_ALONE]),  # has no attention mask
        ("masked/mobilebert", [EQUAL_ALONE]),  # never calls its projection
        ("masked/xlm", [EQUAL]),  # embeds token types as words
    ],
)
def test_a_family_trains_and_generates_as_in_its_own_library(tmp_path, name, expected):
    if IS_OLDEST:
        expected = IN_OLDEST.get(name, expected)
    found = list(verdicts(*name.split("/"), tmp_path).values())
    assert [verdict.partition(":")[0] for verdict in found] == expected, found


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("causal/xlnet", {}, "in XLNetLMHeadModel, a token sees those that follow it"),
        pytest.param(
            "causal/doge",
            {"is_moe": True},
            "in DogeForCausalLM, a token sees those that follow it",
            marks=pytest.mark.skipif(IS_OLDEST, reason="Doge's mixture of experts does not run in transformers 5.17."),
        ),
        ("causal/reformer", {}, "ReformerModelWithLMHead does not run on a short text"),
    ],
)
def test_a_family_that_would_train_wrongly_is_refused_by_name(tmp_path, name, settings, message):
    write_tiny_model(*name.split("/"), tmp_path, **settings)
    with pytest.raises(ldata.UserError, match=message):
        objective_for(tmp_path)


def test_a_leak_of_later_tokens_shows_in_weights_of_half_precision(tmp_path):
    write_tiny_model("multimodal", "paligemma", tmp_path)
    with pytest.raises(ldata.UserError, match="a token sees those that follow it"):
        CausalLM(Backbone(load_language_model(tmp_path, 0, "bfloat16")), ldata.Tokenizer(tmp_path))


def test_rounding_that_depends_on_later_tokens_is_not_taken_for_a_leak(mixtral):
    model = load_language_model(mixtral, 0, "float32")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + 0.01 * hidden.detach().mean(dim=1)[:, None])
    check_is_causal(model, {"input_ids": torch.arange(100, 132)[None]}, "input_ids")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + 0.01 * hidden.mean(dim=1)[:, None])
    with pytest.raises(ldata.UserError, match="a token sees those that follow it"):
        check_is_causal(model, {"input_ids": torch.arange(100, 132)[None]}, "input_ids")


def test_an_unknown_loss_is_trained_if_it_is_a_mean_over_labels_and_refused_if_not(tmp_path, monkeypatch):
    def smoothed(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.3)

    write_tiny_model("causal", "llama", tmp_path)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "loss_function", staticmethod(smoothed))
    objective = objective_for(tmp_path)
    batch = objective.data.batch_at(0)
    assert_same(objective, own_terms(objective, batch), [own_loss(objective, batch)])
    filler = objective.data.batch_at(0, rank=5, world_size=6)
    loss, gradients = loss_and_gradients(objective, own_terms(objective, filler))
    assert (loss, any(gradient.any() for gradient in gradients.values())) == (0, False)

    def of_whole_batch(logits, labels, **_):
        return smoothed(logits, labels) + logits.mean(dim=(0, 1)).norm()

    monkeypatch.setattr(transformers.LlamaForCausalLM, "loss_function", staticmethod(of_whole_batch))
    with pytest.raises(ldata.UserError, match="the loss of LlamaForCausalLM is not the cross-entropy"):
        objective_for(tmp_path)


def test_a_multimodal_models_text_config_gives_its_length_and_takes_the_dropout(tmp_path):
    text_config = {"max_position_embeddings": 40, "attention_dropout": 0.5}
    write_tiny_model("causal", "gemma3", tmp_path, text_config=text_config)
    model = load_language_model(tmp_path, 0.25, "float32")
    assert model.model.language_model.layers[0].self_attn.attention_dropout == 0.25
    with pytest.raises(ldata.UserError, match="beyond the 40 positions"):
        check_length(model, "data.max_length", 41)


def test_big_bird_is_exported_with_the_attention_that_it_is_trained_with(tmp_path):
    write_tiny_model("seq2seq", "bigbird_pegasus", tmp_path / "base")
    with pytest.warns(ldata.DataWarning, match="gives up its sparse attention"):
        objective_for(tmp_path / "base").export(tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["attention_type"] == "original_full"


# The balancing loss


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}, {"micro_batch_tokens": 1000}])
def test_balancing_counts_the_tokens_after_the_last_label_and_no_filler(mixtral, options):
    objective = objective_for(mixtral, **options)
    batch = dict(objective.data.batch_at(0))
    batch["labels"][0, -8:] = -100
    batch["row_ids"][-1] = -1
    real = {key: values[:-1] for key, values in batch.items()}
    assert_same(objective, own_terms(objective, batch), [own_loss(objective, real)])
    added = objective.model(input_ids=real["input_ids"], attention_mask=real["attention_mask"]).aux_loss
    assert objective.step_figures()["auxiliary_loss"].item() == pytest.approx(added.item())


def test_label_weights_leave_the_balancing_loss_as_it_is(mixtral):
    objective = objective_for(mixtral)
    batch = objective.data.batch_at(0)
    weighted = {**batch, "label_weights": torch.full_like(batch["labels"], 0.3, dtype=torch.float32)}
    assert_same(objective, own_terms(objective, weighted), [own_loss(objective, batch)])


def test_both_passes_over_a_micro_batch_route_alike_under_dropout(mixtral):
    objective, routed = objective_for(mixtral, dropout=0.5), []
    router = objective.model.model.layers[1].mlp.gate
    router.register_forward_hook(lambda _, __, output: routed.append(output[0].detach()))
    count = len(list(objective.loss_terms(objective.data.batch_at(0))))
    assert (count > 2, len(routed)) == (True, 2 * count - 1)
    torch.testing.assert_close(routed[: count - 1], routed[count:])


def test_the_balancing_loss_is_found_in_weights_of_half_precision(mixtral):
    model = load_language_model(mixtral, 0, "bfloat16")
    model.router_aux_loss_coef = 1e-4  # far below their rounding
    assert CausalLM(Backbone(model), ldata.Tokenizer(mixtral)).auxiliary_loss is not None


def test_a_step_with_a_balancing_loss_reads_nothing_from_the_device(mixtral, monkeypatch):
    objective = objective_for(mixtral)
    objective.model.set_experts_implementation("batched_mm")  # which has no reads of its own
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    for term in own_terms(objective.to("meta"), objective.data.batch_at(0)):
        term.backward()
    assert objective.step_figures()["auxiliary_loss"].is_meta


def test_the_balancing_loss_is_logged_and_reaches_the_routers_under_autocast(mixtral):
    objective = objective_for(mixtral)
    trainer, gradients = quiet_trainer(max_steps=1, precision="bf16-mixed"), []
    objective.model.model.layers[0].mlp.gate.weight.register_hook(gradients.append)
    batch = objective.data.batch_at(0)
    expected, parts = own_loss(objective, batch).item(), len(list(objective.loss_terms(batch)))
    trainer.fit(objective, objective.data)
    logged = trainer.callback_metrics
    assert logged["train/loss"].item() == pytest.approx(expected, rel=0.01)
    assert logged["train/auxiliary_loss"].item() == pytest.approx(2, rel=0.2)  # the experts of each token, if balanced
    assert len(gradients) == parts


def test_two_ranks_balance_the_experts_as_one_does(command, mixtral, tmp_path):
    """The last batch has one row, so that a rank has only filler."""
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    settings = ["+data=instruct", f"model.name={mixtral}", f"data.source.path={path}", "data/split=none", "logger=none"]
    settings += ["data.max_length=48", "data.sampler.batch_size=4", "trainer.max_steps=2", "model.dropout=0"]
    settings += ["optimizer=sgd", "model.lr=0.5"]
    assert command(*settings, f"output_dir={tmp_path}/one")[0] == 0
    run_on_two_ranks("train", *settings, "model.micro_batch_tokens=30", f"output_dir={tmp_path}/two")
    one, two = (load_file(tmp_path / run / "export/model.safetensors") for run in ("one", "two"))
    base = load_file(mixtral / "model.safetensors")
    assert max((one[name] - base[name]).abs().max() for name in base if ".gate." in name) > 1e-3
    torch.testing.assert_close(two, one, rtol=0, atol=1e-6)


# How an encoder-decoder starts


def tokenizer_of(name):
    pieces = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(letter, -1.0) for letter in "▁" + "".join(map(chr, range(33, 127)))]
    if name == "bart":
        return byte_tokenizer()
    if name == "nllb":
        vocabulary = {piece: index for index, (piece, _) in enumerate(pieces)}
        return transformers.NllbTokenizer(vocab=vocabulary, merges=[], src_lang="eng_Latn", tgt_lang="deu_Latn")
    tokenizer_class = transformers.MBart50Tokenizer if name == "mbart50" else transformers.MBartTokenizer
    return tokenizer_class(vocab=pieces, src_lang="en_XX", tgt_lang="de_DE")


@pytest.mark.parametrize(
    ("family", "tokenizer_name", "opening"),
    [
        ("bart", "bart", ["</s>", "<s>"]),
        ("mbart", "mbart", ["de_DE"]),
        ("mbart", "mbart50", ["</s>", "de_DE"]),
        ("m2m_100", "nllb", ["</s>", "deu_Latn"]),
    ],
)
def test_generation_and_the_export_start_as_training_does(tmp_path, family, tokenizer_name, opening):
    pretrained = tokenizer_of(tokenizer_name)
    write_tiny_model("seq2seq", family, tmp_path / "base", vocab_size=max(len(pretrained), TOKENS))
    model = load_language_model(tmp_path / "base", 0, "float32").eval()
    model.generation_config.forced_bos_token_id = 7  # as if for another language
    token_model = Seq2SeqLM(Backbone(model), ldata.Tokenizer(pretrained))
    row = pretrained("the cat", text_target="die Katze", return_tensors="pt")
    opening_ids, seen = pretrained.convert_tokens_to_ids(opening), []
    with model.get_decoder().register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["input_ids"][0].tolist()), with_kwargs=True
    ):
        model(**row)
        token_model.evaluate(token_model.align_labels(dict(row)), None)
    assert seen[1] == seen[0]
    assert seen[0][: len(opening)] == opening_ids

    generated = token_model.generate(row["input_ids"], row["attention_mask"], 3, []).tokens[0].tolist()
    token_model.add_stop_tokens([pretrained.eos_token_id])
    model.save_pretrained(tmp_path / "export")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    own = exported.generate(row["input_ids"], max_new_tokens=8, eos_token_id=None)[0].tolist()
    assert own[: len(opening) + 3] == opening_ids + generated

    filler = token_model.align_labels({**row, "row_ids": torch.tensor([-1])})
    assert token_model.evaluate(filler, None)["loss"] == (0, 0)
