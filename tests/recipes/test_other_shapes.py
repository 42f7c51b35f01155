"""The shapes of corpus, instruction and summary data that are not their recipes' plainest."""

import csv
import json

import pytest

import ldata
from tests.support import (
    CHAT,
    MASKED_FAMILIES,
    chat_row,
    contents,
    corpus_module,
    hf_tokenizer,
    instruct_module,
    stored_chunks,
    summarize_module,
)

TEXT = "Don't panic, it's an otterishly fine day. Twice."


@pytest.mark.parametrize("row", [{"title": "t", "content": TEXT}, {"raw_content": TEXT}, {"Text ": TEXT, "url": "u"}])
def test_a_corpus_under_other_names(row):
    assert stored_chunks(corpus_module([row])) == stored_chunks(corpus_module([{"text": TEXT}]))


@pytest.mark.parametrize("name", MASKED_FAMILIES[:2])
def test_a_tokenised_corpus_gives_the_chunks_of_its_text(name):
    loaded = hf_tokenizer(name)
    rows = [
        dict(loaded(TEXT, padding="max_length", max_length=40)),
        {"input_ids": loaded.encode(TEXT, add_special_tokens=False)},
    ]
    assert stored_chunks(corpus_module(rows, name)) == stored_chunks(corpus_module([{"text": TEXT}] * 2, name))
    with pytest.raises(ldata.UserError, match="gives for no text"):
        corpus_module(
            [{"input_ids": loaded.encode("a")[1:2] + loaded.convert_tokens_to_ids(["##n" if "Mini" in name else "n"])}],
            name,
        ).setup()


def test_a_segmented_corpus_keeps_its_words():
    [chunk] = stored_chunks(corpus_module([{"text": "中 文大 学生"}], chinese_words="spaces"))
    assert chunk["word_starts"] == [0, 1, 1, 0, 1, 0, 0]


def batch(source, **options):
    return contents(instruct_module(source, **options).batch_at(0))


ALPACA = [
    {"instruction": "Add.", "input": "5", "output": "5"},
    {"instruction": "Add.", "input": "1 2", "output": "[3]"},
]


@pytest.mark.parametrize(
    "source",
    [
        [
            {
                "id": "seed",
                "instruction": "Add.",
                "instances": [{"input": 5, "output": 5}, {"input": "1 2", "output": "[3]"}],
            }
        ],
        [
            {
                "Instruction": row["instruction"],
                "context": row["input"],
                "response": row["output"],
                "system": float("nan"),
            }
            for row in ALPACA
        ],
        [{"question": "Add.", "text": row["input"], "answer": row["output"]} for row in ALPACA],
        ldata.Source([row | {"best": row["output"], "output": "no"} for row in ALPACA], columns={"response": "best"}),
        [{"inputs": f"Add.\n\n{row['input']}", "targets": row["output"]} for row in ALPACA],
        [{"question": "Add.", "context": row["input"], "answers": {"text": [row["output"]]}} for row in ALPACA],
        ldata.Source(
            [{"question": "Add.", "text": row["input"], "y": row["output"]} for row in ALPACA],
            columns={"instruction": "question", "input": "text", "output": "y"},
        ),
    ],
)
def test_instructions_under_other_names(source):
    assert batch(source) == batch(ALPACA)


def test_a_table_holds_chats_as_json_and_answers_as_text(tmp_path):
    rows = [*ALPACA, chat_row("hi", "hello")]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["instruction", "input", "output", "messages", "history", "tools"])
        writer.writeheader()
        writer.writerows([*ALPACA, {"messages": json.dumps(rows[2]["messages"])}])
    assert batch(tmp_path / "a.csv") == batch(rows)


def test_tokenised_instructions_keep_their_labels():
    expected = batch(ALPACA)
    assert batch([{"input_ids": row["input_ids"][0], "labels": row["labels"][0]} for row in expected]) == expected
    masked = [
        {"input_ids": row["input_ids"][0], "completion_mask": [int(x >= 0) for x in row["labels"][0]]}
        for row in expected
    ]
    assert batch(masked) == expected
    with pytest.raises(ldata.UserError, match=f"below {len(hf_tokenizer(CHAT))}"):
        batch([{"input_ids": [1, 10**6]}])


def test_a_folder_of_stories(tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.story").write_text(f"(CNN) -- Story {index}.\n\n@highlight\n\nGist {index}\n")
    found = summarize_module(tmp_path, news="sentences", all_fields=True).batch_at(0)
    assert found["reference"]["text"] == [" Gist 0.", " Gist 1."]
    assert [row["id"] for row in found["extra_fields"]] == ["0", "1"]
