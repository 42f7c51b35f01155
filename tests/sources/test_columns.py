"""Column names and paths, unpacking, and what becomes of bad rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import ldata
from ldata.sources import fields, inputs, unknown_shape
from ldata.sources.columns import ColumnMap
from tests.support import ToyDataModule, toy_module, toy_rows, write_rows

ROW = {"a.b": 1, "Meta": {"Long Title": "t"}, "hits": [{"text": "x", "tags": [1, 2]}, {"text": "y", "tags": [3]}]}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("a.b", 1),
        ("meta.long_title", "t"),
        *((path, ["x", "y"]) for path in ("hits.text", "hits[].text", "hits[*].text")),
        *((path, "y") for path in ("hits.1.text", "hits[-1].text")),
        ("hits.tags", [1, 2, 3]),
        ("hits.7.text", None),
    ],
)
def test_paths(path, expected):
    for row in (ROW, ROW | {"hits": fields.Cell(json.dumps(ROW["hits"]))}, ROW | {"hits": fields.Cell(ROW["hits"])}):
        assert ColumnMap({"field": path}, ()).apply(row)["field"] == expected


def test_spellings_are_found_and_the_rows_own_stay():
    columns = ColumnMap({"hidden": None}, ["pos_scores", "text"])
    assert columns.apply({" Pos Scores": 1, "hidden": 2}) == {" Pos Scores": 1, "pos_scores": 1}
    assert columns.apply({"Text": 1, "text": 2})["text"] == 2
    with pytest.raises(ldata.BadRow, match=r"data\.source\.columns\.text=Text"):
        columns.apply({"Text": 1, "TEXT": 2})


def test_a_path_that_leads_nowhere_is_refused(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [ROW | {"text": "own"}])
    with pytest.raises(ldata.UserError, match=r"no row has a column 'hits\.txt'.*'hits'"):
        toy_module(ldata.Source(path, columns={"text": "hits.txt"})).setup()


def test_a_cell_is_a_list_only_where_one_is_wanted():
    row = {"list": fields.Cell('["a", "b"]'), "note": fields.Cell("[1]"), "numbers": fields.Cell("[1, 2.5]")}
    assert (fields.text(row, "list"), fields.texts(row, "list")) == ('["a", "b"]', ["a", "b"])
    assert (fields.texts(row, "note"), fields.optional_numbers(row, "numbers")) == (["[1]"], [1, 2.5])
    assert fields.joined(row, "note") == "[1]"


def test_lists_as_numpy_prints_them_are_read_or_refused():
    for texts in (["a b", "it's", 'say "x"\n', "long " * 30], ["one"]):
        assert fields.texts({"pos": fields.Cell(np.array(texts, object))}, "pos") == texts
    assert fields.optional_numbers({"scores": fields.Cell(np.array([1, -2.5]))}, "scores") == [1, -2.5]
    with pytest.raises(ldata.BadRow, match="in JSON"):
        fields.texts({"pos": fields.Cell(np.array(["a"] * 2000))}, "pos")


def test_the_first_faults_of_all_files_are_reported_together(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": None}, {"text": "b"}, {"text": None}])
    write_rows(tmp_path / "b.jsonl", [{"text": "c"}, *[{"text": ""}] * 9])
    with pytest.raises(ldata.UserError) as error:
        toy_module(tmp_path).prepare_data()
    first, *more = str(error.value).replace(f"{tmp_path}/", "").splitlines()
    assert first.startswith("a.jsonl, line 2: field 'text' is null")
    assert more == [
        "  a.jsonl, line 4: the same.",
        *(f"  b.jsonl, line {line}: field 'text' is empty. Fill it." for line in (2, 3, 4)),
        "  There may be more.",
    ]


@pytest.mark.parametrize("num_proc", [1, 2])
def test_skipped_rows_are_listed_under_the_files_present_name(tmp_path, monkeypatch, num_proc):
    monkeypatch.setattr(inputs, "PART_BYTES", 200)
    rows = [{"text": None} if index % 7 == 3 else row for index, row in enumerate(toy_rows(30))]
    for name in ("a.jsonl", "moved.jsonl"):
        path = write_rows(tmp_path / name, rows)
        with pytest.warns(ldata.DataWarning, match="They are listed in"):
            report = toy_module(ldata.Source(path, on_bad_row="skip"), num_proc=num_proc).report()
        assert Path(report["rejected_rows"]).is_relative_to(report["store"])
        assert list(map(json.loads, Path(report["rejected_rows"]).read_text().splitlines())) == [
            {"file": str(path), "line": line, "reason": "invalid_text", "message": "field 'text' is null. Fill it."}
            for line in (4, 11, 18, 25)
        ]
    assert toy_module(toy_rows(2)).report()["rejected_rows"] is None


class Nested(ToyDataModule):
    def unpack(self, row):
        return [{"text": text} for text in row["texts"]]


def test_unpacked_rows_are_split_and_counted_one_by_one(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"texts": ["a", None, "b", "c"]}, {"texts": []}, {"texts": ["d", "e"]}])
    report = toy_module(ldata.Source(path, on_bad_row="skip"), cls=Nested, split=ldata.CountSplit(1)).report()
    assert (report["rows_read"], report["inputs"][0]["records"]) == (7, 3)
    assert report["rows"] == {"train": 4, "validation": 1, "test": 0}
    assert report["rows_dropped"] == {"invalid_text": 1, "nothing_to_unpack": 1}


def test_a_recipes_own_field_gets_a_guess_too():
    fault = unknown_shape({"body": "x", "Gold label": "y"}, "a label", {"label": None})
    assert "data.source.columns.label=" in str(fault)
    assert "Gold label" in str(fault).rpartition("columns.label=")[2]
