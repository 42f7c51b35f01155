"""The options and the keys of rows that users bring from other tools."""

import json

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import ldata
from ldata.modeling import Sampling
from tests import chat_templates as census
from tests.chat_templates import assistant, calling, user
from tests.support import (
    CHAT,
    GPT2,
    SENTENCEPIECE,
    hf_tokenizer,
    instruct_module,
    loss_and_gradients,
    own_terms,
    quiet_trainer,
    summarize_module,
    unpadded,
    write_rows,
)

PLAIN = (
    "{% for m in messages %}<|turn|>{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.mood }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{% endif %}"
)
FOUR = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]


def shown(messages, template=PLAIN, **options):
    return census.shown(census.module_for([{"messages": messages}], census.byte_tokenizer(template), **options))


def weights_of(messages, template=PLAIN, row=None, **options):
    """Returns the text of each weight that any label has."""
    module = census.module_for([{"messages": messages} | (row or {})], census.byte_tokenizer(template), **options)
    batch = module.batch_at(0)
    ids, weights = batch["input_ids"], batch["label_weights"]
    assert torch.equal(weights > 0, batch["labels"] >= 0)
    return {
        weight: module.tokenizer.decode(ids[weights == weight].tolist()) for weight in weights.unique().tolist()[1:]
    }


# Turns


@pytest.mark.parametrize(
    "keys",
    [
        *[{"weight": 0}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"weight": "0"}],
        *[{"train": False}, {"training": False}, {"loss": False}, {"masked": True}, {"train": "false"}],
    ],
)
def test_an_answer_is_left_untrained_by_the_key_of_any_tool(keys):
    assert shown([FOUR[0], FOUR[1] | keys, *FOUR[2:]]) == [
        "<|turn|>Q1<|end|><|turn|>A1<|end|><|turn|>Q2<|end|><|turn|>⟦A2<|end|>⟧"
    ]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("A", thinking="R"),
        assistant("A", reasoning="R"),
        assistant("A", reasoning_content="R", train=True, masked=False),
        assistant([{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]),
        assistant([{"type": "thinking", "thinking": "R"}, {"type": "output_text", "text": "A"}]),
        {"from": "gpt", "value": "A", "reasoning_content": "R"},
    ],
)
def test_reasoning_reaches_the_template_however_it_is_spelled(answer):
    assert shown([user([{"type": "text", "value": "Q"}]), answer]) == ["<|turn|>Q<|end|><|turn|>⟦(R)A<|end|>⟧"]


def test_reasoning_before_a_call_is_read_as_llama_factory_and_cohere_write_it():
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    for turn in ({"from": "function_call", "value": f"<think>\nR\n</think>\n\n{call}"}, calling("Oslo", tool_plan="R")):
        assert shown([user("Q"), turn])[0].endswith(f"⟦(R){call}<|end|>⟧")


def test_a_call_may_be_a_part_and_any_other_key_is_passed_on():
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    as_part = assistant([{"type": "tool_call", "value": json.dumps(call)}], mood="!")
    assert shown([user("Q"), as_part]) == shown([user("Q"), calling("Oslo", mood="!")])
    assert shown([user("Q"), as_part])[0].endswith(f"⟦!{json.dumps(call)}<|end|>⟧")


@pytest.mark.parametrize(
    "messages", [[user("Q") | {"train": True}, FOUR[1]], [FOUR[0], assistant("A", train_detail=[1])]]
)
def test_labels_that_a_turn_asks_for_in_vain_are_warned_of(messages):
    with pytest.warns(ldata.DataWarning, match="asks to be trained.*data.prompt_weight"):
        shown(messages)


def test_alpacas_form_says_that_it_has_no_place_for_reasoning():
    module = instruct_module([{"messages": [user("Q"), assistant("A", reasoning="Why")]}], template="alpaca")
    with pytest.warns(ldata.DataWarning, match="leaves out an answer's reasoning"):
        assert module.report()["characters_removed"] == 3


# Weights


def test_only_the_last_answer_is_trained_if_asked():
    assert shown(FOUR, train_on="last_answer") == shown([FOUR[0], FOUR[1] | {"weight": 0}, *FOUR[2:]])


def test_the_weights_of_prompt_turn_and_row_multiply_and_an_excluded_answer_gets_none():
    messages = [*FOUR[:3], assistant("A2", weight=0), user("Q3"), assistant("A3", weight=3)]
    assert weights_of(messages, row={"loss_weight": 2}, prompt_weight=0.25) == {
        0.5: "Q1<|end|><|turn|><|turn|>Q2<|end|><|turn|><|turn|>Q3<|end|><|turn|>",
        2: "A1<|end|>",
        6: "A3<|end|>",
    }
    assert weights_of(FOUR, train_on="last_answer", prompt_weight=0.5) == {
        0.5: "Q1<|end|><|turn|>A1<|end|><|turn|>Q2<|end|><|turn|>",
        1: "A2<|end|>",
    }


@pytest.mark.parametrize("template", [PLAIN, census.trl_template("qwen3")])
@pytest.mark.parametrize("prompt_weight", [0, 0.1])
def test_room_is_made_for_the_answer_that_is_trained_and_a_row_of_only_prompt_is_dropped(template, prompt_weight):
    rows = [[*FOUR[:2], user("word " * 99), assistant("FINAL")], [user("word " * 99), *FOUR[1:]]]
    options = {"max_length": 200, "train_on": "last_answer", "prompt_weight": prompt_weight}
    module = census.module_for([{"messages": chat} for chat in rows], census.byte_tokenizer(template), **options)
    assert "FINAL<|" in census.answers_in(census.shown(module))[-1][1]
    assert module.report()["rows_dropped"] == {"no_label": 1}


def test_a_prompt_is_trained_once_though_the_chat_takes_several_sequences():
    first, second = shown(FOUR, census.trl_template("qwen3"), prompt_weight=1)
    assert first.startswith("<|im_start|>⟦user\nQ1")
    assert "A1<|im_end|>\n<|im_start|>user\n⟦Q2<|im_end|>" in second


def test_batches_have_weights_only_if_the_data_has_and_rows_without_any_are_counted():
    rows = [{"messages": FOUR}, {"messages": FOUR, "loss_weight": 0}, {"messages": [FOUR[0], FOUR[1] | {"weight": 0}]}]
    module = instruct_module(rows, prompt_weight=0)
    assert "label_weights" not in module.batch_at(0)
    assert module.report()["rows_dropped"] == {"zero_weight": 2}


WEIGHTED = [
    {"instruction": f"Say {'a long ' * n}word.", "output": f"It is {'so ' * n}long.", "loss_weight": weight}
    for n, weight in enumerate([0.01, None, 2.5, 0.02])
]


@pytest.mark.parametrize(
    ("architecture", "collator"),
    [
        ("chat", None),
        ("gemma2", None),
        ("t5", None),
        ("chat", ldata.PackedCollator()),
        ("chat", ldata.StreamCollator()),
    ],
)
def test_the_loss_is_the_weighted_mean(tiny_model, architecture, collator):
    name = tiny_model(architecture, head=True)
    options = {"split": ldata.NoSplit(), "sampler": ldata.SequentialSampler(), "max_length": 128}
    options["prompt_weight"] = 0 if architecture == "t5" else 0.1
    module = ldata.InstructDataModule(WEIGHTED, name, collator=collator, **options)
    objective = ldata.InstructObjective(name, module, dropout=0, micro_batch_tokens=130)
    batch = module.batch_at(0)
    plain = batch
    if isinstance(collator, ldata.PackedCollator):
        plain = ldata.InstructDataModule(WEIGHTED, name, **options).batch_at(0)
    logits = objective.model(**{key: plain[key] for key in ("input_ids", "attention_mask", "labels")}).logits
    labels, weights = plain["labels"], plain["label_weights"]
    if architecture != "t5":
        logits, labels, weights = logits[:, :-1], labels[:, 1:], weights[:, 1:]
    expected = (cross_entropy(logits.transpose(1, 2), labels, reduction="none") * weights).sum() / weights.sum()
    assert len(weights.unique()) >= 5
    total, count = objective.evaluate(batch)["loss"]
    assert (total / count).item() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(
        loss_and_gradients(objective, own_terms(objective, batch)),
        loss_and_gradients(objective, [expected]),
        rtol=1e-4,
        atol=2e-5,
    )


def test_a_step_whose_weights_add_up_to_less_than_one_is_still_a_mean(tiny_model):
    name = tiny_model("chat", head=True)

    def loss(row):
        module = ldata.InstructDataModule([row], name, split=ldata.NoSplit(), max_length=128)
        objective = ldata.InstructObjective(name, module, dropout=0)
        return sum(own_terms(objective, module.batch_at(0))).item()

    assert loss(WEIGHTED[0]) == pytest.approx(loss(WEIGHTED[0] | {"loss_weight": None}), rel=1e-5)


# Templates and tokens


@pytest.mark.parametrize("file", ["chat.jinja", "windows.jinja", "tokenizer_config.json"])
def test_a_template_comes_from_a_file(tmp_path, file):
    template = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}\nassistant:"
    content = {
        "chat.jinja": template.encode(),
        "windows.jinja": template.replace("\n", "\r\n").encode("utf-8-sig"),
        "tokenizer_config.json": json.dumps({"chat_template": [{"name": "default", "template": template}]}).encode(),
    }
    (tmp_path / file).write_bytes(content[file])
    ids = unpadded(instruct_module([{"messages": FOUR}], chat_template=tmp_path / file).batch_at(0))
    assert ids == [hf_tokenizer(CHAT).apply_chat_template(FOUR, chat_template=template)["input_ids"]]


def test_a_base_model_takes_another_models_template_with_its_tokens_and_exports_both(tiny_model, tmp_path):
    name = tiny_model("distilgpt2", head=True)
    options = {"chat_template": CHAT, "added_tokens": ["<step>"], "added_special_tokens": ["<|spare|>"]}
    messages = [user("Q"), assistant("<step> A")]
    module = ldata.InstructDataModule([{"messages": messages}], name, split=ldata.NoSplit(), max_length=128, **options)
    assert census.shown(module)[0].endswith("<|im_start|>assistant\n⟦<step> A<|im_end|>⟧\n")

    ldata.InstructObjective(name, module).export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [exported.apply_chat_template(messages)["input_ids"]] == unpadded(module.batch_at(0))
    added = exported.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "<step>", "<|spare|>"])
    assert sorted(added) == list(range(len(hf_tokenizer(GPT2)), len(exported)))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert added[1] in model.generation_config.eos_token_id
    assert model.get_output_embeddings().out_features == len(exported)


def test_the_templates_variables_hold_for_all_rows_and_become_the_exports_defaults(tiny_model, tmp_path):
    name, template = tiny_model("chat", head=True), census.trl_template("qwen3")
    rows = [{"messages": FOUR[:2]}, {"messages": FOUR[:2], "chat_template_kwargs": {"enable_thinking": True}}]
    options = {"chat_template": template, "chat_template_kwargs": {"enable_thinking": False}, "max_length": 128}
    module = ldata.InstructDataModule(rows, name, split=ldata.NoSplit(), sampler=ldata.SequentialSampler(), **options)
    answers = census.answers_in(census.shown(module))
    assert [labels for _, labels in answers] == ["A1<|im_end|>", "<think>\n\n</think>\n\nA1<|im_end|>"]

    ldata.InstructObjective(name, module).export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for (context, _), variables in zip(answers, [{}, {"enable_thinking": True}], strict=True):
        assert (
            exported.apply_chat_template(FOUR[:1], add_generation_prompt=True, tokenize=False, **variables) == context
        )


def test_the_templates_variables_are_set_on_the_command_line_without_a_plus():
    for override in (
        "data.chat_template_kwargs.enable_thinking=false",
        "data.chat_template_kwargs={enable_thinking:false}",
    ):
        labelling = ldata.from_config("instruct", [override]).instruct_format().renderer.labelling
        assert labelling.chat_template_kwargs == {"enable_thinking": False}


def test_a_rows_documents_reach_the_template():
    row = {"messages": FOUR[:2], "documents": [{"text": "Facts."}]}
    module = census.module_for([row], census.byte_tokenizer("{{ documents[0].text if documents }}" + PLAIN))
    assert census.shown(module)[0].startswith("Facts.<|turn|>Q1")


def test_end_tokens_by_hand_close_a_template_without_any_and_overrule_what_is_found():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert shown(FOUR, template, end_of_turn_tokens=["</s>"]) == [
        "user: Q1\nassistant:⟦ A1\n</s>⟧",
        "user: Q1\nassistant: A1\nuser: Q2\nassistant:⟦ A2\n</s>⟧",
    ]
    [text] = shown(FOUR[:2], census.trl_template("cohere2"), end_of_turn_tokens="<|END_RESPONSE|>")
    assert text.endswith("⟦A1<|END_RESPONSE|>⟧<|END_OF_TURN_TOKEN|>")


def test_rows_that_spell_a_special_token_are_warned_of_and_the_option_ends_them_once():
    rows = [{"messages": [user("Q"), assistant("A<|endoftext|>")]}, {"messages": [user("Q"), assistant("B<|im_end|>")]}]
    with pytest.warns(
        ldata.DataWarning, match=r"2 of 2 .* spell <\|endoftext\|>, <\|im_end\|>.*special_tokens_in_text"
    ):
        instruct_module(rows).setup()
    texts = census.shown(instruct_module(rows[1:], special_tokens_in_text=True))
    assert texts[0].endswith("⟦B<|im_end|>⟧\n")
    with pytest.warns(ldata.DataWarning, match=r"spell <\|endoftext\|>.*truncate_token"):
        summarize_module([{"prompt": "It fell.", "completion": " Fell.<|endoftext|>"}]).setup()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "has no variable 'enable_thinkng'"),
        ({"chat_template_kwargs": {"helpful": False}}, "has no variable 'helpful'"),  # though its text has the word
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"chat_template_kwargs": "enable_thinking"}, "keys one by one"),
        ({"chat_template_kwargs": {"a": 1}, "template": "alpaca"}, "none is in use"),
        ({"end_of_turn_tokens": ["<|eot_id|>"]}, "no special token.*added_special_tokens"),
        ({"added_tokens": [7]}, "Spell its tokens out"),
        ({"date": "tomorrow"}, "such as 2026-01-01"),
        ({"train_on": "last"}, "answers, last_answer"),
        ({"prompt_weight": -1}, "at least 0"),
        ({"prompt_weight": 1, "encoder_decoder": True}, "needs a causal model"),
        ({"prompt_weight": 1, "encoding_version": 1}, "does not have data.prompt_weight"),
        ({"chat_template": GPT2}, "has no chat template"),
        ({"chat_template": "{{ [1, 2] | random }}<|im_end|>"}, "draws at random"),
    ],
)
def test_an_option_that_cannot_act_is_refused(options, message):
    with pytest.raises(ldata.UserError, match=message):
        instruct_module([{"messages": FOUR}], **options).setup()


@pytest.mark.parametrize("row", [{"loss_weight": "heavy"}, {"messages": [FOUR[0], FOUR[1] | {"weight": -1}]}])
def test_a_weight_that_is_no_number_is_a_bad_row(row):
    with pytest.raises(ldata.UserError, match=r"row 1: .*weight'.*at least 0"):
        instruct_module([{"messages": FOUR} | row]).setup()


# Documents


def test_text_files_are_documents_unless_they_lie_beside_records(tmp_path):
    (tmp_path / "story.txt").write_text("Once upon a time.\nThe end.\n")
    as_rows = unpadded(instruct_module([{"text": "Once upon a time."}, {"text": "The end."}]).batch_at(0))
    for source in (tmp_path / "story.txt", tmp_path):
        assert unpadded(instruct_module(source).batch_at(0)) == as_rows

    write_rows(tmp_path / "chats.jsonl", [{"messages": FOUR}])
    with pytest.warns(ldata.DataWarning, match="Passed over.*story.txt"):
        assert instruct_module(tmp_path).report()["rows_read"] == 1
    misnamed = write_rows(tmp_path / "other" / "chats.txt", [{"messages": FOUR}])
    assert instruct_module(misnamed).report()["inputs"][0]["shapes"] == ["chats in messages"]


@pytest.mark.parametrize("collator", [ldata.PaddedCollator(), ldata.StreamCollator()])
def test_a_long_tokenised_document_is_divided_and_one_with_a_prompt_is_cut(collator):
    ids = list(range(100, 164))
    module = instruct_module([{"input_ids": ids}], max_length=16, collator=collator)
    assert (module.batch_at(0)["input_ids"].flatten().tolist(), module.report()["tokens_lost"]) == (ids, 0)
    with_prompt = instruct_module([{"input_ids": ids, "labels": [-100] * 4 + ids[4:]}], max_length=16)
    assert with_prompt.report()["tokens_lost"] == 48


# Encoder-decoders


@pytest.mark.parametrize("kind", ["MBart50Tokenizer", "MBartTokenizer"])
@pytest.mark.parametrize("max_length", [64, 8])
def test_a_target_is_framed_as_the_tokenizer_frames_it(kind, max_length):
    pieces = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz")]
    tokenizer = getattr(transformers, kind)(vocab=pieces, src_lang="en_XX", tgt_lang="de_DE")
    rows = [{"prompt": "cat", "completion": "die katze"}]
    batch = census.module_for(rows, tokenizer, encoder_decoder=True, max_length=max_length).batch_at(0)
    target = tokenizer(text_target="die katze")["input_ids"]
    # A target that is cut gets no end token, unless the language code comes after that.
    cut = [*target[:6], *target[-2:]] if kind == "MBartTokenizer" else target[:8]
    assert batch["labels"].tolist() == [target if max_length == 64 else cut]
    assert batch["input_ids"].tolist() == [tokenizer("cat")["input_ids"]]


def test_a_target_of_t5_is_its_tokenizers():
    batch = instruct_module([{"prompt": "a", "completion": "It rains."}], SENTENCEPIECE).batch_at(0)
    assert batch["labels"].tolist() == [hf_tokenizer(SENTENCEPIECE)(text_target="It rains.")["input_ids"]]


# Sampling


@pytest.mark.parametrize("options", [{"top_k": 5}, {"min_p": 0.2}, {"temperature": 0.7, "top_p": 0.8, "top_k": 9}])
def test_sampling_draws_from_the_distribution_of_transformers(options):
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    warped = logits
    for name, warper in warpers.items():
        if name in options:
            warped = warper(options[name])(None, warped)
    draws = (torch.arange(4000) + 0.5) / 4000
    chosen = Sampling(**options).choose(logits.log_softmax(dim=1).expand(4000, -1), draws)
    torch.testing.assert_close(chosen.bincount(minlength=40) / 4000, warped.softmax(dim=1)[0], rtol=0, atol=5e-4)


def test_a_sampled_answer_depends_on_the_seed_and_not_on_its_batch(tiny_model):
    name = tiny_model("chat", head=True)

    def predictions(batch_size, seed=0, **options):
        source = ldata.Source({"train": WEIGHTED[:1], "test": WEIGHTED})
        settings = {"split": ldata.GivenSplit(), "sampler": ldata.SequentialSampler(batch_size), "seed": seed}
        module = ldata.InstructDataModule(source, name, max_length=128, max_new_tokens=3, **settings)
        objective = ldata.InstructObjective(name, module, **options)
        quiet_trainer().test(objective, module, verbose=False)
        return [record["prediction"] for record in objective.predictions]

    sampled = predictions(4, temperature=0.9, top_k=20)
    assert sampled == predictions(1, temperature=0.9, top_k=20)
    assert sampled != predictions(4, seed=1, temperature=0.9, top_k=20)
    assert predictions(4, top_k=1) == predictions(4) != sampled


def test_a_repetition_penalty_gives_the_text_of_transformers_for_each_row_alone(tiny_model):
    name = tiny_model("gemma2", head=True)
    source = ldata.Source({"train": WEIGHTED[:1], "test": WEIGHTED})
    module = ldata.InstructDataModule(source, name, split=ldata.GivenSplit(), max_length=128, max_new_tokens=4)
    objective = ldata.InstructObjective(name, module, repetition_penalty=3.0)
    batch = module.batch_at(0, split="test")

    def alone(ids, **options):
        output = objective.model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False, **options)
        return module.tokenizer.decode(output[0, len(ids) :].tolist(), skip_special_tokens=True).strip()

    objective.eval()
    predictions = [record["prediction"] for [record] in objective.predict_rows(batch, list(range(len(WEIGHTED))))]
    assert predictions == [alone(ids, repetition_penalty=3.0) for ids in unpadded(batch)]
    assert predictions != [alone(ids) for ids in unpadded(batch)]
