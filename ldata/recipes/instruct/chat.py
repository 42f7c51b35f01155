"""Renders a conversation with a chat template, and finds the answers in the result.

The template needs no generation tags. What it can render, and where it puts an answer, is learnt by giving it a probe:
a string that no template holds, and that is then looked for in the output.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from ldata import BadRow, Tokenizer, UserError
from ldata.common import first_line
from ldata.recipes.instruct.records import Conversation, Turn

Span = tuple[int, int]  # start and stop, in characters or in tokens
Message = dict[str, Any]

_PROBE = "\ufdd2probe"
_ASK = {"role": "user", "content": "a"}
_REPLY = {"role": "assistant", "content": "b"}
_PROBE_REPLY = {"role": "assistant", "content": _PROBE}


def tools_as_text(turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Returns the turns with the tools listed as JSON at the end of the system turn, which is added if need be."""
    if not tools:
        return list(turns)
    listing = f"Tools:\n{json.dumps(tools, ensure_ascii=False)}"
    if turns[0].role == "system":
        return [Turn("system", f"{turns[0].content}\n\n{listing}"), *turns[1:]]
    return [Turn("system", listing), *turns]


class ChatTemplate:
    """A Jinja chat template that takes any conversation.

    What the template cannot render, it is given as text: tools and their calls as JSON, and other roles as the user's.
    Rendered text is marked, as by `Tokenizer.mark`, so that the template's special tokens are read as such.

    Args:
        source: The Jinja text. None takes the tokenizer's template.
        protect: Applied to every string of a conversation before it is rendered.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None, protect: Callable[[str], str]) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._protect = protect

    def render(self, conversation: Conversation, turns: Sequence[Turn]) -> tuple[str, list[Span]]:
        """Returns the marked text, and the span of each assistant turn up to and including its end-of-turn token.

        `conversation` gives the tools and the template's options, and `turns` is rendered in place of its turns.
        Raises BadRow if the template refuses the conversation or leaves an answer open.
        """
        turns = self._renderable_turns(turns, conversation.tools)
        tools = list(conversation.tools) if self._renders_tools else []
        messages = self._protected([self._message(turn) for turn in turns])
        options = self._protected({**conversation.template_options, "tools": tools or None})
        answer_indices = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        try:
            text = self._apply(messages, **options)
            starts = [self._answer_start(text, messages, index, options) for index in answer_indices]
        except (TemplateError, TypeError) as error:
            raise BadRow(
                f"the chat template refuses the conversation ({first_line(error)}). Change the row to suit it, "
                "or use another data.chat_template.",
                "refused_by_template",
            ) from None

        limits = [*starts[1:], len(text)]  # an answer must end before the next begins
        spans = []
        for index, start, limit in zip(answer_indices, starts, limits, strict=True):
            stop = self._answer_stop(text, start, limit, messages[index]["content"])
            spans.append((start, stop))
        return text, spans

    @cached_property
    def end_of_turn(self) -> str:
        """The marked text that closes an answer: all that follows one, up to and including the first special token."""
        _, _, after_answer = self._apply([_ASK, _PROBE_REPLY]).partition(_PROBE)
        ending = self._tokenizer.up_to_special_token(after_answer)
        if not ending:
            raise UserError(
                f"The chat template closes an answer with no special token of {self._tokenizer}, so the model could "
                "not learn to stop. Close it with {{ eos_token }} in data.chat_template, or use data.template=alpaca."
            )
        return ending.strip()

    # From turns to text

    def _renderable_turns(self, turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
        """Returns the turns, with all that the template would leave out moved into turns that it renders."""
        turns = list(turns) if self._renders_tools else tools_as_text(turns, tools)
        if turns[0].role == "system" and turns[1].role == "user" and not self._renders_system_turn:
            turns[:2] = [Turn("user", f"{turns[0].content}\n\n{turns[1].content}")]
        if self._renders_tool_results:
            return _with_call_ids(turns)
        return _results_as_user_turns(turns)

    def _message(self, turn: Turn) -> Message:
        if turn.calls and self._renders_tool_calls:
            return {"role": turn.role, "content": turn.content, "tool_calls": list(turn.calls), **turn.extras}
        return {"role": turn.role, "content": turn.as_text, **turn.extras}

    def _protected(self, value: Any) -> Any:
        """Returns a copy of nested dicts and lists in which every string is protected, keys included."""
        if isinstance(value, dict):
            return {self._protected(key): self._protected(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._protected(item) for item in value]
        return self._protect(value) if isinstance(value, str) else value

    def _apply(self, messages: list[Message], **options: Any) -> str:
        """Returns the template's output for the messages, as marked text."""
        pretrained: Any = self._tokenizer.pretrained
        try:
            rendered = pretrained.apply_chat_template(messages, chat_template=self._source, tokenize=False, **options)
        except TemplateSyntaxError as error:
            raise UserError(f"data.chat_template is not valid Jinja ({first_line(error)}). Correct it.") from error
        return self._tokenizer.mark(rendered)

    # Where the answers are

    def _answer_start(self, text: str, messages: list[Message], index: int, options: Mapping[str, Any]) -> int:
        """Returns where the answer `messages[index]` begins in `text`, the rendering of all messages."""
        if index > 0:
            prompt = self._apply(messages[:index], add_generation_prompt=True, **options)
            if text.startswith(prompt):
                return len(prompt)
        # Some templates render earlier turns otherwise once more follow. Then look where another answer would differ.
        text_with_probe = self._apply([*messages[:index], _PROBE_REPLY, *messages[index + 1 :]], **options)
        return len(os.path.commonprefix([text, text_with_probe]))  # noqa: RUF071 (characters are meant)

    def _answer_stop(self, text: str, start: int, limit: int, content: str) -> int:
        """Returns the end of the first end-of-turn or EOS token that follows `content` in `text[start:limit]`."""
        content = self._tokenizer.mark(content.strip())
        content_start = text.find(content, start, limit)
        search_from = content_start + len(content) if content_start >= 0 else start

        eos = self._tokenizer.mark(self._tokenizer.pretrained.eos_token or "")
        stops = []
        for ending in (self.end_of_turn, eos):
            ending_start = text.find(ending, search_from, limit)
            if ending and ending_start >= 0:
                stops.append(ending_start + len(ending))
        if not stops:
            raise BadRow(
                "the chat template does not close one of the answers. Join answers that follow one another.",
                "refused_by_template",
            )
        return min(stops)

    # What the template can render

    @cached_property
    def _renders_system_turn(self) -> bool:
        return self._shows_probe([{"role": "system", "content": _PROBE}, _ASK, _REPLY])

    @cached_property
    def _renders_tools(self) -> bool:
        function = {"name": _PROBE, "description": "a", "parameters": {"type": "object", "properties": {}}}
        return self._shows_probe([_ASK, _REPLY], tools=[{"type": "function", "function": function}])

    @cached_property
    def _renders_tool_calls(self) -> bool:
        return self._shows_probe([_ASK, _tool_call_message(_PROBE)])

    @cached_property
    def _renders_tool_results(self) -> bool:
        call = _tool_call_message("a") if self._renders_tool_calls else _REPLY
        result = {"role": "tool", "content": _PROBE, "tool_call_id": "call00001", "name": "a"}
        return self._shows_probe([_ASK, call, result, _REPLY])

    def _shows_probe(self, messages: list[Message], **options: Any) -> bool:
        try:
            return _PROBE[1:] in self._apply(messages, **options)  # JSON may escape the probe's first character
        except (TemplateError, TypeError):
            return False


def _results_as_user_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Returns the turns with each run of tool results as one user turn. Many templates want roles to alternate."""
    changed: list[Turn] = []
    for is_result, run in groupby(turns, lambda turn: turn.role == "tool"):
        if is_result:
            changed.append(Turn("user", "\n".join(turn.content for turn in run)))
        else:
            changed.extend(run)
    return changed


def _with_call_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Returns the turns with an id on each tool call and on its result. Those that have one keep it.

    Some templates need such ids, of nine characters. Results are taken to answer calls in order.
    """
    changed = []
    call_count = 0
    unanswered_ids: list[str] = []
    for turn in turns:
        if turn.calls:
            calls = []
            for call in turn.calls:
                call_count += 1
                calls.append({"id": f"call{call_count:05d}"} | call)
            turn = replace(turn, calls=calls)
            unanswered_ids = [call["id"] for call in calls]
        elif turn.role == "tool" and unanswered_ids:
            turn = replace(turn, extras={"tool_call_id": unanswered_ids.pop(0), **turn.extras})
        changed.append(turn)
    return changed


def _tool_call_message(name: str) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
