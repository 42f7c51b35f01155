"""`revision`, `trust_remote_code` and `from_pretrained` act on all that is loaded, and an export is tried early."""

import json
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers

import ldata
from ldata import evaluate, export, mine
from ldata.modeling import check_length, load_language_model, write_pooling
from ldata.runner.config import build, compose
from tests.letter_models import (
    CHATS,
    DECODER,
    LETTERS,
    SIZE,
    chats,
    fitted,
    letter_model,
    letter_tokenizer,
    opened_by_readme,
    outputs_of,
    quick,
    saved,
)
from tests.support import final_weights, metrics_of, write_rows

OLD, NEW = "a" * 40, "b" * 40
ROWS = {
    "instruct": CHATS,
    "summarize": [{"document": f"Text {number}.", "summary": f"Gist {number}"} for number in range(8)],
    "bert_corpus": [{"text": f"Note number {number} of many."} for number in range(8)],
    "embed_same_task": [{"query": f"Where is box {number}", "pos": [f"On shelf {number}"]} for number in range(8)],
}
ROWS["retromae"] = ROWS["bert_corpus"]
SHORT = {"summarize": ["data.query.length=64", "data.response.length=12"]}
SHORT["retromae"] = ["data.collator.encoder_masking=token"]  # to this tokenizer, a whole text is one word


@pytest.fixture
def train(command, tmp_path):
    def run(recipe, name, *overrides, status=0, **options):
        source = write_rows(tmp_path / f"{recipe}.jsonl", ROWS[recipe])
        settings = [f"+data={recipe}", f"model.name={name}", f"data.source.path={source}", "data/split=none"]
        settings += ["logger=none", "trainer.max_steps=1", "output_dir=run", *SHORT.get(recipe, ())]
        actual, output = command(*settings, *overrides, **options)
        assert actual == status, output
        return output

    return run


def model_for(recipe, **options):
    return letter_model("llama" if recipe in ("instruct", "summarize") else "bert", **options)


def framed_tokenizer(*special_tokens):
    """Returns one that puts a token around each text, as the corpus recipes need."""
    from tokenizers.processors import TemplateProcessing

    tokenizer = letter_tokenizer(*special_tokens)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<end> $A <end>", "$A <end> $B", [("<end>", 1)])
    return tokenizer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Returns the folders of the commits of `team/model` in a prepared cache. `v1` is the old one, `main` the new."""
    cache = tmp_path / "hub"
    for name, value in {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_TOKEN": "dummy", "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    settings = {"ENDPOINT": "http://127.0.0.1:9", "HF_HUB_OFFLINE": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in (settings | {"HF_HUB_CACHE": str(cache)}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    repository = cache / "models--team--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v1").write_text(OLD)
    (repository / "refs/main").write_text(NEW)
    return SimpleNamespace(old=repository / "snapshots" / OLD, new=repository / "snapshots" / NEW)


# Revisions


@pytest.mark.parametrize("recipe", ROWS)
def test_a_revision_gives_that_commits_weights_tokenizer_and_pooling(train, hub, tmp_path, recipe):
    saved(hub.old, old := model_for(recipe, rows=LETTERS + 1), framed_tokenizer("<old>"))
    saved(hub.new, model_for(recipe, rows=LETTERS + 1, seed=1), framed_tokenizer("<new>"))
    write_pooling(hub.old, "cls", 32, normalized=True, max_length=64)
    train(recipe, "team/model", "model.revision=v1", "model.lr=0", "model/lora=default")
    exported = transformers.AutoModel.from_pretrained(tmp_path / "run/export").get_input_embeddings().weight
    assert torch.equal(exported[: LETTERS + 1], old.get_input_embeddings().weight)
    assert "<old>" in transformers.AutoTokenizer.from_pretrained(tmp_path / "run/export/adapter").get_vocab()
    assert peft.PeftConfig.from_pretrained(tmp_path / "run/export/adapter").revision == "v1"
    if recipe == "embed_same_task":
        assert json.loads((tmp_path / "run/export/ldata.json").read_text())["sentence_pooling_method"] == "cls"


def test_a_revision_reaches_the_tokenizer_only_if_that_has_the_models_name():
    def origin(*overrides):
        settings = ["+data=instruct", "model.name=team/model", "model.revision=v1", "model.trust_remote_code=true"]
        return build(compose([*settings, *overrides]), "data").tokenizer.origin

    assert origin() == ldata.Pretrained("team/model", "v1", True)
    assert origin("data.tokenizer.name=team/other") == ldata.Pretrained("team/other")
    assert origin("data.tokenizer.revision=v2", "data.tokenizer.trust_remote_code=false").code_arguments() == {
        "revision": "v2",
        "trust_remote_code": False,
    }
    arguments = ["model.from_pretrained.subfolder=a", "model.from_pretrained.use_cache=false"]
    assert origin(*arguments, "data.tokenizer.from_pretrained.b=1").from_pretrained == {"subfolder": "a", "b": 1}


def test_other_commands_and_second_models_take_a_revision(train, command, hub, tmp_path):
    saved(hub.old)
    saved(hub.new, letter_model("t5"))
    assert not ldata.Tokenizer("team/model", revision="v1").belongs_to_encoder_decoder()
    assert ldata.Tokenizer("team/model").belongs_to_encoder_decoder()
    train("instruct", "team/model", "model.revision=v1", "model/lora=default")
    assert (
        command("init_from=run/checkpoints/last.ckpt", "output_dir=again", main=export.main, run_from="init_from")[0]
        == 0
    )
    assert (
        ldata.InstructObjective("again/export/adapter", chats("again/export/adapter")).model.config.model_type
        == "llama"
    )

    orig = "model.orig_model={name:team/model,revision:v1}"
    train("summarize", hub.old, orig, "output_dir=scored", main=evaluate.main)
    assert metrics_of("scored")["test/rows"] == 8
    assert "no model loads" in train(
        "instruct",
        hub.old,
        "model.name=team/model",
        "model.revision=v9",
        f"data.tokenizer.name={hub.old}",
        "output_dir=x",
        status=2,
    )


def test_mining_takes_a_revision_of_its_cross_encoder(train, hub, tmp_path):
    config = letter_model("bert", num_labels=1).config
    saved(hub.old, transformers.BertForSequenceClassification(config), framed_tokenizer())
    saved(hub.new, letter_model("bert"), framed_tokenizer())
    settings = ["embed_same_task", hub.new, "mine.output=mined.jsonl", "mine.negatives=1", "mine.margin=null"]
    options = {"main": mine.main, "choices": mine.CHOICES}
    assert "no head that scores" in train(*settings, "mine.cross_encoder=team/model", status=2, **options)
    train(*settings, "mine.cross_encoder={name:team/model,revision:v1}", **options)
    assert len(json.loads((tmp_path / "mined.jsonl").read_text().splitlines()[0])["neg_scores"]) == 1


class OwnLoading(ldata.TokenObjective):
    @ldata.hook
    def load_pretrained(self, config):
        return transformers.AutoModelForCausalLM.from_pretrained(config.name_or_path, config=config)


class LoadingThroughLdata(ldata.TokenObjective):
    @ldata.hook
    def load_pretrained(self, config):
        return ldata.modeling.load_weights(transformers.LlamaForCausalLM, config)


def test_an_option_that_a_users_own_loading_would_lose_is_refused(hub):
    saved(hub.old, old := letter_model())
    saved(hub.new, letter_model(seed=1))
    data = chats(ldata.Tokenizer("team/model", revision="v1"))
    with pytest.raises(ldata.UserError, match=r"model.revision has not reached .* ldata.modeling.load_weights"):
        OwnLoading("team/model", data, revision="v1")
    assert torch.equal(LoadingThroughLdata("team/model", data, revision="v1").model.lm_head.weight, old.lm_head.weight)
    assert OwnLoading("team/model", data, from_pretrained={"rms_norm_eps": 0.5}).model.config.rms_norm_eps == 0.5
    with pytest.warns(ldata.DataWarning, match="and its tokenizer at none"):
        ldata.TokenObjective("team/model", chats("team/model"), revision="v1")
    with pytest.warns(ldata.DataWarning, match="revision=v1 is not used"):
        ldata.TokenObjective(hub.old, data, revision="v1")


# Arguments


def test_arguments_change_the_config_and_a_resumed_run_notices(train, tmp_path):
    base = saved(tmp_path / "base", letter_model("mixtral"))
    arguments = {"attn_implementation": "eager", "output_router_logits": True, "use_safetensors": True}
    config = ldata.InstructObjective(base, chats(base), from_pretrained=arguments).model.config
    assert (config._attn_implementation, config.output_router_logits) == ("eager", True)

    train("instruct", base, "model.from_pretrained.rms_norm_eps=0.1")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run/export").rms_norm_eps == 0.1
    resuming = ["instruct", base, "resume=auto", "trainer.max_steps=2"]
    assert "model.from_pretrained[rms_norm_eps]: was 0.1, is now null" in train(*resuming, status=2)
    resuming.append("model.from_pretrained.rms_norm_eps=0.1")
    assert 'model.revision: was null, is now "v2"' in train(*resuming, "model.revision=v2", status=2)
    assert "data.tokenizer" in train(*resuming, "data.tokenizer.from_pretrained.eos_token=<mask>", status=2)
    train(*resuming, "model.from_pretrained.attn_implementation=eager", "model.trust_remote_code=true")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.from_pretrained.output_ruter_logits=true", "output_ruter_logits is neither an entry"),
        ("model.from_pretrained.attn_implementation=fastest", "fastest"),
        ("model.from_pretrained.rms_norm_eps=small", "rms_norm_eps"),
        ("model.from_pretrained.dtype=bfloat16", "model.lora.frozen_dtype"),
        ("model.from_pretrained.revision=v1", "Set model.revision"),
        ("model.from_pretrained=eager", "Set model.from_pretrained.NAME=VALUE"),
        ("model.revision=1e5", "in quotes"),
        ("model.trust_remote_code=yes", "trust_remote_code is 'yes'"),
        ("data.tokenizer.from_pretrained.tgt_lang=de_DE", "tgt_lang: TokenizersBackend takes no such argument"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(train, tmp_path, override, message):
    assert message in train("instruct", saved(tmp_path / "base"), override, status=2)


def test_a_tokenizer_takes_a_target_language(tmp_path):
    pieces = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "\u2581", "a")]
    transformers.MBart50Tokenizer(vocab=pieces).save_pretrained(tmp_path)
    german, french = (ldata.Tokenizer(tmp_path, from_pretrained={"tgt_lang": code}) for code in ("de_DE", "fr_XX"))
    assert german.decode(german.target_frame[0].tolist()) == "de_DE"
    assert german.extended(markers=["<a>"]).pretrained.tgt_lang == "de_DE"
    assert german.digest != french.digest
    german.pretrained.save_pretrained(tmp_path / "export")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").tgt_lang == "de_DE"


def test_the_parts_of_a_multimodal_model_get_dropout_lengths_and_arguments(tmp_path):
    text = DECODER | {"vocab_size": LETTERS, "max_position_embeddings": 48}
    vision = SIZE | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    saved(tmp_path, transformers.Gemma3ForConditionalGeneration(config))

    def load(**arguments):
        return load_language_model(ldata.Pretrained(str(tmp_path), from_pretrained=arguments), 0.25, "float32")

    model = load(text_config={"rms_norm_eps": 0.5}, attn_implementation="eager")
    text_config = model.config.text_config
    assert (text_config.attention_dropout, model.config.vision_config.attention_dropout) == (0.25, 0.25)
    assert (text_config.rms_norm_eps, text_config._attn_implementation) == (0.5, "eager")
    with pytest.raises(ldata.UserError, match="beyond the 48 positions"):
        check_length(model, "data.max_length", 49)
    with pytest.raises(ldata.UserError, match=r"text_config.rms_eps: that config has no such entry"):
        load(text_config={"rms_eps": 0.5})


# Code that comes with a model

CODE = """
import transformers


class OwnConfig(transformers.{family}Config):
    model_type = "own_{name}"


class OwnModel(transformers.{family}Model):
    config_class = OwnConfig


class OwnLM(transformers.{family}For{kind}):
    config_class = OwnConfig
"""


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("transformers has asked the user"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for kind in ("", "_FOR_CAUSAL_LM", "_FOR_MASKED_LM"):  # where transformers registers the classes that it loads
        monkeypatch.setattr(getattr(transformers, f"MODEL{kind}_MAPPING"), "_extra_content", {})

    def make(recipe):
        model = model_for(recipe)
        folder = saved(tmp_path / tmp_path.name, model, framed_tokenizer())
        family, _, kind = type(model).__name__.partition("For")
        (folder / "own.py").write_text(CODE.format(family=family, kind=kind, name=tmp_path.name))
        classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel", f"AutoModelFor{kind}": "own.OwnLM"}
        config = json.loads((folder / "config.json").read_text())
        own = {"model_type": f"own_{tmp_path.name}", "auto_map": classes}
        (folder / "config.json").write_text(json.dumps(config | own))
        return folder

    yield make
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("recipe", "override"),
    [
        ("instruct", "model/lora=default"),
        ("summarize", "model.lr=0.01"),
        ("bert_corpus", "model.from_scratch=true"),
        ("embed_same_task", "model/lora=default"),
    ],
)
def test_a_model_with_its_own_code_trains_if_trusted(train, with_code, tmp_path, monkeypatch, recipe, override):
    base = with_code(recipe)
    assert "set model.trust_remote_code=true" in train(recipe, base, status=2)
    assert not (tmp_path / "modules").exists()
    train(recipe, base, "model.trust_remote_code=true", override)
    folder = tmp_path / "run/export"
    merged = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True)
    assert (type(merged).__name__, (folder / "own.py").exists()) == ("OwnModel", True)
    if "lora" in override:
        by_readme = opened_by_readme(folder / "adapter", monkeypatch)
        automatic = peft.AutoPeftModel.from_pretrained(folder / "adapter", trust_remote_code=True)
        torch.testing.assert_close(outputs_of(automatic, LETTERS), outputs_of(by_readme, LETTERS))
    if recipe == "embed_same_task":
        assert ldata.Embedder.load(folder, trust_remote_code=True).embed_passages(["a"]).shape == (1, 32)


def test_trust_that_a_users_own_loading_would_lose_is_refused_and_nothing_asks(with_code):
    base = with_code("instruct")
    with pytest.raises(ldata.UserError, match=r"model.trust_remote_code has not reached .*load_weights"):
        OwnLoading(base, chats(base), trust_remote_code=True)


def test_a_tokenizer_with_its_own_code_needs_trust_too(with_code):
    base = with_code("instruct")
    (base / "words.py").write_text("import transformers\nclass OwnTokenizer(transformers.TokenizersBackend): pass\n")
    config = json.loads((base / "tokenizer_config.json").read_text())
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "words.OwnTokenizer"]}}
    (base / "tokenizer_config.json").write_text(json.dumps(config | own))
    with pytest.raises(ldata.UserError, match=r"data.tokenizer.trust_remote_code=true"):
        ldata.Tokenizer(base).encode(["a"])
    assert type(ldata.Tokenizer(base, trust_remote_code=True).pretrained).__name__ == "OwnTokenizer"


@pytest.mark.parametrize("recipe", ROWS)
def test_every_recipe_trains_new_rows_in_half_precision_and_evaluates_its_adapter(train, tmp_path, recipe):
    base = saved(tmp_path / "base", model_for(recipe).bfloat16(), framed_tokenizer("<new>"))
    settings = ["model/lora=default", "model.lora.frozen_dtype=bfloat16", "trainer.precision=bf16-mixed"]
    settings += ["model.gradient_checkpointing=true", "model.lr=0.01", "optimizer.warmup=0"]
    assert "(model.lora.tokens): <new>" in train(recipe, base, *settings)
    short = ["data.max_new_tokens=2"] if recipe == "instruct" else []
    figures = []
    for folder in ("export", "export/adapter"):
        train(recipe, f"run/{folder}", f"output_dir=scored/{len(figures)}", *short, main=evaluate.main)
        measured = metrics_of(f"scored/{len(figures)}")
        ending = "/encoder_loss" if recipe == "retromae" else "/loss"  # its decoder is not exported
        figures.append(next(value for name, value in measured.items() if name.endswith(ending)))
    assert figures[0] == pytest.approx(figures[1], abs=1e-3)


# The export


@pytest.mark.parametrize("lora", [None, ldata.LoRA()])
@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.8, "top_p": 0.7}, {"length_penalty": 2.0, "early_stopping": True, "pad_token_id": -1}],
)
def test_generation_settings_that_transformers_would_not_save_are_kept(tmp_path, settings, lora):
    base = saved(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps(settings))
    ldata.InstructObjective(base, chats(base), lora=lora).export(tmp_path / "export")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").generation_config
    assert {key: getattr(exported, key) for key in settings} == settings
    assert (exported.eos_token_id, bool(exported.do_sample)) == ([1], False)


class OnlyWhenTrained(ldata.InstructObjective):
    def on_train_end(self):
        self.steps = self.global_step

    def export(self, folder):
        super().export(folder)
        (folder / "steps.txt").write_text(str(self.steps))


class Meddling(ldata.InstructObjective):
    def export(self, folder):
        torch.rand(3)
        self.model.half().eval().requires_grad_(False).save_pretrained(folder)
        self.model.lm_head = None


class ReadingBack(ldata.InstructObjective):
    def export(self, folder):
        super().export(folder)
        transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_a_users_export_that_needs_the_trained_model_is_warned_of_and_still_runs(train, tmp_path):
    with pytest.warns(ldata.DataWarning, match="may fail after training.*OnlyWhenTrained.export raises AttributeError"):
        train("instruct", saved(tmp_path / "base"), f"model._target_={__name__}.OnlyWhenTrained")
    assert int((tmp_path / "run/export/steps.txt").read_text()) > 0


def test_a_fault_of_exporting_shows_before_step_0_and_a_sound_export_changes_nothing(train, tmp_path):
    base = saved(tmp_path / "base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ldata.recipes.instruct.objective.write_settings", lambda *_: json.dumps(torch.zeros(1)))
        output = train("instruct", base, status=2)
    assert "The export would fail after training: InstructObjective.export raises TypeError" in output
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["config.yaml"]

    settings = ["instruct", base, "optimizer.warmup=0", "model.dropout=0.1"]
    train(*settings, "output_dir=plain")
    for name in ("Meddling", "ReadingBack"):
        train(*settings, f"model._target_={__name__}.{name}", f"output_dir={name}")
        torch.testing.assert_close(final_weights(name), final_weights("plain"), rtol=0, atol=0)


@pytest.mark.parametrize(("cls", "lora"), [(ldata.InstructObjective, ldata.LoRA()), (Meddling, None)])
def test_the_rehearsal_writes_no_weights(tmp_path, cls, lora):
    base = saved(tmp_path / "base", letter_model("mixtral"))
    objective = cls(base, chats(base), **quick(lora=lora))
    objective.check_export(folder := tmp_path / "rehearsal")
    assert (folder / "config.json").exists()
    assert [path.name for path in folder.rglob("*.safetensors")] == (["adapter_model.safetensors"] if lora else [])
    fitted(objective).export(folder)
    assert (folder / "model.safetensors").exists()


def test_a_disk_without_room_for_the_export_is_warned_of(train, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000, total=10**9))
    with pytest.warns(ldata.DataWarning, match="The export takes about"):
        train("instruct", saved(tmp_path / "base"))
