"""Kills a run at random moments, and resumes it on changing numbers of ranks and workers."""

import json
import signal
import time
from collections import defaultdict
from pathlib import Path

from pytorch_lightning import Callback

from ldata.common.files import digest_of
from tests.ranks import Job
from tests.support import contents, final_weights, last_checkpoint

ONE, DDP, FSDP, FSDP_ON_THREE = ("default", 1), ("ddp", 2), ("fsdp", 2), ("fsdp", 3)
EXACT = [
    "model.dropout=0",
    "optimizer=sgd",
    "optimizer.momentum=0.5",
    "logger=none",
    "trainer.enable_progress_bar=false",
]


class Diary(Callback):
    """Notes all that each rank's batch holds, before it is trained on."""

    def __init__(self, path):
        self.path = Path(path)

    def on_train_batch_start(self, trainer, model, batch, index):
        entry = [trainer.global_step, trainer.world_size, trainer.global_rank, list(map(digest_of, contents(batch)))]
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


def noted_in(diary):
    return f"+callbacks.diary={{_target_: tests.kills.Diary, path: {diary}}}"


def entries_of(diary):
    return list(map(json.loads, diary.read_text().split("\n")[:-1])) if diary.exists() else []


def batches_in(diary):
    """The rows of each step that all ranks began."""
    shares = defaultdict(dict)
    for step, world_size, rank, rows in entries_of(diary):
        shares[step, world_size][rank] = rows
    return {
        step: sorted(row for rows in own.values() for row in rows)
        for (step, world_size), own in shares.items()
        if len(own) == world_size
    }


def wait_for_step(job, diary, step):
    while job.is_running and not any(entry[0] >= step for entry in entries_of(diary)):
        time.sleep(0.005)


def disturb(settings, folder, steps, rng, kills, layouts):
    """Runs to the end. Returns the diaries of all starts, and for each kill its signal, layout and last step.

    Args:
        layouts: The (trainer, ranks) of each start in turn.
    """
    settings = [*settings, f"output_dir={folder}/run", f"data.cache_dir={folder}/cache", "resume=auto"]
    targets, diaries, done = sorted(rng.sample(range(steps - 4), kills)), [], []
    for target, (trainer, size) in zip([*targets, None], layouts, strict=False):
        diaries.append(diary := folder / f"{len(diaries)}.jsonl")
        workers, log = rng.randint(0, 2), diary.with_suffix(".log")
        with Job(
            "train", [[*settings, f"trainer={trainer}", f"data.num_workers={workers}", noted_in(diary)]] * size, log
        ) as job:
            if target is None:
                assert job.statuses() == [0] * size, log.read_text()
                break
            number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1])
            if number == signal.SIGKILL and rng.random() < 0.25:  # while it prepares, or reads the checkpoint
                time.sleep(rng.uniform(0.1, 2))
                for rank in range(size):  # as its launcher would, since the others may not have met it yet
                    job.send(number, rank)
            else:
                wait_for_step(job, diary, target)
                time.sleep(rng.uniform(0, 0.05))
            job.send(number, rng.randrange(size), with_workers=rng.random() < 0.5)
            statuses = job.statuses()
        last = max(batches_in(diary), default=None)
        if statuses == [0] * size:  # it was faster
            break
        assert all(statuses), (statuses, log.read_text())
        if number != signal.SIGKILL and last < steps - 1:
            saved = last_checkpoint(folder / "run")["global_step"]
            assert (statuses, saved) == ([128 + number] * size, last + 1), log.read_text()
        done.append((signal.Signals(number).name, (trainer, size), last))
    return diaries, done


def assert_same_batches(diaries, undisturbed):
    expected, seen = batches_in(undisturbed), set()
    for batches in map(batches_in, diaries):
        assert batches == {step: expected[step] for step in batches}
        seen |= batches.keys()
    assert seen == expected.keys()


def largest_difference(one, other):
    first, second = final_weights(one), final_weights(other)
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)
