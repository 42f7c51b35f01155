"""Builds a tiny model with random weights of any family in transformers, by shrinking its default config."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

MAPPINGS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "multimodal": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
LOADERS = {
    "causal": transformers.AutoModelForCausalLM,
    "multimodal": transformers.AutoModelForImageTextToText,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "masked": transformers.AutoModelForMaskedLM,
}
MOST_WEIGHTS = 40_000_000
SPECIAL_TOKENS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
TOKENS, EMBEDDINGS = 260, 272  # the rows between are for the placeholders of images and sounds

# The first pattern that matches the whole name of a config's whole number decides its value.
WIDTH, HEAD = 32, 16
SIZES = {
    r"(src_|tgt_|decoder_|text_|unpadded_|entity_|shape_|pronunciation_)?vocab_size(_per_layer_input)?": EMBEDDINGS,
    r".*(hash|ngram|engram).*vocab.*": 64,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts|experts_top_k": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|mamba_n_?groups|o_groups|first_k_dense_replace|num_dense_layers": 1,
    r"indexer_kv_heads": 1,
    r"index(er)?_n_heads": 32,  # with few, scores are often all 0, and how ties are broken depends on the padding
    r"(mamba_n_heads|mamba_num_heads|n_mamba_heads)": 4,
    r".*(heads|n_head|num_head)": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|head_size|d_head|dim_head|d_kv|kv_channels|_rank|d_state|state_size|per_layer_input)": HEAD,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dim_ff|dff|d_inner|n_inner|feed_forward_size).*": 2 * WIDTH,
    r".*(mlp_dim|d_ssm|ff_dim)": 2 * WIDTH,
    r".*(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim|emb_size).*": WIDTH,
    r"dim|width|lru_width|d_latents|.*(proj_dim|projection_dim|output_dim|bottleneck_size)": WIDTH,
    r"adapter_.*_(dim|size)|codebook_dim": WIDTH,
    r"sliding_window(_size)?|local_attention|window_size|attention_chunk_size": 12,
    r"(mamba_)?chunk_size|index_topk|indexer_budget": 8,
    r"index_kpool": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(base|latent)_channels|num_filters": WIDTH,
    r"num_latents|.*_sparse_step|num_sparse_.*_layers": 2,
}
LAYERS = r"(num_|n_)?(hidden_|encoder_|decoder_|text_)?layers?|depth|num_blocks|.*_encoder_layers|num_.*coder_layers"
# Every auxiliary loss is asked for, and is large enough to show.
SETTINGS = {"output_router_logits": True, "z_loss_coefficient": 0.01, "is_moe": False, "default_language": "en_XX"}
SETTINGS |= dict.fromkeys(["router_aux_loss_coef", "aux_loss_coef", "router_z_loss_coef", "moe_loss_weight"], 0.1)
# Noise in routers would keep two passes from being compared.
SETTINGS |= dict.fromkeys(["router_jitter_noise", "input_jitter_noise", "moe_jitter_eps"], 0.0)
SETTINGS |= dict.fromkeys(["layerdrop", "encoder_layerdrop", "decoder_layerdrop", "moe_token_dropout"], 0.0)
# Hybrids get a layer of each kind.
SETTINGS |= {"attn_layer_indices": [1], "attn_layer_period": 2, "attn_layer_offset": 1}

_BERT = {"model_type": "bert", "vocab_size": EMBEDDINGS, "hidden_size": WIDTH, "intermediate_size": WIDTH}
_BERT |= {"num_hidden_layers": 2, "num_attention_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_THREE_AXES = {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 4], "partial_rotary_factor": 1.0}}
# By `model_type`, what a default config leaves open, or ties to the sizes above in a way of its own.
OF_TYPE: dict[str, dict[str, Any]] = {
    "encoder-decoder": {
        "encoder": _BERT,
        "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True},
        "decoder_start_token_id": 0,
        "pad_token_id": 1,
    },
    "apertus1p5": {"image_token_offset": TOKENS, "audio_token_offset": TOKENS + 4}
    | {"vision_tokenizer_config": {"codebook_size": 4}, "audio_tokenizer_config": {"codebook_size": 4}},
    "chameleon": {"vocabulary_map": {"<image>": TOKENS}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dots3_note": {"vision_config": {"adapter_merge_size": 2}},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": TOKENS, "<|extra_200|>": TOKENS + 1}},
    "ernie4_5_vl_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "granite4_vision": {
        "deepstack_layer_map": [[0, 0]],
        "downsample_rate": "1/2",
        "vision_config": {"hidden_size": 64},
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2, 3], "index_layers": [1, 3], "index_num_heads": 1}
    | {"layer_types": ["sliding_attention", "indexed_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "mistral4": {"head_dim": HEAD},
    "mobilebert": {"embedding_size": WIDTH // 2},
    "moshi": {"sliding_window": 3000},  # all its positions, as by default: only its cache knows of a window
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "qwen4_exp_text": {"indexer_n_heads": 32, "indexer_budget": 8, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "local"], "axial_pos_shape": [4, 10]}
    | {"max_position_embeddings": 64},
    "step3p5": {"sliding_window": 12},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_head_dim": WIDTH},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_head_dim": WIDTH},
    "zaya": {"num_experts_per_tok": 1},
}
OF_TYPE |= dict.fromkeys(["glm4v_text", "glm4v_moe_text", "glm_ocr_text", "hunyuan_vl_text"], _THREE_AXES)
OF_TYPE |= dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"], _THREE_AXES)
OF_TYPE |= {f"qwen{name}_thinker": {"vision_start_token_id": TOKENS} for name in ("2_5_omni", "3_omni_moe")}


def byte_tokenizer() -> Any:
    """Returns a tokenizer with a token for each byte, which frames a text as BART's does."""
    tokens = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL_TOKENS)


def write_tiny_model(kind: str, family: str, folder: Path, **settings: Any) -> None:
    """Saves a model that transformers can load and train on text, or raises the error of the first attempt at one.

    Args:
        settings: Values for the config, which override those that shrinking gives.
    """
    errors = []
    # A folder that users bring holds the whole multimodal model, though a causal class may load its text model alone.
    loader = LOADERS["multimodal" if kind == "causal" and family in MAPPINGS["multimodal"] else kind]
    for layers, leaves_out in _attempts():
        try:
            config = _tiny_config(kind, family, layers, leaves_out, settings)
            _build(loader, config).save_pretrained(folder)
            if missing := loader.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]:
                raise ValueError(f"transformers does not load the {min(missing)} that it has saved.")
        except Exception as error:
            errors.append(error)
        else:
            byte_tokenizer().save_pretrained(folder)
            return
    raise errors[0]


def _attempts() -> Iterator[tuple[int | None, str]]:
    """Yields a number of layers, or None for the family's own, and a pattern for the sizes that stay as they are."""
    for leaves_out in ("", r".*(head_dim|rotary_dim|d_head)"):
        for layers in (4, None):
            yield layers, leaves_out


def _tiny_config(kind: str, family: str, layers: int | None, leaves_out: str, settings: dict[str, Any]) -> Any:
    config_class = transformers.CONFIG_MAPPING[family]
    is_pair = family == "encoder-decoder"  # of two other families, and so without a default config
    values = OF_TYPE[family] if is_pair else _shrunk(config_class(), layers, leaves_out)
    if kind == "causal" and (family in MAPPINGS["masked"] or family in MAPPINGS["seq2seq"] or "is_decoder" in values):
        values = values | {"is_decoder": True, "is_encoder_decoder": False}
    return config_class(**_merged(values, settings))


def _merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(values.get(name), dict)
        merged[name] = _merged(values[name], value) if is_nested else value
    return merged


def _shrunk(config: Any, layers: int | None, leaves_out: str) -> dict[str, Any]:
    """Returns the arguments that make a small config of that one's class."""
    defaults = config.to_dict()
    own_layers = {value for name, value in defaults.items() if re.fullmatch(LAYERS, name) and type(value) is int}
    values: dict[str, Any] = {}
    for name, default in defaults.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(vars(config).get(name), transformers.PreTrainedConfig):
            # A tower for images or sound is never run, so one layer of it is enough.
            part = getattr(config, name)
            is_tower = re.search("vision|audio|visual|image", name)
            values[name] = _shrunk(part, layers and (1 if is_tower else layers), leaves_out)
            values[name] |= {"model_type": part.model_type} if part.model_type else {}
        elif name in SETTINGS:
            values[name] = SETTINGS[name]
        elif name == "is_decoder" or re.fullmatch(leaves_out, name):
            values[name] = default
        elif re.fullmatch(r".*_token_(id|index)|(pad|bos|eos)_index", name):
            values[name] = _token_id(name, default, len(values))
        elif re.fullmatch(LAYERS, name) and type(default) is int and size is None:
            values[name] = min(layers or default, default)
        elif size is not None and (type(default) is int or (default is None and _must_be_given(name))):
            values[name] = size if default != 0 else 0
        elif isinstance(default, list | tuple) and layers and len(default) in own_layers and len(default) > layers:
            values[name] = [size] * layers if size else _each_kind(default, layers)
        elif size is not None and isinstance(default, list | tuple) and len(default) <= 4:
            values[name] = [size] * len(default)
        elif name == "rope_parameters" and isinstance(default, dict) and "mrope_section" in default and not leaves_out:
            pairs = int(HEAD * default.get("partial_rotary_factor", 1)) // 2
            values[name] = default | {"mrope_section": [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]}
    if "head_dim" in values and "qk_rope_head_dim" in values:
        values["head_dim"] = values["qk_rope_head_dim"]
    for derived in ("qk_head_dim", "attention_hidden_size"):
        values.pop(derived, None)
    if "router_aux_loss_coef" in values:
        values["output_router_logits"] = True
    if config.is_encoder_decoder:
        values.setdefault("decoder_start_token_id", 2)
    return _merged(values, OF_TYPE.get(config.model_type, {}))


def _must_be_given(name: str) -> bool:
    return bool(
        re.search(
            "vocab_size$|experts|head_dim$|num_key_value_heads|n_group|topk_group|indexer_kv|moe_intermediate", name
        )
    )


def _token_id(name: str, default: Any, number: int) -> int | None:
    for start, token_id in {"bos": 0, "cls": 0, "pad": 1, "eos": 2, "sep": 2, "decoder_start": 2, "mask": 3}.items():
        if name.startswith(start):
            return token_id
    return TOKENS + number % (EMBEDDINGS - TOKENS) if type(default) is int and default >= TOKENS else default


def _each_kind(of_layers: Sequence[Any], layers: int) -> list[Any]:
    """Shortens a list with an entry for each layer, keeping the last entry and each different one."""
    kinds = [entry for index, entry in enumerate(of_layers) if entry not in of_layers[:index]]
    return [*(kinds * layers)[: layers - 1], of_layers[-1]]


def _build(loader: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = loader.from_config(config)
    if (count := sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))) > MOST_WEIGHTS:
        raise ValueError(f"It does not shrink below {count:,} weights.")
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():  # or biases and gates that start at 0 would hide faults
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    ids = torch.randint(4, TOKENS, (2, 20))
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    if model.can_generate():
        inputs["use_cache"] = False
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs).logits
    if logits.shape[0] != len(ids) or not logits.isfinite().all():
        raise ValueError("It gives no finite logits for each row of a text batch.")
    return model
