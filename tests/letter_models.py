"""Tiny models over a vocabulary of letters, whose token rows a test can shape."""

import string

import tokenizers
import torch
import transformers

import ldata
from tests.support import quiet_trainer

CHAT_TOKENS = ("<reserved1>", "<reserved2>", "<turn>", "<done>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
LETTERS = 4 + len(string.printable)  # with <pad>, <end>, <unk> and <mask>, which come first
SIZE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZE | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
FAMILIES = {
    "llama": DECODER,
    "gemma3_text": DECODER,  # which scales its embeddings
    "gemma2": DECODER | {"attn_logit_softcapping": None},  # which caps its logits
    "phi": DECODER,  # whose head has a bias
    "mixtral": DECODER | {"num_local_experts": 3},
    "qwen3_moe": DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in SIDES.items()}
    | {"d_model": 32, "scale_embedding": True},
    "bert": SIZE | {"initializer_range": 0.2},
}
CHATS = [{"instruction": f"Is {number} a number?", "output": "yes"} for number in range(24)]


def letter_tokenizer(*special_tokens, chat_template=None):
    names = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>", "mask_token": "<mask>"}
    vocabulary = {token: index for index, token in enumerate([*names.values(), *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.chat_template = chat_template
    return tokenizer


def loader_of(family):
    kind = {"t5": "Seq2SeqLM", "bart": "Seq2SeqLM", "bert": "MaskedLM"}.get(family, "CausalLM")
    return getattr(transformers, f"AutoModelFor{kind}")


def letter_model(family="llama", rows=LETTERS, seed=0, **options):
    options = FAMILIES[family] | {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1} | options
    torch.manual_seed(seed)
    model = loader_of(family).from_config(transformers.AutoConfig.for_model(family, vocab_size=rows, **options))
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data.normal_()
    return model


def saved(folder, model=None, tokenizer=None):
    (model or letter_model()).save_pretrained(folder)
    (tokenizer or letter_tokenizer()).save_pretrained(folder)
    return folder


def chats(tokenizer, **options):
    options = {"split": ldata.NoSplit(), "sampler": ldata.ShuffleSampler(8), "max_length": 256} | options
    return ldata.InstructDataModule(CHATS, tokenizer, **options)


def fitted(objective, steps=2):
    quiet_trainer(max_steps=steps).fit(objective, objective.data)
    return objective.eval()


def quick(**options):
    """Returns an objective's options, with which two steps change a model by much."""
    return {"lr": 0.03, "optimizer": ldata.AdamW(warmup=0), "micro_batch_tokens": 10_000, "dropout": 0} | options


@torch.no_grad()
def outputs_of(model, vocabulary):
    """Returns the logits, or else the hidden states, for a text that has every token."""
    ids = torch.arange(1, vocabulary)[None]
    inputs = {"input_ids": ids, "decoder_input_ids": ids} if model.config.is_encoder_decoder else {"input_ids": ids}
    return model.eval()(**inputs)[0].float()


def opened_by_readme(adapter, monkeypatch):
    """Runs the code in an adapter's README, and returns the model that it makes."""
    code = (adapter / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    with monkeypatch.context() as patch:
        patch.chdir(adapter)
        exec(code, names := {})
    return names["model"]
