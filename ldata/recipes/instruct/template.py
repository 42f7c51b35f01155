"""Renders a conversation as one string, and notes where its answers are and what may be cut."""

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
        """The fields that `template` names, if it is a format string."""
        return format_fields(self.template)

    @property
    def columns(self) -> list[str]:
        """The columns that a format string reads from the raw row, if it names any beyond those of a turn."""
        return self.fields if set(self.fields) - _TURN_FIELDS else []


@dataclass(frozen=True)
class Answer:
    """Where one assistant turn is in a rendered text, in characters.

    Attributes:
        span: The answer, with the token that ends it.
        request: What the user said before it; empty where that is too short to be worth cutting.
    """

    span: Span
    request: Span
    is_trained: bool


@dataclass(frozen=True)
class Rendered:
    """A conversation or a document as one string, ready to be tokenised.

    Attributes:
        text: The string, with its special tokens marked as by `Tokenizer.mark`.
        answers: One for each assistant turn. A document has none.
        input: The context of the last request; empty where there is none, or it is too short to be worth cutting.
        opens_itself: Whether the text needs no BOS from the tokenizer.
    """

    text: str
    answers: Sequence[Answer]
    input: Span
    opens_itself: bool


class Renderer:
    """Turns conversations into text, with a chat template, in Alpaca's form, or with the user's format string."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._chat = ChatTemplate(tokenizer, template.chat_template, self._protect)

    def render(self, conversation: Conversation, *, end_of_turn: bool) -> Rendered:
        """Returns the conversation as one text, with the places of its answers.

        `end_of_turn` closes each answer with EOS, where the template has no token of its own for that.
        """
        turns = list(conversation.turns)
        if self.template.system_prompt and turns[0].role != "system":
            turns.insert(0, Turn("system", self.template.system_prompt))
            if conversation.shape == "completion":  # with a system turn, its prompt is no longer the whole text
                conversation = replace(conversation, shape="instruction")

        form = self._form(conversation)
        if form == "chat":
            text, spans = self._chat.render(conversation, _with_input(turns, conversation.input))
        else:
            ending = self.eos if end_of_turn else ""
            text, spans = self._render_blocks(form, conversation, turns, ending)

        answers = self._answers(text, spans, conversation, turns)
        context = conversation.input or conversation.columns.get("input", "")
        last_answer_start, _ = spans[-1]
        input_span = self._find_cuttable(text, context, 0, last_answer_start)
        return Rendered(text, answers, input_span, opens_itself=form == "chat" or self._starts_with_bos(text))

    def document(self, text: str) -> Rendered:
        """Returns a plain document, closed with EOS. Of a blank one, only that token is left."""
        marked = self.as_marked(text) if text.strip() else ""
        closed = marked if marked.endswith(self.eos) else marked + self.eos
        return Rendered(closed, answers=[], input=(0, 0), opens_itself=self._starts_with_bos(marked))

    def as_marked(self, text: str) -> str:
        """Returns a user's text as it stands in a rendered one."""
        return self._tokenizer.mark(text) if self.template.special_tokens_in_text else text

    @cached_property
    def eos(self) -> str:
        """The end-of-text token, as marked text."""
        if self._tokenizer.pretrained.eos_token is None:
            raise UserError(
                f"data.tokenizer.name: {self._tokenizer} has no end-of-text token. Set model.name to a model that "
                "generates text."
            )
        return self._tokenizer.mark(self._tokenizer.pretrained.eos_token)

    @cached_property
    def uses_chat(self) -> bool:
        """Whether there is a chat template, and the options allow its use."""
        has_chat_template = bool(self.template.chat_template or self._tokenizer.pretrained.chat_template)
        return has_chat_template and self.template.template in ("auto", "chat")

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens with which a trained model ends an answer."""
        endings = [self.eos]
        if self.uses_chat:
            endings.append(self._chat.end_of_turn)
        return sorted({int(ids[-1]) for ids in self._tokenizer.encode(endings)})

    def _form(self, conversation: Conversation) -> str:
        """Returns how to render the conversation: "chat", "alpaca", or a format string."""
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
        """Returns the marked text and the spans of its answers, for Alpaca's form or a format string.

        There is a block for each answer, with all that was said since the answer before as its instruction. The system
        text goes into the first block, and the input into the last.
        """
        turns = tools_as_text(turns, conversation.tools)
        system = ""
        if turns[0].role == "system":
            system = turns.pop(0).content
        if form == "alpaca" and not system:
            system = _alpaca_preamble(has_input=bool(conversation.input))
        last_answer = max(index for index, turn in enumerate(turns) if turn.role == "assistant")

        text = ""
        spans: list[Span] = []
        requests = []
        for index, turn in enumerate(turns[: last_answer + 1]):
            if turn.role != "assistant":
                requests.append(turn.content)
                continue
            is_first_block = not spans
            if not is_first_block:
                text += "\n\n"
            values = {
                "instruction": "\n\n".join(requests),
                "input": conversation.input if index == last_answer else "",
                "system": system if is_first_block else "",
            }
            text += self._block_prompt(form, values, conversation)

            answer = self.as_marked(turn.as_text)
            if not answer.rstrip().endswith(ending):
                answer += ending
            spans.append((len(text), len(text) + len(answer)))
            text += answer
            requests = []
        return text, spans

    def _block_prompt(self, form: str, values: dict[str, str], conversation: Conversation) -> str:
        """Returns the marked text before one answer, given its "instruction", "input" and "system" in `values`."""
        if form == "alpaca":
            form = _ALPACA_WITH_INPUT if values["input"] else _ALPACA
        names = set(format_fields(form))
        if missing := sorted(names - _TURN_FIELDS - conversation.columns.keys()):
            raise BadRow(f"data.template names {missing[0]!r}, which a conversation does not have.", "missing_column")

        # What the format has no place for goes beside the instruction, rather than being lost.
        if values["input"] and "input" not in names:
            values["instruction"] += f"\n\n{values['input']}"
        prefix = ""
        if values["system"] and "system" not in names:
            prefix = self.as_marked(f"{values['system']}\n\n")

        values |= {name: value for name, value in conversation.columns.items() if name != "system"}
        marked_values = {name: self.as_marked(values[name]) for name in names}
        return prefix + FormatString(typed_newlines(form), self._tokenizer.mark).fill(marked_values)

    def _answers(self, text: str, spans: list[Span], conversation: Conversation, turns: list[Turn]) -> list[Answer]:
        """Returns an `Answer` for each assistant turn, given the spans of those turns in `text`."""
        answers: list[Answer] = []
        previous_stop = 0
        request = ""
        for turn in turns:
            if turn.role == "assistant":
                start, stop = spans[len(answers)]
                request_span = self._find_cuttable(text, request, previous_stop, start)
                answers.append(Answer((start, stop), request_span, turn.is_trained))
                previous_stop = stop
                request = ""
            elif turn.role != "system":
                request = _cuttable_part(turn, conversation)
        return answers

    def _find_cuttable(self, text: str, piece: str, start: int, stop: int) -> Span:
        """Returns the span of the last `piece` in `text[start:stop]`. It is empty if the piece is short or absent."""
        piece = self.as_marked(piece.strip())
        if len(piece) < _WORTH_CUTTING:
            return 0, 0
        piece_start = text.rfind(piece, start, stop)
        if piece_start < 0:
            return 0, 0
        return piece_start, piece_start + len(piece)

    def _starts_with_bos(self, marked: str) -> bool:
        bos = self._tokenizer.pretrained.bos_token
        return bool(bos) and marked.startswith(self._tokenizer.mark(bos))

    def _protect(self, text: str) -> str:
        return text if self.template.special_tokens_in_text else self._tokenizer.protect(text)


def _with_input(turns: list[Turn], context: str) -> list[Turn]:
    """Returns the turns with the context added to the last request, since a chat template has no place for it."""
    if not context:
        return turns
    *earlier, request, answer = turns
    return [*earlier, Turn("user", f"{request.content}\n\n{context}"), answer]


def _alpaca_preamble(*, has_input: bool) -> str:
    return _PREAMBLE.format(", paired with an input that provides further context" if has_input else "")


def _cuttable_part(request: Turn, conversation: Conversation) -> str:
    """Returns the part of a request that may be cut. Where a format string names columns, that is the longest."""
    text = max(conversation.columns.values(), key=len) if conversation.columns else request.content
    if conversation.shape == "completion":
        return text[:-_CUE]
    return text
