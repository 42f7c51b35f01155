"""Tries a model on a few tokens before training, for what its config does not say and no error would show."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ldata.common.errors import UserError, first_line, warn
from ldata.modeling.devices import tf32, to_device
from ldata.modeling.models import evaluating

# What a model raises if it does not take some input. Running out of memory is a RuntimeError too.
MODEL_ERRORS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)

_TEXT, _PADDING = 11, 5  # in tokens


@contextmanager
def probing(model: Any) -> Iterator[None]:
    """Turns gradients, dropout and lowered precision off for a while, and leaves the random generators as they are."""
    device = model.device
    with (
        torch.no_grad(),
        evaluating(model),
        tf32(device, False),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield


def probe(model: Any, inputs: Mapping[str, Any]) -> Any:
    """Returns the model's output for inputs that are on the host, as `probing` runs it."""
    with probing(model):
        return model(**to_device(inputs, model.device))


def differ(dtype: torch.dtype, first: Tensor, second: Tensor) -> bool:
    """Returns whether two results of a model are further apart than rounding in that type explains."""
    tolerance = max(1e-4, 16 * torch.finfo(dtype).eps)
    return first.shape != second.shape or bool((first - second).float().norm() > tolerance * first.float().norm())


@contextmanager
def trying_out(model: Any) -> Iterator[None]:
    """Surrounds all probes of a model. It refuses one that fails on text, and undoes what they would leave behind."""
    # NLLB-MoE sets this from the size of each batch that it evaluates, and goes on to train with it.
    capacities = {part: part.expert_capacity for part in model.modules() if hasattr(part, "expert_capacity")}
    attention_types = {part: part.attention_type for part in model.modules() if hasattr(part, "set_attention_type")}
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except MODEL_ERRORS as error:
        raise UserError(
            f"model.name: {type(model).__name__} does not run on a short text alone ({type(error).__name__}: "
            f"{first_line(error)}). Choose a model of another family."
        ) from error
    for part, capacity in capacities.items():
        part.expert_capacity = capacity
    if changed := [part for part, before in attention_types.items() if part.attention_type != before]:
        # BigBird does so for good, and would in training too, at a step that depends on micro-batches and ranks.
        model.config.attention_type = changed[0].attention_type
        warn(
            f"{type(model).__name__} gives up its sparse attention at the first short text, so it is trained and "
            f"exported with attention_type={changed[0].attention_type}."
        )


def check_is_causal(model: Any, inputs: Mapping[str, Any], key: str) -> None:
    """Refuses a model in which a prediction depends on later tokens of `inputs[key]`, which has one row."""
    ids = inputs[key]
    half = ids.shape[1] // 2
    with_other_end = torch.cat([ids[:, :half], ids[:, :half].flip(1)], dim=1)
    first, second = (probe(model, {**inputs, key: each}).logits for each in (ids, with_other_end))
    if first.shape[:-1] != ids.shape:
        raise UserError(f"model.name: {type(model).__name__} predicts no next tokens. Choose a language model.")
    # Later tokens can also change how earlier ones are rounded, by choosing experts. That leaves no gradient.
    if differ(torch.float32, first[:, :half], second[:, :half]) and not _has_no_gradient_from(half, model, inputs, key):
        raise UserError(
            f"model.name: in {type(model).__name__}, a token sees those that follow it, so training would show it its "
            "label. Choose a causal model or an encoder-decoder of another family."
        )


def _has_no_gradient_from(start: int, model: Any, inputs: Mapping[str, Any], key: str) -> bool:
    """Returns whether the logits before `start` are shown to have no gradient in the embeddings from there on."""
    ids = inputs[key].to(model.device)
    offsets = []

    def add_offset(module: nn.Module, arguments: Any, embedded: Tensor) -> Tensor:
        if not (arguments and torch.equal(arguments[0], ids)):
            return embedded
        offsets.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + offsets[-1]

    with probing(model), torch.enable_grad(), ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(add_offset))
        earlier = model(**to_device(inputs, model.device)).logits[:, :start]
        if not offsets:
            return False
        gradients = torch.autograd.grad(earlier.float().square().sum(), offsets, materialize_grads=True)
    return not any(gradient[:, start:].any() for gradient in gradients)


def is_neutral(model: Any, inputs: Mapping[str, Any], name: str) -> bool:
    """Returns whether a 0 for each token under that name gives what the model computes without it."""
    try:
        with_zeros = probe(model, {**inputs, name: torch.zeros_like(inputs["input_ids"])})
    except MODEL_ERRORS:
        return False
    return not differ(model.dtype, probe(model, inputs).logits, with_zeros.logits)


def try_in_training(model: Any, ids: Tensor) -> None:
    """Raises what the model raises on a short text in training mode, in which Reformer takes only one length."""
    with probing(model):
        model.train()(**to_device(_padded_row(model, ids, 0, 0), model.device))


def ignores_padding(model: Any, ids: Tensor, pad_id: int) -> bool:
    """Returns whether a row's logits are the same with padding on its right. In FNet or ConvBERT they are not."""
    alone, padded = (probe(model, _padded_row(model, ids, padding, pad_id)).logits for padding in (0, _PADDING))
    return not differ(model.dtype, alone[:, :_TEXT], padded[:, :_TEXT])


def _padded_row(model: Any, ids: Tensor, padding: int, pad_id: int) -> dict[str, Any]:
    text = ids[:, :_TEXT]
    row = pad(text, (0, padding), value=pad_id)
    inputs: dict[str, Any] = {"input_ids": row, "attention_mask": pad(torch.ones_like(text), (0, padding))}
    if model.can_generate():
        inputs["use_cache"] = False
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = row
    return inputs
