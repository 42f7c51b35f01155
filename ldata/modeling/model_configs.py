"""Reads and changes Hugging Face configs, also those of multimodal models, which keep the text model's inside."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from huggingface_hub.errors import StrictDataclassError, StrictDataclassFieldValidationError

from ldata.common.errors import UserError
from ldata.common.pretrained import Pretrained


def language_model_loader(config: Any) -> Any:
    """Returns the auto class of transformers that loads the config's model with a head for text, or None."""
    import transformers

    seq2seq = transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    causal = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    own_loader, _ = seq2seq if config.is_encoder_decoder else causal
    if has_code_for(config, own_loader.__name__):
        return own_loader
    # Chat models that also hear are listed among the encoder-decoders, though they are causal.
    candidates = [seq2seq, multimodal] if config.is_encoder_decoder else [causal, multimodal, seq2seq]
    # Of some multimodal models the causal class loads the text model alone, whose export must then load as well.
    if type(config) in multimodal[1] and type(config) in causal[1] and "text_config" in config.sub_configs:
        text_class = type(config.text_config)
        causal_class: Any = causal[1][type(config)]
        if causal_class.config_class is text_class and text_class not in causal[1]:
            return multimodal[0]
    return next((loader for loader, families in candidates if type(config) in families), None)


def has_code_for(config: Any, auto_class: str) -> bool:
    """Returns whether the model comes with code of its own for that class of transformers."""
    return auto_class in (getattr(config, "auto_map", None) or ())


def with_overrides(config: Any, pretrained: Pretrained, overrides: dict[str, Any]) -> Any:
    """Returns the config of `pretrained` with those entries changed, given the one that it has without them."""
    from transformers import AutoConfig

    _check_nested_entries(config, overrides, f"{pretrained.option}.from_pretrained")
    try:
        config = AutoConfig.from_pretrained(pretrained.name, **pretrained.code_arguments(), **overrides)
    except StrictDataclassError as error:
        problem = " ".join(str(error).split())
        raise UserError(f"{pretrained.option}.from_pretrained: {problem}. Correct the value.") from error
    if "attn_implementation" in overrides:  # again, since an overridden sub-config is made anew and has lost it
        config._attn_implementation = overrides["attn_implementation"]  # noqa: SLF001
    return config


def _check_nested_entries(config: Any, overrides: Mapping[str, Any], option: str) -> None:
    """Refuses a misspelt entry of a sub-config, which transformers would keep without a word."""
    for name, sub_config in _sub_configs(config).items():
        entries = overrides.get(name)
        if not isinstance(entries, Mapping):
            continue
        for key in entries:
            if not hasattr(sub_config, key):
                raise UserError(f"{option}.{name}.{key}: that config has no such entry. Check its spelling.")
        _check_nested_entries(sub_config, entries, f"{option}.{name}")


def _sub_configs(config: Any) -> dict[str, Any]:
    """Returns the configs of a model's parts, such as the text and vision models of a multimodal one."""
    from transformers import PreTrainedConfig

    return {name: value for name, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def set_dropout(config: Any, dropout: float) -> None:
    """Replaces every dropout rate of the config, and of those inside it."""
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float):
            with suppress(StrictDataclassFieldValidationError):  # MPT has a rate that can only be a whole number
                setattr(config, key, float(dropout))
    for inner in _sub_configs(config).values():
        set_dropout(inner, dropout)


def embedded_tokens(model: Any) -> int:
    """Returns how many tokens the model has embeddings for."""
    table = getattr(model.get_input_embeddings(), "weight", None)  # Perceiver returns its latents here
    return model.config.vocab_size if table is None else len(table)


def most_positions(config: Any) -> int | None:
    """Returns how many positions the model has for text, or None if it names no limit."""
    positions = getattr(config, "max_position_embeddings", None)
    if positions is None and (inner := _sub_configs(config)):
        text_config = inner.get("decoder") or config.get_text_config(decoder=True)
        positions = getattr(text_config, "max_position_embeddings", None)
    return None if positions is None or positions < 0 else positions
