import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import ldata
from ldata import evaluate
from ldata.modeling.generation import Sampling
from tests.ranks import run_on_two_ranks
from tests.support import loss_and_gradients, metrics_of, own_terms, summarize_module, summary_rows, write_rows

END = 50256


def plain_logprobs(model, context, response):
    """One row alone, with all its logits."""
    response = [token for token in response if token != -1]
    logits = model(torch.tensor([[*context, *response]])).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(dim=1)[range(len(response)), response]


def seen_context(tokens, mask):
    return [token for index, token in enumerate(tokens.tolist()) if mask is None or mask[index]]


@pytest.fixture
def model_folder(tiny_model):
    return tiny_model("distilgpt2", head=True)


@pytest.fixture
def settings(tmp_path, model_folder):
    path = write_rows(tmp_path / "a.jsonl", summary_rows(7))
    return [
        *["data=summarize", f"data.source.path={path}", f"model.name={model_folder}", "data/split=none"],
        *["data.query.length=32", "data.response.length=6"],
    ]


@pytest.mark.parametrize(
    "query", [{}, {"pad_side": "right"}, {"masked": False}, {"masked": False, "pad_side": "right"}]
)
def test_loss_and_gradient_are_those_of_rows_alone(model_folder, query):
    module = summarize_module(summary_rows(5), query={"length": 40} | query, response={"length": 9})
    objective, batch = ldata.SummarizeObjective(model_folder, module, dropout=0), module.batch_at(0)
    masks = batch["context"].get("attention_mask", [None] * 5)
    contexts = list(map(seen_context, batch["context"]["tokens"], masks))
    rows = zip(contexts, batch["reference"]["tokens"].tolist(), strict=True)
    logprobs = torch.cat([plain_logprobs(objective.model, *row) for row in rows])
    expected = loss_and_gradients(objective, [-logprobs.mean()])

    computed = []
    with objective.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: computed.append(ids[0].numel())
    ):
        torch.testing.assert_close(
            loss_and_gradients(objective, own_terms(objective, batch)), expected, atol=1e-5, rtol=1e-5
        )
    if query.get("masked", True):  # nor is a row's last token computed on, as it predicts nothing
        assert sum(computed) == sum(map(len, contexts)) + len(logprobs) - 5
    assert objective.model(**ldata.summarize_inputs(batch)).loss.item() == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.parametrize("masked", ["true", "false"])
def test_sample_files_hold_raw_log_probabilities(command, settings, model_folder, tmp_path, masked):
    model, other = (AutoModelForCausalLM.from_pretrained(model_folder).requires_grad_(False) for _ in range(2))
    other.transformer.ln_f.weight *= 2
    other.save_pretrained(tmp_path / "other")
    options = ["model.temperature=0.3", "model.responses_per_query=3", "model.responses_per_query_per_batch=2"]
    options += ["model.orig_model=other", "data.all_fields=true", f"data.query.masked={masked}"]
    assert command(*settings, *options, "output_dir=out", main=evaluate.main)[0] == 0

    samples = list(ldata.read_samples(tmp_path / "out/samples"))
    assert [sample["extra_fields"] for sample in samples] == [{"document": row["document"]} for row in summary_rows(7)]
    for sample, row in zip(samples, summary_rows(7), strict=True):
        assert sample["ref_texts"] == [f" {text}" for text in row["summary"]]
        assert sample["ref_texts"][0].startswith(sample["ref"])
        assert sample["context"].startswith("post") or masked == "false"
        shapes = [
            (sample[key].shape, sample[key].dtype.name) for key in ("context_tokens", "sample_tokens", "logprobs")
        ]
        assert shapes == [((32,), "int64"), ((3, 6), "int64"), ((3, 6), "float32")]
        assert len(set(sample["samples"])) == 3
        context = seen_context(sample["context_tokens"], sample.get("context_mask"))
        for prefix, reference in (("", model), ("orig_", other)):
            stored = [*sample[f"{prefix}logprobs"], sample[f"{prefix}ref_logprobs"]]
            for tokens, logprobs in zip([*sample["sample_tokens"], sample["ref_tokens"]], stored, strict=True):
                expected = plain_logprobs(reference, context, tokens.tolist()).tolist()
                assert logprobs.tolist() == pytest.approx(expected + [1.0] * (6 - len(expected)), abs=1e-4)

    assert command("data=summarize", "input_path=out/samples", "output_dir=scored", main=evaluate.main)[0] == 0
    live = {name: value for name, value in metrics_of(tmp_path / "out").items() if not name.startswith("val/")}
    assert metrics_of(tmp_path / "scored") == pytest.approx(live, rel=1e-5)


def test_samples_are_the_same_on_any_ranks_and_a_rerun_replaces_them(command, settings, tmp_path):
    def samples():
        return {sample["row_id"]: sample["samples"] for sample in ldata.read_samples(tmp_path / "samples")}

    settings += ["model.top_p=0.001", "model.responses_per_query=2", "model.samples_dir=samples"]
    run_on_two_ranks("evaluate", *settings, "output_dir=two", "data.sampler.batch_size=3")
    on_two = samples()
    assert (tmp_path / "samples/samples.1.jsonl").exists()
    assert command(*settings, "output_dir=one", "model.responses_per_query_per_batch=2", main=evaluate.main)[0] == 0
    assert not (tmp_path / "samples/samples.1.jsonl").exists()
    assert (samples(), sorted(on_two)) == (on_two, list(range(7)))
    assert command(*settings, "output_dir=other", "seed=1", main=evaluate.main)[0] == 0
    assert samples() != on_two


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.0, 0.4]),
        ({"temperature": 0.5}, [1 / 42, 25 / 42, 0, 16 / 42]),
        ({"top_p": 0.8}, [0, 5 / 9, 0, 4 / 9]),
        ({"top_p": 0.3}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(options, expected):
    chosen = Sampling(**options).choose(
        torch.tensor([[0.1, 0.5, 0, 0.4]]).log().expand(1000, 4), torch.arange(1000) / 1000
    )
    shares = (chosen.bincount(minlength=4) / 1000).tolist()
    assert shares == pytest.approx(expected, abs=2e-3)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


def test_a_model_learns_across_epochs_to_answer_and_to_stop(command, settings, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"post": f"post {index}", "summary": "red river"} for index in range(3)])
    assert command(*settings, "trainer.max_steps=30", "model.lr=0.05", "model.dropout=0", "output_dir=run")[0] == 0
    assert command(*settings, "model.name=run/export", "output_dir=out", main=evaluate.main)[0] == 0
    metrics, sample = metrics_of(tmp_path / "out"), next(ldata.read_samples(tmp_path / "out/samples"))
    assert [metrics[f"test/{name}"] for name in ("rouge/rouge2", "stopped", "length")] == [100, 1, 2]
    assert metrics["test/loss"] == pytest.approx(metrics["val/loss"], abs=1e-4)
    assert sample["samples"] == [" red river"]
    np.testing.assert_equal(sample["sample_tokens"][0, 2:], [END, -1, -1, -1])
    assert sample["logprobs"][0, 3:].tolist() == [1, 1, 1]
    template = json.loads((tmp_path / "run/export/ldata.json").read_text())["template"]
    assert (template["query.format_str"], template["response.truncate_token"]) == ("{document}\n\nTL;DR:", END)
    with pytest.warns(ldata.DataWarning, match="set data.query.masked=true"):
        command(*settings, "model.name=run/export", "data.query.masked=false", main=evaluate.main)


def test_mistakes(command, settings, tiny_model):
    for override, message in {
        "model.responses_per_query=2": "Set model.temperature",
        "model.temperature=0.5 model.top_p=0.5": "both set",
        "data.query.length=510": "data.query.length plus data.response.length=516 is beyond",
        f"model.name={tiny_model('t5', head=True)}": "use +data=instruct",
        f"model.orig_model={tiny_model('gpt2', head=True)}": "another vocabulary",
        "model.samples_dir=a.jsonl/samples": "a file is in the way",
        "output_dir=s3://bucket/run": "Set it to a local folder",
        "data/collator=padded": "for another recipe",
    }.items():
        status, output = command(*settings, *override.split())
        assert (status, message in output) == (2, True), output
