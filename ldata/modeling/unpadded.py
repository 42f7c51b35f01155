"""Runs texts of any lengths through a Hugging Face model end to end, as one sequence without padding.

Only attention looks across tokens, so it alone is replaced, by kernels that know where each text starts. A model in
which texts would still affect one another gives no sign, so it is tested.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata.common.ragged import Array, spans
from ldata.modeling import kernels
from ldata.modeling.attention import Choice, Layer, choose_kernel, take_over_attention
from ldata.modeling.devices import compute_dtype, to_device
from ldata.modeling.isolation import isolates
from ldata.modeling.models import first_position
from ldata.modeling.segments import UNLIMITED, Segments

_KINDS_OF_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class Unpadded:
    """Makes the inputs with which a model runs unpadded.

    Attributes:
        longest: The longest text that it serves. There is a limit only where the model's masks hide keys in a way
            that its layers do not tell the attention function about, as with attention in chunks.
    """

    model: Any
    first_position: int
    has_token_types: bool
    layers: Sequence[Layer] = ()
    longest: float = math.inf

    @staticmethod
    def install(model: Any, ids: Tensor) -> "Unpadded | None":
        """None for a model that cannot run so. Ordinary calls compute what they did. `ids` are as for `isolates`."""
        if not take_over_attention(model):
            return None
        config = model.config.get_text_config()
        # What a short test cannot show: Llama 4 scales attention by the place in the whole sequence.
        only_attends = set(getattr(config, "layer_types", None) or ()) <= _KINDS_OF_ATTENTION
        if not only_attends or getattr(config, "attn_temperature_tuning", False):
            return None
        embeddings = getattr(model.base_model, "embeddings", None)
        has_types = (
            hasattr(embeddings, "token_type_embeddings")
            and "token_type_ids" in inspect.signature(model.forward).parameters
        )
        unpadded = Unpadded(model, first_position(model.base_model), has_types)
        if not isolates(model, lambda lengths: unpadded._inputs(lengths, kernels.batched), ids):
            return None
        if not (layers := unpadded._watch_layers(ids)):
            return None
        return replace(unpadded, layers=layers, longest=_longest_text(config, layers))

    def choice(self) -> Choice:
        """Returns the kernel for the model's device, and for the precision that is in force."""
        device = self.model.device
        return choose_kernel(self.layers, device, compute_dtype(device, self.model.dtype))

    def inputs(self, lengths: Array) -> dict[str, Any]:
        """Returns all inputs but the ids, for texts of falling lengths."""
        return self._inputs(lengths, self.choice().kernel)

    def _inputs(self, lengths: Array, kernel: Callable[..., Tensor]) -> dict[str, Any]:
        positions = torch.from_numpy(spans(np.full_like(lengths, self.first_position), lengths))[None]
        # A mask of four dimensions is taken to be ready, so the model builds none for the whole sequence.
        inputs = {"position_ids": positions, "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool)}
        types = {"token_type_ids": torch.zeros_like(positions)} if self.has_token_types else {}
        return inputs | types | {"segments": Segments(lengths, self.model.device, kernel)}

    def _watch_layers(self, ids: Tensor) -> list[Layer]:
        """Runs one short text, and notes what each layer asks for."""
        layers = []

        def watching(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: kernels.Options) -> Tensor:
            layers.append(Layer(max(query.shape[2], value.shape[2]), options))
            return kernels.batched(query, key, value, segments, options)

        inputs = self._inputs(np.array([2]), watching) | {"input_ids": ids[None, :2], "use_cache": False}
        device = self.model.device
        # The model's dropout is on, and must not change the weights that are drawn after this.
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            self.model(**to_device(inputs, device))
        return layers


def describe_attention(model: Any, unpadded: Unpadded | None) -> str:
    """Says for the run's summary how the model attends, and why."""
    if unpadded is not None:
        description = unpadded.choice().description
        if unpadded.longest == math.inf:
            return description
        return f"{description}; texts of over {unpadded.longest:,} tokens are padded, as they need the model's masks"
    if model.config.is_encoder_decoder:
        return "the model's own over padded groups of rows, since it is an encoder-decoder"
    return f"the model's own over padded groups of rows, since {type(model).__name__} cannot keep texts apart otherwise"


def _longest_text(config: Any, layers: Sequence[Layer]) -> float:
    # A config whose layers differ refuses to give one value for all.
    configs = list(config.per_layer_config) if config.is_heterogeneous else [config] * len(layers)
    limits = [getattr(each, name, None) for each in configs for name in ("attention_chunk_size", "window_size")]
    windows = [getattr(each, "sliding_window", None) for each in configs if getattr(each, "use_sliding_window", True)]
    kinds = getattr(config, "layer_types", None)
    in_config = [kind == "sliding_attention" for kind in kinds] if kinds else [any(windows)] * len(layers)
    asked_for = [layer.options.window.left != UNLIMITED for layer in layers]
    if asked_for != in_config:  # then only the masks are sure to be right
        limits += windows
        limits += [layer.options.window.left + 1 for layer in layers]
    return min(filter(None, limits), default=math.inf)
