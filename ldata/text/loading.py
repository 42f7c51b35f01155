"""Loads a Hugging Face tokenizer with a user's options, also from the folder of an adapter."""

import inspect
from typing import Any

from ldata.common.errors import UserError, first_line
from ldata.common.pretrained import Pretrained

# Tokenizers read these from their `**kwargs`.
_UNLISTED_ARGUMENTS = (
    "add_prefix_space",
    "additional_special_tokens",
    "extra_special_tokens",
    "fix_mistral_regex",
    "legacy",
    "mistral_format",
    "tokenizer_type",
    "use_fast",
)


def load_tokenizer(origin: Pretrained) -> Any:
    """Returns the tokenizer that lies there, or for an adapter that has none, the tokenizer of its base model."""
    from transformers import AutoTokenizer

    origin.warn_if_revision_is_unused()
    if origin.read_json("tokenizer_config.json") is None:
        origin = origin.base()
    arguments = origin.content_arguments()
    try:
        with origin.guarding_remote_code():
            loaded = AutoTokenizer.from_pretrained(origin.name, **origin.code_arguments(), **arguments)
    except UserError:
        raise
    except (OSError, ValueError, TypeError) as error:  # the last for an argument's value
        fix = "Set model.name, or data.tokenizer.name, to a Hub id or to a folder written by save_pretrained."
        if origin.revision or arguments:
            fix += " Check its revision and from_pretrained too."
        raise UserError(f"No tokenizer loads from {origin} ({first_line(error)}). {fix}") from error
    for key in arguments:
        if not _takes_argument(loaded, key):
            raise UserError(
                f"{origin.option}.from_pretrained.{key}: {type(loaded).__name__} takes no such argument. Check its "
                "spelling, or remove it."
            )
    return loaded


def model_config_beside(origin: Pretrained) -> Any:
    """Returns the config of the model that lies with a tokenizer, or of an adapter's base. None if none loads."""
    from transformers import AutoConfig

    try:
        model = origin.base()
        return AutoConfig.from_pretrained(model.name, **model.code_arguments())
    except (OSError, ValueError):
        return None


def vocabulary_of_model(model: Pretrained) -> dict[str, int] | None:
    """Returns the ids of the tokenizer that lies with a model, or None if it has none that loads."""
    if model.read_json("tokenizer_config.json") is None and model.read_json("tokenizer.json") is None:
        return None
    try:
        return load_tokenizer(model).get_vocab()
    except UserError:
        return None


def _takes_argument(tokenizer: Any, key: str) -> bool:
    """Tokenizers keep any argument without a word, so this asks whether one has a use for it."""
    if key in (*_UNLISTED_ARGUMENTS, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES):
        return True
    if key in vars(tokenizer) or hasattr(type(tokenizer), key):
        return True
    constructors = [vars(cls)["__init__"] for cls in type(tokenizer).__mro__ if "__init__" in vars(cls)]
    return any(key in inspect.signature(constructor).parameters for constructor in constructors)
