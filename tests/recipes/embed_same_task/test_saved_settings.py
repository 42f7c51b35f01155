"""A base model's prompts, lengths, tokenizer and similarity go in as they are, by sentence-transformers' results."""

import dataclasses
import json
import shutil

import pytest
import torch
import yaml
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, modules

import ldata
from ldata import evaluate, export, mine
from tests.support import embed_rows, epoch_of, final_weights, metrics_of, quiet_trainer, unpadded, write_rows

TEXTS = ["A", "The Cat sat on the MAT?", "two words ", "On and on, " * 120 + "to the end"]
PROMPTS = {"query": "Search for: ", "document": "Found: ", "clustering": "Group: "}
WITH_DEFAULT = {"prompts": PROMPTS, "default_prompt_name": "clustering"}
NO_PROMPT = {"include_prompt": False}
BASES = {
    "prompts": {"model": WITH_DEFAULT},
    "a special token in a prompt": {"model": {"prompts": {"query": "[MASK] "}}},
    "lower case": {"architecture": "roberta", "transformer": {"do_lower_case": True}},
    "a short length": {"transformer": {"max_seq_length": 20}},
    "two lengths": {"transformer": {"query_length": 8, "document_length": 300, "max_seq_length": 300}},
    "cut on the left": {"model": {"prompts": PROMPTS}, "transformer": {"max_seq_length": 20}, "cuts": "left"},
    "a tokenizer's argument": {
        "architecture": "roberta",
        "transformer": {"tokenizer_args": {"add_prefix_space": True}},
    },
    "no end token": {"architecture": "distilgpt2", "mode": "weightedmean", "model": {"prompts": PROMPTS}},
    "not normalised": {"normalize": False},
    "dot": {"normalize": False, "model": {"similarity_fn_name": "dot"}},
    "euclidean": {"normalize": False, "model": {"similarity_fn_name": "euclidean"}},
    "manhattan": {"model": {"similarity_fn_name": "manhattan"}},
    "truncated": {"model": {"truncate_dim": 6}},
    "prompt not pooled": {"model": WITH_DEFAULT, "pooling": NO_PROMPT},
    "prompt not pooled, in bytes": {
        "architecture": "roberta",
        "mode": ["cls", "max", "weightedmean", "lasttoken"],
        "model": {"prompts": PROMPTS},
        "pooling": NO_PROMPT,
    },
}


@pytest.fixture
def save_base(tiny_model, tmp_path):
    def save(architecture="bert", mode="mean", normalize=True, cuts="right", transformer=(), pooling=(), model=()):
        parts = [modules.Transformer(str(tiny_model(architecture))), modules.Pooling(16, mode, **dict(pooling))]
        parts[0].tokenizer.pad_token = parts[0].tokenizer.pad_token or parts[0].tokenizer.eos_token
        base = SentenceTransformer(modules=parts + [modules.Normalize()] * normalize, device="cpu", **dict(model))
        base.save(str(tmp_path / "base"), create_model_card=False)
        update_json(tmp_path / "base/sentence_bert_config.json", transformer)
        update_json(tmp_path / "base/tokenizer_config.json", {"truncation_side": cuts})
        return tmp_path / "base"

    return save


def update_json(path, values):
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(values)))


def peer(folder):
    return SentenceTransformer(str(folder), device="cpu")


def data_for(folder, rows=None, **options):
    rows = rows or [{"query": text, "pos": text} for text in TEXTS]
    return ldata.EmbedSameTaskDataModule(
        rows, folder, split=ldata.NoSplit(), sampler=ldata.SequentialSampler(), **options
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=1e-5, rtol=0)


class Recording(ldata.EmbedObjective):
    @ldata.hook
    def loss_per_query(self, embedded):
        self.seen = embedded
        return embedded.scores.loss


@pytest.mark.parametrize("name", BASES)
def test_training_and_two_generations_of_exports_embed_as_the_base(save_base, tmp_path, name):
    folder = save_base(**BASES[name])
    base = peer(folder)
    queries, passages = (
        base.encode_query(TEXTS, convert_to_tensor=True),
        base.encode_document(TEXTS, convert_to_tensor=True),
    )
    for generation in ("first", "second"):
        data = data_for(folder)
        objective = Recording(folder, data, micro_batch_tokens=300).eval()
        with torch.no_grad():
            objective.evaluate(data.batch_at(0))
        scale = torch.nn.functional.normalize if name != "dot" else torch.clone
        assert_equal(objective.seen.queries, scale(queries))
        assert_equal(objective.seen.positives, scale(passages))
        folder = tmp_path / generation
        objective.export(folder)

    ours, theirs = ldata.Embedder.load(folder), peer(folder)
    assert_equal(ours.embed_queries(TEXTS), queries)
    assert_equal(ours.embed_passages(TEXTS), passages)
    assert_equal(ours.similarity(queries, passages), base.similarity(queries, passages))
    assert_equal(theirs.encode_query(TEXTS), queries)
    assert_equal(theirs.encode_document(TEXTS), passages)
    assert_equal(theirs.encode(TEXTS), base.encode(TEXTS))
    assert theirs.similarity_fn_name == base.similarity_fn_name
    assert base.prompts.items() <= theirs.prompts.items()


@pytest.mark.parametrize("name", ["prompt not pooled", "dot", "euclidean", "truncated"])
def test_evaluation_gives_the_figures_of_sentence_transformers(save_base, command, tmp_path, name):
    folder, rows = save_base(**BASES[name]), embed_rows(30, negatives=0, prompt=None)
    pairs = [{"sentence1": row["query"], "sentence2": row["pos"][0], "score": n % 6} for n, row in enumerate(rows)]
    sets = [
        f"data.eval.{key}={write_rows(tmp_path / f'{key}.jsonl', value)}"
        for key, value in (("qa", rows), ("sts", pairs))
    ]
    status, output = command(
        "+data=embed_same_task", f"model.name={folder}", *sets, "output_dir=run", main=evaluate.main
    )
    assert (status, f"From {folder}: " in output) == (0, True)

    retrieval = evaluation.InformationRetrievalEvaluator(
        {str(n): row["query"] for n, row in enumerate(rows)},
        {f"d{n}": row["pos"][0] for n, row in enumerate(rows)},
        {str(n): {f"d{n}"} for n in range(len(rows))},
    )
    similarity = evaluation.EmbeddingSimilarityEvaluator(*zip(*(pair.values() for pair in pairs), strict=True))
    for evaluator, metric in ((retrieval, "val/qa/ndcg@10"), (similarity, "val/sts/spearman")):
        expected = evaluator(peer(folder))[evaluator.primary_metric]
        assert metrics_of(tmp_path / "run")[metric] == pytest.approx(expected, abs=1e-5)


def test_mining_ranks_as_the_base_does(save_base, command, tmp_path):
    folder = save_base(normalize=False, model={"prompts": PROMPTS, "similarity_fn_name": "euclidean"})
    rows = embed_rows(12, negatives=0, prompt=None)
    settings = [f"data.source.path={write_rows(tmp_path / 'rows.jsonl', rows)}", "data/split=none", "mine.margin=null"]
    settings += [f"model.name={folder}", "mine.output=mined.jsonl", "mine.negatives=3"]
    status, output = command(*settings, main=mine.main, choices=mine.CHOICES)
    assert (status, 'query_prefix="Search for: "' in output) == (0, True)
    base, passages = peer(folder), [row["pos"][0] for row in rows]
    scores = base.similarity(base.encode_query([row["query"] for row in rows]), base.encode_document(passages))
    expected = [[passages[n] for n in top] for top in scores.fill_diagonal_(-torch.inf).topk(3).indices.tolist()]
    assert [json.loads(line)["neg"] for line in (tmp_path / "mined.jsonl").read_text().splitlines()] == expected


def texts_in(data):
    batch = data.batch_at(0)
    decode = data.tokenizer.pretrained.decode
    return [decode(unpadded(batch[side])[0][1:-1]) for side in ("query", "passage")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["search for : a b c", "found : d"]),
        ({"query_prefix": "", "passage_prefix": "Text: "}, ["a b c", "text : d"]),
        ({"query_instruction_for_retrieval": "Ask:"}, ["ask : a b c", "found : d"]),
        ({"query_instruction_format": "{} | {}"}, ["a b c", "found : d"]),
        ({"tasks": {"rows": {"prompt": "Own: "}}}, ["own : a b c", "found : d"]),
        ({"tasks": {"rows": {"prompt": "Own: "}}, "use_prompts": False}, ["search for : a b c", "found : d"]),
        ({"tasks": {"rows": {"type": "symmetric_sts"}}}, ["group : a b c", "group : d"]),
        ({"collator": ldata.ContrastiveCollator(query_max_len=6)}, ["search for : a", "found : d"]),
        ({"encoding_version": 1}, ["a b c", "d"]),
    ],
)
def test_the_users_own_setting_wins(save_base, tmp_path, options, expected):
    source = write_rows(tmp_path / "rows.jsonl", [{"query": "a b c", "pos": "d"}, {"query": "e", "pos": "f"}])
    assert texts_in(data_for(save_base(model=WITH_DEFAULT), source, **options)) == expected


def test_a_length_or_flag_that_equals_the_default_wins_too_and_the_summary_says_so(save_base, command, tmp_path):
    folder = save_base(normalize=False, model={"prompts": PROMPTS, "similarity_fn_name": "dot"})
    settings = ["+data=embed_same_task", f"model.name={folder}", "data.use_prompts=false", "trainer.max_steps=1"]
    _, output = command(*settings, "data.collator.passage_max_len=256", "model.normalized=true", "output_dir=run")
    assert f'From {folder}: query_prefix="Search for: ", passage_prefix="Found: ", collator.query_max_len=512' in output
    assert f"Your options replace these of {folder}: collator.passage_max_len=512" in output
    assert f"mean pooling (from {folder}); cosine similarity, unit length (model.normalized)" in output
    exported = peer(tmp_path / "run/export")
    assert (exported[0].document_length, exported.similarity_fn_name) == (256, "cosine")


def test_an_export_brings_its_template_and_lengths(tiny_model, tmp_path):
    rows = embed_rows(6)
    options = {"use_special_tokens": False, "passage_instruction_for_retrieval": "Text:", "icl_suffix_str": " Answer:"}
    collator = ldata.InContextCollator(query_max_len=90, passage_max_len=9, example_passage_max_len=2)
    first = data_for(tiny_model("llama"), rows, collator=collator, **options)
    ldata.EmbedObjective(tiny_model("llama"), first).export(tmp_path / "export")
    second = data_for(tmp_path / "export", rows)
    for side in ("query", "passage"):
        assert unpadded(second.batch_at(0)[side]) == unpadded(first.batch_at(0)[side])
    with_markers = data_for(tmp_path / "export", rows, use_special_tokens=True)
    assert "<response>" in with_markers.tokenizer.decode(unpadded(with_markers.batch_at(0)["query"])[0])


def test_a_checkpoint_of_the_first_encoding_resumes_and_exports_with_its_template(save_base, command, tmp_path):
    folder = save_base(normalize=False, model={"prompts": PROMPTS, "similarity_fn_name": "dot"})
    source = write_rows(tmp_path / "rows.jsonl", embed_rows(16, prompt=None))
    settings = ["+data=embed_same_task", f"model.name={folder}", f"data.source.path={source}", "data/split=none"]
    settings += ["data.sampler.batch_size=4", "optimizer.schedule=constant", "optimizer.warmup=0", "model.lr=0.01"]
    assert command(*settings, "data.encoding_version=1", "output_dir=whole")[0] == 0
    assert command(*settings, "data.encoding_version=1", "output_dir=half", "trainer.max_steps=2")[0] == 0
    with pytest.warns(ldata.DataWarning, match="data.encoding_version=1"):
        assert command(*settings, "output_dir=half", "resume=auto")[0] == 0
    torch.testing.assert_close(final_weights(tmp_path / "half"), final_weights(tmp_path / "whole"))
    assert command(*settings, "init_from=half/checkpoints/last.ckpt", "output_dir=again", main=export.main)[0] == 0
    assert_equal(
        peer(tmp_path / "again/export").encode_document(TEXTS), peer(tmp_path / "whole/export").encode_document(TEXTS)
    )


def test_a_checkpoint_of_the_first_encoding_suits_your_own_trainer_and_a_new_run(save_base, tmp_path):
    folder = save_base(model={"prompts": PROMPTS})
    source = write_rows(tmp_path / "rows.jsonl", embed_rows(8, prompt=None))

    def fit(epochs, checkpoint=None, **options):
        torch.manual_seed(0)
        data = data_for(folder, source, eval={"set": source}, **options)
        objective = ldata.EmbedObjective(folder, data, lr=0.01, optimizer=ldata.SGD(warmup=0, schedule="constant"))
        trainer = quiet_trainer(max_epochs=epochs, num_sanity_val_steps=0)
        trainer.fit(objective, data, ckpt_path=checkpoint)
        return trainer

    fit(1, encoding_version=1).save_checkpoint(tmp_path / "old.ckpt")
    whole, resumed = fit(2, encoding_version=1), fit(2, tmp_path / "old.ckpt")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.callback_metrics["val/ndcg@10"] == whole.callback_metrics["val/ndcg@10"]
    assert not any(ldata.EmbedObjective(folder, data_for(folder)).load_state_dict(whole.model.state_dict()))


def test_the_export_of_a_base_with_prompts_knows_no_markers(save_base, tmp_path):
    folder = save_base(model={"prompts": PROMPTS})
    ldata.EmbedObjective(folder, data_for(folder)).export(tmp_path / "export")
    assert_equal(peer(tmp_path / "export").encode("a <query> tag"), peer(folder).encode("a <query> tag"))


def test_lengths_are_plain_numbers(save_base):
    for collator in (ldata.InContextCollator(), data_for(save_base()).collator):
        assert yaml.safe_load(yaml.safe_dump(dataclasses.asdict(collator))) == dataclasses.asdict(collator)


def test_both_encodings_share_a_store_where_they_agree(save_base):
    folder = save_base(transformer={"max_seq_length": 20})
    first, second = (data_for(folder, embed_rows(4), encoding_version=version) for version in (1, 2))
    assert first.report()["store"] == second.report()["store"]


def test_the_constructor_reads_nothing(save_base, tmp_path):
    data = data_for(tmp_path / "later")
    shutil.move(save_base(transformer={"max_seq_length": 20}), tmp_path / "later")
    assert data.collator.query_max_len == 20


def test_what_is_not_taken_over_is_warned_of(save_base, tiny_model):
    folder = save_base(
        model={"prompts": {"query": "Ask: ", "passage": "Text: "}}, transformer={"config_args": {"a": 1}}
    )
    with pytest.warns(ldata.DataWarning) as caught:
        epoch_of(data_for(folder, embed_rows(4)))
    said = " ".join(str(item.message) for item in caught)
    assert all(words in said for words in ("a prompt named 'passage'", "config_args", "no space parts it"))
    with pytest.warns(ldata.DataWarning, match="are read where the tokenizer is"):
        ldata.EmbedObjective(folder, data_for(tiny_model()))


def test_a_prompt_cannot_be_left_out_beside_a_suffix_or_examples(tiny_model):
    with pytest.raises(ldata.UserError, match="also puts something after it"):
        data_for(tiny_model(), include_prompt=False).batch_at(0)
    collator = ldata.InContextCollator(max_examples=1)
    with pytest.raises(ldata.UserError, match="max_examples=0"):
        data_for(tiny_model(), include_prompt=False, query_prefix="Ask: ", collator=collator).batch_at(0)


@pytest.mark.parametrize("architecture", ["bert", "distilgpt2"])
def test_the_export_for_version_5_has_none_of_the_later_keys(tiny_model, tmp_path, architecture):
    collator = ldata.ContrastiveCollator(query_max_len=20, passage_max_len=40)
    data = data_for(tiny_model(architecture), embed_rows(4), collator=collator, icl_suffix_str="<response>")
    ldata.EmbedObjective(tiny_model(architecture), data, export_sentence_transformers_5=True).export(
        tmp_path / "export"
    )
    folder = tmp_path / "export/sentence_transformers_5"
    assert [set(json.loads(path.read_text())) for path in folder.rglob("sentence_bert_config.json")] == [
        {"max_seq_length"}
    ] * 2
    ours = ldata.Embedder.load(tmp_path / "export")
    assert_equal(peer(folder).encode_query(TEXTS), ours.embed_queries(TEXTS, "Find it."))
    assert_equal(peer(folder).encode_document(TEXTS), ours.embed_passages(TEXTS))


def test_a_suffix_that_version_5_cannot_append_is_refused(tiny_model, tmp_path):
    data = data_for(tiny_model("distilgpt2"), embed_rows(4))
    with pytest.raises(ldata.UserError, match="can merge with a text's last token"):
        ldata.EmbedObjective(tiny_model("distilgpt2"), data, export_sentence_transformers_5=True).export(
            tmp_path / "out"
        )
