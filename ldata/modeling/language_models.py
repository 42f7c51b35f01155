"""The models that generate text: causal ones and encoder-decoders."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ldata.common.ragged import Array
from ldata.modeling.backbone import Backbone
from ldata.modeling.devices import to_device
from ldata.modeling.generation import Generated, generate
from ldata.modeling.head import Head
from ldata.modeling.isolation import Isolation, find_isolation
from ldata.modeling.micro_batches import MicroBatch, lengths_to_last
from ldata.modeling.token_model import LABEL_WEIGHTS, Batch, Labels, TokenModel, example_ids
from ldata.text.masking import IGNORED
from ldata.text.tokenizer import Tokenizer

_INPUT_NAMES = ("input_ids", "attention_mask", "position_ids")


class LanguageModel(TokenModel):
    """A `TokenModel` that can generate."""

    def generate(
        self, ids: Tensor, mask: Tensor, max_new_tokens: int, stop_ids: Sequence[int], **options: Any
    ) -> Generated:
        """Continues each prompt until one of `stop_ids`. It is greedy unless it gets `sampling` and `draws`."""
        return generate(
            self.model,
            ids,
            mask,
            max_new_tokens=max_new_tokens,
            stop_ids=stop_ids,
            pad_id=self.tokenizer.pad_id,
            vocabulary=len(self.tokenizer.is_ordinary),
            **options,
        )

    def add_stop_tokens(self, stop_ids: Sequence[int]) -> None:
        """Adds those to the model's generation config, so that an export stops where it was trained to."""
        config = self.model.generation_config
        known = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
        config.eos_token_id = sorted({*stop_ids, *known}) or None


class CausalLM(LanguageModel):
    """Predicts each next token. A batch has `input_ids`, and `labels` that are not shifted, with -100 for none.

    A batch with `position_ids` and no `attention_mask` is packed: a row starts at each position 0, and sees no other.
    """

    def __init__(self, backbone: Backbone, tokenizer: Tokenizer) -> None:
        head = Head(backbone.model, {"input_ids": example_ids(tokenizer)})
        super().__init__(backbone, tokenizer, head, _INPUT_NAMES)
        self._isolation: Isolation | None = None

    def prepare_for_packs(self, longest_row: int) -> None:
        """Finds the inputs that keep packed rows apart, or refuses the model. The first packed batch does so too."""
        if self._isolation is None:
            with torch.autocast(self.model.device.type, enabled=False):  # its rounding would hide a faint leak
                self._isolation = find_isolation(self.model, example_ids(self.tokenizer)[0], longest_row)

    def align_labels(self, batch: Batch) -> Batch:
        batch = super().align_labels(batch)
        labels = batch["labels"]
        if _is_packed(batch):  # nothing in its own row predicts a first token
            labels = labels.masked_fill(batch["position_ids"] == 0, IGNORED)
        shifted = {**batch, "labels": pad(labels[:, 1:], (0, 1), value=IGNORED)}
        if LABEL_WEIGHTS in batch:
            shifted[LABEL_WEIGHTS] = pad(batch[LABEL_WEIGHTS][:, 1:], (0, 1))
        return shifted

    def lengths(self, batch: Batch) -> Tensor:
        return lengths_to_last(batch["labels"] != IGNORED)

    def cut(self, batch: Batch, most_tokens: int | None) -> list[MicroBatch]:
        if _is_packed(batch) and self.backbone.unpadded:
            return self.backbone.micro_batcher(most_tokens)(*_rows_in_packs(batch))
        return super().cut(batch, most_tokens)

    def inputs(self, batch: Batch, micro_batch: MicroBatch) -> dict[str, Any]:
        inputs = super().inputs(batch, micro_batch) | {"use_cache": False}
        if _is_packed(batch) and micro_batch.is_padded:
            self.prepare_for_packs(batch["input_ids"].shape[1])
            assert self._isolation is not None
            inputs |= self._isolation(self.model, to_device(inputs["position_ids"], self.model.device))
        return inputs


class Seq2SeqLM(LanguageModel):
    """An encoder-decoder. A batch has `input_ids` with an `attention_mask`, and `labels` of a length of their own."""

    def __init__(self, backbone: Backbone, tokenizer: Tokenizer) -> None:
        ids = example_ids(tokenizer)
        head = Head(backbone.model, {"input_ids": ids, "decoder_input_ids": ids})
        super().__init__(backbone, tokenizer, head, _INPUT_NAMES)

    def required_keys(self, batch: Batch) -> list[str]:
        return ["input_ids", "attention_mask", "labels"]

    def lengths(self, batch: Batch) -> Tensor:
        return lengths_to_last(batch["attention_mask"] > 0) + lengths_to_last(batch["labels"] != IGNORED)

    def inputs(self, batch: Batch, micro_batch: MicroBatch) -> dict[str, Any]:
        rows = micro_batch.texts
        mask = _without_common_padding(batch["attention_mask"][rows], 0)
        labels = _without_common_padding(batch["labels"][rows], IGNORED)
        if self.model.training:  # each side is padded to its own longest, which the micro-batcher cannot know
            self.backbone.tokens.computed += mask.numel() + labels.numel() - micro_batch.size
        return {
            "input_ids": batch["input_ids"][rows, : mask.shape[1]],
            "attention_mask": mask,
            "decoder_input_ids": self.model.prepare_decoder_input_ids_from_labels(labels=labels),
            "use_cache": False,
        }

    def labels(self, batch: Batch, micro_batch: MicroBatch) -> list[Labels]:
        ids = _without_common_padding(batch["labels"][micro_batch.texts], IGNORED).flatten()
        places = (ids != IGNORED).nonzero()[:, 0]
        return [Labels(ids[places], places)]


def language_model(backbone: Backbone, tokenizer: Tokenizer) -> CausalLM | Seq2SeqLM:
    """Returns whichever of the two suits the model."""
    if backbone.model.config.is_encoder_decoder:
        return Seq2SeqLM(backbone, tokenizer)
    return CausalLM(backbone, tokenizer)


def _is_packed(batch: Batch) -> bool:
    return "position_ids" in batch and "attention_mask" not in batch


def _rows_in_packs(batch: Batch) -> tuple[Array, Array]:
    """Returns where each row starts in the flattened packs, and its length up to its last label."""
    starts_row = batch["position_ids"].numpy() == 0
    starts_row[:, 0] = True
    starts = np.flatnonzero(starts_row)
    labelled = np.flatnonzero(batch["labels"].numpy() != IGNORED)
    owners = np.searchsorted(starts, labelled, side="right") - 1
    lengths = np.zeros(len(starts), np.int64)
    np.maximum.at(lengths, owners, labelled + 1 - starts[owners])
    lengths[0] = max(lengths[0], 1)  # a rank without a label must join the backward pass too
    return starts, lengths


def _without_common_padding(values: Tensor, padding: int) -> Tensor:
    longest = int(lengths_to_last(values != padding).max())
    return values[:, : max(longest, 1)].contiguous()
