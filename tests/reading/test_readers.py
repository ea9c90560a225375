import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config import UserError
from reading import readers

ROWS = [
    {"question": 'Größe; "x", or\ny?', "answer": "007"},
    {"question": "NA", "answer": "1e3"},
]


def read(path, notices=None):
    notify = [].append if notices is None else notices.append
    records = readers.read(str(path), "train", {"question", "answer"}, notify)
    return [{readers.column_key(k): v for k, v in record.columns.items()} for record in records]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


TEXTS = {
    "a.csv": as_csv(ROWS, lineterminator="\n"),
    "semicolons.CSV": "sep=;\r\n" + as_csv(ROWS, delimiter=";"),
    "a.tsv": as_csv(ROWS, delimiter="\t"),
    "title.csv": "Question,\nMy quiz, week 1\n\n" + as_csv(ROWS) + ",\n\n",
    "header.txt": as_csv(ROWS).replace("question,answer", " QUESTION , Answer "),
    "joined.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
    "a.jsonl": "\n" + as_jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "lines.json": as_jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_gives_the_same_rows(name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"):
        raw, notices = TEXTS[name].encode(encoding), []
        assert read(saved(tmp_path, name, raw), notices) == ROWS
        assert bool(notices) == (encoding == "cp1252" and not raw.isascii())
        assert read(saved(tmp_path, f"{name}.gz", gzip.compress(raw))) == ROWS


@pytest.mark.parametrize("blank", range(1, 5))
def test_a_row_of_column_names_is_never_taken_for_the_header(blank, tmp_path):
    lines = ["question,A,B,answer", "Q,x,y,A", "Which?,input,output,text", "R,x,y,B"]
    path = saved(tmp_path, "a.csv", "\n".join([*lines[:blank], "", *lines[blank:]]))
    records = readers.read(
        str(path), "train", {"question", "answer", *lines[2].split(",")[1:]}, print
    )
    if blank == 2:  # as under a title
        with pytest.raises(UserError, match="line 1 and line 4 may each be the header"):
            list(records)
    else:
        assert [record.columns["question"] for record in records] == ["Q", "Which?", "R"]


def test_parquet_zipped_or_not(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    raw = (tmp_path / "a.parquet").read_bytes()
    assert read(tmp_path / "a.parquet") == ROWS
    assert read(saved(tmp_path, "a.parquet.gz", gzip.compress(raw))) == ROWS
    pq.write_table(pa.table({"question": ["a", "a" * 2**24 + "a"]}), tmp_path / "long.parquet")
    with pytest.raises(UserError, match="row 2: the row is over the limit"):
        read(tmp_path / "long.parquet")
    with pytest.raises(UserError, match="no whole Parquet"):
        read(saved(tmp_path, "cut.parquet", raw[:-20]))


def test_a_data_set_by_name_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    saved(folder, "train.jsonl", as_jsonl(ROWS[:1]))
    saved(folder, "test.jsonl", as_jsonl(ROWS[1:]))
    assert read(folder) == ROWS[:1]
    assert read(f"{folder}:default@test") == ROWS[1:]
    with pytest.raises(UserError, match=r"no data set.*other"):
        read(f"{folder}@other")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'question,answer\n"a\nb",1\nc, d,2\n', "line 4 has 3 cells, and the header 2"),
        ("a.csv", "question,answer\na\n", "line 2 has 1 cells"),
        ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is unclosed"),
        ("a.csv", "question,answer,answer\n", "line 1: two columns are named answer"),
        ("a.csv", "What?,4\n", "found no header"),
        ("a.csv", b"question\n\xc3\xb6\n\xf6\n", "line 3 is not valid UTF-8"),
        ("a.csv", " \n", "the file is empty"),
        ("a.csv", b"PK\x03\x04", "this is a workbook"),
        ("a.jsonl", '{"a": 1}\n{"a": 1\n{"a": 1}\n', "line 2: bad JSON"),
        ("a.jsonl", '{"a": 1}\n\n{"a": 1, "a": 2}\n', "line 3: the key 'a' repeats"),
        ("a.jsonl", '{"a": 1}\n"text"\n', "line 2: expected a row"),
        ("a.json", '[\n{"a": 1},\n{"a": oops}\n]', "line 3: bad JSON"),
        ("a.jsonl.gz", gzip.compress(b"{}" * 99, mtime=0)[:-9], "cannot be read"),
        pytest.param("a.json", "[" * 10**6, "line 1: the row is nested over", id="deep"),
    ],
)
def test_a_malformed_file_gets_file_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(f"{name}: {message}")):
        read(saved(tmp_path, name, content))


def test_an_endless_row_is_refused_before_its_end(tmp_path):
    endless = gzip.compress(b"question\n") + gzip.compress(b"a" * 2**24) * 5000  # 80 GB
    with pytest.raises(UserError, match="line 2: the row is over the limit"):
        read(saved(tmp_path, "a.csv.gz", endless))


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UserError, match=r"data/train\.csv: there is no such file"):
        read("data/train.csv")


CELL = st.text(st.sampled_from('a0é終\u2028,;|\t"\n {['), max_size=6).map(lambda text: f"x{text}")


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_survives_saving(tmp_path_factory, cells, delimiter, encoding):
    rows, folder = [{"question": q, "answer": a} for q, a in cells], tmp_path_factory.getbasetemp()
    assert read(saved(folder, "p.csv", as_csv(rows, delimiter=delimiter).encode(encoding))) == rows
    assert read(saved(folder, "p.jsonl", as_jsonl(rows).encode(encoding))) == rows


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(sorted(TEXTS)), st.integers(0, 80), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_gives_rows_or_a_message(tmp_path_factory, name, start, lost, noise):
    raw = TEXTS[name].encode()
    path = saved(tmp_path_factory.getbasetemp(), name, raw[:start] + noise + raw[start + lost :])
    try:
        assert all(isinstance(row, dict) for row in read(path))
    except UserError as error:
        assert str(error).startswith(f"{path}: ")


SYMBOLS = [
    "Größe",
    "終於計算一",
    "π≤√2×∑",
    "½ × ¾ ÷ 2°",
    "Привет",
    "“x” – €5",
    "😀",
    "ÀÉÎ",
    "±²³",
    "coding: cp1252",
    "a",
]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from(SYMBOLS), min_size=1, max_size=4), st.sampled_from([as_csv, as_jsonl])
)
def test_text_that_is_mostly_symbols_is_never_taken_for_another_encoding(words, layout):
    text = layout([{"question": " ".join(words), "answer": "1"}]).replace("\r", "")
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        raw = text.encode(encoding, "ignore")
        assert readers.decode(raw, [].append) == raw.decode(encoding)


@pytest.mark.parametrize("raw", ["a,b\n“é”\n".encode() + b"\xf6", "a,b\n".encode("utf-16")[:-1]])
def test_damaged_text_is_refused(raw):
    for padding in (b"", b"  "):
        with pytest.raises(UserError, match="not valid UTF-8"):
            readers.decode(raw + padding, [].append)
