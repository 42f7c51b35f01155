"""Makes the inputs of an encoder-decoder's decoder from its labels, as the model's own family does."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ldata.common.errors import UserError
from ldata.modeling.probes import differ, probe
from ldata.text.masking import IGNORED


def decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    """Returns the ids from which the decoder predicts those labels, on the host.

    Most families put a start token before the labels. mBART puts the last label there, which is a language's code.
    """
    # A row without labels, as filler is, has no last one. Any token can stand in, since nothing is learnt from it.
    labels = labels.clone()
    pad_id = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None) or 0
    labels[(labels == IGNORED).all(dim=1), 0] = 0 if pad_id else 1
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    shifted = pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORED, pad_id)


def check_decoder_inputs(model: Any, ids: Tensor, labels: Tensor) -> None:
    """Refuses a model that does not say how it makes those inputs, and makes others than `decoder_inputs` does."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return
    own = probe(model, {"input_ids": ids, "labels": labels}).logits
    ours = probe(model, {"input_ids": ids, "decoder_input_ids": decoder_inputs(model, labels)}).logits
    if differ(model.dtype, own, ours):
        raise UserError(
            f"model.name: {type(model).__name__} makes its decoder's inputs in a way of its own, and has no "
            "prepare_decoder_input_ids_from_labels that says how. Choose a model of another family."
        )
