"""Generates text from draws that are given, so that a row's text depends neither on its batch nor on its rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ldata.common.errors import check_int, check_number
from ldata.common.ragged import Array
from ldata.modeling.plain_generation import search_plainly
from ldata.modeling.routers import routed_stacks, taking_router_logits


@dataclass(frozen=True)
class Sampling:
    """Says how the next token is chosen. It is the likeliest one, unless any of the first four options is set.

    With `temperature` or `top_p` at 0, it is the likeliest too. The options act in the order of transformers:
    `repetition_penalty`, `temperature`, `top_k`, `top_p`, `min_p`.

    Args:
        temperature: The logits are divided by this.
        top_p: Only the likeliest tokens whose probabilities add up to this are drawn from.
        top_k: Only so many of the likeliest tokens are drawn from.
        min_p: Only tokens with at least this share of the likeliest one's probability are drawn from.
        repetition_penalty: Divides the positive logits of the tokens so far, and multiplies their negative ones.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None:
            check_number("model.temperature", self.temperature)
        if self.top_p is not None:
            check_number("model.top_p", self.top_p, 0, 1)
        check_int("model.top_k", self.top_k, optional=True)
        if self.min_p is not None:
            check_number("model.min_p", self.min_p, 0, 1)
        if self.repetition_penalty is not None:
            check_number("model.repetition_penalty", self.repetition_penalty, 0.01)

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always chosen."""
        if all(option is None for option in (self.temperature, self.top_p, self.top_k, self.min_p)):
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
    decoder_prompt: Sequence[int] = (),
    plainly: bool = False,
) -> Generated:
    """Returns what the model generates from the prompts `ids`, whose attention mask is `mask`.

    Args:
        stop_ids: The tokens that end a row.
        vocabulary: Ids from this one on only round the embedding matrix up, and are never chosen.
        sampling: Without it, or without `draws`, the likeliest token is chosen.
        draws: A number from [0, 1) for each token, as [rows, max_new_tokens].
        decoder_prompt: The tokens that an encoder-decoder's decoder starts from, which are not returned.
        plainly: Runs the model on each row's whole text for each token, and not through its own `generate`.
    """
    from transformers import GenerationConfig

    chosen_logprobs: list[Tensor] = []
    # A row's last token stands in for its padding, which would make a penalty depend on the batch.
    prompts = ids.new_tensor(decoder_prompt).repeat(len(ids), 1) if decoder_prompt else ids.where(mask > 0, ids[:, -1:])
    seen_tokens = [prompts]

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        """Chooses the next tokens, and returns scores that make the model's greedy search take them."""
        logprobs = logits.float().log_softmax(dim=1)[:, :vocabulary]
        scores = logprobs
        if sampling and sampling.repetition_penalty:
            scores = _penalized(logits.float(), torch.cat(seen_tokens, dim=1), sampling.repetition_penalty)
            scores = scores[:, :vocabulary]
        if sampling is None or sampling.is_greedy or draws is None:
            chosen = scores.argmax(dim=1, keepdim=True)
        else:
            position = len(chosen_logprobs)
            chosen = sampling.choose(scores, torch.from_numpy(draws[:, position]))[:, None]
        seen_tokens.append(chosen)
        chosen_logprobs.append(logprobs.gather(1, chosen))
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    original_config = model.generation_config
    inputs = {"input_ids": ids, "attention_mask": mask}
    if decoder_prompt:
        inputs["decoder_input_ids"] = prompts
    # The config is swapped, since one that is passed as an argument would be filled in from the model's own.
    model.generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        use_cache=True,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=pad_id,
        decoder_start_token_id=decoder_prompt[0] if decoder_prompt else None,
    )
    try:
        with taking_router_logits(routed_stacks(model)):
            if plainly:
                output = search_plainly(model, inputs, choose, max_new_tokens, stop_ids)
            else:
                output = model.generate(**inputs, logits_processor=[choose])
    finally:
        model.generation_config = original_config

    tokens = output[:, len(decoder_prompt) or ids.shape[1] :]
    logprobs = torch.cat(chosen_logprobs[: tokens.shape[1]], dim=1)
    stops = torch.isin(tokens, tokens.new_tensor(stop_ids)).long()
    earlier_stops = stops.cumsum(dim=1) - stops
    padding = (0, max_new_tokens - tokens.shape[1])
    return Generated(pad(tokens, padding), pad(logprobs, padding), pad(earlier_stops == 0, padding))


def _penalized(logits: Tensor, tokens: Tensor, penalty: float) -> Tensor:
    seen = logits.gather(1, tokens)
    return logits.scatter(1, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))
