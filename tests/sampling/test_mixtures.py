import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from tests.support import (
    contents,
    corpus_module,
    corpus_rows,
    embed_module,
    embed_rows,
    epoch_of,
    instruct_module,
    instruct_rows,
    metrics_of,
    row_ids,
    toy_module,
    toy_rows,
    write_rows,
)

SIZES = {"a": 40, "b": 9, "c": 4}
SAMPLERS = [ldata.ShuffleSampler, ldata.SameTaskSampler, ldata.SequentialSampler]


@pytest.fixture
def folder(tmp_path):
    rows = iter(toy_rows(99))
    for name, size in SIZES.items():
        write_rows(tmp_path / "data" / f"{name}.jsonl", [next(rows) for _ in range(size)])
    return tmp_path / "data"


def task_of(row):
    return "abc"[(row >= 40) + (row >= 49)]


@given(
    weights=st.tuples(st.sampled_from([0.25, 1, 3]), st.sampled_from([0, 0.5, 1, 2.5]), st.sampled_from([1, 7])),
    temperature=st.sampled_from([0.5, 1, 2, math.inf]),
    sampler=st.sampled_from(SAMPLERS),
)
def test_each_epoch_has_the_shares_and_rows_take_turns(folder, weights, temperature, sampler):
    weights = dict(zip(SIZES, weights, strict=True))
    tasks = {name: {"weight": weight} for name, weight in weights.items()}
    module = toy_module(folder, sampler=sampler(7, mix_temperature=temperature), tasks=tasks)
    used = {name: size for name, size in SIZES.items() if weights[name]}
    scale = sum(used.values()) / sum(size ** (1 / temperature) for size in used.values())
    seen = Counter()
    for epoch in range(3):
        rows = row_ids(epoch_of(module, epoch=epoch))
        counts, report = Counter(map(task_of, rows)), module.report()
        expected = {name: max(weights[name] * scale * size ** (1 / temperature), 1) for name, size in used.items()}
        assert counts == pytest.approx(expected, abs=0.501)
        assert report["rows_per_epoch"] == len(rows)
        shares = {name: task["share"] for name, task in report["tasks"].items()}
        assert shares == pytest.approx({name: counts[name] / len(rows) for name in SIZES}, abs=1e-4)
        seen.update(rows)
        for name in used:
            own = [seen[row] for row in range(53) if task_of(row) == name]
            assert max(own) - min(own) <= 1


def test_a_mixture_leaves_evaluation_alone_and_is_checked_on_resume(folder):
    plain, mixed = (
        toy_module(folder, split=ldata.HashSplit(0.3), tasks=tasks)
        for tasks in ({}, {"a": {"weight": 2, "max_example_num_per_dataset": 5}, "b": {"weight": 0}})
    )
    assert list(map(contents, epoch_of(plain, "validation"))) == list(map(contents, epoch_of(mixed, "validation")))
    assert sorted(Counter(row for row in row_ids(epoch_of(mixed)) if row < 49).values()) == [2] * 5
    with pytest.raises(ldata.UserError, match=r"data\.tasks"):
        mixed.load_state_dict(plain.state_dict())


def test_the_shards_of_a_folder_are_one_source(tmp_path):
    rows = corpus_rows(40)
    for index in range(4):
        write_rows(tmp_path / ("books.jsonl" if index == 3 else f"web/{index}.jsonl"), rows[10 * index :][:10])

    def books(**options):
        return corpus_module(tmp_path, **options).report()["tasks"]["books"]["share"]

    assert books(sampler=ldata.ShuffleSampler(mix_temperature=math.inf)) == pytest.approx(0.5, abs=0.02)
    assert books(tasks={"web": {"weight": 3}, "web/0": {"weight": 1}}) == 10 / 80


def test_packs_are_mixed_too(tmp_path):
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", instruct_rows(12))
    module = instruct_module(tmp_path, collator=ldata.PackedCollator(), max_length=200, tasks={"b": {"weight": 3}})
    assert Counter(row_ids(epoch_of(module))) == {row: 1 if row < 12 else 3 for row in range(24)}


def test_a_tasks_prompt_and_type_can_come_from_the_config(tmp_path):
    write_rows(tmp_path / "given/a.jsonl", embed_rows(4, "symmetric_sts", prompt="Match it."))
    rows = [row | {"type": None, "prompt": "Other."} for row in embed_rows(4, "symmetric_sts")]
    write_rows(tmp_path / "bare/a.jsonl", rows)
    configured = embed_module(tmp_path / "bare", tasks={"a": {"prompt": "Match it.", "type": "symmetric_sts"}})
    expected = contents(embed_module(tmp_path / "given").batch_at(0))
    assert contents(configured.batch_at(0)) == expected != contents(embed_module(tmp_path / "bare").batch_at(0))


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"d": {"weight": 2}}, "names no task. Choose from: a, b, c"),
        ({"a": {"weight": -1}}, "data.tasks.a.weight"),
        ({"a": {"prompt": "x"}}, "Give it some of: weight"),
        ({name: {"weight": 0} for name in SIZES}, "Every task has the weight 0"),
    ],
)
def test_mistakes(folder, tasks, message):
    with pytest.raises(ldata.UserError, match=message):
        toy_module(folder, tasks=tasks).setup()


def test_the_realised_mix_is_logged_across_a_resume(command, folder, tiny_model, tmp_path):
    settings = ["data=bert_corpus", "data.source.path=data", f"model.name={tiny_model(head=True)}", "data/split=none"]
    settings += ["data.tasks.c.weight=4", "data.sampler.batch_size=16", "output_dir=run", "resume=auto"]
    assert [command(*settings, *more)[0] for more in (["trainer.max_steps=2"], [])] == [0, 0]
    logged = {name: metrics_of(tmp_path / "run")[f"train/mix/{name}"] for name in SIZES}
    assert logged == pytest.approx({"a": 40 / 65, "b": 9 / 65, "c": 16 / 65})
