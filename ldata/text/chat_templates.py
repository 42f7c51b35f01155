"""Gives a tokenizer the chat template of a file, or of another model."""

import json
from pathlib import Path
from typing import Any

from ldata.common.errors import UserError, first_line

_OPTION = "data.chat_template"


def borrow_chat_template(tokenizer: Any, location: str, cache_dir: Any) -> None:
    """Sets a Hugging Face tokenizer's chat template to that of a file, a model folder or a Hub id.

    From a model it also takes the added tokens that the template spells, such as `<|im_start|>`.
    """
    path = Path(location).expanduser()
    if path.is_file():
        tokenizer.chat_template = _read_template(path)
        return
    lender = _load_tokenizer(str(path) if path.is_dir() else location, cache_dir)
    templates = lender.chat_template
    if not templates:
        raise UserError(f"{_OPTION}: {location} has no chat template. Name a chat model, or a Jinja file.")
    text = "".join(templates.values()) if isinstance(templates, dict) else templates
    own_tokens = tokenizer.get_added_vocab()
    for token in lender.added_tokens_decoder.values():
        # Some vocabularies have runs of spaces as added tokens, which any indented template spells.
        if token.content.strip() and token.content in text and token.content not in own_tokens:
            tokenizer.add_tokens([token], special_tokens=token.special)
    tokenizer.chat_template = templates


def _read_template(path: Path) -> str | dict[str, str]:
    """Returns the text of a Jinja file, or the template or named templates in a `tokenizer_config.json` or its like."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{_OPTION}: no template is read from {path} ({first_line(error)}). Give a Jinja file in UTF-8, or a "
            'JSON file with the key "chat_template".'
        ) from error
    if not isinstance(template, str) or "{" not in template:
        raise UserError(f"{_OPTION}: {path} holds no Jinja template. Give the file that does.")
    return template


def _load_tokenizer(name: str, cache_dir: Any) -> Any:
    from transformers import AutoTokenizer

    problem = "there is no such file"
    if Path(name).suffix not in (".jinja", ".jinja2", ".j2", ".json", ".txt"):
        try:
            return AutoTokenizer.from_pretrained(name, cache_dir=cache_dir, trust_remote_code=False)
        except (OSError, ValueError) as error:
            problem = first_line(error)
    raise UserError(
        f"{_OPTION}: no template loads from {name} ({problem}). Set it to a Jinja file, to a chat model's Hub id or "
        "folder, or to the Jinja text itself."
    )
