import re
from pathlib import Path

import pytest

from tests.support import embed_rows, instruct_rows, summary_rows, toy_rows, write_rows

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("python", "corpora", "bert_corpus", "retromae", "instruct", "summarize", "inputs")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL))
}


@pytest.mark.parametrize("index", EXAMPLES)
def test_the_python_examples_make_batches(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "my_tasks" / "a.jsonl", embed_rows(30))
    write_rows(tmp_path / "faq.jsonl", [{"question": row["text"], "answers": [row]} for row in toy_rows(9)])
    write_rows(tmp_path / "texts.jsonl", toy_rows(9))
    write_rows(tmp_path / "alpaca.jsonl", instruct_rows(9))
    write_rows(tmp_path / "posts.jsonl", summary_rows(9))
    questions = [{"question_text": row["text"], "responses": [{"response_text": "So."}]} for row in toy_rows(9)]
    write_rows(tmp_path / "stories.jsonl", [{"document": "Once upon a time.", "questions": questions}])
    names = {"__name__": "example"}
    exec(EXAMPLES[index], names)
    assert len(names["batch"]["row_ids"]) > 1
