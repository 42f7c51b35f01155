import copy
import pkgutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import ReduceLROnPlateau

import ldata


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
