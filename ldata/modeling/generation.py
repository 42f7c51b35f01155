"""Generation whose every draw is given, so that a row's text depends neither on its batch nor on its rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ldata.common.errors import UserError, check_number
from ldata.common.ragged import Array


@dataclass(frozen=True)
class Sampling:
    """Greedy with neither option, or with either at 0."""

    temperature: float | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None:
            check_number("model.temperature", self.temperature)
        if self.top_p is not None:
            check_number("model.top_p", self.top_p, 0, 1)
        if self.temperature not in (None, 1) and self.top_p not in (None, 1):
            raise UserError("model.temperature and model.top_p are both set. Remove one.")

    @property
    def is_greedy(self) -> bool:
        return (self.temperature is None and self.top_p is None) or 0 in (self.temperature, self.top_p)

    def choose(self, logprobs: Tensor, draws: Tensor) -> Tensor:
        """For each row, the token at which the cumulative probability passes its draw from [0, 1)."""
        weights = ((logprobs - logprobs.amax(dim=1, keepdim=True)) / max(self.temperature or 1, 1e-30)).softmax(dim=1)
        if self.top_p not in (None, 1):
            falling, order = weights.sort(dim=1, descending=True, stable=True)
            weights = weights.scatter(1, order, falling * (falling.cumsum(dim=1) - falling < self.top_p))
        cumulative = weights.cumsum(dim=1)
        # Counted from just above 0 up to the total, so that no token without weight can be met.
        return torch.searchsorted(cumulative, (1 - draws[:, None]).to(cumulative) * cumulative[:, -1:])[:, 0]


class Generated(NamedTuple):
    """[rows, max_new_tokens] each.

    Attributes:
        logprobs: The model's own, before temperature and top-p.
        is_token: True up to and including the token that stops a row.
    """

    tokens: Tensor
    logprobs: Tensor
    is_token: Tensor


def generate(
    model: Any,
    ids: Tensor,
    mask: Tensor,
    *,
    max_new_tokens: int,
    stop_ids: Sequence[int],
    pad_id: int,
    vocabulary: int,
    sampling: Sampling | None = None,
    draws: Array | None = None,
) -> Generated:
    """`draws` is [rows, max_new_tokens]. Ids from `vocabulary` on only round an embedding up, and are never chosen."""
    from transformers import GenerationConfig

    chosen_logprobs: list[Tensor] = []

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        logprobs = logits.float().log_softmax(dim=1)[:, :vocabulary]
        if sampling is None or sampling.is_greedy or draws is None:
            chosen = logprobs.argmax(dim=1, keepdim=True)
        else:
            chosen = sampling.choose(logprobs, torch.from_numpy(draws[:, len(chosen_logprobs)]))[:, None]
        chosen_logprobs.append(logprobs.gather(1, chosen))
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    own = model.generation_config
    kept = {name: getattr(own, name, None) for name in ("decoder_start_token_id", "forced_bos_token_id")}
    # Passed as an argument, it would be filled in from the model's own.
    model.generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        use_cache=True,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=pad_id,
        **kept,
    )
    try:
        output = model.generate(input_ids=ids, attention_mask=mask, logits_processor=[choose])
    finally:
        model.generation_config = own
    tokens = output[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :]
    stops = torch.isin(tokens, tokens.new_tensor(stop_ids)).long()
    logprobs = torch.cat(chosen_logprobs[: tokens.shape[1]], dim=1)
    missing = (0, max_new_tokens - tokens.shape[1])
    return Generated(pad(tokens, missing), pad(logprobs, missing), pad(stops.cumsum(dim=1) - stops == 0, missing))
