"""The test split of `+data=instruct`: which rows are generated from, and their batches of prompts."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from ldata import Prepared, Ragged, Rows, Task, pad
from ldata.common import Array
from ldata.recipes.instruct.collator import InstructBatch
from ldata.recipes.instruct.columns import stored_prompt
from ldata.text import IGNORED


@dataclass(frozen=True)
class Prompts:
    """The test rows that have an answer. Of several rows with one id, the first stands for all.

    Attributes:
        rows: For each task, the ids of the rows to generate from.
        repeats: For some of those, by their id as a string, the later rows that only add references to them.
    """

    prepared: Prepared
    rows: dict[Task, Array]
    repeats: dict[str, list[int]]

    @staticmethod
    def find(prepared: Prepared) -> "Prompts":
        """Returns the prompts of the test split. The choice of rows is made once, and cached."""
        tasks = prepared.rows("test")
        chosen, repeats = prepared.cache_for("test", tasks).get("examples", lambda: _choose_rows(prepared))
        return Prompts(prepared, dict(zip(tasks, chosen, strict=True)), repeats)

    def batch(self, rows: Rows, longest: int, padding_side: str) -> InstructBatch:
        """Returns the rows' prompts, cut to `longest` tokens, with the first of their references as `labels`."""
        tokenizer = rows.tokenizer
        prompt_ids = []
        for ids, uncut, places in zip(rows["input_ids"], rows["_prompt"], rows["_places"], strict=True):
            prompt = stored_prompt(ids, uncut, places)
            kept_at_start = 1 if prompt.ids[0] == tokenizer.pretrained.bos_token_id else 0
            prompt_ids.append(prompt.cut(longest, kept_at_start).tolist())
        inputs = pad(Ragged.from_lists(prompt_ids, np.int64), tokenizer.pad_id, side=padding_side)

        references = []
        for row_id, stored_references in zip(rows.ids.tolist(), rows["_references"], strict=True):
            references.append(json.loads(stored_references) + self._references_of_repeats(row_id))
        answers = tokenizer.encode([texts[0] for texts in references]).only(rows.is_real)
        return InstructBatch(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            labels=pad(answers, IGNORED)["input_ids"],
            references=references,
        )

    def _references_of_repeats(self, row_id: int) -> list[str]:
        later_rows = np.array(self.repeats.get(str(row_id), []), np.int64)
        return [text for stored in self.prepared.read("_references", later_rows) for text in json.loads(stored)]


def _choose_rows(prepared: Prepared) -> list[Any]:
    """Returns the values of `Prompts.rows`, and `Prompts.repeats`."""
    answered_rows_of_tasks = []
    repeats: dict[str, list[int]] = {}
    for task_rows in prepared.rows("test").values():
        row_ids = task_rows[prepared.read("_references", task_rows) != ""]
        answered_rows_of_tasks.append(row_ids)
        first_row_of_example: dict[int, int] = {}
        for row_id, example in zip(row_ids.tolist(), prepared.read("_example", row_ids).tolist(), strict=True):
            if not example:  # the row has no id
                continue
            first_row = first_row_of_example.setdefault(example, row_id)
            if first_row != row_id:
                repeats.setdefault(str(first_row), []).append(row_id)

    later_rows = [row_id for row_ids in repeats.values() for row_id in row_ids]
    chosen = [row_ids[~np.isin(row_ids, later_rows)] for row_ids in answered_rows_of_tasks]
    return [chosen, repeats]
