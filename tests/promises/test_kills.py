"""Promise 2 under fire. `scripts/kills.py` is the long form."""

import random

import pytest

from tests import kills
from tests.kills import DDP, FSDP, FSDP_ON_THREE, ONE


# RetroMAE's run has all that masked-LM's has, and the packed one all that the padded one has.
@pytest.mark.parametrize(
    ("trained_recipe", "layouts"),
    [
        ("embed_same_task", [ONE, DDP, ONE]),
        ("retromae", [FSDP, DDP, FSDP]),
        ("instruct, packed", [ONE, FSDP_ON_THREE, FSDP]),
        ("summarize", [DDP, FSDP, ONE]),
    ],
    indirect=["trained_recipe"],
)
def test_a_run_that_is_killed_and_resumed_on_other_ranks_is_the_undisturbed_one(
    command, trained_recipe, layouts, tmp_path, tiny_model, request
):
    settings = [*trained_recipe.overrides(tmp_path / "data", tiny_model), *kills.EXACT, "model.lr=0.03"]
    settings += ["data/split=count", "data.split.validation=4", "data.sampler.batch_size=5", "trainer.max_steps=12"]
    settings += ["callbacks.checkpoint.every_n_steps=3"]
    assert command(*settings, "output_dir=whole", kills.noted_in(tmp_path / "whole.jsonl"))[0] == 0
    diaries, done = kills.disturb(settings, tmp_path, 12, random.Random(request.node.name), 2, layouts)
    assert done
    kills.assert_same_batches(diaries, tmp_path / "whole.jsonl")
    assert kills.largest_difference(tmp_path / "whole", tmp_path / "run") < 1e-5
