"""LoRA on 4-bit weights is transformers' and peft's own, and its export is merged into weights that never were."""

import pytest
import torch
import transformers
from peft import PeftModel

from ldata.modeling import load_language_model
from ldata.modeling.deferred import Deferred
from tests.promises.conftest import RECIPES
from tests.ranks import run_on_two_ranks
from tests.support import exported_weights, final_weights, metrics_of

FOUR_BITS = ["model/lora=default", "model.lora.frozen_dtype=nf4", "model.lora.tokens=none"]
IDS = torch.arange(100, 140)[None]


@pytest.fixture
def settings(tmp_path, tiny_model):
    settings = [*RECIPES["instruct"].overrides(tmp_path / "data", tiny_model), *FOUR_BITS, "model.lr=0.03"]
    return [
        *settings,
        "data/split=count",
        "data.split.validation=5",
        "optimizer.schedule=constant",
        "optimizer.warmup=0",
    ]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_logits_and_gradients_are_those_of_transformers_4_bit_model(family, tiny_model):
    folder = tiny_model(family, head=True)
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=bits, dtype="bfloat16")
    ours, unquantised = (load_language_model(folder, 0, dtype) for dtype in ("nf4", "bfloat16"))
    assert any(isinstance(weight, Deferred) for weight in ours.parameters())
    results = []
    for model in (theirs.eval(), ours, unquantised):
        output = model(IDS, labels=IDS)
        results.append((output.logits, torch.autograd.grad(output.loss, model.get_input_embeddings().weight)[0]))
    torch.testing.assert_close(results[1], results[0])
    assert not torch.equal(results[1][0], results[2][0])


def test_it_resumes_also_under_ddp_and_is_merged_into_the_unquantised_base(command, settings, tiny_model, tmp_path):
    settings += ["optimizer=adamw_8bit", "trainer.max_steps=3"]
    assert command(*settings, "output_dir=whole")[0] == 0
    assert command(*settings, "output_dir=resumed", "trainer.max_steps=1")[0] == 0
    assert command(*settings, "output_dir=resumed", "trainer.max_steps=2", "resume=auto")[0] == 0
    assert command(*settings, "output_dir=ranks", "resume=resumed/checkpoints/last.ckpt")[0] == 0
    torch.testing.assert_close(final_weights("ranks"), final_weights("whole"), rtol=0, atol=0)
    assert all("lora_" in name for name in final_weights("whole"))
    run_on_two_ranks("train", *settings, "output_dir=resumed", "resume=auto")
    assert metrics_of("resumed")["val/loss"] == pytest.approx(metrics_of("whole")["val/loss"], rel=0.01)

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("chat", head=True), dtype="bfloat16").float()
    expected = PeftModel.from_pretrained(base, tmp_path / "whole/export/adapter").merge_and_unload().state_dict()
    merged = exported_weights("whole/export")
    torch.testing.assert_close(merged, {name: expected[name] for name in merged})
    assert "quantization_config" not in (tmp_path / "whole/export/config.json").read_text()


@pytest.mark.parametrize("recipe", ["embed_same_task", "retromae", "summarize"])
def test_other_recipes_train_on_them_also_without_autocast(recipe, command, tiny_model, tmp_path):
    settings = [*RECIPES[recipe].overrides(tmp_path / "data", tiny_model), *FOUR_BITS[:2], "optimizer.warmup=0"]
    status, output = command(*settings, "trainer.max_steps=1", "output_dir=run")
    assert status == 0, output
    assert all(weight.any() for name, weight in final_weights("run").items() if "lora_B" in name)


def test_what_cannot_be_sharded_is_refused(command, settings):
    assert "does not shard 4-bit" in command(*settings, "trainer=fsdp")[1]
    unquantised = [*settings, "model.lora.frozen_dtype=bfloat16", "optimizer=adamw_8bit"]
    assert "take no sharded weights" in command(*unquantised, "trainer=fsdp")[1]
