"""Labels one answer: what inference gives the model before it, and what the model must then write.

Most often the chat that ends with the answer is rendered as the prompt followed by the answer. But templates are
written to show a history, and some show an answer otherwise than the model wrote it:

prompt      <|Assistant|><think>\\n
rendering   <|Assistant|>It is 4.<eos>                                the reasoning is cut out, and `<think>` with it
trained     <|Assistant|><think>\\n2 + 2 = 4\\n</think>\\n\\nIt is 4.<eos>
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ldata.recipes.instruct.chat.dialect import ANSWER, ASK, FOLLOW_UP, QUESTION, REASONING, WITHHELD, Dialect
from ldata.recipes.instruct.chat.endings import Endings
from ldata.recipes.instruct.chat.jinja import Message, Span
from ldata.recipes.instruct.notes import Note, Notes
from ldata.recipes.instruct.turns import REASONING_KEYS, Turn

_CLOSING_TAG = re.compile(r"(</[\w:]+>)\s*")
_TAG_OR_LINE_END = re.compile(r"</?[\w:]+>|\n")
_REASONING_TAG = re.compile(r"<([\w:]*(?:think|thought|reason)[\w:]*)>")
_LONGEST_PIECE = 64  # characters


@dataclass(frozen=True)
class Reply:
    """An answer in its context.

    Attributes:
        prompt: What inference gives the model.
        text: The prompt and the answer, followed by whatever the template puts after the last turn.
        labels: The stretches of `text` that are trained. There is one, unless generation tags say otherwise.
        stop: The end of the token that stops the model.
        ending: That token.
    """

    prompt: str
    text: str
    labels: list[Span]
    stop: int
    ending: str
    notes: Notes


class _Block(NamedTuple):
    """The tags around an answer's reasoning."""

    opening: str
    closing: str


class Replies:
    """Labels single answers under one template."""

    def __init__(self, dialect: Dialect, endings: Endings) -> None:
        self._dialect = dialect
        self._jinja = dialect.jinja
        self._endings = endings

    def of(self, messages: Sequence[Message], tools: Sequence[Any] | None) -> Reply:
        """Returns the reply that the last of the messages is. Raises `RefusedChat` if the template does."""
        answer = messages[-1]
        rendered, tagged = self._jinja.render_with_tags(messages, tools)
        prompt = self._prompt(messages, tools, rendered)
        text, start = self._joined(prompt, self._in_context_of(prompt, rendered, messages, tools), answer)
        is_as_rendered = text == rendered

        content = _content_of(answer).strip()
        content_start = text.find(content, start)
        written_up_to = content_start + len(content) if content_start >= 0 else start
        text, stop, ending = self._endings.close(text, written_up_to, has_calls="tool_calls" in answer)

        labels = [span for span in tagged if span[1] > start] if is_as_rendered else []
        if not labels:
            labels = [(start, stop)]
        elif labels[-1][1] < stop:  # tags that leave out the end of the turn would teach the model never to stop
            labels[-1] = (labels[-1][0], stop)

        notes = _what_is_removed(answer, text[start:stop])
        if start < len(prompt):
            notes += Notes(Note.PREFILL_LEFT_OUT)
        if text.count(ending, start, stop) - content.count(ending) > 1:
            notes += Notes(Note.STOPS_EARLY)
        return Reply(prompt, text, labels, stop, ending, notes)

    def without_end_token(self, message: Message) -> Message:
        """Returns a message without the end token that a templated file may give it. The template adds its own."""
        content = message.get("content")
        if message["role"] == "assistant" and isinstance(content, str):
            for token in self._end_tokens:
                if content.rstrip().endswith(token):
                    return {**message, "content": content.rstrip().removesuffix(token)}
        return message

    def _prompt(self, messages: Sequence[Message], tools: Sequence[Any] | None, rendered: str) -> str:
        if len(messages) > 1:
            return self._jinja.prompt(messages[:-1], tools)
        # Few templates render an empty chat, so the prompt of a greeting ends where another greeting would differ.
        other = self._jinja.render(*self._dialect.messages_and_tools([Turn("assistant", ANSWER)], tools or []))
        return rendered[: self._shared_length(rendered, other)]

    def _in_context_of(
        self, prompt: str, rendered: str, messages: Sequence[Message], tools: Sequence[Any] | None
    ) -> str:
        """Returns the rendering of an answer, with all up to the end of the request as the prompt has it.

        Mistral, for one, shows the system turn only while the user's turn is the last.
        """
        if rendered.startswith(prompt.removesuffix(self._prefill_left_out_of_history)):
            return rendered
        *earlier, request, answer = messages
        if "tool_calls" in answer:
            # DeepSeek-V3 opens only the first call of a chat as the model does.
            question, _ = self._dialect.messages_and_tools([ASK], [])
            as_first = self._jinja.render([*question, answer], tools).rpartition(QUESTION)[2]
            shown_prompt = self._after_request.removesuffix(self._prefill_left_out_of_history)
            call = as_first.removeprefix(shown_prompt)
            if as_first.startswith(shown_prompt) and not rendered.endswith(call):
                return prompt.removesuffix(self._prefill_left_out_of_history) + call
        context = [*earlier, with_content(request, after=FOLLOW_UP)]
        _, is_in_prompt, end_of_prompt = self._jinja.prompt(context, tools).rpartition(FOLLOW_UP)
        _, is_in_rendering, end_of_rendering = self._jinja.render([*context, answer], tools).rpartition(FOLLOW_UP)
        if not (is_in_prompt and is_in_rendering and prompt.endswith(end_of_prompt)):
            return rendered
        # Some also close a tool's result otherwise when it is the last turn.
        if self._header and self._header in end_of_prompt and self._header in end_of_rendering:
            count = end_of_prompt.count(self._header)
            end_of_prompt = end_of_prompt.split(self._header, count)[-1]
            end_of_rendering = end_of_rendering.split(self._header, count)[-1]
        return prompt.removesuffix(end_of_prompt) + end_of_rendering

    def _joined(self, prompt: str, rendered: str, answer: Message) -> tuple[str, int]:
        """Returns the prompt followed by what the model must write, and the place where that starts."""
        shared = self._shared_length(prompt, rendered)
        prefill, written = prompt[shared:], rendered[shared:]
        cut_reasoning = _cut_off_reasoning(_content_of(answer), written)

        block = self._open_block
        if block and prompt.rstrip().endswith(block.opening):
            if prefill or cut_reasoning or not _continues_block(written, block, answer):
                written = _within_block(written, block, cut_reasoning, answer, "\n" if prompt.endswith("\n") else "")
        elif prefill and prefill != self._prefill_left_out_of_history:
            # The prompt says that there is no reasoning, and the answer has some. No prompt leads to it.
            return rendered, shared
        elif cut_reasoning and not prompt.rstrip().endswith(_CLOSING_TAG.findall(cut_reasoning)[-1]):
            written = cut_reasoning + written.lstrip()
        return prompt + written, len(prompt)

    def _shared_length(self, one: str, other: str) -> int:
        """Returns the length of the start that two texts share, without a part of a token, a tag or a word."""
        if other.startswith(one):
            return len(one)
        length = len(os.path.commonprefix([one, other]))  # noqa: RUF071 (characters are meant)
        place = max(length - _LONGEST_PIECE, 0)
        nearby = slice(place, length + _LONGEST_PIECE)
        for piece, other_piece in zip(self._jinja.pieces(one[nearby]), self._jinja.pieces(other[nearby]), strict=False):
            if piece != other_piece:
                break
            place += len(piece)
        return place

    # Probes

    @cached_property
    def _after_request(self) -> str:
        """The end of a prompt: what closes the user's turn, and the generation prompt."""
        return self._probe_after_question([], as_prompt=True)

    @cached_property
    def _prefill_left_out_of_history(self) -> str:
        """The end of the generation prompt that the template leaves out when it shows an ordinary answer."""
        rendered = self._probe_after_question([Turn("assistant", ANSWER)])
        return self._after_request[self._shared_length(self._after_request, rendered) :]

    @cached_property
    def _header(self) -> str:
        """The generation prompt as history shows it, from the first special token after the one that ends a request."""
        shown = self._after_request.removesuffix(self._prefill_left_out_of_history)
        tokens = self._jinja.special_tokens_in(shown)
        if len(tokens) < 2:
            return ""
        after_closing = shown.partition(tokens[0])[2]
        return after_closing[after_closing.index(tokens[1]) :]

    @cached_property
    def _end_tokens(self) -> list[str]:
        eos = self._jinja.tokenizer.pretrained.eos_token
        return [*self._endings.tokens, *([eos] if eos else [])]

    @cached_property
    def _open_block(self) -> _Block | None:
        """The tags of the reasoning, if the generation prompt ends with the opening one."""
        pieces = self._jinja.pieces(self._after_request.rstrip())
        if not pieces:
            return None
        rendered = self._probe_after_question([Turn("assistant", ANSWER, reasoning=REASONING)])
        before, is_shown, after = rendered.partition(REASONING)
        if is_shown and before.rstrip() == self._after_request.rstrip():
            closing = self._jinja.pieces(after.partition(ANSWER)[0].strip())
            return _Block(pieces[-1], closing[0]) if closing else None
        # The template shows no reasoning, so the tag is taken to be closed as in XML.
        tag = _REASONING_TAG.fullmatch(pieces[-1])
        return _Block(tag[0], f"</{tag[1]}>") if tag else None

    def _probe_after_question(self, turns: list[Turn], *, as_prompt: bool = False) -> str:
        return self._dialect.probe([ASK, *turns], as_prompt=as_prompt).rpartition(QUESTION)[2]


def with_content(message: Message, *, before: str = "", after: str = "") -> Message:
    """Returns the message with further text around its content."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return {**message, "content": [{"type": "text", "text": before + _content_of(message) + after}]}
    return {**message, "content": before + content + after}


def _content_of(message: Message) -> str:
    content = message.get("content") or ""
    return content[0]["text"] if isinstance(content, list) else content


def _reasoning_of(message: Message) -> str:
    return str(message.get(REASONING_KEYS[0]) or "")


# Reasoning


def _cut_off_reasoning(content: str, written: str) -> str:
    """Returns the start of the content, up to a closing tag and the white space after it, if `written` lacks that."""
    if content.strip() in written:
        return ""
    for tag in _CLOSING_TAG.finditer(content):
        start, rest = content[: tag.end()], content[tag.end() :]
        if rest.strip() in written and _missing_characters(start, written.replace(rest.strip(), "", 1)):
            return start.lstrip()
    return ""


def _continues_block(written: str, block: _Block, answer: Message) -> bool:
    """Returns whether a text goes on from a block's opening tag with the answer's reasoning, and closes the block."""
    if _after_empty_block(written, block).startswith(block.opening):
        return False
    return block.closing in written and _reasoning_of(answer).strip() in written


def _after_empty_block(written: str, block: _Block) -> str:
    return written.lstrip().removeprefix(block.closing).lstrip()


def _within_block(written: str, block: _Block, cut_reasoning: str, answer: Message, line_end: str) -> str:
    """Returns a rendered answer as the model must write it when the prompt has opened a block of reasoning."""
    rest = _after_empty_block(written, block)
    reasoning = _reasoning_of(answer).strip()
    if cut_reasoning or rest.startswith(block.opening):
        return (cut_reasoning + rest).removeprefix(block.opening).lstrip("\n")
    if reasoning and reasoning not in written.partition(block.closing)[0].removesuffix(rest):
        return f"{reasoning}{line_end}{block.closing}{line_end * 2}{rest}"
    if block.closing in written:
        return written
    return f"{block.closing}{line_end * 2}{rest}"


# What a template removes


def _what_is_removed(answer: Message, written: str) -> Notes:
    notes = Notes()
    if count := _missing_characters(_reasoning_of(answer), written):
        notes += Notes(Note.REASONING_REMOVED, count)
    content = _content_of(answer) or answer.get(WITHHELD, "")
    if count := _missing_characters(content, written):
        is_reasoning = bool(_cut_off_reasoning(content, written))
        notes += Notes(Note.REASONING_REMOVED if is_reasoning else Note.TEXT_REMOVED, count)
    # Templates write calls in many syntaxes, so only their words are looked for.
    words = [word for call in answer.get("tool_calls", ()) for word in _words_in(call["function"])]
    if count := sum(len(word) for word in words if not _is_in(word, written)):
        notes += Notes(Note.CALL_REMOVED, count)
    return notes


def _missing_characters(text: str, written: str) -> int:
    """Returns the length of those lines of a text that `written` lacks. Tags and white space may have changed."""
    if text.strip() in written:
        return 0
    lines = [line.strip() for line in _TAG_OR_LINE_END.split(text)]
    return sum(len(line) for line in lines if not _is_in(line, written))


def _is_in(text: str, written: str) -> bool:
    if text in written:
        return True
    return any(json.dumps(text, ensure_ascii=is_ascii)[1:-1] in written for is_ascii in (False, True))


def _words_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words_in(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield from re.findall(r"\w+", str(value))
