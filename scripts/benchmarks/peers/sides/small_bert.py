"""The model of the pre-training comparisons."""

import torch
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM

from peers.job import BERT_TOKENIZER


def save(folder: str) -> None:
    """BERT-Mini's shape with random weights, which cost as much to train as any."""
    torch.manual_seed(0)
    config = BertConfig(num_hidden_layers=4, hidden_size=256, num_attention_heads=4, intermediate_size=1024)
    BertForMaskedLM(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(BERT_TOKENIZER).save_pretrained(folder)
