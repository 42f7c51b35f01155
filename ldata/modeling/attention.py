"""The attention function that ldata gives to Hugging Face models, and its choice of a kernel."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ldata.modeling import kernels
from ldata.modeling.devices import compute_dtype
from ldata.modeling.kernels import Options
from ldata.modeling.segments import UNLIMITED, Segments, Window

_NAME = "ldata"
_HALF_PRECISION = (torch.bfloat16, torch.float16)
_WIDEST_FLASH_HEAD = 256
_SDPA = AttentionInterface()["sdpa"]


class Layer(NamedTuple):
    """What a layer was seen to ask of its attention, in training."""

    head_width: int
    options: Options


class Choice(NamedTuple):
    """A kernel, with a description for the run's summary."""

    kernel: Callable[..., Tensor]
    description: str


def take_over_attention(model: Any) -> bool:
    """Gives the model ldata's attention function if it takes one, and returns whether it does."""
    config = model.config.get_text_config()
    # SDPA cannot cap scores, so transformers runs such models eagerly, or in older versions leaves the cap out.
    is_eager_for_its_cap = config._attn_implementation == "eager" and getattr(config, "attn_logit_softcapping", None)  # noqa: SLF001
    if config._attn_implementation not in ("sdpa", _NAME) and not is_eager_for_its_cap:  # noqa: SLF001
        return False
    if config.is_encoder_decoder or not model._supports_attention_backend:  # noqa: SLF001
        return False
    config._attn_implementation = _NAME  # noqa: SLF001
    return True


def choose_kernel(layers: Sequence[Layer], device: torch.device, dtype: torch.dtype) -> Choice:
    """Returns the fastest kernel that computes what all those layers ask for."""
    width = kernels.flash_width(max(layer.head_width for layer in layers))
    has_dropout = any(layer.options.dropout for layer in layers)
    is_capped = any(layer.options.softcap for layer in layers)
    if dtype not in _HALF_PRECISION and device.type != "cpu":
        obstacle = "flash attention needs bf16 or fp16"
    elif width > _WIDEST_FLASH_HEAD:
        obstacle = f"flash attention takes heads up to {_WIDEST_FLASH_HEAD} wide"
    elif not (dtype in _HALF_PRECISION and has_flash_kernel(device, dtype, width, has_dropout)):
        obstacle = "a CPU has no variable-length kernel" if device.type == "cpu" else "this card lacks flash attention"
    elif not is_capped:
        return Choice(kernels.flash, "variable-length flash attention, without padding")
    elif has_dropout or not _has_triton(device):
        obstacle = "FlexAttention needs Triton, and has no dropout"
    else:
        return Choice(kernels.flex, "FlexAttention without padding, since flash attention cannot cap scores")
    name = "plain matrix products for its capped scores" if is_capped else "SDPA"
    return Choice(kernels.batched, f"{name} over groups of texts, with no padding in other layers, since {obstacle}")


@cache
def has_flash_kernel(device: torch.device, dtype: torch.dtype, head_width: int, has_dropout: bool) -> bool:
    """Asks torch, which knows its own build and each card's limits, whether it can train with flash attention."""
    if device.type != "cuda":
        return False
    with torch.inference_mode(False), torch.enable_grad():
        states = torch.empty(1, 1, 8, head_width, dtype=dtype, device=device, requires_grad=True)
        call = torch.backends.cuda.SDPAParams(states, states, states, None, 0.1 if has_dropout else 0.0, False, False)
        return torch.backends.cuda.can_use_flash_attention(call)


@cache
def _has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, length, width], and returns [rows, length, heads, width] as transformers expects."""
    options = _options(module, arguments)
    if segments is not None:
        has_own_mask = attention_mask is not None and attention_mask.numel() > 1  # it was given one of a single entry
        if has_own_mask or arguments.get("position_bias") is not None or arguments.get("s_aux") is not None:
            raise TypeError(f"{type(module).__name__} adds terms of its own to the attention scores.")
        states = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)]
        return segments.kernel(*states, segments, options).unsqueeze(0), None

    # An ordinary call with padded rows, as in generation.
    if options.softcap is not None:
        attended = kernels.dense(query, key, value, mask=attention_mask, options=options)
        return attended.transpose(1, 2).contiguous(), None
    if query.device.type != "cpu" and key.shape[1] != query.shape[1] and not _flash_takes_groups(query):
        key, value = kernels.with_all_heads(key, query), kernels.with_all_heads(value, query)
        module = SimpleNamespace(is_causal=options.window.right == 0)  # or transformers would repeat them again
    return _SDPA(module, query, key, value, attention_mask, **arguments)


@torch.compiler.disable
def _flash_takes_groups(query: Tensor) -> bool:
    dtype = compute_dtype(query.device, query.dtype)
    return has_flash_kernel(query.device, dtype, kernels.flash_width(query.shape[3]), True)


def _options(module: Any, arguments: dict[str, Any]) -> Options:
    is_causal = arguments.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    size = arguments.get("sliding_window")
    reach = size - 1 if size else UNLIMITED  # transformers counts the query itself
    window = Window(reach, 0 if is_causal else reach)
    return Options(window, arguments.get("scaling"), arguments.get("dropout", 0.0), arguments.get("softcap"))


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
