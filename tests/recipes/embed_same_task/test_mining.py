"""Mined rows against a whole matrix of scores."""

import json
import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ldata
from ldata import mine
from ldata.recipes.embed_same_task import mining
from tests.support import WORDS, embed_module, embed_rows, epoch_of, row_ids, write_rows

RNG = random.Random(0)
PAIRS = [(f"{WORDS[index % 16]} q", " ".join([*RNG.choices(WORDS, k=4), str(index)])) for index in range(40)]


@pytest.fixture
def run(command, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(mining, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(mining, "_PASSAGES_AT_ONCE", 9)
    (tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"{query},{text}\n" for query, text in PAIRS))

    def run(*overrides, status=0):
        settings = [
            "data.source.path=pairs.csv",
            f"model.name={tiny_model()}",
            "mine.output=mined.jsonl",
            "data.split.validation=0",
        ]
        actual, output = command(*settings, *overrides, main=mine.main, choices=mine.CHOICES)
        assert actual == status, output
        path = tmp_path / "mined.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() and not status else output

    return run


@pytest.fixture
def ranked(tiny_model, tmp_path):
    """For each pair, the other queries' passages with their distance below its own, nearest first."""
    module = ldata.EmbedSameTaskDataModule(embed_rows(2, prompt=None), tiny_model(), use_prompts=False)
    ldata.EmbedObjective(tiny_model(), module).export(tmp_path / "export")
    embedder, (queries, texts) = ldata.Embedder.load(tmp_path / "export"), zip(*PAIRS, strict=True)
    scores = (embedder.embed_queries(queries) @ embedder.embed_passages(texts).T).tolist()
    return [
        sorted(
            (row[index] - score, text)
            for score, (other, text) in zip(row, PAIRS, strict=True)
            if other != queries[index]
        )
        for index, row in enumerate(scores)
    ]


def test_negatives_are_within_the_range_and_below_the_margin(run, ranked):
    with pytest.warns(ldata.DataWarning, match="rows got fewer than 3"):
        rows = run("mine.negatives=3", "mine.range_min=2", "mine.range_max=20", "mine.margin=0.01")
    expected = [[text for gap, text in own[2:20] if gap > 0.01][:3] for own in ranked]
    assert rows == [
        {"query": query, "pos": [text], "neg": neg} for (query, text), neg in zip(PAIRS, expected, strict=True)
    ]
    assert {0, 3} <= set(map(len, expected))


def test_random_ones_come_from_the_range(run, ranked):
    rows = run("mine.negatives=2", "mine.range_max=9", "mine.margin=null", "mine.sampling=random")
    places = [
        [text for _, text in own].index(text) for row, own in zip(rows, ranked, strict=True) for text in row["neg"]
    ]
    assert (len(places), set(places)) == (80, set(range(9)))


def test_held_out_passages_are_no_negatives_of_training_rows(run, tmp_path):
    rows = run("data.split.validation=0.4", "mine.margin=null")
    module = embed_module(tmp_path / "mined.jsonl", split=ldata.HashSplit(0.4))
    held_out = {rows[row]["pos"][0] for row in row_ids(epoch_of(module, "validation"))}
    assert held_out
    assert not held_out & {text for row in row_ids(epoch_of(module)) for text in rows[row]["neg"]}
    assert {len(row["neg"]) for row in rows} == {7}


def test_a_teacher_scores_every_text_and_vetoes_negatives(run, ranked, tiny_model, tmp_path):
    torch.manual_seed(0)
    teacher, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1),
        AutoTokenizer.from_pretrained(tiny_model()),
    )
    for part in (teacher.eval(), tokenizer):
        part.save_pretrained(tmp_path / "teacher")
    rows = run(
        "mine.negatives=2",
        "mine.range_max=8",
        "mine.margin=null",
        "mine.cross_encoder=teacher",
        "mine.teacher_margin=0.02",
    )
    for row, own in zip(rows, ranked, strict=True):
        texts = [*row["pos"], *(text for _, text in own[:8])]
        scores = {text: teacher(**tokenizer(row["query"], text, return_tensors="pt")).logits.item() for text in texts}
        assert row["neg"] == [text for text in texts[1:] if scores[text] < scores[texts[0]] - 0.02][:2]
        assert row["pos_scores"] + row["neg_scores"] == pytest.approx(
            [scores[text] for text in row["pos"] + row["neg"]], abs=1e-4
        )
    assert embed_module(tmp_path / "mined.jsonl").report()["tasks"]["mined"]["rows_with_scores"] == 40


def test_a_folder_keeps_its_tasks_splits_and_fields(run, tmp_path):
    classes = embed_rows(3, "symmetric_class", category=None)
    for name, rows in {
        "qa_train": embed_rows(1, negatives=1),
        "qa_dev": embed_rows(1, tag="dev"),
        "intents": classes,
    }.items():
        write_rows(tmp_path / f"data/{name}.jsonl", rows)
    (tmp_path / "more.txt").write_text("A further passage.\n\n")
    run("data.source.path=data", "mine.output=out", "mine.margin=null", "mine.corpus=more.txt")
    before, after = (
        embed_module(tmp_path / name, split=ldata.GivenSplit()).report()["tasks"] for name in ("data", "out")
    )
    assert {name: task["rows"] for name, task in before.items()} == {name: task["rows"] for name, task in after.items()}
    assert list(map(json.loads, (tmp_path / "out/intents.jsonl").read_text().splitlines())) == classes
    [row] = embed_rows(1, negatives=1, category=None)
    assert json.loads((tmp_path / "out/qa/train.jsonl").read_text()) == row | {
        "neg": [*row["neg"], "A further passage."]
    }
    assert "Give a folder" in run("data.source.path=data", status=2)


def test_mistakes(run, tiny_model, tmp_path):
    assert "mine.range_max" in run("mine.range_min=99", status=2)
    assert "no head that scores" in run(f"mine.cross_encoder={tiny_model()}", status=2)
    assert "Did you mean mine.negatives" in run("mine.negative=1", status=2)
    (tmp_path / "mined.jsonl").touch()
    assert "mined.jsonl exists" in run(status=2)
