import logging
import sys
import warnings
from functools import cache

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

import ldata
from ldata import cli, train
from ldata.text.tokenizer import Tokenizer
from tests.support import BYTE_BPE, CHAT, GPT2, ROBERTA, SENTENCEPIECE, WORDPIECE, hf_tokenizer, shared_tokenizer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
_UNCHANGING = set()
BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LDATA_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model with random weights and a real tokenizer; with `head`, of a language model."""
    size = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    size["initializer_range"] = 0.3  # large enough for different texts to get different embeddings
    architectures = {
        "bert": (WORDPIECE, size),
        "roberta": (ROBERTA, size | {"max_position_embeddings": 514}),
        "distilbert": (WORDPIECE, {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}),
        "albert": (WORDPIECE, size | {"embedding_size": 8, "pad_token_id": 0}),
        "modernbert": (
            WORDPIECE,
            size
            | {"pad_token_id": 0, "bos_token_id": 101, "eos_token_id": 102, "cls_token_id": 101, "sep_token_id": 102},
        ),
        "esm": (WORDPIECE, size | {"pad_token_id": 0, "mask_token_id": 103, "position_embedding_type": "rotary"}),
        "chat": (CHAT, size | {"max_position_embeddings": 512}),
        "gemma2": (CHAT, size | {"num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 2.0}),
        "opt": (GPT2, size | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
        "gpt_neo": (GPT2, {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "attention_types": [[["global"], 1]]}),
        "bloom": (GPT2, {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
        "bart": (
            ROBERTA,
            {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in BART.items()}
            | {"d_model": 16},
        ),
        "llama": (BYTE_BPE, size | {"max_position_embeddings": 512}),
        "gpt2": (BYTE_BPE, {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}),
        "distilgpt2": (GPT2, {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 512, "initializer_range": 0.3}),
        "t5": (
            SENTENCEPIECE,
            {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        ),
    }

    @cache
    def make(architecture="bert", head=False):
        folder = tmp_path_factory.mktemp(architecture)
        name, options = architectures[architecture]
        config = transformers.AutoConfig.for_model(
            architecture.replace("chat", "llama").replace("distilgpt2", "gpt2"),
            vocab_size=len(hf_tokenizer(name)),
            **options,
        )
        torch.manual_seed(0)
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        kind = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if is_masked else "CausalLM"
        getattr(transformers, f"AutoModelFor{kind}" if head else "AutoModel").from_config(config).save_pretrained(
            folder
        )
        hf_tokenizer(name).save_pretrained(folder)
        _UNCHANGING.add(str(folder))
        return folder

    return make


def _tokenizer(name, cache_dir=None):
    """Setting one up is half the time of a small run, so runs share those of the tiny models."""
    return shared_tokenizer(name) if name in _UNCHANGING and not cache_dir else Tokenizer(name, cache_dir=cache_dir)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, which spares its imports. Returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setitem(vars(ldata), "Tokenizer", _tokenizer)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(logging.getLogger("ldata"), "handlers", [])

    def run(*arguments, main=train.main, choices=None):
        monkeypatch.setattr(sys, "argv", ["ldata", *map(str, arguments)])
        try:
            cli.run(main, choices)
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run
