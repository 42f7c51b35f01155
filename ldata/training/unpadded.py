"""Runs texts of any lengths through a Hugging Face model end to end, as one sequence without padding.

Only attention looks across tokens, so it alone is replaced: it takes the sequence apart again, into groups of texts of
similar length. A model in which texts would still affect one another gives no sign, so it is tested.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ldata.ragged import Array, spans
from ldata.training.isolation import isolates
from ldata.training.length_groups import similar_lengths
from ldata.training.models import first_position

_NAME = "ldata"
_KINDS_OF_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_PADDING_WORTH_A_GROUP = {"cpu": 1}  # a GPU takes longer to start a kernel than to attend over some padding
_ON_A_GPU = 8192


@dataclass
class Segments:
    """The texts in a sequence, the longest first.

    Attributes:
        shapes: The texts and the length of each group.
        padded, real: If any group has padding, the token at each place of the groups, and each token's place there.
        masks: For each group, [texts, 1, 1, length], or None if it has no padding.
    """

    shapes: list[tuple[int, int]]
    padded: Tensor | None
    real: Tensor | None
    masks: list[Tensor | None]

    @staticmethod
    def of(lengths: Array, device: torch.device) -> "Segments":
        groups = similar_lengths(lengths, None, _PADDING_WORTH_A_GROUP.get(device.type, _ON_A_GPU))
        shapes = [(stop - start, int(lengths[start])) for start, stop in groups]
        widths = np.repeat([length for _, length in shapes], [count for count, _ in shapes])
        if (widths == lengths).all():
            return Segments(shapes, None, None, [None] * len(shapes))
        padded = spans(np.cumsum(lengths) - lengths, widths).clip(max=lengths.sum() - 1)
        masks = (np.arange(lengths[start]) < lengths[start:stop, None, None, None] for start, stop in groups)
        return Segments(
            shapes,
            torch.from_numpy(padded),
            torch.from_numpy(spans(np.cumsum(widths) - widths, lengths)),
            [None if mask.all() else torch.from_numpy(mask) for mask in masks],
        )

    def split(self, states: Tensor) -> list[Tensor]:
        """From [tokens, heads, width] to [texts, heads, length, width] for each group."""
        states = states if self.padded is None else states.index_select(0, self.padded)
        groups = states.split([count * length for count, length in self.shapes])
        return [group.unflatten(0, shape).transpose(1, 2) for group, shape in zip(groups, self.shapes, strict=True)]

    def join(self, groups: list[Tensor]) -> Tensor:
        """From [texts, length, heads, width] for each group to [tokens, heads, width]."""
        states = torch.cat([group.flatten(0, 1) for group in groups])
        return states if self.real is None else states.index_select(0, self.real)


@torch.compiler.disable  # its shapes differ in every step
def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, segments: Any = None, **options: Any
) -> tuple[Tensor, None]:
    plain = AttentionInterface()["sdpa"]
    if segments is None:
        return plain(module, query, key, value, mask, **options)
    if (options.get("sliding_window") or np.inf) < segments.shapes[0][1]:
        raise RuntimeError(f"{type(module).__name__} attends within a window that its config does not name.")
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    groups = zip(
        *(segments.split(each[0].transpose(0, 1)) for each in (query, key, value)), segments.masks, strict=True
    )
    # Padding comes last, where a causal model does not look.
    attended = [plain(module, *states, None if is_causal else own, **options)[0] for *states, own in groups]
    return segments.join(attended)[None], None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])


@dataclass(frozen=True)
class Unpadded:
    """
    Attributes:
        longest: The longest text that it serves. Beyond, some layers attend within a window, which takes their masks.
    """

    longest: float
    first_position: int
    has_token_types: bool

    @staticmethod
    def install(model: Any, ids: Tensor) -> "Unpadded | None":
        """None for a model that cannot run so. Ordinary calls compute what they did. `ids` are as for `isolates`."""
        config = model.config.get_text_config()
        if config._attn_implementation != "sdpa" or config.is_encoder_decoder or not model._supports_attention_backend:
            return None
        # What a short test cannot show: Llama 4 scales attention by the place in the whole sequence.
        only_attends = set(getattr(config, "layer_types", None) or ()) <= _KINDS_OF_ATTENTION
        if not only_attends or getattr(config, "attn_temperature_tuning", False):
            return None
        windows = [getattr(config, name, None) for name in ("attention_chunk_size", "window_size")]
        windows += [getattr(config, "use_sliding_window", True) and getattr(config, "sliding_window", None)]
        windows += [getattr(config, "local_attention", 0) // 2]
        embeddings = getattr(model.base_model, "embeddings", None)
        has_types = (
            hasattr(embeddings, "token_type_embeddings")
            and "token_type_ids" in inspect.signature(model.forward).parameters
        )
        unpadded = Unpadded(min(filter(None, windows), default=np.inf), first_position(model.base_model), has_types)
        config._attn_implementation = _NAME
        if isolates(model, lambda lengths: unpadded.inputs(lengths, model.device), ids):
            return unpadded
        config._attn_implementation = "sdpa"
        return None

    def inputs(self, lengths: Array, device: torch.device) -> dict[str, Any]:
        """All but the ids, on the host, for texts of falling lengths."""
        positions = torch.from_numpy(spans(np.full_like(lengths, self.first_position), lengths))[None]
        # A mask of four dimensions is taken to be ready, so the model builds none for the whole sequence.
        inputs = {"position_ids": positions, "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool)}
        types = {"token_type_ids": torch.zeros_like(positions)} if self.has_token_types else {}
        return inputs | types | {"segments": Segments.of(lengths, device)}
