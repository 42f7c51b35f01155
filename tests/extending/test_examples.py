"""The files in examples/ are short, pass `check_datamodule`, and do what they say."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import ldata
from ldata.runner.config import build, compose
from tests import kills
from tests.ranks import run_on_two_ranks
from tests.support import (
    corpus_rows,
    embed_rows,
    epoch_of,
    final_weights,
    instruct_rows,
    loss_and_gradients,
    metrics_of,
    own_terms,
    row_ids,
    run_python,
    write_rows,
)

EXAMPLES = Path(__file__).parents[2] / "examples"
EXACT = [*kills.EXACT, "optimizer.warmup=0", "trainer.gradient_clip_val=null"]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def settings_in(name):
    """The overrides that an example's docstring gives."""
    return (EXAMPLES / name).read_text().splitlines()[0].strip('"').partition(": ")[2].split()


def test_they_are_short():
    lengths = {file.name: len(file.read_text().splitlines()) for file in EXAMPLES.glob("*.py")}
    assert len(lengths) == 3
    assert max(lengths.values()) < 25
    plug_in = [file for file in (EXAMPLES / "pretrain").rglob("*") if file.suffix in (".py", ".yaml", ".toml")]
    assert sum(len(file.read_text().splitlines()) for file in plug_in) < 120


@pytest.fixture
def triplets(tmp_path, tiny_model):
    rows = embed_rows(24, prompt=None)
    del rows[5]["neg"]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    settings = [*settings_in("triplet_loss.py"), f"data.source.path={path}", f"model.name={tiny_model()}"]
    return [*settings, "data.sampler.batch_size=7", "data.train_group_size=3", "data.split.validation=0.2", *EXACT]


@pytest.mark.parametrize("micro_batch_tokens", [20, 10_000])
def test_the_triplet_loss_has_the_gradient_of_a_plain_one(triplets, micro_batch_tokens):
    config = compose([*triplets, f"model.micro_batch_tokens={micro_batch_tokens}"])
    data = build(config, "data")
    ldata.testing.check_datamodule(data)
    objective = build(config, "model", data=data)

    def embed(inputs):
        hidden = objective.encoder.model(**inputs).last_hidden_state
        return torch.nn.functional.normalize((hidden * inputs["attention_mask"][..., None]).sum(dim=1))

    for batch in epoch_of(data):
        losses = []
        groups = zip(
            embed(batch["query"]), embed(batch["passage"]).split(3), batch["passage_mask"].split(3), strict=True
        )
        for query, (positive, *negatives), is_there in groups:
            hinges = [(objective.log_margin.exp() + query @ each - query @ positive).clamp(min=0) for each in negatives]
            losses.append((sum(hinges) / 2 if is_there[1] else 0) - 0.05 * objective.log_margin)
        expected = loss_and_gradients(objective, [torch.stack(losses).mean()])
        assert expected[1]["log_margin"] != 0
        torch.testing.assert_close(
            loss_and_gradients(objective, own_terms(objective, batch)), expected, rtol=1e-3, atol=1e-5
        )


def test_the_margin_moves_and_alike_on_two_ranks(triplets, command):
    settings = [*triplets, "model.lr=0.3", "trainer.max_epochs=2"]
    assert command(*settings, "output_dir=one")[0] == 0
    run_on_two_ranks("train", *settings, "output_dir=two", "model.micro_batch_tokens=20")
    assert abs(final_weights("one")["log_margin"] + 1.5) > 0.02
    assert kills.largest_difference("one", "two") < 1e-5
    assert metrics_of("two") == pytest.approx(metrics_of("one"), abs=1e-4)


def test_negatives_get_harder(tmp_path, tiny_model):
    path = write_rows(tmp_path / "pairs.jsonl", embed_rows(40, negatives=20, prompt=None))
    name, *settings = settings_in("harder_negatives.py")
    settings += [f"data.source.path={path}", f"model.name={tiny_model()}", "+data.collator.ramp_steps=8"]
    settings += ["data.sampler.batch_size=8", "data.train_group_size=3", "data.split.validation=0.2"]
    data = ldata.from_config(name.removeprefix("+data="), settings)
    ldata.testing.check_datamodule(data)

    def ranks_of_negatives(batch):
        texts = data.tokenizer.pretrained.batch_decode(batch["passage"]["input_ids"], skip_special_tokens=True)
        return [int(text.split()[2]) for text in texts if text.startswith("bad")]

    steps = data.steps_per_epoch()
    ranks = [ranks_of_negatives(data.batch_at(step % steps, epoch=step // steps)) for step in (0, 4, 8, 20)]
    assert max(ranks[0]) >= 10 > max(ranks[1]) >= 2
    assert set(ranks[2]) == set(ranks[3]) == {0, 1}
    assert max(ranks_of_negatives(data.batch_at(0, split="validation", epoch=5))) >= 10


def test_the_curriculum_has_each_row_once_and_the_short_ones_first(tmp_path, tiny_model):
    path = write_rows(tmp_path / "rows.jsonl", instruct_rows(50, longest=20))
    name, *settings = settings_in("length_curriculum.py")
    settings += [f"data.source.path={path}", f"model.name={tiny_model('chat', head=True)}", "data.max_length=256"]
    data = ldata.from_config(
        name.removeprefix("+data="), [*settings, "data.sampler.batch_size=6", "data.split.validation=0.2"]
    )
    ldata.testing.check_datamodule(data)
    batches = epoch_of(data)
    lengths = torch.cat([batch["attention_mask"].sum(dim=1) for batch in batches]).tolist()
    assert lengths == sorted(lengths)
    assert len(set(lengths)) > 10
    assert sorted(row_ids(batches) + row_ids(epoch_of(data, "validation"))) == list(range(50))


@pytest.fixture(scope="module")
def plug_in_site(tmp_path_factory):
    """A folder into which pip has installed the example."""
    site = tmp_path_factory.mktemp("site")
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site]
    run_python("-m", "pip", "install", *options, EXAMPLES / "pretrain")
    return site


@pytest.fixture
def pretraining(plug_in_site, tmp_path, tiny_model, monkeypatch):
    monkeypatch.syspath_prepend(plug_in_site)
    (tmp_path / "books.txt").write_text("\n \n".join(row["text"] for row in corpus_rows(60, sentences=6)))
    settings = [f"data.source.path={tmp_path / 'books.txt'}", f"model.name={tiny_model('llama', head=True)}"]
    yield [*settings, "data.max_length=32", "data.sampler.batch_size=5", "data.split.validation=0.2"]
    sys.modules.pop("ldata_pretrain", None)


def test_pretraining_predicts_each_token_once_and_from_its_own_row_alone(pretraining, tmp_path):
    ldata.testing.check_datamodule(ldata.from_config("pretrain", pretraining))
    config = compose(["+data=pretrain", *pretraining, "data.split.validation=0"])
    data = build(config, "data")
    objective = build(config, "model", data=data)
    plain = AutoModelForCausalLM.from_pretrained(config.model.name)
    prepared, predicted = ldata.pipeline_of(data).prepared, 0
    for batch in epoch_of(data):
        rows = [torch.tensor([ids.tolist()]) for ids in prepared.read("ids", batch["row_ids"].numpy())]
        labels = sum(row.numel() - 1 for row in rows)
        expected = sum(plain(row, labels=row).loss * (row.numel() - 1) for row in rows) / labels
        assert sum(own_terms(objective, batch)).item() == pytest.approx(expected.item(), abs=1e-5)
        predicted += labels
    lines = (tmp_path / "books.txt").read_text().splitlines()[::2]
    assert predicted == sum(len(ids) for ids in data.tokenizer.pretrained(lines)["input_ids"])
    assert len(prepared.store) > len(lines)
    assert objective.backbone().tokens.computed == objective.backbone().tokens.real == predicted


def test_pretraining_with_lora_is_unpadded_and_equal_on_one_and_two_ranks(pretraining, command):
    settings = ["+data=pretrain", *pretraining, "model/lora=default", "model.lr=0.2", *EXACT]
    status, output = command(*settings, "output_dir=one")
    assert status == 0, output
    assert "with no padding in other layers" in output
    assert "0.0% padding" in output
    run_on_two_ranks("train", *settings, "output_dir=two", "model.micro_batch_tokens=40")
    weights = final_weights("one")
    assert all("lora_" in name for name in weights)
    assert max(weight.abs().max() for name, weight in weights.items() if "lora_B" in name) > 1e-2
    assert kills.largest_difference("one", "two") < 1e-5
    assert metrics_of("two") == pytest.approx(metrics_of("one"), rel=1e-4)
    assert Path("one/export/adapter/adapter_model.safetensors").exists()
