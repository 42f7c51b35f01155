"""Models with random weights and real tokenizers."""

import torch
import transformers

from tests.support import BYTE_BPE, CHAT, GPT2, ROBERTA, SENTENCEPIECE, WORDPIECE, hf_tokenizer

BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
SIZE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZE["initializer_range"] = 0.3  # large enough for different texts to get different embeddings
# Two layers, of which at least the first has a window, and queries that share their keys.
WINDOWED = SIZE | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8, "sliding_window": 6}
WINDOWED |= {"pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 512}
CAPPED = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
ARCHITECTURES = {
    "bert": (WORDPIECE, SIZE),
    "roberta": (ROBERTA, SIZE | {"max_position_embeddings": 514}),
    "distilbert": (WORDPIECE, {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}),
    "albert": (WORDPIECE, SIZE | {"embedding_size": 8, "pad_token_id": 0}),
    "modernbert": (
        WORDPIECE,
        SIZE
        | {"num_hidden_layers": 2, "local_attention": 8}  # the second layer has the window
        | {"pad_token_id": 0, "bos_token_id": 101, "eos_token_id": 102, "cls_token_id": 101, "sep_token_id": 102},
    ),
    "esm": (WORDPIECE, SIZE | {"pad_token_id": 0, "mask_token_id": 103, "position_embedding_type": "rotary"}),
    "chat": (CHAT, SIZE | {"max_position_embeddings": 512}),
    "gemma2": (CHAT, WINDOWED | CAPPED | {"sliding_window": 512}),
    "windowed_gemma2": (CHAT, WINDOWED | CAPPED),
    "mistral": (CHAT, WINDOWED),
    "gemma3_text": (CHAT, WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}),
    "opt": (GPT2, SIZE | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "gpt_neo": (GPT2, {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "attention_types": [[["global"], 1]]}),
    "bloom": (GPT2, {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "bart": (
        ROBERTA,
        {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in BART.items()} | {"d_model": 16},
    ),
    "llama": (BYTE_BPE, SIZE | {"max_position_embeddings": 512}),
    "gpt2": (BYTE_BPE, {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}),
    "distilgpt2": (GPT2, {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 512, "initializer_range": 0.3}),
    "t5": (
        SENTENCEPIECE,
        {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    ),
}


def write(folder, architecture, head, layers=None):
    name, options = ARCHITECTURES[architecture]
    model_type = architecture.removeprefix("windowed_").replace("chat", "llama").replace("distilgpt2", "gpt2")
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(hf_tokenizer(name)), **options)
    if layers:
        config.num_hidden_layers = layers
    torch.manual_seed(0)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if is_masked else "CausalLM"
    getattr(transformers, f"AutoModelFor{kind}" if head else "AutoModel").from_config(config).save_pretrained(folder)
    hf_tokenizer(name).save_pretrained(folder)
    return folder
