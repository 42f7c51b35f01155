"""Generates text from draws that are given, so that a row's text depends neither on its batch nor on its rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ldata.common.errors import check_int, check_number
from ldata.common.ragged import Array


@dataclass(frozen=True)
class Sampling:
    """Says how the next token is chosen. With no option, or with `temperature` or `top_p` at 0, it is the likeliest.

    The options act in the order of transformers: `temperature`, `top_k`, `top_p`, `min_p`.

    Args:
        temperature: The logits are divided by this.
        top_p: Only the likeliest tokens whose probabilities add up to this are drawn from.
        top_k: Only so many of the likeliest tokens are drawn from.
        min_p: Only tokens with at least this share of the likeliest one's probability are drawn from.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None:
            check_number("model.temperature", self.temperature)
        if self.top_p is not None:
            check_number("model.top_p", self.top_p, 0, 1)
        check_int("model.top_k", self.top_k, optional=True)
        if self.min_p is not None:
            check_number("model.min_p", self.min_p, 0, 1)

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always chosen."""
        if self == Sampling():
            return True
        return self.temperature == 0 or self.top_p == 0

    def choose(self, logprobs: Tensor, draws: Tensor) -> Tensor:
        """Returns [rows]: for each row, the token at which the cumulative probability reaches 1 minus its draw.

        With the probabilities [0.2, 0.5, 0.3], the draws 0.9, 0.5 and 0.1 choose the tokens 0, 1 and 2.

        Args:
            logprobs: The model's log-probabilities, as [rows, vocabulary].
            draws: A number from [0, 1) for each row.
        """
        temperature = max(self.temperature or 1, 1e-30)
        weights = ((logprobs - logprobs.amax(dim=1, keepdim=True)) / temperature).softmax(dim=1)
        if self.top_k is not None and self.top_k < weights.shape[1]:
            weights = weights * (weights >= weights.topk(self.top_k, dim=1).values[:, -1:])
            weights /= weights.sum(dim=1, keepdim=True)
        if self.top_p not in (None, 1):
            falling, order = weights.sort(dim=1, descending=True, stable=True)
            is_in_nucleus = falling.cumsum(dim=1) - falling < self.top_p
            weights = weights.scatter(1, order, falling * is_in_nucleus)
        if self.min_p:
            weights = weights * (weights >= self.min_p * weights.amax(dim=1, keepdim=True))
        cumulative = weights.cumsum(dim=1)
        # The thresholds run from just above 0 up to the total, so that no token without weight can be met.
        thresholds = (1 - draws[:, None]).to(cumulative) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds)[:, 0]


class Generated(NamedTuple):
    """The tokens that a model has generated. Each tensor is [rows, max_new_tokens].

    Attributes:
        logprobs: The model's own for those tokens, before temperature and top-p.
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
    """Returns what the model generates from the prompts `ids`, whose attention mask is `mask`.

    Args:
        stop_ids: The tokens that end a row.
        vocabulary: Ids from this one on only round the embedding matrix up, and are never chosen.
        sampling: Without it, or without `draws`, the likeliest token is chosen.
        draws: A number from [0, 1) for each token, as [rows, max_new_tokens].
    """
    from transformers import GenerationConfig

    chosen_logprobs: list[Tensor] = []

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        """Chooses the next tokens, and returns scores that make the model's greedy search take them."""
        logprobs = logits.float().log_softmax(dim=1)[:, :vocabulary]
        if sampling is None or sampling.is_greedy or draws is None:
            chosen = logprobs.argmax(dim=1, keepdim=True)
        else:
            position = len(chosen_logprobs)
            chosen = sampling.choose(logprobs, torch.from_numpy(draws[:, position]))[:, None]
        chosen_logprobs.append(logprobs.gather(1, chosen))
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    original_config = model.generation_config
    start_ids = {
        name: getattr(original_config, name, None) for name in ("decoder_start_token_id", "forced_bos_token_id")
    }
    # The config is swapped, since one that is passed as an argument would be filled in from the model's own.
    model.generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        use_cache=True,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=pad_id,
        **start_ids,
    )
    try:
        output = model.generate(input_ids=ids, attention_mask=mask, logits_processor=[choose])
    finally:
        model.generation_config = original_config

    prompt_length = 1 if model.config.is_encoder_decoder else ids.shape[1]  # a decoder starts from one token
    tokens = output[:, prompt_length:]
    logprobs = torch.cat(chosen_logprobs[: tokens.shape[1]], dim=1)
    stops = torch.isin(tokens, tokens.new_tensor(stop_ids)).long()
    earlier_stops = stops.cumsum(dim=1) - stops
    padding = (0, max_new_tokens - tokens.shape[1])
    return Generated(pad(tokens, padding), pad(logprobs, padding), pad(earlier_stops == 0, padding))
