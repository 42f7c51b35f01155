"""Every container gives back the rows that were written to it, or says what is wrong."""

import bz2
import csv
import gzip
import io
import json
import lzma
import socket

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

import ldata
from ldata.sources import fields, inputs, json_documents, streams
from tests.support import corpus_module, stored_chunks, toy_module, toy_rows, write_rows

COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
TRAPS = ["007", "NA", "null", "1e5", "2020-01-01", '"', '"a"', "a,b;c\td", "[1]", "{", "a\nb", "\u2028", " x ", "sep=;"]
TEXTS = (st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")) | st.sampled_from(TRAPS)).filter(
    str.strip
)
RECORDS = st.lists(st.fixed_dictionaries({"id": TEXTS, "text": TEXTS, "note": TEXTS | st.just("")}), min_size=1)
ITEMS = st.dictionaries(
    st.text(max_size=3), st.text() | st.integers() | st.none() | st.lists(st.booleans()), max_size=3
)


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([list(rows[0]), *(map(row.get, rows[0]) for row in rows)])
    return text.getvalue()


AS_TEXT = {
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "lines.json": lambda rows: "\r\n \r\n".join(map(json.dumps, rows)),
    "a.jsonlines": lambda rows: "\n".join(map(json.dumps, rows)),
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "array.jsonl": lambda rows: json.dumps(rows, indent=1),
    "wrapped.json": lambda rows: json.dumps({"version": [1], "data": rows, "end": {}}),
    "pretty.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "commas.csv": table,
    "semicolons.csv": lambda rows: table(rows, delimiter=";", lineterminator="\n"),
    "tabs.csv": lambda rows: table(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.tsv": lambda rows: table(rows, delimiter="\t", lineterminator="\n"),
}


def numbered(path, **options):
    [item] = ldata.Source(path, **options).scan(known=["text", "query"], text_files=True).inputs
    return list(item.all_rows())


def read(path, **options):
    return [row for _, row in numbered(path, **options)]


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", AS_TEXT)
@given(
    rows=RECORDS,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    ending=st.sampled_from(list(COMPRESS)),
    part=st.integers(1, 300),
)
def test_random_records_read_back_equal_from_text(tmp_path, monkeypatch, name, rows, encoding, ending, part):
    monkeypatch.setattr(inputs, "PART_BYTES", part)
    assert read(write(tmp_path, name + ending, COMPRESS[ending](AS_TEXT[name](rows).encode(encoding)))) == rows


def write_stream(rows, path):
    with pa.ipc.new_stream(path, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", lambda rows, path: parquet.write_table(rows, path, row_group_size=2)),
        ("a.arrow", write_stream),
        ("a.feather", feather.write_feather),
        ("unnamed", parquet.write_table),
    ],
)
@given(rows=RECORDS, part=st.integers(1, 900))
def test_and_from_arrow(tmp_path, monkeypatch, name, save, rows, part):
    monkeypatch.setattr(inputs, "PART_BYTES", part)
    rows = [row | {"list": [{"text": row["text"]}] * index, "null": None} for index, row in enumerate(rows)]
    save(pa.Table.from_pylist(rows), str(tmp_path / name))
    assert numbered(tmp_path / name) == list(enumerate(rows, 1))


@given(rows=st.lists(ITEMS), block=st.integers(1, 40), indent=st.sampled_from([None, 2]), ascii_only=st.booleans())
def test_a_json_array_reads_back_equal_wherever_its_blocks_end(tmp_path, monkeypatch, rows, block, indent, ascii_only):
    monkeypatch.setattr(json_documents, "_BLOCK_CHARACTERS", block)
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=ascii_only), encoding="utf-8-sig")
    assert numbered(tmp_path / "a.json") == list(enumerate(rows, 1))


LINES = st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters='\ufeff{<"')).filter(str.strip)


@given(
    paragraphs=st.lists(st.lists(LINES, min_size=1, max_size=3), min_size=1, max_size=4),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8-sig", "utf-16"]),
)
def test_text_by_line_paragraph_and_file(tmp_path, paragraphs, newline, encoding):
    whole = "\n \n\n".join(map("\n".join, paragraphs))
    path = write(tmp_path, "a.txt.gz", gzip.compress(whole.replace("\n", newline).encode(encoding)))
    for unit, texts in {
        "line": whole.split("\n"),
        "paragraph": list(map("\n".join, paragraphs)),
        "file": [whole],
    }.items():
        assert [row["text"] for row in read(path, text_rows=unit)] == texts


def test_whole_files_are_one_input_for_each_folder_and_are_named_in_messages(tmp_path):
    for name in ("train/a.txt", "train/b.txt", "test/c.txt", "train/README.txt"):
        write(tmp_path, name, f"All of {name}.\n\nGoes on.")
    source = ldata.Source(tmp_path, text_rows="file")
    module = corpus_module(source, split=ldata.GivenSplit(), keep_text=True)
    assert [chunk["text"] for chunk in stored_chunks(module)] == [
        f"All of train/{name}.txt.\n\nGoes on." for name in "ab"
    ]
    assert [(item["split"], item["records"]) for item in module.report()["inputs"]] == [("test", 1), ("train", 2)]
    write(tmp_path, "train/b.txt", b"caf\xe9")
    with pytest.raises(ldata.UserError, match=r"train/b\.txt, line 1: it is not UTF-8"):
        corpus_module(source).setup()


AB = [{"query": "a, b", "text": "1,5"}, {"query": "c", "text": "d"}]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('query,text\n"a, b","1,5"\n\n,\nc,d', {}),
        ("query;text\ra, b;1,5\rc;d\r", {}),
        ("sep=|\nquery|text\na, b|1,5\nc|d\n", {}),
        ('Export, May\n\nquery,text\n"a, b","1,5"\nc,d\n', {}),
        ("Text;\nMade by hand;\n;\nquery;text\na, b;1,5\nc;d\n", {}),
        (" query ;text;\na, b;1,5;\nc;d;\n", {}),
        ('Text\nquery,text\n"a, b","1,5"\nc,d\n', {}),
        ("a, b\t1,5\nc\td\n", {"column_names": ["query", "text"]}),
        ("query~text\na, b~1,5\nc~d\n", {"delimiter": "~"}),
    ],
)
def test_tables_as_people_save_them(tmp_path, content, options):
    assert read(write(tmp_path, "a.csv", content), **options) == AB


def test_json_that_only_looks_like_something_else(tmp_path):
    row = {"query": "q", "items": [{"text": "inner"}]}
    for content in (json.dumps(row), json.dumps(row, indent=2)):
        assert read(write(tmp_path, "a.json", content)) == [row]
    for columns in (
        {"query": ["a, b", "c"], "text": ["1,5", "d"]},
        {"query": {"0": "a, b", "1": "c"}, "text": {"0": "1,5", "1": "d"}},
    ):
        assert read(write(tmp_path, "a.json", json.dumps(columns))) == AB
    assert read(write(tmp_path, "a.jsonl", json.dumps({"data": AB}))) == AB
    assert read(write(tmp_path, "a.json", '["a", "b"]')) == [{"text": "a"}, {"text": "b"}]


def test_a_data_row_is_not_taken_for_the_header(tmp_path):
    assert len(read(write(tmp_path, "a.tsv", "a\tb\nc\td\nquery\ttext\ne\tf\n"))) == 3


def test_a_column_that_python_cannot_hold_is_ignored(tmp_path):
    parquet.write_table(pa.table({"text": ["a"], "at": pa.array([10**15], pa.timestamp("ms"))}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"text": "a"}]


def test_one_column_and_a_title_over_unknown_columns(tmp_path):
    assert read(write(tmp_path, "a.csv", 'My texts\ntext\na; b\n"c, d"\ntext\n')) == [
        {"text": t} for t in ("a; b", "c, d", "text")
    ]
    assert numbered(write(tmp_path, "a.csv", "Title;\nx;y\n1,5;2,5\n")) == [(3, {"x": "1,5", "y": "2,5"})]


def test_a_quote_in_an_unquoted_tsv_merges_no_rows(tmp_path):
    with pytest.raises(ldata.UserError, match=r"line 2: a quote opens here.*quoting=true"):
        read(write(tmp_path, "a.tsv", 'id\ttext\n1\t"Go\n2\ton"\n'))
    for texts in (['"Go', "on", '"Now," he said'], ['"Yes"', *["plain"] * 99, 'a 5" disk']):
        path = write(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
        assert [row["text"] for row in read(path)] == texts
    assert read(write(tmp_path, "a.tsv", 'id\ttext\n1\t"Yes"\n'), quoting=False) == [{"id": "1", "text": '"Yes"'}]


def test_line_breaks_and_long_cells_keep_their_line_numbers(tmp_path):
    path = write(tmp_path, "a.csv", f'id,text\r\n1,"a\r\nb"\r\n2,{"x" * 300_000}\r\n')
    assert numbered(path) == [(2, {"id": "1", "text": "a\nb"}), (4, {"id": "2", "text": "x" * 300_000})]


def test_bad_rows_of_a_table_are_counted(tmp_path):
    content = b'id,text\n1,a\n2,b,c\n3\nid,text\n4,"x"y\n5,caf\xe9\n'
    report = toy_module(ldata.Source(write(tmp_path, "a.csv", content), on_bad_row="skip")).report()
    assert report["rows_dropped"] == {"wrong_width": 2, "repeated_header": 1, "broken_quotes": 1, "not_utf8": 1}


def test_a_stated_encoding_leaves_utf8_files_alone(tmp_path):
    for encoding, text in (("cp1252", "café"), ("gbk", "下雨了"), ("utf-16-le", "café")):
        for actual in (encoding, "utf-8"):
            assert read(write(tmp_path, "a.csv", f"text\n{text}\n".encode(actual)), encoding=encoding) == [
                {"text": text}
            ]


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "commas.csv"])
def test_types_that_change_after_ten_megabytes(tmp_path, name):
    rows = [{"text": index, "late": None, "padding": "x" * 1000} for index in range(11_000)]
    rows += [{"text": text, "late": text, "padding": ""} for text in ("007", "2020-01-01", "1.50", "NA")]
    found = read(write(tmp_path, name, AS_TEXT[name](rows)))
    parsed = [(fields.text(row, "text"), fields.optional_text(row, "late")) for row in found]
    assert parsed == [(str(row["text"]), row["late"]) for row in rows]


GOOD = b'{"text": "a"}\n' * 2000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD.decode().encode("utf-16-le"), "cannot be told for sure.*data.source.encoding"),
        ("a.jsonl", b"\xff\xfe" + b"a\0\n\0\0\xd8a\0", "is not utf-16.*data.source.encoding"),
        *((f"a.jsonl{ending}", COMPRESS[ending](GOOD)[:-9], "damaged or cut short") for ending in list(COMPRESS)[1:]),
        ("a.csv", b"PK\x03\x04", "Name it .zip or .xlsx"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", b"PAR1 and no more", "does not read as Parquet"),
        ("a.arrow", b"none", "does not read as Arrow"),
        ("a.csv", b'id,text\n1,"open\n2,b\n3,"c"\n', "line 2, read up to line 4.*quoting=false"),
        ("a.csv", b"text,text\na,b\n", "two columns are called 'text'"),
        ("a.dat", b"a,b\n", "data.source.format=csv"),
        *(
            ("a.json", b'[{"text": "a"}' + rest, "item 2: the file is not valid JSON")
            for rest in (b', {"text": "b"', b', {"text": b}]', b", {} {}]", b",]", b'] [{"text": "b"}]')
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(ldata.UserError, match=f"{name}.*{message}"):
        toy_module(ldata.Source(write(tmp_path, name, content), on_bad_row="skip")).prepare_data()


def test_bad_items_of_a_json_array_are_counted(tmp_path):
    write(tmp_path, "a.json", b'[{"text": "a"}, 7, {"text": "\xe9"}, {"text": "\\ud800"}]')
    report = toy_module(ldata.Source(tmp_path, on_bad_row="skip")).report()
    assert report["rows_dropped"] == {"not_an_object": 1, "not_utf8": 1, "lone_surrogate": 1}


@pytest.mark.parametrize(
    "name", ["a.jsonl", "array.json", "commas.csv", "a.parquet", "line.txt", "paragraph.txt", "file.txt"]
)
def test_the_size_of_a_row_is_limited(tmp_path, name):
    rows, path = [{"text": "a"}, {"text": "book " * 400_000}], tmp_path / name
    options = {"text_rows": path.stem} if path.suffix == ".txt" else {}
    if name == "a.parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    else:
        write(tmp_path, name, AS_TEXT[name](rows) if name in AS_TEXT else f"a\n\n{rows[1]['text']}")
    assert read(path, **options)[-1]["text"].endswith(rows[1]["text"])
    with pytest.raises(ldata.UserError, match=r"larger than 1.5 MB.*data\.source\.max_record_mb"):
        read(path, max_record_mb=1.5, **options)


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
def test_nesting_is_limited(tmp_path, form):
    def nested(depth, **options):
        row = '{"text": "' + "[" * 200 + '", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        return toy_module(ldata.Source(write(tmp_path, "a.json", form.format(row)), **options)).report()["rows_read"]

    assert nested(100) == nested(150, max_depth=150) == 1
    for depth in (101, 10**5):
        with pytest.raises(ldata.UserError, match=r"more than 100 levels deep.*data\.source\.max_depth"):
            nested(depth)


@pytest.mark.parametrize("ending", list(COMPRESS)[1:])
@pytest.mark.parametrize(
    ("name", "start", "filling"), [("a.jsonl", b"", b"\n"), ("a.json", b"[", b" "), ("a.csv", b"text\n", b"a")]
)
def test_a_file_that_expands_without_end_is_refused_early(tmp_path, monkeypatch, ending, name, start, filling):
    monkeypatch.setattr(streams, "FREE_EXPANSION", 1 << 20)
    member = COMPRESS[ending](filling * (1 << 19))
    path = write(tmp_path, name + ending, COMPRESS[ending](start) + member * 2000)  # a gigabyte
    with pytest.raises(ldata.UserError, match=r"data\.source\.max_expansion"):
        read(path, max_expansion=2)
    write(tmp_path, name + ending, COMPRESS[ending](start) + member * 3 + COMPRESS[ending](b"]" * (start == b"[")))
    assert len(read(path, max_expansion=10**6)) == (filling == b"a")


def test_a_folder_of_all_kinds_is_read_without_the_network(tmp_path, monkeypatch):
    rows = toy_rows(3)
    write(tmp_path, "é [1]/a b.csv.zst", COMPRESS[".zst"](table(rows).encode()))
    write(tmp_path, "c-dev.json.gz", gzip.compress(json.dumps(rows).encode()))
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
    strays = {
        "README.md": "",
        "config.json": '{\n"size": 1\n}',
        "labels.json": '["a", "b"]',
        "notes.txt": "",
        "~$d.csv": "",
    }
    for name, content in strays.items():
        write(tmp_path, name, content)
    (tmp_path / "é [1]" / "up").symlink_to(tmp_path)
    module = toy_module(tmp_path, split=ldata.GivenSplit())
    module.tokenizer.encode([])
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a local source went online"))
    report = module.report()
    assert report["files_skipped"] == [str(tmp_path / name) for name in strays]
    assert [(item["task"], item["split"], item["format"]) for item in report["inputs"]] == [
        ("c", "validation", "JSON"),
        ("d", None, "Parquet"),
        ("é [1]/a b", None, "a table with commas"),
    ]


def test_a_copy_under_another_ending_is_pointed_out(tmp_path):
    write(tmp_path, "a.jsonl.gz", gzip.compress(write_rows(tmp_path / "a.jsonl", toy_rows(2)).read_bytes()))
    with pytest.warns(ldata.DataWarning, match="differ only in their endings"):
        toy_module(tmp_path).setup()


def test_a_column_can_give_the_splits(tmp_path):
    words = ["train", "Dev", "test", "train", "spare"]
    path = write(
        tmp_path, "a.csv", table([row | {"Split": word} for row, word in zip(toy_rows(5), words, strict=True)])
    )
    with pytest.warns(ldata.DataWarning, match="data.source.split_column=split"):
        toy_module(path).setup()
    report = toy_module(ldata.Source(path, on_bad_row="skip", split_column="split"), split=ldata.HashSplit()).report()
    assert (report["rows"], report["rows_dropped"]) == ({"train": 2, "validation": 1, "test": 1}, {"unknown_split": 1})
    with pytest.raises(ldata.UserError, match="no input has a column 'part'"):
        ldata.Source(path, split_column="part").scan()


def test_another_way_of_reading_is_not_served_from_the_store(tmp_path):
    path = write(tmp_path, "a.txt", "a\nb\n\nc\n")
    counts = [
        corpus_module(ldata.Source(path, text_rows=unit)).report()["rows_read"]
        for unit in ("line", "paragraph", "file")
    ]
    assert counts == [4, 2, 1]


@pytest.mark.parametrize("encoding", ["hex", "rot13", "no such"])
def test_an_encoding_that_is_not_for_text_is_refused(encoding):
    with pytest.raises(ldata.UserError, match=f"data.source.encoding is '{encoding}'"):
        ldata.Source("a.csv", encoding=encoding)
