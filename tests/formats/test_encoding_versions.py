"""Version 1 of the instruct recipe's encoding stays what it was, and serves the checkpoints and stores that have it."""

import hashlib
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import ldata
from tests import chat_templates as census
from tests.chat_templates import assistant, calling, result, user
from tests.support import final_weights, quiet_trainer, write_rows

# It shows reasoning only in the last answer, puts two tokens after each, and asks with more than it shows.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|endoftext|><|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
CHATS = [
    {"messages": [user(f"Q{n}"), assistant("A", reasoning_content="R"), user("More"), assistant("B", train=n % 2 == 0)]}
    for n in range(6)
]


def write_source(folder):
    """Writes rows for every way in which version 2 reads or labels otherwise."""
    rows = [
        *CHATS,
        {"messages": [user("Q"), assistant([{"type": "reasoning", "text": "R"}], weight=0.5)], "loss_weight": 0},
        {"messages": [user([{"type": "text", "value": "Q"}]), assistant("A")]},
        {"input_ids": list(range(200)) * 3},
    ]
    write_rows(folder / "chats.jsonl", rows)
    timer = {"function": {"name": "timer", "arguments": {"minutes": 5}}}
    calls = [[user("Q"), calling("Oslo"), result("Oslo", "Rain"), assistant("Wet")], [user("Q"), assistant("")]]
    calls[1][1]["tool_calls"] = [timer]
    pq.write_table(
        pa.Table.from_pylist([{"messages": chat, "tools": '[{"name": "a"}]'} for chat in calls]),
        folder / "calls.parquet",
    )
    return folder


def outcome_of(folder, **options):
    """Returns the store's key and a hash of the batch. It runs under the first release too."""
    source = ldata.Source(folder, on_bad_row="skip")
    settings = {"split": ldata.NoSplit(), "sampler": ldata.SequentialSampler(100), "encoder_decoder": False}
    module = ldata.InstructDataModule(source, census.byte_tokenizer(TEMPLATE), max_length=400, **settings, **options)
    batch = json.dumps({key: values.tolist() for key, values in sorted(module.batch_at(0).items())})
    return Path(module.report()["store"]).name, hashlib.sha256(batch.encode()).hexdigest()[:16]


def test_version_1_gives_the_key_and_the_batch_of_the_first_release(tmp_path):
    recorded_with_d507f28 = ("dbf8ffc5f75b90ffaa3ff65943fc7aae", "d042bfd379540d38")
    assert outcome_of(write_source(tmp_path), encoding_version=1) == recorded_with_d507f28
    assert set(outcome_of(tmp_path)).isdisjoint(recorded_with_d507f28)


@pytest.fixture
def train(command, tiny_model, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    write_rows(tmp_path / "chats.jsonl", CHATS)
    fixed = ["+data=instruct", f"model.name={tiny_model('chat', head=True)}", "data.source.path=chats.jsonl"]
    fixed += ["data.chat_template=chat.jinja", "data.max_length=128", "data/split=none", "data.sampler.batch_size=2"]
    fixed += ["data.cache_dir=cache", "optimizer=sgd", "optimizer.schedule=constant", "optimizer.warmup=0"]
    return lambda *overrides: command(*fixed, "model.lr=0.1", "logger=none", "resume=auto", *overrides)


def test_a_checkpoint_of_version_1_resumes_by_itself_also_without_its_store(train, tmp_path):
    assert train("data.encoding_version=1", "output_dir=whole", "trainer.max_steps=3")[0] == 0
    assert train("data.encoding_version=1", "output_dir=parts", "trainer.max_steps=1")[0] == 0
    for option, message in [
        ("encoding_version=2", "=1. Set that"),
        ("prompt_weight=1", "options that it did not have"),
    ]:
        status, said = train(f"data.{option}", "output_dir=parts", "trainer.max_steps=3")
        assert (status, message in said) == (2, True)

    shutil.rmtree(tmp_path / "cache")
    for steps in (2, 3):
        with pytest.warns(ldata.DataWarning, match="made with data.encoding_version=1.*init_from"):
            assert train("output_dir=parts", f"trainer.max_steps={steps}")[0] == 0
    torch.testing.assert_close(final_weights(tmp_path / "parts"), final_weights(tmp_path / "whole"), rtol=0, atol=0)
    assert len(list((tmp_path / "cache/stores").iterdir())) == 1


def test_under_a_stock_trainer_too(tiny_model, tmp_path):
    name = tiny_model("chat", head=True)

    def fit(steps, checkpoint=None, **options):
        settings = {"split": ldata.NoSplit(), "sampler": ldata.ShuffleSampler(2), "max_length": 128}
        module = ldata.InstructDataModule(CHATS, name, chat_template=TEMPLATE, **settings, **options)
        optimizer = ldata.SGD(schedule="constant", warmup=0)
        objective = ldata.InstructObjective(name, module, lr=0.1, optimizer=optimizer)
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(objective, module, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return objective.state_dict()

    whole = fit(3, encoding_version=1)
    fit(1, encoding_version=1)
    torch.testing.assert_close(fit(3, tmp_path / "1.ckpt"), whole, rtol=0, atol=0)


@pytest.mark.parametrize("prepared_only", [False, True])
def test_a_store_of_version_1_opens_without_its_source_unless_there_is_a_newer_one(tmp_path, prepared_only):
    path, tokenizer = tmp_path / "chats.jsonl", census.byte_tokenizer(TEMPLATE)

    def without_source():
        path.unlink()
        return census.shown(module(ldata.Source(path, prepared_only=prepared_only)))

    def module(source, **options):
        return census.module_for(source, tokenizer, date="2026-01-01", **options)

    old = census.shown(module(write_rows(path, CHATS), encoding_version=1))
    with pytest.warns(ldata.DataWarning, match="prepared with data.encoding_version=1, and is used as it is"):
        assert without_source() == old
    new = census.shown(module(write_rows(path, CHATS)))
    assert without_source() == new != old
