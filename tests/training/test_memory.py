"""What a step holds, and what a run says when that does not fit."""

import pytest
import torch

from ldata.common.errors import DataWarning
from ldata.modeling import memory
from ldata.modeling.memory import Activations, MemoryEstimate
from ldata.runner.hardware import memory_errors

GPU = torch.device("cuda")


@pytest.mark.parametrize(("autocast", "per_pass", "per_token"), [(False, 0, 400), (True, 20_000, 200)])
def test_the_probe_tells_activations_from_weights_and_their_casts(autocast, per_pass, per_token):
    model = torch.nn.Linear(100, 100, bias=False)  # keeps its input, and the weight in the type that it computed in

    def forward(rows):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            model(torch.ones(rows * 10, 100, requires_grad=True))
        return rows * 10

    assert memory.measure_activations(model, forward)[:2] == (per_pass, per_token)


def test_a_tensor_that_several_operations_keep_counts_once():
    def forward(rows):
        states = torch.ones(rows, 100, requires_grad=True)
        _ = states.sin() + states.cos()
        return rows

    activations = memory.measure_activations(torch.nn.Identity(), forward)
    assert (activations.per_token, activations.read_per_token) == (400, 800)


def test_only_trained_weights_have_gradients_moments_and_buckets():
    model = torch.nn.Sequential(*(torch.nn.Linear(10, 10, bias=False) for _ in range(3)))
    model[0].requires_grad_(False).bfloat16()
    fixed = memory.fixed_bytes(model, 2, is_ddp=True, loss_buffers=7)
    assert fixed == {"weights": 1000, "gradients": 1200, "optimiser": 1600, "DDP's buckets": 800, "loss": 7}


def test_the_chosen_micro_batch_fits_and_a_larger_one_is_warned_of():
    estimate = MemoryEstimate(GPU, 80 * 10**9, {"weights": 40 * 10**9}, Activations(10**9, 10**6, 10**6, 512))
    assert 0.8 * estimate.capacity < estimate.peak(estimate.tokens_that_fit()) < estimate.capacity
    with pytest.warns(DataWarning, match=r"91\.0 of 80\.0 GB .* Lower model.micro_batch_tokens"):
        estimate.check(512, 50_000, "")
    with pytest.warns(DataWarning, match="greatest length allowed .* Use less"):
        estimate.check(50_000, 1000, "Use less.")


def test_a_model_that_does_not_fit_is_refused_before_the_first_step(train, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_host_memory", lambda: 3_000_000)
    output = train(status=2)
    assert "The model does not fit cpu: a step needs" in output
    ways = ["model.gradient_checkpointing=true", "trainer=fsdp", "adamw_8bit", "model/lora=default", "dtype=nf4"]
    assert all(way in output for way in ways)
    assert not list(tmp_path.glob("out/checkpoints/*"))


def test_running_out_of_memory_names_the_ways_out():
    wanted = r"^CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. Use less.$"
    with pytest.raises(ValueError, match=wanted), memory_errors("Use less."):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. See the docs")
