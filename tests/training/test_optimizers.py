import copy
import pkgutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import ReduceLROnPlateau

import ldata
from ldata.objectives.schedules import WarmStableDecay
from tests.support import final_weights


@given(losses=st.lists(st.sampled_from([1.0, 2.0, 0.99999, 0.5]), max_size=20), patience=st.integers(0, 3))
def test_the_plateau_schedule_is_torchs_and_survives_a_checkpoint(losses, patience):
    model, settings = torch.nn.Linear(1, 1), ldata.SGD(0, "plateau", patience=patience, min_lr=0.003)
    optimizer, scheduler = settings.build(model, 1.0, -1)
    reference = ReduceLROnPlateau(torch.optim.SGD(model.parameters(), 1.0), patience=patience, min_lr=0.003)
    for loss in losses:
        state = scheduler.state_dict()
        optimizer, scheduler = settings.build(model, 1.0, -1)
        scheduler.load_state_dict(state)
        settings.observe(scheduler, loss)
        optimizer.step(), scheduler.step(), reference.step(loss)
        assert abs(optimizer.param_groups[0]["lr"] - reference.get_last_lr()[0]) < 1e-12


@pytest.mark.parametrize(
    ("name", "options", "states"),
    [
        ("torch.optim.Adam", {"amsgrad": True}, 3),
        ("torch.optim.Adafactor", {}, 0),
        ("bitsandbytes.optim.AdamW8bit", {"betas": [0.8, 0.9]}, 0.5),
    ],
)
def test_a_named_optimiser_steps_as_its_class_does_and_knows_its_memory(name, options, states):
    named = ldata.NamedOptimizer(name=name, options=options, warmup=0, schedule="constant", weight_decay=0.1)
    assert named.states_per_weight() == pytest.approx(states, abs=0.03)
    layer = torch.nn.Linear(80, 80, bias=False)
    reference = copy.deepcopy(layer)
    own = pkgutil.resolve_name(name)(reference.parameters(), lr=0.01, weight_decay=0.1, **options)
    for module, optimizer in ((layer, named.build(layer, 0.01, 5)[0]), (reference, own)):
        for _ in range(2):
            module(torch.ones(80)).square().sum().backward()
            optimizer.step()
    assert torch.equal(layer.weight, reference.weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "torch.optim.AdamV"}, "cannot be imported"),
        ({"name": "torch.nn.Linear"}, "no subclass"),
        ({"name": "torch.optim.Adam", "options": {"momentum": 1}}, "momentum.*optimizer.options"),
        ({"name": "torch.optim.Adam", "options": {"lr": 1}}, "model.lr"),
        ({"name": "torch.optim.Rprop", "weight_decay": 0.1}, "has none"),
    ],
)
def test_mistakes_in_naming_an_optimiser(arguments, message):
    with pytest.raises(ldata.UserError, match=message):
        ldata.NamedOptimizer(**arguments)


def rates(steps, **options):
    _, scheduler = ldata.SGD(**options).build(torch.nn.Linear(1, 1), 1.0, steps)
    return [scheduler.lr_lambdas[0](step) for step in range(steps + 1)]


def test_warm_up_stable_decay_and_a_floor_for_cosine():
    assert rates(8, schedule="wsd", warmup=2, cooldown=0.5, min_lr=0.2) == pytest.approx(
        [0, 0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    )
    assert rates(3, schedule="wsd", warmup=0) == [1, 1, 1, 1]
    assert rates(3, schedule="cosine", warmup=1, min_lr=0.2) == pytest.approx([0, 1, 0.6, 0.2])
    with pytest.raises(ldata.UserError, match=r"cooldown needs optimizer\.schedule=wsd"):
        ldata.SGD(cooldown=5)


@given(*[st.tuples(st.integers(0, 4), st.integers(8, 12))] * 2, st.integers(1, 8))
def test_a_cool_down_may_change_only_if_the_past_keeps_its_rates(before, after, steps_done):
    earlier, now = (WarmStableDecay.of(2, *each) for each in (before, after))
    if all(earlier.factor(step) == now.factor(step) for step in range(steps_done)):
        now.check_has_past_of(earlier, steps_done)
    else:
        with pytest.raises(ldata.UserError, match="cool"):
            now.check_has_past_of(earlier, steps_done)


def test_a_branch_that_cools_down_ends_as_a_run_that_planned_it(train, tmp_path):
    stable = ["optimizer.schedule=wsd", "optimizer.warmup=2"]
    train(*stable, "trainer.max_steps=6", "callbacks.checkpoint.keep_every=4")
    cooling = [*stable, "optimizer.cooldown=3", "trainer.max_steps=7"]
    assert "Set trainer.max_steps=9 or more" in train(*cooling, "resume=auto", status=2)
    train(*cooling, "resume=out/checkpoints/step-4.ckpt", "output_dir=branch")
    train(*cooling, "output_dir=planned")
    torch.testing.assert_close(final_weights(tmp_path / "branch"), final_weights(tmp_path / "planned"), rtol=0, atol=0)
