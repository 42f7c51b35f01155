"""What makes an export give ldata's embeddings in `SentenceTransformer(folder)`."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers.processors import TemplateProcessing

from ldata.common import write_json
from ldata.recipes.embed_same_task.template import Renderer
from ldata.recipes.embed_same_task.texts import TextEncoder

_RESERVED = ("query", "document", "passage", "corpus")  # the prompts that encode_query and encode_document look for
_FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}


def write_tokenizer_and_prompts(
    folder: Path, encoder: TextEncoder, instructions: Mapping[str, str | None], *, normalized: bool
) -> dict[str, Any]:
    """`instructions` has each task's. Returns the settings of the transformer module."""
    template, lengths = encoder.renderer.template, encoder.lengths
    before, between, after = template.query_instruction_format.split("{}")
    usual = template.query_instruction_for_retrieval
    if usual is None and len(shared := set(instructions.values())) == 1:
        [usual] = shared
    named = {f"task {name}" if name in _RESERVED else name: text for name, text in instructions.items()} | {
        "query": usual
    }
    prompts = {name: "" if text is None else before + text + between for name, text in named.items()}
    endings = {"query": (after + template.icl_suffix_str) * any(prompts.values()), "document": ""}
    if (lead := template.passage_instruction_for_retrieval) is not None:
        before, between, endings["document"] = template.passage_instruction_format.split("{}")
        prompts["document"] = before + lead + between
    settings = {"model_type": "SentenceTransformer", "similarity_fn_name": "cosine" if normalized else "dot"}
    write_json(folder / "config_sentence_transformers.json", settings | {"prompts": prompts})

    # Each of these needs a newer sentence-transformers, so it is there only where the result depends on it.
    module: dict[str, Any] = {}
    tokenizer = _framing_tokenizer(encoder.renderer)
    if lengths.query_max_len != lengths.passage_max_len:
        module |= {"query_length": lengths.query_max_len, "document_length": lengths.passage_max_len}
    if any(endings.values()):  # a prompt can only go before a text
        tokenizer.chat_template = _chat_template(tokenizer, encoder.renderer, endings, prompts.get("document"))
        modalities = {"text": _FORWARD, "message": _FORWARD | {"format": "flat"}}
        module |= {"modality_config": modalities, "module_output_name": "token_embeddings"}
    tokenizer.save_pretrained(folder)
    return module


def _framing_tokenizer(renderer: Renderer) -> Any:
    """A tokenizer that itself appends the end-of-text token that training appended."""
    tokenizer: Any = copy.deepcopy(renderer.tokenizer.pretrained)
    tokenizer.padding_side, tokenizer.chat_template = "right", None
    opening, closing = (ids.tolist() for ids in renderer.frame)
    if closing != renderer.tokenizer.frame[1].tolist():
        before, after = map(tokenizer.convert_ids_to_tokens, (opening, closing))
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, "$B", *after],
            special_tokens=list(dict(zip(before + after, opening + closing, strict=True)).items()),
        )
    return tokenizer


def _chat_template(tokenizer: Any, renderer: Renderer, endings: Mapping[str, str], document: str | None) -> str:
    """sentence-transformers passes a prompt as a system turn, and has the tokenizer add no frame."""
    opening, closing = ("".join(tokenizer.convert_ids_to_tokens(ids.tolist())) for ids in renderer.frame)
    # SentencePiece may mark a word's start at the start of a text, and not after a special token.
    loses_mark = tokenizer.encode(f"{opening}a{closing}", add_special_tokens=False) != tokenizer.encode("a")
    start = f"{json.dumps(opening)} ~ ('' if text.startswith('<') else {json.dumps(' ' * loses_mark)})"
    texts = (json.dumps(text, ensure_ascii=False) for text in (endings["document"], document or "", endings["query"]))
    return (
        "{%- set prompt = messages[0].content if messages | length > 1 else '' -%}"
        "{%- set text = prompt ~ messages[-1].content -%}"
        + "{{%- set ending = '' if not prompt else ({} if prompt == {} else {}) -%}}".format(*texts)
        + f"{{{{- {start} ~ text ~ ending ~ {json.dumps(closing)} -}}}}"
    )
