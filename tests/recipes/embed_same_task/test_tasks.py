import pytest

import ldata
from tests.support import BYTE_BPE, embed_module, embed_module_over, embed_rows, epoch_of, row_ids, write_rows


@pytest.mark.parametrize(
    ("rows", "options", "batch_size", "group_size"),
    [
        (embed_rows(9, type=None), {}, 4, 8),
        (embed_rows(9, neg=None), {}, 4, 1),
        (embed_rows(9, "symmetric_sts"), {}, 6, 8),
        (embed_rows(9, "symmetric_class", negatives=2), {}, 6, 3),
        (embed_rows(1, type=None, batch_size=3, train_group_size=5) + embed_rows(8, type=None), {}, 3, 5),
        (embed_rows(9, "only_1neg", train_group_size=5), {}, 4, 2),
        (embed_rows(9, batch_size=3), {"tasks": {"task": {"batch_size": 9, "train_group_size": 2}}}, 9, 2),
    ],
)
def test_batch_and_group_size(tmp_path, rows, options, batch_size, group_size):
    module = embed_module_over(tmp_path, rows, sampler=ldata.SameTaskSampler(4, symmetric_batch_size=6), **options)
    largest = max(epoch_of(module), key=lambda batch: len(batch["row_ids"]))
    assert (len(largest["row_ids"]), len(largest["passage_mask"])) == (batch_size, batch_size * group_size)
    reported = module.report()["tasks"]["task"]
    assert (reported["batch_size"], reported["group_size"]) == (batch_size, group_size)


def test_no_in_batch_negatives_by_name_or_option(tmp_path):
    for name in ("a-no_in_batch_neg/b", "c_no_in_batch_neg", "d", "e"):
        write_rows(tmp_path / "data" / f"{name}.jsonl", embed_rows(2))

    def switched_off(path, **options):
        batches = epoch_of(embed_module(f"{tmp_path}/data/{path}", **options))
        return {batch["task"] for batch in batches if batch["no_in_batch_neg_flag"]}

    assert switched_off("") == {"a-no_in_batch_neg/b", "c_no_in_batch_neg"}
    assert switched_off("a-no_in_batch_neg/") == switched_off("a-no_in_batch_neg/b.jsonl") == {"b"}
    tasks = {"d": {"no_in_batch_neg": True}, "c_no_in_batch_neg": {"no_in_batch_neg": False}}
    assert switched_off("", tasks=tasks) == {"a-no_in_batch_neg/b", "d"}


def test_caps_keep_one_random_subset_of_each_task(tmp_path):
    for name, count in (("a", 30), ("b", 30), ("c", 2)):
        write_rows(tmp_path / f"{name}.jsonl", embed_rows(count))
    module = embed_module(tmp_path, max_example_num_per_dataset=10, tasks={"b": {"max_example_num_per_dataset": 4}})
    assert [task["rows"]["train"] for task in module.report()["tasks"].values()] == [10, 4, 2]
    kept = sorted(row_ids(epoch_of(module)))
    assert kept == sorted(row_ids(epoch_of(module, epoch=1)))
    assert kept[:10] != list(range(10))


def with_second(task_type="normal", **changes):
    rows = embed_rows(3, task_type)
    rows[1] |= changes
    return rows


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (with_second(query=True), {}, "line 2: field 'query' holds True"),
        (with_second(neg=["fine", " "]), {}, "line 2: item 2 of field 'neg' is blank"),
        (with_second(type="asymmetric"), {}, "line 2: field 'type' is 'asymmetric'. Use one of"),
        (with_second(type="only_1neg"), {}, "line 2: field 'type' makes this row only_1neg"),
        (with_second(pos_scores=[1.0]), {}, "line 2: field 'neg_scores' has 0 scores for the 3 texts"),
        (with_second(pos_scores=[1], neg_scores=[1, None, 2]), {}, "line 2: field 'neg_scores' holds null"),
        (with_second(pos_scores=[float("nan")], neg_scores=[1, 2, 3]), {}, "line 2: field 'pos_scores' holds nan"),
        (with_second(batch_size=0), {}, "line 2: field 'batch_size' holds 0"),
        (embed_rows(1, batch_size=2) + embed_rows(1, batch_size=3), {}, "line 2: field 'batch_size' is 3, but"),
        (with_second("symmetric_clustering", category=None), {}, "line 2: field 'category' is missing"),
        (with_second("symmetric_class", neg=[]), {}, "line 2: .*no negative at all"),
        (with_second(neg=[]), {"tasks": {"task": {"no_in_batch_neg": True}}}, "line 2: .*no negative at all"),
        (with_second(neg=[]), {"batch_size": 1}, "no negative at all.*data.sampler.batch_size"),
        (embed_rows(1, neg=[]), {}, "no negative at all.*more train rows"),
        (embed_rows(3, "symmetric_clustering"), {"symmetric_train_group_size": 1}, "line 1: .*group size is 1"),
        (with_second(prompt="long " * 40), {"collator": ldata.ContrastiveCollator(32)}, "line 2: .*query_max_len=32"),
        (embed_rows(3), {"tasks": {"typo": {"batch_size": 2}}}, "data.tasks.typo names no task. Choose from: task"),
        (embed_rows(3), {"tasks": {"task": {"size": 2}}}, "Give it some of: weight"),
        (embed_rows(3), {"query_instruction_format": "{}"}, "Give it two"),
    ],
)
def test_mistakes_are_found_before_step_0(tmp_path, rows, options, message):
    with pytest.raises(ldata.UserError, match=message):
        embed_module_over(tmp_path, rows, BYTE_BPE, **options).setup()


def test_queries_that_differ_in_case_and_spacing_share_a_side(tmp_path):
    rows = embed_rows(30)
    rows += [row | {"query": f" {row['query'].upper()}"} for row in rows]
    held_out = set(row_ids(epoch_of(embed_module_over(tmp_path, rows, split=ldata.HashSplit(0.5)), "validation")))
    assert {row + 30 for row in held_out if row < 30} == {row for row in held_out if row >= 30} != set()
