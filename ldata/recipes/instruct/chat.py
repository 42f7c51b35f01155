"""A tokenizer's chat template, and where the answers stand in what it renders. No generation tags are needed."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, groupby
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from ldata import BadRow, Tokenizer, UserError
from ldata.common import first_line
from ldata.recipes.instruct.records import Conversation, Turn

Span = tuple[int, int]
Message = dict[str, Any]

_PROBE = "\ufdd2probe"
_ASK, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def tools_as_text(turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """The turns, with the tools listed as JSON at the end of the system turn."""
    if not tools:
        return list(turns)
    listed = f"Tools:\n{json.dumps(tools, ensure_ascii=False)}"
    if turns[0].role == "system":
        return [Turn("system", f"{turns[0].content}\n\n{listed}"), *turns[1:]]
    return [Turn("system", listed), *turns]


class ChatTemplate:
    """What a template cannot render, it is given as text: tools and their calls as JSON, and other roles as the user's.

    Args:
        protect: Applied to every string of a conversation before it is rendered.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None, protect: Callable[[str], str]) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._protect = protect

    def render(self, conversation: Conversation, turns: Sequence[Turn]) -> tuple[str, list[Span]]:
        """The marked text, and the span of each assistant turn, up to and including its end-of-turn token."""
        tools = conversation.tools if self._knows_tools else ()
        turns = list(turns) if self._knows_tools else tools_as_text(turns, conversation.tools)
        if turns[0].role == "system" and turns[1].role == "user" and not self._knows_system:
            turns[:2] = [Turn("user", f"{turns[0].content}\n\n{turns[1].content}")]
        turns = _with_call_ids(turns) if self._knows_results else _results_as_requests(turns)
        messages = self._protected([self._message(turn) for turn in turns])
        options = self._protected({**conversation.template_options, "tools": list(tools) or None})
        try:
            text = self._apply(messages, **options)
            answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
            starts = [self._start(text, messages, index, options) for index in answers]
        except (TemplateError, TypeError) as error:
            raise BadRow(
                f"the chat template refuses the conversation ({first_line(error)}). Change the row to suit it, "
                "or use another data.chat_template.",
                "refused_by_template",
            ) from None
        limits = [*starts[1:], len(text)]
        return text, [
            (start, self._stop(text, start, limit, messages[index]["content"]))
            for index, start, limit in zip(answers, starts, limits, strict=True)
        ]

    @cached_property
    def end_of_turn(self) -> str:
        """What closes an answer, as marked text: all up to its first special token."""
        after = self._apply([_ASK, _REPLY | {"content": _PROBE}]).partition(_PROBE)[2]
        if not (end := self._tokenizer.up_to_special_token(after)):
            raise UserError(
                f"The chat template closes an answer with no special token of {self._tokenizer}, so the model could "
                "not learn to stop. Close it with {{ eos_token }} in data.chat_template, or use data.template=alpaca."
            )
        return end.strip()

    def _start(self, text: str, messages: list[Message], index: int, options: Mapping[str, Any]) -> int:
        if index and text.startswith(prompt := self._apply(messages[:index], add_generation_prompt=True, **options)):
            return len(prompt)
        # Some templates render earlier turns otherwise once more follow. Then look where another answer would differ.
        other = self._apply([*messages[:index], _REPLY | {"content": _PROBE}, *messages[index + 1 :]], **options)
        return len(os.path.commonprefix([text, other]))  # noqa: RUF071 (characters are meant)

    def _stop(self, text: str, start: int, limit: int, content: str) -> int:
        content = self._tokenizer.mark(content.strip())
        found = text.find(content, start, limit)
        after = found + len(content) if found >= 0 else start
        endings = [self.end_of_turn, self._tokenizer.mark(self._tokenizer.pretrained.eos_token or "")]
        stops = [at + len(ending) for ending in endings if ending and (at := text.find(ending, after, limit)) >= 0]
        if not stops:
            raise BadRow(
                "the chat template does not close one of the answers. Join answers that follow one another.",
                "refused_by_template",
            )
        return min(stops)

    def _message(self, turn: Turn) -> Message:
        if turn.calls and self._knows_calls:
            return {"role": turn.role, "content": turn.content, "tool_calls": list(turn.calls), **turn.extras}
        return {"role": turn.role, "content": turn.as_text, **turn.extras}

    def _protected(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._protected(key): self._protected(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._protected(item) for item in value]
        return self._protect(value) if isinstance(value, str) else value

    def _apply(self, messages: list[Message], **options: Any) -> str:
        loaded: Any = self._tokenizer.pretrained
        try:
            rendered = loaded.apply_chat_template(messages, chat_template=self._source, tokenize=False, **options)
        except TemplateSyntaxError as error:
            raise UserError(f"data.chat_template is not valid Jinja ({first_line(error)}). Correct it.") from error
        return self._tokenizer.mark(rendered)

    def _shows_probe(self, messages: list[Message], **options: Any) -> bool:
        try:
            return _PROBE[1:] in self._apply(messages, **options)
        except (TemplateError, TypeError):
            return False

    @cached_property
    def _knows_system(self) -> bool:
        return self._shows_probe([{"role": "system", "content": _PROBE}, _ASK, _REPLY])

    @cached_property
    def _knows_tools(self) -> bool:
        function = {"name": _PROBE, "description": "a", "parameters": {"type": "object", "properties": {}}}
        return self._shows_probe([_ASK, _REPLY], tools=[{"type": "function", "function": function}])

    @cached_property
    def _knows_calls(self) -> bool:
        return self._shows_probe([_ASK, _calling(_PROBE)])

    @cached_property
    def _knows_results(self) -> bool:
        result = {"role": "tool", "content": _PROBE, "tool_call_id": "call00001", "name": "a"}
        return self._shows_probe([_ASK, _calling("a") if self._knows_calls else _REPLY, result, _REPLY])


def _results_as_requests(turns: Sequence[Turn]) -> list[Turn]:
    """Each run of tool results as one user turn, since many templates want roles to alternate."""
    changed: list[Turn] = []
    for is_result, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        changed += [Turn("user", "\n".join(turn.content for turn in run))] if is_result else run
    return changed


def _with_call_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Some templates need an id of nine characters on each call and on its result. Results answer calls in order."""
    changed, numbers = [], count(1)
    unanswered: list[str] = []
    for turn in turns:
        if turn.calls:
            turn = replace(turn, calls=[{"id": f"call{next(numbers):05d}"} | call for call in turn.calls])
            unanswered = [call["id"] for call in turn.calls]
        elif turn.role == "tool" and unanswered:
            turn = replace(turn, extras={"tool_call_id": unanswered.pop(0), **turn.extras})
        changed.append(turn)
    return changed


def _calling(name: str) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
