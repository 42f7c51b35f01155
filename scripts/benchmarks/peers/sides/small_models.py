"""The models of the pre-training comparisons. They have random weights, which cost as much to train as any."""

from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, ModernBertConfig

from peers.job import BERT_TOKENIZER


def save(folder: Path) -> None:
    """Writes the model that the folder is named after, with its tokenizer."""
    torch.manual_seed(0)
    width = {"hidden_size": 256, "num_attention_heads": 4}
    if folder.name == "small-bert":
        config, tokenizer = BertConfig(num_hidden_layers=4, intermediate_size=1024, **width), BERT_TOKENIZER
    else:  # as in ModernBERT-base, two layers in three have a window, and the feed-forward layer is 1.5 times as wide
        config = ModernBertConfig(num_hidden_layers=6, intermediate_size=384, **width)
        tokenizer = "answerdotai/ModernBERT-base"
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
