"""Loads Hugging Face models for training, and checks them against the tokenizer and the length of the texts."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from ldata.common.errors import UserError, check_number, first_line, warn
from ldata.modeling.model_configs import embedded_tokens, language_model_loader, most_positions, set_dropout
from ldata.modeling.rotary import keep_angles_exact
from ldata.text.tokenizer import Tokenizer

_HUB_KERNELS = "USE_HUB_KERNELS"
_LEAST_FILLED = 0.95  # an embedding matrix is often rounded up a little
_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


@contextmanager
def loading_onto(device: torch.device) -> Iterator[None]:
    """Makes the functions here read weights straight to that device, so that the host holds no copy for each rank."""
    token = _device.set(device if device.type == "cuda" else None)
    try:
        yield
    finally:
        _device.reset(token)


def load_model(name: str | os.PathLike[str], dropout: float | None = None, dtype: str = "float32") -> Any:
    """Returns a model without its head, in training mode. Of an encoder-decoder, that is the encoder.

    Args:
        name: A Hub id or a folder.
        dropout: Replaces every dropout rate in the model's config. None keeps them.
        dtype: The type of the weights.
    """
    from transformers import AutoModel, AutoModelForTextEncoding
    from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING

    config = _load_config(name, dropout)
    loader = AutoModelForTextEncoding if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING else AutoModel
    return _load_weights(loader, config, dtype)


def load_masked_lm(
    name: str | os.PathLike[str], dropout: float | None, dtype: str, random_for: Tokenizer | None = None
) -> Any:
    """Returns a masked language model with its head, in training mode.

    Args:
        random_for: Given a tokenizer, the model has random weights and that tokenizer's vocabulary.
    """
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM

    config = _load_config(name, dropout)
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(
            f"model.name: {name} is a {config.model_type} model, which is no masked language model. Choose an "
            "encoder, such as google-bert/bert-base-uncased."
        )
    if random_for is None:
        return _load_weights(AutoModelForMaskedLM, config, dtype)
    config.vocab_size = len(random_for.is_ordinary)
    for key in config.to_dict():
        if key.endswith("_token_id"):
            setattr(config, key, random_for.special_tokens.get(key))
    # The weights are drawn on the host, so that a seed gives the same ones on any device.
    model = AutoModelForMaskedLM.from_config(config, dtype=torch.float32)
    return _for_training(model.to(_device.get()))


def load_language_model(
    name: str | os.PathLike[str], dropout: float | None, dtype: str, option: str = "model.name"
) -> Any:
    """Returns a causal model or an encoder-decoder with its head, in training mode.

    The arguments are those of `load_model`, and `option` is the setting that a message blames. Raises a `UserError` if
    the model generates no text.
    """
    config = _load_config(name, dropout, option)
    loader = language_model_loader(config)
    # transformers loads BERT and its like as causal models too, in which each token would see its label.
    if is_masked_lm(config) or loader is None:
        raise UserError(
            f"{option}: {name} is a {config.model_type} model, which generates no text. Choose a causal model or an "
            "encoder-decoder, such as HuggingFaceTB/SmolLM2-135M-Instruct or google/flan-t5-small."
        )
    return _load_weights(loader, config, dtype)


def load_with(
    load: Callable[[Any], Any], name: str | os.PathLike[str], dropout: float | None, dtype: str = "float32"
) -> Any:
    """Returns the model that a user's function makes of the config, in training mode."""
    config = _load_config(name, dropout)
    on_device = _device.get() or nullcontext()
    with _loading(config.name_or_path), on_device:
        model = load(config)
    if dtype == "float32":
        return _for_training(model.float())
    return _for_training(_with_weights_in(dtype, model))


def load_for_training(
    load: Callable[[Any], Any], name: str | os.PathLike[str], dropout: float | None, dtype: str
) -> Any:
    """Does the same for a function that may itself call one of the loaders here, whose result it leaves as it is."""
    config = _load_config(name, dropout)
    with _without_hub_kernels():
        model = load(config)
    if model.dtype != getattr(torch, dtype):
        _with_weights_in(dtype, model)
    return _for_training(model)


def is_masked_lm(config: Any) -> bool:
    """Returns whether the config is that of an encoder such as BERT, in which each token sees all others."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    if config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING


def _with_weights_in(dtype: str, model: Any) -> Any:
    for weight in model.parameters():  # and not its buffers, since rotary frequencies need float32
        if weight.is_floating_point():
            weight.data = weight.data.to(getattr(torch, dtype))
    return model


def load_classifier(name: str, option: str) -> Any:
    """Returns a model with its sequence classification head, such as a cross-encoder, in training mode.

    Raises a `UserError` that blames the setting `option` if the model has no such head.
    """
    from transformers import AutoModelForSequenceClassification

    config = _load_config(name, None, option)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        raise UserError(
            f"{option}: {name} has no head that scores. Choose one such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    return _load_weights(AutoModelForSequenceClassification, config, "float32")


def _load_config(name: str | os.PathLike[str], dropout: float | None, option: str = "model.name") -> Any:
    from transformers import AutoConfig

    if dropout is not None:
        check_number("model.dropout", dropout, 0, 1)
    name = os.path.expanduser(str(name))  # noqa: PTH111 (or a Hub id)
    with _loading(name, option):
        config = AutoConfig.from_pretrained(name)
    if dropout is not None:
        set_dropout(config, dropout)
    return config


def _load_weights(loader: Any, config: Any, dtype: str) -> Any:
    name = config.name_or_path
    with _loading(name):
        model, loading_info = loader.from_pretrained(
            name, config=config, dtype=dtype, device_map=_device.get(), output_loading_info=True
        )
    missing = sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler."))
    if missing:
        warn(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}. They start at random.")
    return _for_training(model)


def _for_training(model: Any) -> Any:
    keep_angles_exact(model)
    return model.train()


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Keeps transformers from giving a model on a GPU kernels from the Hub.

    Fetching them fails on an offline node, and those that it takes in evaluation mode may have no backward pass. The
    variable also reaches a user's own call of `from_pretrained`, as an argument would not.
    """
    before = os.environ.get(_HUB_KERNELS)
    os.environ[_HUB_KERNELS] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_HUB_KERNELS]
        else:
            os.environ[_HUB_KERNELS] = before


@contextmanager
def _loading(name: str, option: str = "model.name") -> Iterator[None]:
    """Quietens transformers, and turns its failure to load `name` into a `UserError`."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it prints a table of the heads that are rightly left out
    try:
        with _without_hub_kernels():
            yield
    except (OSError, ValueError) as error:
        raise UserError(
            f"{option}: no model loads from {name} ({first_line(error)}). "
            "Set it to a Hub id or to a folder written by save_pretrained."
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def fit_vocabulary(model: Any, tokenizer: Tokenizer) -> range:
    """Gives the tokenizer's markers rows in the embedding matrix, and returns the ids that are new.

    Raises a `UserError` if the model lacks embeddings for more tokens than those.
    """
    rows = embedded_tokens(model)
    needed = len(tokenizer.pretrained)
    if needed > rows + len(tokenizer.added_ids):
        raise UserError(
            f"The tokenizer has {needed} tokens, but {model.name_or_path} has embeddings for {rows}. "
            "Set data.tokenizer.name to the model's own tokenizer."
        )
    if needed < rows * _LEAST_FILLED:
        warn(
            f"The tokenizer has {needed} tokens, and {model.name_or_path} has embeddings for {rows}, so it is probably "
            "not the model's own. Remove data.tokenizer.name, or pre-train with model.from_scratch=true."
        )
    if needed > rows:
        table = model.resize_token_embeddings(needed, mean_resizing=False).weight.data
        # New rows start near the mean, where they disturb a pretrained model least, yet differ enough to be told apart.
        known = table[:rows]
        table[rows:] = known.mean(dim=0) + 0.1 * known.std(dim=0) * torch.randn_like(table[rows:])
    return range(rows, needed)


def first_position(model: Any) -> int:
    """Returns the position id of a text's first token: 0, except that the RoBERTa family starts after the pad id."""
    embeddings = getattr(model, "embeddings", None)
    position_table = getattr(embeddings, "position_embeddings", None)
    pad_id = getattr(position_table, "padding_idx", None)
    return 0 if pad_id is None else pad_id + 1


def check_length(model: Any, option: str, length: int) -> None:
    """Raises a `UserError` that blames the setting `option` if the model has fewer positions than `length`."""
    positions = most_positions(model.config)
    if positions is None:
        return
    positions -= first_position(model)
    if length > positions:
        raise UserError(
            f"{option}={length} is beyond the {positions} positions of {model.name_or_path}. "
            f"Set it to {positions} or less, or choose a model with a longer context."
        )


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off for a while."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
