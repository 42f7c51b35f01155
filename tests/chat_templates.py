"""Holds ldata's labels under a chat template to what `apply_chat_template` renders, and to TRL's assistant masks.

The tests run it on the templates of the installed TRL, and `scripts/chat_census.py` on any folder of templates.
"""

import itertools
import json
import re
import warnings
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import tokenizers
import transformers
from transformers.utils import chat_template_utils

import ldata

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"  # importing TRL would take seconds
DATE = "2031-05-06"
# Vocabularies do not come with the templates. These are the spellings that real ones have as special tokens.
_SPECIAL_TOKEN = re.compile(
    r"""<\|[\w:./▁|-]+>|<\w+\|>|<｜[^<>\s｜]+｜>|<(?:start|end)_of_\w+>|</?(?:assistant|user)>|\[/?[A-Z_]{4,}\]
    |<SPECIAL_\d+>|<seed:[be]os>|\[e~\[|\]~!b\[|\]~b\]|<sep>|\[\|\w+\|\]""",
    re.VERBOSE,
)


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def byte_tokenizer(template, more_special_tokens=()):
    """A tokenizer with a token for each byte, so that labels show to the character, and the template's own tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, itertools.count())), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    text = " ".join(template.values()) if isinstance(template, dict) else template
    tokenizer.add_tokens(sorted({*_SPECIAL_TOKEN.findall(text), *more_special_tokens}), special_tokens=True)
    return tokenizer


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*cities, text="", **more):
    calls = [
        {"id": f"id{city:0>7}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in cities
    ]
    return assistant(text, tool_calls=calls, **more)


def result(city, text):
    return {"role": "tool", "content": text, "name": "weather", "tool_call_id": f"id{city:0>7}"}


def thinking(text):
    """Under both names, since only later versions of transformers pass the one on as the other."""
    return {"reasoning_content": text, "thinking": text, "reasoning": text}


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": _CITY}}]
# The model is given each word that starts with "In", and must write each that starts with "Out".
CHATS = {
    "one answer": [user("In1"), assistant("Out1")],
    "three answers": [user("In1"), assistant("Out1"), user("In2"), assistant("Out2"), user("In3"), assistant("Out3")],
    "system turn": [
        {"role": "system", "content": "In0"},
        user("In1"),
        assistant("Out1"),
        user("In2"),
        assistant("Out2"),
    ],
    "reasoning": [
        user("In1"),
        assistant("Out2", **thinking("Out1")),
        user("In2"),
        assistant("Out4", **thinking("Out3")),
    ],
    "reasoning in the content": [
        *[user("In1"), assistant("<think>\nOut1\n</think>\n\nOut2")],
        *[user("In2"), assistant("<think>\nOut3\n</think>\n\nOut4")],
    ],
    "tool": [user("In1"), calling("Out1"), result("Out1", "In2"), assistant("Out2"), user("In3"), assistant("Out3")],
    "parallel calls": [
        *[user("In1"), calling("Out1", "Out2")],
        *[result("Out1", "In2"), result("Out2", "In3"), assistant("Out3")],
    ],
    "agent": [
        *[user("In1"), calling("Out2", **thinking("Out1")), result("Out2", "In2")],
        *[calling("Out4", text="Out3"), result("Out4", "In3"), assistant("Out6", **thinking("Out5"))],
    ],
}


def row_of(messages):
    has_tools = any("tool_calls" in message for message in messages)
    return {"messages": messages, "tools": TOOLS if has_tools else None}


def module_for(rows, tokenizer, **options):
    options = {"max_length": 100_000, "date": DATE, "encoder_decoder": False, **options}
    sampler = ldata.SequentialSampler(10**6)
    return ldata.InstructDataModule(rows, tokenizer, split=ldata.NoSplit(), sampler=sampler, **options)


def shown(module):
    """Returns each sequence as text, with its labels in ⟦ ⟧."""
    batch, texts = module.batch_at(0), []
    for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True):
        texts.append(_with_brackets(module.tokenizer.pretrained, ids[mask > 0].tolist(), (labels >= 0).tolist()))
    return texts


def _with_brackets(tokenizer, ids, is_label):
    text = ""
    for is_trained, run in itertools.groupby(zip(ids, is_label, strict=False), lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in run])
        text += f"⟦{piece}⟧" if is_trained else piece
    return text


def plain(text):
    return text.replace("⟦", "").replace("⟧", "")


def answers_in(texts):
    """Returns the text before each run of labels, and that run."""
    return [(plain(text[: match.start()]), match[1]) for text in texts for match in re.finditer("(?s)⟦(.*?)⟧", text)]


def as_transformers_renders(tokenizer, row, count, **options):
    """Returns its result for the first so many messages, or None if the template refuses them."""

    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromisoformat(DATE)

    with mock.patch.object(chat_template_utils, "datetime", Clock):
        try:
            return tokenizer.apply_chat_template(row["messages"][:count], tools=row.get("tools"), **options)
        except Exception:
            return None


def labelled(tokenizer, row):
    """Returns ldata's data module for one row with its sequences, or None twice if it refuses the row."""
    with warnings.catch_warnings(action="ignore"):
        try:
            module = module_for([row], tokenizer)
            return module, shown(module)
        except ldata.UserError:
            return None, None


def faults_of(tokenizer, row, module, texts):
    """Returns what is wrong with the sequences of one of the chats."""
    messages = row["messages"]
    whole = as_transformers_renders(tokenizer, row, len(messages), tokenize=False)
    if module is None:
        return [] if whole is None else ["refused"]
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    answers, said = answers_in(texts), module.report()["rows_with"]
    if len(answers) != len(places):
        return [f"{len(answers)} runs of labels for {len(places)} answers"]

    faults = []
    stops = [tokenizer.decode([token]) for token in module.instruct_format().renderer.stop_ids]
    for place, (context, labels) in zip(places, answers, strict=True):
        prompt = as_transformers_renders(tokenizer, row, place, tokenize=False, add_generation_prompt=True)
        # Where the template leaves out a tool or a turn, ldata gives it to the model as text.
        wanted = {*_words(messages[:place], "In"), *(["Looks it up"] if row["tools"] else [])}
        wanted |= set(_words([message.get("tool_calls") for message in messages[:place]], "Out"))
        has_tags = "endgeneration" in str(tokenizer.chat_template)
        is_comparable = prompt is not None and all(word in prompt for word in wanted) and not has_tags
        if is_comparable and context != prompt and "prefill_left_out" not in said:
            faults.append("another context than at inference")
        if not all(word in context for word in wanted - set(_words(messages, "Out"))):
            faults.append("a part of the prompt is lost")
        if re.search(r"In\d", labels):
            faults.append("the prompt is trained")
        is_counted = any(name.endswith("_removed") for name in said)
        rendered = as_transformers_renders(tokenizer, row, place + 1, tokenize=False) or ""
        shows_all = all(word in rendered for word in _words(messages[place], "Out"))
        for word in _words(messages[place], "Out"):
            if word not in labels and (shows_all or not is_counted):
                faults.append(f"{word} is not trained")
        if not labels.rstrip().endswith(tuple(stops)):
            faults.append("no stop")
        elif sum(labels.count(stop) for stop in stops) > 1 and "stops_early" not in said:
            faults.append("a stop within the answer")
    return sorted(set(faults))


def _words(value, start):
    return re.findall(rf"{start}\d", json.dumps(value))


def difference_from_mask(tokenizer, twin, row, texts):
    """Returns how the labels differ from the assistant mask of TRL's `twin` of the template, as a set of kinds.

    It is empty if they are equal, and None if the twin renders the chat otherwise than the template does.
    """
    count = len(row["messages"])
    whole = as_transformers_renders(tokenizer, row, count, tokenize=False)
    if whole is None or whole != as_transformers_renders(tokenizer, row, count, tokenize=False, chat_template=twin):
        return None
    encoded = as_transformers_renders(tokenizer, row, count, chat_template=twin, return_assistant_tokens_mask=True)
    masked = _with_brackets(tokenizer, encoded["input_ids"], encoded["assistant_masks"])
    if texts == [masked]:
        return set()
    if "endgeneration" in tokenizer.chat_template:
        return {"the template has generation tags of its own"}
    wanted = [*_words(row["messages"], "(?:In|Out)"), *(["Looks it up"] if row["tools"] else [])]
    kept = [word for word in wanted if word not in whole and word in "".join(texts)]
    if kept:
        return {"ldata keeps what the rendering of the whole chat leaves out"}

    ours, theirs = answers_in(texts), answers_in([masked])
    if len(ours) != len(theirs):
        is_reordered = _words(whole, "(?:In|Out)") != _words(
            [[message.get("thinking"), message["content"], message.get("tool_calls")] for message in row["messages"]],
            "(?:In|Out)",
        )
        return {"history moves an answer's text behind a tool's result" if is_reordered else f"unexplained: {masked}"}
    kinds = set()
    places = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    for place, one, other in zip(places, ours, theirs, strict=True):
        prompt = as_transformers_renders(tokenizer, row, place, tokenize=False, add_generation_prompt=True)
        as_last = as_transformers_renders(tokenizer, row, place + 1, tokenize=False)
        kinds |= _differences(tokenizer, one, other, prompt, as_last, whole)
    return kinds


def _differences(tokenizer, ours, theirs, prompt, as_last, whole):
    """Compares the context and the labels of one answer, given its inference prompt and its rendering as the last."""
    (context, labels), (their_context, their_labels) = ours, theirs
    text, their_text = context + labels, their_context + their_labels
    if not whole.startswith(prompt):
        return {"the mask's context is not that of inference"}
    if context != prompt:
        return {f"unexplained: {context[-80:]!r} is not the prompt"}
    if not whole.startswith(text):
        if as_last.startswith(text):
            return {"the mask has an earlier answer as history shows it"}
        if re.search(r"</think>\s*<think>", as_last):
            return {"the mask has an empty block of reasoning before the answer's own"}

    kinds = set()
    if len(their_context) < len(context):
        kinds.add("the mask starts within the generation prompt")
    elif len(their_context) > len(context):
        kinds.add("the mask starts after the first token that the model writes")
    if their_text != text and their_text.startswith(text):
        kinds.add("the mask goes on after the token that stops")
    elif their_text != text and text.removeprefix(their_text) in tokenizer.get_added_vocab():
        kinds.add("the mask lacks the token that stops")
    elif their_text != text:
        kinds.add(f"unexplained: {labels!r} against {their_labels!r}")
    return kinds
