"""The objective of `+data=bert_corpus`."""

from torch import Tensor

from ldata.objectives.base import Batch
from ldata.objectives.by_token import at
from ldata.objectives.masked_lm import MaskedObjective


class MaskedLMObjective(MaskedObjective):
    """Masked language modelling: the mean cross-entropy over all labelled tokens. See `MaskedObjective` for options."""

    _recipe = "bert_corpus"
    _wanted_keys = ("input_ids", "attention_mask", "labels")
    _wanted_collators = "token, whole_word or ngram"

    def _select(self, hidden: Tensor, part: Batch) -> Tensor:
        return at(hidden, part["places"])
