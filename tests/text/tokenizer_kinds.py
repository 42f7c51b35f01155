"""Tokenizers of every kind whose words ldata remembers, and a comparison with their own results.

Where a family's tokenizer is too large or gated, transformers' class for it supplies the steps, and a small
vocabulary is trained on awkward text, so that its merges span whatever the steps allow.
"""

import copy
import random
from functools import cache
from unittest.mock import patch

import numpy as np
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen3_5.tokenization_qwen3_5 import Qwen3_5Tokenizer

import ldata
from ldata.text import boundaries
from ldata.text import tokenizer as tokenizer_module
from tests.support import BYTE_BPE, GPT2, ROBERTA, SENTENCEPIECE, WORDPIECE, XLM_ROBERTA, hf_tokenizer

PIECES = [
    *" \n\t\r\x00\x0b\x1c\x85\xa0\u3000\u200b\u0600\ufffd\u0301\u0323\u0338\u2581\u212a¨.,/#'=>|]_中文，İßΣé한🙂aKs17",
    *["  ", "\n ", "\r\n", "'s", "'LL", "##", "``", "[SEP]", "[unused0]", "|||IP_ADDRESS|||", "<think>", "1234"],
    *[" "] * 12,
    *["otter", "Unriverlike", " the", "x" * 101],
]


def _trained(steps, *, byte_fallback=False):
    backend = Tokenizer(models.BPE(byte_fallback=byte_fallback, fuse_unk=byte_fallback))
    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES[:-1], k=30)) for _ in range(1000)]
    if byte_fallback:
        # As SentencePiece does, it learns within words, and a few merges that span them.
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        texts = [text.replace(" ", " \u2581") for text in texts[:50]] + ["\u2581\u2581\u2581 >\u2581<"] * 50
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)], "limit_alphabet": 40}
    else:
        backend.normalizer, backend.pre_tokenizer = steps
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1200, show_progress=False, **options))
    backend = Tokenizer(backend.model)
    backend.normalizer, backend.pre_tokenizer = steps
    loaded = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    loaded.add_tokens([transformers.AddedToken("<think>", normalized=False)])
    return loaded


def _steps_of(loaded):
    return loaded.backend_tokenizer.normalizer, loaded.backend_tokenizer.pre_tokenizer


def _split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return None, pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def changed(name, **steps):
    loaded = copy.deepcopy(hf_tokenizer(name))
    for part, step in steps.items():
        setattr(loaded.backend_tokenizer, part, step)
    return loaded


KINDS = {
    "bert": lambda: hf_tokenizer(WORDPIECE),
    "bert_cased": lambda: hf_tokenizer("google-bert/bert-base-cased"),
    "gpt2": lambda: hf_tokenizer(GPT2),
    "roberta": lambda: hf_tokenizer(ROBERTA),
    "roberta_with_prefix_space": lambda: changed(
        ROBERTA,
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True),
        post_processor=processors.ByteLevel(add_prefix_space=True, trim_offsets=True),
    ),
    "smollm2": lambda: transformers.PreTrainedTokenizerFast.from_pretrained(BYTE_BPE),  # as its own file has it
    "modernbert": lambda: hf_tokenizer("answerdotai/ModernBERT-base"),
    "llama3": lambda: _trained(_split_by(TikTokenConverter().pattern)),
    "qwen2": lambda: _trained(_steps_of(transformers.Qwen2Tokenizer())),
    "qwen3_5": lambda: _trained(_steps_of(Qwen3_5Tokenizer())),
    "tekken": lambda: _trained(_split_by(boundaries._KNOWN_PATTERNS["Tekken"])),
    "o200k": lambda: _trained(_split_by(boundaries._KNOWN_PATTERNS["o200k"])),
    "t5": lambda: hf_tokenizer(SENTENCEPIECE),
    "xlm_roberta": lambda: hf_tokenizer(XLM_ROBERTA),
    "albert": lambda: hf_tokenizer("albert/albert-base-v2"),
    "llama2": lambda: _trained(_steps_of(transformers.LlamaTokenizer()), byte_fallback=True),
    "llama2_legacy": lambda: _trained(
        (normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]), None),
        byte_fallback=True,
    ),
    "gemma": lambda: _trained(_steps_of(transformers.GemmaTokenizer()), byte_fallback=True),
}


@cache
def tokenizer_of(kind):
    return ldata.Tokenizer(KINDS[kind]())


def by_words(tokenizer, texts):
    """Returns what the memory of words gives, however short the texts and however long their words."""
    with patch.object(tokenizer_module, "_FEWEST_CHARACTERS", 0), patch("ldata.text.word_memory._LONG_WORD", 10**9):
        return tokenizer._by_words(texts)


def differing(tokenizer, texts):
    """Returns the texts whose ids, offsets or words are not those that the tokenizer gives for the whole text."""
    if (spread := by_words(tokenizer, texts)) is None:  # some text is left to the tokenizer, but not the others
        halves = [texts[: len(texts) // 2], texts[len(texts) // 2 :]]
        return [text for half in halves for text in differing(tokenizer, half)] if len(texts) > 1 else []
    ids, whole = tokenizer.encode_with_offsets(texts)
    opens_word = ldata.Ragged(spread.opens_word(), spread.ids.starts, spread.ids.lengths)
    offsets = ldata.Ragged(spread.offsets(range(len(texts))), spread.ids.starts, spread.ids.lengths)
    return [
        text
        for index, (text, encoding) in enumerate(zip(texts, whole, strict=True))
        if spread.ids[index].tolist() != ids[index].tolist()
        or list(map(tuple, offsets[index].tolist())) != encoding.offsets
        or opens_word[index].tolist() != (np.diff([-1, *encoding.word_ids]) != 0).tolist()
    ]
