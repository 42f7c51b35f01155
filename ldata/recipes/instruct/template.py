"""From a conversation to one string, with the places of its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ldata import BadRow, Tokenizer, UserError
from ldata.common import check_flag
from ldata.recipes.instruct.chat import ChatTemplate, Span, tools_as_text
from ldata.recipes.instruct.records import Conversation, Turn
from ldata.text import FormatString, format_fields, typed_newlines

_NAMED = ("auto", "alpaca", "chat")
_TURN_FIELDS = {"instruction", "input", "system"}
_PREAMBLE = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)
_ALPACA = "### Instruction:\n{instruction}\n\n### Response:\n"
_ALPACA_WITH_INPUT = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
_CUE = 64  # characters at the end of a formatted prompt that stay, such as "TL;DR:"
_WORTH_CUTTING = 32  # characters; a shorter text might also be found in the template's own words


@dataclass(frozen=True)
class Template:
    """The options of `InstructDataModule` that shape text."""

    template: str
    chat_template: str | None
    system_prompt: str | None
    special_tokens_in_text: bool

    def __post_init__(self) -> None:
        check_flag("data.special_tokens_in_text", self.special_tokens_in_text)
        for name in ("chat_template", "system_prompt"):
            if not isinstance(getattr(self, name), str | None):
                raise UserError(f"data.{name} is no string. Quote it, as 'data.{name}=\"...\"'.")
        if self.chat_template is not None and "{" not in self.chat_template:
            raise UserError(f"data.chat_template is {self.chat_template!r}. Set it to the Jinja text itself.")
        if self.chat_template is not None and self.template not in ("auto", "chat"):
            raise UserError(f"data.chat_template is not used under data.template={self.template!r}. Remove one.")
        if self.template not in _NAMED and not self.fields:
            raise UserError(
                f"data.template is {self.template!r}. Set it to {', '.join(_NAMED)}, or to a format string with plain "
                "field names, quoted as 'data.template=\"Q: {instruction}\\nA: \"'."
            )

    @cached_property
    def fields(self) -> list[str]:
        return format_fields(self.template)

    @property
    def columns(self) -> list[str]:
        """The columns that a format string reads from the raw row, if it names any beyond those of a turn."""
        return self.fields if set(self.fields) - _TURN_FIELDS else []


@dataclass(frozen=True)
class Answer:
    """Places in a rendered text.

    Attributes:
        span: The answer, with the token that ends it.
        request: What the user said before it; empty where that is too short to be worth cutting.
    """

    span: Span
    request: Span
    is_trained: bool


@dataclass(frozen=True)
class Rendered:
    """`text` has its special tokens marked. `opens_itself` says that it needs no BOS from the tokenizer."""

    text: str
    answers: Sequence[Answer]
    input: Span
    opens_itself: bool


class Renderer:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._chat = ChatTemplate(tokenizer, template.chat_template, self._protect)

    def render(self, conversation: Conversation, *, end_of_turn: bool) -> Rendered:
        """`end_of_turn` closes each answer with EOS, where the template has no token of its own for that."""
        turns = list(conversation.turns)
        if self.template.system_prompt and turns[0].role != "system":
            turns.insert(0, Turn("system", self.template.system_prompt))
            conversation = replace(conversation, shape=conversation.shape.replace("completion", "instruction"))
        form = self._form(conversation)
        if form == "chat":
            text, spans = self._chat.render(conversation, _with_input(turns, conversation.input))
        else:
            text, spans = self._render_blocks(form, conversation, turns, self.eos if end_of_turn else "")

        answers, previous, request = [], 0, ""
        places = iter(spans)
        for turn in turns:
            if turn.role == "assistant":
                span = next(places)
                answers.append(Answer(span, self._find(text, request, previous, span[0]), turn.is_trained))
                previous, request = span[1], ""
            elif turn.role != "system":
                request = max(conversation.columns.values(), key=len) if conversation.columns else turn.content
                request = request[: -_CUE if conversation.shape == "completion" else None]
        context = self._find(text, conversation.input or conversation.columns.get("input", ""), 0, spans[-1][0])
        return Rendered(text, answers, context, form == "chat" or self._starts_with_bos(text))

    def document(self, text: str) -> Rendered:
        marked = self.as_marked(text) if text.strip() else ""
        return Rendered(marked + self.eos * (not marked.endswith(self.eos)), [], (0, 0), self._starts_with_bos(marked))

    def as_marked(self, text: str) -> str:
        """A user's text as it stands in a rendered one."""
        return self._tokenizer.mark(text) if self.template.special_tokens_in_text else text

    @cached_property
    def eos(self) -> str:
        if self._tokenizer.pretrained.eos_token is None:
            raise UserError(
                f"data.tokenizer.name: {self._tokenizer} has no end-of-text token. Set model.name to a model that "
                "generates text."
            )
        return self._tokenizer.mark(self._tokenizer.pretrained.eos_token)

    @cached_property
    def uses_chat(self) -> bool:
        has_one = bool(self.template.chat_template or self._tokenizer.pretrained.chat_template)
        return has_one and self.template.template in ("auto", "chat")

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens with which a trained model ends an answer."""
        endings = [self.eos]
        if self.uses_chat:
            endings.append(self._chat.end_of_turn)
        return sorted({int(ids[-1]) for ids in self._tokenizer.encode(endings)})

    def _form(self, conversation: Conversation) -> str:
        chosen = self.template.template
        if chosen == "auto" and conversation.shape == "completion":
            return "{instruction}"
        if self.uses_chat:
            return "chat"
        if chosen == "chat" or (chosen == "auto" and conversation.shape == "chat"):
            reason = "data.template=chat is set" if chosen == "chat" else "The data holds conversations"
            raise UserError(
                f"{reason}, and {self._tokenizer} has no chat template. Set model.name to a chat model, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct; give a Jinja template as data.chat_template; or write the turns "
                "in Alpaca's form with data.template=alpaca."
            )
        return "alpaca" if chosen == "auto" else chosen

    def _render_blocks(
        self, form: str, conversation: Conversation, turns: list[Turn], ending: str
    ) -> tuple[str, list[Span]]:
        """One block for each answer, with all that was said since the answer before as its instruction."""
        turns = tools_as_text(turns, conversation.tools)
        system = turns.pop(0).content if turns[0].role == "system" else ""
        last = max(index for index, turn in enumerate(turns) if turn.role == "assistant")
        spans: list[Span] = []
        text, said = "", []
        if form == "alpaca":
            context = ", paired with an input that provides further context" * bool(conversation.input)
            system = system or _PREAMBLE.format(context)
        for index, turn in enumerate(turns[: last + 1]):
            if turn.role != "assistant":
                said.append(turn.content)
                continue
            values = {"instruction": "\n\n".join(said), "input": conversation.input * (index == last), "system": system}
            text += "\n\n" * bool(spans) + self._block(form, values, conversation)
            answer = self.as_marked(turn.as_text)
            answer += ending * (not answer.rstrip().endswith(ending))
            spans.append((len(text), len(text) + len(answer)))
            text, said, system = text + answer, [], ""
        return text, spans

    def _block(self, form: str, values: dict[str, str], conversation: Conversation) -> str:
        if form == "alpaca":
            form = _ALPACA_WITH_INPUT if values["input"] else _ALPACA
        names = set(format_fields(form))
        if missing := sorted(names - _TURN_FIELDS - conversation.columns.keys()):
            raise BadRow(f"data.template names {missing[0]!r}, which a conversation does not have.", "missing_column")
        # What the format has no place for goes beside the instruction, rather than being lost.
        if values["input"] and "input" not in names:
            values["instruction"] += f"\n\n{values['input']}"
        text = self.as_marked(f"{values['system']}\n\n") if values["system"] and "system" not in names else ""
        values |= {name: value for name, value in conversation.columns.items() if name != "system"}
        marked = {name: self.as_marked(values[name]) for name in names}
        return text + FormatString(typed_newlines(form), self._tokenizer.mark).fill(marked)

    def _starts_with_bos(self, marked: str) -> bool:
        bos = self._tokenizer.pretrained.bos_token
        return bool(bos) and marked.startswith(self._tokenizer.mark(bos))

    def _protect(self, text: str) -> str:
        return text if self.template.special_tokens_in_text else self._tokenizer.protect(text)

    def _find(self, text: str, piece: str, start: int, stop: int) -> Span:
        piece = self.as_marked(piece.strip())
        at = text.rfind(piece, start, stop) if len(piece) >= _WORTH_CUTTING else -1
        return (at, at + len(piece)) if at >= 0 else (0, 0)


def _with_input(turns: list[Turn], context: str) -> list[Turn]:
    return [*turns[:-2], Turn("user", f"{turns[-2].content}\n\n{context}"), turns[-1]] if context else turns
