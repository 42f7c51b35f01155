"""Checks, for each text model family in transformers, that running unpadded computes what the model does.

Each family gets a tiny model with random weights and short windows. Texts that are longer than those run end to end,
and then one by one with the model's eager attention. The exit status is 1 if any family differs.

    HF_HUB_OFFLINE=1 python scripts/attention_census.py [MODEL_TYPE ...]
"""

import copy
import sys
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from ldata.modeling.unpadded import Unpadded

LENGTHS = np.array([90, 61, 3])
MOST_WEIGHTS = 30_000_000
SMALL = {
    **dict.fromkeys(["hidden_size", "embedding_size", "intermediate_size", "moe_intermediate_size"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["sliding_window", "local_attention", "attention_chunk_size", "window_size"], 40),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 300),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    **dict.fromkeys(["head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "hidden_size_per_layer_input"], 16),
    **dict.fromkeys(["n_group", "topk_group", "num_kv_shared_layers"], 1),
    "initializer_range": 0.1,
    "use_sliding_window": True,
    "max_window_layers": 2,
    "num_hidden_layers": 12,
}


def tiny_model(model_type: str) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict() | config_class.attribute_map
    config = config_class(**{name: value for name, value in SMALL.items() if name in defaults})
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("It does not shrink.")
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval()


@torch.no_grad()
def verdict(model_type: str) -> str:
    texts = [torch.randint(200, 300, (1, length)) for length in LENGTHS]
    try:
        model = tiny_model(model_type)
        eager = copy.deepcopy(model)
        eager.set_attn_implementation("eager")
        expected = torch.cat([eager(input_ids=ids, use_cache=False)[0] for ids in texts], dim=1)
    except Exception:  # these sizes do not suit the family, or it needs other inputs
        return "not built"
    if (unpadded := Unpadded.install(model, torch.arange(200, 232))) is None:
        return "padded"
    if unpadded.longest < LENGTHS[0]:
        return "padded beyond a length"
    states = model(input_ids=torch.cat(texts, dim=1), use_cache=False, **unpadded.inputs(LENGTHS))[0]
    return "unpadded and equal" if (states - expected).norm() < 1e-3 * expected.norm() else "DIFFERENT"


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    known = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    families = defaultdict(list)
    for model_type in sys.argv[1:] or sorted(known):
        families[verdict(model_type)].append(model_type)
    for name, members in families.items():
        print(f"{name} ({len(members)}): {', '.join(members)}")
    return 1 if "DIFFERENT" in families else 0


if __name__ == "__main__":
    sys.exit(main())
