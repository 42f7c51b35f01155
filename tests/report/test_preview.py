import base64
import csv
import json
import re
import shutil
import struct
import zlib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ldata
from ldata import evaluate, export, preview
from ldata.common.printable import UNPRINTABLE
from ldata.runner.report.preview import build_preview
from tests import kills, support
from tests.support import BYTE_BPE, embed_rows, metrics_of, unpadded, write_rows


@pytest.fixture
def show(command):
    def show(*overrides, status=0):
        actual, output = command(*overrides, "output=shown", main=preview.main, root="preview", run_from="output_dir")
        assert actual == status, output
        text = output if status else Path("shown").read_text()
        return json.loads(text) if "format=json" in overrides else text

    return show


def texts_of(batch, role):
    return [text for row in batch["rows"] for text in row["texts"] if text["role"] == role]


def ids_of(text):
    return [each for piece in text["tokens"] for each in piece["ids"]]


def spelled(text, *marks):
    return "".join(piece["text"] for piece in text["tokens"] if not marks or piece["mark"] in marks)


@pytest.mark.parametrize("name", ["embed_same_task", "bert_corpus", "retromae", "instruct", "summarize"])
def test_each_recipe_shows_its_report_and_a_batch_in_three_forms_without_weights(show, tiny_model, name, monkeypatch):
    model = tiny_model("chat" if name in ("instruct", "summarize") else "bert", head=True)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    settings = [f"+data={name}", f"model.name={model}"]
    shown, report = show(*settings, "format=json"), ldata.from_config(name, settings[1:]).report()
    assert {key: shown[key] for key in report} == report
    assert all(item["rows_read"] == item["rows_kept"] + sum(item["rows_dropped"].values()) for item in shown["inputs"])
    row = shown["batches"][0]["rows"][0]
    words = re.findall("[a-z]{5,}", spelled(row["texts"][-1]))
    assert any(word in Path(row["file"]).read_text().splitlines()[row["line"] - 1].lower() for word in words)
    text, page = show(*settings), show(*settings, "format=html")
    assert row["place"] in text
    assert row["place"] in page
    assert "\x1b" not in text


def test_figures_equal_plain_counts(tmp_path):
    rows = [row | {"query": row["query"] + " word" * index} for index, row in enumerate(embed_rows(60, prompt=None))]
    write_rows(tmp_path / "a.jsonl", [*rows, *rows[:30]])
    write_rows(tmp_path / "b.jsonl", embed_rows(10, tag="b", prompt=None))
    module = support.embed_module(tmp_path, collator=ldata.ContrastiveCollator(query_max_len=20))
    shown, batches = build_preview(module), support.epoch_of(module)
    queries = [row["query"] for row in (*rows, *rows[:30], *embed_rows(10, tag="b"))]
    lengths = np.array(list(map(len, support.hf_tokenizer(support.WORDPIECE)(queries)["input_ids"])))
    masks = torch.cat([batch["query"]["attention_mask"].flatten() for batch in batches])
    own = shown["lengths"]["query"]
    assert (own["cut_share"], own["longest"], own["cut_at"]) == ((lengths > 20).mean(), lengths.max(), 20)
    assert own["percentiles"]["90"] == np.percentile(lengths, 90, method="nearest")
    assert own["padding_share"] == pytest.approx(1 - masks.float().mean().item(), abs=1e-4)
    assert sum(own["histogram"]["counts"]) == 100
    assert {name: shares["rows"] for name, shares in shown["mix"].items()} == {"a": 0.9, "b": 0.1}
    assert shown["duplicates"]["train"]["rows"] == 30
    first, second = (int(place.rpartition(" ")[2]) for place in shown["duplicates"]["train"]["example"])
    assert second == first + 60
    assert re.match("Most query texts are cut.*data.collator.query_max_len", shown["warnings"][0])


def test_examples_and_false_negatives_are_marked():
    rows = embed_rows(12, negatives=1)
    for row in rows:
        row["neg"] += row["pos"]
    module = support.embed_module(rows, BYTE_BPE, collator=ldata.InContextCollator(120), train_group_size=3)
    shown = build_preview(module, step=0)
    [batch], used = shown["batches"], []
    assert list(map(ids_of, texts_of(batch, "query"))) == unpadded(module.batch_at(0)["query"])
    for row in batch["rows"]:
        query, positive, *negatives = row["texts"]
        used.append(row["values"]["examples used"])
        assert (spelled(query, "example").count("<query>"), spelled(query).count("<query>")) == (used[-1], used[-1] + 1)
        assert [spelled(text) for text in negatives if text["note"] == "a known positive"] == [spelled(positive)]
    assert shown["examples"]["data"]["used"] == pytest.approx(np.mean(used), abs=1e-3)
    assert 0 < shown["examples"]["data"]["used"] < shown["examples"]["data"]["drawn"]


@pytest.mark.parametrize("collator", [ldata.PaddedCollator(), ldata.PackedCollator(200), ldata.StreamCollator(70)])
def test_labels_are_marked_on_whole_characters(collator):
    rows = [{"instruction": f"问 {index}", "output": f"下雨了🌧 {index}"} for index in range(6)]
    [batch] = build_preview(support.instruct_module(rows, collator=collator, max_length=99), step=0)["batches"]
    answers = dict.fromkeys(range(6), "")
    for row in batch["rows"]:
        answers[row["line"] - 1] += spelled(row["texts"][0], "label")
    if isinstance(collator, ldata.StreamCollator):  # which may cut a character in two
        answers = {index: "下雨了🌧" + answer[-12:] for index, answer in answers.items()}
    assert answers == {index: f"{row['output']}<|im_end|>" for index, row in enumerate(rows)}


def test_the_page_draws_the_decoders_matrix_and_masks_carry_their_labels(show, tiny_model):
    settings = [f"model.name={tiny_model()}", "data.collator.compact=true"]
    batch = ldata.from_config("retromae", settings).batch_at(0)
    length = int(batch["encoder_attention_mask"][0].sum())
    page = show("+data=retromae", *settings, "format=html", "rows=1")
    png = base64.b64decode(re.search(r'base64,([^"]+)', page)[1])
    assert struct.unpack(">II", png[16:24]) == (length, length)
    lines = np.frombuffer(zlib.decompress(png[41:-16]), np.uint8).reshape(length, -1)[:, 1:]
    assert (
        np.unpackbits(lines, axis=1)[:, :length] == ~ldata.decoder_attention_mask(batch)[0, :length, :length].numpy()
    ).all()
    [encoder] = texts_of(show("+data=retromae", *settings, "format=json", "rows=1")["batches"][0], "encoder")
    assert [piece["mark"] in ("masked", "label") for piece in encoder["tokens"]] == (
        batch["encoder_labels"][0, :length] >= 0
    ).tolist()


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_records_and_file_names_are_shown_and_never_acted_on(show, tiny_model, tmp_path):
    nasty = '<script>x</script>"onload=y [red]{{7*7}}\x1b]0;t\x07\x9b2J\u202e\r\0'
    write_rows(tmp_path / "data" / "<b>\x1b[31m[red].jsonl", [{"instruction": nasty, "output": nasty}, {"bad": nasty}])
    settings = ["+data=instruct", "data.source.path=data", f"model.name={tiny_model('chat')}", "data/split=none"]
    settings += ["data.source.on_bad_row=skip"]
    text, page = show(*settings), show(*settings, "format=html")
    assert nasty in spelled(show(*settings, "format=json")["batches"][0]["rows"][0]["texts"][0])
    for form in (text, page, Path("shown").read_text()):
        assert set(UNPRINTABLE.findall(form)) == {"\n"}
    for seen in (text, Tags(page).text):
        assert r'<script>x</script>"onload=y [red]{{7*7}}\x1b]0;t\x07\x9b2J\u202e\r\x00' in seen
        assert r"<b>\x1b[31m[red].jsonl, line 1" in seen
    assert not Tags(page).names & {"script", "onload", "link", "href"}
    assert "<br>" not in Tags(page).text
    assert "1 of the 2 rows of" in text


def test_what_will_hurt_is_named_with_its_setting(tmp_path):
    rows = embed_rows(20)
    source = {
        "train": write_rows(tmp_path / "a.jsonl", rows * 2),
        "validation": write_rows(tmp_path / "b.jsonl", rows[:3]),
    }
    collator = ldata.InContextCollator(query_max_len=24, max_examples=3)
    warnings = "\n".join(
        build_preview(support.embed_module(source, split=ldata.HashSplit(), collator=collator))["warnings"]
    )
    assert re.search("3 validation rows have a key that is also in the train split.*data/split=hash", warnings)
    assert re.search("No in-context example of task a ever fits.*data.collator.query_max_len", warnings)
    assert re.search("50% of the training rows repeat", warnings)


def test_a_finished_run_gives_the_batch_of_a_logged_step_and_its_checkpoint_a_model(
    show, command, tiny_model, tmp_path
):
    rows = support.instruct_rows(22)
    rows[13]["output"] = "q " * 40
    write_rows(tmp_path / "a.jsonl", rows)
    settings = ["+data=instruct", "data.source.path=a.jsonl", f"model.name={tiny_model('chat', head=True)}", "seed=5"]
    settings += [
        "data.max_length=200",
        "data.sampler.batch_size=3",
        "data.system_prompt=Brief.",
        "data.max_new_tokens=2",
    ]
    settings += ["data/split=count", "data.split.validation=1", "trainer.max_epochs=2", "trainer.log_every_n_steps=1"]
    status, output = command(*settings, "output_dir=run", "model.lr=0.01", kills.noted_in(tmp_path / "diary"))
    assert status == 0, output
    with Path("run/csv/version_0/metrics.csv").open() as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["train/loss"]] == list(range(14))
    module = ldata.from_config("instruct", settings[1:])
    [batch] = show("output_dir=run", "step=9", "format=json")["batches"]
    expected = module.batch_at(2, epoch=1)
    assert kills.batches_in(tmp_path / "diary")[9] == sorted(map(kills.digest_of, support.contents(expected)))
    assert (batch["epoch"], list(map(ids_of, texts_of(batch, "input")))) == (1, unpadded(expected))
    assert [row["line"] - 1 for row in batch["rows"]] == expected["row_ids"].tolist()
    assert "system\nBrief." in spelled(batch["rows"][0]["texts"][0])
    assert "seed: was 5, is now 6" in show("output_dir=run", "seed=6", status=2)
    assert "is no config of a run" in show("output_dir=nowhere", status=2)

    checkpoint = "init_from=run/checkpoints/last.ckpt"
    assert command(checkpoint, "output_dir=later", main=export.main, run_from="init_from")[0] == 0
    for file in Path("run/export").iterdir():
        if file.name != "README.md":  # only the run's own card has its rows and metrics
            assert Path("later/export", file.name).read_bytes() == file.read_bytes()
    assert "lr: 0.01" in Path("later/export/README.md").read_text()
    assert "would overwrite" in command(checkpoint, "output_dir=run", main=export.main, run_from="init_from")[1]
    assert command(checkpoint, "output_dir=scores", main=evaluate.main, run_from="init_from")[0] == 0
    assert metrics_of("scores")["val/loss"] == metrics_of("run")["val/loss"]
    assert command(checkpoint, "data/split=none", "output_dir=all", main=evaluate.main, run_from="init_from")[0] == 0
    assert metrics_of("all")["val/rows"] == 22


def test_a_users_tags_are_not_read_as_tokens_and_nothing_is_said_of_cuts():
    class Tagging(support.ToyDataModule):
        def collate(self, rows, rng):
            inputs = ldata.pad(rows["ids"], 0)
            return inputs | {"labels": torch.full_like(inputs["input_ids"], 3)}

    shown = build_preview(support.toy_module(support.toy_rows(4), Tagging))
    assert {piece["label"] for piece in texts_of(shown["batches"][0], "input")[0]["tokens"]} == {"3"}
    assert shown["lengths"]["input"]["cut_share"] is None


def test_memory_is_estimated_without_weights_as_a_run_estimates_it(show, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("chat", head=True, layers=2), tmp_path / "model")
    data = ldata.from_config("instruct", [f"model.name={model}", "data.max_length=256"])
    objective = ldata.InstructObjective(model, data, lora=ldata.LoRA(tokens="none"))
    support.quiet_trainer(max_steps=1, limit_val_batches=0).fit(objective, data)
    of_run = objective.memory_estimate()

    (model / "model.safetensors").unlink()
    settings = ["+data=instruct", f"model.name={model}", "model/lora=default", "trainer.accelerator=cpu", "format=json"]
    settings.append("data.max_length=256")
    *fixed, (name, activations) = show(*settings)["memory"]["parts"].items()
    assert dict(fixed) == {name: size for name, size in of_run.fixed.items() if size}
    assert activations == pytest.approx(of_run.peak(int(name.split()[2])) - sum(of_run.fixed.values()), rel=0.3)
    assert "memory" not in show(*settings, "memory=false")


def test_a_model_of_8_billion_weights_fits_eight_gpus_only_if_it_is_sharded(show, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(num_hidden_layers=32, **sizes).save_pretrained(tmp_path / "model")
    settings = ["+experiment=full_8b", "model.name=model", f"data.tokenizer.name={support.CHAT}", "gpu_gb=80"]
    sharded = show(*settings, "format=json")["memory"]
    assert (sharded["parts"]["optimiser"], sharded["advice"]) == (pytest.approx(8.03e9, rel=0.01), None)
    assert "will not fit a GPU. To save memory, use trainer=fsdp" in show(*settings, "trainer=ddp")
