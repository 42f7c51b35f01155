"""Workbooks and archives, as other libraries write them."""

import datetime
import gzip
import io
import tarfile
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import ldata
from tests.sources.test_containers import TRAPS, numbered, read, write
from tests.support import toy_module

ROW = b'{"text": "a"}\n'


def workbook(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
            for name, content in members:
                packed.writestr(name, content)
        return path
    with tarfile.open(path, {".tar": "w", ".xz": "w:xz"}.get(path.suffix, "w:gz")) as packed:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content or b"")
            if content is None:
                member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
            packed.addfile(member, io.BytesIO(content or b""))
    return path


def scan(path, **options):
    return ldata.Source(path, **options).scan(known=["text"])


def tasks(path, **options):
    return [(item.task, item.split) for item in scan(path, **options).inputs]


@given(texts=st.lists(st.sampled_from([*TRAPS, "é 中 🙂", "x" * 5000]).filter(str.strip), min_size=1))
def test_a_sheet_gives_back_its_texts(tmp_path, texts):
    path = workbook(tmp_path / "a.xlsx", Sheet=[["id", "text"], *(["i", text] for text in texts)])
    assert read(path) == [{"id": "i", "text": text} for text in texts]


def test_cells_become_the_text_that_a_spreadsheet_shows_under_their_row_numbers(tmp_path):
    values = [3, 2.0, 0.1 + 0.2, True, datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, 4), None]
    rows = [[], [None, "A title"], [], [None, "id", "text"], *([None, "i", value] for value in values)]
    rows[-1] += [None, "a note beside the table"]
    found = numbered(workbook(tmp_path / "a.xlsx", Sheet=rows))
    texts = ["3", "2", "0.3", "TRUE", "2020-01-02", "2020-01-02 03:04:00", ""]
    assert [(number, row["text"]) for number, row in found] == list(enumerate(texts, 5))


def test_a_failed_formula_is_a_bad_row(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Sheet=[["text"], ["a"], ["#N/A"]])
    with pytest.raises(ldata.UserError, match=r"a.xlsx, row 3: .*#N/A"):
        toy_module(path).prepare_data()


def test_a_text_that_was_written_as_a_formula_is_not_lost_silently(tmp_path):
    with pytest.warns(ldata.DataWarning, match=r"without a saved value.*first: A3"):
        scan(workbook(tmp_path / "a.xlsx", Sheet=[["text"], ["a"], ["= Valkyria Chronicles ="]]))


def test_a_sheet_needs_a_name_for_each_column_and_may_have_errors_in_unread_ones(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Sheet=[["text", "ratio"], [1234567890123457, "#DIV/0!"]])
    assert read(path) == [{"text": "1234567890123457", "ratio": "#DIV/0!"}]
    assert [row.reason for row in read(path, column_names=["text"])] == ["wrong_width"] * 2


def test_a_link_in_a_zip_is_refused(tmp_path):
    link = zipfile.ZipInfo("b.jsonl")
    link.external_attr = 0o120777 << 16
    with pytest.raises(ldata.UserError, match="a link"):
        scan(archive(tmp_path / "a.zip", [("a.jsonl", ROW), (link, "a.jsonl")]))


def test_each_sheet_with_data_is_an_input_and_the_others_are_named(tmp_path):
    data = [["text"], ["a"]]
    path = workbook(tmp_path / "a.xlsx", ["old"], train=data, notes=[["Read me"]], empty=[], test=data, old=data)
    assert tasks(path) == [("data", "train"), ("data", "test")]
    assert scan(path).skipped == [f"{path}/notes", f"{path}/old"]
    assert [item.description for item in scan(path, sheet="old").inputs] == ["the sheet 'old'"]
    with pytest.raises(ldata.UserError, match=r"no sheet 'new'. Choose from: train, notes"):
        scan(path, sheet="new")
    with pytest.raises(ldata.UserError, match="has no workbook"):
        scan(write(tmp_path, "b.jsonl", ROW), sheet="old")
    assert tasks(tmp_path, reading_version=1) == [("b", None)]


def test_a_workbook_is_held_to_the_limits(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1000000"] = "text", "a"
    book.save(tmp_path / "sparse.xlsx")
    with pytest.raises(ldata.UserError, match=r"with its empty cells, expands to more than 250"):
        scan(tmp_path / "sparse.xlsx")
    path = workbook(tmp_path / "a.xlsx", Sheet=[["text"], ["x" * 2000]])
    with pytest.raises(ldata.UserError, match=r"row 2: the row is larger"):
        read(path, max_record_mb=0.001)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("xl/large.xml", b" " * (40 << 20))
    with pytest.raises(ldata.UserError, match="max_expansion"):
        scan(path)
    with pytest.raises(ldata.UserError, match=r"does not read as a workbook.*format=csv"):
        scan(write(tmp_path, "b.xls", "text\tid\na\t1\n"))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tgz", "a.tar.xz"])
def test_an_archive_reads_as_its_folder_does(tmp_path, name):
    members = [("nq/test.jsonl.gz", gzip.compress(ROW)), ("nq/train.csv", b"text\nb\n"), ("README.md", b"Hello")]
    path = archive(tmp_path / name, [*members, ("__MACOSX/nq/._train.csv", b"\0"), ("./nq/.DS_Store", b"\0")])
    listing = scan(path)
    assert [(item.origin, item.split, [row for _, row in item.all_rows()]) for item in listing.inputs] == [
        (f"{path}/nq/test.jsonl.gz", "test", [{"text": "a"}]),
        (f"{path}/nq/train.csv", "train", [{"text": "b"}]),
    ]
    assert listing.skipped == [f"{path}/README.md"]


def test_archives_in_a_folder_are_read_unless_other_data_lies_beside_them(tmp_path):
    for split in ("train", "test"):
        archive(tmp_path / f"{split}.jsonl.zip", [(f"{split}.jsonl", ROW)])
    assert tasks(tmp_path) == [("data", "test"), ("data", "train")]
    write(tmp_path, "unpacked.jsonl", ROW)
    assert (tasks(tmp_path), len(scan(tmp_path).skipped)) == ([("unpacked", None)], 2)


def test_a_changed_archive_is_unpacked_again(tmp_path):
    for text in "ab":
        assert read(archive(tmp_path / "a.zip", [("rows.jsonl", f'{{"text": "{text}"}}')])) == [{"text": text}]


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("a.zip", [("../a.jsonl", ROW)], "lies outside"),
        ("a.tar", [("a.jsonl", None)], "a link"),
        ("a.tar", [("a.jsonl", ROW)] * 2, "twice"),
        ("a.zip", [("a.jsonl", b"\n" * (40 << 20))], "max_expansion"),
        ("a.tar.gz", [("a.jsonl", b"\n" * (40 << 20))], "max_expansion"),
    ],
)
def test_an_archive_that_cannot_be_unpacked_leaves_nothing(tmp_path, name, members, message):
    with pytest.raises(ldata.UserError, match=message):
        ldata.Source(archive(tmp_path / name, members)).scan(cache_dir=tmp_path / "cache")
    assert not list(tmp_path.rglob("*.jsonl"))


@pytest.mark.parametrize(("name", "kept"), [("a.zip", -30), ("a.tar.gz", -30), ("a.tar", 1024), ("a.tar", 1100)])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, name, kept):
    path = archive(tmp_path / name, [("a.jsonl", ROW), ("b.jsonl", ROW)])
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ldata.UserError, match="Fetch it again"):
        scan(path)


def test_a_text_that_parquet_stores_once_is_not_decoded_for_many_rows_before_the_refusal(tmp_path):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 500, pa.int32()), ["x" * (8 << 20)])
    options = {"compression": "zstd", "dictionary_pagesize_limit": 1 << 30, "store_schema": False}
    parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet", **options)
    [item] = scan(tmp_path / "a.parquet").inputs
    assert next(item.record_batches(next(item.parts("")))).nbytes < 33 << 20
    with pytest.raises(ldata.UserError, match="max_expansion"):
        list(item.all_rows())
