"""The defaults for each device, and sums that stay in float32 whatever the model computes in."""

import os

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from ldata.common.errors import DataWarning
from ldata.modeling import models
from ldata.modeling.devices import tf32
from ldata.modeling.grad_cache import cached_terms
from ldata.modeling.models import load_model
from ldata.modeling.rotary import keep_angles_exact
from ldata.runner import hardware
from ldata.runner.config import compose
from tests.support import corpus_rows, metrics_of, write_rows


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "overrides", "expected"),
    [
        ("cpu", False, [], ("32-true", 0)),
        ("cuda", True, [], ("bf16-mixed", 1)),
        ("cuda", False, [], ("32-true", 1)),
        ("cuda", True, ["trainer.precision=32-true", "data.num_workers=0"], ("32-true", 0)),
    ],
)
def test_defaults_follow_the_device_and_yield_to_the_user(monkeypatch, device, has_bfloat16, overrides, expected):
    if device == "cuda":
        monkeypatch.setattr(hardware, "_has_bfloat16", lambda _: has_bfloat16)
    config = compose(["+data=bert_corpus", *overrides])
    hardware.fill_in_defaults(config, torch.device(device))
    assert (config.trainer.precision, config.data.num_workers) == expected


@pytest.mark.parametrize(("device", "enabled", "expected"), [("cuda", True, "high"), ("cpu", True, "highest")])
def test_tf32_is_for_a_gpu_and_for_the_run_only(device, enabled, expected):
    with tf32(torch.device(device), enabled):
        assert torch.get_float32_matmul_precision() == expected
    assert torch.get_float32_matmul_precision() == "highest"


def test_bf16_weights_are_warned_of_and_their_loss_is_summed_in_float32(command, tmp_path, tiny_model):
    settings = ["+data=bert_corpus", f"data.source.path={write_rows(tmp_path / 'a.jsonl', corpus_rows(400, 5))}"]
    settings += [f"model.name={tiny_model(head=True)}", "model.lr=0", "trainer.max_steps=1", "data/split=count"]
    settings += ["data.split.validation=300", "data.sampler.eval_batch_size=300", "model.micro_batch_tokens=40"]
    assert command(*settings, "output_dir=exact")[0] == 0
    with pytest.warns(DataWarning, match="bf16-true keeps the weights in half precision"):
        assert command(*settings, "output_dir=half", "trainer.precision=bf16-true")[0] == 0
    assert metrics_of("half")["val/loss"] == pytest.approx(metrics_of("exact")["val/loss"], rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_grad_cache_differentiates_a_float32_loss_in_float32(dtype):
    torch.manual_seed(0)
    parts = list(torch.nn.functional.normalize(torch.randn(2, 8, 32), dim=2).requires_grad_())

    def loss(embeddings):
        with torch.autocast("cpu", enabled=False):
            return torch.nn.functional.cross_entropy(embeddings[0] @ embeddings[1].T / 0.02, torch.arange(8))

    with torch.autocast("cpu", dtype):
        total = sum(term for term, _ in cached_terms(torch.clone, parts, loss, kept=1))
    torch.testing.assert_close(torch.autograd.grad(total, parts), torch.autograd.grad(loss(parts), parts))


def test_rotary_angles_come_from_no_matrix_product_which_tf32_could_round(tiny_model):
    class AsInOlderTransformers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("inv_freq", 1e-4 ** torch.linspace(0, 1, 8))

        def forward(self, hidden, positions):
            return (self.inv_freq[None, :, None].expand(2, -1, 1) @ positions[:, None].float()).transpose(1, 2)

    older, inputs = AsInOlderTransformers(), (torch.zeros(1), torch.arange(8192).view(2, -1))
    with FlopCounterMode(display=False) as products:
        expected = older(*inputs)
    assert products.get_total_flops() > 0
    keep_angles_exact(older)
    installed = load_model(tiny_model("llama")).rotary_emb
    with FlopCounterMode(display=False) as products:
        assert torch.equal(older(*inputs), expected)
        installed(*inputs)
    assert products.get_total_flops() == 0


def test_models_get_no_kernels_from_the_hub(tiny_model, monkeypatch):
    """transformers would fetch them for a model on a GPU, by default in later versions."""
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda self, use, *_, **__: asked.append(use))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    models.load_model(tiny_model())
    models.load_with(lambda config: transformers.AutoModel.from_pretrained(config.name_or_path), tiny_model(), None)
    assert len(asked) == 2
    assert not any(asked)
    assert "USE_HUB_KERNELS" not in os.environ
