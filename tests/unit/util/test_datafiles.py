import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from orchestrator.errors import UsageError
from orchestrator.util import datafiles
from orchestrator.util.datafiles import Problems, find_files, read_records

ROWS = [
    {"prompt": 'Café, "noir"?', "completion": "Oui;\nmerci"},
    {"prompt": "a\u2028b", "completion": "007"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CSV = 'prompt,completion\n"Café, ""noir""?","Oui;\nmerci"\na\u2028b,007\n'


def read(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    found = list(read_records(path, problems := Problems()))
    problems.check()
    return found


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", "\n".join(LINES), [1, 2]),
        ("a.JSONL", f"\ufeff{LINES[0]}\r\n\r\n \r\n\ufeff{LINES[1]}\r\n", [1, 4]),
        ("a.jsonl.gz", gzip.compress("\n".join(LINES).encode(), mtime=0), [1, 2]),
        ("a.json", "\n".join(LINES), [1, 2]),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=1), [2, 6]),
        ("a.csv", CSV, [2, 4]),
        ("a.csv", "\ufeff\r\n" + CSV.replace("\n", "\r\n") + ",\r\n\r\n", [3, 5]),
        (
            "a.csv",
            'sep=;\n prompt ;completion;\n"Café, ""noir""?";"Oui;\nmerci";\na\u2028b;007;\n',
            [3, 5],
        ),
        (
            "a.csv",
            'prompt;completion\n"Café, ""noir""?";"Oui;\nmerci"\nprompt;completion\na\u2028b;007',
            [2, 5],
        ),
        ("a.csv", 'prompt, completion\n"Café, ""noir""?", "Oui;\nmerci"\na\u2028b, 007', [2, 4]),
        ("a.tsv", 'prompt\tcompletion\n"Café, ""noir""?"\t"Oui;\nmerci"\na\u2028b\t007', [2, 4]),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, lines):
    found = read(tmp_path, name, content)
    assert [one.value for one in found] == ROWS
    assert [one.place for one in found] == [f"line {line}" for line in lines]


def test_parquet_and_text(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path := tmp_path / "made.parquet")
    assert [(one.place, one.value) for one in read_records(path, Problems())] == [
        ("row 1", ROWS[0]),
        ("row 2", ROWS[1]),
    ]
    assert [one.value for one in read(tmp_path, "a.txt", "\ufeffé\r\n\r\n b\r\n")] == ["é", " b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '{"a": 1}\n\n{"a": }\n{"a": 1, "a": 2}',
            r"(?s)2 bad.*line 3: it is not valid JSON.*line 4: .*twice",
        ),
        ("a.jsonl", '{"a": 1}\n{"a": "é"}'.encode("latin-1"), "line 2: it is not valid UTF-8"),
        ("a.jsonl", '{"a": "\\ud83d"}', "line 1: it is not valid UTF-8"),
        ("a.jsonl", "[" * 40 + "]" * 40, "line 1: it nests more than 32"),
        ("a.jsonl", "[" * 100_000, "line 1: it nests more than 32"),
        ("a.jsonl", "oops\n" * 1000, "10 bad records. Reading stopped"),
        ("a.jsonl", json.dumps(ROWS, indent=1), "Name it .json"),
        ("a.jsonl", "{}".encode("utf-16"), "UTF-16"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(b"{}\n" * 1000, mtime=0)[:-12], "can't be read"),
        ("a.json", '[\n{"a": 1}\n{"a": 2}]', "line 3: it is not valid JSON"),
        ("a.json", '[\n{"a": 1},\n', "line 3: it is not valid JSON"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "line 2: .*More follows"),
        ("a.csv", "a,b\n1,2\n1,2,3\n1\n", "(?s)line 3: it has 3 cells.*line 4: it has 1 cell,"),
        ("a.csv", 'a,b\n1,2\n1,"2\n3,4\n', "line 3: it is not valid CSV"),
        ("a.csv", "a,a\n1,2\n", "'a' twice"),
        ("a.parquet", "a,b", "can't be read as Parquet"),
        ("a.xlsx", "a,b", "not a kind of data file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_is_reported_with_its_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value)


def test_sizes_have_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(datafiles, "MAX_RECORD_CHARS", 10)
    monkeypatch.setattr(datafiles, "MAX_JSON_CHARS", 10)
    for name in ("a.jsonl", "a.json", "a.csv"):
        with pytest.raises(UsageError, match="limit of 10 characters"):
            read(tmp_path, name, LINES[0])


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    for name in ("b.csv", "a/z.jsonl", "README.md", ".cache/c.json"):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert [path.name for path in find_files(tmp_path / "data", "key")] == ["z.jsonl", "b.csv"]
    assert [path.name for path in find_files(tmp_path / "data/*.csv", "key")] == ["b.csv"]
    with pytest.raises(UsageError, match=r"key: there is no data file .* Did you mean 'b.csv'"):
        find_files(tmp_path / "data/c.csv", "key")
