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
