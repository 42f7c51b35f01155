"""Real ranks, started as torchrun starts them, but forked from a process that has done the slow imports once."""

import importlib
import multiprocessing
import os
import socket
import sys
from multiprocessing.connection import wait

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "ldata.training.runner",
        "transformers.modeling_utils",
        "transformers.models.auto.tokenization_auto",
        "torch._dynamo",
    ]
)


def run_on_two_ranks(command, *overrides):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test")
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    arguments = [*map(str, overrides), "trainer=ddp", "trainer.devices=2"]
    ranks = [_FORKS.Process(target=_rank, args=(rank, command, arguments, environment, os.getcwd())) for rank in (0, 1)]  # noqa: PTH109
    try:
        for rank in ranks:
            rank.start()
        while (running := [rank.sentinel for rank in ranks if rank.is_alive()]) and not any(r.exitcode for r in ranks):
            wait(running)
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def _rank(rank, command, arguments, environment, folder):
    from pytorch_lightning.utilities import rank_zero_only

    from ldata import cli

    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # as in a process that a shell starts
    rank_zero_only.rank = rank  # Lightning reads it when it is imported
    sys.argv = ["ldata", *arguments]
    cli.run(importlib.import_module(f"ldata.{command}").main)
