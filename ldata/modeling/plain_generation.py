"""Generates without a cache and without padding, for a model whose `generate` computes otherwise than its training.

RWKV reads left padding as text, for instance, and RoBERTa as a decoder is given positions that it was not trained on.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def search_plainly(
    model: Any,
    inputs: Mapping[str, Tensor],
    choose: Callable[[Tensor, Tensor], Tensor],
    max_new_tokens: int,
    stop_ids: Sequence[int],
) -> Tensor:
    """Returns what `model.generate(**inputs, logits_processor=[choose])` should, by a pass for each row and token."""
    prompts = [ids[mask > 0] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    so_far = inputs.get("decoder_input_ids", inputs["input_ids"])
    start = so_far.shape[1]

    def next_logits(prompt: Tensor, row: Tensor) -> Tensor:
        if "decoder_input_ids" in inputs:
            return model(input_ids=prompt[None], decoder_input_ids=row[None], use_cache=False).logits[0, -1]
        return model(input_ids=torch.cat([prompt, row[start:]])[None], use_cache=False).logits[0, -1]

    for _ in range(max_new_tokens):
        logits = torch.stack([next_logits(prompt, row) for prompt, row in zip(prompts, so_far, strict=True)])
        so_far = torch.cat([so_far, choose(so_far, logits).argmax(dim=1, keepdim=True)], dim=1)
        if torch.isin(so_far[:, start:], so_far.new_tensor(stop_ids)).any(dim=1).all():
            break
    return so_far
