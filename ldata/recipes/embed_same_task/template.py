"""How queries and passages become token ids. Training and inference both go through this module."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldata import Ragged, Tokenizer, UserError
from ldata.common import Array, check_flag, warn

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
    def from_options(
        use_prompts: bool,
        use_special_tokens: bool,
        query_prefix: str | None = None,
        passage_prefix: str | None = None,
        **texts: str | None,
    ) -> "Template":
        """Checks the data module's options and fills in their defaults. Raises `UserError` if one is invalid.

        Args:
            query_prefix: Stands for an instruction that all queries get, with nothing around it.
            passage_prefix: The same for passages.
            **texts: The five other options that are strings, by name.
        """
        check_flag("data.use_prompts", use_prompts)
        check_flag("data.use_special_tokens", use_special_tokens)
        if query_prefix is not None:
            texts |= _as_prefix("query", query_prefix, texts) | {"icl_suffix_str": ""}
            use_prompts = False
        elif texts["query_instruction_format"] is None and str(texts["query_instruction_for_retrieval"]).endswith(" "):
            warn(
                "data.query_instruction_for_retrieval ends in a space as a prefix does, but goes into a template with "
                "further text around it. For a plain prefix such as e5's, set data.query_prefix instead."
            )
        if passage_prefix is not None:
            texts |= _as_prefix("passage", passage_prefix, texts)
        query_format, suffix = _WITH_MARKERS if use_special_tokens else _WITHOUT_MARKERS
        defaults = {"query_instruction_format": query_format, "icl_suffix_str": suffix}
        options: dict = {name: _text_option(name, text, defaults.get(name)) for name, text in texts.items()}
        if options["passage_instruction_format"] != "{}{}" and options["passage_instruction_for_retrieval"] is None:
            raise UserError(
                "data.passage_instruction_format has no instruction to format. "
                "Set data.passage_instruction_for_retrieval."
            )
        return Template(use_prompts, use_special_tokens, **options)

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that the template uses, which must be added to the vocabulary."""
        may_have_instructions = self.use_prompts or self.query_instruction_for_retrieval is not None
        if not self.use_special_tokens or not may_have_instructions:
            return ()
        query_template = self.query_instruction_format + self.icl_suffix_str
        return tuple(marker for marker in _MARKERS if marker in query_template)

    @property
    def is_custom(self) -> bool:
        """Whether the format and suffix of queries differ from both shipped templates."""
        return (self.query_instruction_format, self.icl_suffix_str) not in (_WITH_MARKERS, _WITHOUT_MARKERS)

    def instruction(self, prompt: str | None) -> str | None:
        """Returns the instruction of a query whose row has this `prompt`, or None if it gets none.

        A text without an instruction goes in bare: no format, no suffix, no examples.
        """
        if self.use_prompts and prompt is not None:
            return prompt
        return self.query_instruction_for_retrieval


class TextFormat:
    """Wraps a text as `before + instruction + between + text + after`.

    Args:
        pattern: `before{}between{}after`.
        suffix: Is appended to `after`.

    Attributes:
        ending: The ids of `after`, which close every text that has an instruction.
    """

    def __init__(self, pattern: str, suffix: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        before, between, after = pattern.split("{}")
        self._before = tokenizer.mark(before)
        self._between = tokenizer.mark(between)
        self._after = tokenizer.mark(after + suffix)
        self.ending = _ids_between(tokenizer, "a", self._after, "")

    def render(self, instruction: str | None, text: str) -> str:
        """Returns the string to tokenise. Without an instruction, that is the bare text."""
        if instruction is None:
            return text
        return f"{self._before}{instruction}{self._between}{text}{self._after}"

    def opening_lengths(self, instructions: list[str | None]) -> Array:
        """Returns for each instruction how many tokens stand before the text. For None that is 0."""
        distinct = [instruction for instruction in dict.fromkeys(instructions) if instruction is not None]
        openings = [f"{self._before}{instruction}{self._between}" for instruction in distinct]
        # An opening's last token may merge with the text, so only those count that stay when a text follows.
        alone = self._tokenizer.encode(openings)
        followed = self._tokenizer.encode([opening + "a" for opening in openings])
        lengths = dict(zip(distinct, map(_common_prefix_length, alone, followed), strict=True))
        return np.array([0 if instruction is None else lengths[instruction] for instruction in instructions], np.int32)


class Renderer:
    """A template applied with a tokenizer. Strings are encoded whole; ids are only ever cut and framed afterwards."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer

    @cached_property
    def query(self) -> TextFormat:
        """The format of queries, and of passages that are templated like them."""
        return TextFormat(self.template.query_instruction_format, self.template.icl_suffix_str, self.tokenizer)

    @cached_property
    def passage(self) -> TextFormat:
        """The format of all other passages."""
        return TextFormat(self.template.passage_instruction_format, "", self.tokenizer)

    def response(self, text: str) -> str:
        """Returns the answer of an in-context example, as it follows the suffix."""
        return self._response_gap + text

    @cached_property
    def example_end(self) -> Array:
        """The ids of the blank line between an in-context example and what follows it."""
        return _ids_between(self.tokenizer, "a", "\n\n", self.query.render("a", "a"))

    @cached_property
    def frame(self) -> tuple[Array, Array]:
        """The special tokens before and after every text.

        They are the tokenizer's own, with its end-of-text token as the closing if it closes with nothing.
        """
        opening, closing = self.tokenizer.frame
        end_of_text = self.tokenizer.pretrained.eos_token_id
        if not len(closing) and end_of_text is not None:
            closing = np.array([end_of_text], closing.dtype)
        return opening, closing

    def room(self, max_len: int) -> int:
        """Returns how many of `max_len` tokens are left inside the frame."""
        opening, closing = self.frame
        return max_len - len(opening) - len(closing)

    def finish(self, ids: Ragged, max_len: int, ending: Array, has_ending: Array) -> Ragged:
        """Returns the rows cut and framed, with at most `max_len` tokens each. See `cut` for the endings."""
        opening, closing = self.frame
        pieces = cut(ids, self.room(max_len), ending, has_ending)
        return Ragged.join([Ragged.repeat(opening, len(ids)), *pieces, Ragged.repeat(closing, len(ids))])

    @cached_property
    def _response_gap(self) -> str:
        suffix = self.template.icl_suffix_str
        if suffix[-1:].isspace() or self.tokenizer.ends_with_special_token(suffix):
            return ""
        return " "


def cut(ids: Ragged, limit: int, ending: Array, has_ending: Array) -> list[Ragged]:
    """Cuts rows to at most `limit` tokens, and returns them as two pieces for `Ragged.join`.

    A row for which `has_ending` is true closes with `ending`, and keeps it. At a limit of 3 and with the ending [9],
    the row [1, 2, 3, 4, 9] gives the pieces [1, 2] and [9], and the row [1, 9] gives [1, 9] and [].
    """
    loses_ending = has_ending & (ids.lengths > limit)
    heads = ids.head(np.where(loses_ending, limit - len(ending), limit))
    return [heads, Ragged.repeat(ending, len(ids)).only(loses_ending)]


def _as_prefix(side: str, prefix: str, texts: dict[str, str | None]) -> dict[str, str | None]:
    """Returns the options that put a plain prefix before each "query" or "passage". They must not be set already."""
    instruction, pattern = f"{side}_instruction_for_retrieval", f"{side}_instruction_format"
    replaced = (instruction, pattern, "icl_suffix_str") if side == "query" else (instruction, pattern)
    for name in replaced:
        if texts[name] not in (None, "", "{}{}"):
            raise UserError(f"data.{side}_prefix replaces the template, so data.{name} is not used. Remove one.")
    return {instruction: _text_option(f"{side}_prefix", prefix, None), pattern: "{}{}"}


def _text_option(name: str, text: str | None, default: str | None) -> str | None:
    """Returns the checked value of an option that is a string."""
    if not isinstance(text, str | None):
        raise UserError(f"data.{name} is {text!r}. Make it a string, quoted as 'data.{name}=\"...\"'.")
    # A shell hands over a typed \n as two characters.
    value = default if text is None else text.replace("\\n", "\n")
    if name.endswith("_format") and (value or "").count("{}") != 2:
        raise UserError(f"data.{name} is {text!r}. Give it two {{}}: the instruction, then the text.")
    return value


def _ids_between(tokenizer: Tokenizer, before: str, text: str, after: str) -> Array:
    """Returns the ids of `text` between those two. Alone, it could get a word-start mark or merge differently."""
    ids, before_ids, after_ids = tokenizer.encode([before + text + after, before, after])
    ids = ids[_common_prefix_length(ids, before_ids) :]
    common_suffix_length = _common_prefix_length(ids[::-1], after_ids[::-1])
    return ids[: len(ids) - common_suffix_length]


def _common_prefix_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.cumprod(first[:length] == second[:length]).sum())
