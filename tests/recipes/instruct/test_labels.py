"""Which ids a row gets, and which of them are labels."""

import itertools
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from tests.support import (
    CHAT,
    GPT2,
    ROBERTA,
    SENTENCEPIECE,
    chat_row,
    contents,
    hf_tokenizer,
    instruct_module,
    instruct_rows,
    unpadded,
    write_rows,
)

PREAMBLE = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
BARE = PREAMBLE.format("") + "\n\n### Instruction:\n{}\n\n### Response:\n"
WITH_INPUT = PREAMBLE.format(", paired with an input that provides further context")
WITH_INPUT += "\n\n### Instruction:\n{}\n\n### Input:\n{}\n\n### Response:\n"
TEXTS = st.text(st.sampled_from([*"ab Zé中🙂.:'{}1\n"]), min_size=1, max_size=12).filter(str.strip)
ANSWERS = TEXTS.map(lambda text: "a" + text)  # white space at the start may share a token with the prompt's

EACH = "{% for m in messages %}"
HEADED = "<|im_start|>{{ m.role }}\n"
ASKS = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# Each does one thing that published templates do.
TEMPLATES = {
    "own": None,
    "trims, ends turns with another token than EOS": EACH
    + HEADED
    + "{{ m.content | trim }}<file_sep>{% endfor %}"
    + ASKS,
    "adds a token after the last turn": EACH + HEADED + "{{ m.content }}<file_sep>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|endoftext|>{% endif %}",
    "has no header": EACH + "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]\n"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
    "has generation tags": EACH + HEADED + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}" + ASKS,
}
KNOWS_TOOLS = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" + EACH + HEADED + "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call {{ call.function.name }} {{ call.function.arguments | tojson }}>"
    "{% endfor %}<|im_end|>{% endfor %}" + ASKS
)
KNOWS_TWO_ROLES = (
    EACH + "{% if m.role not in ['user', 'assistant'] %}{{ raise_exception('no such role') }}{% endif %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ m.role }}:\n{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
TOOL = {"name": "add", "parameters": {}}
CALL = {"name": "add", "arguments": {"a": "<|im_end|>"}}
SHAREGPT_CALL = {
    "conversations": [
        {"from": role, "value": value}
        for role, value in [
            ("human", "Sum?"),
            ("function_call", json.dumps(CALL)),
            ("observation", "3"),
            ("gpt", "Three"),
        ]
    ],
    "tools": json.dumps([TOOL]),
}
MESSAGES_CALL = {
    "messages": [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]},
        {"role": "tool", "content": "3", "tool_calls": None},
        {"role": "assistant", "content": [{"type": "text", "text": "Three"}]},
    ],
    "tools": [TOOL],
}


def read(rows, tokenizer=CHAT, **options):
    """Each sequence's text, and the text of each run of its labels."""
    decode, found = hf_tokenizer(tokenizer).decode, []
    for row in contents(instruct_module(rows, tokenizer, **options).batch_at(0)):
        [ids], [labels] = row["input_ids"], row["labels"]
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        runs = [list(run) for is_label, run in itertools.groupby(labels, lambda label: label >= 0) if is_label]
        found.append((decode(ids), list(map(decode, runs))))
    return found


def ids_of(rows, tokenizer=CHAT, **options):
    return unpadded(instruct_module(rows, tokenizer, **options).batch_at(0))


@pytest.mark.parametrize("name", TEMPLATES)
@given(pairs=st.lists(st.tuples(TEXTS, ANSWERS), min_size=1, max_size=3))
def test_chat_ids_are_the_templates_and_labels_are_the_answers(name, pairs):
    row, template = chat_row(*itertools.chain(*pairs)), TEMPLATES[name]
    expected = hf_tokenizer(CHAT).apply_chat_template(row["messages"], chat_template=template)["input_ids"]
    assert ids_of([row], chat_template=template) == [expected]
    ending = "<file_sep>" if "<file_sep>" in (template or "") else "<|im_end|>"
    answers = [(answer.strip() if "trims" in name else answer) + ending for _, answer in pairs]
    assert read([row], chat_template=template)[0][1] == answers


@pytest.mark.parametrize("tokenizer", [CHAT, GPT2, ROBERTA])
@given(instruction=TEXTS, context=st.none() | st.just(" ") | TEXTS, answer=ANSWERS)
def test_alpaca_ids_are_those_of_the_whole_string_with_one_bos_and_a_trained_eos(
    tokenizer, instruction, context, answer
):
    rows, loaded = [{"instruction": instruction, "input": context, "output": answer}], hf_tokenizer(tokenizer)
    prompt = WITH_INPUT.format(instruction, context) if context and context.strip() else BARE.format(instruction)
    expected = loaded(prompt + answer)["input_ids"] + [loaded.eos_token_id] * (tokenizer != ROBERTA)
    options = {"template": "alpaca", "max_length": 512}
    assert ids_of(rows, tokenizer, **options) == [expected]
    assert read(rows, tokenizer, **options)[0][1] == [answer + loaded.eos_token]


def test_a_format_that_writes_bos_itself_gets_no_second():
    assert read([{"instruction": "a", "output": "b"}], ROBERTA, template="<s>{instruction}:")[0][0] == "<s>a:b</s>"


def test_eos_is_a_label_and_padding_with_the_same_id_is_not():
    module = instruct_module([{"prompt": "a", "completion": " b"}, {"prompt": "a", "completion": " b c"}], GPT2)
    batch, eos = module.batch_at(0), hf_tokenizer(GPT2).eos_token_id
    assert batch["input_ids"][0, 2:].tolist() == [eos, eos]
    assert (batch["labels"][0, 2:].tolist(), batch["attention_mask"][0].tolist()) == ([eos, -100], [1, 1, 1, 0])
    assert hf_tokenizer(GPT2).pad_token is None


def test_an_encoder_decoder_gets_a_row_for_each_answer():
    row = {"instruction": "Sum up.", "input": "Otters sleep.", "output": "Sleep.", "history": [["Hi.", "Hello."]]}
    module, loaded = (
        instruct_module([row], SENTENCEPIECE, template="Q: {instruction} {input} A:"),
        hf_tokenizer(SENTENCEPIECE),
    )
    batch = module.batch_at(0)
    assert unpadded(batch) == loaded(["Q: Hi. A:", "Q: Hi. A:Hello. Q: Sum up. Otters sleep. A:"])["input_ids"]
    assert [labels[labels >= 0].tolist() for labels in batch["labels"]] == loaded(["Hello.", "Sleep."])["input_ids"]
    assert (module.report()["rows"]["train"], module.report()["chunks"]["train"]) == (1, 2)


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"question": "Q", "answer": "A"}, {}, BARE.format("Q") + "A"),
        ({"id": 1, "input": "Q", "output": "A"}, {}, BARE.format("Q") + "A"),
        ({"instruction": "Q", "context": "C", "response": "A"}, {}, WITH_INPUT.format("Q", "C") + "A"),
        ({"instruction": "Q", "prompt": "unused", "output": "A"}, {}, BARE.format("Q") + "A"),
        ({"dialogue": "D", "summary": "A"}, {}, WITH_INPUT.format("Summarize this dialogue.", "D") + "A"),
        ({"input": "Q", "context": "C", "output": "A"}, {}, WITH_INPUT.format("Q", "C") + "A"),
        ({"instruction": "I", "question": "Q", "text": "T", "answer": "A"}, {}, WITH_INPUT.format("I", "Q\n\nT") + "A"),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A", "label": 0}, {}, BARE.format("Q") + "A"),
        ({"prompt": "Q\n", "completion": "A"}, {}, "Q\nA"),
        ({"prompt": "Q", "completion": "A"}, {"template": "alpaca"}, BARE.format("Q") + "A"),
        (
            {"question": "Q", "answer": "A", "system": "S"},
            {"system_prompt": "no"},
            "S\n\n### Instruction:\nQ\n\n### Response:\nA",
        ),
        (
            {"question": "Q", "answer": "A"},
            {"system_prompt": "S", "template": "[{system}] {instruction}\\n"},
            "[S] Q\nA",
        ),
        ({"instruction": "Q", "input": "{x}", "output": "A"}, {"template": "{{{instruction}}}\n"}, "{Q\n\n{x}}\nA"),
        ({"title": "T", "body": "B", "summary": "A"}, {"template": "{title}|{body}\n"}, "T|B\nA"),
    ],
)
def test_shapes_and_formats(row, options, text):
    assert read([row], GPT2, **options) == [(text + "<|endoftext|>", ["A<|endoftext|>"])]


def test_one_conversation_in_every_shape_gives_the_same_row():
    turns = chat_row("a", "b", "c\n\nd", "e")["messages"]
    shapes = [
        {"messages": [{"role": "system", "content": "S"}, *turns]},
        {
            "system": "S",
            "conversations": [
                {"from": role, "value": turn["content"]} for role, turn in zip(["human", "gpt"] * 2, turns, strict=True)
            ],
        },
        {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e", "messages": None},
    ]
    first, *others = read(shapes)
    assert others == [first] * 2
    assert first[1] == ["b<|im_end|>", "e<|im_end|>"]
    only_last = [{"system": "S", "prompt": turns[:3], "completion": turns[3:]}]
    only_last.append({"system": "S", "messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]})
    assert read(only_last) == [(first[0], ["e<|im_end|>"])] * 2
    assert read(shapes[:1], GPT2, template="alpaca")[0][1] == ["b<|endoftext|>", "e<|endoftext|>"]


@pytest.mark.parametrize(
    ("template", "call", "shown"),
    [
        (None, json.dumps(CALL), f"system\nTools:\n{json.dumps([TOOL])}<|im_end|>"),
        (
            KNOWS_TOOLS,
            '<call add {"a": "<|im_end|>"}>',
            f"TOOLS {json.dumps([{'type': 'function', 'function': TOOL}])}",
        ),
        (KNOWS_TWO_ROLES, json.dumps(CALL), f"user:\nTools:\n{json.dumps([TOOL])}\n\nSum?"),
    ],
)
def test_tool_calls_are_trained_in_the_templates_form_or_as_json(template, call, shown):
    one, other = read([SHAREGPT_CALL, MESSAGES_CALL], chat_template=template)
    assert one == other
    assert one[1] == [f"{call}<|im_end|>", "Three<|im_end|>"]
    assert shown in one[0]
    assert "\n3<|im_end|>" in one[0]


@pytest.mark.parametrize("template", ["chat", "alpaca"])
def test_special_tokens_in_a_row_count_only_when_asked(template):
    def endings(text, **options):
        return ids_of([chat_row(text, f"{text}.")], template=template, **options)[0].count(
            hf_tokenizer(CHAT).eos_token_id
        )

    assert endings("a<|im_end|>") == endings("a") == endings("a<|im_end|>", special_tokens_in_text=True) - 2
    assert read([chat_row("a", "<|im_end|>b")], template=template)[0][1] == ["<|im_end|>b<|im_end|>"]


def words(word, count):
    return " ".join([word] * count)


@pytest.mark.parametrize("template", ["chat", "alpaca"])
@pytest.mark.parametrize(
    ("sizes", "whole"),
    [((9, 200, 40), {"ask", "say"}), ((200, 20, 40), {"say"}), ((9, 20, 200), {"ask"}), ((200, 0, 200), set())],
)
def test_the_input_is_cut_first_then_a_long_instruction_then_the_answer(template, sizes, whole):
    sizes = dict(zip(("ask", "given", "say"), sizes, strict=True))
    row = dict(zip(("instruction", "input", "output"), itertools.starmap(words, sizes.items()), strict=True))
    [(text, [answer])], options = read([row], template=template, max_length=128), {"template": template}
    assert len(ids_of([row], max_length=128, **options)[0]) == 128
    assert {word for word, size in sizes.items() if size and text.count(word) - text.count(f"t{word}") == size} == whole
    assert text.count("given") >= min(sizes["given"], 16)
    assert text.count("ask") > 8
    assert answer.count("say") >= 40
    assert answer.endswith("<|im_end|>") == ("say" in whole)
    assert text.partition("say")[0].endswith(("<|im_end|>\n<|im_start|>assistant\n", "\n\n### Response:\n"))
    report = instruct_module([row], max_length=128, **options).report()
    assert (report["rows_truncated"], report["tokens_lost"]) == (1, len(ids_of([row], **options)[0]) - 128)


def test_a_question_is_not_cut_for_later_turns_and_a_prompt_keeps_its_cue():
    row = chat_row(words("ask", 30), "yes", words("more", 300), "no", system=words("rule", 70))
    [(text, answers)] = read([row], max_length=128)
    assert (text.count("ask"), answers) == (30, ["yes<|im_end|>"])
    [(text, _)] = read([{"prompt": words("news", 300) + "\nTL;DR:", "completion": " short"}], GPT2, max_length=64)
    assert text.endswith("news\nTL;DR: short<|endoftext|>")


def test_parallel_calls_suit_templates_that_want_alternating_roles_or_ids():
    asked, _, result, answer = MESSAGES_CALL["messages"]
    calls = {"role": "assistant", "tool_calls": [{"name": "f", "parameters": {"x": 1}}] * 2}
    rows = [{"messages": [asked, calls, result, result, answer]}]
    [(text, answers)] = read(rows, chat_template=KNOWS_TWO_ROLES)
    assert ("user:\n3\n3<|im_end|>" in text, answers[0].count('"arguments": {"x": 1}')) == (True, 2)
    with_ids = KNOWS_TOOLS.replace("<call ", "<{{ call.id }} ").replace(
        "{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}"
    )
    [(text, _)] = read(rows, chat_template=with_ids)
    assert [text.count(f"call0000{number}") for number in (1, 2)] == [2, 2]


def test_text_that_the_tokenizer_does_not_know_warns():
    with pytest.warns(ldata.DataWarning, match="unknown to the tokenizer"):
        instruct_module([{"prompt": "今天", "completion": "下雨"}], SENTENCEPIECE).setup()


def test_an_encoder_decoders_input_keeps_its_ending():
    row = {"instruction": "Sum up.", "input": words("given", 99), "output": words("say", 99)}
    batch = instruct_module([row], SENTENCEPIECE, max_length=64).batch_at(0)
    assert batch["input_ids"].shape == batch["labels"].shape == (1, 64)
    assert hf_tokenizer(SENTENCEPIECE).decode(batch["input_ids"][0]).endswith("given ### Response:</s>")


def test_rows_without_a_label_or_marked_false_are_dropped_and_counted():
    rows = [
        chat_row("a", "b", label=True),
        chat_row("c", "d", label=False),
        chat_row("c", "d", label=0),
        chat_row("e", "f", system=words("long", 99)),
    ]
    with pytest.warns(ldata.DataWarning, match=r"1 for no_label \(first: the given rows, row 4\)"):
        report = instruct_module(rows, max_length=64).report()
    assert (report["rows"]["train"], report["rows_dropped"]) == (1, {"label_false": 2, "no_label": 1})
    with pytest.raises(ldata.UserError, match=r"no_label. Raise data.max_length"):
        instruct_module(rows[3:], max_length=64).setup()


def test_a_document_is_divided_alone_and_keeps_its_remainder():
    rows = [{"text": words("red", size)} for size in (20, 3, 99)] + [{"text": " "}]
    module = instruct_module(rows, GPT2, max_length=8, min_document_length=4, max_document_length=24)
    batch, report = module.batch_at(0), module.report()
    assert batch["attention_mask"].sum(dim=1).tolist() == [8, 8, 5, 8, 8, 8]
    assert (batch["labels"] >= 0).sum(dim=1).tolist() == [7, 7, 4, 7, 7, 7]
    assert (batch["labels"] == hf_tokenizer(GPT2).eos_token_id).nonzero().tolist() == [[2, 4]]
    assert (report["rows_dropped"], report["tokens_lost"]) == ({"short_document": 1, "blank": 1}, 76)


@pytest.mark.parametrize(
    ("row", "tokenizer", "options", "message"),
    [
        (
            {"messages": [{"role": "robot", "content": "a"}]},
            CHAT,
            {},
            "line 1: turn 1 of field 'messages' has the role 'robot'. Change it to one of: system",
        ),
        (chat_row("a"), CHAT, {}, "line 1: field 'messages' has no assistant turn.*Add one"),
        (chat_row("a", "b"), GPT2, {}, "distilgpt2 has no chat template.*data.chat_template.*data.template=alpaca"),
        (chat_row("a", " "), CHAT, {}, "turn 2 of field 'messages' is blank"),
        (chat_row("a", [{"type": "image"}]), CHAT, {}, "Make its content a string"),
        (chat_row("a", "b", tools="[oops"), CHAT, {}, "field 'tools' holds"),
        (
            {"messages": chat_row("a", "b", "c", "d")["messages"][1:]},
            CHAT,
            {"chat_template": KNOWS_TWO_ROLES},
            "roles must alternate",
        ),
        (chat_row("a", "b"), CHAT, {"chat_template": "{% oops %}"}, "data.chat_template"),
        (
            {"q": "Who was it?", "a": "The gardener."},
            CHAT,
            {},
            "no known shape.*data.source.columns.instruction=q data.source.columns.output=a",
        ),
        ({"instruction": "a", "output": "b", "history": ["c"]}, CHAT, {}, "pairs of strings"),
        ({"instruction": "a", "output": "b"}, CHAT, {"template": "{title}"}, "field 'title' is missing"),
        ({"instruction": "a", "output": "b"}, CHAT, {"template": "alpacca"}, "Set it to auto, alpaca, chat"),
        ({"text": "a", "summary": "b"}, CHAT, {}, "no known shape"),
        (
            {"question": "a", "context": "b", "answer": "c"},
            CHAT,
            {"template": "{question}"},
            "no place for the field 'context'",
        ),
        (chat_row("a", "b"), GPT2, {"chat_template": TEMPLATES["has generation tags"]}, "no special token.*eos_token"),
        (chat_row("a", "b"), CHAT, {"chat_template": "my.jinja"}, "my.jinja .there is no such file"),
        ({"text": "a"}, SENTENCEPIECE, {}, "Use a causal model"),
        (
            {"instruction": "a", "output": "b"},
            SENTENCEPIECE,
            {"collator": ldata.PackedCollator()},
            "data/collator=padded",
        ),
        ({"instruction": "a", "output": "b"}, CHAT, {"collator": ldata.PackedCollator(512)}, "cannot hold a row"),
    ],
)
def test_mistakes_are_named_with_their_fix(tmp_path, row, tokenizer, options, message):
    with pytest.raises(ldata.UserError, match=message):
        instruct_module(write_rows(tmp_path / "a.jsonl", [row]), tokenizer, **options).setup()


def test_a_source_can_be_any_iterable(tmp_path):
    rows = instruct_rows(5)
    expected = ids_of(write_rows(tmp_path / "a.jsonl", rows))
    once = ldata.Source(row for row in rows)
    for source in (
        rows,
        tuple(rows),
        once,
        once,
        datasets.Dataset.from_list(rows),
        datasets.Dataset.from_list(rows).to_iterable_dataset(),
    ):
        assert ids_of(source) == expected
    stated = ldata.Source({"train": iter(rows[:3]), "test": datasets.Dataset.from_list(rows[3:])})
    assert instruct_module(stated, split=ldata.GivenSplit()).report()["rows"] == {
        "train": 3,
        "validation": 0,
        "test": 2,
    }


def test_conversations_with_the_same_first_user_turn_land_on_one_side():
    rows = [
        chat_row(f"Ask  {index // 2}" if index % 2 else f"ask {index // 2}", f"answer {index}") for index in range(40)
    ]
    held_out = instruct_module(rows, split=ldata.HashSplit(0.5)).batch_at(0, split="validation")["row_ids"].tolist()
    assert held_out[1::2] == [row + 1 for row in held_out[::2]]


@pytest.mark.parametrize(("tokenizer", "side"), [(CHAT, "left"), (SENTENCEPIECE, "right")])
def test_a_test_batch_holds_prompts_and_each_example_once(tokenizer, side):
    rows = [
        {"id": "q1", "input": "Who left?", "output": "Ann"},
        {"id": "q2", "input": "Who stayed behind, and why?", "output": ["Bo", "naïve  Bo"]},
        {"id": "q1", "input": "Who left?", "output": "She did"},
    ]
    module = instruct_module(
        ldata.Source({"train": instruct_rows(1), "test": rows}), tokenizer, split=ldata.GivenSplit()
    )
    loaded, batch = hf_tokenizer(tokenizer), module.batch_at(0, split="test")
    assert batch["references"] == [["Ann", "She did"], ["Bo", "naïve  Bo"]]
    assert [loaded.decode(labels[labels >= 0]) for labels in batch["labels"]] == ["Ann", "Bo"]
    assert batch["attention_mask"][0, [0, -1]].tolist() == ([0, 1] if side == "left" else [1, 0])
    assert module.tokenizer.pretrained.padding_side == loaded.padding_side
    for ids, row in zip(unpadded(batch), rows, strict=False):
        if tokenizer == CHAT:
            assert (
                ids
                == loaded.apply_chat_template(chat_row(row["input"])["messages"], add_generation_prompt=True)[
                    "input_ids"
                ]
            )
        else:
            assert ids == loaded(BARE.format(row["input"]))["input_ids"]


def test_a_prompt_is_cut_to_leave_room_whatever_its_answer():
    rows = [{"instruction": "Sum up.", "input": words("given", 300), "output": words("say", size)} for size in (1, 90)]
    rows.append(chat_row("a", "b", words("more", 300), "c"))
    source = ldata.Source({"train": instruct_rows(1), "test": rows})
    module = instruct_module(source, split=ldata.GivenSplit(), max_length=128, max_new_tokens=28)
    prompts = unpadded(module.batch_at(0, split="test"))
    assert prompts[0] == prompts[1]
    for ids in prompts:
        text = hf_tokenizer(CHAT).decode(ids)
        assert len(ids) == 100
        assert text.startswith("<|im_start|>system")
        assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")


def test_special_tokens_are_looked_up_by_name_and_a_cache_folder_is_used(tmp_path):
    tokenizer = ldata.Tokenizer(GPT2, cache_dir=tmp_path)
    names = ("bos_token", "eos_token", "unk_token", "pad_token")
    assert tokenizer.special_tokens == dict.fromkeys(names, "<|endoftext|>") | {f"{name}_id": 50256 for name in names}
    assert list(tmp_path.glob("models--*/snapshots/*/tokenizer.json"))
