"""Files that could be read wrongly without a word, and the advice that refusals give."""

import json
import re
import shlex
import warnings

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import ldata
from tests.recipes.embed_same_task.test_shapes import records, triples
from tests.sources.test_containers import read, write
from tests.support import (
    corpus_module,
    embed_module,
    instruct_module,
    summarize_module,
    toy_module,
    write_rows,
)


def table(tmp_path, header, line, name="a.csv"):
    return write(tmp_path, name, "\n".join([header, *(line.format(n, n % 2) for n in range(40))]))


def refusal(module):
    with pytest.raises(ldata.UserError) as error:
        module.report()
    return str(error.value)


def warnings_of(module):
    with warnings.catch_warnings(record=True, action="always") as caught:
        module.report()
    return [str(item.message) for item in caught if item.category is ldata.DataWarning]


def digest(path, **options):
    return ldata.pipeline_of(embed_module(ldata.Source(path, **options))).scan().inputs[0].digest(path.parent / "memo")


@pytest.mark.parametrize(
    ("make", "header", "line", "offered"),
    [
        (corpus_module, "label,review", "{1},The room on floor {0} was cold.", "text=review"),
        (corpus_module, "mood,review", "very good,The room on floor {0} was cold.", "text=review"),
        (corpus_module, "doc_id,评论", "d{0},房间很冷", 'text="评论"'),
        (corpus_module, "label,code", "{1},ab{0}", None),
        (embed_module, "label,review", "{1},The room on floor {0} was cold.", "text=review"),
        (embed_module, "ref_id,query,gold", "{0}_law,Who signed {0}?,The tenant of flat {0}.", "pos=gold"),
        (embed_module, "query,answer_url", "Who signed {0}?,https://example.org/{0}", None),
        (embed_module, "question,article,candidates", "Who won {0}?,Israel,['He won it.' 'It rained.']", None),
        (instruct_module, "document,questions_id", "Once upon a time there was a ship.,{0}", None),
        (
            embed_module,
            "title_text,question_text,passage",
            "Ice,why is ice {0},Water covers it.",
            "query=question_text",
        ),
        (instruct_module, "prompt,entry,code", "Write {0}.,f{0},def f{0}(): return 1", "output=code"),
        (instruct_module, "prompt,rejected,chosen", "Say {0}.,No I will not say that.,Yes", "output=chosen"),
        (summarize_module, "dialogue,section,note", "Any pain? For {0} days.,HISTORY,Pain {0}.", "reference=note"),
        (summarize_module, "text,summary1,summary2", "Day {0}.,A day.,One day.", "reference=[summary1,summary2]"),
    ],
)
def test_an_offer_goes_by_what_the_columns_hold(tmp_path, make, header, line, offered):
    first, *others = refusal(make(table(tmp_path, header, line))).splitlines()
    offers = re.findall(r"data\.source\.columns\.(\w+=(?!COLUMN)[^\s'.]+)", first)
    assert offers == ([offered] if offered else [])
    assert ("In this row, " in first) == bool(offered) != ("No column looks like" in first)
    assert all(other.endswith("the same.") for other in others[:-1])


def test_several_columns_make_one_list(tmp_path):
    row = {"text": "A day.", "summary1": "One.", "summary2": None, "summary3": ["Two.", "Three."], "id": 4}
    source = ldata.Source([row], columns={"reference": ["summary1", "summary2", "summary3"]})
    module = summarize_module(source)
    [item] = ldata.pipeline_of(module).scan().inputs
    record = module.parse(item.first_row(ldata.store.column_map_of(module)))
    assert (record.references, record.extra_fields) == (["One.", "Two.", "Three."], {"text": "A day.", "id": 4})
    mistyped = ldata.Source([row], columns={"reference": ["summary1", "sumary2"]})
    assert "no row has a column 'sumary2'" in refusal(summarize_module(mistyped))


@pytest.mark.parametrize(
    ("column", "holding"), [("label", "a few labels"), ("ref", "ids or numbers"), ("review", None)]
)
def test_a_text_that_is_mapped_to_ids_or_labels_warns_at_every_start(tmp_path, column, holding):
    path = table(tmp_path, "label,ref,review", "class {1},r{0},The room on floor {0} was cold.")
    for _ in range(2):
        said = " ".join(warnings_of(corpus_module(ldata.Source(path, columns={"text": column}))))
        assert (f"columns.text={column} names a column of {holding}" in said) if holding else not said


@pytest.mark.parametrize("make", [embed_module, instruct_module, summarize_module, corpus_module])
def test_a_file_whose_text_goes_mostly_unread_warns_until_that_is_confirmed(make):
    short = {"question": "Who is {}?", "answer": "Ann {}", "summary": "Ann {}", "text": "It is Ann {}."}
    rows = [{key: text.format(n) for key, text in short.items()} for n in range(9)]
    rows = [row | {"story": [{"part": f"Once upon time {n} there was a house. " * 9}]} for n, row in enumerate(rows)]
    assert any("above all that in the column 'story'" in said for said in warnings_of(make(rows)))
    hidden = ldata.Source(rows, columns=dict.fromkeys(["story"] + ["question"] * (make is corpus_module)))
    assert not any("story" in said for said in warnings_of(make(hidden)))


@pytest.mark.parametrize("name", ["eval", "X-TestSet-1", "testing", "devset", "valData", "held_out", "dev1", "contest"])
def test_a_name_that_sounds_held_out_warns(tmp_path, name):
    for each in ("training", name):
        write_rows(tmp_path / f"{each}.jsonl", [{"text": each}])
    assert any(f"{name}.jsonl" in said for said in warnings_of(toy_module(tmp_path))) == (name != "contest")
    assert not warnings_of(toy_module(ldata.Source(tmp_path, splits_from_names=False)))


@pytest.mark.parametrize(
    ("labels", "classes", "task"),
    [
        (["1234567890123456781", "1234567890123456782"], None, "symmetric_clustering"),
        ([1234567890123456781, 1234567890123456782], None, "symmetric_clustering"),
        (["007", "7"], None, "symmetric_clustering"),
        (["404", "lost card", "fees"], None, "symmetric_class"),
        (["007", "7", "7.0", "cards", "fees", "loans"], ["007", "7", "7", "cards", "fees", "loans"], "symmetric_class"),
    ],
)
def test_labels_stay_as_they_are_written(tmp_path, labels, classes, task):
    rows = [{"text": f"text {n} of {index}", "label": label} for index, label in enumerate(labels) for n in range(2)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    found = records(path)
    assert {record.type.name for record in found} == {task}
    if task == "symmetric_class":
        assert [record.pos for record in found[::2]] == [[name] for name in classes or labels]
    else:
        assert [record.pos for record in found[::2]] == [["text 1 of 0"], ["text 1 of 1"]]
    assert digest(path) != digest(path, reading_version=1)


CORRECTED = {
    "spaced.csv": ('query, answer\nwho, he\nwhat, " that,\nand this"\n', ["he", " that,\nand this"]),
    "a.csv": ('query,answer\nwho, "Shakespeare, W."\nwhat, so "they" say\n', ["Shakespeare, W.", ' so "they" say']),
    "a.json": ('{"query": {"0": "who", "1": "what"}, "answer": {"1": "that", "0": "he"}}', ["he", "that"]),
}


@pytest.mark.parametrize("name", CORRECTED)
def test_a_file_that_the_first_release_misread_is_prepared_anew(tmp_path, name):
    content, answers = CORRECTED[name]
    path = write(tmp_path, name, content)
    assert triples(path) == [("who", [answers[0]], []), ("what", [answers[1]], [])]
    assert digest(path) != digest(path, reading_version=1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'query,answer\nwho,"he said, ""no"""\n'),
        ("a.json", '{"query": {"0": "who", "1": "what"}, "answer": {"0": "he", "1": "that"}}'),
        ("a.csv", "text,label\na,1\nb,2.0\n"),
    ],
)
def test_any_other_file_keeps_its_digest(tmp_path, name, content):
    path = write(tmp_path, name, content)
    assert digest(path) == digest(path, reading_version=1)


def test_a_checkpoint_of_the_first_reading_names_the_option_under_which_it_resumes(tmp_path):
    path = write(tmp_path, "a.json", CORRECTED["a.json"][0])
    first = ldata.Source(path, reading_version=1)
    assert triples(first) == [("who", ["that"], []), ("what", ["he"], [])]
    state = embed_module(first).state_dict()
    with pytest.raises(ldata.UserError, match=r"set data.source.reading_version=1"):
        embed_module(path).load_state_dict(state)
    embed_module(first).load_state_dict(state)


@pytest.mark.parametrize("second", ["answer,query", "Answer,Query", "query,negative"])
def test_a_header_that_comes_again_with_other_columns_is_refused(tmp_path, second):
    path = write(tmp_path, "a.csv", f"query,answer\nwho,he\n{second}\nthat,what\n")
    assert "line 3: a second header" in refusal(embed_module(ldata.Source(path, on_bad_row="skip")))


@pytest.mark.parametrize("cell", ['["b", "c", "d', "['b', 'c',", '["b", "c"', '[{"text": "b"}, {"te', "['b' 'c' ..."])
def test_a_list_that_is_cut_short_is_a_bad_row(tmp_path, cell):
    path = write(tmp_path, "a.csv", 'query,pos,neg\nq,p,"{}"\n'.format(cell.replace('"', '""')))
    assert re.search(r"line 2: field 'neg' .* cut short", refusal(embed_module(path)))
    assert triples(ldata.Source(path, reading_version=1)) == [("q", ["p"], [cell])]


@pytest.mark.parametrize(
    "text",
    [
        "[1] See above",
        '["Hello"] she said',
        "[citation needed",
        "['Tis the season] sang the choir",
        "['Tis true] he said. It's",
    ],
)
def test_a_text_that_only_opens_like_a_list_stays_one(tmp_path, text):
    path = write(tmp_path, "a.csv", 'query,pos\nq,"{}"\n'.format(text.replace('"', '""')))
    assert triples(path) == [("q", [text], [])]


MS_MARCO = {
    "collection.tsv": "0\tWater covers the ice here.\n1\tAir scatters blue light.\n2\tIce cream is a dessert.\n",
    "queries.train.tsv": "11\twhy is ice slippery\n12\twhy is the sky blue\n",
    "qrels.train.tsv": "11\t0\t0\t1\n12\t0\t1\t1\n",
}
BEIR = {
    "corpus.jsonl": '{"_id": "0", "text": "Water covers the ice here."}\n'
    '{"_id": "1", "text": "Air scatters blue light."}',
    "queries.jsonl": '{"_id": "11", "text": "why is ice slippery"}\n{"_id": "12", "text": "why is the sky blue"}',
}
JOINED = [
    ("why is ice slippery", ["Water covers the ice here."], []),
    ("why is the sky blue", ["Air scatters blue light."], []),
]


@pytest.mark.parametrize("files", [MS_MARCO, BEIR | {"qrels/train.tsv": "11\t0\t1\n12\t1\t1\n"}])
def test_files_without_headers_load_with_the_overrides_that_are_offered(tmp_path, files):
    for name, content in files.items():
        write(tmp_path / "set", name, content)
    message = refusal(embed_module(tmp_path / "set"))
    assert "corpus.jsonl" not in message
    overrides = shlex.split(message.partition(" as in ")[2].removesuffix("."))
    module = ldata.from_config("embed_same_task", [f"data.source.path={tmp_path}/set", *overrides])
    assert triples(module.source) == JOINED


def test_trecs_judgements_load_beside_json(tmp_path):
    for name, content in (BEIR | {"2019qrels-pass.txt": "11 Q0  0 2\n12 Q0 1  1\n"}).items():
        write(tmp_path, name, content)
    override = re.search("'(data.source.files.*?)'", refusal(embed_module(tmp_path)))[1]
    assert triples(ldata.from_config("embed_same_task", [f"data.source.path={tmp_path}", override]).source) == JOINED


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"other": {"delimiter": ";"}}, "files.other matches no file"),
        ({"a": {"delimter": ";"}}, "Give it any of format"),
        ({"a": {"delimiter": ";;"}}, "data.source.files.a.delimiter is"),
    ],
)
def test_an_entry_for_files_that_cannot_act_is_refused(tmp_path, files, message):
    with pytest.raises(ldata.UserError, match=message):
        read(write(tmp_path, "a.csv", "text\na\n"), files=files)


def test_an_entry_for_one_file_does_not_change_which_others_are_data(tmp_path):
    for name, content in {"a.jsonl": '{"text": "a b"}', "b.csv": "text\nc d", "notes.txt": "Read me"}.items():
        write(tmp_path, name, content)
    report = instruct_module(ldata.Source(tmp_path, files={"csv": {"delimiter": ","}})).report()
    assert report["files_skipped"] == [str(tmp_path / "notes.txt")]


def test_a_quote_after_a_space_that_stays_open_is_a_bad_row(tmp_path):
    path = write(tmp_path, "a.csv", 'query,answer\nq, "line one\nline two, more"\n')
    assert "line 2: its quotes do not pair up" in refusal(embed_module(path))


def test_near_misses_are_named_with_their_option():
    row = {"query": "q", "pos": ["a"], "neg": ["b"]}
    half = refusal(embed_module([row | {"pos_scores": [1], "neg_score": [0]}]))
    assert "set data.source.columns.neg_scores=neg_score" in half
    [both] = warnings_of(embed_module([row | {"pos_score": [1], "neg_score": [0]}]))
    assert "data.source.columns.neg_scores=neg_score data.source.columns.pos_scores=pos_score" in both
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    pairs = [{"prompt": "Hi", "chosen": turns, "rejected": turns}]
    assert "data.source.columns.messages=chosen" in refusal(instruct_module(pairs))
    assert instruct_module(ldata.Source(pairs, columns={"messages": "chosen"})).report()["rows"]["train"] == 1


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        ("the otters hold hands while they sleep, so that none of them drifts\n" * 20, "wrapped"),
        ("# Otters\n\nThey sleep.\n\n## Food\n\nThey eat.\n\n```\ncode\n```\n", "Markdown"),
        ("The otters hold hands while they sleep, so that none of them drifts.\n" * 20, None),
    ],
)
def test_documents_of_several_lines_warn_when_they_are_read_by_line(tmp_path, content, layout):
    path = write(tmp_path, "a.txt", content)
    said = " ".join(warnings_of(corpus_module(path)))
    assert (layout in said and "text_rows=paragraph" in said) if layout else not said
    assert not warnings_of(corpus_module(ldata.Source(path, text_rows="paragraph")))


@pytest.mark.parametrize("make", [embed_module, instruct_module, summarize_module, corpus_module])
def test_unknown_tokens_warn_in_every_recipe(make):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "<mask>": 2, "a": 3}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    loaded = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", mask_token="<mask>")
    row = {"question": "箱 在 哪 a", "answer": "在 架 上 a", "summary": "架 上", "text": "箱 在 架 上"}
    module = type(make([row]))([row] * 4, loaded, split=ldata.NoSplit())
    assert any("unknown to the tokenizer" in said for said in warnings_of(module))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", None])
def test_half_an_emoji_is_named_as_that(tmp_path, name):
    rows = [{"text": "whole \U0001f642"}, {"text": "half \ud83d"}]
    content = json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows))
    message = refusal(toy_module(write(tmp_path, name, content) if name else rows))
    assert re.search(r" 2: a text in it has half of a character", message)


def test_many_tasks_with_one_fault_give_few_warnings(tmp_path):
    for task in range(30):
        write_rows(
            tmp_path / f"{task}.jsonl", [{"query": f"q {n}", "pos": f"p {n}", "batch_size": 2} for n in range(2)]
        )
    said = warnings_of(embed_module(tmp_path))
    assert len(said) == 4
    assert said[-1].endswith("The like holds in 26 more cases.")
