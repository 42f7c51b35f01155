"""Each loss against sentence-transformers' own, and the rows that it is given."""

import json
import random

import datasets
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import ldata
from ldata import mine
from tests.ranks import run_on_two_ranks
from tests.support import (
    embed_module_over,
    embed_rows,
    final_weights,
    loss_and_gradients,
    metrics_of,
    own_terms,
    unpadded,
    write_rows,
)

ROWS = embed_rows(7, negatives=2, scores=True, prompt=None, type=None)
PAIRS = [{"sentence1": row["query"], "sentence2": row["pos"][0], "score": n % 4 * 1.5} for n, row in enumerate(ROWS)]
PAIR_COLUMNS = [[pair[side] for pair in PAIRS] for side in ("sentence1", "sentence2")]
GRADES = torch.tensor([pair["score"] for pair in PAIRS])
ROW_COLUMNS = list(zip(*([row["query"], *row["pos"], *row["neg"]] for row in ROWS), strict=True))
SCORES = torch.tensor([row["pos_scores"] + row["neg_scores"] for row in ROWS])
# Each query with each of its passages.
FLAT_COLUMNS = [ROW_COLUMNS[0] * 3, sum(ROW_COLUMNS[1:], ())]
BOTH_WAYS = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}


def matryoshka(model):
    return losses.MatryoshkaLoss(model, losses.AnglELoss(model), [16, 7], [0.5, 0.5])


# The loss, its options, ldata's rows, and the peer's loss with its columns and labels.
CASES = {
    "infonce": ("infonce", {"temperature": 0.05}, ROWS, losses.MultipleNegativesRankingLoss, ROW_COLUMNS, None),
    "symmetric": (
        "infonce",
        {"temperature": 0.05, "symmetric": True},
        ROWS,
        lambda model: losses.MultipleNegativesRankingLoss(model, **BOTH_WAYS),
        ROW_COLUMNS,
        None,
    ),
    "cosent": ("cosent", {}, PAIRS, losses.CoSENTLoss, PAIR_COLUMNS, GRADES),
    "cosent on lists": (
        "cosent",
        {"cosent_scale": 5},
        ROWS,
        lambda model: losses.CoSENTLoss(model, 5),
        FLAT_COLUMNS,
        SCORES.T.flatten(),
    ),
    "angle": ("angle", {}, PAIRS, losses.AnglELoss, PAIR_COLUMNS, GRADES),
    "angle at an odd width": ("angle", {"mrl_dims": [7, 16]}, PAIRS, matryoshka, PAIR_COLUMNS, GRADES),
    "cosine_mse": ("cosine_mse", {}, PAIRS, losses.CosineSimilarityLoss, PAIR_COLUMNS, GRADES / 5),
    "margin_mse": ("margin_mse", {}, ROWS, losses.MarginMSELoss, ROW_COLUMNS, SCORES),
}


def data_for(folder, rows, **options):
    return ldata.EmbedSameTaskDataModule(
        rows,
        folder,
        split=ldata.NoSplit(),
        sampler=ldata.SequentialSampler(),
        train_group_size=3,
        use_prompts=False,
        **options,
    )


@pytest.mark.parametrize("tokens", [10_000, 40])
@pytest.mark.parametrize("case", CASES)
def test_the_value_and_the_gradient_are_those_of_sentence_transformers(tiny_model, case, tokens):
    loss, options, rows, make_loss, columns, labels = CASES[case]
    data = data_for(tiny_model(), rows, loss=loss)
    objective = ldata.EmbedObjective(tiny_model(), data, dropout=0, micro_batch_tokens=tokens, **options)
    value, gradients = loss_and_gradients(objective, own_terms(objective, data.batch_at(0)))

    peer = SentenceTransformer(
        modules=[modules.Transformer(str(tiny_model())), modules.Pooling(16)], device="cpu"
    ).eval()
    expected = make_loss(peer)([peer.preprocess(list(column)) for column in columns], labels)
    expected.backward()
    assert value == pytest.approx(expected.item(), rel=1e-5)
    theirs = {f"encoder.model.{name}": weight.grad for name, weight in peer[0].auto_model.named_parameters()}
    largest = max(gradient.abs().max() for gradient in gradients.values())
    assert largest > 0.01
    torch.testing.assert_close(gradients, {name: theirs[name] for name in gradients}, atol=1e-5 * largest, rtol=1e-4)


def test_the_symmetric_loss_leaves_out_the_other_queries_that_a_passage_answers(tiny_model):
    rows = [
        {"query": "a fruit", "pos": "pear"},
        {"query": "it is sweet", "pos": "pear"},
        {"query": "a tree", "pos": "oak"},
    ]
    data = data_for(tiny_model(), rows)
    objective = ldata.EmbedObjective(tiny_model(), data, temperature=1.0, symmetric=True).eval()
    queries, passages = (
        objective.encoder.embed(ldata.Ragged.from_lists(unpadded(data.batch_at(0)[side]), int))
        for side in ("query", "passage")
    )
    logits = queries @ passages.T
    logits[0, 1] = logits[1, 0] = -torch.inf
    expected = sum(torch.nn.functional.cross_entropy(each, torch.arange(3)) for each in (logits, logits.T)) / 2
    assert sum(own_terms(objective, data.batch_at(0))).item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_learned_temperature_gets_the_loss_s_own_gradient_and_keeps_its_floor(tiny_model):
    data = data_for(tiny_model(), ROWS)

    def run(temperature, **options):
        objective = ldata.EmbedObjective(tiny_model(), data, dropout=0, temperature=temperature, **options)
        return objective, *loss_and_gradients(objective, own_terms(objective, data.batch_at(0)))

    objective, _, gradients = run(0.02, learn_temperature=True, micro_batch_tokens=40)
    [name] = [name for name in gradients if "temperature" in name]
    slope = (run(0.0202)[1] - run(0.0198)[1]) / 0.02  # by the logarithm of the temperature
    assert gradients[name].item() == pytest.approx(slope, rel=0.01)
    fixed = run(0.01)[0]
    assert not any(fixed.load_state_dict(objective.state_dict()) + objective.load_state_dict(fixed.state_dict()))
    objective.get_parameter(name).data.fill_(-10)
    assert sum(own_terms(objective, data.batch_at(0))).item() == pytest.approx(run(0.01)[1], rel=1e-4)


def test_two_ranks_in_micro_batches_equal_one_with_every_loss(command, tiny_model, tmp_path):
    rng = random.Random(0)
    settings = ["+data=embed_same_task", f"data.source.path={tmp_path}/data", f"model.name={tiny_model()}"]
    for loss in ("infonce", "cosent", "angle", "cosine_mse", "margin_mse"):
        rows = embed_rows(14, tag=loss, scores=True)
        for row in rows:  # of unequal sizes, and with a positive that several share
            kept = rng.randint(1, 3)
            row |= {
                "neg": row["neg"][:kept],
                "neg_scores": row["neg_scores"][:kept],
                "pos": rng.choice([row["pos"], ["the same"]]),
            }
        write_rows(tmp_path / f"data/{loss}.jsonl", rows)
        settings.append(f"data.tasks.{loss}.loss={loss}")
    settings += ["data.tasks.cosine_mse.top_grade=4", "data.train_group_size=3", "data.sampler.batch_size=5"]
    settings += ["data/split=count", "data.split.validation=15", "model.symmetric=true", "model.learn_temperature=true"]
    settings += ["model.temperature=0.2", "model.cosent_scale=3", "model.dropout=0", "model.lr=0.03", "optimizer=sgd"]
    settings += ["trainer.gradient_clip_val=null"]
    assert command(*settings, f"output_dir={tmp_path}/one")[0] == 0
    run_on_two_ranks("train", *settings, "model.micro_batch_tokens=60", f"output_dir={tmp_path}/two")
    torch.testing.assert_close(final_weights(tmp_path / "two"), final_weights(tmp_path / "one"), rtol=0, atol=1e-5)
    metrics = metrics_of(tmp_path / "one")
    assert metrics_of(tmp_path / "two") == pytest.approx(metrics, abs=1e-4)
    assert metrics["train/temperature"] != pytest.approx(0.2, abs=1e-4)
    assert {"val/cosent/spearman", "val/margin_mse/ndcg@10", "val/infonce/accuracy"} <= metrics.keys()
    assert "val/cosent/accuracy" not in metrics


def scores_by_text(data):
    batch = data.batch_at(0)
    texts = [data.tokenizer.decode(ids[1:-1]) for ids in unpadded(batch["passage"])]
    slots = zip(texts, batch["teacher_scores"].tolist(), batch["passage_mask"], strict=True)
    return {text: round(score, 3) for text, score, is_filled in slots if is_filled}


def pairs_with(column, labels):
    return [{"text1": "q", "text2": text, column: label} for text, label in zip("abc", labels, strict=False)]


@pytest.mark.parametrize(
    ("loss", "rows", "expected"),
    [
        ("cosent", pairs_with("score", [0, "2.5", 70]), {"a": 0, "b": 2.5, "c": 70}),
        ("cosine_mse", pairs_with("score", [0, 2.5, 4.5]), {"a": 0, "b": 0.5, "c": 0.9}),
        ("cosine_mse", pairs_with("label", ["yes", "neutral", False]), {"a": 1, "c": 0}),
        ("cosent", [{"query": "q", "pos": ["a", "b"], "neg": ["c"]}], {"a": 1, "b": 1, "c": 0}),
        ("cosent", [{"query": "q", "docs": ["a", "b", "c"], "labels": [0, 3, 1]}], {"a": 0, "b": 3, "c": 1}),
        ("cosent", [{"query": "q", "pos": ["a", "b"], "pos_scores": [0.9, 0]}], {"a": 0.9, "b": 0}),
        ("margin_mse", [{"query": "q", "positive": "a", "negative": "b", "label": 2.5}], {"a": 0, "b": -2.5}),
        ("margin_mse", [{"query": "q", "positive": "a", "negative": "b", "label": [4, 1]}], {"a": 4, "b": 1}),
        ("margin_mse", [{"query": "q", "passages": ["b", "a"], "scores": [1, 4]}], {"a": 4, "b": 1}),
    ],
)
def test_rows_keep_their_grades(tmp_path, loss, rows, expected):
    assert scores_by_text(embed_module_over(tmp_path, rows, loss=loss)) == expected
    assert scores_by_text(embed_module_over(tmp_path, rows, tasks={"task": {"loss": loss}})) == expected


def test_numbered_labels_are_graded_by_their_names(tiny_model):
    rows = datasets.Dataset.from_list(pairs_with("label", [0, 1, 2]))
    rows = rows.cast_column("label", datasets.ClassLabel(names=["entailment", "neutral", "contradiction"]))
    data = data_for(tiny_model(), rows, loss="cosent")
    assert (scores_by_text(data), data.report()["rows_dropped"]) == ({"a": 1, "c": 0}, {"no_grade": 1})


def test_numbered_classes_of_nli_are_warned_of(tmp_path):
    rows = [{"premise": "a man sings", "hypothesis": "he hums", "label": label} for label in (0, 1, 2)]
    with pytest.warns(ldata.DataWarning, match="would be trained backwards"):
        embed_module_over(tmp_path, rows, loss="cosent").batch_at(0)


def test_the_command_trains_on_every_pair_and_previews_its_grade(command, tiny_model, tmp_path):
    source = write_rows(tmp_path / "sts.jsonl", PAIRS)
    settings = [f"data.source.path={source}", f"model.name={tiny_model()}", "data/split=none", "model.loss=cosent"]
    status, output = command("+data=embed_same_task", *settings)
    assert (status, "7 train, 0 validation, 0 test, 0 dropped" in output) == (0, True)
    data = ldata.from_config("embed_same_task", [*settings, "data/sampler=sequential"])
    views = data.view_batch(data.batch_at(0), ldata.pipeline_of(data).rows_at("train", 0, 0))
    assert [view.texts[1].note for view in views] == [f"grade {pair['score']:g}" for pair in PAIRS]
    assert "needs positives" in command(*settings, "mine.output=a.jsonl", main=mine.main, choices=mine.CHOICES)[1]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (pairs_with("score", [1, 70]), {"loss": "cosine_mse"}, "run from 1 to 70.*data.tasks.task.top_grade"),
        (embed_rows(3, negatives=0), {"loss": "cosent"}, "All pairs of task task have the score 1"),
        (embed_rows(3), {"loss": "margin_mse"}, "line 1: the loss margin_mse needs a teacher's scores"),
        (embed_rows(3, negatives=0, scores=True), {"loss": "margin_mse"}, "needs a negative for each query"),
        (
            [{"query": "q", "positive": "a", "negative": "b", "label": [1, 2, 3]}],
            {"loss": "margin_mse"},
            "3 values for 1",
        ),
        (PAIRS, {"loss": "cosent", "tasks": {"task": {"top_grade": 5}}}, "top_grade is for cosine_mse"),
        (PAIRS, {"tasks": {"task": {"loss": "cosent", "no_in_batch_neg": True}}}, "no_in_batch_neg is for infonce"),
        ([*PAIRS, PAIRS[0] | {"sentence2": ""}], {"loss": "cosent"}, "line 8: field 'sentence2' is"),
        (
            [{"query": "q", "positive": "a", "score": score} for score in (4, None)],
            {"loss": "cosent"},
            "line 2.*'score'",
        ),
        (PAIRS, {"loss": "cosent", "batch_size": 1}, "has no other to be ranked against"),
        (PAIRS, {"loss": "triplet"}, "model.loss is 'triplet'"),
    ],
)
def test_rows_and_options_that_do_not_suit_the_loss_are_refused(tmp_path, rows, options, message):
    with pytest.raises(ldata.UserError, match=message):
        embed_module_over(tmp_path, rows, **options).batch_at(0)


def test_options_of_a_loss_that_no_task_has_are_named(tiny_model):
    with pytest.warns(ldata.DataWarning, match="model.temperature is not used"):
        ldata.EmbedObjective(tiny_model(), data_for(tiny_model(), PAIRS, loss="cosent"), temperature=0.05)
    with pytest.raises(ldata.UserError, match="the data is read for infonce"):
        ldata.EmbedObjective(tiny_model(), data_for(tiny_model(), PAIRS), loss="cosent")


CANDIDATES = [
    {"query": f"box {n}", "pos": [f"wrong {n}", f"right {n}", f"half {n}"], "pos_scores": [0.0, 0.97, 0.6]}
    for n in range(9)
]


@pytest.mark.parametrize(("options", "expected"), [({}, {"right", "half"}), ({"positive_score": 0.9}, {"right"})])
def test_grades_decide_which_candidates_are_positives(tmp_path, options, expected):
    data = embed_module_over(tmp_path, CANDIDATES, train_group_size=2, **options)
    words = [data.tokenizer.decode(ids[1:2]) for ids in unpadded(data.batch_at(0)["passage"])]
    assert (set(words[::2]), set(words[1::2])) == (expected, {"wrong", "right", "half"} - expected)
    assert "low in pos_scores are negatives" in json.dumps(data.report()["inputs"])


@pytest.mark.parametrize(("rows", "options"), [(embed_rows(1) + CANDIDATES, {}), (CANDIDATES, {"encoding_version": 1})])
def test_low_candidates_that_stay_positives_are_warned_of(tmp_path, rows, options):
    with pytest.warns(ldata.DataWarning, match="far below the best in pos_scores"):
        embed_module_over(tmp_path, rows, **options).batch_at(0)
