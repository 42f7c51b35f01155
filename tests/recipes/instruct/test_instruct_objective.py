import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import ldata
from ldata import evaluate
from ldata.modeling import isolation
from tests.ranks import run_on_two_ranks
from tests.support import (
    chat_row,
    instruct_rows,
    loss_and_gradients,
    metrics_of,
    own_terms,
    quiet_trainer,
    segments,
    unpadded,
    write_rows,
)

ROWS = instruct_rows(6, longest=20)


@pytest.fixture
def make(tiny_model):
    def make(architecture="chat", rows=ROWS, data=None, **options):
        name = tiny_model(architecture, head=True)
        data = {"split": ldata.NoSplit(), "sampler": ldata.SequentialSampler(), "max_length": 160} | (data or {})
        module = ldata.InstructDataModule(rows, name, max_new_tokens=5, **data)
        return module, ldata.InstructObjective(name, module, dropout=0, **options)

    return make


def plain_loss(objective, batch):
    return objective.model(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss


def assert_same_step(objective, batch, plain):
    expected = loss_and_gradients(objective, [plain_loss(objective, plain)])
    torch.testing.assert_close(
        loss_and_gradients(objective, own_terms(objective, batch)), expected, rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize("architecture", ["chat", "gpt2", "opt", "gemma2", "t5", "bart"])
@pytest.mark.parametrize("budget", ["auto", 150])
def test_micro_batches_give_the_loss_and_gradient_of_one_large_batch(make, architecture, budget):
    module, objective = make(architecture, micro_batch_tokens=budget)
    batch = module.batch_at(0)
    assert (len(list(objective.loss_terms(batch))) > 1) == (budget == 150)
    assert (objective.token_model().head.projection is None) == (architecture == "gemma2")  # which caps its logits
    assert_same_step(objective, batch, batch)
    total, count = objective.evaluate(batch)["loss"]
    assert (total / count).item() == pytest.approx(plain_loss(objective, batch).item(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["chat", "gpt2", "opt", "gemma2"])
@pytest.mark.parametrize("by_mask", [False, True])
def test_packed_rows_compute_what_they_do_alone(make, monkeypatch, architecture, by_mask):
    if by_mask:  # as for a model that takes no hint from positions
        monkeypatch.setattr(
            isolation, "_by_positions", lambda _, at: {"position_ids": at, "attention_mask": at * 0 + 1}
        )
    module, objective = make(architecture, data={"collator": ldata.PackedCollator(400)}, gradient_checkpointing=True)
    batch = module.batch_at(0)
    assert len(batch["input_ids"]) < 3
    assert_same_step(objective, batch, segments(batch))

    # And in a user's own module, with the batch as it is.
    packed = objective.model(**{key: batch[key] for key in batch if key != "row_ids"}).logits[0]
    first, second = unpadded(segments(batch))[:2]
    alone = objective.model(input_ids=torch.tensor([second])).logits[0]
    takes_hint = torch.allclose(packed[len(first) : len(first) + len(second)], alone, rtol=0, atol=1e-4)
    assert takes_hint or architecture == "opt"  # whose code in transformers 5.17 does not, so that it needs the mask
    assert (objective.token_model()._isolation is isolation._by_mask) == (by_mask or not takes_hint)


def test_a_window_is_kept_within_packed_rows_and_never_replaced_by_a_mask(make, monkeypatch):
    module, objective = make("windowed_gemma2", data={"collator": ldata.PackedCollator(400)})
    assert_same_step(objective, module.batch_at(0), segments(module.batch_at(0)))
    monkeypatch.setattr(isolation, "_by_positions", lambda _, at: {"position_ids": at, "attention_mask": at * 0 + 1})
    with pytest.raises(ldata.UserError, match="packed rows would attend"):
        make("windowed_gemma2", data={"collator": ldata.PackedCollator(400)})


def test_a_model_that_cannot_be_isolated_is_refused(make):
    with pytest.raises(ldata.UserError, match=r"in BloomForCausalLM, packed rows would attend.*data/collator=padded"):
        make("bloom", data={"collator": ldata.PackedCollator()})


def test_a_stream_is_scored_as_transformers_scores_it_and_counts_each_row_once(make):
    module, objective = make(data={"collator": ldata.StreamCollator(90), "split": ldata.CountSplit(5)})
    batch = module.batch_at(0, split="validation")
    assert_same_step(objective, batch, batch)
    [metrics], loss = quiet_trainer().validate(objective, module, verbose=False), plain_loss(objective, batch)
    assert (metrics["val/loss"], metrics["val/perplexity"], metrics["val/rows"]) == pytest.approx(
        (loss.item(), loss.exp().item(), 5), rel=1e-4
    )


@pytest.mark.parametrize("architecture", ["chat", "gemma2", "t5"])
def test_logits_exist_only_at_labels_and_filler_gives_zero_gradients(make, architecture):
    module, objective = make(architecture, rows=ROWS[:1])
    batch, rows = module.batch_at(0), []
    objective.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    list(objective.loss_terms(batch))
    assert rows == [int((batch["labels"] >= 0).sum()) if architecture == "gemma2" else 0]
    loss, gradients = loss_and_gradients(objective, own_terms(objective, module.batch_at(0, rank=1, world_size=2)))
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("architecture", ["chat", "gpt2", "t5"])
def test_batched_generation_is_that_of_each_prompt_alone(make, architecture):
    module, objective = make(architecture, data={"split": ldata.CountSplit(0, 5)})
    objective.model.generation_config.update(do_sample=True, repetition_penalty=5.0)  # as a chat model's may be
    [metrics] = quiet_trainer().test(objective, module, verbose=False)
    assert metrics["test/num_predicted"] == metrics["test/rows"] == 5
    tokenizer = module.tokenizer.pretrained
    for record, ids in zip(objective.predictions, unpadded(module.batch_at(0, split="test")), strict=True):
        new = []
        while len(new) < 5 and tokenizer.eos_token_id not in new:
            inputs = (
                {"input_ids": ids, "decoder_input_ids": [0, *new]} if architecture == "t5" else {"input_ids": ids + new}
            )
            new.append(
                objective.model(**{key: torch.tensor([x]) for key, x in inputs.items()}).logits[0, -1].argmax().item()
            )
        assert (
            record["prediction"]
            == tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
        )
        assert record["references"] == [ROWS[record["line"] - 1]["output"]]


def test_a_tasks_name_or_the_option_chooses_its_scrolls_score(make):
    tasks = ["gov_report", "x/qasper", "quality", "quality_hard"]
    records = [{"task": task, "prediction": "red door", "references": ["red door opens"]} for task in tasks]
    records[-1]["references"] = ["red door"]
    metrics, rouge = make()[1].score(records), round((80 * 80 * 200 / 3) ** (1 / 3), 4)
    assert [metrics[f"{task}/scrolls_score"] for task in tasks] == [rouge, 80, 0, 100]
    assert metrics["scrolls_score"] == round((rouge + 80) / 3, 4)
    assert make(metric="narrative_qa")[1].score(records[:1])["scrolls_score"] == 80


@pytest.mark.parametrize("architecture", ["chat", "t5"])
def test_a_model_learns_its_answers_and_to_stop_and_evaluate_scores_its_export(
    command, tiny_model, tmp_path, architecture
):
    rows = [{"instruction": f"Say {word}", "output": word} for word in ("red", "green stone")]
    write_rows(tmp_path / "a.jsonl", rows)
    settings = [
        "+data=instruct",
        "data.source.path=a.jsonl",
        "data/split=none",
        "data.max_length=64",
        "data.max_new_tokens=6",
    ]
    own = 'data.template="{instruction}:"'
    training = [
        f"model.name={tiny_model(architecture, head=True)}",
        "model.lr=0.05",
        "model.dropout=0",
        "trainer.max_steps=80",
    ]
    assert command(*settings, own, *training, "output_dir=run", "callbacks.checkpoint=null", "logger=none")[0] == 0
    (AutoModelForSeq2SeqLM if architecture == "t5" else AutoModelForCausalLM).from_pretrained(tmp_path / "run/export")

    status, output = command(*settings, own, "model.name=run/export", "output_dir=scored", main=evaluate.main)
    assert (status, "test/* is measured on all 2 rows" in output) == (0, True)
    assert metrics_of(tmp_path / "scored")["test/exact_match"] == 100
    predictions = list(map(json.loads, (tmp_path / "scored/predictions.jsonl").read_text().splitlines()))
    assert [(record["line"], record["prediction"], record["stopped"]) for record in predictions] == [
        (1, "red", True),
        (2, "green stone", True),
    ]
    with pytest.warns(ldata.DataWarning, match=r'trained with another template.*data.template="\{instruction\}:"'):
        assert command(*settings, "model.name=run/export", "output_dir=other", main=evaluate.main)[0] == 0


def test_evaluation_on_two_ranks_scores_each_row_once(command, tiny_model, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", instruct_rows(5))
    settings = ["+data=instruct", f"model.name={tiny_model('chat', head=True)}", f"data.source.path={{test: {path}}}"]
    settings += ["data.max_length=100", "data.max_new_tokens=4", "data.sampler.test_batch_size=2"]
    assert command(*settings, f"output_dir={tmp_path}/one", main=evaluate.main)[0] == 0
    run_on_two_ranks("evaluate", *settings, f"output_dir={tmp_path}/two")
    one, two = ((tmp_path / run / "predictions.jsonl").read_text() for run in ("one", "two"))
    assert (one, len(two.splitlines())) == (two, 5)
    assert metrics_of(tmp_path / "one") == metrics_of(tmp_path / "two")


def test_an_export_carries_the_chat_template_and_stops_at_its_end_of_turn(make, tmp_path):
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<file_sep>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant\n{% endif %}"
    module, objective = make(rows=[chat_row("a", "b")], data={"chat_template": template})
    objective.export(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert [tokenizer.apply_chat_template(chat_row("a", "b")["messages"])["input_ids"]] == unpadded(module.batch_at(0))
    assert (
        tokenizer.vocab["<file_sep>"] in AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id
    )
    assert module.tokenizer.pretrained.chat_template != template


@pytest.mark.parametrize("architecture", ["chat", "gpt2"])
def test_the_adapter_and_the_merged_export_give_the_trained_logits(make, tiny_model, tmp_path, architecture):
    module, objective = make(architecture, lora=ldata.LoRA(rank=2), lr=0.05, optimizer=ldata.AdamW(warmup=0))
    quiet_trainer(max_steps=2).fit(objective, module)
    objective.export(tmp_path)
    ids, base = (
        module.batch_at(0)["input_ids"][:1, :20],
        AutoModelForCausalLM.from_pretrained(tiny_model(architecture, head=True)),
    )
    trained = objective.eval().model(input_ids=ids).logits
    assert (trained - base(input_ids=ids).logits).abs().max() > 0.01
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        PeftModel.from_pretrained(base, tmp_path / "adapter"),
    ):
        torch.testing.assert_close(model(input_ids=ids).logits, trained, rtol=0, atol=1e-4)


def test_an_adapter_does_not_resume_on_other_frozen_weights(make, tmp_path):
    module, objective = make(lora=ldata.LoRA())
    objective.half()  # as a trainer may
    assert objective.run_settings() == make(lora=ldata.LoRA())[1].run_settings()
    other = make()[1]
    other.model.model.norm.weight.data += 1
    other.export(tmp_path)
    now = ldata.InstructObjective(tmp_path, module, dropout=0, lora=ldata.LoRA()).run_settings()
    assert [key for key, value in objective.run_settings().items() if now[key] != value] == [
        "model.name (frozen weights)"
    ]


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("bert", ["data.tokenizer.name=distilbert/distilgpt2"], "a bert model, which generates no text"),
        ("t5", ["data.encoder_decoder=false"], "Set data.encoder_decoder=true"),
        ("chat", ["data.max_length=512", "data.max_new_tokens=400"], "data.max_new_tokens"),
        (
            "chat",
            ["data.max_length=64", "data/collator=stream", "data.collator.chunk_size=600"],
            "chunk_size=600 is beyond",
        ),
        ("chat", ["model.metric=bleu"], "model.metric is 'bleu'"),
        ("chat", ["data/collator=token", "data.max_length=128"], "data/collator"),
    ],
)
def test_mistakes_end_with_status_2(command, tiny_model, architecture, overrides, message):
    status, output = command("+data=instruct", f"model.name={tiny_model(architecture, head=True)}", *overrides)
    assert (status, message in output) == (2, True), output


@pytest.mark.parametrize("experiment", ["lolcats_alpaca", "scrolls"])
def test_the_presets_run_with_a_tiny_model(command, tiny_model, tmp_path, experiment):
    settings = [f"model.name={tiny_model('chat', head=True)}", "data.max_length=128", "data.max_new_tokens=2"]
    if experiment == "scrolls":
        for split, ids in (("train", range(9)), ("validation", [20, 21, 21])):
            write_rows(
                tmp_path / f"data/qasper/{split}.jsonl", [{"id": i, "input": f"Q {i}", "output": "A"} for i in ids]
            )
        settings += ["data.source.path=data"]
    else:
        write_rows(tmp_path / "a.jsonl", instruct_rows(40))
        settings += [
            "data.source.path=a.jsonl",
            "data.split.validation=3",
            "data.split.test=2",
            "trainer.val_check_interval=2",
        ]
    assert command(f"+experiment={experiment}", *settings, "output_dir=run")[0] == 0
    assert (tmp_path / "run/checkpoints/best.ckpt").exists() == (experiment != "scrolls")
    assert (
        command(
            f"+experiment={experiment}",
            *settings,
            "init_from=run/checkpoints/last.ckpt",
            "output_dir=scored",
            main=evaluate.main,
        )[0]
        == 0
    )
    assert metrics_of(tmp_path / "scored")["test/num_predicted"] == 2
    assert metrics_of(tmp_path / "scored")["val/loss"] == pytest.approx(metrics_of(tmp_path / "run")["val/loss"])
