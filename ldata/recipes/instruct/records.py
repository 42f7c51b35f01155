"""The shapes of instruction data, told apart by their columns and read as one: a conversation."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ldata import BadRow, UnwantedRow
from ldata.sources import (
    Row,
    fields,
    mapped_fields,
    plain_column_name,
    unknown_shape,
)

_CHATS = ("messages", "conversations")
_ANSWERS = ("output", "outputs", "completion", "answer", "response", "summary", "targets", "answers")
_QUESTIONS = ("instruction", "question", "dialogue", "prompt", "inputs")  # the first that a row has
_CONTEXTS = ("question", "input", "context", "dialogue", "text")  # all that a row has, beside its instruction
FIELDS = (*_CHATS, *_QUESTIONS, *_ANSWERS, "input", "context", "system", "history", "tools", "text", "id", "label")
KNOWN_COLUMNS = (*FIELDS, "system_prompt", "instances", "input_ids")

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content")


@dataclass(frozen=True)
class Turn:
    """
    Attributes:
        calls: Tool calls, in the form that chat templates take.
        extras: Further keys that a chat template may read.
    """

    role: str
    content: str
    calls: Sequence[dict[str, Any]] = ()
    extras: Mapping[str, Any] = field(default_factory=dict)
    is_trained: bool = True

    @property
    def as_text(self) -> str:
        """With its tool calls as JSON, one on each line."""
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in self.calls)
        return "\n".join(filter(None, [self.content, *calls]))


@dataclass(frozen=True)
class Conversation:
    """
    Attributes:
        shape: "chat", "instruction", or "completion" for a prompt that is formatted already.
        input: The context that goes with the last user turn.
        references: Answers to the last user turn. The first is in `turns` too.
        columns: The values of a row that a format string names directly.
    """

    shape: str
    turns: Sequence[Turn]
    input: str = ""
    references: Sequence[str] = ()
    tools: Sequence[dict[str, Any]] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    template_options: Mapping[str, Any] = field(default_factory=dict)


def instances(row: Row) -> Sequence[Row]:
    """Self-Instruct keeps an instruction's inputs and outputs in a list."""
    if fields.is_absent(row.get("instances")) or "instruction" not in row:
        return (row,)
    inner = fields.as_list(row["instances"])
    if not all(isinstance(item, dict) for item in inner):
        raise fields.wrong_type("instances", row["instances"], 'a list of {"input": ..., "output": ...}')
    return [{name: row[name] for name in row if name not in ("instances", "id")} | item for item in inner]


def as_mapped(row: Row, columns: Sequence[str]) -> Row:
    """Without the columns that would go before a mapped field, nor its own, which would join the input once more."""
    if not (mapped := mapped_fields(row)):
        return row
    hidden = {plain_column_name(column) for column in mapped.values()}
    for group in (_CHATS, _QUESTIONS, _ANSWERS):
        if named := [index for index, name in enumerate(group) if name in mapped]:
            hidden |= {*group[: named[0]], *_CHATS}
    return {
        name: row[name] for name in row if name in mapped or name in columns or plain_column_name(name) not in hidden
    }


def is_tokenized(row: Row) -> bool:
    """Text goes before ids, which may be another tokenizer's."""
    return "input_ids" in row and all(fields.is_absent(row.get(name)) for name in (*_CHATS, *_ANSWERS, "text"))


def describe(row: Row, columns: Sequence[str]) -> str:
    if is_tokenized(row):
        return "tokenised rows"
    if isinstance(parsed := parse_row(row, columns), str):
        return "documents in text"
    present = [name for name, value in row.items() if value is not None]
    chosen = (_first(names, present) for names in (_CHATS, _QUESTIONS, _ANSWERS))
    read = (*columns, *chosen, *_CONTEXTS, "system", "system_prompt", "history", "tools")
    return f"{parsed.shape}s in {', '.join(name for name in present if name in read)}"


def parse_row(row: Row, columns: Sequence[str]) -> Conversation | str:
    """A conversation, or the text of a plain document. `columns` are those that a format string names directly."""
    # A label of 0 is a verdict only in the shapes of preference data. In others it may well be a class.
    label = str(row.get("label")).strip().lower()
    if label == "false" or (fields.as_number(label) == 0 and not row.keys().isdisjoint((*_CHATS, "completion"))):
        raise UnwantedRow("the row is marked as a bad answer.", "label_false")
    present = {name for name, value in row.items() if not fields.is_absent(value)}
    if row.get("is_impossible") is True:
        raise UnwantedRow("the question is marked as having no answer.", "unanswerable")
    system_text = fields.optional_text(row, "system") or fields.optional_text(row, "system_prompt")
    system = [Turn("system", system_text)] if system_text else []
    if chat := next((name for name in _CHATS if name in present), None):
        return _chat(row, system, _turns(row, chat), chat)
    if _holds_turns(row.get("prompt")) and "instruction" not in present:
        history = [Turn(turn.role, turn.content, turn.calls, turn.extras, False) for turn in _turns(row, "prompt")]
        return _chat(row, system, history + _turns(row, "completion"), "completion")

    answer = _first(_ANSWERS, present) or _first(_ANSWERS, row)
    question = _first(_QUESTIONS, present) or _first((*_QUESTIONS, "input"), row)
    if "text" in row and answer not in present and question not in present and not columns:
        return fields.string(row, "text")
    if not answer or not (question or columns):
        needs = "messages, conversations, text, or an instruction (or prompt, question or input) with an output"
        raise unknown_shape(row, needs, {"instruction": question or next(iter(columns), None), "output": answer})
    given = fields.structured(row[answer]) if answer == "answers" else row[answer]
    given = given.get("text") if isinstance(given, dict) and answer == "answers" else given
    is_list = isinstance(given, list | tuple) or answer in ("answers", "outputs")
    references = fields.texts({answer: given}, answer) if is_list else [fields.text(row, answer)]
    reply = Turn("assistant", references[0])
    if columns:
        if unused := [name for name in ("input", "context", "history") if row.get(name) and name not in columns]:
            raise BadRow(
                f"data.template has no place for the field {unused[0]!r}. Name it there, or use only {{instruction}}, "
                "{input} and {system}, which take any shape.",
                "unused_field",
            )
        values = {name: _column(row, name) for name in columns}
        turns = [*system, Turn("user", "\n\n".join(values.values())), reply]
        return Conversation("instruction", turns, references=references, columns=values)
    assert question is not None
    request = fields.text(row, question)
    # Alpaca's own files hold the whole row once more as `text`.
    repeats_row = all(text.strip() in str(row.get("text")) for text in (request, references[0]))
    beside = [name for name in _CONTEXTS if name != question and not (name == "text" and repeats_row)]
    contexts = list(filter(None, (fields.optional_text(row, name) for name in beside)))
    if question == "dialogue":
        request, contexts = "Summarize this dialogue.", [request, *contexts]
    context = "\n\n".join(text for text in contexts if text.strip() not in request or question != "prompt")
    turns = [*system, *_history(row), Turn("user", request), reply]
    is_formatted = question == "prompt" and len(turns) == 2 and not context
    return Conversation("completion" if is_formatted else "instruction", turns, context, references, _tools(row))


def _holds_turns(value: Any) -> bool:
    turns = fields.structured(value)
    return isinstance(value, list) or (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns))


def _first(names: Sequence[str], among: Any) -> str | None:
    return next((name for name in names if name in among), None)


def _column(row: Row, name: str) -> str:
    if name in ("input", "system"):
        return fields.optional_text(row, name) or ""
    return fields.string(row, name)


def _history(row: Row) -> list[Turn]:
    pairs = [] if fields.is_absent(row.get("history")) else fields.structured(row["history"])
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(text, str) for text in pair)
        for pair in pairs
    ):
        raise fields.wrong_type("history", pairs, "a list of [user, assistant] pairs of strings")
    return [Turn(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]


def _chat(row: Row, system: list[Turn], turns: list[Turn], name: str) -> Conversation:
    answers = [turn for turn in turns if turn.role == "assistant"]
    if not answers:
        raise BadRow(
            f"field {name!r} has no assistant turn, so there is nothing to learn. Add one, or remove the row.",
            "no_assistant_turn",
        )
    if system and turns[0].role == "system" and turns[0].content != system[0].content:
        raise BadRow(f"fields 'system' and {name!r} both hold a system turn. Keep one.", "invalid_system")
    options = fields.structured(row.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise fields.wrong_type("chat_template_kwargs", options, "an object")
    turns = turns if turns[0].role == "system" else system + turns
    return Conversation("chat", turns, "", [answers[-1].as_text], _tools(row), template_options=options)


def _turns(row: Row, name: str) -> list[Turn]:
    entries = fields.structured(row.get(name))
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, dict) for entry in entries):
        raise fields.wrong_type(name, entries, 'a list of turns such as {"role": "user", "content": "..."}')
    return [_turn(entry, f"turn {number} of field {name!r}") for number, entry in enumerate(entries, 1)]


def _turn(entry: dict[str, Any], place: str) -> Turn:
    entry = {key: value for key, value in entry.items() if value is not None}
    given = entry.get("role", entry.get("from"))
    if not isinstance(given, str) or given.lower() not in _ROLES:
        raise BadRow(f"{place} has the role {given!r}. Change it to one of: {', '.join(_ROLES)}.", "unknown_role")
    role, content = _ROLES[given.lower()], _content(entry.get("content", entry.get("value", "")), place)
    calls = entry.get("tool_calls") or entry.get("function_call") or []
    if given.lower() == "function_call":
        calls, content = content, ""
    turn = Turn(
        role,
        content,
        [_call(call, place) for call in _objects(calls, f"the tool call in {place}")],
        {key: entry[key] for key in _PASSED_ON if key in entry},
        is_trained=entry.get("weight", 1) != 0,
    )
    if role == "assistant" and not turn.as_text.strip():
        raise BadRow(f"{place} is blank. Give the assistant an answer, or remove the row.", "empty_answer")
    return turn


def _content(value: Any, place: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    if (text := fields.as_text(value)) is None:
        raise BadRow(f"{place} holds {reprlib.repr(value)}. Make its content a string.", "invalid_content")
    return text


def _call(call: dict[str, Any], place: str) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in {place} has no name. Give it a name and arguments.", "invalid_tool_call")
    [arguments] = _objects(function.get("arguments") or function.get("parameters"), f"the arguments in {place}")[
        :1
    ] or [{}]
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(row: Row) -> list[dict[str, Any]]:
    return _objects(row.get("tools"), "field 'tools'")


def _objects(value: Any, subject: str) -> list[dict[str, Any]]:
    """From an object, a list of them, or either as JSON text."""
    value = None if fields.is_absent(value) else fields.structured(value)
    try:
        parsed = json.loads(value) if isinstance(value, str) and value.strip() else value or []
    except ValueError:
        parsed = None
    items: list[Any] = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{subject} holds {reprlib.repr(value)}. Make it a JSON object or a list of them.", "invalid_json")
    return items
