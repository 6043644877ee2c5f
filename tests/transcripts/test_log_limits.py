"""The stated limits on files. Most are lowered here, so that the tests stay small."""

import json
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from doomcut.calibration import read_scores
from doomcut.rollout.transcripts import is_score_table, limits, read_transcripts


def record(content):
    return {"task": "a", "messages": [{"role": "assistant", "content": content}]}


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_EXPANDED", limits.MIB)
    monkeypatch.setattr(limits, "LARGEST_RECORD", limits.MIB)
    monkeypatch.setattr(limits, "LARGEST_DOCUMENT", 2 * limits.MIB)
    monkeypatch.setattr(limits, "MOST_VALUES", 10_000)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.bz2", "a.csv.xz", "a.jsonl.zst", "a.jsonl.lzma"])
def test_a_file_that_expands_too_far(lowered, tmp_path, name):
    with fsspec.open(tmp_path / name, "wt", compression="infer") as file:
        file.write((json.dumps(record("a" * 9000)) + "\n") * 200)
    assert not is_score_table(tmp_path / name)
    with pytest.raises(ValueError, match=rf"{name}: it expands beyond the limit.*store it uncompressed"):
        read_transcripts(tmp_path)


def test_a_zip_is_read_whole_or_refused(lowered, tmp_path):
    def read(members):
        with zipfile.ZipFile(tmp_path / "a.jsonl.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in members.items():
                archive.writestr(name, text)
        return read_transcripts(tmp_path)

    line = json.dumps(record("a" * 9000)) + "\n"
    assert len(read({"a.jsonl": line, "__MACOSX/._a.jsonl": "notes"})) == 1
    with pytest.raises(ValueError, match="several files; unpack it"):
        read({"a.jsonl": line, "b.jsonl": line})
    with pytest.raises(ValueError, match="expands beyond the limit"):
        read({"a.jsonl": line * 200})


@pytest.mark.parametrize("dictionary", [True, False])
def test_parquet_that_expands_too_far(lowered, tmp_path, dictionary):
    table = pa.Table.from_pylist([record("a" * 10**5)] * 100)
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", use_dictionary=dictionary)
    with pytest.raises(ValueError, match="expands beyond the limit"):
        read_transcripts(tmp_path)


def test_an_eval_log_that_expands_too_far(lowered, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", " " * 2 * limits.MIB)
    with pytest.raises(ValueError, match="expands beyond the limit"):
        read_transcripts(tmp_path)


def test_a_table_of_scores_that_expands_too_far(monkeypatch, tmp_path):
    monkeypatch.setattr("doomcut.calibration.reading.MAX_ROWS", 10)
    pq.write_table(pa.table({"task": [1] * 11}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="11 rows, and the limit is 10"):
        read_scores(tmp_path / "a.parquet")


LARGE = record("a" * limits.MIB + "a")
DEEP = "[" * 300 + "]" * 300


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", [record("a"), LARGE], "line 2: it is over the limit of 1 MiB for a record"),
        ("a.json", [record("a"), LARGE], "record 2: it is over the limit of 1 MiB for a record"),
        ("a.json", json.dumps([LARGE] * 2, indent=1), "limit of 2 MiB for one JSON value"),
        ("a.csv", "task,messages\na," + "a" * limits.MIB, "line 2: it is over the limit of 1 MiB"),
        ("a.jsonl", [record([[]] * 10_000)], "line 1: it is over the limit of 10,000 values"),
        ("a.jsonl", f'{{"messages": {DEEP}}}', "line 1: it is nested beyond the limit of 200"),
        ("a.json", "[\n" * 300 + "]\n" * 300, "line 1: it is nested beyond the limit of 200"),
        ("a.csv", f"task,messages\na,{DEEP}", "line 2: it is nested beyond the limit of 200"),
    ],
    ids=range(8),
)
def test_a_record_over_a_limit(lowered, write, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_transcripts(write(name, content))


def test_what_is_within_the_limits(lowered, write):
    text = '\\"' + "[{," * 20_000
    assert read_transcripts(write("a.jsonl", [record(text)]))[0].messages[0]["content"] == text
    many = [record("a" * 1000) | {"task": number, "ids": [100] * 20} for number in range(1500)]
    assert len(read_transcripts(write("a.json", many))) == 1500
    assert len(read_transcripts(write("b.jsonl", many))) == 1500
