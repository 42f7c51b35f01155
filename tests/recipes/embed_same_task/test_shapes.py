"""Each shape of embedder data against the query/pos/neg rows that it stands for."""

import json

import datasets
import pytest

import ldata
from ldata import prepare
from ldata.sources.columns import ColumnMap
from tests.support import contents, embed_module, epoch_of, write_rows


def records(source, **options):
    """What `parse` makes of each row that is kept."""
    module = embed_module(source, **options)
    module.prepare_data()
    rows = (
        row
        for item in ldata.pipeline_of(module).scan().inputs
        for _, row in item.all_rows(ColumnMap(module.source.columns, module.input_format().known_columns))
    )
    return [module.parse(row) for row in rows if isinstance(row, dict)]


def triples(source, **options):
    return [(record.query, record.pos, record.neg) for record in records(source, **options)]


def passage(text):
    return {"docid": "7", "title": text[0], "text": text[2:]}


@pytest.mark.parametrize(
    ("row", "negatives"),
    [
        ({"anchor": "q", "positive": "a p", "negative": "a n"}, ["a n"]),
        ({"anchor": "q", "negative_10": "z", "positive": "a p", "negative_2": "y", "negative_3": None}, ["y", "z"]),
        ({"Question": "q", " Answer ": "a p", "id": 3}, []),
        ({"query": "q", "response": "a p"}, []),
        ({"title": "q", "body": "a p"}, []),
        ({"sentence1": "q", "sentence2": "a p"}, []),
        ({"sent0": "q", "sent1": "a p", "hard_neg": "a n"}, ["a n"]),
        ({"hypothesis": "q", "entailment": "a p", "contradiction": "a n"}, ["a n"]),
        ({"query": "q", "document": "a p", "negatives": ["a n"]}, ["a n"]),
        (
            {"query_id": 1, "query": "q", "positive_passages": [passage("a p")], "negative_passages": [passage("a n")]},
            ["a n"],
        ),
        (
            {
                "question": "q",
                "answers": ["x"],
                "positive_ctxs": [passage("a p")],
                "negative_ctxs": [passage("a n")],
                "hard_negative_ctxs": [passage("a h")],
            },
            ["a h", "a n"],
        ),
        ({"query": "q", "docs": ["a n", "a p"], "labels": [0, 1]}, ["a n"]),
        ({"query": "q", "pos": "a p", "neg": None, "label": "a topic"}, []),
        ({"query": "q", "positive": ["a n", "a p"], "labels": [0, 1]}, ["a n"]),
        (["q", "a p"], []),
        (["q", "a p", "a n"], ["a n"]),
    ],
)
def test_shapes_that_a_row_tells(tmp_path, row, negatives):
    assert triples(write_rows(tmp_path / "a.jsonl", [row])) == [("q", ["a p"], negatives)]


def test_ordinary_variation_gives_the_batches_of_a_clean_file(tmp_path):
    clean = [
        {"query": "42", "pos": ["3.5 m"], "neg": ["x", "7"], "pos_scores": [1.5], "neg_scores": [-0.25, 2]},
        {"query": "NA", "pos": ["007"], "neg": ["y"], "pos_scores": [2], "neg_scores": [0.5]},
    ]
    loose = [
        {"Query": 42, "POS": "3.5 m", "neg": ["x", 7], "Pos Scores": "1,5", "neg-scores": ["-0,25", 2], "prompt": None},
        {"query": "NA", "pos": "007", "neg": "y", "pos_scores": 2, "neg_scores": 0.5, "type": float("nan"), "x": {}},
    ]
    sheet = "Pairs\r\n\r\nQuery ;Pos;Neg;Pos Scores;Neg Scores;Prompt\r\n"
    sheet += "42;3.5 m;['x', '7'];1,5;[-0.25, 2];\r\n;;;;;\r\nNA;007;y;2;0,5;\r\n"
    (tmp_path / "sheet.csv").write_bytes(sheet.encode("utf-16"))
    tuples = [
        {"anchor": row["query"], "positive": row["pos"][0], "scores": row["pos_scores"] + row["neg_scores"]}
        | {f"negative_{number}": text for number, text in enumerate(row["neg"], 1)}
        for row in clean
    ]
    paths = [write_rows(tmp_path / f"{index}.jsonl", rows) for index, rows in enumerate((clean, loose, tuples))]
    modules = [
        embed_module(path, collator=ldata.ContrastiveCollator(knowledge_distillation=True))
        for path in (*paths, tmp_path / "sheet.csv")
    ]
    expected, *others = ([contents(batch | {"task": ""}) for batch in epoch_of(module)] for module in modules)
    assert others == [expected] * 3


def test_squad(tmp_path):
    questions = [
        {"question": "q", "answers": [{"text": "a"}]},
        {"question": "no", "answers": [], "is_impossible": True},
    ]
    article = {"title": "t", "paragraphs": [{"context": "a p", "qas": questions}]}
    (tmp_path / "a.json").write_text(json.dumps({"version": "2", "data": [article, article]}))
    report = embed_module(tmp_path / "a.json").report()
    assert (report["rows_read"], report["rows_dropped"]) == (4, {"unanswerable": 2})
    assert report["inputs"][0]["shapes"] == ["queries in question, positives in context"]


def pairs(scores, column="score", names=("sentence1", "sentence2")):
    """The first two share their query."""
    return [
        {names[0]: f"q {max(index, 1)}", names[1]: f"p {index}", column: score} for index, score in enumerate(scores)
    ]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (pairs([4.2, 0.4, 1, 5, 3.9]), {}),
        (pairs(["0,9", "0,1", "0", "1", "0,7"], "Similarity"), {}),
        (pairs([1, 0, 0, 1, 0], "label", ("anchor", "positive")), {}),
        (pairs([1, 0, 0, 1, 0], "label", ("query", "pos")), {}),
        (pairs([True, False, False, "yes", "False"], "is_duplicate", ("question1", "question2")), {}),
        (pairs(["entailment", "contradiction", "-", "entailment", "neutral"], "label", ("premise", "hypothesis")), {}),
        (pairs([90, 10, 10, 80, 79]), {"positive_score": 80}),
    ],
)
def test_a_low_score_is_never_a_positive(tmp_path, rows, options):
    path = write_rows(tmp_path / "a.jsonl", rows)
    assert triples(path, **options) == [("q 1", ["p 0"], ["p 1"]), ("q 3", ["p 3"], [])]
    assert embed_module(path, **options).report()["rows_dropped"] == {"used_as_negative": 1, "low_score": 2}


def test_mapped_and_bare_pairs_are_judged_too(tmp_path):
    mapped = ldata.Source(pairs([0, 1], "fit", ("a", "b")), columns={"query": "a", "pos": "b", "score": "fit"})
    bare = write_rows(tmp_path / "a.jsonl", [list(row.values()) for row in pairs([0, 1])])
    assert triples(mapped) == triples(bare) == [("q 1", ["p 1"], ["p 0"])]
    overruled = [row | {"label": 1 - row["fit"]} for row in pairs([0, 1], "fit")]
    assert triples(ldata.Source(overruled, columns={"score": "fit"})) == triples(mapped)
    with pytest.warns(ldata.DataWarning, match="If 'valid' scores them"):
        triples(ldata.Source(pairs([0, 1], "valid", ("a", "b")), columns={"query": "a", "pos": "b"}))
    assert len(triples(ldata.Source(pairs([0, 70]), columns={"score": None}))) == 2
    with pytest.warns(ldata.DataWarning, match="If 'fit' scores them, set data.source.columns.score=fit"):
        triples(pairs([0, 1], "fit"))


def test_the_scale_is_that_of_all_splits_and_class_names_say_what_numbers_mean(tmp_path):
    assert triples({"train": pairs([5, 3]), "test": pairs([1, 0.9])}) == [("q 1", ["p 0"], [])]
    rows = datasets.Dataset.from_list(pairs([0, 2, 1], "label", ("premise", "hypothesis")))
    named = rows.cast_column("label", datasets.ClassLabel(names=["entailment", "neutral", "contradiction"]))
    named.to_parquet(tmp_path / "a.parquet")
    mapped = ldata.Source(named.rename_column("label", "y"), columns={"label": "y"})
    assert triples(named) == triples(mapped) == triples(tmp_path / "a.parquet") == [("q 1", ["p 0"], ["p 1"])]


def labelled(labels):
    return [{"text": f"{label} text {index}", "label": label} for index, label in enumerate(labels)]


def test_named_labels_make_a_classification_over_all_splits():
    first, *_, last = records({"train": labelled(["cat", "dog"]), "test": labelled(["eel"])})
    assert (first.type.name, first.query, first.pos, first.neg) == (
        "symmetric_class",
        "cat text 0",
        ["cat"],
        ["dog", "eel"],
    )
    assert (last.pos, last.neg) == (["eel"], ["cat", "dog"])


@pytest.mark.parametrize(
    ("labels", "options"), [([0, 1, 2] * 5 + [3], {}), ([*"abc" * 5, "d"], {"labels_as": "clustering"})]
)
def test_numbers_make_a_clustering(labels, options):
    found = records(labelled(labels), **options)
    assert embed_module(labelled(labels), **options).report()["rows_dropped"] == {"alone_in_its_class": 1}
    for record in found:
        assert record.type.name == "symmetric_clustering"
        assert [text[0] for text in record.pos] == [record.query[0]] * 4
        assert record.query not in record.pos
        assert record.query[0] not in {text[0] for text in record.neg}
        assert record.category == (record.query[0] if options else None)


def write_tables(folder, queries="queries.jsonl"):
    write_rows(
        folder / "corpus.jsonl", [{"_id": f"d{index}", "title": "T", "text": f"doc {index}"} for index in range(4)]
    )
    write_rows(folder / queries, [{"_id": index, "text": f"{folder.name} {index}"} for index in range(3)])


def test_beir_folders(tmp_path):
    for name in ("one", "two"):
        write_tables(tmp_path / name)
        (tmp_path / name / "qrels").mkdir()
        (tmp_path / name / "qrels/train.tsv").write_text(
            "query-id\tcorpus-id\tscore\n0\td0\t1\n1\td1\t1\n0\td2\t0\n0\td3\t2\n"
        )
        (tmp_path / name / "qrels/dev.tsv").write_text("query-id\tcorpus-id\tscore\n2\td2\t1\n")
    assert triples(tmp_path)[3:] == [
        ("two 2", ["T doc 2"], []),
        ("two 0", ["T doc 0", "T doc 3"], ["T doc 2"]),
        ("two 1", ["T doc 1"], []),
    ]
    tasks = embed_module(tmp_path, split=ldata.GivenSplit()).report()["tasks"]
    assert {name: list(task["rows"].values()) for name, task in tasks.items()} == {"one": [2, 1, 0], "two": [2, 1, 0]}

    before = embed_module(tmp_path).state_dict()
    write_rows(tmp_path / "one/queries.jsonl", [{"_id": index, "text": "changed"} for index in range(3)])
    assert embed_module(tmp_path).state_dict() != before
    write_rows(tmp_path / "one/corpus.jsonl", [{"_id": "d0", "text": "alone"}])
    with pytest.raises(ldata.UserError, match=r"dev\.tsv, line 2: the corpus has no text for 'd2'"):
        embed_module(tmp_path).setup()
    (tmp_path / "two/qrels/train.tsv").unlink()
    with pytest.raises(ldata.UserError, match="all held out"):
        embed_module(tmp_path / "two", split=ldata.HashSplit()).setup()


ID_ROWS = [
    {"query_id": 1, "positive_id": "d0", "negative_id": "d1", "score": -3.5},
    {"query_id": 1, "doc_ids": ["d1", "d0"], "labels": [0, 1]},
    {"qid": 1, "pos": ["d0"], "neg": {"bm25": ["d1"], "dense": ["d1"]}},
    {"qid": 1, "doc_ids": ["d1", "d0"], "rel": [0, 2]},
    {"query": "set 1", "positive": "d0", "negative": "d1"},
    {"query": "set 1", "positive_document_ids": ["d0"], "negative_document_ids": ["d1"]},
]


@pytest.mark.parametrize("row", ID_ROWS)
def test_ids_are_joined_or_refused(tmp_path, row):
    path = write_rows(tmp_path / "set/mined.jsonl", [row])
    with pytest.raises(ldata.UserError, match="hold ids, not texts"):
        triples(path)
    write_tables(tmp_path / "set", "train_queries.jsonl")
    assert triples(tmp_path / "set") == [("set 1", ["T doc 0"], ["T doc 1"])]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"query": 3, "pos": [17], "neg": ["d4"]}], {}, "hold ids, not texts"),
        ([{"query": "what is it", "pos": ["D1555982"]}], {}, "hold ids, not texts"),
        ([{"query": "q", "positive": "", "context": "c"}], {}, "'positive' is empty"),
        ([{"query": "q", "document": "d", "label": 0, "negatives": ["n"]}], {}, "low_score"),
        ([["a", "b", "contradiction"]], {}, "low_score"),
        ([{"query": "q", "answer": "a", "context": "c"}], {}, r"\['answer', 'context'\].*columns.pos=answer"),
        (
            [{"url": "u", "Frage A": "Wer war es?", "antwort": "Der Gärtner."}],
            {},
            "'data.source.columns.query=\"Frage A\"' data.source.columns.pos=antwort",
        ),
        ([{"query": "q", "passages": ["a", "b"]}], {}, "no list of labels"),
        ([{"query": "q", "docs": ["a", "b"], "scores": [0.5, 0.1]}], {}, "data.positive_score"),
        (pairs([0, 1, 2], "label"), {}, "runs from 0 to 2.*data.positive_score"),
        (pairs([0, 4, 5], "label"), {}, "runs from 0 to 5"),
        (pairs([1, None]), {}, "line 2: field 'score' holds null"),
        (pairs(["near", "far"], "label"), {}, "columns.label=null"),
        (
            [{"question": "q", "answer": "a"}, {"question": "q", "answer": "a", "label": 0}],
            {},
            "line 2.*not read as scored",
        ),
        (labelled([0, 1]), {"labels_as": "classification"}, "labels are numbers"),
        (labelled(["a", "a"]), {}, "one label"),
        (labelled(["a", "b", ["a", "b"]]), {}, "line 3: field 'label' holds"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, rows, options, message):
    with pytest.raises(ldata.UserError, match=message):
        embed_module(write_rows(tmp_path / "a.jsonl", rows), **options).setup()


def test_the_choice_is_printed(command, tmp_path):
    write_rows(tmp_path / "data/sts_train.jsonl", pairs([5, 4.5, 4, 0]))
    write_rows(tmp_path / "data/sts_dev.jsonl", pairs([5, 4.5]))
    status, output = command("data=embed_same_task", "data.source.path=data", main=prepare.main)
    assert status == 0
    assert "JSON Lines, as queries in sentence1, positives in sentence2, if score is at least 4" in output
    assert "The source gives the validation split: data/sts_dev.jsonl" in output
