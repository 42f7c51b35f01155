"""Token rows resume exactly, and a LoRA checkpoint that has trained fewer of them, or none, still serves."""

import pytest
import torch
from safetensors.torch import load_file

from ldata import export
from tests import kills
from tests.letter_models import CHAT_TEMPLATE, CHAT_TOKENS, CHATS, LETTERS, letter_model, letter_tokenizer, saved
from tests.ranks import run_on_two_ranks
from tests.support import final_weights, write_rows

PAIRS = [{"query": f"Box {number}", "pos": [f"Shelf {number}"], "prompt": "Find it."} for number in range(16)]


def as_the_first_release_wrote_it(run):
    path = run / "checkpoints/last.ckpt"
    checkpoint = torch.load(path)
    record = checkpoint["ldata_objective"]
    del record["token_rows"]
    for key in ("revision", "trust_remote_code", "from_pretrained", "lora.tokens (their ids)"):
        del record["settings"][f"model.{key}"]
    torch.save(checkpoint, path)
    config = run / "config.yaml"
    lines = config.read_text().splitlines(keepends=True)
    config.write_text("".join(line for line in lines if not line.startswith(("    tokens:", "    base:"))))


@pytest.fixture(params=["instruct", "embed_same_task"])
def case(request, command, tmp_path):
    """Returns what trains, and the value of `model.lora.tokens` that trains as the first release did."""
    if request.param == "instruct":  # an untied head, and chat tokens that the base has not trained
        model = letter_model(rows=LETTERS + len(CHAT_TOKENS))
        model.lm_head.weight.data[LETTERS:] = model.lm_head.weight.data[LETTERS].clone()
        base = saved(tmp_path / "base", model, letter_tokenizer(*CHAT_TOKENS, chat_template=CHAT_TEMPLATE))
        rows, older = CHATS, "none"
    else:  # one of three markers lands in a spare row
        base, rows, older = saved(tmp_path / "base", letter_model(rows=LETTERS + 1)), PAIRS, "appended"
    settings = [
        f"+data={request.param}",
        f"model.name={base}",
        f"data.source.path={write_rows(tmp_path / 'a.jsonl', rows)}",
    ]
    settings += ["model/lora=default", "model.lr=0.01", "optimizer.warmup=0", "optimizer.schedule=constant"]
    settings += ["data/split=none", "data.sampler.batch_size=4", "logger=none"]

    def train(*overrides, status=0):
        actual, output = command(*settings, *overrides)
        assert actual == status, output
        return output

    return train, f"model.lora.tokens={older}"


def test_it_exports_and_starts_a_run_by_itself_and_resumes_with_the_named_option(case, command, tmp_path):
    train, older = case
    train(older, "output_dir=whole", "trainer.max_steps=3")
    train(older, "output_dir=old", "trainer.max_steps=2")
    as_the_first_release_wrote_it(tmp_path / "old")
    expected = load_file("old/export/model.safetensors")

    start = "init_from=old/checkpoints/last.ckpt"
    assert command(start, "output_dir=exported", main=export.main, run_from="init_from")[0] == 0
    train(start, "output_dir=started", "model.lr=0", "trainer.max_steps=1")
    for run in ("exported", "started"):
        torch.testing.assert_close(load_file(f"{run}/export/model.safetensors"), expected, rtol=0, atol=1e-6)

    resuming = ["output_dir=old", "resume=auto", "trainer.max_steps=3"]
    assert f"set {older}." in train(*resuming, status=2)
    assert "model.from_pretrained" in train(*resuming, older, "model.from_pretrained.rms_norm_eps=0.1", status=2)
    train(*resuming, older)
    torch.testing.assert_close(final_weights("old"), final_weights("whole"), rtol=0, atol=0)


def test_trained_rows_resume_exactly_and_are_never_dropped(case, tmp_path):
    train, older = case
    train("output_dir=whole", "trainer.max_steps=3")
    train("output_dir=halves", "trainer.max_steps=2")
    assert "model.lora.tokens (their ids): was" in train("output_dir=halves", "resume=auto", older, status=2)
    train("output_dir=halves", "resume=auto", "trainer.max_steps=3")
    torch.testing.assert_close(final_weights("halves"), final_weights("whole"), rtol=0, atol=0)
    assert max(weight.shape[0] for weight in final_weights("whole").values()) < LETTERS
    assert "model.lora.tokens" in train("init_from=whole/checkpoints/last.ckpt", older, "output_dir=new", status=2)


@pytest.mark.slow
def test_two_ranks_train_the_rows_of_a_head_as_one_does(command, tmp_path):
    base = saved(tmp_path / "base", letter_model(), letter_tokenizer(*CHAT_TOKENS, chat_template=CHAT_TEMPLATE))
    settings = ["+data=instruct", f"model.name={base}", f"data.source.path={write_rows(tmp_path / 'a.jsonl', CHATS)}"]
    settings += ["model/lora=default", "model.lr=0.2", "optimizer.warmup=0", "trainer.max_steps=3", *kills.EXACT]
    assert command(*settings, "output_dir=one")[0] == 0
    run_on_two_ranks("train", *settings, "output_dir=two")
    assert any("lm_head.token_adapter" in name for name in final_weights("two"))
    assert kills.largest_difference("one", "two") < 1e-5
