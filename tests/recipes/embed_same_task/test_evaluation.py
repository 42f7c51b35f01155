"""Metrics against trec_eval and SciPy, and exports against sentence-transformers."""

import json
import os
import random
import time
import tracemalloc
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import ldata
from ldata import evaluate, stores
from ldata.common.cache_layout import derived_paths, store_folders
from ldata.modeling.ranking import score_rankings, spearman
from ldata.recipes.embed_same_task import texts
from ldata.recipes.embed_same_task.evaluation import sets as set_reading
from ldata.recipes.embed_same_task.evaluation.run_files import RunFiles
from ldata.recipes.embed_same_task.evaluation.sets import EvaluationSet
from tests.ranks import run_on_two_ranks
from tests.support import BYTE_BPE, WORDS, embed_module, embed_rows, final_weights, metrics_of, write_rows


def trec_eval(scores, grades):
    """`scores[query][document]`; `grades[query]` by document."""
    qrels = {str(query): {str(key): grade for key, grade in own.items()} for query, own in enumerate(grades)}

    def mean(measure, depth=None):
        run = {
            str(q): {str(key): own[key] for key in sorted(own, key=own.get, reverse=True)[:depth]}
            for q, own in enumerate(scores)
        }
        results = pytrec_eval.RelevanceEvaluator(qrels, {measure}).evaluate(run)
        return np.mean([next(iter(values.values())) for values in results.values()])

    recalls = {f"recall@{depth}": mean(f"recall.{depth}") for depth in (10, 100)}
    return {"ndcg@10": mean("ndcg_cut.10"), "mrr@10": mean("recip_rank", 10), **recalls}


@given(
    grades=st.lists(st.dictionaries(st.integers(0, 129), st.integers(1, 3), min_size=1), min_size=1, max_size=5),
    seed=st.integers(),
)
def test_rankings_score_as_in_trec_eval(grades, seed):
    rng = random.Random(seed)
    rankings = [rng.sample(range(130), 110) for _ in grades]
    scores = [{document: -float(rank) for rank, document in enumerate(ranking)} for ranking in rankings]
    assert score_rankings(rankings, grades) == pytest.approx(trec_eval(scores, grades))


TREC_NAMES = {"ndcg": "ndcg_cut", "map": "map_cut", "recall": "recall", "precision": "P", "success": "success"}


def in_trec_eval(qrels, run, metric):
    """Returns the metric for each query."""
    measure, cutoff = metric.split("@")
    results = pytrec_eval.RelevanceEvaluator(qrels, {f"{TREC_NAMES[measure]}.{cutoff}"}).evaluate(run)
    return {query: next(iter(values.values())) for query, values in results.items()}


@given(
    grades=st.dictionaries(st.integers(0, 29), st.integers(1, 3), min_size=1),
    ranking=st.permutations(range(25)),
    cutoff=st.integers(1, 30),
)
def test_every_measure_at_any_cut_off_is_trec_evals(grades, ranking, cutoff):
    qrels = {"q": {str(document): grade for document, grade in grades.items()}}
    run = {"q": {str(document): -float(rank) for rank, document in enumerate(ranking)}}
    metrics = [f"{measure}@{cutoff}" for measure in TREC_NAMES]
    expected = {metric: in_trec_eval(qrels, run, metric)["q"] for metric in metrics}
    assert score_rankings([ranking], [grades], metrics) == pytest.approx(expected)


@pytest.mark.parametrize("metrics", ["ndcg@10", [], ["ndcg"], ["ndcg@0"], ["f1@3"], [10]])
def test_an_unknown_metric_is_refused(metrics):
    with pytest.raises(ldata.UserError, match=r"data.retrieval_metrics is .*such as \[ndcg@10,map@100\]"):
        embed_module(embed_rows(2), retrieval_metrics=metrics)
    with pytest.raises(ldata.UserError, match="metrics is"):
        score_rankings([[0]], [{0: 1}], metrics)


@given(pairs=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4))))
def test_spearman_with_ties(pairs):
    first, second = np.array([(0, 0), (1, 1), *pairs]).T
    assert spearman(first, second) == pytest.approx(spearmanr(first, second).statistic, abs=1e-12)


def phrases(count, seed):
    rng = random.Random(seed)
    return [" ".join([*rng.choices(WORDS, k=rng.randint(2, 7)), str(index)]) for index in range(count)]


DOCUMENTS, QUERIES = phrases(300, 0), phrases(12, 1)
GRADES = [{7 * index: 2, 7 * index + 150: 1} for index in range(12)]
EXAMPLES = [("red river", "a stream"), ("blue stone", "a gem")]


@pytest.fixture
def sets(tmp_path):
    """A BEIR folder whose corpus fills two blocks, scored pairs, labelled texts and examples."""
    write_rows(tmp_path / "beir/corpus.jsonl", [{"_id": index, "text": text} for index, text in enumerate(DOCUMENTS)])
    write_rows(tmp_path / "beir/queries.jsonl", [{"_id": index, "text": text} for index, text in enumerate(QUERIES)])
    qrels = [
        {"query-id": query, "corpus-id": key, "score": grade}
        for query, own in enumerate(GRADES)
        for key, grade in own.items()
    ]
    write_rows(tmp_path / "beir/qrels/test.jsonl", qrels)
    write_rows(tmp_path / "beir/qrels/train.jsonl", qrels[:1])
    write_rows(
        tmp_path / "sts.jsonl",
        [{"sentence1": q, "sentence2": DOCUMENTS[i], "score": i % 5 * 20} for i, q in enumerate(QUERIES)],
    )
    write_rows(
        tmp_path / "intents.jsonl", [{"text": text, "label": WORDS[index % 3]} for index, text in enumerate(QUERIES)]
    )
    write_rows(tmp_path / "examples.jsonl", [{"query": query, "pos": answer} for query, answer in EXAMPLES])
    return [
        *[
            "data.eval.beir=beir",
            "data.eval.beir.split=test",
            "data.eval.beir.prompt=Find it.",
            "data.eval.beir.examples=examples.jsonl",
        ],
        *["data.eval.sts=sts.jsonl", "data.eval.intents=intents.jsonl"],
    ]


@pytest.fixture
def settings(tmp_path, tiny_model):
    write_rows(tmp_path / "data/train.jsonl", embed_rows(8))
    write_rows(tmp_path / "data/dev.jsonl", embed_rows(6, tag="dev"))
    return [
        *["data=embed_same_task", "data.source.path=data", f"model.name={tiny_model()}", "data.train_group_size=3"],
        *["data.collator.max_examples=2", "data.sampler.batch_size=4", "optimizer.warmup=0"],
    ]


def retrieval(embedder, queries, documents, grades, examples=()):
    scores = embedder.embed_queries(queries, "Find it.", examples) @ embedder.embed_passages(documents).T
    return trec_eval([dict(enumerate(row)) for row in scores.tolist()], grades)


def noting_preparations(**options):
    """Stands in for the data module in a rank, and adds a line to the file `diary` for each set that it tokenises."""
    tokenize = EvaluationSet._tokenize

    def slowly(self, *arguments):
        with Path("diary").open("a") as file:
            file.write(f"{self.name}\n")
        time.sleep(0.2)  # so that the other rank comes meanwhile
        return tokenize(self, *arguments)

    EvaluationSet._tokenize = slowly
    return ldata.EmbedSameTaskDataModule(**options)


def test_a_run_logs_what_its_export_scores_on_any_number_of_ranks(command, settings, sets, tmp_path):
    assert command(*settings, *sets, "output_dir=run")[0] == 0
    embedder, expected = ldata.Embedder.load(tmp_path / "run/export"), {}
    held_out, trained = embed_rows(6, tag="dev"), [(row["query"], row["pos"][0]) for row in embed_rows(8)[:2]]
    own = [row["query"] for row in held_out], [text for row in held_out for text in row["pos"] + row["neg"][:2]]
    for name, arguments, examples in (
        ("beir", (QUERIES, DOCUMENTS, GRADES), EXAMPLES),
        ("data", (*own, [{3 * i: 1} for i in range(6)]), trained),
    ):
        expected |= {f"{name}/{key}": value for key, value in retrieval(embedder, *arguments).items()}
        expected |= {
            f"{name}/with_examples/{key}": value for key, value in retrieval(embedder, *arguments, examples).items()
        }
    queries, passages = embedder.embed_passages(QUERIES), embedder.embed_passages(DOCUMENTS[:12])
    expected["sts/spearman"] = spearmanr((queries * passages).sum(dim=1), np.arange(12) % 5).statistic
    nearest = (queries @ embedder.embed_passages(WORDS[:3]).T).argmax(dim=1)
    expected["intents/class_accuracy"] = (nearest == torch.arange(12) % 3).float().mean().item()
    expected["ndcg@10"] = (expected["beir/ndcg@10"] + expected["data/ndcg@10"]) / 2
    logged = metrics_of(tmp_path / "run")
    assert {name: logged[f"val/{name}"] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert logged["val/data/ndcg@10"] != logged["val/data/with_examples/ndcg@10"]

    settings += ["data.cache_dir=empty", f"data._target_={__name__}.noting_preparations"]
    run_on_two_ranks("evaluate", *settings, *sets, "model.name=run/export", "data.source.path=unread", "output_dir=two")
    assert sorted((tmp_path / "diary").read_text().split()) == ["beir", "intents", "sts"]  # each by one rank for both
    of_sets = {name: value for name, value in logged.items() if name.startswith(("val/beir", "val/sts", "val/intents"))}
    assert {name: metrics_of(tmp_path / "two")[name] for name in of_sets} == of_sets


def test_trec_eval_gives_the_logged_figures_from_the_run_files(command, settings, sets, tmp_path):
    write_rows(tmp_path / "spaced/corpus.jsonl", [{"_id": f"doc {n}%", "text": DOCUMENTS[n]} for n in range(9)])
    write_rows(tmp_path / "spaced/queries.jsonl", [{"_id": "q a", "text": QUERIES[0]}])
    write_rows(tmp_path / "spaced/qrels/test.jsonl", [{"query-id": "q a", "corpus-id": "doc 3%", "score": 1}])
    metrics = ["ndcg@3", "map@200", "precision@50"]
    options = [f"data.retrieval_metrics=[{','.join(metrics)}]", "model.rankings_dir=ranks", "data.eval.spaced=spaced"]
    assert command(*settings, *sets, *options, "output_dir=run")[0] == 0
    logged = metrics_of(tmp_path / "run")
    assert "val/beir/ndcg@10" not in logged
    for name in ("beir", "beir/with_examples", "data", "spaced"):
        folder = tmp_path / "ranks/validation" / name
        qrels = pytrec_eval.parse_qrel((folder / "qrels.trec").read_text().splitlines())
        run = pytrec_eval.parse_run((folder / "run.trec").read_text().splitlines())
        of_queries = list(map(json.loads, (folder / "queries.jsonl").read_text().splitlines()))
        for metric in metrics:
            expected = in_trec_eval(qrels, run, metric)
            assert {query["query_id"]: query[metric] for query in of_queries} == pytest.approx(expected)
            assert logged[f"val/{name}/{metric}"] == pytest.approx(np.mean(list(expected.values())), abs=1e-6)
        if name == "beir":
            assert qrels == {str(n): {str(key): grade for key, grade in own.items()} for n, own in enumerate(GRADES)}
            assert {len(found) for found in run.values()} == {200}
    assert qrels == {"q%20a": {"doc%203%25": 1}}


def test_fractional_grades_in_run_files_are_warned_of(tmp_path):
    with pytest.warns(ldata.DataWarning, match="fractional grades"):
        RunFiles(tmp_path).write("", ["q"], ["d"], [{0: 0.3}], [{0: 0.9}], [{"ndcg@10": 1.0}])
    assert (tmp_path / "qrels.trec").read_text() == "q 0 d 0.9\n"


def test_a_cross_encoder_as_the_model_is_warned_of(tiny_model, tmp_path):
    transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model()).save_pretrained(tmp_path)
    with pytest.warns(ldata.DataWarning, match="is a cross-encoder.*head is dropped"):
        ldata.EmbedObjective(tmp_path, embed_module(embed_rows(2)))


def test_the_best_weights_are_exported_and_patience_stops_a_resumed_run(command, settings, sets, tmp_path):
    settings += ["data.eval.sts=sts.jsonl", "data.source.path=data/train.jsonl", "data/split=none", "model.lr=0.03"]
    settings += ["optimizer.schedule=constant", "monitor=val/sts/spearman", "patience=2", "logger=csv", "resume=auto"]
    assert command(*settings, "output_dir=whole", "trainer.max_epochs=30")[0] == 0
    header, *lines = (
        line.split(",") for line in (tmp_path / "whole/csv/version_0/metrics.csv").read_text().splitlines()
    )
    *history, exported = [float(value) for line in lines if (value := line[header.index("val/sts/spearman")])]
    metrics = metrics_of(tmp_path / "whole")
    assert (history.index(max(history)), exported) == (len(history) - 3, max(history))
    assert (metrics["step"], metrics["best_step"]) == (2 * len(history), 2 * len(history) - 4)
    assert command(*settings[:-4], "model.name=whole/export", "output_dir=again", main=evaluate.main)[0] == 0
    assert metrics_of(tmp_path / "again")["val/sts/spearman"] == metrics["val/sts/spearman"]

    for epochs in (len(history) - 1, 30, 30):
        assert command(*settings, "output_dir=resumed", f"trainer.max_epochs={epochs}")[0] == 0
    torch.testing.assert_close(final_weights(tmp_path / "resumed"), final_weights(tmp_path / "whole"))


def test_an_extended_run_keeps_the_best_that_its_closing_validation_found(command, settings, tmp_path):
    settings += ["monitor=val/loss", "model.lr=0", "resume=auto", "output_dir=run"]
    assert [command(*settings, f"trainer.max_steps={steps}")[0] for steps in (1, 3, 4)] == [0] * 3
    assert (
        metrics_of(tmp_path / "run")["best_step"]
        == json.loads((tmp_path / "run/checkpoints/best.json").read_text())["step"]
        == 1
    )


def test_a_querys_own_text_is_not_ranked_and_a_missing_instruction_is_pointed_out(command, settings, tmp_path):
    pairs = [("red", "green"), ("green", "red"), ("blue", "stone"), ("stone", "blue")]
    write_rows(tmp_path / "bare.jsonl", [{"query": query, "pos": text} for query, text in pairs])
    write_rows(
        tmp_path / "data/dev.jsonl", [{"query": query, "pos": text, "prompt": "Find it."} for query, text in pairs]
    )
    with pytest.warns(ldata.DataWarning, match="data.eval.bare has none"):
        assert (
            command(*settings, "data.eval.same=data/dev.jsonl", "data.eval.bare=bare.jsonl", "output_dir=run")[0] == 0
        )
    metrics = metrics_of(tmp_path / "run")
    assert metrics["val/data/mrr@10"] == metrics["val/same/mrr@10"] >= 1 / 3
    batch = embed_module(tmp_path / "data/dev.jsonl", sampler=ldata.SequentialSampler()).batch_at(0)
    assert batch["passage_ids"][1] in batch["known_positives"][0]


def test_mistakes(command, settings, sets):
    for override, message in {
        "data.eval.x=beir": "Choose one with data.eval.x.split",
        "data.eval.x=absent.jsonl": "data.eval.x.path: nothing is at",
        "data.eval.x=sts.jsonl data.eval.x.examples=examples.jsonl": "need an instruction",
        "data.eval.x.promt=a": "Give it a path",
        "monitor=val/ndcg": "val/data/ndcg@10",
        "monitor=val/loss data/split=none": "needs a validation",
        "patience=2": "Set monitor",
        "monitor=val/loss trainer.enable_checkpointing=false": "Remove one",
        "data.eval=sts.jsonl": "Give this one a name",
        "data.eval.x=sts.jsonl data.eval.x.split=test": "has the splits []",
    }.items():
        status, output = command(*settings, *override.split())
        assert (status, message in output) == (2, True), output


def load_set(entry, **options):
    """Returns the benchmark of an entry of `data.eval`."""
    data = embed_module(embed_rows(2), eval={"x": entry}, **options)
    [only] = data.retrieval_options().sets
    return only.load(data.text_encoder(), data.cache_dir)


def as_lists(ids):
    return [row.tolist() for row in ids], getattr(ids, "prompt_lengths", np.empty(0)).tolist()


@pytest.fixture
def preparations(monkeypatch):
    """Gets an item each time that a set is read and tokenised."""
    calls, tokenize = [], EvaluationSet._tokenize
    monkeypatch.setattr(EvaluationSet, "_tokenize", lambda *arguments: calls.append(1) or tokenize(*arguments))
    return calls


@pytest.mark.parametrize("options", [{}, {"passage_prefix": "Text: ", "query_prefix": "Q: ", "include_prompt": False}])
def test_a_kept_corpus_has_the_ids_of_all_texts_tokenised_at_once(options, sets, tmp_path, preparations, monkeypatch):
    corpus = [*DOCUMENTS[:-2], QUERIES[3], "né 😀"]
    write_rows(tmp_path / "beir/corpus.jsonl", [{"_id": index, "text": text} for index, text in enumerate(corpus)])
    expected = embed_module(embed_rows(2), **options).text_encoder().passages(corpus)
    monkeypatch.setattr(texts, "_TEXTS_AT_ONCE", 7)
    monkeypatch.setattr(set_reading, "_PASSAGES_AT_ONCE", 11)
    unwritable = tmp_path / "sts.jsonl/cache"
    for cache_dir, prepared_so_far in ((None, 1), (None, 1), (unwritable, 2)):
        found = load_set({"path": tmp_path / "beir", "split": "test"}, cache_dir=cache_dir, **options)
        assert len(preparations) == prepared_so_far
        assert as_lists(found.corpus) == as_lists(expected)
        assert (found.grades, list(found.document_ids)) == (GRADES, list(map(str, range(300))))
        assert found.itself == [298 if query == 3 else -1 for query in range(12)]


def test_a_set_is_prepared_again_when_anything_changes_that_it_depends_on(sets, tmp_path, preparations):
    rows = [{"query": query, "pos": text, "other": "a"} for query, text in zip(QUERIES, DOCUMENTS, strict=False)]
    path, examples = write_rows(tmp_path / "pairs.jsonl", rows), tmp_path / "examples.jsonl"

    def is_prepared(entry=(), **options):
        preparations.clear()
        load_set({"path": path, "prompt": "Find it.", **dict(entry)}, **options)
        return bool(preparations)

    assert is_prepared()
    assert not is_prepared(seed=1, retrieval_metrics=["map@3"], collator=ldata.InContextCollator(shuffle_ratio=0.5))
    entries = [{"prompt": "Seek."}, {"columns": {"pos": "other"}}, {"on_bad_row": "skip"}, {"positive_score": 2}]
    assert all(map(is_prepared, entries))
    assert is_prepared(tokenizer=BYTE_BPE)
    assert is_prepared(passage_prefix="Text: ")
    assert is_prepared(collator=ldata.InContextCollator(passage_max_len=5))
    assert is_prepared({"examples": examples})
    assert not is_prepared({"examples": examples})
    assert is_prepared({"examples": examples}, collator=ldata.InContextCollator(example_query_max_len=20))
    write_rows(examples, rows[:1])
    assert is_prepared({"examples": examples})
    write_rows(path, rows[1:])
    assert is_prepared()


def test_a_kept_set_warns_and_fails_as_it_did_when_it_was_read(tmp_path, preparations):
    path = write_rows(tmp_path / "pairs.jsonl", [{"query": "a", "pos": "b"}, {"query": "c", "pos": []}])
    for _ in range(2):
        with pytest.warns(ldata.DataWarning, match=r"1 rows are left out \(first: .*pairs.jsonl, line 2"):
            load_set({"path": path, "on_bad_row": "skip"})
    assert len(preparations) == 1
    with pytest.raises(ldata.UserError, match=r"line 2.*data.eval.x.on_bad_row=skip"):
        load_set(path)


def test_a_set_that_changes_while_it_is_read_is_not_kept(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "pairs.jsonl", [{"query": "a", "pos": "b"}])
    tokenize = EvaluationSet._tokenize

    def change_first(*arguments):
        write_rows(path, [{"query": "a", "pos": "another"}])
        return tokenize(*arguments)

    monkeypatch.setattr(EvaluationSet, "_tokenize", change_first)
    with pytest.raises(ldata.UserError, match="changed while it was being read"):
        load_set(path)
    assert not list(Path(os.environ["LDATA_CACHE"]).glob("**/*.arrow"))


def test_kept_sets_are_listed_checked_and_removed(sets, tmp_path, capsys):
    cache = Path(os.environ["LDATA_CACHE"])
    for name in ("sts.jsonl", "intents.jsonl"):
        load_set(tmp_path / name)
    for file in cache.glob("stores/**/*"):
        os.utime(file, (time.time() - 10 * 24 * 3600,) * 2)
    load_set(tmp_path / "sts.jsonl")
    assert stores.main(["remove", "--unused-for", "5"]) == stores.main(["check"]) == 0
    [store] = store_folders(cache)
    [file] = derived_paths(store)
    assert stores.main(["list"]) == 0
    used = date.fromtimestamp(file.stat().st_mtime)
    assert f"used {used}  evaluation set {tmp_path / 'sts.jsonl'}" in capsys.readouterr().out
    file.write_bytes(file.read_bytes().replace(b"first_prompt", b"first_prompT"))
    assert stores.main(["check"]) == 1
    assert len(load_set(tmp_path / "sts.jsonl").seconds) == 12


def test_memory_for_preparing_does_not_grow_with_the_corpus(sets, tmp_path, monkeypatch):
    """tracemalloc sees Python's and NumPy's memory, and so any list of texts or ids."""
    monkeypatch.setattr("ldata.sources.inputs.PART_BYTES", 1 << 16)
    monkeypatch.setattr(texts, "_TEXTS_AT_ONCE", 16)
    monkeypatch.setattr(set_reading, "_PASSAGES_AT_ONCE", 16)
    write_rows(tmp_path / "beir/qrels/test.jsonl", [{"query-id": 0, "corpus-id": 0, "score": 1}])
    peaks = []
    for count in (8, 150, 600):  # the first fills what is cached
        write_rows(tmp_path / "beir/corpus.jsonl", ({"_id": n, "text": f"{n} {'x' * 8000}"} for n in range(count)))
        tracemalloc.start()
        load_set({"path": tmp_path / "beir", "split": "test"})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 450 * 8000 / 4


TEXTS = ["red river", "A stone, and a cloud!", "long " * 200]


def assert_same_in_sentence_transformers(folder, task, prompt):
    from sentence_transformers import SentenceTransformer

    ours, theirs = ldata.Embedder.load(folder), SentenceTransformer(str(folder), device="cpu")
    queries, passages = ours.embed_queries(TEXTS, prompt), ours.embed_passages(TEXTS)
    found = [theirs.encode_query(TEXTS), theirs.encode_query(TEXTS, prompt_name=task), theirs.encode_document(TEXTS)]
    torch.testing.assert_close(list(map(torch.from_numpy, found)), [queries, queries, passages], rtol=0, atol=1e-5)
    assert theirs.similarity_fn_name == (
        "cosine" if json.loads((folder / "ldata.json").read_text())["normalized"] else "dot"
    )


@pytest.mark.parametrize(
    ("architecture", "data", "model"),
    [
        ("bert", {}, {"sentence_pooling_method": "cls"}),
        ("bert", {"use_prompts": False}, {"normalized": False}),
        (
            "bert",
            {
                "query_instruction_format": "{} {}",
                "icl_suffix_str": "",
                "passage_instruction_for_retrieval": "passage: ",
            },
            {},
        ),
        (
            "roberta",
            {
                "use_special_tokens": False,
                "passage_instruction_for_retrieval": "Text",
                "passage_instruction_format": '{}: "{}"',
            },
            {},
        ),
        ("chat", {"use_prompts": False}, {}),
    ],
)
def test_sentence_transformers_gives_the_same_embeddings(tmp_path, tiny_model, architecture, data, model):
    collator = ldata.ContrastiveCollator(query_max_len=40, passage_max_len=60)
    module = ldata.EmbedSameTaskDataModule(embed_rows(4), tiny_model(architecture), collator=collator, **data)
    ldata.EmbedObjective(tiny_model(architecture), module, **model).export(tmp_path)
    assert_same_in_sentence_transformers(tmp_path, "data", "Find it.")


def test_bge_en_icl_trains_its_markers_and_its_merged_export_loads_there_too(command, tmp_path):
    write_rows(tmp_path / "nq.jsonl", embed_rows(2, negatives=1, scores=True))
    settings = ["experiment=bge_en_icl", f"model.name={BYTE_BPE}", "data.source.path=nq.jsonl", "data/split=none"]
    settings += ["data.sampler.batch_size=2", "data.collator.query_max_len=96", "data.collator.passage_max_len=32"]
    settings += ["trainer.precision=32-true", "model.lora.frozen_dtype=float32", "model.micro_batch_tokens=1000"]
    status, output = command(*settings, "optimizer.warmup=0", "model.lr=1e-3", "output_dir=run")
    assert status == 0, output
    checkpoint = torch.load(tmp_path / "run/checkpoints/last.ckpt")
    [markers] = [weight for name, weight in checkpoint["state_dict"].items() if "trainable_tokens" in name]
    [moments] = [
        state["exp_avg"]
        for state in checkpoint["optimizer_states"][0]["state"].values()
        if state["exp_avg"].shape == markers.shape
    ]
    assert moments.any(dim=1).tolist() == [True] * 3
    exported = ldata.Embedder.load(tmp_path / "run/export")._encoder.model.get_input_embeddings().weight
    torch.testing.assert_close(exported[-3:], markers)
    assert_same_in_sentence_transformers(tmp_path / "run/export", "nq", "Find it.")
