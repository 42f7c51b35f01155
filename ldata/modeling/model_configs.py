"""Reads and changes Hugging Face configs, also those of multimodal models, which keep the text model's inside."""

from contextlib import suppress
from typing import Any

from huggingface_hub.errors import StrictDataclassFieldValidationError


def language_model_loader(config: Any) -> Any:
    """Returns the auto class of transformers that loads the config's model with a head for text, or None."""
    import transformers

    seq2seq = transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    causal = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # Chat models that also hear are listed among the encoder-decoders, though they are causal.
    candidates = [seq2seq, multimodal] if config.is_encoder_decoder else [causal, multimodal, seq2seq]
    # Of some multimodal models the causal class loads the text model alone, whose export must then load as well.
    if type(config) in multimodal[1] and type(config) in causal[1] and "text_config" in config.sub_configs:
        text_class = type(config.text_config)
        causal_class: Any = causal[1][type(config)]
        if causal_class.config_class is text_class and text_class not in causal[1]:
            return multimodal[0]
    return next((loader for loader, families in candidates if type(config) in families), None)


def set_dropout(config: Any, dropout: float) -> None:
    """Replaces every dropout rate of the config, and of those inside it."""
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float):
            with suppress(StrictDataclassFieldValidationError):  # MPT has a rate that can only be a whole number
                setattr(config, key, float(dropout))
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            set_dropout(inner, dropout)


def embedded_tokens(model: Any) -> int:
    """Returns how many tokens the model has embeddings for."""
    table = getattr(model.get_input_embeddings(), "weight", None)  # Perceiver returns its latents here
    return model.config.vocab_size if table is None else len(table)


def most_positions(config: Any) -> int | None:
    """Returns how many positions the model has for text, or None if it names no limit."""
    positions = getattr(config, "max_position_embeddings", None)
    if positions is None and config.sub_configs:
        positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    return None if positions is None or positions < 0 else positions
