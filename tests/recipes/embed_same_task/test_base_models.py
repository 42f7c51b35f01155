"""A sentence-transformers model keeps its modules and can get its prefixes, with that library as the reference."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ldata
from ldata.modeling import POOLING_METHODS, pool, read_pooling
from tests.support import embed_module, embed_rows, final_weights, unpadded, write_rows

WIDTH = 16
TEXTS = ["a", "the cat sat on the mat", "two words", "on and on " * 9]


def dense(inputs, outputs, activation=torch.nn.Tanh, **options):
    return lambda: modules.Dense(inputs, outputs, activation_function=activation(), **options)


HEADS = {
    "max": ("max", []),
    "root": ("mean_sqrt_len_tokens", [dense(WIDTH, 8)]),  # without a layer, normalising would hide the divisor
    "weighted": ("weightedmean", [dense(WIDTH, 8)]),
    "in the order of the flags": (["cls", "max", "mean"], []),
    "in another order": (["lasttoken", "mean"], [dense(2 * WIDTH, 8)]),
    "two layers": ("mean", [dense(WIDTH, 24, torch.nn.Identity, bias=False), dense(24, 8, torch.nn.PReLU)]),
    "residuals": ("cls", [dense(WIDTH, WIDTH, use_residual=True), dense(WIDTH, 8, use_residual=True)]),
}


@pytest.fixture
def save_base(tiny_model, tmp_path):
    def save(mode, layers, architecture="bert", include_prompt=True, **options):
        torch.manual_seed(0)
        pooling = modules.Pooling(WIDTH, mode, include_prompt=include_prompt)
        parts = [modules.Transformer(str(tiny_model(architecture))), pooling, *(make() for make in layers)]
        base = SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu")
        base.save(str(tmp_path / "base"), create_model_card=False, **options)
        return tmp_path / "base"

    return save


def data_for(folder):
    rows = embed_rows(4, negatives=0)
    return ldata.EmbedSameTaskDataModule(rows, folder, split=ldata.NoSplit(), sampler=ldata.SequentialSampler())


def theirs(folder):
    return SentenceTransformer(str(folder), device="cpu").encode_document(TEXTS, convert_to_tensor=True)


def ours(folder):
    return ldata.Embedder.load(folder).embed_passages(TEXTS)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", HEADS)
def test_the_untrained_export_embeds_as_its_base_in_both_libraries(save_base, tmp_path, head):
    base = save_base(*HEADS[head])
    ldata.EmbedObjective(base, data_for(base)).export(tmp_path / "export")
    assert_equal(ours(tmp_path / "export"), theirs(base))
    assert_equal(theirs(tmp_path / "export"), theirs(base))


@pytest.mark.parametrize("head", ["max", "root", "weighted", "residuals"])
def test_the_gradient_is_that_of_sentence_transformers(save_base, head):
    base = save_base(*HEADS[head])
    encoder = ldata.EmbedObjective(base, data_for(base)).encoder.eval()
    peer = SentenceTransformer(str(base), device="cpu").eval()
    rows = peer.tokenizer(TEXTS)["input_ids"]
    ids = ldata.Ragged.from_lengths(np.concatenate(rows), np.array([len(row) for row in rows]))
    total = sum(encoder(part)[:, :3].sum() for part in encoder.cut(ids, None))
    peer_total = peer(peer.preprocess(TEXTS))["sentence_embedding"][:, :3].sum()
    [actual] = torch.autograd.grad(total, encoder.model.get_input_embeddings().weight)
    [expected] = torch.autograd.grad(peer_total, peer[0].auto_model.get_input_embeddings().weight)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(actual[: len(expected)], expected, atol=1e-4, rtol=1e-4)  # ldata has added markers


@pytest.mark.parametrize("method", POOLING_METHODS)
def test_pooling_passes_over_trailing_tokens_and_shares_the_gradient_among_equal_values(method):
    hidden = torch.tensor([[1.0], [1.0], [1.0], [9.0]], requires_grad=True)
    pooled = pool(hidden, torch.tensor([1, 2]), method)
    (-pooled.sum()).backward()
    expected = [1, 2**0.5] if method == "mean_sqrt_len" else [1, 1]
    assert pooled.flatten().tolist() == pytest.approx(expected)
    assert (hidden.grad[:3].sum().item(), hidden.grad[3].item()) == pytest.approx((-sum(expected), 0))


@pytest.mark.parametrize("options", [[], ["model/lora=default", "model.micro_batch_tokens=32"]])
def test_dense_layers_are_trained_exported_and_trained_further(save_base, command, tmp_path, options):
    base = save_base(*HEADS["two layers"], safe_serialization=False)
    source = write_rows(tmp_path / "rows.jsonl", embed_rows(8, negatives=0))
    settings = ["+data=embed_same_task", f"data.source.path={source}", "data/split=none", "trainer.max_steps=2"]
    assert command(*settings, *options, f"model.name={base}", "model.lr=0.01", f"output_dir={tmp_path}/run")[0] == 0
    export = tmp_path / "run/export"
    before, after = (SentenceTransformer(str(folder), device="cpu")[2].linear.weight for folder in (base, export))
    assert not torch.equal(before, after)
    assert torch.equal(after, final_weights(tmp_path / "run")["encoder.dense_layers.0.linear.weight"])
    assert_equal(ours(export), theirs(export))

    start = export / "adapter" if options else export
    assert command(*settings, *options, f"model.name={start}", "model.lr=0", f"output_dir={tmp_path}/more")[0] == 0
    assert_equal(ours(tmp_path / "more/export"), ours(export))


def test_a_named_method_leaves_the_dense_layers_out_and_says_so(save_base):
    base = save_base(*HEADS["two layers"])
    with pytest.warns(ldata.DataWarning, match="Dense layers of .* are left out"):
        assert ldata.EmbedObjective(base, data_for(base), sentence_pooling_method="max+cls").encoder.width == 2 * WIDTH
    with pytest.raises(ldata.UserError, match="Dense"):
        read_pooling(base)


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([modules.Normalize, dense(WIDTH, 8)], {}, "the modules Transformer, Pooling, Normalize, Dense, Normalize"),
        ([lambda: modules.LayerNorm(WIDTH)], {}, "LayerNorm"),
        ([dense(WIDTH + 1, 8)], {}, "2_Dense of .* takes 17 dimensions, and would get 16"),
        ([dense(WIDTH, 8, module_input_name="token_embeddings")], {}, "does not turn the pooled embedding"),
    ],
)
def test_what_ldata_cannot_reproduce_is_refused(save_base, layers, options, message):
    base = save_base("mean", layers, **options)
    with pytest.raises(ldata.UserError, match=f"{message}.*model.sentence_pooling_method"):
        ldata.EmbedObjective(base, data_for(base))


def test_a_damaged_dense_layer_is_named(save_base):
    base = save_base(*HEADS["root"])
    config = Path(base, "2_Dense/config.json")
    Path(base, "2_Dense/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ldata.UserError, match=r"2_Dense/model\.safetensors does not load"):
        ldata.EmbedObjective(base, data_for(base))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"activation_function": "my_code.Swish"}))
    with pytest.raises(ldata.UserError, match=r"the activation my_code\.Swish"):
        ldata.EmbedObjective(base, data_for(base))
    Path(base, "2_Dense/model.safetensors").unlink()
    with pytest.raises(ldata.UserError, match=r"2_Dense of .* lacks"):
        ldata.EmbedObjective(base, data_for(base))


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_two_prefixes_give_the_texts_that_a_model_such_as_e5_expects(tiny_model, tmp_path, architecture):
    folder, rows = tiny_model(architecture), embed_rows(8, negatives=0)
    prefixes = {"query_prefix": "query: ", "passage_prefix": "passage: "}
    data = ldata.EmbedSameTaskDataModule(
        rows, folder, split=ldata.NoSplit(), sampler=ldata.SequentialSampler(), **prefixes
    )
    prefixed = [{"query": f"query: {row['query']}", "pos": [f"passage: {text}" for text in row["pos"]]} for row in rows]
    by_hand = ldata.EmbedSameTaskDataModule(
        prefixed, folder, split=ldata.NoSplit(), sampler=ldata.SequentialSampler(), use_prompts=False
    )
    for side in ("query", "passage"):
        assert unpadded(data.batch_at(0)[side]) == unpadded(by_hand.batch_at(0)[side])

    ldata.EmbedObjective(folder, data).export(tmp_path / "export")
    embedder, peer = (
        ldata.Embedder.load(tmp_path / "export"),
        SentenceTransformer(str(tmp_path / "export"), device="cpu"),
    )
    assert (peer.prompts["query"], peer.prompts["document"]) == ("query: ", "passage: ")
    assert_equal(
        embedder.embed_queries(TEXTS), peer.encode([f"query: {text}" for text in TEXTS], convert_to_tensor=True)
    )
    assert_equal(embedder.embed_passages(TEXTS), theirs(tmp_path / "export"))


def test_a_prompt_that_a_prefix_overrules_is_warned_of(tiny_model, tmp_path):
    data = ldata.EmbedSameTaskDataModule(embed_rows(8), tiny_model(), split=ldata.NoSplit(), query_prefix="query: ")
    ldata.EmbedObjective(tiny_model(), data).export(tmp_path / "export")
    with pytest.warns(ldata.DataWarning, match="`prompt` is not used"):
        ldata.Embedder.load(tmp_path / "export").embed_queries(TEXTS, prompt="Other: ")


def test_options_that_a_prefix_would_overrule_are_named(tmp_path):
    rows = embed_rows(4)
    with pytest.raises(ldata.UserError, match=r"data\.query_prefix replaces the template, so data\.icl_suffix_str"):
        embed_module(rows, query_prefix="query: ", icl_suffix_str="?")
    with pytest.raises(ldata.UserError, match=r"data\.passage_prefix is \{'passage': None\}\. Make it a string"):
        embed_module(rows, passage_prefix={"passage": None})  # as YAML reads a prefix without quotes
    with pytest.warns(ldata.DataWarning, match=r"set data\.query_prefix instead"):
        embed_module(rows, query_instruction_for_retrieval="query: ")
    source = write_rows(tmp_path / "task.jsonl", rows)
    with pytest.warns(ldata.DataWarning, match=r"data\.tasks\.task\.prompt is not used"):
        embed_module(source, query_prefix="query: ", tasks={"task": {"prompt": "Find it."}}).batch_at(0)
