"""A store under kills, full disks, other jobs and missing sources."""

import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

import ldata
from ldata import stores
from ldata.common import cache_layout, files
from ldata.store import store
from tests.support import (
    BYTE_BPE,
    Logging,
    contents,
    embed_module,
    epoch_of,
    toy_module,
    toy_rows,
    write_embed_mix,
    write_rows,
)

FORKS = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _as_if_large_and_old(monkeypatch):
    monkeypatch.setattr(store, "_WORTH_A_CACHE", 0)
    monkeypatch.setattr(files, "_SETTLED_NS", -(10**9))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


def batches(module):
    return list(map(contents, epoch_of(module)))


def start(work):
    (process := FORKS.Process(target=work)).start()
    return process


@pytest.mark.slow
def test_a_kill_before_any_rename_leaves_a_store_that_is_finished_next_time(tmp_path, small_parts):
    folder = write_embed_mix(tmp_path / "data", rows=3)
    expected = batches(embed_module(folder))
    small_parts()

    def prepare_until(count, cache):
        def rename(*paths, original=os.replace, left=[count]):  # noqa: B006
            left[0] -= 1
            return original(*paths) if left[0] else os.kill(os.getpid(), signal.SIGKILL)

        os.replace = rename
        embed_module(folder, cache_dir=cache).report()

    for count in range(1, 1000, 2):
        cache = tmp_path / f"cache{count}"
        (process := start(lambda: prepare_until(count, cache))).join()  # noqa: B023
        assert batches(embed_module(folder, cache_dir=cache)) == expected
        if not process.exitcode:
            break
    assert count > 30


def as_torchrun(rank):
    return {"TORCHELASTIC_RUN_ID": "test", "RANK": str(rank), "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}


def as_slurm_array(rank):
    values = {"ID": 10 + 5 * rank, "MIN": 10, "STEP": 5, "COUNT": 3}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(("file_count", "environment"), [(1, as_torchrun), (6, as_torchrun), (6, as_slurm_array)])
def test_ranks_divide_the_parts_and_outlive_one_another(tmp_path, small_parts, parsed, file_count, environment):
    rows = toy_rows(600)
    for index in range(file_count):
        write_rows(tmp_path / "data" / f"{index}.jsonl", rows[index::file_count])
    expected = batches(toy_module(tmp_path / "data"))
    small_parts()

    def prepare(rank, cache):
        os.environ.update(environment(rank))
        assert batches(toy_module(tmp_path / "data", Logging, cache_dir=tmp_path / cache)) == expected

    ranks = [start(lambda rank=rank: prepare(rank, "cache")) for rank in range(3)]
    assert [rank.join() or rank.exitcode for rank in ranks] == [0, 0, 0]
    done = parsed()
    assert sorted(text for _, text in done) == sorted(row["text"] for row in rows)
    assert len({process for process, _ in done}) == 3

    ranks = [start(lambda rank=rank: prepare(rank, "other")) for rank in range(3)]
    while not (tmp_path / "parsed.log").exists() or str(ranks[0].pid) not in (tmp_path / "parsed.log").read_text():
        time.sleep(0.001)
    ranks[0].kill()
    assert [rank.join() or rank.exitcode for rank in ranks] == [-signal.SIGKILL, 0, 0]


def test_a_disk_that_takes_no_more_is_named_and_costs_no_finished_file(tmp_path):
    write_rows(tmp_path / "data" / "a.jsonl", toy_rows(3))
    words = random.Random(0).choices(["red", "stone", "river"], k=20_000)
    write_rows(tmp_path / "data" / "b.jsonl", [{"text": "long " * 2 + " ".join(words)}])

    def prepare():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        with pytest.raises(ldata.UserError, match=r"File too large.*room to spare"):
            toy_module(tmp_path / "data").prepare_data()

    (process := start(prepare)).join()
    assert process.exitcode == 0
    cache = Path(os.environ["LDATA_CACHE"])
    assert (len(list(cache.glob("stores/*/inputs/*"))), list(cache.glob("**/*.tmp"))) == (1, [])
    assert toy_module(tmp_path / "data").report()["rows_read"] == 4


def test_a_file_system_without_locks_serves(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert toy_module(write_rows(tmp_path / "a.jsonl", toy_rows(3))).report()["rows_read"] == 3


def make_read_only(monkeypatch):
    """Permissions would not stop a test that runs as root."""

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    for owner, name in ((Path, "mkdir"), (os, "replace"), (os, "utime"), (cache_layout, "FileLock")):
        monkeypatch.setattr(owner, name, refuse)


def test_a_read_only_store_serves_without_its_source(tmp_path, monkeypatch):
    folder = write_embed_mix(tmp_path / "data")
    (folder / "normal.jsonl").write_text((folder / "normal.jsonl").read_text() + "{broken\n")
    source, split = ldata.Source(folder, on_bad_row="skip"), ldata.HashSplit(0.3)
    expected = batches(embed_module(source, split=split, cache_dir=tmp_path / "other"))
    first = embed_module(source, cache_dir=tmp_path / "cache")
    report, state = first.report(), first.state_dict()
    shutil.rmtree(folder)
    make_read_only(monkeypatch)

    module = embed_module(source, cache_dir=tmp_path / "cache")
    with pytest.warns(ldata.DataWarning, match="No file is at .*data any more"):
        assert (module.report(), module.state_dict()) == (report, state)
    assert ldata.pipeline_of(module).store.place(15) == ldata.pipeline_of(first).store.place(15)
    assert batches(embed_module(source, split=split, cache_dir=tmp_path / "cache")) == expected
    with pytest.raises(ldata.UserError, match="not prepared with this tokenizer"):
        embed_module(source, BYTE_BPE, cache_dir=tmp_path / "cache").prepare_data()
    with pytest.raises(ldata.UserError, match="with other options for reading it"):
        embed_module(source, tasks={"normal": {"prompt": "Other."}}, cache_dir=tmp_path / "cache").prepare_data()


def test_no_change_of_a_source_goes_unnoticed_unless_that_is_asked_for(tmp_path):
    def rows(**options):
        return toy_module(ldata.Source(tmp_path / "data", **options)).report()["rows_read"]

    path = write_rows(tmp_path / "data" / "a.jsonl", toy_rows(2))
    with pytest.raises(ldata.UserError, match="prepare without it first"):
        rows(prepared_only=True)
    assert rows() == rows() == 2
    more = write_rows(tmp_path / "data" / "deep" / "b.jsonl", toy_rows(3))
    assert (rows(prepared_only=True), rows(), rows(prepared_only=True)) == (2, 5, 5)
    write_rows(path, toy_rows(4))
    assert rows() == 7
    more.unlink()
    assert rows() == 4
    assert toy_module([path]).report()["rows_read"] == 4
    with pytest.raises(ldata.UserError, match="nothing is at"):
        toy_module([path, more]).prepare_data()


def test_nothing_in_a_cache_is_unpickled(tmp_path, monkeypatch):
    folder = write_embed_mix(tmp_path / "data", rows=4)
    expected = batches(embed_module(folder))
    kinds = {path.suffix for path in Path(os.environ["LDATA_CACHE"]).glob("**/*") if path.is_file()}
    assert kinds - {".lock"} == {".json", ".arrow"}
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(f"pickle.{name}", None)
    assert batches(embed_module(folder)) == expected


def test_the_list_of_stores_escapes_terminal_codes_in_a_files_name(tmp_path, capsys):
    toy_module(write_rows(tmp_path / "red\x1b[31m.jsonl", toy_rows(3))).prepare_data()
    assert stores.main([]) == 0
    assert r"red\x1b[31m.jsonl" in capsys.readouterr().out


def test_stores_are_listed_checked_and_removed(tmp_path, capsys, parsed):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert stores.main(arguments) == status
        return "".join(capsys.readouterr())

    old, kept = (write_rows(tmp_path / f"{count}.jsonl", toy_rows(count)) for count in (300, 5))
    folder = Path(toy_module(old, Logging).report()["store"])
    expected = batches(toy_module(kept, Logging))
    other = Path(embed_module(write_embed_mix(tmp_path / "mix")).report()["store"])
    assert all(text in run() for text in (folder.name[:8], "305 rows", str(kept), "EmbedSameTaskDataModule"))

    assert "are whole" in run("check")
    assert "holds no store" in run("check", "--cache-dir", "nowhere", status=2)
    memo = max(folder.glob("derived/*.arrow"), key=lambda path: path.stat().st_size)
    content = memo.read_bytes()
    files.write_whole(memo, content[:1500] + bytes(100) + content[1600:])
    assert memo.name in run("check", status=1)
    shard = min(folder.glob("shards/*"), key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[::-1])
    assert shard.name in run("check", status=1)
    assert f"{shard.name} is missing" in run("check", status=1)
    assert batches(toy_module(kept, Logging)) == expected

    for path in folder.glob("**/*"):
        os.utime(path, (0, time.time() - 40 * files.DAY))
    toy_module(kept, Logging).prepare_data()
    parsed()
    assert "Say what to remove" in run("remove", status=2)
    assert "names no single store" in run("remove", "xyz", status=2)
    hidden = old.rename(tmp_path / "hidden")
    assert "may be the only copy" in run("remove", "--unused-for", "30")
    assert len(list(folder.glob("shards/*"))) == 2
    hidden.rename(old)
    run("remove", "--unused-for", "30")
    assert len(list(folder.glob("shards/*"))) == 1
    assert batches(toy_module(kept, Logging)) == expected
    assert not (tmp_path / "parsed.log").exists()
    run("remove", other.name[:8])
    assert (folder.exists(), other.exists()) == (True, False)
