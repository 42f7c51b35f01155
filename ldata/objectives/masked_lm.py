"""Loads the model of an objective that masks a corpus."""

import os
from typing import Any

from ldata.common.errors import UserError, check_flag
from ldata.common.hooks import hooks_of
from ldata.datamodule.corpus import CorpusDataModule
from ldata.modeling.lora import weights_dtype
from ldata.modeling.models import check_length, load_masked_lm
from ldata.objectives.base import Objective


def load_for_corpus(
    objective: Objective, name: str | os.PathLike[str], data: CorpusDataModule, *, from_scratch: bool
) -> Any:
    """Returns a masked LM with the objective's dropout and type of weights, and refuses one too short for the chunks.

    `from_scratch` takes only the architecture from `name`, with random weights and the data's vocabulary.
    """
    check_flag("model.from_scratch", from_scratch)
    if not isinstance(data, CorpusDataModule):
        raise UserError(
            f"{type(objective).__name__} needs the data module of a corpus, and got a {type(data).__name__}."
        )
    if from_scratch and objective.lora:
        raise UserError("model.lora would keep the random weights of model.from_scratch as they are. Use one.")
    random_for = data.tokenizer if from_scratch else None
    model = load_masked_lm(name, objective.dropout, weights_dtype(objective.lora), random_for)
    check_length(model.base_model, hooks_of(data).length_option(), hooks_of(data).chunking().max_length)
    return model
