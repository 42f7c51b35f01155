import socket

import datasets
import pytest

import ldata
from ldata.sources.names import task_and_split
from tests.support import contents, embed_module, embed_rows, epoch_of, toy_module, toy_rows, write_rows


def listed(source):
    return [(item.task, item.split) for item in source.scan().inputs]


def batches(source):
    return [contents(batch | {"task": ""}) for batch in epoch_of(embed_module(source))]


@pytest.fixture
def folder(tmp_path):
    for name in ("b.jsonl", "a [1].json", "sub dir/é.JSONL", ".hidden/c.jsonl", "notes.txt"):
        write_rows(tmp_path / "data" / name, toy_rows(2))
    return tmp_path / "data"


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub: `hub[id]` is a saved dataset's folder, and `hub["calls"]` what was asked."""
    hub = {"calls": []}

    def load_dataset(path, name, revision, **_):
        hub["calls"].append((path, name, revision))
        if path not in hub:
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' doesn't exist on the Hub.")
        return datasets.load_from_disk(str(hub[path]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return hub


def save(folder, **splits):
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(folder)
    return folder


def test_a_folder_is_listed_in_order_and_strays_are_named(folder):
    assert listed(ldata.Source(f"{folder}/")) == [("a [1]", None), ("b", None), ("sub dir/é", None)]
    with pytest.warns(ldata.DataWarning, match=r"notes\.txt"):
        assert toy_module(folder).report()["files_skipped"] == [str(folder / "notes.txt")]


def test_files_lists_and_globs(folder):
    assert listed(ldata.Source(folder / "a [1].json")) == [("a [1]", None)]
    assert listed(ldata.Source([folder / "b.jsonl", folder / "sub dir"])) == [("b", None), ("sub dir/é", None)]
    assert listed(ldata.Source(f"{folder}/*.jsonl")) == [("b", None)]
    assert listed(ldata.Source(f"{folder}/**")) == listed(ldata.Source(folder))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nq/dev", ("nq", "validation")),
        ("Test/nq", ("nq", "test")),
        ("nq_train", ("nq", "train")),
        ("valid-00001-of-00004", ("", "validation")),
        ("c4-train.00000-of-01024", ("c4", "train")),
        ("hotpot_dev_distractor_v1", ("hotpot_distractor_v1", "validation")),
        ("split=test/part", ("part", "test")),
        ("train-00000-of-00002-aa11", ("", "train")),
        ("wiki.valid.raw", ("wiki", "validation")),
        ("contest/devices", ("contest/devices", None)),
    ],
)
def test_names_of_splits(name, expected):
    assert task_and_split(name) == expected


def test_splits_by_name_or_by_mapping(tmp_path):
    first, second = (write_rows(tmp_path / f"{name}.jsonl", toy_rows(2)) for name in ("nq_test", "nq_train"))
    assert listed(ldata.Source(tmp_path)) == [("nq", "test"), ("nq", "train")]
    assert listed(ldata.Source(first)) == [("nq_test", None)]
    assert listed(ldata.Source(tmp_path, splits_from_names=False)) == [("nq_test", None), ("nq_train", None)]
    assert listed(ldata.Source({"train": second, "dev": [first]})) == [("nq", "train"), ("nq", "validation")]


def test_columns_are_mapped_and_can_swap(tmp_path):
    rows = embed_rows(4)
    renamed = [{**row, "query": "unused", "q": row["query"], "pos": row["neg"], "neg": row["pos"][0]} for row in rows]
    source = ldata.Source(write_rows(tmp_path / "b.jsonl", renamed), columns={"query": "q", "pos": "neg", "neg": "pos"})
    assert batches(source) == batches(write_rows(tmp_path / "a.jsonl", rows))


def test_a_mapped_column_that_no_row_has_is_refused(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", embed_rows(4))
    unnamed = write_rows(tmp_path / "b.jsonl", embed_rows(4, query=None))
    with pytest.raises(ldata.UserError, match=r"line 1: field 'query' is missing.*query from 'question'"):
        embed_module(ldata.Source(unnamed, columns={"query": "question"})).prepare_data()
    with pytest.raises(ldata.UserError, match=r"data\.source\.columns\.neg.*'negatives'"):
        embed_module(ldata.Source(path, columns={"neg": "negatives"})).setup()


def test_files_with_and_without_the_mapped_column_share_a_folder(tmp_path):
    write_rows(tmp_path / "a.jsonl", embed_rows(4))
    write_rows(tmp_path / "b.jsonl", embed_rows(4, neg=None, bad_negative="wrong"))
    tasks = embed_module(ldata.Source(tmp_path, columns={"neg": "bad_negative"})).report()["tasks"]
    assert [task["rows_without_negatives"] for task in tasks.values()] == [0, 0]
    with pytest.warns(ldata.DataWarning, match="Task b has no negatives. If its column 'bad_negative'"):
        embed_module(tmp_path).setup()


def test_a_loaded_dataset_is_read_as_it_stands(tmp_path):
    rows = embed_rows(7)
    loaded = datasets.load_from_disk(str(save(tmp_path / "saved", train=rows)))["train"]
    for part in (range(7), range(0, 7, 2), range(1, 5)):
        assert batches(loaded.select(part)) == batches(
            write_rows(tmp_path / "a.jsonl", [rows[index] for index in part])
        )
    both = datasets.DatasetDict(train=loaded.select(range(5)), test=loaded.select([5, 6]))
    assert embed_module(both, split=ldata.GivenSplit()).report()["rows"] == {"train": 5, "validation": 0, "test": 2}


def test_a_saved_dataset_gives_the_batches_of_its_json_without_the_network(tmp_path, monkeypatch):
    rows = embed_rows(7, scores=True)
    expected = batches(write_rows(tmp_path / "a.jsonl", rows))
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved", num_shards=2)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a local source went online"))
    assert batches(tmp_path / "saved") == batches(ldata.Source(tmp_path, format="saved")) == expected
    assert ldata.Source(tmp_path, format="json").scan().skipped == [str(tmp_path / "saved")]


def test_the_splits_of_a_dataset_are_tasks_or_published_splits(tmp_path):
    rows = embed_rows(3)
    assert listed(ldata.Source(save(tmp_path / "a", nq=rows, sts=rows))) == [("nq", None), ("sts", None)]
    assert listed(ldata.Source(save(tmp_path / "b", train=rows, test=rows))) == [("data", "test"), ("data", "train")]
    rows[1]["pos"] = []
    with pytest.raises(ldata.UserError, match=r"c/nq, row 2: field 'pos' is empty"):
        embed_module(save(tmp_path / "c", nq=rows)).prepare_data()


def test_a_hub_id_loads_with_its_config(tmp_path, hub):
    hub["owner/set-test"] = save(tmp_path / "saved", nq=embed_rows(5), sts=embed_rows(3))
    assert listed(ldata.Source("owner/set-test")) == [("nq", None), ("sts", None)]
    hub["owner/set-test"] = save(tmp_path / "one", nq=embed_rows(5))
    source = ldata.HubSource("owner/set-test", config="en")
    assert batches(source) == batches(write_rows(tmp_path / "a.jsonl", embed_rows(5)))
    assert hub["calls"][-1] == ("owner/set-test", "en", None)
    with pytest.raises(ldata.UserError, match="no local file or folder, and does not load as a Hub dataset"):
        ldata.Source("owner/missing").scan()


def test_the_hub_source_runs_the_real_loader_on_a_repository_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    for split, count in (("train", 5), ("validation", 2)):
        datasets.Dataset.from_list(embed_rows(count, tag=split)).to_parquet(
            tmp_path / "repository" / f"{split}.parquet"
        )
    report = embed_module(ldata.HubSource(tmp_path / "repository"), split=ldata.GivenSplit()).report()
    assert report["rows"] == {"train": 5, "validation": 2, "test": 0}


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("data/typo", "nothing is at data/typo"),
        ("typo/a.jsonl", "nothing is at"),
        ("data/sub dir/*.txt", "nothing is at"),
        (["data", "data/b.jsonl"], "twice"),
        ({"holdout": "data"}, "train, validation or test"),
        ([], "Set it to a file"),
    ],
)
def test_wrong_paths_are_explained_without_asking_the_hub(folder, hub, monkeypatch, path, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(ldata.UserError, match=message):
        ldata.Source(path).scan()
    assert hub["calls"] == []
