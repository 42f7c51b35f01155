import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import fsspec
import pytest
from omegaconf import OmegaConf

import ldata
from ldata import evaluate
from ldata.common.urls import redact
from ldata.runner.config import compose
from ldata.runner.credentials import hide_credentials, without_credentials
from tests.support import contents, epoch_of, summary_rows, toy_module, toy_rows


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def source(bucket, path, **options):
    return ldata.Source(f"{bucket.url}/{path}", storage_options=bucket.options, **options)


def read(source):
    return [row for item in source.scan().inputs for _, row in item.all_rows()]


def test_a_folder_is_listed_whole_and_gives_the_batches_of_a_local_one(bucket, tmp_path):
    rows = toy_rows(30)
    names = [*(f"part {index}.jsonl" for index in range(8)), "more/é [1].jsonl", "more/dev.jsonl"]
    for index, name in enumerate([*names, "picture.png", ".hidden/a.jsonl"]):
        bucket.put(f"set/{name}", lines(rows[3 * index :][:3]))
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(lines(rows[3 * index :][:3]))
    bucket.put("set2/a.jsonl", lines(rows))
    there, here = (toy_module(each, split=ldata.GivenSplit()) for each in (source(bucket, "set"), tmp_path / "set"))
    assert list(map(contents, epoch_of(there))) == list(map(contents, epoch_of(here)))
    assert there.state_dict() == here.state_dict()
    assert there.report()["files_skipped"] == [f"{bucket.url}/set/picture.png"]
    assert bucket.traffic.listings >= 3 or bucket.url.startswith("http")
    assert read(source(bucket, "set/part*.jsonl")) == rows[:24]
    assert read(source(bucket, "set/**/*.jsonl")) == read(ldata.Source(f"{tmp_path}/set/**/*.jsonl"))
    assert len([name for name in bucket.traffic.transfers if "." in name]) == len(names)


def test_an_object_is_fetched_once_until_it_changes_or_goes(bucket):
    bucket.put("set/a.jsonl", lines(toy_rows(3)))
    bucket.put("set/b.jsonl", lines(toy_rows(1)))
    with ThreadPoolExecutor(3) as jobs:
        assert list(jobs.map(read, [source(bucket, "set/a.jsonl")] * 3)) == [toy_rows(3)] * 3
    assert toy_module(source(bucket, "set/")).report()["rows_read"] == 4
    assert bucket.traffic.transfers == ["a.jsonl", "b.jsonl"]
    bucket.put("set/a.jsonl", lines(toy_rows(5)))
    bucket.delete("set/b.jsonl")
    assert toy_module(source(bucket, "set/")).report()["rows_read"] == 5


def test_a_change_that_keeps_the_size_is_seen(bucket, tmp_path):
    for version, text in enumerate("ab"):
        bucket.put("a.jsonl", lines([{"text": text}]))
        for file in tmp_path.glob("served/*"):
            os.utime(file, (version, version))  # HTTP's dates count whole seconds
        assert read(source(bucket, "a.jsonl")) == [{"text": text}]


def test_a_broken_transfer_is_retried_so_often_and_never_used(bucket, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # its own resumption would hide the break
    bucket.put("a.jsonl", lines(toy_rows(40)))
    bucket.traffic.to_break = 5
    with pytest.raises(ldata.UserError, match=r"a\.jsonl failed 3 times"):
        read(source(bucket, "a.jsonl", retries=2))
    assert len(bucket.traffic.transfers) == 3
    assert not [file for file in Path(os.environ["LDATA_CACHE"]).rglob("*") if file.is_file() and file.stat().st_size]
    assert read(source(bucket, "a.jsonl", retries=2)) == toy_rows(40)
    assert len(bucket.traffic.transfers) == 6


def test_an_object_that_changes_during_its_transfer_is_fetched_again(bucket):
    bucket.put("a.jsonl", lines(toy_rows(2)))
    bucket.traffic.during_transfer = lambda: bucket.put("a.jsonl", lines(toy_rows(4)))
    assert read(source(bucket, "a.jsonl")) == toy_rows(4)


def test_a_missing_key_and_a_bad_row_are_named_by_their_url(bucket):
    bucket.put("a.jsonl", b'{"text": "a"}\n{')
    for path in ("b.jsonl", "b*.jsonl", "folder/"):
        with pytest.raises(ldata.UserError, match=f"nothing is at {bucket.url}/{path[0]}.*Correct the URL"):
            read(source(bucket, path))
    with pytest.raises(ldata.UserError, match=f"{bucket.url}/a.jsonl, line 2"):
        toy_module(source(bucket, "a.jsonl")).setup()


def test_a_saved_dataset_in_a_bucket(s3, tmp_path):
    datasets.Dataset.from_list(toy_rows(4)).save_to_disk(tmp_path / "saved")
    for file in (tmp_path / "saved").iterdir():
        s3.put(f"saved/{file.name}", file.read_bytes())
    assert read(source(s3, "saved")) == toy_rows(4)


def test_an_empty_object_does_not_hide_the_folder_of_its_name(s3):
    s3.put("set", b"")
    s3.put("set/a.jsonl", lines(toy_rows(2)))
    assert read(source(s3, "set/")) == toy_rows(2)


def test_a_query_chooses_the_object_unless_it_is_a_signature(web):
    web.put("a b.jsonl", lines(toy_rows(2)))
    for query in ("skip=1&sig=a", "skip=1&sig=b", "skip=2&sig=b"):
        assert read(source(web, f"a b.jsonl?{query}")) == toy_rows(2)
    assert len(web.traffic.transfers) == 2


def test_options_can_be_for_one_scheme_and_a_missing_bucket_is_found_before_writing(s3, web):
    web.put("a.jsonl", lines(toy_rows(2)))
    assert read(ldata.Source(f"{web.url}/a.jsonl", storage_options={"s3": s3.options})) == toy_rows(2)
    with pytest.raises(ldata.UserError, match=r"storage_options\.s3\.NAME"):
        read(ldata.Source(f"{web.url}/a.jsonl", storage_options=s3.options))
    with pytest.raises(ldata.UserError, match="nothing is at"):
        ldata.write_samples(f"{s3.url}x", map(pytest.fail, "x"), storage_options={"s3": s3.options})


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("path", "http://u:SECRET@host/my file.jsonl?sig=SECRET,1", None),
        ("path", "[s3://K:SECRET@b/a, 'http://h/a b?SECRET']", ["s3://K:SECRET@b/a", "http://h/a b?SECRET"]),
        ("path", "{train: [http://h/a?s=SECRET], test: b}", {"train": ["http://h/a?s=SECRET"], "test": "b"}),
        ("storage_options.account_key", "SECRET==", None),
    ],
)
def test_hydra_sees_no_secret_and_the_config_has_it(monkeypatch, key, value, expected):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    hidden = hide_credentials(f"data.source.{key}={value}")
    config = compose(["data=summarize", hidden])
    assert OmegaConf.select(config.data.source, key) == (expected or value)
    assert "SECRET" not in hidden + str(without_credentials(OmegaConf.to_container(config, resolve=True)))


def test_a_web_server_is_not_written_to(web):
    with pytest.raises(ldata.UserError, match="can only be read"):
        ldata.write_samples(f"{web.url}/samples", [])
    assert not web.traffic.requests


def test_a_missing_back_end_is_named(monkeypatch, web):
    def missing(scheme):
        raise ImportError

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    for scheme, extra in (("s3", "s3"), ("gs", "gcs"), ("az", "azure")):
        with pytest.raises(ldata.UserError, match=rf"pip install 'ldata\[{extra}\]'"):
            ldata.Source(f"{scheme}://bucket/a", storage_options={"endpoint_url": web.url}).scan()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:p@ss@host:8/a@b.jsonl?sig=x&y=1 now", "at https://***@host:8/a@b.jsonl?*** now"),
        ("'s3://KEY:se/cr+et@bucket/a'", "'s3://***@bucket/a'"),
        ("s3://KEY:12/secret@bucket/a", "s3://***@bucket/a"),
        ("https://host/a?TOKEN", "https://host/a?***"),
        ("https://TOKEN@host/a", "https://***@host/a"),
        ("abfs://box@account/a?sig=x", "abfs://box@account/a?***"),
        *((text, text) for text in ("http://host:80/a@b", "s3://bucket/part-?.jsonl", "is it http://host? Yes=no")),
    ],
)
def test_redaction(text, shown):
    assert redact(text) == shown


@pytest.mark.slow
def test_credentials_reach_the_server_and_nothing_else(command, web, s3, tiny_model, tmp_path):
    web.put("a.jsonl", lines(summary_rows(3)))
    signed = web.url.replace("://", "://reader:SECRET1@") + "/{}a.jsonl?sig=SECRET2%2B&se=1"
    settings = ["data=summarize", f"model.name={tiny_model('distilgpt2', head=True)}", "data/split=none"]
    settings += ["data.query.length=32", "data.response.length=4", f"data.cache_dir={tmp_path}/cache"]
    runs = [
        command(*settings, f"data.source.path={signed.format('')}", "output_dir=run"),
        command(*settings, f"data.source.path=[{signed.format('')}]", "seed=1,2", "-m", main=evaluate.main),
        command(*settings, f"data.source.path={signed.format('')}", "--cfg", "job"),
        *(command(*settings, f"data.source.path={signed.format(place)}") for place in ("no/", "forbidden/", "down/")),
    ]
    assert [status for status, _ in runs] == [0, 0, 0, 2, 2, 2], runs
    assert ["nothing is at" in runs[3][1], "is refused" in runs[4][1], "failed 4 times" in runs[5][1]] == [True] * 3
    assert web.traffic.requests[0] == (
        "/a.jsonl?sig=SECRET2%2B&se=1",
        f"Basic {base64.b64encode(b'reader:SECRET1').decode()}",
    )
    assert read(ldata.Source(signed.format("").replace("SECRET2", "NEW"))) == summary_rows(3)

    # Sample files go to a bucket and are scored from it.
    folder = s3.url.replace("://", "://KEY:SECRET/3@") + "/samples"
    settings += [f"data.source.storage_options.endpoint_url={s3.options['endpoint_url']}"]
    s3.put("a.jsonl", lines(summary_rows(3)))
    s3.put("samples/samples.1.jsonl", b"{}")
    settings += [f"data.source.path={s3.url}/a.jsonl", "data.source.storage_options.token=SECRET4"]
    runs.append(command(*settings, f"model.samples_dir={folder}", "output_dir=made", main=evaluate.main))
    runs.append(command(*settings, f"input_path={folder}", "output_dir=scored", main=evaluate.main))
    assert all("test/rows 3" in output for _, output in runs[-2:]), runs[-2:]
    assert len(list(ldata.read_samples(folder, storage_options=s3.options))) == 3

    assert "SECRET" not in str(runs) + repr(ldata.Source(signed))
    assert not [
        file
        for file in tmp_path.rglob("*")
        if "SECRET" in str(file) or (file.is_file() and b"SECRET" in file.read_bytes())
    ]


@pytest.mark.parametrize("override", ["={default_block_size:52428800}", ".default_block_size=52428800"])
def test_a_size_among_the_storage_options_stays_a_number(override):
    override = f"data.source.storage_options{override}"
    assert hide_credentials(override) == override
