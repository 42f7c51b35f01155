"""How queries and passages become token ids. Training and inference both go through this module."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldata import Ragged, Tokenizer, UserError
from ldata.common import Array, check_flag

_MARKERS = ("<instruct>", "<query>", "<response>")
_WITH_MARKERS = ("<instruct>{}\n<query>{}", "\n<response>")
_WITHOUT_MARKERS = ("Instruct: {}\nQuery: {}", "\nResponse:")


@dataclass(frozen=True)
class Template:
    """The options of `EmbedSameTaskDataModule` that shape text, with their defaults filled in."""

    use_prompts: bool
    use_special_tokens: bool
    query_instruction_for_retrieval: str | None
    query_instruction_format: str
    icl_suffix_str: str
    passage_instruction_for_retrieval: str | None
    passage_instruction_format: str

    @staticmethod
    def from_options(use_prompts: bool, use_special_tokens: bool, **texts: str | None) -> "Template":
        check_flag("data.use_prompts", use_prompts)
        check_flag("data.use_special_tokens", use_special_tokens)
        query_format, suffix = _WITH_MARKERS if use_special_tokens else _WITHOUT_MARKERS
        defaults = {"query_instruction_format": query_format, "icl_suffix_str": suffix}
        options: dict = {}
        for name, text in texts.items():
            if not isinstance(text, str | None):
                raise UserError(f"data.{name} is {text!r}. Make it a string, quoted as 'data.{name}=\"...\"'.")
            # A shell hands over a typed \n as two characters.
            options[name] = defaults.get(name) if text is None else text.replace("\\n", "\n")
            if name.endswith("_format") and (options[name] or "").count("{}") != 2:
                raise UserError(f"data.{name} is {text!r}. Give it two {{}}: the instruction, then the text.")
        if options["passage_instruction_format"] != "{}{}" and options["passage_instruction_for_retrieval"] is None:
            raise UserError(
                "data.passage_instruction_format has no instruction to format. "
                "Set data.passage_instruction_for_retrieval."
            )
        return Template(use_prompts, use_special_tokens, **options)

    @property
    def markers(self) -> tuple[str, ...]:
        """The tokens that join the vocabulary."""
        if not self.use_special_tokens or not (self.use_prompts or self.query_instruction_for_retrieval is not None):
            return ()
        return tuple(marker for marker in _MARKERS if marker in self.query_instruction_format + self.icl_suffix_str)

    @property
    def is_custom(self) -> bool:
        return (self.query_instruction_format, self.icl_suffix_str) not in (_WITH_MARKERS, _WITHOUT_MARKERS)

    def instruction(self, prompt: str | None) -> str | None:
        """A text without an instruction goes in bare: no format, no suffix, no examples."""
        return prompt if self.use_prompts and prompt is not None else self.query_instruction_for_retrieval


class TextFormat:
    """Wraps a text as `before + instruction + between + text + after`."""

    def __init__(self, pattern: str, suffix: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        before, between, after = pattern.split("{}")
        self._before, self._between, self._after = map(tokenizer.mark, (before, between, after + suffix))
        self.ending = _ids_between(tokenizer, "a", self._after, "")

    def render(self, instruction: str | None, text: str) -> str:
        return text if instruction is None else f"{self._before}{instruction}{self._between}{text}{self._after}"

    def opening_lengths(self, instructions: list[str | None]) -> Array:
        """How many tokens stand before the text."""
        distinct = [instruction for instruction in dict.fromkeys(instructions) if instruction is not None]
        openings = [f"{self._before}{instruction}{self._between}" for instruction in distinct]
        alone, followed = (self._tokenizer.encode([opening + end for opening in openings]) for end in ("", "a"))
        lengths = dict(zip(distinct, map(_shared_start, alone, followed), strict=True))
        return np.array([0 if instruction is None else lengths[instruction] for instruction in instructions], np.int32)


class Renderer:
    """A template applied with a tokenizer. Strings are encoded whole; ids are only ever cut and framed afterwards."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer

    @cached_property
    def query(self) -> TextFormat:
        return TextFormat(self.template.query_instruction_format, self.template.icl_suffix_str, self.tokenizer)

    @cached_property
    def passage(self) -> TextFormat:
        return TextFormat(self.template.passage_instruction_format, "", self.tokenizer)

    def response(self, text: str) -> str:
        """The answer of an in-context example, as it follows the suffix."""
        return self._response_gap + text

    @cached_property
    def example_end(self) -> Array:
        return _ids_between(self.tokenizer, "a", "\n\n", self.query.render("a", "a"))

    @cached_property
    def frame(self) -> tuple[Array, Array]:
        """The tokenizer's own frame, closed with its end-of-text token if it closes with nothing."""
        opening, closing = self.tokenizer.frame
        end = self.tokenizer.pretrained.eos_token_id
        return opening, closing if len(closing) or end is None else np.array([end], closing.dtype)

    def room(self, max_len: int) -> int:
        """How many tokens fit inside the frame."""
        return max_len - sum(map(len, self.frame))

    def finish(self, ids: Ragged, max_len: int, ending: Array, has_ending: Array) -> Ragged:
        """Framed rows of at most `max_len` tokens."""
        opening, closing = (Ragged.repeat(part, len(ids)) for part in self.frame)
        return Ragged.join([opening, *cut(ids, self.room(max_len), ending, has_ending), closing])

    @cached_property
    def _response_gap(self) -> str:
        suffix = self.template.icl_suffix_str
        return "" if suffix[-1:].isspace() or self.tokenizer.ends_with_special_token(suffix) else " "


def cut(ids: Ragged, limit: int, ending: Array, has_ending: Array) -> list[Ragged]:
    """Two pieces that together hold at most `limit` tokens. A row that closes with `ending` keeps it."""
    restored = has_ending & (ids.lengths > limit)
    return [ids.head(limit - len(ending) * restored), Ragged.repeat(ending, len(ids)).only(restored)]


def _ids_between(tokenizer: Tokenizer, before: str, text: str, after: str) -> Array:
    """The ids that `text` has in that company. Alone, it could get a word-start mark or merge differently."""
    whole, start, end = tokenizer.encode([before + text + after, before, after])
    whole = whole[_shared_start(whole, start) :]
    return whole[: len(whole) - _shared_start(whole[::-1], end[::-1])]


def _shared_start(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.cumprod(first[:length] == second[:length]).sum())
