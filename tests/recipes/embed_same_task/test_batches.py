"""Batches against their text. The byte-level tokenizer decodes exactly, so a batch can be read like the rows."""

import re
from collections import Counter
from itertools import permutations

import pytest
import torch

import ldata
from tests.support import BYTE_BPE, TYPES, WORDPIECE, contents, embed_module, embed_module_over, embed_rows, unpadded

END = "<|endoftext|>"
TEMPLATES = {
    True: ("<instruct>Find it.\n<query>{}", "\n<response>", ""),
    False: ("Instruct: Find it.\nQuery: {}", "\nResponse:", " "),
}


@pytest.fixture
def make(tmp_path):
    def make(rows, collator=None, tokenizer=BYTE_BPE, **options):
        collator = collator or ldata.ContrastiveCollator()
        return embed_module_over(tmp_path, rows, tokenizer, collator=collator, **options)

    return make


def read(module, batch):
    """(query, its passages) for each row, as text."""
    queries, passages = (module.tokenizer.pretrained.batch_decode(unpadded(batch[key])) for key in ("query", "passage"))
    assert all(text.endswith(END) and text.count(END) == 1 for text in queries + passages)
    queries, passages = ([text.removesuffix(END) for text in texts] for texts in (queries, passages))
    group = len(passages) // len(queries)
    return [(query, passages[index * group : (index + 1) * group]) for index, query in enumerate(queries)]


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("task_type", TYPES)
def test_each_type_and_template(make, task_type, special, examples):
    rows = embed_rows(12, task_type, positives=3, negatives=9)
    collator = ldata.InContextCollator(query_max_len=2048, max_examples=5 if examples else 0)
    module = make(
        rows, collator, use_special_tokens=special, train_group_size=4, symmetric_train_group_size=3, max_class_neg=5
    )
    form, suffix, gap = TEMPLATES[special]
    batch = module.batch_at(0)
    assert batch["no_in_batch_neg_flag"] == (task_type in ("symmetric_clustering", "symmetric_class"))
    assert batch["messages"] == ["not in-batch" if batch["no_in_batch_neg_flag"] else "normal"]

    def as_passage(text):
        return form.format(text) + suffix if task_type in ("symmetric_sts", "symmetric_clustering") else text

    solved, texts = [], read(module, batch)
    for row, (_, (positive, *negatives)) in zip(rows, texts, strict=True):
        assert len(set(negatives)) == len(negatives) == dict(zip(TYPES, [3, 1, 2, 2, 5], strict=True))[task_type]
        assert set(negatives) <= set(map(as_passage, row["neg"]))
        [chosen] = [text for text in row["pos"] if as_passage(text) == positive]
        answer = row["category"] if task_type == "symmetric_clustering" else chosen
        solved.append(form.format(row["query"]) + suffix + gap + answer)
    shown = 0
    for index, (query, _) in enumerate(texts):
        *before, own = query.split("\n\n")
        assert own == form.format(rows[index]["query"]) + suffix
        assert len(before) == len(set(before)) <= 5
        assert set(before) <= set(solved) - {solved[index]}
        shown += len(before)
    assert bool(shown) == examples


def example_counts(module, epochs):
    batches = [module.batch_at(0, epoch=epoch) for epoch in range(epochs)]
    return Counter(query.count("\n\n") for batch in batches for query, _ in read(module, batch))


def test_example_counts_are_uniform_and_limited_by_the_batch(make):
    collator = ldata.InContextCollator(query_max_len=2048)
    counts = example_counts(make(embed_rows(60), collator), 20)
    assert sorted(counts) == [0, 1, 2, 3, 4, 5]
    assert all(160 < count < 240 for count in counts.values())
    assert sorted(example_counts(make(embed_rows(3), collator), 20)) == [0, 1, 2]
    assert sorted(example_counts(make(embed_rows(1), collator), 5)) == [0]


def test_retrieval_can_go_without_examples(make):
    collator = ldata.InContextCollator(retrieval_use_examples=False)
    assert list(example_counts(make(embed_rows(9, "only_1neg"), collator), 2)) == [0]
    assert len(example_counts(make(embed_rows(9, "symmetric_sts"), collator), 2)) > 1


def test_an_encoder_gets_examples_only_when_asked(make):
    def has_examples(**options):
        module = make(embed_rows(9), ldata.InContextCollator(**options), WORDPIECE)
        marker = module.tokenizer.pretrained.convert_tokens_to_ids("<query>")
        assert module.report()["tasks"]["task"]["examples"] == bool(options.get("max_examples"))
        return any(ids.count(marker) > 1 for ids in unpadded(module.batch_at(0)["query"]))

    assert has_examples(max_examples=2)
    with pytest.warns(ldata.DataWarning, match="example_query_max_len is set, but no task gets examples"):
        assert not has_examples(example_query_max_len=9)


def test_examples_are_cut_and_stop_at_the_first_that_does_not_fit(make):
    rows, cuts = embed_rows(20), {"example_query_max_len": 11, "example_passage_max_len": 7}
    roomy = make(rows, ldata.InContextCollator(query_max_len=2048, **cuts))
    tight = make(rows, ldata.InContextCollator(query_max_len=100, reserved_query_len=40, **cuts))
    tokenizer = roomy.tokenizer.pretrained

    def cut(text, limit):
        return tokenizer.decode(tokenizer(text)["input_ids"][:limit])

    form, suffix, _ = TEMPLATES[True]
    solved = {cut(form.format(row["query"]), 11) + suffix + cut(row["pos"][0], 7) for row in rows}
    left_out = 0
    for (full, _), (limited, _) in zip(read(roomy, roomy.batch_at(0)), read(tight, tight.batch_at(0)), strict=True):
        *drawn, own = full.split("\n\n")
        assert set(drawn) <= solved
        prefix = ""
        for example in drawn:
            if len(tokenizer(f"{prefix}{example}\n\n")["input_ids"]) + 1 > 100 - 40:
                left_out += 1
                break
            prefix += f"{example}\n\n"
        assert limited == prefix + own
    assert left_out


def test_examples_never_cut_the_query(make):
    module = make(embed_rows(30), ldata.InContextCollator(query_max_len=70, reserved_query_len=1))
    bare = make(embed_rows(30))
    pairs = list(zip(read(module, module.batch_at(0)), read(bare, bare.batch_at(0)), strict=True))
    assert all(query.endswith(own) for (query, _), (own, _) in pairs)
    assert any(query != own for (query, _), (own, _) in pairs)


def test_a_template_that_no_query_gets_is_reported(make):
    with pytest.warns(ldata.DataWarning, match="no query has an instruction"):
        make(embed_rows(3, prompt=None), query_instruction_format="{} {}").setup()


def test_examples_that_never_fit_are_reported(make):
    with pytest.warns(ldata.DataWarning, match="No in-context example of task task ever fits.*reserved_query_len"):
        make(embed_rows(5), ldata.InContextCollator(query_max_len=512, reserved_query_len=512)).setup()


@pytest.mark.parametrize("limit", range(12, 30, 3))
@pytest.mark.parametrize("tokenizer", [BYTE_BPE, WORDPIECE])
def test_a_cut_keeps_the_suffix_and_the_frame(make, tokenizer, limit):
    rows = embed_rows(6, "symmetric_sts", negatives=0)
    module = make(rows, ldata.ContrastiveCollator(limit, limit + 1), tokenizer)
    loaded, batch = module.tokenizer.pretrained, module.batch_at(0)
    ending = [
        *loaded("\n<response>", add_special_tokens=False)["input_ids"],
        loaded.sep_token_id or loaded.eos_token_id,
    ]
    for key, texts, most in (
        ("query", [r["query"] for r in rows], limit),
        ("passage", [r["pos"][0] for r in rows], limit + 1),
    ):
        whole = [loaded(TEMPLATES[True][0].format(text))["input_ids"] for text in texts]
        whole = [ids[:-1] if loaded.sep_token else ids for ids in whole]
        assert unpadded(batch[key]) == [ids[: most - len(ending)] + ending for ids in whole]
        assert batch[key]["input_ids"].shape[1] <= most
        cut = module.report()["tasks"]["task"]["queries_cut" if key == "query" else "passages_cut"]
        assert cut == sum(len(ids) + len(ending) > most for ids in whole)


def test_positives_and_negatives_are_drawn_afresh_and_evenly(make):
    module = make(embed_rows(1, positives=2, negatives=4), train_group_size=3)
    drawn = Counter(text for epoch in range(400) for text in read(module, module.batch_at(0, epoch=epoch))[0][1])
    assert len(drawn) == 6
    assert all(165 < count < 235 for count in drawn.values())


def test_short_lists_repeat_and_missing_ones_are_masked(make):
    rows = [embed_rows(1, negatives=count, tag=str(count))[0] for count in (0, 1, 3)]
    module = make(rows, train_group_size=6)
    for epoch in range(10):
        batch = module.batch_at(0, epoch=epoch)
        assert batch["passage_mask"].view(3, 6).tolist() == [[True] + [False] * 5, [True] * 6, [True] * 6]
        _, (_, one), (_, three) = read(module, batch)
        assert one[1:] == rows[1]["neg"] * 5
        assert sorted(Counter(three[1:]).values()) == [1, 2, 2]
    counts = module.report()["tasks"]["task"]
    assert (counts["rows_without_negatives"], counts["rows_with_repeated_negatives"]) == (1, 2)


def test_scores_follow_their_passages(make):
    rows = embed_rows(8, positives=2, negatives=5, scores=True)
    del rows[2]["pos_scores"], rows[2]["neg_scores"]
    module = make(rows, ldata.ContrastiveCollator(knowledge_distillation=True), train_group_size=4)
    batch = module.batch_at(0)
    assert batch["teacher_mask"].tolist() == [index != 2 for index in range(8)]
    for row, (_, passages), scores in zip(rows, read(module, batch), batch["teacher_scores"].view(8, 4), strict=True):
        if "pos_scores" in row:
            given = dict(zip(row["pos"] + row["neg"], row["pos_scores"] + row["neg_scores"], strict=True))
            assert scores.tolist() == pytest.approx([given[text] for text in passages])
    with pytest.warns(ldata.DataWarning, match="knowledge_distillation=true"):
        assert make(rows).batch_at(0)["teacher_scores"] is None


def test_sub_batches_are_consecutive_slices_padded_apart(make):
    rows = embed_rows(7)
    whole = make(rows).batch_at(0)
    parts = make(rows, ldata.ContrastiveCollator(sub_batch_size=5, pad_to_multiple_of=4, padding_side="left")).batch_at(
        0
    )
    assert [len(part["input_ids"]) for part in parts["query"]] == [5, 2]
    for key in ("query", "passage"):
        assert unpadded(parts[key]) == unpadded(whole[key])
        for part in parts[key]:
            assert part["input_ids"].shape[1] == -(-max(map(len, unpadded(part))) // 4) * 4
            assert part["attention_mask"][:, -1].all()
            assert part["input_ids"].dtype == part["attention_mask"].dtype == torch.int64


@pytest.mark.parametrize("task_type", ["normal", "symmetric_sts"])
def test_shuffle_ratio_permutes_the_thirds_of_long_positives_in_training(make, task_type):
    long = " ".join(f"word{index}" for index in range(20))
    rows = [
        {"query": f"q{i}", "pos": [long if i else long[:100]], "neg": [long], "prompt": "Find it.", "type": task_type}
        for i in range(60)
    ]
    options = {"train_group_size": 2, "symmetric_train_group_size": 2}
    module = make(rows, ldata.ContrastiveCollator(shuffle_ratio=0.6), **options)
    plain = unpadded(make(rows, **options).batch_at(0)["passage"])
    text = module.tokenizer.encode([long])[0].tolist()
    start = next(index for index in range(len(plain[2])) if plain[2][index : index + len(text)] == text)
    size = len(text) // 3 + 1
    allowed = [
        plain[2][:start]
        + [token for index in order for token in text[index * size :][:size]]
        + plain[2][start + len(text) :]
        for order in permutations(range(3))
    ]
    orders = Counter()
    for epoch in range(10):
        passages = unpadded(module.batch_at(0, epoch=epoch)["passage"])
        assert (passages[0], passages[1::2]) == (plain[0], plain[1::2])
        orders.update(allowed.index(ids) for ids in passages[2::2])
    assert len(orders) == 6
    assert orders[0] / orders.total() == pytest.approx(0.4 + 0.6 / 6, abs=0.06)

    held_out = make(rows, ldata.ContrastiveCollator(shuffle_ratio=1), split=ldata.CountSplit(20), **options)
    assert all(ids in plain for ids in unpadded(held_out.batch_at(0, split="validation")["passage"]))


@pytest.mark.parametrize(
    ("options", "queries", "passage"),
    [
        ({"use_special_tokens": False}, ["Instruct: Own.\nQuery: q\nResponse:", "r"], "p"),
        ({"use_prompts": False}, ["q", "r"], "p"),
        (
            {
                "query_instruction_for_retrieval": "Any.",
                "query_instruction_format": "{} | {}?",
                "icl_suffix_str": r"\nA:",
            },
            ["Own. | q?\nA:", "Any. | r?\nA:"],
            "p",
        ),
        (
            {
                "use_prompts": False,
                "passage_instruction_for_retrieval": "doc",
                "passage_instruction_format": "[{}] {}.",
            },
            ["q", "r"],
            "[doc] p.",
        ),
    ],
)
def test_instruction_options(make, options, queries, passage):
    module = make([{"query": "q", "pos": ["p"], "prompt": "Own."}, {"query": "r", "pos": ["p"]}], **options)
    assert read(module, module.batch_at(0)) == [(query, [passage]) for query in queries]
    assert len(module.tokenizer.pretrained) == 49152  # no marker is in use, so none is added


def test_rows_without_an_instruction_neither_give_nor_get_examples(make):
    rows = embed_rows(6, tag="with") + embed_rows(6, tag="bare", prompt=None)
    module = make(rows, ldata.InContextCollator())
    queries = [query for query, _ in read(module, module.batch_at(0))]
    assert queries[6:] == [row["query"] for row in rows[6:]]
    assert re.search("with good", "".join(queries[:6]))
    assert not re.search("bare", "".join(queries[:6]))


def test_a_cap_on_stored_negatives_gives_the_batches_of_a_file_without_the_rest(tmp_path):
    rows = embed_rows(6, negatives=9, positives=2, scores=True)
    short = [row | {"neg": row["neg"][:4], "neg_scores": row["neg_scores"][:4]} for row in rows]
    options = {"collator": ldata.ContrastiveCollator(knowledge_distillation=True), "train_group_size": 3}
    capped, plain = embed_module(rows, max_stored_negatives=4, **options), embed_module(short, **options)
    assert contents(capped.batch_at(0, epoch=3)) == contents(plain.batch_at(0, epoch=3))
    assert (capped.report()["negatives_left_out"], capped.report()["texts_stored"]) == (
        30,
        plain.report()["texts_stored"],
    )
    assert embed_module(rows, **options).report()["texts_stored"] == 6 * 12
