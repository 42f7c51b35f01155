"""Under LoRA, the merged export and the adapter on its base are both the model that was trained."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ldata
from tests.letter_models import (
    CHAT_TEMPLATE,
    CHAT_TOKENS,
    CHATS,
    LETTERS,
    chats,
    fitted,
    letter_model,
    letter_tokenizer,
    loader_of,
    opened_by_readme,
    outputs_of,
    quick,
    saved,
)
from tests.support import own_terms, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WITH_CHAT = LETTERS + len(CHAT_TOKENS)
TURN, DONE = WITH_CHAT - 2, WITH_CHAT - 1
PAIRS = [{"query": f"Where is box {number}", "pos": [f"On shelf {number}"]} for number in range(16)]


def chat_tokenizer():
    return letter_tokenizer(*CHAT_TOKENS, chat_template=CHAT_TEMPLATE)


def assert_same(actual, expected, atol=2e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def objective_for(family, base, **options):
    if family == "bert":
        texts = [{"text": f"Note number {number} of many."} for number in range(16)]
        data = ldata.BertCorpusDataModule(texts, str(base), max_length=32, split=ldata.NoSplit())
        return ldata.MaskedLMObjective(base, data, **quick(**options))
    return ldata.InstructObjective(base, chats(base), **quick(**options))


def trained_ids(objective):
    return objective.backbone().adapter.token_ids


def with_untrained_rows(kind="equal", rows=WITH_CHAT, tied=False):
    model = letter_model(rows=rows, tie_word_embeddings=tied)
    embeddings, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    if kind == "tiny inputs":
        embeddings[LETTERS:] *= 1e-3
    elif kind == "zero in the head":
        head[LETTERS:] = 0
    elif kind == "nearly equal in the head":
        head[LETTERS:] = head[LETTERS] + 0.01 * head[LETTERS:]
    else:
        embeddings[LETTERS:], head[LETTERS:] = embeddings[LETTERS].clone(), head[LETTERS].clone()
    return model


# Which rows are trained


@pytest.mark.parametrize("kind", ["equal", "tiny inputs", "zero in the head", "nearly equal in the head"])
def test_the_untrained_rows_that_the_chat_template_needs_are_chosen(tmp_path, kind):
    base = saved(tmp_path, with_untrained_rows(kind), chat_tokenizer())
    assert trained_ids(objective_for("llama", base, lora=ldata.LoRA())) == [TURN, DONE]


def test_sound_rows_stay_frozen_unless_they_are_named(tmp_path):
    base = saved(tmp_path, letter_model(rows=WITH_CHAT), chat_tokenizer())
    objective = objective_for("llama", base, lora=ldata.LoRA())
    assert all("lora_" in name for name, weight in objective.named_parameters() if weight.requires_grad)
    assert trained_ids(objective_for("llama", base, lora=ldata.LoRA(tokens=["<done>", 7]))) == [7, DONE]
    with pytest.raises(ldata.UserError, match=r"model.lora.tokens: .* has no token '<dun>'"):
        objective_for("llama", base, lora=ldata.LoRA(tokens=["<dun>"]))
    with pytest.raises(ldata.UserError, match=r"model.lora.tokens is 'all'"):
        ldata.LoRA(tokens="all")


def test_added_tokens_are_trained_in_the_spare_rows_of_a_padded_matrix(tmp_path, recwarn):
    base = saved(tmp_path, letter_model(rows=160))
    data = chats(ldata.Tokenizer(base).extended(markers=["<a>"], tokens=["yes"]))
    objective = ldata.InstructObjective(base, data, **quick(lora=ldata.LoRA()))
    assert trained_ids(objective) == [LETTERS, LETTERS + 1]
    assert objective.model.config.vocab_size == 160
    assert not [warning for warning in recwarn if warning.category is ldata.DataWarning]
    with pytest.warns(ldata.DataWarning, match="the rows of 2 new tokens stay untrained"):
        assert trained_ids(ldata.InstructObjective(base, data, lora=ldata.LoRA(tokens="none"))) == []


def test_a_recipe_names_the_tokens_that_it_needs(tmp_path):
    class OwnTokens(ldata.TokenObjective):
        @ldata.hook
        def needed_tokens(self):
            return [LETTERS, 7]  # the second is an ordinary token

    base = saved(tmp_path, with_untrained_rows(), chat_tokenizer())
    assert trained_ids(OwnTokens(base, chats(base), lora=ldata.LoRA())) == [LETTERS]


def test_summarisation_needs_the_tokens_of_its_format_and_not_of_the_chat_template(command, tmp_path):
    base = saved(tmp_path / "base", with_untrained_rows(), chat_tokenizer())
    rows = write_rows(tmp_path / "a.jsonl", [{"document": "A text.", "summary": "A gist."}])
    settings = ["+data=summarize", f"model.name={base}", f"data.source.path={rows}", "data/split=none", "logger=none"]
    status, output = command(*settings, "model/lora=default", "data.query.format_str='{document}<reserved2>'")
    assert (status, "(model.lora.tokens): <reserved2>\n" in output) == (0, True), output


def test_answers_stop_though_the_base_never_trained_the_end_of_a_turn(command, tmp_path):
    base = saved(tmp_path / "base", with_untrained_rows(), chat_tokenizer())
    settings = ["+data=instruct", f"model.name={base}", f"data.source.path={write_rows(tmp_path / 'a.jsonl', CHATS)}"]
    settings += ["model/lora=default", "model.lr=0.02", "trainer.max_steps=25", "data.sampler.batch_size=16"]
    settings += ["data/split=count", "data.split.validation=0", "data.split.test=4", "data.max_new_tokens=8"]
    settings += ["logger=none", "trainer.enable_checkpointing=false"]
    stopped = {}
    for tokens in ("auto", "none"):
        status, output = command(*settings, f"model.lora.tokens={tokens}", f"output_dir={tokens}")
        assert status == 0, output
        assert ("(model.lora.tokens): <turn>, <done>\n" in output) == (tokens == "auto")
        lines = (tmp_path / tokens / "predictions.jsonl").read_text().splitlines()
        stopped[tokens] = sum(json.loads(line)["stopped"] for line in lines)
    assert stopped == {"auto": 4, "none": 0}


@pytest.mark.parametrize("tied", [False, True])
def test_trained_rows_keep_the_chunked_loss_and_get_the_gradient_that_peft_gives(tmp_path, tied):
    base = saved(tmp_path / "base", with_untrained_rows(tied=tied), chat_tokenizer())
    objective = fitted(objective_for("llama", base, lora=ldata.LoRA()))
    projection = objective.token_model().head.projection
    assert (type(projection), projection.weight.requires_grad) == (torch.nn.Linear, False)

    objective.export(tmp_path / "export")
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "export/adapter", is_trainable=True)
    batch = objective.data.batch_at(0)
    loss = reference(**{key: value for key, value in batch.items() if key != "row_ids"}).loss
    loss.backward()
    objective.zero_grad()
    own_loss = sum(own_terms(objective, batch))
    own_loss.backward()
    assert_same(own_loss, loss, 1e-5)
    expected = {name: weight.grad for name, weight in reference.get_base_model().named_parameters()}
    actual = {name: weight.grad for name, weight in objective.model.named_parameters() if weight.requires_grad}
    assert sum("trainable_tokens" in name for name in actual) == (1 if tied else 2)
    assert_same(actual, {name: gradient for name, gradient in expected.items() if gradient is not None}, 1e-5)


# The two forms of the export

CASES = [
    ("llama", False, "all-linear"),
    ("llama", True, "all-linear"),
    ("llama", True, ["q_proj", "lm_head"]),
    ("llama", True, ["q_proj", "embed_tokens"]),
    ("llama", False, ["q_proj", "lm_head"]),
    ("gemma3_text", True, "all-linear"),
    ("gemma3_text", True, ["q_proj", "embed_tokens"]),
    ("gemma2", True, "all-linear"),
    ("phi", False, "all-linear"),
    ("mixtral", False, "all-linear"),
    ("qwen3_moe", True, ["q_proj", "lm_head"]),
    ("gpt2", True, "all-linear"),
    ("gpt2", True, ["c_attn", "lm_head"]),
    ("t5", True, "all-linear"),
    ("t5", True, ["q", "lm_head"]),
    ("bart", True, "all-linear"),
    ("bart", True, ["q_proj", "lm_head"]),
    ("bert", True, "all-linear"),
    ("bert", True, ["query", "decoder"]),
]


@pytest.mark.parametrize("is_longer", [False, True], ids=["same size", "longer tokenizer"])
@pytest.mark.parametrize(("family", "tied", "targets"), CASES, ids=str)
def test_both_forms_of_the_export_give_the_trained_logits(tmp_path, monkeypatch, family, tied, targets, is_longer):
    tokenizer = chat_tokenizer() if is_longer else letter_tokenizer()
    base = saved(tmp_path / "base", letter_model(family, tie_word_embeddings=tied), tokenizer)
    lora = ldata.LoRA(rank=2, target_modules=targets)
    if family in ("t5", "bart") and is_longer and targets != "all-linear":
        with pytest.raises(ldata.UserError, match=r"Leave that layer out, or set model.lora.tokens=none"):
            objective_for(family, base, lora=lora)
        lora = ldata.LoRA(rank=2, target_modules=targets, tokens="none")
    objective = objective_for(family, base, lora=lora)
    untrained = outputs_of(objective.model, len(tokenizer))
    objective.train().check_export(tmp_path / "rehearsal")
    trained = outputs_of(fitted(objective).model, len(tokenizer))
    assert (trained - untrained).abs().max() > 0.02
    objective.export(export := tmp_path / "export")
    assert_same(outputs_of(objective.model, len(tokenizer)), trained, 0)

    merged = loader_of(family).from_pretrained(export)
    is_tied = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    assert is_tied == (tied and targets == "all-linear")
    opened = {
        "merged": merged,
        "README": opened_by_readme(export / "adapter", monkeypatch),
        "AutoPeftModel": peft.AutoPeftModel.from_pretrained(export / "adapter"),
        "continued": objective_for(family, export / "adapter", lora=lora).model,
    }
    if not is_longer:
        opened["plain"] = peft.PeftModel.from_pretrained(loader_of(family).from_pretrained(base), export / "adapter")
    actual = {name: outputs_of(model, len(tokenizer)) for name, model in opened.items()}
    assert_same(actual, dict.fromkeys(actual, trained))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_small_update_of_bfloat16_weights_is_merged_whole(tmp_path, family):
    base = saved(tmp_path / "base", letter_model(family).bfloat16(), chat_tokenizer())
    fitted(objective := objective_for(family, base, lora=ldata.LoRA(frozen_dtype="bfloat16"), lr=1e-4))
    objective.export(export := tmp_path / "export")
    assert {weight.dtype for weight in load_file(export / "model.safetensors").values()} == {torch.float32}
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(export / "adapter", dtype="float32")
    expected = outputs_of(adapted, LETTERS)
    merged = transformers.AutoModelForCausalLM.from_pretrained(export)
    assert_same(outputs_of(merged, LETTERS), expected, 1e-5)
    with adapted.disable_adapter():
        assert (outputs_of(adapted, LETTERS) - expected)[..., :LETTERS].abs().max() > 1e-3


def test_an_adapter_keeps_the_random_weights_that_its_base_lacks(tmp_path):
    base = saved(tmp_path / "base", letter_model("bert").bert)
    objective = fitted(objective_for("bert", base, lora=ldata.LoRA()))
    objective.export(tmp_path / "export")
    adapter = tmp_path / "export/adapter"
    for model in (peft.AutoPeftModel.from_pretrained(adapter), objective_for("bert", adapter).model):
        assert_same(outputs_of(model, LETTERS), outputs_of(objective.model, LETTERS))


@pytest.mark.parametrize("prompt", [None, "Find it."])
def test_an_embedders_adapter_needs_a_resized_base_only_if_its_markers_are_used(tmp_path, monkeypatch, prompt):
    base = saved(tmp_path / "base")
    rows = [pair | {"prompt": prompt} for pair in PAIRS] if prompt else PAIRS

    def objective_of(name, **options):
        data = ldata.EmbedSameTaskDataModule(rows, str(name), split=ldata.NoSplit())
        return ldata.EmbedObjective(name, data, **quick(**options))

    optimizer = ldata.AdamW(warmup=0, weight_decay=0.1)
    objective = fitted(objective_of(base, lora=ldata.LoRA(), sentence_pooling_method="mean", optimizer=optimizer))
    objective.export(tmp_path / "export")
    adapter, size = tmp_path / "export/adapter", LETTERS + (3 if prompt else 0)
    assert ("resize_token_embeddings" in (adapter / "README.md").read_text()) == bool(prompt)
    continued = objective_of(adapter)
    assert continued.encoder.pooling == "mean"
    opened = [opened_by_readme(adapter, monkeypatch), continued.encoder.model]
    opened.append(peft.AutoPeftModelForFeatureExtraction.from_pretrained(adapter))
    if not prompt:
        opened.append(peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(base), adapter))
    for model in opened:
        assert_same(outputs_of(model, size), outputs_of(objective.encoder.model, size))


class Classifier(ldata.RowObjective):
    def load_model(self, config):
        config.id2label = dict(enumerate("abc"))
        return ldata.modeling.load_weights(transformers.AutoModelForSequenceClassification, config)

    def measure(self, batch):
        logits = self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return {"loss": -logits.log_softmax(dim=1)[:, 0]}


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_row_objectives_adapter_has_its_head_and_its_markers(tmp_path, monkeypatch, family):
    base = saved(tmp_path / "base", letter_model(family))
    objective = fitted(Classifier(base, chats(ldata.Tokenizer(base, ["<a>"])), **quick(lora=ldata.LoRA())))
    assert trained_ids(objective) == [LETTERS]
    objective.export(export := tmp_path / "export")
    for model in (
        transformers.AutoModelForSequenceClassification.from_pretrained(export),
        opened_by_readme(export / "adapter", monkeypatch),
        peft.AutoPeftModelForSequenceClassification.from_pretrained(export / "adapter", num_labels=3),
        Classifier(export / "adapter", chats(export / "adapter")).model,
    ):
        assert_same(outputs_of(model, LETTERS + 1), outputs_of(objective.model, LETTERS + 1))


# Training further

PEFT_ADAPTERS = {
    "plain, without a tokenizer": {"target_modules": ["q_proj", "v_proj"]},
    "DoRA and rsLoRA": {"target_modules": r".*\.(q|up)_proj", "use_dora": True, "use_rslora": True},
    "whole embeddings": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "resized, with frozen rows": {"target_modules": ["q_proj"]},
    "resized, with trained rows": {"target_modules": ["q_proj"], "trainable_token_indices": [DONE]},
    "resized, on the vocabulary": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", PEFT_ADAPTERS)
def test_an_adapter_that_peft_wrote_is_trained_further_from_its_logits(tmp_path, monkeypatch, kind, tied):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        saved(tmp_path / "base", letter_model(tie_word_embeddings=tied))
    )
    adapter, size = tmp_path / "adapter", LETTERS
    if kind.startswith(("resized", "whole")):
        model.resize_token_embeddings(size := WITH_CHAT)
        chat_tokenizer().save_pretrained(adapter)
    theirs = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM", **PEFT_ADAPTERS[kind]))
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained(adapter)

    objective = objective_for("llama", adapter)
    assert_same(outputs_of(objective.model, size), outputs_of(theirs, size), 1e-5)
    trained = outputs_of(fitted(objective.train()).model, size)
    assert (trained - outputs_of(theirs, size)).abs().max() > 0.02
    objective.export(export := tmp_path / "export")
    assert_same(outputs_of(transformers.AutoModelForCausalLM.from_pretrained(export), size), trained)
    assert_same(outputs_of(opened_by_readme(export / "adapter", monkeypatch), size), trained)
    halved = objective_for("llama", adapter, lora=ldata.LoRA(frozen_dtype="bfloat16"))
    assert {weight.dtype for weight in fitted(halved, 1).parameters() if weight.requires_grad} == {torch.float32}


def test_an_adapter_that_cannot_be_continued_is_refused_with_the_way_on(tmp_path):
    base = saved(tmp_path / "base")
    fitted(first := objective_for("llama", base, lora=ldata.LoRA(rank=2))).export(tmp_path / "export")
    adapter = tmp_path / "export/adapter"
    with pytest.raises(ldata.UserError, match=r"model.lora.rank is 4, and the adapter of model.name has 2"):
        objective_for("llama", adapter, lora=ldata.LoRA(rank=4))
    with pytest.raises(ldata.UserError, match="does not fit the model"):
        ldata.EmbedObjective(adapter, ldata.EmbedSameTaskDataModule(PAIRS, str(adapter)))
    with pytest.raises(ldata.UserError, match=r"model.lora.base is the base of a saved adapter"):
        objective_for("llama", base, lora=ldata.LoRA(base=str(base)))
    with pytest.raises(ldata.UserError, match="That is an adapter"):
        ldata.modeling.load_model(adapter)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(ldata.UserError, match=r"If it lies elsewhere, set model.lora.base"):
        objective_for("llama", adapter)
    continued = objective_for("llama", adapter, lora=ldata.LoRA(rank=2, base=str(moved)))
    assert_same(outputs_of(continued.model, LETTERS), outputs_of(first.model, LETTERS), 0)


# Sizes of the vocabulary


def test_new_rows_of_an_untied_head_start_at_the_mean_logit_and_are_trained(tmp_path):
    base = saved(tmp_path / "base", letter_model(), chat_tokenizer())
    for lora in (None, ldata.LoRA()):
        objective = objective_for("llama", base, lora=lora)
        logits = outputs_of(objective.model, LETTERS)
        assert_same(logits[..., DONE], logits[..., :LETTERS].mean(dim=-1), 1e-5)
        fitted(objective.train()).export(tmp_path / "export")
        head = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").lm_head.weight
        assert (head[DONE] - head[TURN]).abs().max() > 0.01


def test_a_tokenizer_from_elsewhere_must_agree_with_the_models_own(tmp_path):
    base = saved(tmp_path / "base")
    chat_tokenizer().save_pretrained(tmp_path / "longer")
    assert ldata.InstructObjective(base, chats(tmp_path / "longer")).model.config.vocab_size == WITH_CHAT

    chat_tokenizer().save_pretrained(foreign := tmp_path / "foreign")
    spec = json.loads((foreign / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    spec["model"]["vocab"] = {token: index if index < 4 else LETTERS + 3 - index for token, index in vocabulary.items()}
    (foreign / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(ldata.UserError, match=f"has {WITH_CHAT} tokens, but .* has embeddings for {LETTERS}"):
        ldata.InstructObjective(base, chats(foreign))
    with pytest.warns(ldata.DataWarning, match="probably not the model's own"):
        ldata.InstructObjective(saved(tmp_path / "padded", letter_model(rows=160)), chats(foreign))
