"""Kills a run of each recipe at random moments, and compares its batches and weights with an undisturbed run's.

usage: python scripts/kills.py [--kills 12] [--seed 0] [RECIPE ...]

Each start is in one process, under DDP on two ranks, or under FSDP on two or three, and has up to two workers. The data
are the bundled samples, and the models tiny ones.
"""

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for the harness, which the tests share

from tests import kills, tiny_models
from tests.ranks import Job

RECIPES = {
    "embed_same_task": ("bert", False, ["model.temperature=0.2", "data.collator.max_examples=3"]),
    "bert_corpus": ("bert", True, ["data.max_length=64", "data.sampler.block_size=4"]),
    "retromae": ("bert", True, ["data.max_seq_length=64"]),
    "summarize": ("distilgpt2", True, ["data.query.length=64", "data.response.length=16"]),
    "instruct": ("chat", True, ["data/collator=packed", "data.max_length=256"]),
}
STEPS_FOR_A_KILL = 8


def changing_layouts(rng: random.Random) -> Iterator[tuple[str, int]]:
    layout = None
    while True:
        layout = rng.choice(
            [each for each in (kills.ONE, kills.DDP, kills.FSDP, kills.FSDP_ON_THREE) if each != layout]
        )
        yield layout


def try_recipe(name: str, count: int, rng: random.Random, folder: Path) -> int:
    architecture, has_head, own = RECIPES[name]
    steps = count * STEPS_FOR_A_KILL
    settings = [f"+data={name}", f"model.name={tiny_models.write(folder / 'model', architecture, has_head, 2)}", *own]
    settings += [*kills.EXACT, "model.lr=0.01", "data.sampler.batch_size=7", f"trainer.max_steps={steps}"]
    settings += ["callbacks.checkpoint.every_n_steps=2", "trainer.val_check_interval=5"]
    settings += ["trainer.check_val_every_n_epoch=null"]
    whole = [f"output_dir={folder}/whole", f"data.cache_dir={folder}/own", kills.noted_in(folder / "whole.jsonl")]
    with Job("train", [[*settings, *whole]], folder / "whole.log") as job:
        assert job.statuses() == [0], (folder / "whole.log").read_text()
    diaries, done = kills.disturb(settings, folder, steps, rng, count, changing_layouts(rng))
    kills.assert_same_batches(diaries, folder / "whole.jsonl")
    difference = kills.largest_difference(folder / "whole", folder / "run")
    signals = ", ".join(f"{count} {name}" for name, count in sorted(Counter(kill[0] for kill in done).items()))
    print(f"{name}: {steps} equal batches through {signals}; weights differ by at most {difference:.1e}", flush=True)
    assert difference < 1e-5
    return len(done)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", default=list(RECIPES))
    parser.add_argument("--kills", type=int, default=12, help="for each recipe")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONPATH=sys.path[0])
    total = 0
    for name in arguments.recipes:
        with tempfile.TemporaryDirectory() as folder:
            total += try_recipe(name, arguments.kills, random.Random(f"{arguments.seed} {name}"), Path(folder))
    print(f"{total} kills in all")


if __name__ == "__main__":
    main()
