"""The models that predict hidden tokens from those on both sides."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ldata.modeling.auxiliary_loss import find_auxiliary_loss
from ldata.modeling.backbone import Backbone
from ldata.modeling.graphs import weights_below
from ldata.modeling.head import Head
from ldata.modeling.micro_batches import lengths_to_last
from ldata.modeling.models import evaluating
from ldata.modeling.probes import is_neutral, trying_out
from ldata.modeling.token_model import Batch, TokenModel, example_rows
from ldata.text.masking import IGNORED
from ldata.text.tokenizer import Tokenizer


class MaskedLM(TokenModel):
    """A batch has `input_ids`, an `attention_mask`, and `labels` that are -100 but at the hidden tokens.

    Beside loss and accuracy it measures `mask_share`: how many of the ordinary tokens have a label.
    """

    longest_cpu_probe = 8192

    def __init__(self, backbone: Backbone, tokenizer: Tokenizer) -> None:
        model = backbone.model
        example = {"input_ids": torch.from_numpy(tokenizer.ordinary_ids[None, :4]).to(model.device)}
        input_names = inspect.signature(model.forward).parameters.keys() - {"labels"}
        ids, labels = example_rows(tokenizer)
        with trying_out(model):
            _freeze_unused(model, example)
            # Collators give a type of 0, which XLM would embed as a word, and of which TAPAS wants seven a token.
            if "token_type_ids" in input_names and not is_neutral(model, example, "token_type_ids"):
                input_names.remove("token_type_ids")
            auxiliary = find_auxiliary_loss(model, {"input_ids": ids}, labels)
            keeps_all_logits = auxiliary is not None and auxiliary.needs_all_logits
            head = Head(model, example, model.base_model, keeps_all_logits=keeps_all_logits)
            super().__init__(backbone, tokenizer, head, input_names, auxiliary)

    def required_keys(self, batch: Batch) -> list[str]:
        return [self.prefixes[0] + name for name in ("input_ids", "attention_mask", "labels")]

    def lengths(self, batch: Batch) -> Tensor:
        return lengths_to_last(batch[f"{self.prefixes[0]}attention_mask"] > 0)

    def metric_names(self) -> list[str]:
        return [*super().metric_names(), "mask_share"]

    def evaluate(self, batch: Batch, most_tokens: int | None) -> dict[str, tuple[Tensor, Tensor]]:
        prefix = self.prefixes[0]
        is_label = batch[f"{prefix}labels"] != IGNORED
        is_ordinary = torch.from_numpy(self.tokenizer.is_ordinary)[batch[f"{prefix}input_ids"]]
        is_ordinary &= batch[f"{prefix}attention_mask"].bool()
        if "row_ids" in batch:
            is_ordinary &= (batch["row_ids"] >= 0)[:, None]
        return super().evaluate(batch, most_tokens) | {"mask_share": (is_label.sum(), (is_label | is_ordinary).sum())}


def _freeze_unused(model: Any, example: Mapping[str, Tensor]) -> None:
    """ALBERT, for one, has a weight that no logit depends on, and DDP would wait for its gradient."""
    with evaluating(model):
        used = weights_below(model(**example).logits)
    for weight in model.parameters():
        weight.requires_grad_(weight in used)
