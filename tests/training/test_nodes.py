"""Jobs of several nodes, on this machine's loopback."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests import kills
from tests.ranks import Job, free_port
from tests.support import corpus_rows, metrics_of, write_rows

ROOT = Path(__file__).parents[2]
STEPS = 30


@pytest.fixture
def settings(tmp_path, tiny_model):
    for index in range(4):
        write_rows(tmp_path / "data" / f"{index}.jsonl", corpus_rows(20 + index, sentences=3))
    return [
        *["+data=bert_corpus", f"data.source.path={tmp_path}/data", f"model.name={tiny_model(head=True)}"],
        *[*kills.EXACT, "model.lr=0.03", "data.sampler.batch_size=7", f"trainer.max_steps={STEPS}"],
        "callbacks.checkpoint.every_n_steps=2",
    ]


@pytest.fixture
def start(tmp_path):
    """Starts a launch script, and leaves none of its processes behind."""
    started = []

    def start(script, arguments, **variables):
        environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)} | variables
        with (tmp_path / "log").open("a") as log:
            command = [ROOT / "scripts/launch" / script, *arguments]
            started.append(psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT, cwd=tmp_path))
        return started[-1]

    yield start
    for process in (process for process in started if process.poll() is None):
        for each in (*process.children(recursive=True), process):
            each.kill()


def wait_for_step(diary, step, process, log):
    while not any(entry[0] >= step for entry in kills.entries_of(diary)):
        assert process.poll() is None, log.read_text()
        time.sleep(0.01)


def assert_is_the_single_process_run(command, settings, tmp_path):
    assert command(*settings, "output_dir=whole", kills.noted_in(tmp_path / "whole.jsonl"))[0] == 0
    kills.assert_same_batches([tmp_path / "diary"], tmp_path / "whole.jsonl")
    assert kills.largest_difference(tmp_path / "whole", tmp_path / "run") < 1e-5
    assert metrics_of(tmp_path / "run") == pytest.approx(metrics_of(tmp_path / "whole"), abs=1e-4)


def test_two_nodes_with_their_own_caches_survive_a_lost_worker(command, settings, start, tmp_path):
    arguments = [*settings, "output_dir=run", kills.noted_in(tmp_path / "diary")]
    job = {"NODES": "2", "RANKS_PER_NODE": "1", "FIRST_NODE": f"127.0.0.1:{free_port()}", "GLOO_SOCKET_IFNAME": "lo"}
    job["RESTARTS"] = "1"
    nodes = [start("torchrun", arguments, LDATA_CACHE=str(tmp_path / f"cache{node}"), **job) for node in (0, 1)]
    wait_for_step(tmp_path / "diary", 5, nodes[0], tmp_path / "log")
    nodes[1].children()[0].kill()
    assert [node.wait() for node in nodes] == [0, 0], (tmp_path / "log").read_text()
    assert (tmp_path / "log").read_text().count("Resuming from") == 1
    assert [len(list(tmp_path.glob(f"cache{node}/stores/*/inputs/*"))) for node in (0, 1)] == [4, 4]
    assert_is_the_single_process_run(command, settings, tmp_path)


SRUN = """#!/usr/bin/env bash
shift
export SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_NNODES=2 SLURM_STEP_NUM_NODES=2 SLURM_NTASKS_PER_NODE=1
SLURM_LOCALID=0 SLURM_PROCID=1 SLURM_NODEID=1 "$@" &
SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NODEID=0 "$@"
status=$?
wait
exit $status
"""


def test_under_a_stand_in_for_slurm_the_requeue_signal_saves_and_requeues(command, settings, start, tmp_path):
    (tmp_path / "bin").mkdir()
    for name, script in (("srun", SRUN), ("scontrol", f'#!/bin/sh\necho "$@" >{tmp_path}/requeued\n')):
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    arguments = [*settings, "output_dir=run", "data.num_workers=1", kills.noted_in(tmp_path / "diary")]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    job = start("slurm", arguments, PATH=f"{tmp_path}/bin:{os.environ['PATH']}", SLURM_JOB_ID="7", **place)
    wait_for_step(tmp_path / "diary", 5, job, tmp_path / "log")
    for process in job.children()[0].children(recursive=True):  # loader workers too
        process.send_signal(signal.SIGUSR1)
    assert job.wait() == 128 + signal.SIGUSR1, (tmp_path / "log").read_text()
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    last = max(kills.batches_in(tmp_path / "diary"))
    assert f"after step {last + 1}" in command(*arguments, "resume=auto")[1]
    assert_is_the_single_process_run(command, settings, tmp_path)


def test_ranks_share_one_new_output_folder_and_the_preparation(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Job("train", [[*settings, "trainer.max_steps=1"]] * 2) as job:
        assert job.statuses() == [0, 0]
    [run] = (tmp_path / "outputs").iterdir()
    assert metrics_of(run)["step"] == 1


def test_ranks_that_see_different_data_all_stop(settings, tmp_path):
    write_rows(shutil.copytree(tmp_path / "data", tmp_path / "other") / "2.jsonl", corpus_rows(22)[::-1])
    settings += [f"output_dir={tmp_path}/run"]
    with Job("train", [settings, [*settings, f"data.source.path={tmp_path}/other"]], tmp_path / "log") as job:
        assert job.statuses() == [2, 2]
    log = (tmp_path / "log").read_text()
    assert "These ranks see other data or settings than rank 0: 1.\n  data.source[2]: " in log
    assert "Traceback" not in log
    assert not (tmp_path / "run").exists()


def test_a_slow_rank_does_not_trip_the_process_groups_time_out(settings, tmp_path):
    strategy = (
        "{_target_: pytorch_lightning.strategies.DDPStrategy, timeout: {_target_: datetime.timedelta, seconds: 4}}"
    )
    settings += [f"output_dir={tmp_path}/run", "trainer.max_steps=1", f"trainer.strategy={strategy}"]
    settings += ["data._target_=tests.support.SlowOnRankOne"]
    with Job("train", [[*settings, f"data.cache_dir={tmp_path}/{rank}"] for rank in (0, 1)], tmp_path / "log") as job:
        assert job.statuses() == [0, 0], (tmp_path / "log").read_text()


def test_several_nodes_need_a_launcher(command, settings):
    status, output = command(*settings, "trainer=ddp", "trainer.num_nodes=2")
    assert (status, "torchrun or srun" in output) == (2, True)
