"""Large inputs are prepared in parts, by several processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import pandas
import pytest
from filelock import FileLock

import ldata
from tests.support import (
    Logging,
    ToyDataModule,
    contents,
    corpus_module,
    corpus_rows,
    embed_module,
    epoch_of,
    run_python,
    toy_module,
    toy_rows,
    write_embed_mix,
    write_rows,
)


def outcome(module):
    return (
        list(map(contents, epoch_of(module))),
        module.report() | {"store": None, "rejected_rows": None, "texts_stored": None},
        module.state_dict(),
    )


@pytest.mark.parametrize("num_proc", [1, 3])
@pytest.mark.parametrize("form", ["corpus", "dataset", "shared texts"])
def test_neither_parts_nor_processes_change_anything(tmp_path, small_parts, form, num_proc):
    rows = corpus_rows(50, sentences=6)
    rows[7]["text"], rows[30]["text"], rows[31]["text"], rows[44]["text"] = "", None, " ", None
    if form == "shared texts":
        source, make = write_embed_mix(tmp_path / "data", rows=7), embed_module
    else:
        write_rows(tmp_path / "data" / "a.jsonl", rows).with_name("empty.jsonl").touch()
        path = tmp_path / "data" if form == "corpus" else datasets.Dataset.from_list(rows)
        source, make = (
            ldata.Source(path, on_bad_row="skip"),
            lambda *args, **more: corpus_module(*args, max_length=24, **more),
        )
    whole = make(source, num_proc=1)
    expected = outcome(whole)
    small_parts()
    module = make(source, num_proc=num_proc, cache_dir=tmp_path / "parts")
    assert outcome(module) == expected == outcome(make(source, cache_dir=tmp_path / "parts"))
    assert len(list(tmp_path.glob("parts/stores/*/parts/*"))) > 5
    assert list(map(ldata.pipeline_of(module).store.place, range(len(ldata.pipeline_of(whole).store)))) == list(
        map(ldata.pipeline_of(whole).store.place, range(len(ldata.pipeline_of(whole).store)))
    )
    assert [item.manifest.dropped for item in ldata.pipeline_of(module).store.inputs] == [
        item.manifest.dropped for item in ldata.pipeline_of(whole).store.inputs
    ]


def test_one_file_is_shared_among_processes_and_only_its_new_end_is_prepared_again(tmp_path, small_parts, parsed):
    small_parts()
    rows = toy_rows(210)
    toy_module(write_rows(tmp_path / "a.jsonl", rows[:200]), Logging, num_proc=2).prepare_data()
    first = parsed()
    assert sorted(text for _, text in first) == sorted(row["text"] for row in rows[:200])
    assert len({process for process, _ in first} - {os.getpid()}) == 2
    module = toy_module(write_rows(tmp_path / "a.jsonl", rows), Logging, num_proc=2)
    assert module.report()["rows"]["train"] == 210
    assert 10 <= len(parsed()) < 30


def write_as(folder, name, rows):
    path, frame = folder / name, pandas.DataFrame(rows)
    writers = {
        ".jsonl": lambda: write_rows(path, rows),
        ".json": lambda: frame.to_json(path, orient="records"),
        ".csv": lambda: frame.to_csv(path, index=False),
        ".gz": lambda: frame.to_csv(path, index=False),
        ".parquet": lambda: frame.to_parquet(path),
        ".xlsx": lambda: frame.to_excel(path, index=False),
    }
    writers[path.suffix]()
    return path


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.csv.gz", "a.parquet", "a.xlsx"])
def test_a_file_that_is_read_from_its_start_is_still_shared_among_processes(tmp_path, small_parts, parsed, name):
    rows = [{"id": 1, "Note": row["text"]} for row in toy_rows(200)]
    rows[50]["Note"] = ""
    source = ldata.Source(write_as(tmp_path, name, rows), columns={"text": "Note"}, on_bad_row="skip")
    expected = outcome(toy_module(source, Logging))
    parsed()
    small_parts()
    assert outcome(toy_module(source, Logging, num_proc=2, cache_dir=tmp_path / "parts")) == expected
    assert len({process for process, _ in parsed()} - {os.getpid()}) == 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_killed_process_is_reported_and_finished_parts_are_kept(tmp_path, small_parts, parsed, monkeypatch, name):
    small_parts()
    rows = toy_rows(200)
    path = write_as(tmp_path, name, rows)
    monkeypatch.setenv("DIE_AT", rows[180]["text"])
    with pytest.raises(ldata.UserError, match=r"was killed.*data.num_proc"):
        toy_module(path, Logging, num_proc=2).prepare_data()
    parsed()
    monkeypatch.delenv("DIE_AT")
    assert list(map(contents, epoch_of(toy_module(path, Logging)))) == list(map(contents, epoch_of(toy_module(path))))
    again = [text for _, text in parsed()]
    assert rows[180]["text"] in again
    assert len(again) < 100


def test_skipping_bad_rows_keeps_the_parts_that_were_finished_before_the_error(tmp_path, small_parts, parsed):
    small_parts()
    path = write_rows(tmp_path / "a.jsonl", [*toy_rows(200), {}])
    for on_bad_row in ("error", "skip", "error"):
        module = toy_module(ldata.Source(path, on_bad_row=on_bad_row), Logging)
        if on_bad_row == "skip":
            parsed()
            assert module.report()["rows_dropped"] == {"empty_text": 1}
            assert len(parsed()) < 20
        else:
            with pytest.raises(ldata.UserError, match="line 201"):
                module.prepare_data()


class OddError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def test_an_error_that_cannot_be_pickled_is_still_told(tmp_path):
    class Failing(ToyDataModule):
        def parse(self, row):
            raise OddError("my", "fault")

    with pytest.raises(RuntimeError, match=r"(?s)OddError: my fault.*a.jsonl, line 1"):
        toy_module(write_rows(tmp_path / "a.jsonl", toy_rows(1)), Failing, num_proc=2).prepare_data()


def test_the_first_fault_is_the_one_named(tmp_path, small_parts):
    small_parts()
    rows = toy_rows(200)
    rows[60:] = [{}] * 140
    with pytest.raises(ldata.UserError, match=r"a.jsonl, line 61: field 'text'"):
        toy_module(write_rows(tmp_path / "a.jsonl", rows), num_proc=3).prepare_data()


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, small_parts):
    class Meddling(ToyDataModule):
        def parse(self, row):
            write_rows(tmp_path / "a.jsonl", toy_rows(99)[::-1])
            return super().parse(row)

    small_parts()
    with pytest.raises(ldata.UserError, match="changed while it was being read"):
        toy_module(write_rows(tmp_path / "a.jsonl", toy_rows(99)), Meddling).prepare_data()


ORPHANING = """
import os, signal, sys, time
from tests.support import ToyDataModule, toy_module
class Killer(ToyDataModule):
    def parse(self, row):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(200)
toy_module(sys.argv[1], Killer, num_proc=2, cache_dir=sys.argv[2]).prepare_data()
"""


@pytest.mark.slow
def test_no_process_outlives_a_killed_run_with_its_lock(tmp_path):
    command = [sys.executable, "-c", ORPHANING, write_rows(tmp_path / "a.jsonl", toy_rows(1)), tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    [lock] = tmp_path.glob("stores/*/parts/*.lock")
    with FileLock(lock, timeout=60) as held:
        assert held.is_locked


@pytest.mark.slow
def test_spawned_processes_prepare_too(tmp_path):
    script = "import ldata, multiprocessing; multiprocessing.set_start_method('spawn');"
    script += "print(ldata.from_config('bert_corpus', ['data.num_proc=2']).report()['rows_read'])"
    assert run_python("-c", script).stdout == "120\n"


def test_a_subclass_can_store_several_rows_for_a_record(tmp_path):
    class ByWord(ToyDataModule):
        step = 1

        def encode(self, records):
            words = [(index, word) for index, text in enumerate(records) for word in text.split()][:: self.step]
            return {"record_index": [index for index, _ in words], "word": [word for _, word in words]}

        def collate(self, rows, rng):
            return {"words": [row["word"] for row in rows]}

    path = write_rows(tmp_path / "a.jsonl", [{"text": "a b"}, {"text": " "}, {"text": "c"}])
    module = toy_module(path, ByWord, sampler=ldata.SequentialSampler())
    assert module.batch_at(0)["words"] == ["a", "b", "c"]
    assert (module.report()["rows"]["train"], module.report()["rows_dropped"]) == (2, {"blank": 1})
    ByWord.step = -1
    with pytest.raises(ldata.UserError, match="'record_index' that falls"):
        toy_module(path, ByWord).prepare_data()
